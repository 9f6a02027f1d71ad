//! The PostgreSQL store, which a cluster shares. `docs/cluster.md` says what the server must guarantee.

mod dial;
mod hosts;
mod link;
mod passfile;
mod signals;
mod statements;
mod tls;
mod upgrade;

use std::{path::Path, sync::Arc, time::Duration};

use tokio::sync::mpsc;

use self::{dial::Dialler, link::Link};
use super::{
    SignalBatch, Tx,
    connection::{Access, Connection, Fault},
    migrate::Progress,
    store::Store,
};
use crate::{
    config::Database,
    model::{Error, Reason, Result, Text, refuse},
};

/// A long transaction is the likelier to lose a race, and the dearer to run again.
const BATCH: usize = 128;

pub struct Postgres(Arc<Dialler>);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// Worth trying again.
    #[error("{0}")]
    Away(Text),
    #[error("{0}")]
    Unusable(Text),
    #[error("there is no ledger in {location}; check the URL in [cluster]")]
    Absent { location: String },
}

impl From<Fault> for OpenError {
    fn from(fault: Fault) -> Self {
        Self::Away(fault.message)
    }
}

impl From<Error> for OpenError {
    fn from(error: Error) -> Self {
        Self::Away(Text::new(error.to_string()))
    }
}

impl Postgres {
    /// Opens a ledger that exists, and changes no record. Blocks.
    pub fn open(database: &Database, lease: Duration) -> Result<Self, OpenError> {
        let store = Self(Arc::new(Dialler::new(database, lease)));
        let link = Link::open(store.0.clone(), Access::Write)?;
        if upgrade::format(&link)?.is_none() {
            let location = store.location();
            return Err(OpenError::Absent { location });
        }
        upgrade::prepare(link).map(|()| store)
    }

    /// Opens the ledger, making one if there is none. Any number of members may do so at once. Blocks.
    pub fn open_or_create(database: &Database, lease: Duration) -> Result<Self, OpenError> {
        let store = Self(Arc::new(Dialler::new(database, lease)));
        let link = Link::open(store.0.clone(), Access::Write)?;
        store.check_server(&link)?;
        upgrade::prepare(link).map(|()| store)
    }

    fn check_server(&self, link: &Link) -> Result<(), OpenError> {
        let setting = |name: &str| link.value(&format!("SELECT current_setting('{name}')"));
        let encoding = setting("server_encoding")?;
        if !["UTF8", "SQL_ASCII"].contains(&encoding.as_str()) {
            return Err(OpenError::Unusable(Text::new(format!(
                "{} has the encoding {encoding}, which cannot hold every volume id; create the database with ENCODING 'UTF8'",
                self.location()
            ))));
        }
        if setting("fsync")? != "on" {
            tracing::warn!(
                "the database has fsync off: if its machine loses power, volumes can be orphaned"
            );
        }
        Ok(())
    }
}

impl Store for Postgres {
    fn location(&self) -> String {
        self.0.location.clone()
    }

    fn batch_limit(&self) -> usize {
        BATCH
    }

    fn connect(&self, access: Access) -> Result<Box<dyn Connection>, Fault> {
        Ok(Box::new(Link::open(self.0.clone(), access)?))
    }

    fn listen(&self, sender: mpsc::UnboundedSender<SignalBatch>) {
        tokio::spawn(signals::listen(self.0.clone(), sender));
    }

    fn migrate(&self, progress: Progress<'_>) -> Result<()> {
        let link = Link::open(self.0.clone(), Access::Write).map_err(Fault::from)?;
        upgrade::migrate(link, progress)
    }

    fn back_up(&self, _: &Path, _: &dyn Fn(&mut Tx<'_>) -> Result<()>) -> Result<u64> {
        refuse!(
            Reason::Unsupported,
            "a cluster's ledger is the database {}; back it up with pg_dump or pg_basebackup",
            self.location()
        )
    }
}

impl From<OpenError> for Fault {
    fn from(error: OpenError) -> Self {
        Self::new(error.to_string())
    }
}
