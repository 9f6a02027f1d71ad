//! Routing a request: it gets its caller's role, its memory is charged to its connection, and
//! any refusal is logged.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use http_body_util::Full;
use hyper::http::{Extensions, Request, Response};
use tonic::{Status, body::Body, codegen::BoxFuture, server::NamedService, service::Routes};
use tower::Service as _;

use super::{
    MAX_REQUEST_BYTES,
    access::Role,
    errors,
    generated::diskward_server::DiskwardServer,
    identity::Identity,
    response::{ChargedBody, Kind},
    service::Service,
};
use crate::front::gate::{self, Awaiting, Peer};

type Diskward = DiskwardServer<Service>;

/// A message's flag and length.
const PREFIX_BYTES: usize = 5;
/// A connection's whole window can be unread in a stream of requests, besides the one being read.
const REFLECTION_BYTES: usize = (1 << 20) + MAX_REQUEST_BYTES;
/// What a call holds that no key of `[limits]` counts.
const UNCOUNTED_BYTES: usize = 16 << 10;

/// Who sent a request, from what its listener has attached.
pub type Identify = Arc<dyn Fn(&Extensions) -> Option<(Peer, Role, Identity)> + Send + Sync>;

/// Our own calls bypass tonic's router and interceptor, which cost more than handling them.
#[derive(Clone)]
pub struct Router {
    diskward: Diskward,
    others: Routes,
    identify: Identify,
}

impl Router {
    pub fn new(diskward: Diskward, others: Routes, identify: Identify) -> Self {
        Self {
            diskward,
            others: others.prepare(),
            identify,
        }
    }
}

impl tower::Service<Request<Body>> for Router {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    /// Both services are always ready.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let Some((peer, role, identity)) = (self.identify)(request.extensions()) else {
            let status = Status::internal("the connection is unknown; this is a bug in diskward");
            return Box::pin(async { Ok(status.into_http()) });
        };
        let mut path = request.uri().path().split('/').skip(1);
        let (is_ours, method) = (path.next() == Some(Diskward::NAME), path.next());
        let kind = Kind::of(method.unwrap_or_default());
        let respond = |answer: Result<_, Status>| Ok(answer.unwrap_or_else(Status::into_http));
        if !is_ours {
            let others = self.others.clone();
            return Box::pin(async move { respond(call_other(others, peer, kind, request).await) });
        }
        request.extensions_mut().insert(role);
        request.extensions_mut().insert(identity);
        let diskward = self.diskward.clone();
        Box::pin(async move { respond(call_diskward(diskward, peer, kind, request).await) })
    }
}

async fn call_diskward(
    mut diskward: Diskward,
    peer: Peer,
    kind: Kind,
    mut request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let (mut request, charge) = if kind == Kind::Submissions {
        request.extensions_mut().insert(peer.clone());
        // They are read as they come, so no more than one is unread.
        (
            request,
            peer.charge(Awaiting::Work, UNCOUNTED_BYTES + MAX_REQUEST_BYTES),
        )
    } else {
        let (request, charge, bytes) = read_request(&peer, request).await?;
        // From here on, any other call counts against `limits.calls`.
        let uncounted = if kind == Kind::Exempt {
            UNCOUNTED_BYTES
        } else {
            0
        };
        charge.set(Awaiting::Work, uncounted + bytes);
        (request, charge)
    };
    let charged = begin(&peer, kind)?;
    if let Some(pager) = charged.pager() {
        request.extensions_mut().insert(pager);
    }

    let method = request.uri().path().rsplit('/').next().map(str::to_owned);
    let Ok(response) = diskward.call(request).await;
    if let Some((method, refusal)) = method.zip(errors::refusal_in(&response)) {
        peer.gate().refused(&method, refusal);
    }
    let lasting = (kind == Kind::Submissions).then_some(charge);
    Ok(response.map(|body| charged.wrap(body, lasting)))
}

async fn call_other(
    mut others: Routes,
    peer: Peer,
    kind: Kind,
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let (request, charge) = if kind == Kind::Reflection {
        (request, peer.charge(Awaiting::Work, REFLECTION_BYTES))
    } else {
        let (request, charge, bytes) = read_request(&peer, request).await?;
        charge.set(Awaiting::Work, UNCOUNTED_BYTES + bytes);
        (request, charge)
    };
    let charged = begin(&peer, kind)?;
    let Ok(response) = others.call(request).await;
    Ok(response.map(|body| charged.wrap(body, Some(charge))))
}

/// Reads the whole request first, since tonic would allocate whatever length a message announces
/// and wait for it for ever. It is still tonic that refuses one that is too long.
async fn read_request(
    peer: &Peer,
    request: Request<Body>,
) -> Result<(Request<Body>, gate::Charge, usize), Status> {
    let (head, body) = request.into_parts();
    let limit = PREFIX_BYTES + MAX_REQUEST_BYTES;
    let (mut bytes, charge) = gate::receive(peer, &head, body, limit).await?;
    bytes.truncate(limit);
    let headers = head.headers.values().map(|value| value.len());
    let held = bytes.len() + headers.sum::<usize>();
    let request = Request::from_parts(head, Body::new(Full::new(bytes)));
    Ok((request, charge, held))
}

/// Refuses a call that would tie up one of the listener's last connections.
fn begin(peer: &Peer, kind: Kind) -> Result<ChargedBody, Status> {
    if kind != Kind::Exempt && !peer.has_room() {
        let refusal = peer.overloaded();
        peer.gate().refused("connect", &refusal);
        return Err(refusal.into());
    }
    Ok(ChargedBody::begin(peer.clone(), kind))
}
