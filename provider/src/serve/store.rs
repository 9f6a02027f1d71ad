//! Choosing the store.

use std::sync::Arc;

use super::Error;
use crate::{
    config::{Cluster, Config},
    ledger::{
        Store,
        postgres::{self, MIGRATIONS, Postgres},
        sqlite::{OpenError, Sqlite},
    },
    model,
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

pub async fn prepare(cluster: &Cluster) -> Result<Postgres, postgres::OpenError> {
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
