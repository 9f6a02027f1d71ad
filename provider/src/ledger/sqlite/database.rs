//! Statements on a SQLite file.

use std::{ops::ControlFlow, path::Path, time::Duration};

use rusqlite::{OpenFlags, Params};

use crate::ledger::store::Fault;

pub struct Database(rusqlite::Connection);

impl Database {
    pub fn to_read(path: &Path) -> Result<Self, Fault> {
        Self::open(path, OpenFlags::SQLITE_OPEN_READ_ONLY)
    }

    pub fn to_write(path: &Path) -> Result<Self, Fault> {
        Self::open(path, OpenFlags::SQLITE_OPEN_READ_WRITE)
    }

    fn open(path: &Path, flags: OpenFlags) -> Result<Self, Fault> {
        let db =
            rusqlite::Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        db.busy_timeout(Duration::from_secs(5))?;
        db.set_prepared_statement_cache_capacity(96);
        Ok(Self(db))
    }

    pub fn begin(&self) -> Result<(), Fault> {
        let writes = !self.0.is_readonly(rusqlite::MAIN_DB)?;
        self.execute(if writes { "BEGIN IMMEDIATE" } else { "BEGIN" }, [])
    }

    pub fn batch(&self, sql: &str) -> Result<(), Fault> {
        Ok(self.0.execute_batch(sql)?)
    }

    pub fn execute(&self, sql: &str, parameters: impl Params) -> Result<(), Fault> {
        self.0.prepare_cached(sql)?.execute(parameters)?;
        Ok(())
    }

    pub fn number(&self, sql: &str) -> Result<i64, Fault> {
        let mut statement = self.0.prepare_cached(sql)?;
        Ok(statement.query_row([], |row| row.get(0))?)
    }

    /// SQLite reads no further than `visit` asks.
    pub fn query(
        &self,
        sql: &str,
        parameters: impl Params,
        mut visit: impl FnMut(&rusqlite::Row<'_>) -> Result<ControlFlow<()>, Fault>,
    ) -> Result<(), Fault> {
        let mut statement = self.0.prepare_cached(sql)?;
        let mut rows = statement.query(parameters)?;
        while let Some(row) = rows.next()?
            && visit(row)?.is_continue()
        {}
        Ok(())
    }

    /// After a failed sync the kernel may keep pages of the log that are not on disk, and
    /// report the next sync as a success. So a new writer builds on nothing in the log until
    /// it has written all of it again, into the main file. This also fails on a file that
    /// SQLite could open only for reading.
    pub fn empty_log(&self) -> Result<(), Fault> {
        match self.number("PRAGMA wal_checkpoint(TRUNCATE)")? {
            0 => Ok(()),
            _ => Err(Fault::new(
                "a backup or another program is holding its log open",
            )),
        }
    }
}

pub fn text<'a>(row: &'a rusqlite::Row<'_>, column: usize) -> Result<&'a str, Fault> {
    row.get_ref(column)?.as_str().map_err(Fault::new)
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        Self::new(error)
    }
}
