//! The directories and files that hold volumes' and snapshots' contents.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use super::SHARES;
use crate::{Access, Error, Snapshot, Volume};

/// Runs a program to its end, and returns its output.
pub(super) fn run(command: &mut Command) -> Result<String, Error> {
    let program = PathBuf::from(command.get_program());
    let output = command.output().map_err(Error::at(&program))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(Error::at(program)(io::Error::other(complaint.trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The default value stores nothing and touches nothing.
#[derive(Default)]
pub(crate) struct Data {
    root: Option<PathBuf>,
}

impl Data {
    pub fn open(dir: Option<&Path>) -> Result<Self, Error> {
        let root = dir.map(|dir| dir.join("data"));
        if let Some(root) = &root {
            fs::create_dir_all(root).map_err(Error::at(root))?;
        }
        Ok(Self { root })
    }

    /// `key` must be generated here: a scripted id could lead anywhere.
    pub fn path(&self, key: &str) -> Option<PathBuf> {
        self.root.as_ref().map(|root| root.join(key))
    }

    /// A copied state directory has records that point into the original.
    fn own<'a>(&self, path: &'a Option<PathBuf>) -> Option<&'a Path> {
        let root = self.root.as_deref()?;
        path.as_deref().filter(|path| path.parent() == Some(root))
    }

    pub fn shares(&self) -> Option<PathBuf> {
        self.root.as_ref().map(|root| root.with_file_name(SHARES))
    }

    pub fn is_in_share(&self, path: &Path) -> bool {
        self.shares().is_some_and(|it| path.starts_with(it))
    }

    /// A share's directories can be read here, but only a [`super::Directory`] changes them.
    fn readable<'a>(&self, path: &'a Option<PathBuf>) -> Option<&'a Path> {
        (self.own(path)).or(path.as_deref().filter(|it| self.is_in_share(it)))
    }

    /// Makes the volume's data if it has none, and gives a block file its size.
    pub fn provide(&self, volume: &Volume) -> Result<(), Error> {
        self.provide_at(&volume.data_path, volume.access, volume.capacity_bytes)
    }

    pub fn provide_snapshot(&self, snapshot: &Snapshot) -> Result<(), Error> {
        self.provide_at(&snapshot.data_path, snapshot.access, snapshot.size_bytes)
    }

    fn provide_at(&self, path: &Option<PathBuf>, access: Access, bytes: i64) -> Result<(), Error> {
        let Some(path) = self.own(path) else {
            return Ok(());
        };
        match access {
            Access::Mount => fs::create_dir_all(path),
            Access::Block => (File::options().create(true).append(true).open(path))
                .and_then(|file| file.set_len(bytes.unsigned_abs())),
        }
        .map_err(Error::at(path))
    }

    /// A source with no data yet, such as a seeded volume, copies as empty.
    pub fn copy(&self, from: &Option<PathBuf>, to: &Option<PathBuf>) -> Result<(), Error> {
        if let (Some(from), Some(to)) = (self.readable(from), self.own(to))
            && (from.exists() || self.is_in_share(from))
        {
            // `cp` keeps holes, owners and links, which `fs::copy` does not.
            run(Command::new("cp").arg("-a").arg(from).arg(to))?;
        }
        Ok(())
    }

    /// What this fails to remove, the next start tries again.
    pub fn remove(&self, path: &Option<PathBuf>) {
        if let Some(path) = self.own(path) {
            let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
        }
    }

    /// Removes data that a crash left without a record.
    pub fn sweep(&self, kept: &HashSet<&PathBuf>) -> Result<(), Error> {
        let Some(root) = &self.root else {
            return Ok(());
        };
        let is_here = |path: &Path| path.parent() == Some(root) || self.is_in_share(path);
        if let Some(foreign) = kept.iter().find(|path| !is_here(path)) {
            return Err(Error::Refused(format!(
                "the state directory has moved: its records point at {}; move it back",
                foreign.display()
            )));
        }
        for entry in fs::read_dir(root).map_err(Error::at(root))?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let ours = name.starts_with("vol-") || name.starts_with("snap-");
            if ours && !kept.contains(&entry.path()) {
                self.remove(&Some(entry.path()));
            }
        }
        Ok(())
    }

    /// The bytes and inodes that a volume's contents take.
    pub fn used(&self, volume: &Volume) -> (i64, i64) {
        let (mut bytes, mut inodes) = (0_u64, 0);
        let mut pending = Vec::from_iter(self.readable(&volume.data_path).map(Path::to_owned));
        while let Some(path) = pending.pop() {
            inodes += 1;
            match path.symlink_metadata() {
                Ok(found) if found.is_dir() => {
                    let entries = fs::read_dir(path).into_iter().flatten().flatten();
                    pending.extend(entries.map(|entry| entry.path()));
                }
                Ok(found) => bytes += found.blocks() * 512,
                Err(_) => {}
            }
        }
        (i64::try_from(bytes).unwrap_or(i64::MAX), inodes)
    }
}
