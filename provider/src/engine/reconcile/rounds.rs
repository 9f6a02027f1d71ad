//! When rounds of reconciliation run.

use std::sync::Arc;

use tokio::task::JoinSet;

use crate::{
    engine::{Engine, Hosted, Report},
    model::{PluginName, Reason, Result, Site, refuse},
    support::sync::lock,
};

impl Engine {
    /// A round follows every connection and every interval, however the last one went.
    pub(in crate::engine) async fn reconcile_regularly(self: &Arc<Self>, hosted: &Hosted) {
        let mut health = hosted.plugin.health();
        hosted.plugin.wait_for_start().await;
        loop {
            self.turn_to_reconcile(&hosted.site).await;
            health.mark_unchanged();
            self.round(hosted).await;
            self.announce_notices(hosted).await;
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
            self.guard.held().await;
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
        let (comparison, me) = (self.comparison(&hosted.site, &hosted.plugin), self.me());
        let report = self
            .guard
            .within(&me, comparison.record(self, &mut cursors));
        let report = (report.await)
            .unwrap_or_else(|| comparison.abandoned("this member could not renew its lease"));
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
        let is_wanted = |it: &&Arc<Hosted>| only.is_none_or(|name| *name == it.site.plugin);
        for hosted in setup.plugins.values().filter(is_wanted) {
            let (engine, hosted) = (self.clone(), hosted.clone());
            rounds.spawn(async move {
                hosted.plugin.wait_for_start().await;
                let mounts = engine.check_mounts_of(&hosted.site.plugin);
                let (report, _) = tokio::join!(engine.round(&hosted), mounts);
                engine.announce_notices(&hosted).await;
                report
            });
        }
        let mut reports = self.unless_stopping(rounds.join_all()).await?;
        reports.sort_by(|a, b| a.plugin.cmp(&b.plugin));
        Ok(reports)
    }
}
