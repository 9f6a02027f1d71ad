//! Reconciling with the sidecar stopped. It changes no record and no volume.

use std::{path::Path, sync::Arc};

use super::{Error, StateDir, store};
use crate::{
    api::replies,
    config,
    engine::{Clock, Survey},
    ledger::Ledger,
    metrics::Metrics,
    model::{Site, Text},
    plugin::{Plugin, Vet},
    proto, rules,
};

pub async fn reconcile_offline(
    config: &Path,
) -> Result<(Vec<proto::Listing>, Vec<proto::Finding>), Error> {
    let config = config::load(config)?;
    // The lock also keeps us from starting a second copy of a supervised plugin.
    let _state_dir = StateDir::lock(&config.state_dir).map_err(|error| match error {
        Error::Locked { by, .. } => Error::Running { by },
        error => error,
    })?;
    let metrics = Arc::new(Metrics::new());
    let (ledger, _) = Ledger::start(store::open(&config).await?, metrics.clone())?;
    let (ledger, clock) = (Arc::new(ledger), Clock::start());
    let setting = clock.clone();
    ledger.read(move |tx| setting.set(tx)).await?;

    let (mut listings, mut findings) = (Vec::new(), Vec::new());
    for ((name, settings), offer) in config.plugins.iter().zip(config.catalog.plugins.values()) {
        let vet = vet(
            ledger.clone(),
            offer.site.clone(),
            settings.driver.is_some(),
        );
        let plugin = Plugin::start(
            name.clone(),
            settings.clone(),
            &config.state_dir,
            metrics.clone(),
            vet,
        );
        plugin.settled().await;
        let survey = Survey {
            ledger: &ledger,
            clock: &clock,
            catalog: &config.catalog,
            site: &offer.site,
            plugin: &plugin,
        };
        let preview = survey.preview().await;
        plugin.stop().await;
        let (report, problems) = preview?;
        listings.push(replies::listing(report));
        findings.extend(problems.into_iter().map(replies::problem));
    }
    ledger.close().await;
    Ok((listings, findings))
}

fn vet(ledger: Arc<Ledger>, site: Site, confirmed: bool) -> Vet {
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
