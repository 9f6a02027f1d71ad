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

/// One disk's. A Mount holds the lock throughout, and so does whatever judges a mount stale.
pub type Turn = Arc<tokio::sync::Mutex<Recent>>;

pub struct Recent {
    /// No Mount has been asked for or answered since.
    pub mounted_at: Instant,
    /// Podman's publish that it was not told of, which its next Mount takes over.
    pub unanswered: Option<OperationId>,
}

pub struct Recents {
    /// An earlier process may have answered a Mount just before this.
    started_at: Instant,
    disks: Mutex<HashMap<AssetId, Turn>>,
}

impl Recents {
    /// Runs before the first Mount, when any pending publish is one that lost its caller.
    pub async fn recover(engine: &Engine, attempts: &Arc<Attempts>) -> Result<Self> {
        let recents = Self {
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
                    recents.of(disk).lock().await.unanswered = Some(id);
                } else {
                    attempts.abandon(disk, id);
                }
            }
        }
        attempts.recover(engine).await?;
        Ok(recents)
    }

    pub fn of(&self, disk: AssetId) -> Turn {
        let fresh = || {
            Turn::new(tokio::sync::Mutex::new(Recent {
                mounted_at: self.started_at,
                unanswered: None,
            }))
        };
        lock(&self.disks).entry(disk).or_insert_with(fresh).clone()
    }

    /// Drops what is known of the disks that are no longer mounted.
    pub fn prune(&self, mounted: &[Publication], quiet_for: Duration) {
        lock(&self.disks).retain(|disk, turn| {
            let idle =
                Arc::get_mut(turn).is_some_and(|it| it.get_mut().mounted_at.elapsed() > quiet_for);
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
