//! The SQLite store: one file in the state directory, in WAL mode with full sync.

use std::{
    fs::{self, File},
    io::{self, Read as _},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rusqlite::{OpenFlags, params_from_iter};

use super::{
    SCHEMA, Tx,
    store::{Access, Connection, Fault, Store},
};
use crate::model::{self, Error, FORMAT, Reason, Signal, Text, Time, refuse};

const FILE_NAME: &str = "ledger.db";
/// "dskw", in the file's header.
const APPLICATION_ID: u32 = 0x6473_6b77;
/// "dskm", once the records have moved into a cluster.
const RETIRED_ID: u32 = 0x6473_6b6d;

#[derive(Clone)]
pub struct Sqlite {
    path: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "the ledger {path} is corrupt, or is no diskward ledger ({why}); restore a backup, or move the file aside and adopt the volumes again"
    )]
    Corrupt { path: PathBuf, why: String },
    #[error(
        "the ledger {path} has format {found}, from a newer diskward; this one reads up to format {FORMAT}, so upgrade it"
    )]
    Newer { path: PathBuf, found: u32 },
    #[error(
        "the ledger {path} was moved into a cluster, and serving this copy would orphan volumes; configure [cluster], and if the import was cut short, run it again"
    )]
    Retired { path: PathBuf },
    #[error("there is no ledger at {path}; check state_dir")]
    Absent { path: PathBuf },
    #[error(
        "cannot open the ledger {path}: {why}; check the directory's permissions and free space"
    )]
    Unusable { path: PathBuf, why: String },
}

impl Sqlite {
    /// Makes the ledger if there is none. The caller holds the directory's lock.
    pub fn open_or_create(state_dir: &Path) -> Result<Self, OpenError> {
        let path = state_dir.join(FILE_NAME);
        let unusable = |why: String| OpenError::Unusable {
            path: path.clone(),
            why,
        };
        if !path.exists() {
            let fill = |draft: &Path| {
                let link = Link::open(draft, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
                Ok(link.batch(&format!(
                    "BEGIN; {SCHEMA} PRAGMA application_id = {APPLICATION_ID}; \
                     PRAGMA user_version = {FORMAT}; COMMIT"
                ))?)
            };
            publish(&path, fill).map_err(|error| unusable(error.to_string()))?;
        }
        Self::open(state_dir)
    }

    /// Checks the ledger without writing to it. Reading every page would make
    /// start-up as slow as the ledger is large, so deeper damage shows when it is met.
    pub fn open(state_dir: &Path) -> Result<Self, OpenError> {
        let path = state_dir.join(FILE_NAME);
        if !path.exists() {
            return Err(OpenError::Absent { path });
        }
        if let Err(error) = Self::set_aside_foreign_log(&path) {
            let why = error.to_string();
            return Err(OpenError::Unusable { path, why });
        }
        let header = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) \
                      FROM pragma_application_id, pragma_user_version";
        let read = rusqlite::Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)
            .and_then(|db| {
                db.query_row(header, [], |row| {
                    Ok((row.get::<_, u32>(0)?, row.get::<_, u32>(1)?))
                })
            });
        match read {
            Ok((APPLICATION_ID, FORMAT)) => Ok(Self { path }),
            Ok((APPLICATION_ID, found)) if found > FORMAT => Err(OpenError::Newer { path, found }),
            Ok((RETIRED_ID, _)) => Err(OpenError::Retired { path }),
            Ok(_) => Err(OpenError::Corrupt {
                path,
                why: "its header is not ours".into(),
            }),
            Err(error) => Err(match error.sqlite_error_code() {
                Some(rusqlite::ErrorCode::DatabaseCorrupt | rusqlite::ErrorCode::NotADatabase) => {
                    OpenError::Corrupt {
                        path,
                        why: error.to_string(),
                    }
                }
                _ => OpenError::Unusable {
                    path,
                    why: error.to_string(),
                },
            }),
        }
    }

    /// Opens even a retired ledger, and says whether it is.
    pub fn open_to_move(state_dir: &Path) -> Result<(Self, bool), OpenError> {
        match Self::open(state_dir) {
            Err(OpenError::Retired { path }) => Ok((Self { path }, true)),
            opened => Ok((opened?, false)),
        }
    }

    /// A retired ledger keeps its records, and refuses to be opened.
    pub fn set_retired(&self, retired: bool) -> model::Result<()> {
        let id = if retired { RETIRED_ID } else { APPLICATION_ID };
        let link = Link::open(&self.path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        Ok(link.batch(&format!(
            "PRAGMA synchronous = FULL; PRAGMA application_id = {id}"
        ))?)
    }

    /// Reads one consistent view. Blocks.
    pub fn view<T>(&self, body: impl FnOnce(&Tx<'_>) -> model::Result<T>) -> model::Result<T> {
        let connection = self.connect(Access::Read)?;
        connection.begin()?;
        body(&Tx::new(&*connection))
    }

    /// A restored backup, or a new file, has never been in WAL mode. A log beside it
    /// belongs to the ledger that it replaced, and replaying that would corrupt it.
    fn set_aside_foreign_log(path: &Path) -> io::Result<()> {
        const WRITE_VERSION_AT: usize = 18;
        let mut header = [0; WRITE_VERSION_AT + 1];
        let never_logged = File::open(path)?.read_exact(&mut header).is_ok()
            && header.starts_with(b"SQLite")
            && header[WRITE_VERSION_AT] == 1;
        let log = path.with_extension("db-wal");
        if never_logged && log.exists() {
            let aside = path.with_extension("db-wal.replaced");
            tracing::warn!("moving the log of an earlier ledger to {}", aside.display());
            fs::rename(log, aside)?;
        }
        Ok(())
    }
}

/// Makes a file appear whole or not at all, closed to other users, and never over another.
fn publish(path: &Path, fill: impl FnOnce(&Path) -> model::Result<()>) -> model::Result<u64> {
    let failed = |error: io::Error| Error::Store(Text::new(error.to_string()));
    let draft = path.with_added_extension(format!("{}.partial", uuid::Uuid::new_v4().simple()));
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&draft)
        .map_err(failed)?;
    let finish = || {
        let file = File::open(&draft)?;
        file.sync_all()?;
        let cwd = rustix::fs::CWD;
        // Not every file system can rename without replacing.
        rustix::fs::renameat_with(cwd, &draft, cwd, path, rustix::fs::RenameFlags::NOREPLACE)
            .or_else(|_| fs::hard_link(&draft, path))?;
        File::open(path.parent().unwrap_or(path))?.sync_all()?;
        Ok(file.metadata()?.len())
    };
    let size = fill(&draft).and_then(|()| finish().map_err(failed));
    let _ = fs::remove_file(&draft);
    size
}

impl Store for Sqlite {
    fn location(&self) -> String {
        self.path.display().to_string()
    }

    fn batch_limit(&self) -> usize {
        256
    }

    fn connect(&self, access: Access) -> Result<Box<dyn Connection>, Fault> {
        Ok(Box::new(match access {
            Access::Read => Link::open(&self.path, OpenFlags::SQLITE_OPEN_READ_ONLY)?,
            Access::Write | Access::Lease => {
                let link = Link::open(&self.path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
                link.batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
                link.empty_log()?;
                link
            }
        }))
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
            let source = Link::open(&self.path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            source.execute("VACUUM INTO $1", &[draft.to_str()])?;
            let copy = Link::open(draft, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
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

struct Link(rusqlite::Connection);

impl Link {
    fn open(path: &Path, flags: OpenFlags) -> Result<Self, Fault> {
        let db =
            rusqlite::Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        db.busy_timeout(Duration::from_secs(5))?;
        db.set_prepared_statement_cache_capacity(96);
        Ok(Self(db))
    }

    fn batch(&self, sql: &str) -> Result<(), Fault> {
        Ok(self.0.execute_batch(sql)?)
    }

    /// After a failed sync the kernel may keep pages of the log that are not on disk, and
    /// report the next sync as a success. So a new writer builds on nothing in the log until
    /// it has written all of it again, into the main file. This also fails on a file that
    /// SQLite could open only for reading.
    fn empty_log(&self) -> Result<(), Fault> {
        let checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)";
        if self.0.query_row(checkpoint, [], |row| row.get(0))? {
            return Err(Fault {
                message: Text::new("a backup or another program is holding its log open"),
                is_conflict: false,
            });
        }
        Ok(())
    }
}

impl Connection for Link {
    fn begin(&self) -> Result<(), Fault> {
        let writes = !self.0.is_readonly(rusqlite::MAIN_DB)?;
        self.execute(if writes { "BEGIN IMMEDIATE" } else { "BEGIN" }, &[])
    }

    fn version(&self) -> Result<Option<i64>, Fault> {
        let mut statement = self.0.prepare_cached("PRAGMA data_version")?;
        Ok(statement.query_row([], |row| row.get(0))?)
    }

    fn commit(&self, _: &[Signal]) -> Result<(), Fault> {
        self.execute("COMMIT", &[])
    }

    fn clock(&self) -> Result<Time, Fault> {
        Ok(SystemTime::now().into())
    }

    fn rollback(&self) -> Result<(), Fault> {
        self.execute("ROLLBACK", &[])
    }

    fn execute(&self, sql: &str, parameters: &[Option<&str>]) -> Result<(), Fault> {
        self.0
            .prepare_cached(sql)?
            .execute(params_from_iter(parameters))?;
        Ok(())
    }

    fn query(
        &self,
        sql: &str,
        parameters: &[&str],
        visit: &mut dyn FnMut(&str, &str),
    ) -> Result<(), Fault> {
        let mut statement = self.0.prepare_cached(sql)?;
        let mut rows = statement.query(params_from_iter(parameters))?;
        while let Some(row) = rows.next()? {
            let text = |column| row.get_ref(column).and_then(|value| Ok(value.as_str()?));
            visit(text(0)?, text(1)?);
        }
        Ok(())
    }
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        Self {
            message: Text::new(error.to_string()),
            is_conflict: false,
        }
    }
}
