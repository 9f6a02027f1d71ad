//! Serving plain HTTP within a budget, for the Docker socket and the metrics port.

use std::{os::fd::AsRawFd, pin::pin, sync::Arc};

use axum::serve::Listener;
use http_body_util::Full;
use hyper::{
    Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1::Builder,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio_util::task::TaskTracker;

use super::{Awaiting, Budget, Peer, until_sent};

/// For a request's head. The default, times the connections, is 400 MiB.
const BUFFER_BYTES: usize = 32 << 10;

pub struct Answer {
    pub status: StatusCode,
    pub media_type: &'static str,
    pub body: Bytes,
}

/// Serves until the gate has closed and the calls under way have been answered.
/// Where `answer` gives none, it hangs up.
pub async fn serve<F>(
    mut listener: impl Listener<Io: AsRawFd>,
    budget: Arc<Budget>,
    answer: impl Fn(Peer, Request<Incoming>) -> F + Clone + Send + 'static,
) where
    F: Future<Output: Into<Option<Answer>>> + Send + 'static,
{
    let connections = TaskTracker::new();
    loop {
        let (io, _) = tokio::select! {
            accepted = listener.accept() => accepted,
            () = budget.gate().closed() => break,
        };
        let Some(io) = budget.admit(io).await else {
            continue;
        };
        let (peer, answer, gate) = (io.peer().clone(), answer.clone(), budget.gate().clone());
        let service = service_fn(move |request| {
            let (peer, answering) = (peer.clone(), answer(peer.clone(), request));
            async move {
                let answer = answering.await.into();
                answer.map(|it| respond(&peer, it)).ok_or("no answer")
            }
        });
        let connection = Builder::new()
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(io), service);
        connections.spawn(async move {
            let mut connection = pin!(connection);
            tokio::select! {
                _ = &mut connection => return,
                () = gate.closed() => connection.as_mut().graceful_shutdown(),
            }
            let _ = connection.await;
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

fn respond(peer: &Peer, answer: Answer) -> Response<Full<Bytes>> {
    let body = answer.body;
    let charge = peer.charge(Awaiting::Reader, body.len());
    let mut response = Response::new(Full::new(until_sent(body, charge)));
    *response.status_mut() = answer.status;
    let media_type = HeaderValue::from_static(answer.media_type);
    response.headers_mut().insert(CONTENT_TYPE, media_type);
    response
}
