//! The PostgreSQL store, which a cluster shares. `docs/cluster.md` says what the server must guarantee.

mod dial;
mod hosts;
mod link;
mod signals;
mod tls;

use std::{path::Path, sync::Arc, time::Duration};

use tokio::sync::mpsc;

use self::{dial::Dialler, link::Link};
use super::{
    News, SCHEMA, Tx,
    store::{Access, Connection, Fault, Store},
};
use crate::{
    config::Database,
    model::{Error, Format, KEY, Member, MemberName, Read, Reason, Result, Text, Write, refuse},
};

/// What takes a ledger from each format to the next. The first makes format 1.
pub const MIGRATIONS: &[&str] = &[SCHEMA, ""];

/// A long transaction is the likelier to lose a race, and the dearer to run again.
const BATCH: usize = 32;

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
    /// Opens a ledger that exists, and changes nothing. Blocks.
    pub fn open(database: &Database, lease: Duration) -> Result<Self, OpenError> {
        let store = Self(Arc::new(Dialler::new(database, lease)));
        let link = Link::open(store.0.clone(), Access::Read)?;
        match store.format(&link, MIGRATIONS)? {
            0 => Err(OpenError::Absent {
                location: store.location(),
            }),
            _ => Ok(store),
        }
    }

    /// Opens the ledger, making one if there is none, and takes it to the newest format
    /// that every member can read. Any number of members may do so at once. Blocks.
    pub fn open_or_create(
        database: &Database,
        lease: Duration,
        me: &MemberName,
        migrations: &[&str],
    ) -> Result<Self, OpenError> {
        let store = Self(Arc::new(Dialler::new(database, lease)));
        let link = Link::open(store.0.clone(), Access::Write)?;
        store.check_server(&link)?;
        if store.format(&link, migrations)? == migrations.len() {
            return Ok(store);
        }
        // Not serializable: each statement must see what the lock's last holder did.
        link.set_up("BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(hashtext('diskward'))")?;
        link.set_up("CREATE TABLE IF NOT EXISTS turns (); LOCK TABLE turns IN EXCLUSIVE MODE")?;
        let (found, mut tx) = (store.format(&link, migrations)?, Tx::new(&link));
        let others = (found > 0).then(|| common_format(&tx, me));
        let readable = others.transpose()?.flatten().unwrap_or(u32::MAX);
        for (version, migration) in (1..=readable).zip(migrations).skip(found) {
            let bytewise = migration.replace(" TEXT", " TEXT COLLATE \"C\"");
            link.set_up(&bytewise.replace(" WITHOUT ROWID", ""))?;
            tx.put(&Format { version })?;
        }
        link.commit(&[])?;
        Ok(store)
    }

    /// Zero for a database with no ledger.
    fn format(&self, link: &Link, known: &[&str]) -> Result<usize, OpenError> {
        let exists = link.value("SELECT (to_regclass('formats') IS NOT NULL)::text")? == "true";
        let stored = exists.then(|| Tx::new(link).get::<Format>(Format::KEY));
        let found = stored.transpose()?.flatten().map_or(0, |it| it.version) as usize;
        if found > known.len() {
            return Err(OpenError::Unusable(Text::new(format!(
                "the ledger in {} has format {found}, from a newer diskward; this one reads up to format {}, so upgrade it",
                self.location(),
                known.len()
            ))));
        }
        Ok(found)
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

/// The newest format that every member but one can read, counting those that may return.
fn common_format(tx: &impl Read, except: &MemberName) -> Result<Option<u32>> {
    let members = tx.all::<Member>(KEY, "")?.into_iter();
    let others = members.filter(|member| !member.removed && member.name != *except);
    Ok(others.map(|member| member.format).min())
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

    fn listen(&self, news: mpsc::UnboundedSender<News>) {
        tokio::spawn(signals::listen(self.0.clone(), news));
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
        Self {
            message: Text::new(error.to_string()),
            is_conflict: false,
        }
    }
}
