//! The engine's standing tasks: passing on signals, resuming work and pruning history.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex},
    time::Duration,
};

use tracing::field::display;

use super::{
    Engine,
    operations::Change,
    worker::{LONGEST_PAUSE, ledger_pauses},
};
use crate::{
    host::boot::Uptime,
    ledger::{News, Signals},
    model::{
        AssetKind, Intent, KEY, Operation, OperationState, PluginName, Range, Read, Request,
        Result, Signal,
    },
    rules::{
        self,
        retention::{self, Watched},
    },
    support::{backoff::doubling, sync::lock},
};

/// How often an idle sidecar looks at its ledger's files.
const FILE_CHECKS: Duration = Duration::from_secs(1);
/// The first pause between rounds of pruning. Later ones are longer.
const FIRST_PRUNING: Duration = Duration::from_mins(1);

/// The operations whose end has yet to be logged, or even heard of.
struct Unlogged {
    commits: Signals,
    ended: Vec<Arc<Operation>>,
}

impl Unlogged {
    fn log(&mut self) {
        self.ended.drain(..).for_each(|ended| log_end(&ended));
    }

    fn log_the_rest(&mut self) {
        while let Ok(news) = self.commits.try_recv() {
            let News::Ours(signals) = news else { continue };
            for signal in signals {
                if let Signal::Ended(operation) = signal {
                    self.ended.push(operation);
                }
            }
        }
        self.log();
    }
}

impl Engine {
    pub(super) async fn dispatch(self: Arc<Self>, commits: Signals) {
        let ended = Vec::new();
        let unlogged = Arc::new(Mutex::new(Unlogged { commits, ended }));
        // A stop ends this task at once, and then commits whatever is queued.
        let rest = unlogged.clone();
        self.ledger.after_close(move || lock(&rest).log_the_rest());
        while let Some(news) = poll_fn(|cx| lock(&unlogged).commits.poll_recv(cx)).await {
            self.keeper.listen(&news);
            let (signals, change) = match news {
                News::Ours(signals) => (signals, Change::StillPending),
                News::Theirs(signals) => (signals, Change::Unknown),
                News::Missed => {
                    self.operations.tell_all();
                    self.frameworks.tell_all();
                    (vec![Signal::Members], Change::Unknown)
                }
            };
            for signal in signals {
                match signal {
                    Signal::Intent(id) => self.wake(id),
                    Signal::Offered(plugin, id) if self.setup().proposes_me(&plugin, id) => {
                        self.wake(id)
                    }
                    Signal::Offered(..) => {}
                    Signal::TakenOver(intent, from) => {
                        self.metrics.took_over();
                        tracing::info!(%intent, %from, "took over");
                    }
                    Signal::Operation(key) => self.operations.tell(&key, change.clone()),
                    Signal::Ended(operation) => {
                        self.operations
                            .tell(&operation.key, Change::Ended(operation.clone()));
                        self.metrics
                            .operation(operation.kind(), operation.state.into());
                        // A publish that ends like this takes its hold back.
                        if let (Some(Request::PublishDisk(_)), Some(disk), false) = (
                            &operation.request,
                            operation.asset.clone(),
                            operation.state == OperationState::Finished,
                        ) {
                            let engine = self.clone();
                            self.spawn(async move { engine.refresh_note(disk.id).await });
                        }
                        lock(&unlogged).ended.push(operation);
                    }
                    Signal::Framework(name) => self.frameworks.tell(&name, ()),
                    Signal::Plugin(name) => self.spawn(self.clone().wake_all(Some(name))),
                    Signal::Members => self.roster_changed.notify_one(),
                }
            }
            if !lock(&unlogged).ended.is_empty() {
                // Callers are answered first, since writing the log takes longer than that.
                tokio::task::yield_now().await;
                lock(&unlogged).log();
            }
        }
    }

    /// Resumes all unfinished work now, and again whenever the ledger comes back
    /// from a fault, since a commit that seemed to fail told nobody of its changes.
    pub(super) async fn recover(self: Arc<Self>) {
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
    pub(super) async fn wake_all(self: Arc<Self>, plugin: Option<PluginName>) {
        let mut after = None;
        for pause in ledger_pauses(LONGEST_PAUSE) {
            self.guard.held().await;
            match self.wake_from(plugin.as_ref(), &mut after).await {
                Ok(()) => return,
                Err(error) => tracing::error!(
                    "cannot read the unfinished work, and will keep trying: {error}"
                ),
            }
            self.wait_out_ledger(pause).await;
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

    /// Rounds come sooner after a start, so that a short run's time is counted too.
    pub(super) async fn prune(self: Arc<Self>) {
        let mut last = None;
        for pause in doubling(FIRST_PRUNING, retention::LONGEST_ROUND) {
            let retention = self.config().retention;
            if let Err(error) = self.prune_once(retention, &mut last).await {
                tracing::warn!("cannot prune old history: {error}");
            }
            tokio::time::sleep(pause.min(retention::round(retention))).await;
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
            .transact(move |tx, env| retention::count_time(tx, env.now, watched, retention))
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

fn log_end(ended: &Operation) {
    let name_of = |kind| ended.asset.as_ref()?.name_if(kind).map(display);
    macro_rules! log {
        ($level:ident) => {
            tracing::$level!(
                operation = %ended.key.id,
                framework = ended.key.framework.as_ref().map(display),
                disk = name_of(AssetKind::Disk),
                snapshot = name_of(AssetKind::Snapshot),
                plugin = ended.site.as_ref().map(|site| display(&site.plugin)),
                detail = ended.message.as_ref().map(display),
                "{} {}",
                ended.kind(),
                ended.state
            )
        };
    }
    if ended.state == OperationState::Failed {
        log!(warn)
    } else {
        log!(info)
    }
}
