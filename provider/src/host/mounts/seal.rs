//! Keeping writes out of the host's own directory under a target, for when the mount is gone.
//!
//! To *seal* a path is to set its immutable flag: the one guard that stops root, and that is still
//! there after a reboot, before we have started. Every call that is not async blocks.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    sync::Once,
};

use rustix::{
    fs::{
        AtFlags, CWD, FileType, IFlags, Mode, OFlags, StatxAttributes, fstat, ioctl_getflags,
        ioctl_setflags, open, openat,
    },
    mount::{OpenTreeFlags, open_tree},
};

use super::path::{self, PathKind};
use crate::host::with_path;

const READING: OFlags = (OFlags::RDONLY.union(OFlags::NOFOLLOW))
    .union(OFlags::NONBLOCK)
    .union(OFlags::CLOEXEC);

/// The host's directory or file at the path, even if a mount covers it.
fn placeholder(path: &Path) -> io::Result<Option<OwnedFd>> {
    match (path::kind(path)?, path.parent().zip(path.file_name())) {
        (PathKind::Bare, _) => {
            open_bare(path)?.map_or_else(|| placeholder(path), |it| Ok(Some(it)))
        }
        (PathKind::Mount, Some((dir, name))) => {
            // A copy of the directory's mount has none of the mounts below it.
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            let copy = open_tree(CWD, dir, flags)?;
            let open = |flags| openat(&copy, name, flags, Mode::empty());
            // Opening a device node can have effects.
            let found = fstat(open(OFlags::PATH | OFlags::CLOEXEC)?)?;
            let kind = FileType::from_raw_mode(found.st_mode);
            Ok((kind.is_dir() || kind.is_file())
                .then(|| open(READING))
                .transpose()?)
        }
        _ => Ok(None),
    }
}

/// `None` if a late call has just mounted over it. Sealing that would stop writes to the volume.
fn open_bare(path: &Path) -> io::Result<Option<OwnedFd>> {
    let file = open(path, READING, Mode::empty())?;
    let found = path::cached_in(&file, "".as_ref(), AtFlags::EMPTY_PATH)?;
    Ok((!found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)).then_some(file))
}

pub(super) fn put_placeholder(path: &Path, is_dir: bool) {
    let _ = match is_dir {
        true => fs::create_dir(path),
        false => File::create_new(path).map(drop),
    };
}

/// Says whether the flag was set before.
fn set(file: impl AsFd, sealed: bool) -> io::Result<bool> {
    let mut flags = ioctl_getflags(&file)?;
    let was = flags.contains(IFlags::IMMUTABLE);
    if was != sealed {
        flags.set(IFlags::IMMUTABLE, sealed);
        ioctl_setflags(&file, flags)?;
    }
    Ok(was)
}

/// Where that is not allowed, the disk still works, and the log says once what is at risk.
pub(super) fn seal(path: &Path) {
    let sealed = placeholder(path).and_then(|it| it.map(|file| set(file, true)).transpose());
    warn_unless(sealed, path);
}

pub(super) fn seal_open(dir: &File, path: &Path) {
    warn_unless(set(dir, true), path);
}

pub(super) fn unseal_open(dir: &File) {
    let _ = set(dir, false);
}

fn warn_unless<T>(sealed: io::Result<T>, path: &Path) {
    static WARNING: Once = Once::new();
    if let Err(error) = sealed {
        WARNING.call_once(|| {
            tracing::warn!(
                "cannot make {} immutable ({error}), so a path that loses its mount can be written to until it is repaired; run diskward as root, with mount_root on a local file system",
                path.display()
            );
        });
    }
}

/// Says whether it was sealed. If it could not be, there is nothing to lift.
pub(super) fn unseal(path: &Path) -> bool {
    let file = placeholder(path).ok().flatten();
    file.is_some_and(|file| set(file, false).unwrap_or(false))
}

pub async fn apply(path: &Path) {
    let _ = with_path(path, seal).await;
}

/// For a driver that cannot mount on a sealed path. Says whether it was sealed.
pub async fn lift(path: &Path) -> bool {
    with_path(path, unseal).await.unwrap_or(false)
}

/// While a disk's directory is sealed, nothing can be made in the place of a target.
pub(super) fn seal_directory(dir: &Path, sealed: bool) {
    if let Ok(dir) = open(dir, READING | OFlags::DIRECTORY, Mode::empty()) {
        let _ = set(dir, sealed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_never_taken_for_the_directory_under_it() {
        let dir = tempfile::tempdir().unwrap();
        assert!(open_bare(dir.path()).unwrap().is_some());
        assert!(open_bare("/proc".as_ref()).unwrap().is_none());
    }
}
