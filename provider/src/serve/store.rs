//! Choosing the store, and moving a ledger from one to the other.

use std::{path::Path, sync::Arc};

use super::{Error, StateDir};
use crate::{
    config::{self, Cluster, Config},
    ledger::{
        Ledger, Store,
        postgres::{self, MIGRATIONS, Postgres},
        sqlite::{OpenError, Sqlite},
    },
    metrics::Metrics,
    model, rules,
};

/// Opens the configured store, making a ledger if there is none.
pub async fn open_or_create(config: &Config) -> Result<Arc<dyn Store>, Error> {
    let Some(cluster) = &config.cluster else {
        // Opening can replay a long log, and the socket must answer meanwhile.
        let store = tokio::task::block_in_place(|| Sqlite::open_or_create(&config.state_dir))?;
        return Ok(Arc::new(store));
    };
    match Sqlite::open(&config.state_dir) {
        Err(OpenError::Absent { .. } | OpenError::Retired { .. }) => {
            Ok(Arc::new(prepare(cluster).await?))
        }
        Ok(_) => Err(Error::NotImported(config.state_dir.clone())),
        // A ledger that cannot be read may still hold disks.
        Err(error) => Err(error.into()),
    }
}

/// Opens the configured store, and changes nothing.
pub async fn open(config: &Config) -> Result<Arc<dyn Store>, Error> {
    Ok(match config.cluster.clone() {
        Some(it) => Arc::new(blocking(move || Postgres::open(&it.database, it.lease)).await?),
        None => Arc::new(Sqlite::open(&config.state_dir)?),
    })
}

async fn prepare(cluster: &Cluster) -> Result<Postgres, postgres::OpenError> {
    let Cluster {
        database,
        member,
        lease,
    } = cluster.clone();
    blocking(move || Postgres::open_or_create(&database, lease, &member, MIGRATIONS)).await
}

async fn blocking(
    open: impl FnOnce() -> Result<Postgres, postgres::OpenError> + Send + 'static,
) -> Result<Postgres, postgres::OpenError> {
    let opened = tokio::task::spawn_blocking(open).await;
    opened.map_err(|error| postgres::OpenError::Away(model::Text::new(error.to_string())))?
}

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
