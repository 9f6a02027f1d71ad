//! Erasing a persistent volume's files, or a move's unfinished copy: the one recursive delete in diskward.
//!
//! A task made these files, so nothing about them is trusted. Every call is relative to
//! an open directory, no link is followed, and every directory entered is checked to be
//! on the volume's own mount. One directory is open at a time, so depth is no limit.

use std::{
    ffi::{CStr, CString},
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, Dir, Mode, OFlags, fstat, fsync, openat, unlinkat},
    io::Errno,
};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// A directory on the way down.
struct Level {
    inode: (u64, u64),
    /// The last is the one that has been entered.
    subdirectories: Vec<CString>,
}

/// Empties `dir/target`, which must be a mount point unless the plugin `mounts` nothing.
pub fn erase(dir: &Path, mounts: bool) -> io::Result<()> {
    let parent = openat(CWD, dir, DIRECTORY, Mode::empty())?;
    let root = if mounts {
        match enter(&parent, c"target") {
            Ok(root) if mount_id(&root)? != mount_id(&parent)? => root,
            // Only a link or a plain directory suggests a plugin that does not mount.
            Err(error) if error.kind() != io::ErrorKind::NotADirectory => return Err(error),
            Ok(_) | Err(_) => {
                return Err(io::Error::other(
                    "it is not a mount point; if the plugin does not mount, set verify_mounts = false",
                ));
            }
        }
    } else {
        openat(&parent, c"target", DIRECTORY, Mode::empty())?
    };
    empty(root)
}

fn empty(mut here: OwnedFd) -> io::Result<()> {
    let mount = mount_id(&here)?;
    let mut path = vec![remove_files(&here)?];
    while let Some(level) = path.last() {
        if let Some(name) = level.subdirectories.last() {
            here = enter(&here, name).map_err(|error| about(name, error))?;
            if mount_id(&here)? != mount {
                return Err(about(name, "something is mounted there; unmount it"));
            }
            path.push(remove_files(&here)?);
            continue;
        }
        path.pop();
        let Some(parent) = path.last_mut() else { break };
        here = enter(&here, c"..")?;
        if inode(&here)? != parent.inode || mount_id(&here)? != mount {
            return Err(io::Error::other(
                "a directory was moved meanwhile; try again",
            ));
        }
        if let Some(name) = parent.subdirectories.pop() {
            unlinkat(&here, &name, AtFlags::REMOVEDIR).map_err(|error| about(&name, error))?;
        }
    }
    // Or a power cut could bring the files back after we have recorded them as gone.
    match fsync(&here) {
        Ok(()) | Err(Errno::INVAL) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Unlinks everything but the directories.
fn remove_files(dir: &OwnedFd) -> io::Result<Level> {
    let mut subdirectories = Vec::new();
    for entry in Dir::read_from(dir)? {
        let entry = entry?;
        let name = entry.file_name();
        if name != c"." && name != c".." {
            match unlinkat(dir, name, AtFlags::empty()) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(Errno::ISDIR) => subdirectories.push(name.to_owned()),
                Err(error) => return Err(about(name, error)),
            }
        }
    }
    Ok(Level {
        inode: inode(dir)?,
        subdirectories,
    })
}

fn enter(dir: &OwnedFd, name: &CStr) -> io::Result<OwnedFd> {
    Ok(openat(
        dir,
        name,
        DIRECTORY | OFlags::NOFOLLOW,
        Mode::empty(),
    )?)
}

fn inode(dir: &OwnedFd) -> io::Result<(u64, u64)> {
    let stat = fstat(dir)?;
    Ok((stat.st_dev, stat.st_ino))
}

/// A device number would not show a bind mount, and `statx` needs a recent kernel for this.
/// `procfs` does not read `fdinfo`.
fn mount_id(dir: &OwnedFd) -> io::Result<u64> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", dir.as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
    id.and_then(|id| id.trim().parse().ok())
        .ok_or_else(|| io::Error::other("this kernel does not say which mount a file is on"))
}

fn about(name: &CStr, problem: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{name:?}: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_that_is_not_a_mount_point_is_left_alone_unless_the_plugin_mounts_nothing() {
        let root = tempfile::tempdir().unwrap();
        let (plain, linked) = (root.path().join("plain"), root.path().join("linked"));
        fs::create_dir_all(plain.join("target/file")).unwrap();
        fs::create_dir(&linked).unwrap();
        std::os::unix::fs::symlink(plain.join("target"), linked.join("target")).unwrap();
        for dir in [&plain, &linked] {
            let message = erase(dir, true).unwrap_err().to_string();
            assert!(message.contains("verify_mounts"), "{message}");
            assert!(plain.join("target/file").exists());
        }
        erase(&linked, false).unwrap();
        assert_eq!(fs::read_dir(plain.join("target")).unwrap().count(), 0);
    }

    #[test]
    fn a_target_that_cannot_be_opened_is_reported_with_its_own_cause() {
        let dir = tempfile::tempdir().unwrap();
        let error = erase(dir.path(), true).unwrap_err();
        assert_eq!(Errno::from_io_error(&error), Some(Errno::NOENT), "{error}");
    }
}
