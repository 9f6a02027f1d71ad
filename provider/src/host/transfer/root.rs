//! One end of a copy, held open, so that a mount which is lost meanwhile cannot pass for an empty disk.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use walkdir::{DirEntry, WalkDir};

use crate::host::{mount_in, of_open};

/// A new ext4 has it, and it belongs to the file system and not to the data.
pub(super) const LOST_AND_FOUND: &str = "lost+found";

pub struct Root {
    file: File,
    is_tree: bool,
}

impl Root {
    pub fn directory(path: &Path) -> io::Result<Self> {
        Ok(Self {
            file: File::open(path.join("."))?,
            is_tree: true,
        })
    }

    /// A published path. `must_mount` is false for a plugin that mounts nothing.
    pub fn disk(path: &Path, is_written: bool, must_mount: bool) -> io::Result<Self> {
        let open = || {
            let is_tree = path.metadata()?.is_dir();
            let file = File::options()
                .read(true)
                .write(is_written && !is_tree)
                .open(path)?;
            let identity = |it: fs::Metadata| (it.dev(), it.ino());
            let is_mounted = !must_mount || mount_in(path)?.is_some_and(|it| it == path);
            match is_mounted && identity(path.metadata()?) == identity(file.metadata()?) {
                true => Ok(Self { file, is_tree }),
                false => Err(io::Error::other("its mount has been lost")),
            }
        };
        open().map_err(|why: io::Error| {
            io::Error::other(format!("cannot open the disk at {}: {why}", path.display()))
        })
    }

    pub fn is_tree(&self) -> bool {
        self.is_tree
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// It leads there even once the mount has gone.
    pub(super) fn path(&self) -> PathBuf {
        of_open(&self.file).join(".")
    }

    /// A device's size.
    pub(super) fn len(&self) -> io::Result<u64> {
        let len = (&self.file).seek(SeekFrom::End(0))?;
        (&self.file).rewind().map(|()| len)
    }

    pub(super) fn has_empty_lost_and_found(&self) -> bool {
        let path = self.path().join(LOST_AND_FOUND);
        !path.is_symlink() && fs::read_dir(path).is_ok_and(|mut it| it.next().is_none())
    }

    /// All that is copied, beginning with the root. It keeps nothing open but the walk.
    pub(super) fn entries(&self) -> impl Iterator<Item = io::Result<DirEntry>> + use<> {
        let skips = self.has_empty_lost_and_found();
        let is_wanted =
            move |it: &DirEntry| !(skips && it.depth() == 1 && it.file_name() == LOST_AND_FOUND);
        WalkDir::new(self.path())
            .into_iter()
            .filter_entry(is_wanted)
            .map(|it| Ok(it?))
    }

    /// A driver may hand out a directory that exists, whose files are not ours to replace.
    pub(super) fn check_empty(&self) -> io::Result<()> {
        let first = self
            .is_tree
            .then(|| self.entries().nth(1))
            .flatten()
            .transpose()?;
        match first {
            Some(it) => Err(io::Error::other(format!(
                "the new volume is not empty: it has {:?}",
                it.file_name()
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        match self.is_tree {
            true => Ok(rustix::fs::syncfs(&self.file)?),
            false => self.file.sync_all(),
        }
    }
}
