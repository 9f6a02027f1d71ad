//! The built-in driver: a CSI server whose volumes are files on loop devices.
//!
//! It knows nothing of the sidecar. All that it remembers is in its pool's directory, and it asks
//! the kernel what is attached and mounted, so it may be killed at any moment.

mod controller;
mod copying;
mod error;
mod file_system;
mod groups;
mod id;
mod identity;
mod node;
mod pool;
mod publishing;
mod request;
mod snapshots;
mod space;
mod staging;
mod turns;
mod upkeep;
mod volumes;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use csi_proto::{
    controller_server::ControllerServer, group_controller_server::GroupControllerServer,
    identity_server::IdentityServer, node_server::NodeServer,
};
use rustix::thread::{CapabilitySet, capabilities};
use tokio::{net::UnixListener, sync::Notify, task::spawn_blocking};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Response, Status, transport::Server};

use self::{error::Result, id::Stem, pool::Pool, space::Space, turns::Turns};
use crate::{
    host::loops,
    model::{Overcommit, Size},
};

pub struct Settings {
    pub directory: PathBuf,
    /// Makes the disks thin.
    pub overcommit: Option<Overcommit>,
    pub keep_free: Option<Size>,
    /// A file beside the sidecar's ledger, which says that the pool has been made.
    pub marker: Option<PathBuf>,
}

pub struct Driver {
    pool: Pool,
    space: Space,
    turns: Turns,
    /// A snapshot has begun to share blocks with a reserved disk.
    shared: Notify,
    unsharing: Mutex<()>,
}

impl Driver {
    /// Takes the pool, and clears up after an earlier run. Blocks.
    pub fn open(settings: &Settings) -> io::Result<Self> {
        if !has_capability(CapabilitySet::SYS_ADMIN) {
            return Err(io::Error::other(
                "the local driver needs root, to attach and mount disks; run it as root, or in a container give it CAP_SYS_ADMIN",
            ));
        }
        loops::check()?;
        let driver = Self {
            space: Space::new(settings)?,
            pool: Pool::open(&settings.directory, settings.marker.as_deref())?,
            turns: Turns::default(),
            shared: Notify::new(),
            unsharing: Mutex::default(),
        };
        driver.clear_up()?;
        Ok(driver)
    }

    pub async fn serve(self, listener: UnixListener) -> Result<(), tonic::transport::Error> {
        let service = Service(Arc::new(self));
        tokio::spawn(upkeep::refill(service.0.clone()));
        tokio::spawn(upkeep::unshare(service.0.clone()));
        Server::builder()
            .http2_max_pending_accept_reset_streams(Some(4096))
            .add_service(IdentityServer::new(service.clone()))
            .add_service(ControllerServer::new(service.clone()))
            .add_service(GroupControllerServer::new(service.clone()))
            .add_service(NodeServer::new(service))
            .serve_with_incoming(UnixListenerStream::new(listener))
            .await
    }
}

fn has_capability(wanted: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|it| it.effective.contains(wanted))
}

#[derive(Clone)]
struct Service(Arc<Driver>);

type Reply<T> = Result<Response<T>, Status>;

impl Service {
    /// Waits for its turn with these volumes and snapshots. A call that is abandoned while it waits
    /// never starts, and one that has started runs to its end.
    async fn run<T: Send + 'static>(
        &self,
        about: impl IntoIterator<Item = Stem>,
        work: impl FnOnce(&Driver) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let turn = self.0.turns.take(about.into_iter().collect()).await;
        let driver = self.0.clone();
        let ended = spawn_blocking(move || {
            let _turn = turn;
            driver.pool.check_present()?;
            work(&driver)
        });
        let reply = ended
            .await
            .map_err(|crash| Status::internal(crash.to_string()))??;
        Ok(Response::new(reply))
    }
}
