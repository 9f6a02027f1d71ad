//! The gRPC front end: `diskward.v1`, with health and reflection.

mod access;
mod errors;
mod filters;
mod identity;
mod offline_publish;
mod pager;
mod remote;
pub mod replies;
mod requests;
mod response;
mod router;
mod service;
mod slots;
mod status;
mod streams;
mod submit;
#[cfg(test)]
mod tests;
pub mod tls;

mod generated {
    include!(concat!(env!("OUT_DIR"), "/server/diskward.v1.rs"));
}

use std::{io, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, UnixListener},
    time::sleep,
};
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::{server::NamedService, service::Routes, transport::Server};
use tonic_health::ServingStatus;

pub use self::tls::Tls;
use self::{
    access::Role, generated::diskward_server::DiskwardServer, identity::Identity, router::Router,
    service::Service,
};
use super::gate::{Budget, Gate, Limits, LocalUser, Peer};
use crate::{config::GroupRole, proto};

const MAX_REQUEST_BYTES: usize = 256 << 10;
/// The default of 20 closes a connection whose client abandons a burst of calls.
const MAX_ABANDONED_CALLS: usize = 4096;
/// A remote peer can vanish without closing its connection, and would hold its streams for ever.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// `accept` fails at once, over and over, while the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the API server failed: {0}")]
    Transport(#[from] tonic::transport::Error),
    #[error("cannot describe the API: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
}

/// Serves until the gate has closed and the calls under way have been answered.
/// `group_role` is that of the socket's group, if it has one.
pub async fn serve(
    local: UnixListener,
    group_role: Option<GroupRole>,
    remote: Option<(TcpListener, Arc<Tls>)>,
    gate: Arc<Gate>,
) -> Result<(), Error> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    let report = async |status| {
        for service in ["", <DiskwardServer<Service> as NamedService>::NAME] {
            reporter.set_service_status(service, status).await;
        }
    };
    report(ServingStatus::NotServing).await;
    let report_health = async {
        if gate.opened().await.is_some() {
            report(ServingStatus::Serving).await;
        }
        gate.closing().await;
        report(ServingStatus::NotServing).await;
        gate.closed().await;
    };
    let diskward = DiskwardServer::new(Service::new(gate.clone()))
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let others = Routes::new(health)
        .add_service((reflection().build_v1()?).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service((reflection().build_v1alpha()?).max_decoding_message_size(MAX_REQUEST_BYTES));
    let router =
        |identify: router::Identify| Router::new(diskward.clone(), others.clone(), identify);
    let server =
        || Server::builder().http2_max_pending_accept_reset_streams(Some(MAX_ABANDONED_CALLS));
    let budget = Budget::new(&gate, Limits::API);
    let incoming = UnixListenerStream::new(local)
        .then(async |accepted| match accepted {
            Ok(stream) => {
                let user = LocalUser::new(stream.peer_cred().ok()?);
                Some(budget.admit(stream).await?.with_user(user))
            }
            Err(error) => {
                gate.refused_connection("accept_failed", None, error);
                sleep(ACCEPT_PAUSE).await;
                None
            }
        })
        .filter_map(|admitted| admitted.map(io::Result::Ok));
    let by_user = router(Arc::new(move |request| {
        let peer = request.get::<Peer>()?;
        let user = peer.user.clone()?;
        // The socket's mode has kept out everybody else.
        let role = match group_role {
            Some(GroupRole::ReadOnly) if !user.is_privileged() => Role::ReadOnly,
            Some(_) | None => Role::Operator,
        };
        Some((peer.clone(), role, Identity::Local(user)))
    }));
    let local = server().serve_with_incoming_shutdown(by_user, incoming, report_health);
    let remote = async {
        let Some((listener, tls)) = remote else {
            return Ok(());
        };
        server()
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .serve_with_incoming_shutdown(
                router(Arc::new(remote::identify)),
                remote::incoming(listener, tls, Budget::new(&gate, Limits::REMOTE)),
                gate.closed(),
            )
            .await
    };
    tokio::try_join!(local, remote)?;
    Ok(())
}
