//! Choosing the store.

use std::sync::Arc;

use tokio::task::block_in_place;

use super::{Error, systemd};
use crate::{
    config::{Cluster, Config},
    front::gate::Gate,
    ledger::{
        Store, Tx,
        postgres::{self, Postgres},
        sqlite::{OpenError, Scratch, Sqlite},
    },
    model,
    rules::plugins,
};

/// Opens the configured store, making a ledger if there is none.
pub async fn open_or_create(config: &Config, gate: &Gate) -> Result<Arc<dyn Store>, Error> {
    let Some(cluster) = &config.cluster else {
        // Opening can replay a long log, and the socket must answer meanwhile.
        let store = block_in_place(|| Sqlite::open_or_create(&config.state_dir))?;
        block_in_place(|| upgrade(&store, gate))?;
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

/// The copy of the old ledger is a backup like any other, and opens paused.
fn upgrade(store: &Sqlite, gate: &Gate) -> Result<(), OpenError> {
    let pause = |tx: &mut Tx<'_>| plugins::pause_for_backup(tx, &[], tx.clock()?);
    store.upgrade(&pause, &|how_far| {
        gate.migrating(model::Text::new(how_far));
        systemd::still_starting(how_far);
        Ok(())
    })
}

/// Opens the configured store, and changes no record. It may be a copy, in that directory.
pub async fn open(config: &Config) -> Result<(Arc<dyn Store>, Option<Scratch>), Error> {
    let Some(it) = config.cluster.clone() else {
        let (store, scratch) = Sqlite::open(&config.state_dir)?.readable()?;
        return Ok((Arc::new(store), scratch));
    };
    let store = blocking(move || Postgres::open(&it.database, it.lease)).await?;
    Ok((Arc::new(store), None))
}

pub async fn prepare(cluster: &Cluster) -> Result<Postgres, postgres::OpenError> {
    let Cluster {
        database, lease, ..
    } = cluster.clone();
    blocking(move || Postgres::open_or_create(&database, lease)).await
}

async fn blocking(
    open: impl FnOnce() -> Result<Postgres, postgres::OpenError> + Send + 'static,
) -> Result<Postgres, postgres::OpenError> {
    let opened = tokio::task::spawn_blocking(open).await;
    opened.map_err(|error| postgres::OpenError::Away(model::Text::new(error.to_string())))?
}
