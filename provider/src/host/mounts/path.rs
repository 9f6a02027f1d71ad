//! What is at a path, at a cost that does not grow with the mount table. Every call blocks.

use std::{
    fs,
    io::{self, ErrorKind},
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Statx, StatxAttributes, StatxFlags, makedev, statx},
    io::Errno,
    mount::{UnmountFlags, unmount},
};

use super::table::{self, Entry};
use crate::{host::children, model::Part};

/// Past this many entries in a directory that is not a mount, the table is the cheaper way.
const MAX_WALKED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathKind {
    Nothing,
    /// A directory or file of the host.
    Bare,
    /// Some drivers publish a symbolic link.
    Link,
    /// Or make a device node.
    Node,
    Mount,
}

impl PathKind {
    pub fn shows_a_volume(self) -> bool {
        matches!(self, Self::Link | Self::Node | Self::Mount)
    }
}

/// What the kernel remembers of a file. No server is asked.
pub(super) fn cached(path: &Path, flags: AtFlags) -> rustix::io::Result<Statx> {
    cached_in(CWD, path, flags)
}

pub(super) fn cached_in(
    dir: impl AsFd + Copy,
    path: &Path,
    flags: AtFlags,
) -> rustix::io::Result<Statx> {
    let flags = flags | AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    match statx(dir, path, flags, wanted) {
        // Another user's FUSE mount tells only this much.
        Err(Errno::ACCESS) => statx(dir, path, flags, StatxFlags::empty()),
        found => found,
    }
}

/// Leads to the file for as long as it is open, wherever that is moved.
pub fn of_open(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

pub fn file_type(file: &Statx) -> FileType {
    FileType::from_raw_mode(file.stx_mode.into())
}

/// The device that a file is on.
pub fn device(file: &Statx) -> u64 {
    makedev(file.stx_dev_major, file.stx_dev_minor)
}

/// The block device that a file is.
pub fn block_node(file: &Statx) -> Option<u64> {
    (file_type(file) == FileType::BlockDevice)
        .then(|| makedev(file.stx_rdev_major, file.stx_rdev_minor))
}

pub fn kind(path: &Path) -> io::Result<PathKind> {
    let found = cached(path, AtFlags::SYMLINK_NOFOLLOW);
    let is_mount = match &found {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(PathKind::Nothing),
        Ok(it) if it.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) => {
            it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        }
        // A kernel before 5.8, or a file system that has shut down.
        Ok(_) | Err(_) => entry(path)?.is_some(),
    };
    if is_mount {
        return Ok(PathKind::Mount);
    }
    Ok(match file_type(&found?) {
        FileType::Symlink => PathKind::Link,
        FileType::BlockDevice | FileType::CharacterDevice => PathKind::Node,
        _ => PathKind::Bare,
    })
}

/// The table has real paths, and `mount_root` may lead through a link.
pub(super) fn real(path: &Path) -> io::Result<PathBuf> {
    match path.parent().zip(path.file_name()) {
        Some((parent, name)) => Ok(fs::canonicalize(parent)?.join(name)),
        None => Ok(path.to_owned()),
    }
}

/// The topmost mount at the path, from the table.
pub(super) fn entry(path: &Path) -> io::Result<Option<Entry>> {
    let real = real(path)?;
    let mut table = table::ours()?.into_iter();
    Ok(table.rfind(|it| it.point == real))
}

/// The path itself if a volume shows there, or else a mount beneath it, where some drivers stage.
pub fn mount_in(path: &Path) -> io::Result<Option<PathBuf>> {
    match kind(path)? {
        PathKind::Nothing => return Ok(None),
        PathKind::Bare => {}
        PathKind::Link if cached(path, AtFlags::empty()).is_err_and(|it| it == Errno::NOENT) => {
            return Ok(None);
        }
        PathKind::Link | PathKind::Node | PathKind::Mount => return Ok(Some(path.to_owned())),
    }
    let (mut dirs, mut walked) = (vec![path.to_owned()], 0);
    while let Some(dir) = dirs.pop() {
        let entries = match fs::read_dir(dir) {
            Err(it) if matches!(it.kind(), ErrorKind::NotADirectory | ErrorKind::NotFound) => {
                continue;
            }
            Err(_) => return listed_in(path),
            Ok(entries) => entries,
        };
        for child in entries {
            let child = child?.path();
            walked += 1;
            match kind(&child)? {
                PathKind::Mount => return Ok(Some(child)),
                _ if walked > MAX_WALKED => return listed_in(path),
                PathKind::Bare => dirs.push(child),
                PathKind::Nothing | PathKind::Link | PathKind::Node => {}
            }
        }
    }
    Ok(None)
}

/// Where a volume is mounted at or under a staging path, or may have been: its mounts, its empty
/// directories, and its files, since a device is bound on one.
pub fn staging_points(staging: &Path) -> Vec<(PathBuf, PathKind)> {
    let (mut left, mut points) = (vec![staging.to_owned()], Vec::new());
    for _ in 0..MAX_WALKED {
        let Some(path) = left.pop() else { break };
        let is_bare = kind(&path).is_ok_and(|it| it == PathKind::Bare);
        let inside = match is_bare.then(|| fs::symlink_metadata(&path)) {
            Some(Ok(it)) if it.is_dir() => Some(Vec::from_iter(children(&path))),
            Some(Ok(it)) if it.is_file() => Some(Vec::new()),
            _ => None,
        };
        // Asked again, since what is inside is the volume's if a late call has just mounted it.
        match (kind(&path), inside) {
            (Ok(PathKind::Mount), _) => points.push((path, PathKind::Mount)),
            (Ok(PathKind::Bare), Some(inside)) if inside.is_empty() => {
                points.push((path, PathKind::Bare))
            }
            (Ok(PathKind::Bare), Some(inside)) => left.extend(inside),
            _ => {}
        }
    }
    points
}

fn listed_in(path: &Path) -> io::Result<Option<PathBuf>> {
    let real = real(path)?;
    let mut points = table::ours()?.into_iter().map(|it| it.point);
    Ok(points.find(|point| point.starts_with(&real)))
}

/// Where a part shows its volume, if it does.
pub fn find(path: &Path, part: Part) -> io::Result<Option<(PathBuf, PathKind)>> {
    let found = match part {
        Part::Staging => mount_in(path)?,
        Part::Target(_) => Some(path.to_owned()),
    };
    let Some(path) = found else { return Ok(None) };
    let found = kind(&path)?;
    Ok(found.shows_a_volume().then_some((path, found)))
}

fn is_under_slave(path: &Path) -> io::Result<bool> {
    let (table, real) = (table::ours()?, real(path)?);
    let above = (table.iter()).filter(|it| it.point != real && real.starts_with(&it.point));
    let nearest = above.max_by_key(|it| it.point.as_os_str().len());
    Ok(nearest.is_some_and(|it| it.is_slave))
}

/// Unmounts lazily, or removes a link or a device node. Whoever has it open keeps it.
pub fn force_unmount(path: &Path) -> io::Result<()> {
    match kind(path)? {
        PathKind::Mount if is_under_slave(path)? => Err(io::Error::other(
            "mount_root is a slave mount here, so only diskward would see the unmount; it is left to the plugin",
        )),
        PathKind::Mount => Ok(unmount(
            path,
            UnmountFlags::DETACH | UnmountFlags::NOFOLLOW,
        )?),
        PathKind::Link | PathKind::Node => fs::remove_file(path),
        PathKind::Nothing | PathKind::Bare => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mount_a_device_or_a_live_link_shows_a_volume() {
        let dir = tempfile::tempdir().unwrap();
        let (plain, link) = (dir.path().join("plain"), dir.path().join("link"));
        std::os::unix::fs::symlink(&plain, &link).unwrap();
        assert_eq!(kind(&plain).unwrap(), PathKind::Nothing);
        assert_eq!(mount_in(&link).unwrap(), None);
        fs::create_dir_all(plain.join("a/b")).unwrap();
        assert_eq!(kind(&plain).unwrap(), PathKind::Bare);
        assert_eq!(mount_in(&plain).unwrap(), None);
        assert_eq!(mount_in(&link).unwrap(), Some(link));
        assert_eq!(kind(Path::new("/proc")).unwrap(), PathKind::Mount);
    }
}
