//! The SQLite store: one file in the state directory, in WAL mode with full sync.

mod files;
mod header;
mod link;
mod scratch;
mod upgrade;

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rusqlite::OpenFlags;

pub(super) use self::link::is_corruption;
pub use self::scratch::Scratch;
use self::{
    files::{Main, log_path},
    link::{Db, Shared},
};
use super::{
    RestoreCheck, SCHEMA, Tx,
    connection::{Access, Connection, Fault},
    mark::Mark,
    store::Store,
};
use crate::model::{self, Error, FORMAT, Reason, Text, refuse};

const FILE_NAME: &str = "ledger.db";
/// "dskw", in the file's header.
const APPLICATION_ID: u32 = 0x6473_6b77;
/// "dskm", once the records have moved into a cluster.
const RETIRED_ID: u32 = 0x6473_6b6d;

const CORRUPT_REMEDY: &str =
    "restore a backup, or move the file aside, start again and run `diskward recover`";

#[derive(Clone)]
pub struct Sqlite(Arc<Shared>);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the ledger {path} is corrupt, or is no diskward ledger ({why}); {CORRUPT_REMEDY}")]
    Corrupt { path: PathBuf, why: String },
    #[error(
        "the ledger {path} has format {found}, from a newer diskward; this one reads up to format {FORMAT}, so upgrade it"
    )]
    Newer { path: PathBuf, found: u32 },
    #[error(
        "the ledger {path} was moved into a cluster, and serving this copy would orphan volumes; configure [cluster], and if the import was cut short, run it again"
    )]
    Retired { path: PathBuf },
    #[error(
        "{path} cannot be moved into a cluster yet: {why}; serve it once without [cluster], and review its pending work"
    )]
    Stale { path: PathBuf, why: &'static str },
    #[error("there is no ledger at {path}; check state_dir")]
    Absent { path: PathBuf },
    #[error(
        "cannot open the ledger {path}: {why}; check the directory's permissions and free space"
    )]
    Unusable { path: PathBuf, why: String },
}

impl OpenError {
    fn unusable(path: &Path, why: impl ToString) -> Self {
        let (path, why) = (path.to_owned(), why.to_string());
        Self::Unusable { path, why }
    }
}

impl Sqlite {
    /// Makes the ledger if there is none, and leaves it to [`Self::upgrade`] if it is old.
    /// The caller holds the directory's lock.
    pub fn open_or_create(state_dir: &Path) -> Result<Self, OpenError> {
        let path = state_dir.join(FILE_NAME);
        if !path.exists() {
            let fill = |draft: &Path| {
                let sql = format!(
                    "BEGIN; {SCHEMA} PRAGMA application_id = {APPLICATION_ID}; \
                     PRAGMA user_version = {FORMAT}; COMMIT"
                );
                Ok(write(draft, &sql)?)
            };
            let removed = Mark::read(state_dir, None).remove();
            removed.map_err(|error| OpenError::unusable(&path, error))?;
            publish(&path, fill).map_err(|error| OpenError::unusable(&path, error))?;
        }
        Self::open(state_dir)
    }

    /// Checks the ledger without writing to it. Reading every page would make
    /// start-up as slow as the ledger is large, so deeper damage shows when it is met.
    pub fn open(state_dir: &Path) -> Result<Self, OpenError> {
        match Self::open_any(state_dir)? {
            (store, true) => Err(OpenError::Retired {
                path: store.path().to_owned(),
            }),
            (store, false) => Ok(store),
        }
    }

    /// Opens even a retired ledger, and says whether it is. Refuses one that would open paused
    /// and has yet to be, since the cluster would run its stale work.
    pub fn open_to_move(state_dir: &Path) -> Result<(Self, bool), OpenError> {
        let (store, is_retired) = Self::open_any(state_dir)?;
        let is_backup = (store.0.main.header()).is_some_and(|it| !it.has_been_logged());
        if is_retired || is_backup {
            return Ok((store, is_retired));
        }
        let path = store.path().to_owned();
        let restore_check = RestoreCheck::new(state_dir, None, |_, _| Ok(()));
        match store.view(|tx| restore_check.why_restored(tx)) {
            Ok(None) => Ok((store, false)),
            Ok(Some(why)) => Err(OpenError::Stale { path, why }),
            Err(error) => Err(OpenError::unusable(&path, error)),
        }
    }

    fn open_any(state_dir: &Path) -> Result<(Self, bool), OpenError> {
        let path = state_dir.join(FILE_NAME);
        if !path.exists() {
            return Err(OpenError::Absent { path });
        }
        let corrupt = |why: &str| OpenError::Corrupt {
            path: path.clone(),
            why: why.to_owned(),
        };
        let failed = |error: rusqlite::Error| match is_corruption(&error) {
            true => corrupt(&error.to_string()),
            false => OpenError::unusable(&path, error),
        };
        let main = Main::open(&path).map_err(|error| OpenError::unusable(&path, error))?;
        // SQLite would take an empty file for a new database, and delete its log.
        let header = (main.header()).ok_or_else(|| match main.length() {
            0 => corrupt("it is empty"),
            _ => corrupt("its header is not ours"),
        })?;
        if !header.has_been_logged() {
            set_aside_foreign_log(&path).map_err(|error| OpenError::unusable(&path, error))?;
        }
        let db = rusqlite::Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY);
        let db = db.map_err(failed)?;
        // Either it was truncated, or a checkpoint was cut short and the log has the rest.
        if main.length() < header.length() {
            let has_log = fs::metadata(log_path(&path)).is_ok_and(|log| log.len() > 0);
            let check = || db.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0));
            if !has_log || check().map_err(failed)? != "ok" {
                return Err(corrupt("it has been truncated"));
            }
        }
        let ids = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) \
                   FROM pragma_application_id, pragma_user_version";
        let ids = db.query_row(ids, [], |row| Ok((row.get(0)?, row.get(1)?)));
        let is_retired = match ids.map_err(failed)? {
            (APPLICATION_ID | RETIRED_ID, found) if found > FORMAT => {
                return Err(OpenError::Newer { path, found });
            }
            (id @ (APPLICATION_ID | RETIRED_ID), 1..) => id == RETIRED_ID,
            _ => return Err(corrupt("its header is not ours")),
        };
        Ok((Self(Arc::new(Shared::new(main))), is_retired))
    }

    fn path(&self) -> &Path {
        &self.0.main.path
    }

    /// A retired ledger keeps its records, and refuses to be opened.
    pub fn set_retired(&self, retired: bool) -> model::Result<()> {
        let id = if retired { RETIRED_ID } else { APPLICATION_ID };
        let sql = format!("PRAGMA synchronous = FULL; PRAGMA application_id = {id}");
        Ok(write(self.path(), &sql)?)
    }

    /// Reads one consistent view. Blocks.
    pub fn view<T>(&self, body: impl FnOnce(&Tx<'_>) -> model::Result<T>) -> model::Result<T> {
        let connection = self.connect(Access::Read)?;
        connection.begin()?;
        body(&Tx::new(&*connection))
    }
}

fn write(path: &Path, sql: &str) -> Result<(), Fault> {
    Ok(Db::open(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?.batch(sql)?)
}

/// A log beside a file that has never had one belongs to the ledger that it replaced,
/// and replaying that would corrupt it.
fn set_aside_foreign_log(path: &Path) -> io::Result<()> {
    let log = log_path(path);
    if log.exists() {
        let aside = log.with_added_extension("replaced");
        tracing::warn!("moving the log of an earlier ledger to {}", aside.display());
        fs::rename(log, aside)?;
    }
    Ok(())
}

/// Makes a file appear whole or not at all, closed to other users, and never over another.
fn publish(path: &Path, fill: impl FnOnce(&Path) -> model::Result<()>) -> model::Result<u64> {
    let failed = |error: io::Error| Error::Store(Text::new(error.to_string()));
    let dir = path.parent().unwrap_or(path);
    let draft = tempfile::Builder::new()
        .prefix(path.file_name().unwrap_or_default())
        .suffix(".partial")
        .tempfile_in(dir)
        .map_err(failed)?;
    fill(draft.path())?;
    let finish = || {
        draft.as_file().sync_all()?;
        let file = draft.persist_noclobber(path)?;
        File::open(dir)?.sync_all()?;
        Ok(file.metadata()?.len())
    };
    finish().map_err(failed)
}

impl Store for Sqlite {
    fn location(&self) -> String {
        self.path().display().to_string()
    }

    fn batch_limit(&self) -> usize {
        256
    }

    fn connect(&self, access: Access) -> Result<Box<dyn Connection>, Fault> {
        Ok(Box::new(self.0.connect(access)?))
    }

    fn damage(&self) -> Option<Text> {
        self.0.damage()
    }

    fn back_up(
        &self,
        to: &Path,
        prepare: &dyn Fn(&mut Tx<'_>) -> model::Result<()>,
    ) -> model::Result<u64> {
        if to.exists() {
            refuse!(
                Reason::NameTaken,
                "{} exists; a backup never replaces a file, so give a new name",
                to.display()
            );
        }
        let copy = |draft: &Path| {
            let source = self.connect(Access::Read)?;
            source.execute("VACUUM INTO $1", &[draft.to_str()])?;
            let copy = Db::open(draft, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(Fault::from)?;
            copy.begin()?;
            prepare(&mut Tx::new(&copy))?;
            Ok(copy.commit(&[])?)
        };
        match publish(to, copy) {
            Ok(size) => Ok(size),
            Err(error) => refuse!(
                Reason::WrongState,
                "cannot write the backup {}: {error}",
                to.display()
            ),
        }
    }
}
