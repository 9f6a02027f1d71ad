//! Prunes history that is older than `retention`.

use std::{sync::Arc, time::Duration};

use crate::{
    engine::Engine,
    host::boot::Uptime,
    model::Result,
    rules::{
        calendar::{self, Watched},
        retention,
    },
    support::backoff::doubling,
};

/// The first pause between rounds. Later ones are longer.
const FIRST_PRUNING: Duration = Duration::from_mins(1);

impl Engine {
    /// Rounds come sooner after a start, so that a short run's time is counted too.
    pub(in crate::engine) async fn prune(self: Arc<Self>) {
        let mut last = None;
        for pause in doubling(FIRST_PRUNING, calendar::LONGEST_ROUND) {
            let retention = self.config().retention;
            if let Err(error) = self.prune_once(retention, &mut last).await {
                tracing::warn!("cannot prune old history: {error}");
            }
            tokio::time::sleep(pause.min(calendar::round(retention))).await;
        }
    }

    /// `last` is the ledger's count of time after the last round, and when that was.
    async fn prune_once(
        &self,
        retention: Duration,
        last: &mut Option<(Duration, Uptime)>,
    ) -> Result<()> {
        let watched = last.map(|(passed, at)| Watched {
            from: passed,
            span: at.elapsed(),
        });
        let age = self
            .transact(move |tx, env| calendar::count_time(tx, env.now, watched, retention))
            .await?;
        *last = Some((age.passed, Uptime::now()));
        if let Some(cutoff) = age.cutoff {
            while self
                .transact(move |tx, env| retention::prune(tx, env.now, cutoff.min(env.now)))
                .await?
            {}
        }
        Ok(())
    }
}
