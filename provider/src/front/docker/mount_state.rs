//! What the ledger cannot know of a Mount: whether the engine heard the answer.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use super::{Result, attempts::Attempts, holder};
use crate::{
    engine::Engine,
    model::{AssetId, OperationId, Publication},
    support::sync::lock,
};

/// One for each disk. A Mount holds the lock throughout, and so does any release of a stale hold.
pub type SharedState = Arc<tokio::sync::Mutex<MountState>>;

pub struct MountState {
    /// No Mount has been asked for or answered since.
    pub mounted_at: Instant,
    /// A publish whose answer Podman did not get. Its next Mount takes it over.
    pub unanswered: Option<OperationId>,
}

pub struct MountStates {
    /// An earlier process may have answered a Mount just before this.
    started_at: Instant,
    disks: Mutex<HashMap<AssetId, SharedState>>,
}

impl MountStates {
    /// Runs before the first Mount, when any pending publish is one that lost its caller.
    pub async fn recover(engine: &Engine, attempts: &Arc<Attempts>) -> Result<Self> {
        let mount_states = Self {
            started_at: Instant::now(),
            disks: Mutex::default(),
        };
        for publication in mounted_here(engine).await? {
            let disk = publication.disk.id;
            for (holder, id) in engine.pending_publishes(&publication).await? {
                if !holder::of_engines(&publication).any(|it| *it == holder) {
                    continue;
                }
                if holder::is_podman(&holder) {
                    mount_states.of(disk).lock().await.unanswered = Some(id);
                } else {
                    attempts.abandon(disk, id);
                }
            }
        }
        attempts.recover(engine).await?;
        Ok(mount_states)
    }

    pub fn of(&self, disk: AssetId) -> SharedState {
        let fresh = || {
            SharedState::new(tokio::sync::Mutex::new(MountState {
                mounted_at: self.started_at,
                unanswered: None,
            }))
        };
        lock(&self.disks).entry(disk).or_insert_with(fresh).clone()
    }

    /// Drops what is known of the disks that are no longer mounted.
    pub fn prune(&self, mounted: &[Publication], quiet_for: Duration) {
        lock(&self.disks).retain(|disk, state| {
            let idle =
                Arc::get_mut(state).is_some_and(|it| it.get_mut().mounted_at.elapsed() > quiet_for);
            !idle || mounted.iter().any(|it| it.disk.id == *disk)
        });
    }
}

/// This node's publications that an engine holds.
pub async fn mounted_here(engine: &Engine) -> Result<Vec<Publication>> {
    let mut publications = engine.publications_here().await?;
    publications.retain(|it| holder::of_engines(it).next().is_some());
    Ok(publications)
}
