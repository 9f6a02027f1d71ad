//! The gRPC front end: `diskward.v1`, with health and reflection.

mod access;
mod errors;
mod offline_publish;
mod pager;
mod remote;
pub mod replies;
mod requests;
mod response;
mod router;
mod service;
mod slots;
mod streams;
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
    access::Role, generated::diskward_server::DiskwardServer, router::Router, service::Service,
};
use super::gate::{Budget, Gate, Limits, Peer};
use crate::proto;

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
pub async fn serve(
    local: UnixListener,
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
    let router = |identify| Router::new(diskward.clone(), others.clone(), identify);
    let server =
        || Server::builder().http2_max_pending_accept_reset_streams(Some(MAX_ABANDONED_CALLS));
    let budget = Budget::new(&gate, Limits::API);
    let incoming = UnixListenerStream::new(local)
        .then(async |accepted| match accepted {
            Ok(stream) => budget.admit(stream).await,
            Err(error) => {
                gate.refused_connection("accept_failed", None, error);
                sleep(ACCEPT_PAUSE).await;
                None
            }
        })
        .filter_map(|admitted| admitted.map(io::Result::Ok));
    let operator = router(|request| Some((request.get::<Peer>()?.clone(), Role::Operator)));
    let local = server().serve_with_incoming_shutdown(operator, incoming, report_health);
    let remote = async {
        let Some((listener, tls)) = remote else {
            return Ok(());
        };
        server()
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .serve_with_incoming_shutdown(
                router(remote::identify),
                remote::incoming(listener, tls, Budget::new(&gate, Limits::REMOTE)),
                gate.closed(),
            )
            .await
    };
    tokio::try_join!(local, remote)?;
    Ok(())
}
