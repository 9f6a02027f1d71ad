//! Making and removing the mounts of a block device. Every call blocks.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::Path,
    time::Duration,
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, StatVfsMountFlags, fstatvfs, open, statvfs},
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags,
        MoveMountFlags, OpenTreeFlags, UnmountFlags, fsconfig_create, fsconfig_set_flag,
        fsconfig_set_string, fsmount, fsopen, mount_change, mount_remount, move_mount, open_tree,
    },
};

use super::{
    index::MountIndex,
    path::{self, PathKind},
    scan, table,
};
use crate::host::{devices, within};

/// How long a passing look at a mount may keep it busy.
const BUSY: Duration = Duration::from_secs(1);

/// If the path is a mount point: the block device that it is, or else the one that it is on.
pub fn device_at(path: &Path) -> io::Result<Option<u64>> {
    if path::kind(path)? != PathKind::Mount {
        return Ok(None);
    }
    match path::cached(path, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(found) => Ok(path::block_node(&found).or(Some(path::device(&found)))),
        // It has shut down.
        Err(_) => Ok(path::entry(path)?.map(|it| it.device)),
    }
}

pub fn is_read_only(path: &Path) -> io::Result<bool> {
    Ok(statvfs(path)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// The directory, if it is on one of these devices. A path whose mount has just gone leads to the
/// host's own file system.
pub fn open_on(path: &Path, devices: &[u64]) -> Option<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let dir = File::from(open(path, flags, Mode::empty()).ok()?);
    devices.contains(&dir.metadata().ok()?.dev()).then_some(dir)
}

/// A directory in each file system that is mounted from a device, in any namespace.
pub fn file_systems_on(device: u64) -> Vec<File> {
    let (paths, devices) = (
        scan::mounts_of_device(device),
        devices::with_partitions(device),
    );
    Vec::from_iter(paths.iter().filter_map(|it| open_on(it, &devices)))
}

/// The last part of the name of whatever is bound anywhere, such as `loop3`.
pub fn bound_names() -> io::Result<impl Iterator<Item = OsString>> {
    let roots = table::ours()?.into_iter().map(|it| it.root);
    Ok(roots.filter_map(|it| Some(it.file_name()?.to_owned())))
}

/// At how many places a device is mounted or bound. A mount's propagated copies count as one.
pub fn places(device: u64) -> io::Result<usize> {
    let name = devices::path(device).and_then(|it| Some(it.file_name()?.to_owned()));
    let mounts = MountIndex::ours()?;
    let its = mounts.iter().filter(|it| {
        it.entry.device == device
            || (name.is_some() && it.entry.root.file_name() == name.as_deref())
    });
    Ok(BTreeSet::from_iter(its.map(|it| &it.covers)).len())
}

/// Shows an open directory or device at `target` too.
pub fn bind(source: &File, target: &Path) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    place(open_tree(source, "", flags)?, target)
}

/// Shows the directory `source` on an open one, if it has this device and inode.
pub fn bind_onto(source: &Path, identity: (u64, u64), dir: &File) -> io::Result<()> {
    let copy = open_tree(
        CWD,
        source,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?;
    let found = path::cached_in(&copy, "".as_ref(), AtFlags::EMPTY_PATH)?;
    if (path::device(&found), found.stx_ino) != identity {
        return Err(io::Error::other("the disk has just lost its own mount"));
    }
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    // As a peer of the source, it would pass on whatever is mounted on top of it.
    let make_private = || mount_change(path::of_open(&copy), MountPropagationFlags::PRIVATE);
    let early = make_private();
    move_mount(&copy, "", dir, "", flags)?;
    // Some kernels change only a mount that is in place.
    Ok(early.or_else(|_| make_private())?)
}

/// Takes the topmost mount from the path. Whoever has it open keeps it.
pub fn detach(path: &Path) -> io::Result<()> {
    Ok(rustix::mount::unmount(
        path,
        UnmountFlags::DETACH | UnmountFlags::NOFOLLOW,
    )?)
}

/// Shows the file system that has `root` at `target` too, read-only from the start. A bind that
/// is remounted would be writable for an instant, and for good in the namespaces that it reached.
pub fn bind_read_only(root: &File, fs_type: &str, device: &Path, target: &Path) -> io::Result<()> {
    use {MountAttrFlags as To, StatVfsMountFlags as From};
    let has = fstatvfs(root)?.f_flag;
    if has.contains(From::RDONLY) {
        return bind(root, target);
    }
    let mut attributes = To::MOUNT_ATTR_RDONLY;
    attributes.set(To::MOUNT_ATTR_NOSUID, has.contains(From::NOSUID));
    attributes.set(To::MOUNT_ATTR_NODEV, has.contains(From::NODEV));
    attributes.set(To::MOUNT_ATTR_NOEXEC, has.contains(From::NOEXEC));
    place(unplaced(fs_type, device, &[], attributes)?, target)
}

/// Changes this one mount, and not its file system or its copies in other namespaces.
pub fn remount_read_only(path: &Path) -> io::Result<()> {
    use {MountFlags as To, StatVfsMountFlags as From};
    let (has, mut flags) = (statvfs(path)?.f_flag, To::BIND | To::RDONLY);
    flags.set(To::NOSUID, has.contains(From::NOSUID));
    flags.set(To::NODEV, has.contains(From::NODEV));
    flags.set(To::NOEXEC, has.contains(From::NOEXEC));
    Ok(mount_remount(path, flags, "")?)
}

pub fn is_supported(fs_type: &str) -> bool {
    fsopen(fs_type, FsOpenFlags::FSOPEN_CLOEXEC).err() != Some(Errno::NODEV)
}

/// Whether the kernel takes the file system with only these flags. Nothing stays mounted.
pub fn is_mountable(fs_type: &str, device: &Path, flags: &[&str]) -> bool {
    unplaced(fs_type, device, flags, MountAttrFlags::empty()).is_ok()
}

/// A mount that is at no path, and ends when it is closed.
fn unplaced(
    fs_type: &str,
    device: &Path,
    flags: &[&str],
    attributes: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = fsopen(fs_type, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", device)?;
    (flags.iter()).try_for_each(|flag| fsconfig_set_flag(&context, *flag))?;
    fsconfig_create(&context)?;
    Ok(fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

fn place(mount: OwnedFd, target: &Path) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    Ok(move_mount(mount, "", CWD, target, flags)?)
}

/// Removes every mount at the path. It fails rather than take one from its user.
pub fn unmount(path: &Path) -> io::Result<()> {
    while path::kind(path)? == PathKind::Mount {
        let mut outcome = Ok(());
        within(BUSY, || {
            outcome = rustix::mount::unmount(path, UnmountFlags::NOFOLLOW);
            outcome != Err(Errno::BUSY)
        });
        outcome?;
    }
    Ok(())
}
