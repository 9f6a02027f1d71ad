//! The body of a response. Each part stays charged to its connection until it is written.

use std::{
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, ready},
};

use hyper::body::{Bytes, Frame};
use tonic::{Status, body::Body};

use super::pager::Pager;
use crate::front::gate::{self, Awaiting, Busy, CALL_BYTES, Charge, Peer};

/// The page of updates that waits behind a subscription's unsent one.
const SUBSCRIPTION_BYTES: usize = 64 << 10;
/// A heartbeat's encoded size. No updates are queued behind one.
const HEARTBEAT_BYTES: usize = 7;

/// How a call holds memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Answered whatever else is refused, so no key of `[limits]` counts it.
    Exempt,
    /// A page of records.
    Listing,
    Subscription,
    Stream,
    /// The requests of these two are streams too.
    Submissions,
    Reflection,
    Other,
}

impl Kind {
    pub fn of(method: &str) -> Self {
        match method {
            "GetStatus" | "Check" | "Reload" => Self::Exempt,
            "Subscribe" => Self::Subscription,
            "SubmitStream" => Self::Submissions,
            "FollowOperation" | "ReadBackup" | "Watch" => Self::Stream,
            "ServerReflectionInfo" => Self::Reflection,
            // These are small, and have no pages.
            "ListPools" | "ListProfiles" | "ListMembers" | "ListSchedules" => Self::Other,
            "ReconcileOperations" => Self::Listing,
            _ if method.starts_with("List") => Self::Listing,
            _ => Self::Other,
        }
    }
}

pub struct ChargedBody {
    peer: Peer,
    kind: Kind,
    body: Body,
    /// Holds a listing's permit until the page has been encoded.
    pager: Option<Pager>,
    /// For what a stream holds besides its unsent messages. Those keep the charge alive.
    queued: Weak<Charge>,
    _request: Option<Charge>,
    _busy: Busy,
}

impl ChargedBody {
    pub fn begin(peer: Peer, kind: Kind) -> Self {
        Self {
            _busy: peer.begin_call(),
            pager: (kind == Kind::Listing).then(|| Pager::new(peer.clone())),
            peer,
            kind,
            body: Body::empty(),
            queued: Weak::new(),
            _request: None,
        }
    }

    pub fn pager(&self) -> Option<Pager> {
        self.pager.clone()
    }

    pub fn wrap(self, body: Body, request: Option<Charge>) -> Body {
        Body::new(Self {
            body,
            _request: request,
            ..self
        })
    }

    fn charged(&mut self, data: Bytes) -> Bytes {
        let (awaiting, queued) = match self.kind {
            Kind::Exempt | Kind::Listing | Kind::Submissions | Kind::Other => {
                let charge = self.peer.charge(Awaiting::Reader, CALL_BYTES + data.len());
                return gate::until_sent(data, charge);
            }
            Kind::Subscription if data.len() > HEARTBEAT_BYTES => {
                (Awaiting::Subscriber, SUBSCRIPTION_BYTES)
            }
            Kind::Subscription | Kind::Stream | Kind::Reflection => {
                (Awaiting::Subscriber, CALL_BYTES)
            }
        };
        let shared = (self.queued.upgrade()).inspect(|shared| shared.set(awaiting, queued));
        let shared = shared.unwrap_or_else(|| Arc::new(self.peer.charge(awaiting, queued)));
        self.queued = Arc::downgrade(&shared);
        let own = self.peer.charge(awaiting, data.len());
        gate::until_sent(data, (own, shared))
    }
}

impl hyper::body::Body for ChargedBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let frame = frame.map(|frame| Ok(frame?.map_data(|data| self.charged(data))));
        self.pager = None;
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
