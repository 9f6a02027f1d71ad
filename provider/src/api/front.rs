//! What a listener does with a request: gives it a role, and hands it to its service.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use hyper::http::{Extensions, Request, Response};
use tonic::{body::Body, codegen::BoxFuture, server::NamedService, service::Routes};

use super::{access::Role, generated::diskward_server::DiskwardServer, service::Service};

type Diskward = DiskwardServer<Service>;

/// Our own calls pass by tonic's router and interceptor, which cost more than handling them.
#[derive(Clone)]
pub struct Front {
    diskward: Diskward,
    others: Routes,
    role: fn(&Extensions) -> Role,
}

impl Front {
    pub fn new(diskward: Diskward, others: Routes, role: fn(&Extensions) -> Role) -> Self {
        Self {
            diskward,
            others: others.prepare(),
            role,
        }
    }
}

impl tower::Service<Request<Body>> for Front {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    /// Both services are always ready.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        if request.uri().path().split('/').nth(1) != Some(Diskward::NAME) {
            return Box::pin(self.others.call(request));
        }
        let role = (self.role)(request.extensions());
        request.extensions_mut().insert(role);
        self.diskward.call(request)
    }
}
