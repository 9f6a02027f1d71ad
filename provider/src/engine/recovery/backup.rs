//! Copying the ledger while it is in use.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Mutex,
};

use crate::{
    engine::Engine,
    ledger::Store,
    model::{Reason, Result, Site, Time},
    rules,
    support::sync::lock,
};

const UNNAMED: &str = "backup-being-sent.db";

impl Engine {
    /// Writes a copy of the ledger that will open with its plugins paused, and returns its size.
    pub async fn back_up(&self, to: PathBuf) -> Result<u64> {
        let sites = self.setup().sites();
        let (store, now) = (self.ledger.store().clone(), self.clock.now());
        let copy = move || write(&*store, &to, &sites, now);
        tokio::task::spawn_blocking(copy)
            .await
            .map_err(|_| crate::engine::shutting_down())?
    }

    /// The same copy, in a file that has no name and so goes when it is closed.
    pub async fn back_up_unnamed(&self) -> Result<File> {
        let path = self.config().state_dir.join(UNNAMED);
        let (store, sites, now) = (
            self.ledger.store().clone(),
            self.setup().sites(),
            self.clock.now(),
        );
        let copy = move || {
            static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
            let _turn = lock(&ONE_AT_A_TIME);
            // A crash may have left one.
            let _ = fs::remove_file(&path);
            write(&*store, &path, &sites, now)?;
            let opened = File::open(&path).and_then(|it| fs::remove_file(&path).map(|()| it));
            Ok(opened.map_err(|why| {
                Reason::WrongState.because(format!("cannot read the backup: {why}"))
            })?)
        };
        tokio::task::spawn_blocking(copy)
            .await
            .map_err(|_| crate::engine::shutting_down())?
    }
}

fn write(store: &dyn Store, to: &Path, sites: &[Site], now: Time) -> Result<u64> {
    store.back_up(to, &|tx| {
        rules::plugins::halt_procedures(tx)?;
        rules::plugins::pause_for_backup(tx, sites, now)
    })
}
