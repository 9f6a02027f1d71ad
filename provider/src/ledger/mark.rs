//! A small file in the state directory that says how far the ledger had got.
//!
//! It is written after each commit and never synced, so it may lag the ledger but cannot lead it.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::model::MemberName;

/// Every mark is padded to this, so that one write replaces all of it.
const BYTES: usize = 128;

/// How far one member has got in one ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub ledger: Uuid,
    /// How often the ledger has been found restored, and paused for it.
    pub restores: u64,
    pub commits: u64,
}

impl Position {
    /// Whether this has all of `earlier`, or has since been paused for lacking some.
    pub fn follows(&self, earlier: &Self) -> bool {
        self.ledger == earlier.ledger
            && (self.restores, self.commits) >= (earlier.restores, earlier.commits)
    }
}

pub struct Mark {
    path: PathBuf,
    file: Option<File>,
    /// Absent until a first commit.
    pub position: Option<Position>,
    pub exists: bool,
}

impl Mark {
    /// `member` is absent for a standalone sidecar.
    pub fn read(state_dir: &Path, member: Option<&MemberName>) -> Self {
        let path = state_dir.join(match member {
            Some(member) => format!("member-{member}.mark"),
            None => "ledger.mark".to_owned(),
        });
        Self {
            position: stored(&path),
            exists: path.exists(),
            file: None,
            path,
        }
    }

    /// Takes over the position of a copy elsewhere, if that is further on in the same ledger.
    pub fn catch_up_with(&mut self, copy: &Self) {
        if let (Some(own), Some(other)) = (self.position, copy.position)
            && other.follows(&own)
        {
            self.advance(other);
        }
    }

    /// The mark may be written meanwhile, so only a position that reads the same twice counts.
    pub fn copy_to(&self, copy: &mut Self) {
        if let Some(position) = self.position.filter(|it| stored(&self.path) == Some(*it)) {
            copy.advance(position);
        }
    }

    /// For a ledger that is made anew, and so lacks nothing.
    pub fn remove(self) -> io::Result<()> {
        match self.exists {
            true => fs::remove_file(self.path),
            false => Ok(()),
        }
    }

    /// Makes sure that there is a file, even after a power cut.
    pub fn create(&mut self) -> io::Result<()> {
        if !self.exists {
            self.open()?;
            File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()?;
            self.exists = true;
        }
        Ok(())
    }

    /// A mark that cannot be written only lags, which is no reason to fail a commit.
    pub fn advance(&mut self, to: Position) {
        if self.position.replace(to) == Some(to) {
            return;
        }
        self.file = self.file.take().or_else(|| self.open().ok());
        self.write();
    }

    /// Writes it again if somebody has removed or replaced it.
    pub fn renew(&mut self) {
        if self.position.is_some() && stored(&self.path) != self.position {
            self.file = self.open().ok();
            self.write();
        }
    }

    fn write(&self) {
        if let (Some(file), Ok(text)) = (&self.file, serde_json::to_string(&self.position)) {
            let _ = file.write_all_at(format!("{text:BYTES$}\n").as_bytes(), 0);
        }
    }

    fn open(&self) -> io::Result<File> {
        let mut options = File::options();
        options.write(true).create(true).truncate(false).mode(0o600);
        options.open(&self.path)
    }
}

fn stored(path: &Path) -> Option<Position> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
