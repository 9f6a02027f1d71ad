//! Directories beside the ledger, for copies of it that last as long as one command.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use tempfile::TempDir;

/// Nothing that an operator would call a backup.
const PREFIX: &str = ".migrated-scratch-";

/// Removed when it is dropped. The command itself must hold it, since a process does not wait for
/// its other threads before it exits.
pub struct Scratch {
    dir: TempDir,
    _in_use: File,
}

impl Scratch {
    pub(super) fn new(parent: &Path) -> io::Result<Self> {
        remove_abandoned(parent)?;
        let dir = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?;
        let _in_use = File::open(dir.path())?;
        _in_use.lock()?;
        Ok(Self { dir, _in_use })
    }

    pub(super) fn path(&self) -> &Path {
        self.dir.path()
    }
}

/// Removes those of commands that were killed.
pub(super) fn remove_abandoned(parent: &Path) -> io::Result<()> {
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(PREFIX) {
            let _ = remove_if_abandoned(&entry.path());
        }
    }
    Ok(())
}

fn remove_if_abandoned(dir: &Path) -> io::Result<()> {
    // An empty one may be new, and not locked yet.
    if fs::read_dir(dir)?.next().is_some() {
        let lock = File::open(dir)?;
        lock.try_lock()?;
        fs::remove_dir_all(dir)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{super::FILE_NAME, *};

    #[test]
    fn only_the_copy_of_a_command_that_has_gone_is_removed() {
        let parent = tempfile::tempdir().unwrap();
        let in_use = Scratch::new(parent.path()).unwrap();
        let [abandoned, foreign] =
            [&format!("{PREFIX}1"), "migrated-2"].map(|it| parent.path().join(it));
        for dir in [in_use.path(), &abandoned, &foreign] {
            fs::create_dir_all(dir).unwrap();
            fs::write(dir.join(FILE_NAME), "").unwrap();
        }

        Scratch::new(parent.path()).unwrap();
        let left = [in_use.path(), &abandoned, &foreign].map(|it| it.join(FILE_NAME).exists());
        assert_eq!(left, [true, false, true]);
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 2);
    }
}
