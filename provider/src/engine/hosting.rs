//! The set of plugins: starting them, reloading them, and reacting when one connects.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
};

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{Engine, Report, Survey, survey::Cursors};
use crate::{
    config::Config,
    model::{PluginName, Reason, Result, Site, Text, refuse},
    plugin::{Plugin, Vet},
    rules,
    sync::lock,
};

/// A configured plugin.
pub struct Hosted {
    pub site: Site,
    pub plugin: Arc<Plugin>,
    /// Held for the length of a reconciliation, so that rounds never overlap.
    round: tokio::sync::Mutex<Cursors>,
    pub last_round: Mutex<Option<Report>>,
    removed: CancellationToken,
}

impl Engine {
    /// Takes a new configuration. Work under way keeps its stored requests.
    pub async fn reload(self: &Arc<Self>, config: Config) {
        self.host(Arc::new(config)).await;
        self.spawn(self.clone().sweep(None));
    }

    pub(super) async fn host(self: &Arc<Self>, config: Arc<Config>) {
        let (mut plugins, mut gone) = (BTreeMap::new(), Vec::new());
        for (name, hosted) in &self.setup().plugins {
            let same_site = config
                .catalog
                .plugins
                .get(name)
                .is_some_and(|offer| offer.site == hosted.site);
            if same_site
                && config
                    .plugins
                    .get(name)
                    .is_some_and(|new| hosted.plugin.reconfigure(new))
            {
                plugins.insert(name.clone(), hosted.clone());
            } else {
                gone.push(hosted.clone());
            }
        }
        // The old copy ends before the new one starts.
        stop_all(gone.iter().cloned()).await;
        gone.iter()
            .for_each(|hosted| self.metrics.forget_plugin(&hosted.site.plugin));

        let mut started = Vec::new();
        for ((name, settings), offer) in config.plugins.iter().zip(config.catalog.plugins.values())
        {
            plugins.entry(name.clone()).or_insert_with(|| {
                let vet = vet(
                    Arc::downgrade(self),
                    offer.site.clone(),
                    settings.driver.is_some(),
                );
                let hosted = Arc::new(Hosted {
                    site: offer.site.clone(),
                    plugin: Plugin::start(
                        name.clone(),
                        settings.clone(),
                        &config.state_dir,
                        self.metrics.clone(),
                        vet,
                    ),
                    round: Default::default(),
                    last_round: Mutex::default(),
                    removed: CancellationToken::new(),
                });
                started.push(hosted.clone());
                hosted
            });
        }
        self.change_setup(|setup| (setup.config, setup.plugins) = (config, plugins));
        self.roster_changed.notify_one();
        for hosted in started {
            let (engine, removed) = (self.clone(), hosted.removed.clone());
            self.spawn(async move {
                let tend = async {
                    tokio::join!(
                        engine.resume_on_connect(&hosted),
                        engine.reconcile_regularly(&hosted)
                    )
                };
                removed.run_until_cancelled(tend).await;
            });
        }
    }

    async fn resume_on_connect(self: &Arc<Self>, hosted: &Hosted) {
        let mut health = hosted.plugin.health();
        loop {
            self.roster_changed.notify_one();
            if health.borrow_and_update().facts.is_ok() {
                self.clone().sweep(Some(hosted.site.plugin.clone())).await;
            }
            if health.changed().await.is_err() {
                return;
            }
        }
    }

    /// A round follows every connection and every interval, however the last one went.
    async fn reconcile_regularly(&self, hosted: &Hosted) {
        let mut health = hosted.plugin.health();
        hosted.plugin.settled().await;
        loop {
            self.turn_to_reconcile(&hosted.site).await;
            health.mark_unchanged();
            self.round(hosted).await;
            let connected = async {
                while health.changed().await.is_ok() {
                    if health.borrow().facts.is_ok() {
                        return;
                    }
                }
                std::future::pending().await
            };
            let _ = tokio::time::timeout(self.config().reconcile_interval, connected).await;
        }
    }

    /// One member at a time reconciles a shared plugin, and starts as soon as that falls to it.
    async fn turn_to_reconcile(&self, site: &Site) {
        loop {
            let changed = self.ring_changed.notified();
            self.standing.held().await;
            let setup = self.setup();
            let is_shared = setup.config.cluster.is_some() && site.member.is_none();
            if !is_shared || setup.ring.reconciler(&site.plugin) == Some(&setup.joined.me.member) {
                return;
            }
            changed.await;
        }
    }

    async fn round(&self, hosted: &Hosted) -> Report {
        let mut cursors = hosted.round.lock().await;
        let config = self.config();
        let survey = Survey {
            ledger: &self.ledger,
            clock: &self.clock,
            catalog: &config.catalog,
            site: &hosted.site,
            plugin: &hosted.plugin,
        };
        let report = self
            .standing
            .within(&self.me(), survey.record(self, &mut cursors))
            .await;
        let report =
            report.unwrap_or_else(|| survey.cut_short("this member could not renew its lease"));
        self.metrics
            .reconciled(&hosted.site.plugin, report.volumes.word());
        *lock(&hosted.last_round) = Some(report.clone());
        report
    }

    /// Reconciles one plugin, or all of them side by side, in rounds that begin after this call.
    pub async fn reconcile(self: &Arc<Self>, only: Option<&PluginName>) -> Result<Vec<Report>> {
        let setup = self.setup();
        if let Some(name) = only.filter(|name| !setup.plugins.contains_key(name)) {
            refuse!(
                Reason::InvalidArgument,
                "there is no plugin {name}; `diskward plugin list` shows those configured"
            );
        }
        let mut rounds = JoinSet::new();
        for hosted in setup
            .plugins
            .values()
            .filter(|hosted| only.is_none_or(|name| *name == hosted.site.plugin))
        {
            let (engine, hosted) = (self.clone(), hosted.clone());
            rounds.spawn(async move {
                hosted.plugin.settled().await;
                engine.round(&hosted).await
            });
        }
        let mut reports = self.unless_stopping(rounds.join_all()).await?;
        reports.sort_by(|a, b| a.plugin.cmp(&b.plugin));
        Ok(reports)
    }

    /// Writes a copy of the ledger that will open with its plugins paused, and returns its size.
    pub async fn back_up(&self, to: PathBuf) -> Result<u64> {
        let sites: Vec<Site> = self
            .setup()
            .plugins
            .values()
            .map(|hosted| hosted.site.clone())
            .collect();
        let (store, now) = (self.ledger.store().clone(), self.clock.now());
        let copy =
            move || store.back_up(&to, &|tx| rules::plugins::pause_for_backup(tx, &sites, now));
        tokio::task::spawn_blocking(copy)
            .await
            .map_err(|_| super::shutting_down())?
    }
}

/// A plugin counts as up only once the ledger agrees that it is the right one.
fn vet(engine: Weak<Engine>, site: Site, confirmed: bool) -> Vet {
    Arc::new(move |facts| {
        let (engine, site) = (engine.upgrade(), site.clone());
        Box::pin(async move {
            let engine = engine.ok_or_else(|| super::shutting_down().message)?;
            let greeted = engine
                .transact(move |tx, _| rules::plugins::greet(tx, &site, &facts, confirmed))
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
