//! What is at a path, at a cost that does not grow with the mount table. Every call blocks.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Statx, StatxAttributes, StatxFlags, statx},
    io::Errno,
};

use super::mount_table::{self, Entry};

/// Past this many entries in a directory that is not a mount, the table is the cheaper way.
const MAX_WALKED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum At {
    Nothing,
    /// A directory or file of the host.
    Bare,
    /// Some drivers publish a symbolic link.
    Link,
    /// Or make a device node.
    Node,
    Mount,
}

impl At {
    pub fn shows_a_volume(self) -> bool {
        matches!(self, Self::Link | Self::Node | Self::Mount)
    }
}

/// What the kernel remembers of a file. No server is asked.
pub(super) fn cached(path: &Path, flags: AtFlags) -> rustix::io::Result<Statx> {
    let flags = flags | AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    match statx(CWD, path, flags, wanted) {
        // Another user's FUSE mount tells only this much.
        Err(Errno::ACCESS) => statx(CWD, path, flags, StatxFlags::empty()),
        found => found,
    }
}

pub fn at(path: &Path) -> io::Result<At> {
    let found = cached(path, AtFlags::SYMLINK_NOFOLLOW);
    let is_mount = match &found {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(At::Nothing),
        Ok(it) if it.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) => {
            it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        }
        // A kernel before 5.8, or a file system that has shut down.
        Ok(_) | Err(_) => entry(path)?.is_some(),
    };
    if is_mount {
        return Ok(At::Mount);
    }
    Ok(match FileType::from_raw_mode(found?.stx_mode.into()) {
        FileType::Symlink => At::Link,
        FileType::BlockDevice | FileType::CharacterDevice => At::Node,
        _ => At::Bare,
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
    Ok(mount_table::ours()?
        .into_iter()
        .rfind(|it| it.point == real))
}

/// The path itself if a volume shows there, or else a mount beneath it, where some drivers stage.
pub fn mount_in(path: &Path) -> io::Result<Option<PathBuf>> {
    match at(path)? {
        At::Nothing => return Ok(None),
        At::Bare => {}
        At::Link if cached(path, AtFlags::empty()).is_err_and(|it| it == Errno::NOENT) => {
            return Ok(None);
        }
        At::Link | At::Node | At::Mount => return Ok(Some(path.to_owned())),
    }
    let (mut dirs, mut walked) = (vec![path.to_owned()], 0);
    while let Some(dir) = dirs.pop() {
        let children = match fs::read_dir(dir) {
            Err(it) if matches!(it.kind(), ErrorKind::NotADirectory | ErrorKind::NotFound) => {
                continue;
            }
            Err(_) => return listed_in(path),
            Ok(children) => children,
        };
        for child in children {
            let child = child?.path();
            walked += 1;
            match at(&child)? {
                At::Mount => return Ok(Some(child)),
                _ if walked > MAX_WALKED => return listed_in(path),
                At::Bare => dirs.push(child),
                At::Nothing | At::Link | At::Node => {}
            }
        }
    }
    Ok(None)
}

fn listed_in(path: &Path) -> io::Result<Option<PathBuf>> {
    let real = real(path)?;
    let mut points = mount_table::ours()?.into_iter().map(|it| it.point);
    Ok(points.find(|point| point.starts_with(&real)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mount_a_device_or_a_live_link_shows_a_volume() {
        let dir = tempfile::tempdir().unwrap();
        let (plain, link) = (dir.path().join("plain"), dir.path().join("link"));
        std::os::unix::fs::symlink(&plain, &link).unwrap();
        assert_eq!(at(&plain).unwrap(), At::Nothing);
        assert_eq!(mount_in(&link).unwrap(), None);
        fs::create_dir_all(plain.join("a/b")).unwrap();
        assert_eq!(at(&plain).unwrap(), At::Bare);
        assert_eq!(mount_in(&plain).unwrap(), None);
        assert_eq!(mount_in(&link).unwrap(), Some(link));
        assert_eq!(at(Path::new("/proc")).unwrap(), At::Mount);
    }
}
