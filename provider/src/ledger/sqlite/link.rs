//! Connections, which commit nothing that the next start would not find.

use std::{
    path::Path,
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, SystemTime},
};

use rusqlite::{ErrorCode, OpenFlags, config::DbConfig, params_from_iter};

use super::{
    CORRUPT_REMEDY,
    files::{FileChange, Log, Main},
};
use crate::{
    ledger::connection::{Access, Connection, Fault},
    model::{Signal, Text, Time},
    support::sync::lock,
};

/// Whoever is removing or replacing files gets this long to finish, before we make any.
const FILE_CHANGE_PAUSE: Duration = Duration::from_millis(200);

/// What the connections to one ledger share.
pub struct Shared {
    /// A writer whose files were moved or changed, kept open until what it committed is safe.
    unsaved: Mutex<Option<(Db, Arc<Log>)>>,
    log: Mutex<Weak<Log>>,
    damage: Mutex<Option<Text>>,
    /// After the connections, so that it is closed after them.
    pub main: Main,
}

impl Shared {
    pub fn new(main: Main) -> Self {
        Self {
            unsaved: Mutex::default(),
            log: Mutex::default(),
            damage: Mutex::default(),
            main,
        }
    }

    pub fn damage(&self) -> Option<Text> {
        lock(&self.damage).clone()
    }

    pub fn connect(self: &Arc<Self>, access: Access) -> Result<Link, Fault> {
        let writes = access != Access::Read;
        if writes {
            self.save_commits()?;
        }
        let mut current = lock(&self.log);
        let mut log = current.upgrade();
        // A log whose files were changed refuses new connections until the last old one has closed.
        let checked = self.check(log.as_deref(), writes);
        checked.map_err(|change| self.refusal(change))?;
        let open = || {
            if !writes {
                let db = Db::open(&self.main.path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
                return db.open_log().map(|()| db);
            }
            let db = Db::open(&self.main.path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            db.batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
            // The longer the log, the more writes of one page share its copying.
            db.batch("PRAGMA wal_autocheckpoint = 4000")?;
            db.open_log().map(|()| db)
        };
        let db = open().map_err(|error| self.fault(error))?;
        if log.is_none() {
            log = Log::open(&self.main.path).map(Arc::new);
            *current = log.as_ref().map_or_else(Weak::new, Arc::downgrade);
        }
        drop(current);
        if writes {
            let log = log.as_ref();
            let log = log.ok_or_else(|| self.refusal(FileChange::LogDisplaced))?;
            self.empty_log(&db, log)?;
        }
        Ok(Link {
            db: Some(db),
            log,
            writes,
            shared: self.clone(),
        })
    }

    fn check(&self, log: Option<&Log>, writes: bool) -> Result<(), FileChange> {
        let main = self.main.check(log.is_some());
        let Some(log) = log else { return main };
        let contents = if writes { log.check_contents() } else { Ok(()) };
        if let Err(change) = main {
            log.set_changed(change);
        }
        main.and(contents).and_then(|()| log.check_names())
    }

    /// After a failed sync the kernel may keep pages of the log that are not on disk, and
    /// report the next sync as a success. So a new writer builds on nothing in the log until
    /// it has written all of it again, into the main file. This also fails on a file that
    /// SQLite could open only for reading.
    fn empty_log(&self, db: &Db, log: &Log) -> Result<(), Fault> {
        log.expect_emptying();
        let checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)";
        let is_busy = db.0.query_row(checkpoint, [], |row| row.get(0));
        match is_busy.map_err(|error| self.fault(error))? {
            true => Err(Fault::new(
                "a backup or another program is holding its log open",
            )),
            false => Ok(()),
        }
    }

    /// Moves what the unsaved writer committed into the main file, and sees that this has a name.
    fn save_commits(&self) -> Result<(), Fault> {
        let mut unsaved = lock(&self.unsaved);
        if let Some((db, log)) = &*unsaved {
            let is_sound = |checked: Result<(), FileChange>| {
                checked.err().is_none_or(FileChange::leaves_contents)
            };
            // A checkpoint would copy a truncated log's zeros, or write over somebody's file.
            let can_empty = is_sound(self.main.check(true)) && is_sound(log.check_contents());
            if can_empty {
                self.empty_log(db, log).map_err(|fault| {
                    Fault::new(format!(
                        "its files were moved or removed while in use, and its latest commits cannot be saved yet: {}; leave the sidecar running, and put that right",
                        fault.message
                    ))
                })?;
            }
            thread::sleep(FILE_CHANGE_PAUSE);
            if can_empty && self.main.check(true).is_ok() {
                log.clear_names();
            }
            *unsaved = None;
            // Reads that met the changed files may have taken it for damage.
            *lock(&self.damage) = None;
        }
        self.main.keep().map_err(|error| {
            Fault::new(format!(
                "{} was removed while in use, and cannot be written again yet: {error}; leave the sidecar running, and put that right",
                self.main.path.display()
            ))
        })
    }

    fn refusal(&self, change: FileChange) -> Fault {
        Fault::new(self.main.explain(change).as_str())
    }

    fn fault(&self, error: rusqlite::Error) -> Fault {
        if !is_corruption(&error) {
            return error.into();
        }
        let fault = Fault::new(format!(
            "{} is corrupt ({error}); stop the sidecar, and {CORRUPT_REMEDY}",
            self.main.path.display()
        ));
        *lock(&self.damage) = Some(fault.message.clone());
        fault
    }
}

pub fn is_corruption(error: &rusqlite::Error) -> bool {
    use ErrorCode::{DatabaseCorrupt, NotADatabase};
    matches!(
        error.sqlite_error_code(),
        Some(DatabaseCorrupt | NotADatabase)
    )
}

/// A connection to the ledger in use.
pub struct Link {
    /// Absent only while it is dropped.
    db: Option<Db>,
    log: Option<Arc<Log>>,
    writes: bool,
    shared: Arc<Shared>,
}

impl Link {
    pub fn batch(&self, sql: &str) -> Result<(), Fault> {
        self.with(|db| db.batch(sql))
    }

    fn with<T>(&self, run: impl FnOnce(&Db) -> rusqlite::Result<T>) -> Result<T, Fault> {
        let db = self.db.as_ref();
        let done = run(db.ok_or_else(|| Fault::new("the connection is closed"))?);
        done.map_err(|error| match self.check() {
            Err(cause) => cause,
            Ok(()) => self.shared.fault(error),
        })
    }
}

impl Connection for Link {
    /// A reader goes by what the writer has found.
    fn check(&self) -> Result<(), Fault> {
        let checked = match self.writes {
            true => self.shared.check(self.log.as_deref(), true),
            false => (self.log.as_ref().and_then(|log| log.change())).map_or(Ok(()), Err),
        };
        checked.map_err(|change| self.shared.refusal(change))
    }

    /// One that was opened before there was a log would never learn that the log is lost.
    fn is_reusable(&self) -> bool {
        self.log.is_some() && self.check().is_ok()
    }

    fn begin(&self) -> Result<(), Fault> {
        self.check()?;
        match self.writes {
            true => self.execute("BEGIN IMMEDIATE", &[]),
            false => self.execute("BEGIN", &[]),
        }
    }

    fn version(&self) -> Result<Option<i64>, Fault> {
        self.with(|db| {
            (db.0.prepare_cached("PRAGMA data_version")?).query_row([], |row| row.get(0))
        })
    }

    fn commit(&self, _: &[Signal]) -> Result<(), Fault> {
        self.execute("COMMIT", &[])?;
        self.check()
    }

    fn clock(&self) -> Result<Time, Fault> {
        Ok(SystemTime::now().into())
    }

    fn rollback(&self) -> Result<(), Fault> {
        self.execute("ROLLBACK", &[])
    }

    fn execute(&self, sql: &str, parameters: &[Option<&str>]) -> Result<(), Fault> {
        self.with(|db| db.run(sql, parameters))
    }

    fn query(
        &self,
        sql: &str,
        parameters: &[&str],
        visit: &mut dyn FnMut([&str; 3]),
    ) -> Result<(), Fault> {
        self.with(|db| db.select(sql, parameters, visit))
    }
}

impl Drop for Link {
    /// An ordinary close would checkpoint and remove the log, whoever's files those now are.
    fn drop(&mut self) {
        if self.writes
            && self.check().is_err()
            && let (Some(db), Some(log)) = (self.db.take(), self.log.take())
        {
            let _ = (db.0).set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
            let _ = db.batch("ROLLBACK");
            *lock(&self.shared.unsaved) = Some((db, log));
            if let Err(fault) = self.shared.save_commits() {
                tracing::error!("{}", fault.message);
            }
        }
    }
}

/// A plain connection to any file.
pub struct Db(rusqlite::Connection);

impl Db {
    pub fn open(path: &Path, flags: OpenFlags) -> rusqlite::Result<Self> {
        let db =
            rusqlite::Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        db.busy_timeout(Duration::from_secs(5))?;
        db.set_prepared_statement_cache_capacity(96);
        Ok(Self(db))
    }

    pub fn batch(&self, sql: &str) -> rusqlite::Result<()> {
        self.0.execute_batch(sql)
    }

    /// SQLite puts that off until the first read.
    fn open_log(&self) -> rusqlite::Result<()> {
        self.0.query_row("PRAGMA schema_version", [], |_| Ok(()))
    }

    fn run(&self, sql: &str, parameters: &[Option<&str>]) -> rusqlite::Result<()> {
        let mut statement = self.0.prepare_cached(sql)?;
        statement.execute(params_from_iter(parameters)).map(drop)
    }

    fn select(
        &self,
        sql: &str,
        parameters: &[&str],
        visit: &mut dyn FnMut([&str; 3]),
    ) -> rusqlite::Result<()> {
        let mut statement = self.0.prepare_cached(sql)?;
        let mut rows = statement.query(params_from_iter(parameters))?;
        while let Some(row) = rows.next()? {
            // A body that is not even text is one damaged record, and not a failed query.
            let text = |column: usize| {
                let value = row.get_ref(column).ok();
                value.and_then(|it| it.as_str().ok()).unwrap_or_default()
            };
            visit([row.get_ref(0)?.as_str()?, text(1), text(2)]);
        }
        Ok(())
    }
}

/// For a file that nothing else uses yet.
impl Connection for Db {
    fn begin(&self) -> Result<(), Fault> {
        self.execute("BEGIN", &[])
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
        Ok(self.run(sql, parameters)?)
    }

    fn query(
        &self,
        sql: &str,
        parameters: &[&str],
        visit: &mut dyn FnMut([&str; 3]),
    ) -> Result<(), Fault> {
        Ok(self.select(sql, parameters, visit)?)
    }
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        Self::new(error.to_string())
    }
}
