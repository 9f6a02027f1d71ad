//! Moving a standalone ledger into a cluster.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::SystemTime};

use serde::Serialize;

use super::{
    Error, StateDir,
    store::{open, prepare},
};
use crate::{
    config::{self, Config},
    ledger::{Ledger, Tx, postgres::OpenError, sqlite::Sqlite},
    metrics::Metrics,
    model::{self, MemberName, PluginName, Range, Read, Record, Signal, Write},
    rules::{
        self,
        scope::{JoiningMember, Tally, settings},
    },
};

#[derive(Serialize)]
pub struct Imported {
    pub member: MemberName,
    pub ledger: String,
    /// Absent if an earlier run had moved them.
    pub records: Option<u64>,
    pub dry_run: bool,
    /// Empty if an earlier run had moved them.
    pub plugins: Vec<PluginPlan>,
}

/// What an import does with one plugin's records.
#[derive(Serialize)]
pub struct PluginPlan {
    pub name: PluginName,
    #[serde(flatten)]
    pub tally: Tally,
    pub scope: &'static str,
    /// Whether the scope is in the file, or only the default.
    pub scope_is_written: bool,
    pub is_configured: bool,
}

/// Moves the state directory's ledger into the cluster, once `announce` has been told what
/// that will do. The old copy is retired first, so that the two never both serve; if this
/// is cut short, running it again finishes it.
pub async fn import(
    file: &Path,
    dry_run: bool,
    announce: impl FnOnce(&Imported),
) -> Result<Imported, Error> {
    let config = config::load(file, None)?;
    let cluster = config
        .cluster
        .clone()
        .ok_or_else(|| Error::NoCluster(file.to_owned()))?;
    // A dry run only reads, so the sidecar may go on serving.
    let lock = (!dry_run).then(|| StateDir::lock(&config.state_dir));
    let _state_dir = lock.transpose()?;
    let (old, was_retired) = Sqlite::open_to_move(&config.state_dir)?;
    let joining = Arc::new(JoiningMember {
        name: cluster.member.clone(),
        settings: settings::of(&config.catalog, &BTreeMap::new(), config.mesos.is_some()),
        catalog: config.catalog.clone(),
    });
    let (source, _scratch) = old.readable()?;
    let plan = plan(&config, &source, &joining).await?;
    let plan = Imported { dry_run, ..plan };
    announce(&plan);
    if dry_run || (was_retired && plan.records.is_none()) {
        return Ok(plan);
    }

    let store = Arc::new(prepare(&cluster).await?);
    let (ledger, _) = Ledger::start(store, Arc::new(Metrics::default()))?;
    old.set_retired(true)?;
    let moved = ledger
        .write(move |to| source.view(|from| rules::scope::import(from, to, &joining)))
        .await;
    ledger.close().await;
    match moved {
        Ok(records) => Ok(Imported { records, ..plan }),
        Err(refusal @ model::Error::Refused(_)) => {
            old.set_retired(was_retired)?;
            Err(refusal.into())
        }
        Err(error) => Err(Error::ImportCutShort(error)),
    }
}

/// Runs the import without writing, so it is refused for all that the real one would be.
async fn plan(
    config: &Config,
    old: &Sqlite,
    joining: &Arc<JoiningMember>,
) -> Result<Imported, Error> {
    let (source, member) = (old.clone(), joining.clone());
    let simulate = move |to: Option<&Tx<'_>>| {
        source.view(|from| {
            let records = rules::scope::import(from, &mut DiscardWrites(to), &member)?;
            Ok((records, member.brings(from, SystemTime::now().into())?))
        })
    };
    let (ledger, (records, tallies)) = match open(config).await {
        Ok((store, _)) => {
            let (ledger, _) = Ledger::start(store.clone(), Arc::new(Metrics::default()))?;
            let simulated = ledger.read(move |to| simulate(Some(to))).await;
            ledger.close().await;
            (store.location(), simulated?)
        }
        Err(Error::Database(OpenError::Absent { location })) => (location, simulate(None)?),
        Err(error) => return Err(error),
    };
    let plugin = |(name, tally): (PluginName, Tally)| {
        let configured = config.plugins.get(&name);
        PluginPlan {
            scope: settings::scope(&joining.site(&name)),
            scope_is_written: configured.is_some_and(|plugin| plugin.scope.is_some()),
            is_configured: configured.is_some(),
            name,
            tally,
        }
    };
    let tallies = tallies.into_iter().filter(|_| records.is_some());
    Ok(Imported {
        member: joining.name.clone(),
        ledger,
        records,
        dry_run: true,
        plugins: tallies.map(plugin).collect(),
    })
}

/// The cluster's ledger, if it has one yet, with every write dropped.
struct DiscardWrites<'a, 'tx>(Option<&'a Tx<'tx>>);

impl Read for DiscardWrites<'_, '_> {
    fn get<R: Record>(&self, key: &str) -> model::Result<Option<R>> {
        self.0.map_or(Ok(None), |tx| tx.get(key))
    }

    fn scan<R: Record>(&self, range: Range<'_>) -> model::Result<Vec<(String, R)>> {
        self.0.map_or(Ok(Vec::new()), |tx| tx.scan(range))
    }
}

impl Write for DiscardWrites<'_, '_> {
    fn put<R: Record>(&mut self, _: &R) -> model::Result<()> {
        Ok(())
    }

    fn delete<R: Record>(&mut self, _: &str) -> model::Result<()> {
        Ok(())
    }

    fn signal(&mut self, _: Signal) {}
}
