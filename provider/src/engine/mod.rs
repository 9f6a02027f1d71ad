//! Runs the rules against the ledger and the plugins.
//!
//! A front end only asks: every change of more than one step belongs to a task of
//! the engine, so a caller that hangs up interrupts nothing.

mod clock;
mod cluster;
mod crash;
mod data;
mod history;
mod mounts;
mod plugins;
mod reconcile;
mod recovery;
mod run;
mod transact;
mod views;
mod watchers;

use std::{
    collections::BTreeMap,
    pin::Pin,
    sync::{Arc, Mutex},
};

use tokio::sync::Notify;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    clock::Clock, cluster::LeaseGuard, plugins::Hosted, recovery::LiveInventory, watchers::Watchers,
};
pub use self::{
    cluster::MemberView,
    data::{CopyReport, TrashView},
    history::EventFilter,
    plugins::{PluginAction, PluginStatus, Pool},
    reconcile::reconcile_offline,
    recovery::{Advice, Recovered, Recovery},
    run::{Delivery, Follower, HEARTBEAT, Mode, Subscription},
    views::{
        DiskView, Forecast, LeftoverView, Notice, OperationView, Problem, Report, SnapshotView,
        is_lost,
    },
};
use crate::{
    config::Config,
    ledger::{Ledger, Store},
    metrics::Metrics,
    model::{
        Error, FrameworkName, Incarnation, MemberName, OperationKey, PluginName, Reason, Refusal,
        Result, Site, Text,
    },
    plugin::Plugin,
    rules::{Ring, members::Joined},
    support::sync::lock,
};

pub struct Engine {
    ledger: Ledger,
    clock: Clock,
    metrics: Arc<Metrics>,
    setup: Mutex<Arc<Setup>>,
    workers: run::Workers,
    intake: run::Intake,
    peer_news: run::PeerNews,
    guard: LeaseGuard,
    inventory: LiveInventory,
    owners: mounts::Owners,
    gauges: mounts::Gauges,
    /// Has the members read again.
    members_changed: Notify,
    ring_changed: Notify,
    reloaded: Notify,
    /// An operation of several steps may be without a driver.
    procedure_due: Notify,
    purge_due: Notify,
    operations: Watchers<OperationKey, run::Change>,
    frameworks: Watchers<FrameworkName, ()>,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

/// What a reload, or a change in the cluster, replaces. Each transaction sees one of these.
#[derive(Clone)]
struct Setup {
    joined: Joined,
    ring: Arc<Ring>,
    config: Arc<Config>,
    plugins: BTreeMap<PluginName, Arc<Hosted>>,
}

impl Setup {
    /// Of a process that has just joined, and has no plugins yet.
    fn new(joined: Joined, config: Arc<Config>) -> Arc<Self> {
        Arc::new(Self {
            joined,
            ring: Arc::default(),
            config,
            plugins: BTreeMap::new(),
        })
    }

    fn plugin(&self, name: &PluginName) -> Option<&Arc<Plugin>> {
        self.plugins.get(name).map(|hosted| &hosted.plugin)
    }

    fn sites(&self) -> Vec<Site> {
        self.plugins.values().map(|it| it.site.clone()).collect()
    }
}

impl Engine {
    /// Joins the ledger. Unfinished work resumes in the background, and holds up no new work.
    pub async fn start(
        config: Config,
        store: Arc<dyn Store>,
        metrics: Arc<Metrics>,
    ) -> Result<Arc<Self>> {
        let (ledger, signals) = Ledger::start(store, metrics.clone())?;
        let (clock, config) = (Clock::start(), Arc::new(config));
        let inventory = LiveInventory::new(&config);
        inventory.restore_mark_and_members(&ledger).await?;
        inventory
            .detect_earlier_ledger(&ledger, &config, clock.now())
            .await?;
        let (joined, until) = cluster::first_join(&ledger, &clock, &config).await?;
        let engine = Arc::new(Self {
            ledger,
            clock,
            metrics,
            guard: LeaseGuard::new(&joined.me, until),
            inventory,
            owners: mounts::Owners::default(),
            gauges: mounts::Gauges::default(),
            members_changed: Notify::new(),
            ring_changed: Notify::new(),
            reloaded: Notify::new(),
            procedure_due: Notify::new(),
            purge_due: Notify::new(),
            setup: Mutex::new(Setup::new(joined, config.clone())),
            workers: run::Workers::default(),
            intake: run::Intake::default(),
            peer_news: run::PeerNews::default(),
            operations: Watchers::default(),
            frameworks: Watchers::default(),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        if let Some(cluster) = &config.cluster {
            let writer = engine.ledger.lease_writer()?;
            engine.spawn(engine.clone().keep_leases(writer, cluster.lease));
            engine.spawn(engine.clone().follow_members(cluster.lease));
            engine.spawn(engine.clone().follow_peers());
            engine.spawn(engine.clone().report_strays_regularly());
            engine.spawn(engine.clone().migrate_when_possible());
        } else if let Err(error) = engine.find_moved_mounts().await {
            tracing::warn!("cannot look for mounts outside mount_root: {error}");
        }
        engine.keep_inventory().await;
        engine.host(config).await;
        engine.spawn(engine.clone().dispatch(signals));
        engine.spawn(engine.clone().resume_work());
        engine.spawn(engine.clone().resume_sequences());
        engine.spawn(engine.clone().drive_procedures());
        engine.spawn(engine.clone().purge_trash());
        engine.spawn(engine.clone().keep_schedules());
        engine.spawn(engine.clone().record_secrets());
        engine.spawn(engine.clone().write_missing_notes());
        engine.spawn(engine.clone().prune());
        engine.spawn(engine.clone().watch_disks());
        Ok(engine)
    }

    /// Calls under way are dropped: each is on record, and is replayed by its next owner.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        if self.config().cluster.is_some() {
            self.leave().await;
        }
        self.ledger.close().await;
        plugins::stop_all(self.setup().plugins.values().cloned()).await;
    }

    pub fn config(&self) -> Arc<Config> {
        self.setup().config.clone()
    }

    pub fn member(&self) -> MemberName {
        self.setup().joined.me.member.clone()
    }

    /// Why the ledger cannot be written, if it cannot.
    pub fn ledger_fault(&self) -> Option<Text> {
        let lapse = self.guard.check().err();
        (lapse.map(|error| Text::new(error.to_string()))).or(self.ledger.fault().borrow().clone())
    }

    pub fn ledger_location(&self) -> String {
        self.ledger.store().location()
    }

    fn setup(&self) -> Arc<Setup> {
        lock(&self.setup).clone()
    }

    fn change_setup(&self, change: impl FnOnce(&mut Setup)) {
        change(Arc::make_mut(&mut lock(&self.setup)));
    }

    fn me(&self) -> Incarnation {
        self.setup().joined.me.clone()
    }

    fn count_fenced<T>(&self, written: Result<T>) -> Result<T> {
        if matches!(written, Err(Error::Fenced)) {
            self.metrics.fenced();
        }
        written
    }

    /// Runs a task until it ends or the engine stops.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Boxed, or each wrapper below would copy the whole of it, and be compiled again for it.
        let task: Pin<Box<dyn Future<Output = ()> + Send>> = Box::pin(task);
        self.tasks
            .spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    /// Waits for something that a stop would keep from ever happening.
    async fn unless_stopping<T>(&self, wait: impl Future<Output = T>) -> Result<T, Refusal> {
        self.stopping
            .run_until_cancelled(wait)
            .await
            .ok_or_else(shutting_down)
    }
}

pub fn shutting_down() -> Refusal {
    Reason::ShuttingDown
        .because("the sidecar is shutting down; accepted work resumes when it starts again")
}
