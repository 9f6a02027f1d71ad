//! The shares of the quirk `directories`, where the host's parameters choose the paths.

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
    process::Command,
};

use super::data::run;
use crate::Error;

/// In the state directory.
pub(crate) const SHARES: &str = "shares";

/// A path that cannot lead out of the directory that it is joined to.
pub(crate) fn confined(path: &str) -> Option<PathBuf> {
    let parts = Path::new(path).components();
    let parts = parts.filter(|it| !matches!(it, Component::RootDir | Component::CurDir));
    let name = |part| match part {
        Component::Normal(name) => Some(name),
        _ => None,
    };
    parts.map(name).collect()
}

/// One directory of a share. It need not exist, and may be the whole share.
pub(crate) struct Directory {
    pub share: PathBuf,
    pub within: PathBuf,
}

impl Directory {
    pub fn path(&self) -> PathBuf {
        self.share.join(&self.within).components().collect()
    }

    pub fn make(&self) -> Result<(), Error> {
        fs::create_dir_all(self.path()).map_err(Error::at(self.path()))
    }

    /// Files that are there already are overwritten or stay.
    pub fn fill(&self, from: &Path) -> Result<(), Error> {
        run((Command::new("cp").arg("-a").arg(from.join("."))).arg(self.path())).map(drop)
    }

    /// Also removes the parents that this leaves empty, and fails if one is missing.
    pub fn erase(&self) -> Result<(), Error> {
        remove_tree(&self.path())?;
        let parents = self.within.ancestors().skip(1);
        for parent in parents.filter(|it| !it.as_os_str().is_empty()) {
            let parent = self.share.join(parent);
            match fs::remove_dir(&parent) {
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => break,
                removed => removed.map_err(Error::at(parent))?,
            }
        }
        Ok(())
    }

    pub fn archive(&self, replace: bool) -> Result<(), Error> {
        let archive = (self.share).join(format!("archived-{}", self.within.display()));
        if replace {
            remove_tree(&archive)?;
        }
        // `rename` itself would replace an empty directory.
        if archive.exists() {
            return Err(Error::at(archive)(io::Error::from(
                io::ErrorKind::AlreadyExists,
            )));
        }
        (archive.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::rename(self.path(), &archive))
            .map_err(Error::at(self.path()))
    }
}

fn remove_tree(path: &Path) -> Result<(), Error> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(Error::at(path)),
    }
}
