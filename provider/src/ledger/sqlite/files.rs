//! Making sure that the files we have open are those that the next start will open.
//!
//! SQLite goes on writing to a file that has lost its name, and reports success.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Seek},
    os::{
        fd::AsFd,
        unix::fs::{DirBuilderExt, FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::SystemTime,
};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::{CORRUPT_REMEDY, header::Header, publish};
use crate::{
    model::{Error, Text, Time},
    support::sync::lock,
};

/// What became of a file while we had it open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileChange {
    /// The main file's name is gone, or is another file's.
    Displaced,
    Truncated,
    Overwritten,
    /// As `Displaced`, for the log or its index.
    LogDisplaced,
    LogTruncated,
}

impl FileChange {
    /// Whether all that was committed can still be read through our own descriptors.
    pub fn leaves_contents(self) -> bool {
        matches!(self, Self::Displaced | Self::LogDisplaced)
    }
}

/// The device and the inode, which no other file can have while we hold this one open.
type Id = (u32, u32, u64);

/// Asks for no times: on Linux that makes the next write, and so its sync, dearer.
fn look(dir: impl AsFd, path: &Path) -> Option<(Id, u64)> {
    let wanted = StatxFlags::INO | StatxFlags::SIZE;
    let it = statx(dir, path, AtFlags::EMPTY_PATH, wanted).ok()?;
    Some((
        (it.stx_dev_major, it.stx_dev_minor, it.stx_ino),
        it.stx_size,
    ))
}

pub fn log_path(main: &Path) -> PathBuf {
    main.with_extension("db-wal")
}

/// The main file.
pub struct Main {
    pub path: PathBuf,
    /// Outlives every connection, since closing it would release their locks.
    file: File,
    id: (u64, u64),
    /// Its length and time of change when it was last found in order.
    seen: Mutex<(u64, Option<SystemTime>)>,
    /// What is wrong with its contents, which does not pass.
    damage: OnceLock<FileChange>,
    /// Where its copy is, once it has been removed.
    copy: Mutex<Option<PathBuf>>,
}

impl Main {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let found = file.metadata()?;
        Ok(Self {
            path: path.to_owned(),
            file,
            id: (found.dev(), found.ino()),
            seen: Mutex::new((found.len(), found.modified().ok())),
            damage: OnceLock::new(),
            copy: Mutex::default(),
        })
    }

    pub fn header(&self) -> Option<Header> {
        Header::read(&self.file)
    }

    pub fn length(&self) -> u64 {
        lock(&self.seen).0
    }

    /// Checkpoints change the file too, but never shorten it or take it out of WAL mode.
    pub fn check(&self, is_logged: bool) -> Result<(), FileChange> {
        let mut seen = lock(&self.seen);
        if let Some(change) = self.damage.get() {
            return Err(*change);
        }
        let found = fs::metadata(&self.path).ok();
        let found = found.filter(|it| (it.dev(), it.ino()) == self.id);
        let found = found.ok_or(FileChange::Displaced)?;
        let now = (found.len(), found.modified().ok());
        if now == *seen {
            return Ok(());
        }
        let change = match self.header() {
            None => FileChange::Truncated,
            Some(header) if now.0 < seen.0 && now.0 < header.length() => FileChange::Truncated,
            Some(header) if now.0 < seen.0 || (is_logged && !header.has_been_logged()) => {
                FileChange::Overwritten
            }
            Some(_) => {
                *seen = now;
                return Ok(());
            }
        };
        Err(*self.damage.get_or_init(|| change))
    }

    /// If the file has no name left, ours is the last hold on it. This gives its contents a
    /// name again: its own if that is free. The log must have been emptied into it.
    pub fn keep(&self) -> Result<(), Error> {
        let failed = |error: io::Error| Error::Store(Text::new(error.to_string()));
        let mut copy = lock(&self.copy);
        let has_name = self.file.metadata().map_err(failed)?.nlink() > 0;
        if has_name || copy.as_ref().is_some_and(|copy| copy.exists()) {
            return Ok(());
        }
        let dir = self.path.parent().unwrap_or(&self.path);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        made.map_err(failed)?;
        let to = match self.path.exists() {
            true => {
                let seconds = Time::from(SystemTime::now()).0 / 1_000_000;
                self.path.with_added_extension(format!("kept-{seconds}"))
            }
            false => self.path.clone(),
        };
        let fill = |draft: &Path| {
            let mut from = &self.file;
            from.rewind()?;
            io::copy(&mut from, &mut File::options().write(true).open(draft)?).map(drop)
        };
        publish(&to, |draft| fill(draft).map_err(failed))?;
        *copy = Some(to);
        Ok(())
    }

    pub fn explain(&self, change: FileChange) -> Text {
        let path = self.path.display();
        Text::new(match (change, &*lock(&self.copy)) {
            (FileChange::Displaced, None) => format!(
                "{path} was moved, removed or replaced while in use; if you have it, put it back, and otherwise restart the sidecar"
            ),
            (FileChange::Displaced, Some(copy)) if *copy == self.path => format!(
                "{path} was removed while in use, and has been written there again; restart the sidecar"
            ),
            (FileChange::Displaced, Some(copy)) => format!(
                "{path} was replaced while in use, and its records have been written to {}; stop the sidecar, put the ledger that you want in place, and start it",
                copy.display()
            ),
            (FileChange::Truncated, _) => format!(
                "{path} is corrupt: it was truncated or wiped while in use; stop the sidecar, and {CORRUPT_REMEDY}"
            ),
            (FileChange::Overwritten, _) => {
                format!("another program overwrote {path} while it was in use; restart the sidecar")
            }
            (FileChange::LogDisplaced, _) => format!(
                "the -wal or -shm file of {path} was removed or replaced while in use; both are being made again"
            ),
            (FileChange::LogTruncated, _) => format!(
                "the -wal file of {path} was truncated while in use; the ledger is being opened again"
            ),
        })
    }
}

/// The log and its index, which all the connections of a process share.
pub struct Log {
    file: File,
    names: [(PathBuf, Id); 2],
    /// After our last commit.
    length: AtomicU64,
    change: OnceLock<FileChange>,
}

impl Log {
    /// Of a database that a connection has just read. `None` if there is no log.
    pub fn open(main: &Path) -> Option<Self> {
        let (log, index) = (log_path(main), main.with_extension("db-shm"));
        // The index is never opened, since closing it would release SQLite's locks.
        let file = File::open(&log).ok()?;
        let ids = (look(&file, Path::new(""))?.0, look(CWD, &index)?.0);
        Some(Self {
            file,
            names: [(log, ids.0), (index, ids.1)],
            length: AtomicU64::new(0),
            change: OnceLock::new(),
        })
    }

    /// What an earlier check found. A log is never used again after that.
    pub fn change(&self) -> Option<FileChange> {
        self.change.get().copied()
    }

    pub fn set_changed(&self, change: FileChange) -> FileChange {
        *self.change.get_or_init(|| change)
    }

    pub fn check_names(&self) -> Result<(), FileChange> {
        let is_ours = |(path, id): &(PathBuf, Id)| look(CWD, path).is_some_and(|it| it.0 == *id);
        match self.change() {
            None if self.names.iter().all(is_ours) => Ok(()),
            _ => Err(self.set_changed(FileChange::LogDisplaced)),
        }
    }

    /// For the writer alone. SQLite reuses a log, and never shortens it unasked. A write after
    /// a truncation brings the length back, but not the first bytes.
    pub fn check_contents(&self) -> Result<(), FileChange> {
        let length = look(&self.file, Path::new("")).map_or(0, |it| it.1);
        let mut first = [0];
        let is_zeroed = self.file.read_exact_at(&mut first, 0).is_ok() && first == [0];
        if is_zeroed || length < self.length.fetch_max(length, Ordering::Relaxed) {
            self.set_changed(FileChange::LogTruncated);
            return Err(FileChange::LogTruncated);
        }
        Ok(())
    }

    pub fn expect_emptying(&self) {
        self.length.store(0, Ordering::Relaxed);
    }

    /// Once its contents are in the main file, another file of its name could only do harm.
    pub fn clear_names(&self) {
        for (path, _) in &self.names {
            let _ = fs::remove_file(path);
        }
    }
}
