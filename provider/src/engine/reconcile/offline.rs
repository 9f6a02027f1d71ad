//! Reconciling with the sidecar stopped. It changes no record and no volume.

use std::sync::Arc;

use super::{comparison::Comparison, configuration};
use crate::{
    config::Config,
    engine::{Clock, Problem, Report},
    ledger::{Ledger, Store},
    metrics::Metrics,
    model::{MemberName, PluginName, Result, Site, Text},
    plugin::{DriverCheck, Plugin, Supervision},
    rules,
};

/// Reconciles one plugin or all of them, starting and stopping each as a sidecar would. The caller
/// holds the state directory's lock.
pub async fn reconcile_offline(
    config: &Config,
    store: Arc<dyn Store>,
    only: Option<&PluginName>,
) -> Result<(Vec<Report>, Vec<Problem>)> {
    let metrics = Arc::new(Metrics::default());
    let (ledger, _) = Ledger::start(store, metrics.clone())?;
    let (ledger, clock) = (Arc::new(ledger), Clock::start());
    let setting = clock.clone();
    ledger.read(move |tx| setting.set(tx)).await?;

    let (mut reports, mut problems) = (Vec::new(), Vec::new());
    for (name, settings) in &config.plugins {
        if only.is_some_and(|only| only != name) {
            continue;
        }
        let site = &settings.offer.site;
        let check = driver_check(ledger.clone(), site.clone(), settings.driver.is_some());
        let supervision = Supervision {
            has_log: false,
            ..Supervision::new(config, name)
        };
        let plugin = Plugin::start(settings.clone(), supervision, metrics.clone(), check);
        plugin.wait_for_start().await;
        let comparison = Comparison {
            ledger: &ledger,
            clock: &clock,
            catalog: Arc::new(config.catalog.clone()),
            site,
            plugin: &plugin,
        };
        let preview = comparison.preview().await;
        plugin.stop().await;
        let (report, found) = preview?;
        reports.push(report);
        problems.extend(found);
    }
    let (catalog, now) = (config.catalog.clone(), clock.now());
    let me = (config.cluster.as_ref()).map_or_else(MemberName::standalone, |it| it.member.clone());
    let stranded = ledger.read(move |tx| configuration::stranded(tx, &catalog, &me, now));
    problems.extend(stranded.await?.into_iter().map(Problem::Notice));
    ledger.close().await;
    Ok((reports, problems))
}

fn driver_check(ledger: Arc<Ledger>, site: Site, confirmed: bool) -> DriverCheck {
    Arc::new(move |facts| {
        let (ledger, site) = (ledger.clone(), site.clone());
        Box::pin(async move {
            let checked = ledger
                .read(move |tx| rules::plugins::check_driver(tx, &site, &facts, confirmed))
                .await;
            checked.map_err(|error| Text::new(error.to_string()))
        })
    })
}
