//! The state directory: private when it is made, and used by one process at a time.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use super::Error;
use crate::host::{
    mount_dirs,
    permissions::{self, SEARCH},
};

const PRIVATE: u32 = 0o700;

/// Holds the lock. The kernel releases it however the process ends.
pub struct StateDir {
    _lock: File,
    /// Locked too, since the file can be removed from under us.
    _dir: File,
}

impl StateDir {
    pub fn create(dir: &Path) -> Result<Self, Error> {
        let prepare = || {
            // Searchable whatever the umask, since the way to the disks leads through them.
            dir.parent().map(mount_dirs::make).transpose()?;
            DirBuilder::new()
                .recursive(true)
                .mode(PRIVATE)
                .create(dir)?;
            // So that a power cut cannot take the directory, and the ledger with it.
            if let Some(Ok(parent)) = dir.parent().map(File::open) {
                parent.sync_all()?;
            }
            let found = fs::metadata(dir)?;
            let mode = found.permissions().mode();
            // The sticky bit marks a directory that others share, such as /tmp.
            if mode & 0o1000 != 0 {
                return Err(io::Error::other(
                    "it is shared with other users, and the ledger needs a directory of its own",
                ));
            }
            // Workloads pass through it while we restart. What else is open is not our doing.
            let kept = if mode & 0o066 == 0 { mode & SEARCH } else { 0 };
            permissions::allow(dir, &found, kept)
        };
        prepare().map_err(|source| Error::StateDir {
            dir: dir.to_owned(),
            source,
        })?;
        Self::lock(dir)
    }

    pub fn lock(dir: &Path) -> Result<Self, Error> {
        let failed = |source| Error::StateDir {
            dir: dir.to_owned(),
            source,
        };
        let path = dir.join("lock");
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(&path)
            .map_err(failed)?;
        let directory = File::open(dir).map_err(failed)?;
        let locked = file.try_lock().and_then(|()| match directory.try_lock() {
            // Not every file system can lock a directory.
            Err(TryLockError::Error(_)) => Ok(()),
            locked => locked,
        });
        match locked {
            Ok(()) => {
                // The process id is only for a message, so a full disk is no reason to stop.
                let _ = file
                    .set_len(0)
                    .and_then(|()| writeln!(file, "{}", std::process::id()));
                Ok(Self {
                    _lock: file,
                    _dir: directory,
                })
            }
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(&path)
                    .ok()
                    .and_then(|text| text.trim().parse::<u32>().ok());
                Err(Error::Locked {
                    dir: dir.to_owned(),
                    by: pid.map_or_else(String::new, |pid| format!(" (process {pid})")),
                })
            }
            Err(TryLockError::Error(source)) => Err(failed(source)),
        }
    }
}
