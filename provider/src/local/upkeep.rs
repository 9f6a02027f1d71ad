//! The work that no call asks for.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{Driver, copying, error::Result, pool::Part, space::holes};
use crate::model::AssetKind;

const REFILL_EVERY: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_mins(1);

impl Driver {
    /// Removes what an earlier run was making when it ended. Blocks.
    pub(super) fn clear_up(&self) -> io::Result<()> {
        for (id, part) in self.pool.files()? {
            // A record alone may be that of an image which an operator has moved for a while.
            if part != Part::Draft || self.pool.metadata(&id, Part::Image)?.is_some() {
                continue;
            }
            let record = self.pool.record(&id).ok();
            let (source, group) = record.map(|it| (it.source, it.group)).unwrap_or_default();
            group.map_or(Ok(()), |it| self.remove_group(&it))?;
            if let Some(source) = source.and_then(|it| self.pool.image(&it).ok()) {
                copying::thaw_source(&source)?;
            }
            tracing::info!("removing {id}, which was not finished");
            self.pool.remove(&id)?;
        }
        Ok(())
    }

    fn refill_all(&self) -> Result<()> {
        let mut outcome = Ok(());
        for id in self.pool.ids(AssetKind::Disk)? {
            if (self.pool.metadata(&id, Part::Image)?).is_some_and(|it| holes(&it) > 0)
                && let Some(file) = self.pool.file(&id, Part::Image)?
            {
                outcome = outcome.and(self.space.refill(&self.pool, &file));
            }
        }
        outcome
    }

    fn unshare_all(&self) -> io::Result<()> {
        for (id, part) in self.pool.files()? {
            if (id.kind(), part) == (AssetKind::Snapshot, Part::Twin) {
                self.unshare(&id);
            }
        }
        Ok(())
    }
}

/// For a pool that was copied sparsely or was thin, and for any way to punch a hole that turning off
/// a device's discards does not close.
pub async fn refill(driver: Arc<Driver>) {
    let mut was_failing = false;
    while driver.space.is_reserved() {
        let driver = driver.clone();
        let failure = spawn_blocking(move || driver.refill_all().err()).await;
        let failure = failure.ok().flatten();
        if let Some(why) = failure.as_ref().filter(|_| !was_failing) {
            tracing::warn!("part of a disk's space is not reserved: {why}");
        }
        was_failing = failure.is_some();
        sleep(REFILL_EVERY).await;
    }
}

/// Gives reserved disks their blocks back after a snapshot.
pub async fn unshare(driver: Arc<Driver>) {
    loop {
        let working = driver.clone();
        if let Ok(Err(why)) = spawn_blocking(move || working.unshare_all()).await {
            tracing::warn!("cannot look for snapshots that share blocks: {why}");
        }
        let _ = timeout(RETRY, driver.shared.notified()).await;
    }
}
