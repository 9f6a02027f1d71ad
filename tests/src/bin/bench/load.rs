//! The load generator. Each caller has one connection, and all share one thread.

use std::{
    path::Path,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use csi_proto::{self as csi, controller_client::ControllerClient, volume_capability};
use diskward::{
    client::Client,
    proto::{self, diskward_client::DiskwardClient, submit_request::Request},
};
use tokio::{runtime::Runtime, task::JoinSet};
use tonic::transport::{Channel, Endpoint};

use crate::{figures::quantile, keys::KEYS};

const DISK_BYTES: u32 = 1 << 20;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
});

/// Whom to ask for a volume.
#[derive(Clone)]
pub enum Caller {
    Bare(ControllerClient<Channel>),
    Api {
        client: DiskwardClient<Channel>,
        plugin: &'static str,
        wait: bool,
    },
    /// The Rust client, which waits for each disk to be finished.
    Pipelined(Client, &'static str),
}

pub struct Timing {
    pub per_second: f64,
    pub median_ms: f64,
    pub p99_ms: f64,
}

pub fn connect(socket: &Path) -> Result<Channel, tonic::transport::Error> {
    RUNTIME.block_on(Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect())
}

impl Caller {
    pub fn bare(socket: &Path) -> Self {
        Self::Bare(ControllerClient::new(connect(socket).unwrap()))
    }

    /// Waits for each disk to be finished.
    pub fn api(socket: &Path, plugin: &'static str) -> Self {
        Self::Api {
            client: DiskwardClient::new(connect(socket).unwrap()),
            plugin,
            wait: true,
        }
    }

    pub fn pipelined(socket: &Path, plugin: &'static str) -> Self {
        let _inside = RUNTIME.enter();
        Self::Pipelined(Client::unix(socket).unwrap().pipelined(), plugin)
    }

    /// Waits only for each to be accepted.
    pub fn submitter(channel: Channel, plugin: &'static str) -> Self {
        Self::Api {
            client: DiskwardClient::new(channel),
            plugin,
            wait: false,
        }
    }

    pub async fn create(&mut self) -> Result<(), tonic::Status> {
        let name = KEYS.new_name();
        match self {
            Self::Bare(client) => drop(client.create_volume(volume(name)).await?),
            Self::Api {
                client,
                plugin,
                wait,
            } => {
                let operation = client
                    .submit(create(name, plugin, *wait))
                    .await?
                    .into_inner();
                assert!(
                    !*wait || operation.state() == proto::OperationState::Finished,
                    "{operation:?}"
                );
            }
            Self::Pipelined(client, plugin) => {
                let operation = client.submit(create(name, plugin, true)).await.unwrap();
                assert_eq!(
                    operation.state(),
                    proto::OperationState::Finished,
                    "{operation:?}"
                );
            }
        }
        Ok(())
    }

    /// Makes `count` volumes, `in_flight` at a time.
    pub fn load(&self, count: u64, in_flight: usize) -> Timing {
        let begun = Arc::new(AtomicU64::new(0));
        let started = Instant::now();
        let lane = |_| {
            let (mut caller, begun) = (self.clone(), begun.clone());
            async move {
                let mut took = Vec::new();
                while begun.fetch_add(1, Ordering::Relaxed) < count {
                    let sent = Instant::now();
                    caller.create().await.unwrap();
                    took.push(millis(sent.elapsed()));
                }
                took
            }
        };
        let lanes = RUNTIME.block_on(async {
            (0..in_flight)
                .map(lane)
                .collect::<JoinSet<_>>()
                .join_all()
                .await
        });
        let per_second = count as f64 / started.elapsed().as_secs_f64();
        let mut took = lanes.concat();
        Timing {
            per_second,
            median_ms: quantile(&mut took, 0.5),
            p99_ms: quantile(&mut took, 0.99),
        }
    }
}

pub fn millis(span: Duration) -> f64 {
    span.as_secs_f64() * 1e3
}

pub fn create(name: String, plugin: &str, wait: bool) -> proto::SubmitRequest {
    let disk = proto::CreateDisk {
        name,
        size_bytes: DISK_BYTES.into(),
        plugin: plugin.to_owned(),
        ..Default::default()
    };
    proto::SubmitRequest {
        wait_ms: if wait { 60_000 } else { 0 },
        request: Some(Request::CreateDisk(disk)),
        ..Default::default()
    }
}

pub fn volume(name: String) -> csi::CreateVolumeRequest {
    let mode = volume_capability::access_mode::Mode::SingleNodeWriter.into();
    csi::CreateVolumeRequest {
        name,
        capacity_range: Some(csi::CapacityRange {
            required_bytes: DISK_BYTES.into(),
            limit_bytes: 0,
        }),
        volume_capabilities: vec![csi::VolumeCapability {
            access_type: Some(volume_capability::AccessType::Mount(Default::default())),
            access_mode: Some(volume_capability::AccessMode { mode }),
        }],
        ..Default::default()
    }
}
