//! The gRPC front end: `diskward.v1`, with health and reflection.

mod errors;
mod gate;
pub mod replies;
mod requests;
mod service;
mod streams;

use std::sync::Arc;

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{server::NamedService, transport::Server};
use tonic_health::ServingStatus;

pub use self::gate::Gate;
use self::service::Service;
use crate::proto::{self, diskward_server::DiskwardServer};

const MAX_REQUEST_BYTES: usize = 256 << 10;
/// The default of 20 closes a connection whose client abandons a burst of calls.
const MAX_ABANDONED_CALLS: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the API server failed: {0}")]
    Transport(#[from] tonic::transport::Error),
    #[error("cannot describe the API: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
}

/// Serves until the gate has closed and the calls under way have been answered.
pub async fn serve(listener: UnixListener, gate: Arc<Gate>) -> Result<(), Error> {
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
    let life = async {
        if gate.opened().await.is_some() {
            report(ServingStatus::Serving).await;
        }
        gate.closing().await;
        report(ServingStatus::NotServing).await;
        gate.closed().await;
    };
    let diskward = DiskwardServer::new(Service::new(gate.clone()))
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    Server::builder()
        .http2_max_pending_accept_reset_streams(Some(MAX_ABANDONED_CALLS))
        .add_service(diskward)
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(UnixListenerStream::new(listener), life)
        .await?;
    Ok(())
}
