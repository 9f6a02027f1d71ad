//! The host's directory under a holder's mount point: taking it, and giving it back.
//!
//! It may lie where others can write, so it is reached one name at a time and through no symbolic
//! link, and is then used by its descriptor. Every call blocks.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, fchown},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{
        AtFlags, FileType, Mode, OFlags, XattrFlags, fchmod, fgetxattr, flistxattr, fsetxattr,
        mkdirat, openat, statat, unlinkat,
    },
    io::Errno,
};

use super::{
    mount, ownership,
    path::{self, PathKind},
    seal,
};
use crate::model::MountPoint;

const PARENT_MODE: u32 = 0o755;
/// Keeps users out where it cannot be sealed, and marks the directory as ours to remove.
const OWN_MODE: u32 = 0;
/// The kernel's limit.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

fn open_in(dir: &File, name: &OsStr, shown: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let is_link = || {
        let found = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW);
        found.is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Symlink)
    };
    let not_a_directory = |what| {
        Err(io::Error::new(
            ErrorKind::NotADirectory,
            format!("{} is {what}", shown.display()),
        ))
    };
    match openat(dir, name, flags, Mode::empty()) {
        Ok(opened) => Ok(opened.into()),
        Err(Errno::NOTDIR | Errno::LOOP) if is_link() => {
            not_a_directory("a symbolic link; give the path that it leads to")
        }
        Err(Errno::NOTDIR) => not_a_directory("not a directory"),
        Err(error) => Err(error.into()),
    }
}

/// Opens a directory. With a mode, it is made if need be, and so are those above it.
fn walk(path: &Path, make: Option<u32>) -> io::Result<File> {
    let (mut dir, mut reached) = (File::open("/")?, PathBuf::from("/"));
    for name in path.iter().skip(1) {
        reached.push(name);
        let mode = make.map(|mode| if reached == path { mode } else { PARENT_MODE });
        dir = match (open_in(&dir, name, &reached), mode) {
            (Err(error), Some(mode)) if error.kind() == ErrorKind::NotFound => {
                make_in(&dir, name, &reached, mode)?
            }
            (opened, _) => opened?,
        };
    }
    Ok(dir)
}

fn make_in(dir: &File, name: &OsStr, shown: &Path, mode: u32) -> io::Result<File> {
    let (made, mode) = (mkdirat(dir, name, Mode::empty()), Mode::from_raw_mode(mode));
    if made != Err(Errno::EXIST) {
        made?;
    }
    let opened = open_in(dir, name, shown)?;
    if made.is_ok() {
        fchmod(&opened, mode)?;
    }
    Ok(opened)
}

fn check_unmounted(at: &MountPoint) -> io::Result<()> {
    match path::kind(at.path())? {
        PathKind::Mount => Err(io::Error::other(
            "something else is mounted there; unmount it, or choose another directory",
        )),
        _ => Ok(()),
    }
}

fn check_empty(dir: &File) -> io::Result<()> {
    match ownership::is_empty(dir, &[b".", b".."])? {
        true => Ok(()),
        false => Err(io::Error::other(
            "it is not empty, and a mount would hide its files; move them away, or choose another directory",
        )),
    }
}

/// Whether a disk could be mounted there now. It changes nothing.
pub fn check(at: &MountPoint) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Err(io::Error::other(
            "only a sidecar that runs as root can mount",
        ));
    }
    check_unmounted(at)?;
    match walk(at.path(), None) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        dir => check_empty(&dir?),
    }
}

/// Mounts the directory `source`, which has this device and inode, at the mount point.
pub fn bind(source: &Path, identity: (u64, u64), at: &MountPoint) -> io::Result<()> {
    check(at)?;
    let dir = walk(at.path(), Some(OWN_MODE))?;
    seal::seal_open(&dir, at.path());
    // Nothing can be added from here on.
    check_empty(&dir).inspect_err(|_| seal::unseal_open(&dir))?;
    mount::bind_onto(source, identity, &dir)
}

/// A mount point, by way of its open parent, so that no rename or link can lead elsewhere.
pub struct Pinned {
    parent: File,
    name: OsString,
}

impl Pinned {
    /// `None` if no directory of that path is above it.
    pub fn at(at: &MountPoint) -> io::Result<Option<Self>> {
        let Some((parent, name)) = at.path().parent().zip(at.path().file_name()) else {
            return Ok(None);
        };
        match walk(parent, None) {
            Ok(parent) => Ok(Some(Self {
                parent,
                name: name.to_owned(),
            })),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub fn path(&self) -> PathBuf {
        path::of_open(&self.parent).join(&self.name)
    }

    /// Leaves the directory as it was found. `was_mounted` if a mount of ours has just left it.
    pub fn release(&self, was_mounted: bool) -> io::Result<()> {
        let (Self { parent, name }, path) = (self, &self.path());
        let was_sealed = seal::unseal(path);
        if path::kind(path)? == PathKind::Mount {
            return Ok(());
        }
        let dir = open_in(parent, name, path)?;
        let was = dir.metadata()?;
        let is_own = was.mode() & 0o777 == OWN_MODE;
        if !(was_mounted || was_sealed || is_own) {
            return Ok(());
        }
        let attributes = attributes(&dir);
        // Only this ends the copies of our mount in private namespaces, which would keep the disk busy.
        unlinkat(parent, name, AtFlags::REMOVEDIR)?;
        if !is_own {
            let again = make_in(parent, name, path, OWN_MODE)?;
            fchown(&again, Some(was.uid()), Some(was.gid()))?;
            again.set_permissions(was.permissions())?;
            for (name, value) in attributes {
                fsetxattr(&again, name, &value, XattrFlags::empty())?;
            }
        }
        Ok(())
    }
}

/// Its extended attributes, among them its ACLs and its security label.
fn attributes(dir: &File) -> Vec<(Vec<u8>, Vec<u8>)> {
    let filled = |read: &dyn Fn(&mut [u8]) -> rustix::io::Result<usize>| {
        let mut bytes = vec![0; MAX_ATTRIBUTE_BYTES];
        let length = read(&mut bytes).ok()?;
        bytes.truncate(length);
        Some(bytes)
    };
    let names = filled(&|it| flistxattr(dir, it)).unwrap_or_default();
    let with_value = |name: &[u8]| Some((name.to_vec(), filled(&|it| fgetxattr(dir, name, it))?));
    names.split(|it| *it == 0).filter_map(with_value).collect()
}
