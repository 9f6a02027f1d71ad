//! Surviving a ledger that is lost or old.
//!
//! The inventory follows the ledger. An entry that the ledger knows nothing of, or has as it was
//! earlier, is *lost*, and stays so until an operator recovers it or gives it up.

mod backup;
mod behind;
mod copying;
mod members;
mod mounts;
mod recover;
mod signs;
mod waiting;

use std::{
    path::PathBuf,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

pub use self::{
    recover::{Recovered, Recovery},
    waiting::Advice,
};
use crate::{
    config::Config,
    ledger::inventory::{self, Inventory},
    model::{InventoryEntry, MemberName, Page, Reason, Result, Unexplained, refuse},
    support::blocking,
};

/// A hung file system costs one thread, and holds nobody up for longer than this.
const PATIENCE: Duration = Duration::from_secs(10);

/// The inventory, and what is known of how it differs from the ledger.
#[derive(Default)]
pub struct LiveInventory {
    dirs: Arc<[PathBuf]>,
    state_dir: PathBuf,
    /// Absent for a standalone sidecar.
    member: Option<MemberName>,
    file: Arc<tokio::sync::Mutex<Option<Inventory>>>,
    /// Held from reading the ledger to writing the inventory, so that no older copy wins.
    turn: tokio::sync::Mutex<()>,
    hints: Mutex<Vec<copying::Hint>>,
    has_hints: Notify,
    sweep_due: Notify,
    unexplained_changed: Notify,
    reviewing: tokio::sync::Mutex<()>,
    unexplained: Mutex<Arc<[Unexplained]>>,
    has_lost: AtomicBool,
    /// Every entry has been compared with the ledger since the start.
    is_compared: AtomicBool,
    /// The ledger is unused, and the plugins' listings may yet show that it is not the first.
    is_ledger_unused: AtomicBool,
    listings_due: OnceLock<Instant>,
}

impl LiveInventory {
    pub fn new(config: &Config) -> Self {
        Self {
            dirs: config.inventory_dirs.as_slice().into(),
            state_dir: config.state_dir.clone(),
            member: config.cluster.as_ref().map(|it| it.member.clone()),
            ..Self::default()
        }
    }

    pub(super) fn has_lost(&self) -> bool {
        self.has_lost.load(Relaxed)
    }

    async fn page(
        &self,
        only_lost: bool,
        before: Option<String>,
        size: u32,
    ) -> Result<Page<InventoryEntry>> {
        self.with(move |it| it.page(only_lost, before.as_deref(), size))
            .await
    }

    /// Works on the inventory, which is opened again after any failure.
    pub(super) async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Inventory) -> inventory::Result<T> + Send + 'static,
    ) -> Result<T> {
        let dirs = self.dirs.clone();
        let run = async {
            let mut slot = self.file.clone().lock_owned().await;
            blocking::start(move || {
                let mut inventory = slot.take().map_or_else(|| Inventory::open(&dirs), Ok)?;
                let result = work(&mut inventory);
                match &result {
                    Ok(_) => *slot = Some(inventory),
                    Err(error) if error.is_damage() => inventory.discard()?,
                    Err(_) => {}
                }
                result
            })
            .await
        };
        let why = match timeout(PATIENCE, run).await {
            Ok(Ok(Ok(result))) => return Ok(result),
            Ok(Ok(Err(error))) => error.to_string(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "its file system does not answer".to_owned(),
        };
        let place = self.dirs.first().cloned().unwrap_or_default();
        refuse!(
            Reason::WrongState,
            "cannot use the inventory in {}: {why}; check inventory_dir, its permissions and its free space",
            place.display()
        )
    }
}
