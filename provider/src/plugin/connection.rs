//! One HTTP/2 connection to a socket, which tells the plugin's errors from the transport's.
//!
//! A tonic `Channel` would reconnect by itself, perhaps to another driver that answers OK to our
//! deletes, and it reports its own statuses as if they were the plugin's. So we speak through
//! hyper, and believe a status to be the plugin's only if we saw it arrive.

use std::{
    error::Error,
    fmt::Write,
    path::Path,
    pin::Pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use csi_proto as csi;
use http_body_util::BodyExt;
use hyper::{
    HeaderMap, Request, Response, Uri,
    client::conn::http2::{Builder, SendRequest},
    header::{HeaderValue, USER_AGENT},
    http::uri::PathAndQuery,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{net::UnixStream, time::Instant};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{Status, body::Body, client::Grpc};

use super::redact::Redactor;
use crate::{
    host::process::peer_pid,
    model::{Code, Failure, Method, Text},
};

/// Some plugins send every volume they have in one page.
const MAX_LISTING_BYTES: usize = 128 << 20;
pub(super) const MAX_REPLY_BYTES: usize = 16 << 20;
/// An error's message travels in a header.
const MAX_HEADER_BYTES: u32 = 256 << 10;

/// How a plugin's gRPC library says that it would not send the reply of a call that succeeded.
const UNSENT_REPLY: [&str; 3] = [
    "encoded message length too large",
    "trying to send message larger than max",
    "Sent message larger than max",
];

/// A CSI request.
pub(super) trait Rpc: prost::Message + Send + Sync + 'static {
    const METHOD: Method;
    const SERVICE: &'static str;
    const PATH: &'static str;
    type Reply: prost::Message + Default + Send + Sync + 'static;
}

macro_rules! rpcs {
    ($($service:ident { $($method:ident($request:ident) -> $reply:ident;)* })*) => {$($(
        impl Rpc for csi::$request {
            const METHOD: Method = Method::$method;
            const SERVICE: &'static str = stringify!($service);
            const PATH: &'static str = concat!("/csi.v1.", stringify!($service), "/", stringify!($method));
            type Reply = csi::$reply;
        }
    )*)*};
}

rpcs! {
    Identity {
        GetPluginInfo(GetPluginInfoRequest) -> GetPluginInfoResponse;
        GetPluginCapabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse;
        Probe(ProbeRequest) -> ProbeResponse;
    }
    Controller {
        CreateVolume(CreateVolumeRequest) -> CreateVolumeResponse;
        DeleteVolume(DeleteVolumeRequest) -> DeleteVolumeResponse;
        ControllerPublishVolume(ControllerPublishVolumeRequest) -> ControllerPublishVolumeResponse;
        ControllerUnpublishVolume(ControllerUnpublishVolumeRequest) -> ControllerUnpublishVolumeResponse;
        ValidateVolumeCapabilities(ValidateVolumeCapabilitiesRequest) -> ValidateVolumeCapabilitiesResponse;
        ListVolumes(ListVolumesRequest) -> ListVolumesResponse;
        GetCapacity(GetCapacityRequest) -> GetCapacityResponse;
        ControllerGetCapabilities(ControllerGetCapabilitiesRequest) -> ControllerGetCapabilitiesResponse;
        CreateSnapshot(CreateSnapshotRequest) -> CreateSnapshotResponse;
        DeleteSnapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse;
        ListSnapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
        GetSnapshot(GetSnapshotRequest) -> GetSnapshotResponse;
        ControllerExpandVolume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse;
        ControllerGetVolume(ControllerGetVolumeRequest) -> ControllerGetVolumeResponse;
        ControllerModifyVolume(ControllerModifyVolumeRequest) -> ControllerModifyVolumeResponse;
    }
    GroupController {
        GroupControllerGetCapabilities(GroupControllerGetCapabilitiesRequest) -> GroupControllerGetCapabilitiesResponse;
        CreateVolumeGroupSnapshot(CreateVolumeGroupSnapshotRequest) -> CreateVolumeGroupSnapshotResponse;
        DeleteVolumeGroupSnapshot(DeleteVolumeGroupSnapshotRequest) -> DeleteVolumeGroupSnapshotResponse;
    }
    Node {
        NodeStageVolume(NodeStageVolumeRequest) -> NodeStageVolumeResponse;
        NodeUnstageVolume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse;
        NodePublishVolume(NodePublishVolumeRequest) -> NodePublishVolumeResponse;
        NodeUnpublishVolume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse;
        NodeGetVolumeStats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
        NodeGetVolumeHealth(NodeGetVolumeHealthRequest) -> NodeGetVolumeHealthResponse;
        NodeExpandVolume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse;
        NodeGetCapabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse;
        NodeGetInfo(NodeGetInfoRequest) -> NodeGetInfoResponse;
    }
}

/// What was seen of a call below gRPC.
#[derive(Clone, Copy, PartialEq)]
enum Seen {
    NeverSent,
    Status(tonic::Code),
}

pub(super) struct Connection {
    sender: SendRequest<Body>,
    /// The process that listens, if we can see it.
    pub peer: Option<u32>,
    closed: CancellationToken,
    _driver: AbortOnDropHandle<()>,
}

impl Connection {
    pub async fn open(socket: &Path) -> Result<Self, Text> {
        let refuse = |error: &dyn Error| {
            Text::new(format!(
                "cannot connect to {}: {error}; check that the plugin runs and listens there",
                socket.display()
            ))
        };
        let stream = UnixStream::connect(socket)
            .await
            .map_err(|error| refuse(&error))?;
        let peer = peer_pid(&stream).filter(|pid| *pid > 1);
        let (sender, driver) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .max_header_list_size(MAX_HEADER_BYTES)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| refuse(&error))?;
        let closed = CancellationToken::new();
        let on_close = closed.clone().drop_guard();
        let driver = tokio::spawn(async move {
            let _on_close = on_close;
            if let Err(error) = driver.await {
                tracing::debug!(%error, "the connection broke");
            }
        });
        Ok(Self {
            sender,
            peer,
            closed,
            _driver: AbortOnDropHandle::new(driver),
        })
    }

    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    pub async fn send<R: Rpc>(
        &self,
        message: R,
        limit: Duration,
        redactor: &Redactor,
    ) -> Result<R::Reply, Failure> {
        let deadline = Instant::now() + limit;
        let seen = Arc::new(OnceLock::new());
        let service = {
            let (sender, seen) = (self.sender.clone(), Arc::clone(&seen));
            tower::service_fn(move |request| exchange(sender.clone(), request, Arc::clone(&seen)))
        };
        let max_bytes = match R::METHOD {
            Method::ListVolumes | Method::ListSnapshots => MAX_LISTING_BYTES,
            _ => MAX_REPLY_BYTES,
        };
        // Servers not written in Go reject a socket path as the authority.
        let mut client = Grpc::with_origin(service, Uri::from_static("http://localhost"))
            .max_decoding_message_size(max_bytes);
        let mut request = tonic::Request::new(message);
        request.set_timeout(limit);
        let call = client.unary(
            request,
            PathAndQuery::from_static(R::PATH),
            tonic_prost::ProstCodec::default(),
        );
        match tokio::time::timeout_at(deadline, call).await {
            Ok(Ok(reply)) => Ok(reply.into_inner()),
            Ok(Err(status)) if !is_expiry(&status, deadline) => {
                Err(classify(&status, seen.get().copied(), redactor))
            }
            Ok(Err(_)) | Err(_) => Err(Failure::Transport(
                Code::DeadlineExceeded,
                Text::new(format!("{} took longer than {limit:?}", R::METHOD.name())),
            )),
        }
    }
}

type Exchange = Pin<Box<dyn Future<Output = hyper::Result<Response<Body>>> + Send>>;

fn exchange(
    mut sender: SendRequest<Body>,
    mut request: Request<Body>,
    seen: Arc<OnceLock<Seen>>,
) -> Exchange {
    let agent = HeaderValue::from_static(concat!("diskward/", env!("CARGO_PKG_VERSION")));
    request.headers_mut().insert(USER_AGENT, agent);
    Box::pin(async move {
        let mut response = sender.try_send_request(request).await.map_err(|error| {
            // hyper hands a request back only if it wrote none of it.
            if error.message().is_some() {
                let _ = seen.set(Seen::NeverSent);
            }
            error.into_error()
        })?;
        note_status(response.headers_mut(), &seen);
        Ok(response.map(|body| {
            Body::new(body.map_frame(move |mut frame| {
                if let Some(trailers) = frame.trailers_mut() {
                    note_status(trailers, &seen);
                }
                frame
            }))
        }))
    })
}

fn note_status(headers: &mut HeaderMap, seen: &OnceLock<Seen>) {
    // We do not use the details, and tonic panics if they are not base64.
    headers.remove("grpc-status-details-bin");
    if let Some(code) = headers.get("grpc-status") {
        let _ = seen.set(Seen::Status(tonic::Code::from_bytes(code.as_bytes())));
    }
}

/// The server's timer may beat ours, and a tonic server then says CANCELLED.
fn is_expiry(status: &Status, deadline: Instant) -> bool {
    matches!(
        status.code(),
        tonic::Code::Cancelled | tonic::Code::DeadlineExceeded
    ) && Instant::now() >= deadline
}

fn classify(status: &Status, seen: Option<Seen>, redactor: &Redactor) -> Failure {
    let code = Code::from_repr(status.code().into()).unwrap_or(Code::Unknown);
    let mut message = status.message().to_owned();
    if let Some(root) = std::iter::successors(status.source(), |&error| error.source()).last() {
        let _ = write!(message, ": {root}");
    }
    let is_answer = seen == Some(Seen::Status(status.code()))
        && status.source().is_none()
        && !UNSENT_REPLY.iter().any(|words| message.contains(words));
    if seen == Some(Seen::NeverSent) {
        Failure::NotSent(Text::new("the plugin has closed the connection"))
    } else if is_answer {
        Failure::Plugin(code, redactor.clean(&message))
    } else {
        Failure::Transport(code, redactor.clean(&message))
    }
}
