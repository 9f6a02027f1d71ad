//! Moving a standalone ledger into a cluster.

use std::{path::Path, sync::Arc};

use super::{Error, StateDir, store::prepare};
use crate::{
    config,
    ledger::{Ledger, Store, sqlite::Sqlite},
    metrics::Metrics,
    model, rules,
};

#[derive(serde::Serialize)]
pub struct Imported {
    pub member: String,
    pub ledger: String,
    /// Absent if an earlier run had moved them.
    pub records: Option<u64>,
}

/// Moves the state directory's ledger into the cluster. The old copy is retired first, so
/// that the two never both serve; if this is cut short, running it again finishes it.
pub async fn import(file: &Path) -> Result<Imported, Error> {
    let config = config::load(file)?;
    let cluster = config
        .cluster
        .clone()
        .ok_or_else(|| Error::NoCluster(file.to_owned()))?;
    let _state_dir = StateDir::lock(&config.state_dir)?;
    let (old, was_retired) = Sqlite::open_to_move(&config.state_dir)?;
    let store = Arc::new(prepare(&cluster).await?);
    let (ledger, _) = Ledger::start(store.clone(), Arc::new(Metrics::new()))?;

    old.set_retired(true)?;
    let (source, member) = (old.clone(), cluster.member.clone());
    let moved = ledger
        .write(move |to| source.view(|from| rules::import(from, to, &member, &config.catalog)))
        .await;
    ledger.close().await;
    match moved {
        Ok(records) => Ok(Imported {
            member: cluster.member.to_string(),
            ledger: store.location(),
            records,
        }),
        Err(refusal @ model::Error::Refused(_)) => {
            old.set_retired(was_retired)?;
            Err(refusal.into())
        }
        Err(error) => Err(Error::ImportCutShort(error)),
    }
}
