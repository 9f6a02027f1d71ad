//! The Prometheus endpoint.

use std::sync::Arc;

use hyper::{Method, Request, StatusCode, body::Incoming};
use tokio::net::TcpListener;

use super::Error;
use crate::{
    front::gate::{
        Budget, Gate, Limits, Peer,
        http1::{self, Answer},
    },
    metrics::{Census, Metrics},
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(
    listener: TcpListener,
    metrics: Arc<Metrics>,
    gate: Arc<Gate>,
) -> Result<(), Error> {
    let budget = Budget::new(&gate, Limits::METRICS);
    let answer = move |peer, request| scrape(gate.clone(), metrics.clone(), peer, request);
    http1::serve(listener, budget, answer).await;
    Ok(())
}

async fn scrape(
    gate: Arc<Gate>,
    metrics: Arc<Metrics>,
    peer: Peer,
    request: Request<Incoming>,
) -> Answer {
    let _busy = peer.begin_call();
    let refuse = |status| Answer {
        status,
        media_type: "text/plain",
        body: "only GET /metrics is served here\n".into(),
    };
    if request.uri().path() != "/metrics" {
        return refuse(StatusCode::NOT_FOUND);
    }
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return refuse(StatusCode::METHOD_NOT_ALLOWED);
    }
    let _permit = peer.list_permit().await;
    let census = match gate.engine() {
        Ok(engine) => engine.refresh_metrics().await,
        Err(_) => Census::default(),
    };
    Answer {
        status: StatusCode::OK,
        media_type: OPEN_METRICS,
        body: metrics.encode(&census).into(),
    }
}
