//! Raising a cluster's format, once every member can read the new one.

use std::{sync::Arc, time::Duration};

use crate::{
    engine::Engine,
    ledger::Fault,
    model::{FORMAT, MemberName, Result},
    rules::formats,
    support::backoff::doubling,
};

const CHECK_EVERY: Duration = Duration::from_secs(1);

impl Engine {
    /// The ledger's format, and the members that keep it from rising.
    pub async fn format(&self) -> Result<(u32, Vec<MemberName>)> {
        self.read(|tx| match formats::current(tx)? {
            FORMAT => Ok((FORMAT, Vec::new())),
            format => Ok((format, formats::older_than(tx, FORMAT)?)),
        })
        .await
    }

    /// Every member tries, so that another follows if the one that migrates dies.
    pub(in crate::engine) async fn migrate_when_possible(self: Arc<Self>) {
        let mut pauses = doubling(CHECK_EVERY, Duration::from_mins(5));
        loop {
            let pause = match self.format().await {
                Ok((FORMAT.., _)) => return,
                Ok((_, older)) if older.is_empty() => match self.migrate().await {
                    Ok(()) => None,
                    Err(error) => {
                        tracing::warn!("cannot migrate the ledger, and will try again: {error}");
                        pauses.next()
                    }
                },
                Ok(_) | Err(_) => None,
            };
            tokio::time::sleep(pause.unwrap_or(CHECK_EVERY)).await;
        }
    }

    async fn migrate(&self) -> Result<()> {
        let (store, stopping) = (self.ledger.store().clone(), self.stopping.clone());
        let progress = move |how_far: &str| {
            tracing::info!("{how_far}");
            match stopping.is_cancelled() {
                true => Err(Fault::new("the sidecar is stopping")),
                false => Ok(()),
            }
        };
        let migrated = tokio::task::spawn_blocking(move || store.migrate(&progress)).await;
        migrated.map_err(|_| crate::engine::shutting_down())?
    }
}
