//! The inventory: a copy of every disk's and snapshot's record, in a file apart from the ledger.
//!
//! It is SQLite, so that it is read and changed a page at a time. A commit is not synced: what a
//! power cut takes is copied from the ledger again. Every call blocks.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use rusqlite::{Connection, OpenFlags, Params, ToSql, params};

use super::sqlite::is_corruption;
use crate::model::{
    Asset, AssetId, AssetKind, AssetName, BackendId, InventoryEntry, MemberName, Page,
};

pub const FILE_NAME: &str = "inventory.db";
const GIVEN_UP: &str = "given-up.jsonl";

/// Only lost entries are looked up by name or volume, so only they pay for those indexes.
const SETUP: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -256;
    CREATE TABLE IF NOT EXISTS entries (
        id TEXT NOT NULL PRIMARY KEY, name TEXT NOT NULL, backend_id TEXT NOT NULL,
        lost INTEGER NOT NULL, body TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS members (name TEXT NOT NULL PRIMARY KEY);
    CREATE INDEX IF NOT EXISTS lost_ids ON entries (id) WHERE lost;
    CREATE INDEX IF NOT EXISTS lost_names ON entries (name) WHERE lost;
    CREATE INDEX IF NOT EXISTS lost_backend_ids ON entries (backend_id) WHERE lost;";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Sqlite(error) if is_corruption(error))
    }
}

pub enum Change {
    /// The ledger has it.
    Recorded(InventoryEntry),
    /// The ledger knows nothing of it, or has it as it was earlier.
    Lost(InventoryEntry),
    /// It was destroyed or forgotten.
    Ended(AssetId),
    /// It is lost, and an operator does not want it back. A line in another file keeps it.
    GivenUp(InventoryEntry),
}

pub struct Inventory {
    db: Connection,
    path: PathBuf,
}

impl Inventory {
    /// Opens or makes it in the first of `dirs` that will have it.
    pub fn open(dirs: &[PathBuf]) -> Result<Self> {
        let mut failure = io::Error::other("it has no place").into();
        for (n, dir) in dirs.iter().enumerate() {
            let path = dir.join(FILE_NAME);
            let opened = match Self::open_at(&path) {
                Err(error) if error.is_damage() => {
                    set_aside(&path).and_then(|()| Self::open_at(&path))
                }
                opened => opened,
            };
            match opened {
                Ok(inventory) => {
                    if n > 0 {
                        tracing::warn!(
                            "the inventory is in {}, and would be lost with the state directory, because its usual place cannot be used ({failure}); set inventory_dir",
                            dir.display()
                        );
                    }
                    return Ok(inventory);
                }
                // One that is there must not be passed over for an empty one.
                Err(error) if path.exists() => return Err(error),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn open_at(path: &Path) -> Result<Self> {
        if let Some(dir) = path.parent() {
            dir.parent().map_or(Ok(()), fs::create_dir_all)?;
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        }
        append_to(path)?;
        let db = Connection::open(path)?;
        db.execute_batch(SETUP)?;
        let path = path.to_owned();
        Ok(Self { db, path })
    }

    /// Opens the one that is in use, if there is one, only to read it.
    pub fn peek(dirs: &[PathBuf]) -> Result<Option<Self>> {
        let mut paths = dirs.iter().map(|dir| dir.join(FILE_NAME));
        let Some(path) = paths.find(|path| path.exists()) else {
            return Ok(None);
        };
        let db = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        Ok(Some(Self { db, path }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// A cluster's members, any of which may have mounts.
    pub fn members(&self) -> Result<BTreeSet<MemberName>> {
        let mut statement = self.db.prepare_cached("SELECT name FROM members")?;
        let names = statement.query_map([], |row| row.get::<_, String>(0))?;
        let names = names.collect::<rusqlite::Result<Vec<_>>>()?;
        Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
    }

    pub fn set_members(&mut self, members: &BTreeSet<MemberName>) -> Result<()> {
        let before = self.members()?;
        let tx = self.db.transaction()?;
        for gone in before.difference(members) {
            tx.execute("DELETE FROM members WHERE name = ?", [gone.as_str()])?;
        }
        for new in members.difference(&before) {
            tx.execute("INSERT INTO members VALUES (?)", [new.as_str()])?;
        }
        Ok(tx.commit()?)
    }

    /// Closes a damaged file and moves it out of the way of a new one.
    pub fn discard(self) -> Result<()> {
        drop(self.db);
        set_aside(&self.path)
    }

    /// Whether all of a ledger has ever been copied into it.
    pub fn is_whole(&self) -> Result<bool> {
        Ok((self.db).query_row("PRAGMA user_version", [], |row| row.get(0))?)
    }

    pub fn set_whole(&self) -> Result<()> {
        if !self.is_whole()? {
            self.db.execute_batch("PRAGMA user_version = 1")?;
        }
        Ok(())
    }

    pub fn has_lost(&self) -> Result<bool> {
        self.exists("SELECT 1 FROM entries WHERE lost", [])
    }

    pub fn has(&self, id: AssetId) -> Result<bool> {
        self.exists("SELECT 1 FROM entries WHERE id = ?", [id.to_string()])
    }

    pub fn get(&self, id: AssetId) -> Result<Option<InventoryEntry>> {
        Ok(self.all("WHERE id = ?", id.to_string())?.pop())
    }

    /// Newest first.
    pub fn page(
        &self,
        only_lost: bool,
        before: Option<&str>,
        size: u32,
    ) -> Result<Page<InventoryEntry>> {
        let lost = if only_lost { "lost AND" } else { "" };
        let rest = format!("WHERE {lost} id < ? ORDER BY id DESC LIMIT ?");
        self.select(&rest, params![before.unwrap_or("~"), size], size)
    }

    pub fn lost_named(&self, kind: AssetKind, name: &AssetName) -> Result<Option<InventoryEntry>> {
        let found = self.all("WHERE lost AND name = ?", Asset::name_key(kind, name))?;
        Ok(found.into_iter().next())
    }

    /// The newest, lost or not. It reads every entry.
    pub fn named(&self, kind: AssetKind, name: &AssetName) -> Result<Option<InventoryEntry>> {
        let key = Asset::name_key(kind, name);
        Ok(self.all("WHERE name = ? ORDER BY id", key)?.pop())
    }

    /// Those of every plugin, and of both kinds.
    pub fn lost_with(&self, id: &BackendId) -> Result<Vec<InventoryEntry>> {
        self.all("WHERE lost AND backend_id = ?", id.key())
    }

    /// Those whose id passes a test. It reads the id of every lost entry.
    pub fn lost_where(&self, test: impl Fn(&BackendId) -> bool) -> Result<Vec<InventoryEntry>> {
        let all = "SELECT DISTINCT backend_id FROM entries WHERE lost";
        let (mut statement, mut found) = (self.db.prepare_cached(all)?, Vec::new());
        for key in statement.query_map([], |row| row.get::<_, String>(0))? {
            let key = key?;
            let is_hashed = key.starts_with('#');
            if is_hashed || BackendId::new(&key).is_some_and(|id| test(&id)) {
                found.extend(self.all("WHERE lost AND backend_id = ?", key)?);
            }
        }
        found.retain(|it| it.asset.backend_id.as_ref().is_some_and(&test));
        Ok(found)
    }

    fn exists(&self, sql: &str, parameters: impl Params) -> Result<bool> {
        Ok(self.db.prepare_cached(sql)?.exists(parameters)?)
    }

    fn all(&self, rest: &str, parameter: impl ToSql) -> Result<Vec<InventoryEntry>> {
        Ok(self.select(rest, [parameter], 0)?.items)
    }

    fn select(
        &self,
        rest: &str,
        parameters: impl Params,
        page_size: u32,
    ) -> Result<Page<InventoryEntry>> {
        let mut statement =
            (self.db).prepare_cached(&format!("SELECT id, body FROM entries {rest}"))?;
        let mut rows = statement.query(parameters)?;
        let (mut items, mut next, mut count) = (Vec::new(), None, 0);
        while let Some(row) = rows.next()? {
            let (id, body): (String, String) = (row.get(0)?, row.get(1)?);
            match serde_json::from_str(&body) {
                Ok(entry) => items.push(entry),
                Err(error) => tracing::warn!("entry {id:?} of the inventory is damaged: {error}"),
            }
            count += 1;
            next = (count == page_size).then_some(id);
        }
        Ok(Page { items, next })
    }

    pub fn apply(&mut self, changes: &[Change]) -> Result<()> {
        const PUT: &str = "INSERT INTO entries VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO \
            UPDATE SET name = ?2, backend_id = ?3, lost = ?4, body = ?5 WHERE lost != ?4 OR body != ?5";
        const DELETE: &str = "DELETE FROM entries WHERE id = ?";
        let tx = self.db.transaction()?;
        let mut given_up = Vec::new();
        for change in changes {
            match change {
                Change::Recorded(entry) | Change::Lost(entry) => {
                    let Asset { at, backend_id, .. } = &entry.asset;
                    tx.prepare_cached(PUT)?.execute(params![
                        at.id.to_string(),
                        Asset::name_key(at.kind, &at.name),
                        backend_id.as_ref().map(BackendId::key).unwrap_or_default(),
                        matches!(change, Change::Lost(_)),
                        serde_json::to_string(entry)?,
                    ])?
                }
                Change::Ended(id) => tx.prepare_cached(DELETE)?.execute([id.to_string()])?,
                Change::GivenUp(entry) => {
                    serde_json::to_writer(&mut given_up, entry)?;
                    given_up.push(b'\n');
                    (tx.prepare_cached(DELETE)?).execute([entry.asset.at.id.to_string()])?
                }
            };
        }
        if !given_up.is_empty() {
            let mut file = append_to(&self.path.with_file_name(GIVEN_UP))?;
            file.write_all(&given_up)?;
            file.sync_all()?;
        }
        Ok(tx.commit()?)
    }
}

/// SQLite gives its other files the mode of the first.
fn append_to(path: &Path) -> io::Result<File> {
    File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
}

fn set_aside(path: &Path) -> Result<()> {
    let aside = path.with_extension("db.damaged");
    tracing::warn!(
        "the inventory is damaged; moving it to {}, and making it again from the ledger",
        aside.display()
    );
    for end in ["db-wal", "db-shm"] {
        let _ = fs::remove_file(path.with_extension(end));
    }
    Ok(fs::rename(path, aside)?)
}
