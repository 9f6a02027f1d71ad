//! Copying the ledger while it is in use.

use std::path::PathBuf;

use crate::{engine::Engine, model::Result, rules};

impl Engine {
    /// Writes a copy of the ledger that will open with its plugins paused, and returns its size.
    pub async fn back_up(&self, to: PathBuf) -> Result<u64> {
        let sites = self.setup().sites();
        let (store, now) = (self.ledger.store().clone(), self.clock.now());
        let copy =
            move || store.back_up(&to, &|tx| rules::plugins::pause_for_backup(tx, &sites, now));
        tokio::task::spawn_blocking(copy)
            .await
            .map_err(|_| crate::engine::shutting_down())?
    }
}
