//! Giving the root of a new disk its owner and mode. Nothing below the root is ever changed.

use std::{
    fs::{File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::Path,
};

use rustix::fs::Dir;

use crate::model::{FileMode, Ownership};

/// What a file system has before anybody has written to it.
const OF_A_NEW_DISK: [&[u8]; 4] = [b".", b"..", b"lost+found", b".snapshot"];

/// The root that is meant. A path whose mount has just gone leads to the host's own directory.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Root {
    pub device: u64,
    pub inode: u64,
    pub read_only: bool,
    /// Its driver was given the group, and may not allow more than that.
    pub has_mount_group: bool,
}

/// Returns a warning if it is left with another owner or mode. Blocks, and touches the mount.
pub fn set(path: &Path, expected: Root, wanted: Ownership) -> io::Result<Option<String>> {
    let root = File::open(path)?;
    let found = root.metadata()?;
    if (found.dev(), found.ino()) != (expected.device, expected.inode) {
        return Err(io::Error::other("the disk is no longer mounted there"));
    }
    let left = |why: &str| {
        let now = root.metadata()?;
        let has = Ownership {
            user: wanted.user.map(|_| now.uid()),
            group: wanted.group.map(|_| now.gid()),
            mode: wanted.mode.map(|_| FileMode::of(now.mode())),
        };
        io::Result::Ok(
            (has != wanted).then(|| format!("the disk's root has {has}, not {wanted}: {why}")),
        )
    };
    if left("")?.is_none() {
        return Ok(None);
    }
    if !is_empty(&root, &OF_A_NEW_DISK)? {
        return left(
            "it has files, so it is left as it is; use chown or chmod if they are to change hands",
        );
    }
    if expected.read_only {
        return left("it is read-only");
    }
    let changed = fchown(&root, wanted.user, wanted.group).and_then(|()| match wanted.mode {
        Some(mode) => root.set_permissions(Permissions::from_mode(mode.bits())),
        None => Ok(()),
    });
    match changed {
        Err(error) if expected.has_mount_group => {
            left(&format!("its driver sets the group alone ({error})"))
        }
        Err(error) => Err(error),
        Ok(()) => {
            // The next publish may find files, and would not do it again. Not every file system can.
            let _ = root.sync_all();
            left("its file system keeps owners of its own; see the driver's mount options")
        }
    }
}

pub fn is_empty(dir: &File, but_for: &[&[u8]]) -> io::Result<bool> {
    for entry in Dir::read_from(dir)? {
        if !but_for.contains(&entry?.file_name().to_bytes()) {
            return Ok(false);
        }
    }
    Ok(true)
}
