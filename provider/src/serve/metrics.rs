//! The Prometheus endpoint.

use std::{net::SocketAddr, sync::Arc};

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use tokio::net::TcpListener;

use super::Error;
use crate::{
    gate::{Admitted, Gate},
    metrics::Metrics,
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn bind(address: SocketAddr) -> Result<TcpListener, Error> {
    let failed = |source| Error::Listen {
        address: format!("{address} (metrics_listen)"),
        source,
    };
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    tracing::info!(address = %listener.local_addr().map_err(failed)?, "serving metrics");
    Ok(listener)
}

pub async fn serve(
    listener: TcpListener,
    metrics: Arc<Metrics>,
    gate: Arc<Gate>,
) -> Result<(), Error> {
    let scraped = gate.clone();
    let scrape = async move || {
        if let Ok(engine) = scraped.engine()
            && let Err(error) = engine.refresh_metrics().await
        {
            tracing::warn!("the backlog metrics are stale: {error}");
        }
        ([(CONTENT_TYPE, OPEN_METRICS)], metrics.encode())
    };
    let listener = Admitted(listener, gate.clone());
    axum::serve(listener, Router::new().route("/metrics", get(scrape)))
        .with_graceful_shutdown(async move { gate.closed().await })
        .await
        .map_err(|source| Error::Listen {
            address: "metrics_listen".to_owned(),
            source,
        })
}
