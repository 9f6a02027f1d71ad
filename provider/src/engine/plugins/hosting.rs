//! The set of plugins: starting them, reloading them, and reacting when one connects.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, Weak},
};

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{
    config::Config,
    engine::{Engine, Report},
    model::{AssetKind, ProfileName, Site, Text},
    plugin::{self, Capacity, DriverCheck, Plugin, Supervision},
    rules,
    support::shared::Shared,
};

/// The claim that each kind's look-ups last reached.
pub type Cursors = BTreeMap<AssetKind, String>;

/// A configured plugin.
pub struct Hosted {
    pub site: Site,
    pub plugin: Arc<Plugin>,
    /// Held for the length of a reconciliation, so that rounds never overlap.
    pub round: tokio::sync::Mutex<Cursors>,
    pub last_round: Mutex<Option<Report>>,
    /// The findings that the history has been told of.
    pub announced: Mutex<BTreeSet<String>>,
    /// The questions about each profile's capacity.
    pub capacities: Mutex<BTreeMap<Option<ProfileName>, CapacityQuestion>>,
    removed: CancellationToken,
}

type CapacityQuestion = Arc<Shared<Result<Capacity, Text>>>;

impl Engine {
    /// Takes a new configuration. Work under way keeps its stored requests.
    pub async fn reload(self: &Arc<Self>, config: Config) {
        self.host(Arc::new(config)).await;
        self.spawn(self.clone().wake_all(None));
        self.reloaded.notify_waiters();
    }

    pub(in crate::engine) async fn host(self: &Arc<Self>, config: Arc<Config>) {
        let (mut plugins, mut gone) = (BTreeMap::new(), Vec::new());
        for (name, hosted) in &self.setup().plugins {
            if (config.plugins.get(name)).is_some_and(|new| hosted.plugin.reconfigure(new)) {
                plugins.insert(name.clone(), hosted.clone());
            } else {
                gone.push(hosted.clone());
            }
        }
        // The old copy ends before the new one starts, or is left for it to take back.
        stop_all(gone.iter().cloned()).await;
        // At a start, that was done before the ledger was opened.
        if !self.setup().plugins.is_empty() {
            plugin::reclaim_strays(&config).await;
        }
        gone.iter()
            .for_each(|hosted| self.metrics.forget_plugin(&hosted.site.plugin));

        let mut started = Vec::new();
        for (name, settings) in &config.plugins {
            plugins.entry(name.clone()).or_insert_with(|| {
                let site = settings.offer.site.clone();
                let is_confirmed = settings.driver.is_some();
                let check = driver_check(Arc::downgrade(self), site.clone(), is_confirmed);
                let (supervision, metrics) =
                    (Supervision::new(&config, name), self.metrics.clone());
                let hosted = Arc::new(Hosted {
                    site,
                    plugin: Plugin::start(settings.clone(), supervision, metrics, check),
                    round: Default::default(),
                    last_round: Mutex::default(),
                    announced: Mutex::default(),
                    capacities: Mutex::default(),
                    removed: CancellationToken::new(),
                });
                started.push(hosted.clone());
                hosted
            });
        }
        self.change_setup(|setup| (setup.config, setup.plugins) = (config, plugins));
        self.members_changed.notify_one();
        for hosted in started {
            let (engine, removed) = (self.clone(), hosted.removed.clone());
            self.spawn(async move {
                let tasks = async {
                    tokio::join!(
                        engine.resume_on_connect(&hosted),
                        engine.chronicle(&hosted),
                        engine.reconcile_regularly(&hosted),
                        engine.check_mounts_regularly(&hosted)
                    )
                };
                removed.run_until_cancelled(tasks).await;
            });
        }
    }

    async fn resume_on_connect(self: &Arc<Self>, hosted: &Hosted) {
        let mut health = hosted.plugin.health();
        loop {
            self.members_changed.notify_one();
            if health.borrow_and_update().facts.is_ok() {
                let plugin = hosted.site.plugin.clone();
                self.clone().wake_all(Some(plugin)).await;
            }
            if health.changed().await.is_err() {
                return;
            }
        }
    }
}

/// A plugin counts as up only once the ledger agrees that it is the right one.
fn driver_check(engine: Weak<Engine>, site: Site, confirmed: bool) -> DriverCheck {
    Arc::new(move |facts| {
        let (engine, site) = (engine.upgrade(), site.clone());
        Box::pin(async move {
            let engine = engine.ok_or_else(|| crate::engine::shutting_down().message)?;
            let greeted = engine
                .transact(move |tx, _| rules::plugins::record_driver(tx, &site, &facts, confirmed))
                .await;
            greeted.map_err(|error| Text::new(error.to_string()))
        })
    })
}

pub async fn stop_all(plugins: impl Iterator<Item = Arc<Hosted>>) {
    let stop = |hosted: Arc<Hosted>| async move {
        hosted.removed.cancel();
        hosted.plugin.stop().await;
    };
    plugins.map(stop).collect::<JoinSet<()>>().join_all().await;
}
