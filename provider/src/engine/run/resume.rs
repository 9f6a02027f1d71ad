//! Resumes unfinished work at start, and after the ledger has failed.

use std::{sync::Arc, time::Duration};

use super::worker::{LONGEST_PAUSE, ledger_pauses};
use crate::{
    engine::Engine,
    model::{Intent, KEY, PluginName, Range, Read, Result},
    rules,
};

/// How often an idle sidecar checks its ledger's files.
const FILE_CHECKS: Duration = Duration::from_secs(1);

impl Engine {
    /// Resumes all unfinished work now, and again whenever the ledger comes back
    /// from a fault, since a commit that seemed to fail told nobody of its changes.
    pub(in crate::engine) async fn resume_work(self: Arc<Self>) {
        let mut fault = self.ledger.fault();
        let resume = async {
            loop {
                // A fault that comes and goes meanwhile shows only as a change.
                fault.mark_unchanged();
                self.clone().wake_all(None).await;
                self.operations.tell_all();
                self.frameworks.tell_all();
                if fault.changed().await.is_err() || fault.wait_for(Option::is_none).await.is_err()
                {
                    return;
                }
            }
        };
        tokio::join!(resume, self.probe_ledger(), self.watch_ledger());
    }

    /// Even an idle sidecar must notice a lost file while it can still save the contents, and
    /// an idle member must leave a trace, for a restore to be missing.
    async fn watch_ledger(&self) {
        let lease = self.config().cluster.as_ref().map(|cluster| cluster.lease);
        loop {
            tokio::time::sleep(lease.unwrap_or(FILE_CHECKS)).await;
            self.ledger.check_files().await;
            if lease.is_some() && self.guard.check().is_ok() {
                // The writer reports a failure.
                let _ = self.ledger.count_commit().await;
            }
        }
    }

    /// Only a write can show that a fault has passed, and the workers all wait for that.
    async fn probe_ledger(&self) {
        let mut fault = self.ledger.fault();
        while fault.wait_for(Option::is_some).await.is_ok() {
            for pause in ledger_pauses(Duration::from_secs(1)) {
                tokio::time::sleep(pause).await;
                let touched = self.transact(|tx, env| rules::members::touch(tx, env));
                if touched.await.is_ok() {
                    break;
                }
            }
        }
    }

    /// Wakes every intent that concerns this member, or those of one plugin.
    pub(in crate::engine) async fn wake_all(self: Arc<Self>, plugin: Option<PluginName>) {
        let mut after = None;
        for pause in ledger_pauses(LONGEST_PAUSE) {
            self.guard.held().await;
            match self.wake_from(plugin.as_ref(), &mut after).await {
                Ok(()) => return,
                Err(error) => tracing::error!(
                    "cannot read the unfinished work, and will keep trying: {error}"
                ),
            }
            self.wait_for_ledger(pause).await;
        }
    }

    async fn wake_from(
        self: &Arc<Self>,
        plugin: Option<&PluginName>,
        after: &mut Option<String>,
    ) -> Result<()> {
        loop {
            // A turn in the writer's queue: intents on their way in are then seen, and
            // new work never waits behind more than a page of old.
            self.ledger.write(|_| Ok(())).await?;
            let from = after.clone();
            let rows = self
                .read(move |tx| tx.scan_each::<Intent>(Range::of(KEY, "").after(from.as_deref())))
                .await?;
            let setup = self.setup();
            *after = None;
            for (key, intent) in rows {
                match intent {
                    Ok(intent) if plugin.is_some_and(|name| *name != intent.site.plugin) => {}
                    Ok(intent) if setup.concerns_me(&intent) => self.wake(intent.id),
                    Ok(_) => {}
                    Err(error) => tracing::error!("cannot resume one piece of work: {error}"),
                }
                *after = Some(key);
            }
            if after.is_none() {
                return Ok(());
            }
        }
    }
}
