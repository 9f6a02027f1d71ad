//! The host's share of staging and publishing: directories before, and checks after.
//!
//! Nothing here removes anything that is not empty. Mounts are found in the mount table, since
//! looking at a dead one can hang.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, Permissions},
    io::{self, ErrorKind},
    os::unix::{
        ffi::OsStringExt,
        fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use super::blocking;
use crate::model::{Failure, Outcome, Reply, Text};

const LIMIT: Duration = Duration::from_secs(10);
/// A workload of another user can reach its own volume, but cannot list the others.
const MODE: u32 = 0o711;

pub(super) async fn prepare(dir: &Path) -> Result<(), Failure> {
    let dir = dir.to_owned();
    let make = move || {
        make(&dir)
            .map_err(|error| format!("cannot create {}: {error}; check mount_root", dir.display()))
    };
    blocking("creating a directory", LIMIT, make)
        .await
        .map_err(Failure::NotSent)
}

/// Keeps us from handing out an empty directory of the host as if it were the volume.
pub(super) async fn verify(target: &Path) -> Result<(), Failure> {
    let target = target.to_owned();
    let check = move || {
        if mounts_under(&target)?.contains(&PathBuf::new()) || is_device_or_link(&target) {
            return Ok(());
        }
        Err(format!(
            "nothing is mounted at {}; if the plugin runs in a container, give it mount_root at the \
             same path with shared mount propagation; if it does not mount, set verify_mounts = false",
            target.display()
        ))
    };
    blocking("checking the mount", LIMIT, check)
        .await
        .map_err(Failure::Unusable)
}

/// After an unpublish or unstage: checks that it is true, and removes what is empty.
pub(super) async fn tidy(path: &Path) -> Outcome {
    let path = path.to_owned();
    let tidy = move || {
        if !mounts_under(&path)?.is_empty() {
            return Err(format!(
                "{} is still mounted; see the plugin's log, or unmount it by hand",
                path.display()
            ));
        }
        let warning = remove_if_empty(&path).err().map(|error| {
            Text::new(format!(
                "{} was left in place: {error}; look at it and remove it by hand",
                path.display()
            ))
        });
        // This fails, as it should, while the disk's other paths are in it.
        let _ = path.parent().map(fs::remove_dir);
        Ok(Reply::Done(warning))
    };
    blocking("checking the unmount", LIMIT, tidy)
        .await
        .map_err(Failure::Unusable)
}

fn make(dir: &Path) -> io::Result<()> {
    let create = || DirBuilder::new().mode(MODE).create(dir);
    let created = match (create(), dir.parent()) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
            make(parent).and_then(|()| create())
        }
        (created, _) => created,
    };
    match created {
        // Whatever the umask.
        Ok(()) => fs::set_permissions(dir, Permissions::from_mode(MODE)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

fn is_device_or_link(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| {
        path.is_symlink()
            || found.file_type().is_block_device()
            || found.file_type().is_char_device()
    })
}

fn remove_if_empty(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir(path),
        Ok(found) if found.is_file() && found.len() == 0 => fs::remove_file(path),
        Ok(_) => Err(io::Error::other(
            "it is neither an empty directory nor an empty file",
        )),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// The mount points at or below `path`, relative to it.
fn mounts_under(path: &Path) -> Result<Vec<PathBuf>, String> {
    let unknown = |error| format!("cannot tell whether {} is mounted: {error}", path.display());
    // The table has real paths, and mount_root may lead through a link.
    let real = match (path.parent().map(fs::canonicalize), path.file_name()) {
        (Some(Ok(parent)), Some(name)) => parent.join(name),
        (Some(Err(error)), _) if error.kind() != ErrorKind::NotFound => return Err(unknown(error)),
        _ => return Ok(Vec::new()),
    };
    let table = fs::read("/proc/self/mountinfo").map_err(unknown)?;
    let below =
        mount_points(&table).filter_map(|point| Some(point.strip_prefix(&real).ok()?.to_owned()));
    Ok(below.collect())
}

/// The fifth field of each line, in which a space, say, is written `\040`.
fn mount_points(table: &[u8]) -> impl Iterator<Item = PathBuf> {
    let fields = table
        .split(|b| *b == b'\n')
        .filter_map(|line| line.split(|b| *b == b' ').nth(4));
    fields.map(|mut rest| {
        let mut path = Vec::with_capacity(rest.len());
        loop {
            let (byte, tail) = match rest {
                [
                    b'\\',
                    a @ b'0'..=b'3',
                    b @ b'0'..=b'7',
                    c @ b'0'..=b'7',
                    tail @ ..,
                ] => (((a - b'0') << 6) | ((b - b'0') << 3) | (c - b'0'), tail),
                [byte, tail @ ..] => (*byte, tail),
                [] => return OsString::from_vec(path).into(),
            };
            path.push(byte);
            rest = tail;
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mount_table_is_unescaped() {
        let table = b"36 35 98:0 / /mnt/a\\040b\\134 rw - ext3 /dev/root rw\n";
        assert_eq!(
            mount_points(table).collect::<Vec<_>>(),
            [Path::new("/mnt/a b\\")]
        );
    }

    #[tokio::test]
    async fn only_a_mount_device_or_live_link_counts_as_published() {
        let dir = tempfile::tempdir().unwrap();
        let (plain, link) = (dir.path().join("plain"), dir.path().join("link"));
        std::os::unix::fs::symlink(&plain, &link).unwrap();
        assert!(verify(&link).await.is_err());
        prepare(&plain).await.unwrap();
        assert!(matches!(verify(&plain).await, Err(Failure::Unusable(_))));
        assert_eq!(verify(&link).await, Ok(()));
        assert_eq!(verify(Path::new("/proc")).await, Ok(()));
    }

    #[tokio::test]
    async fn tidying_removes_what_is_empty_and_reports_the_rest() {
        let root = tempfile::tempdir().unwrap();
        let disk = root.path().join("mounts/disk");
        let (target, file) = (disk.join("target"), disk.join("target/data"));
        prepare(&target).await.unwrap();
        assert_eq!(disk.metadata().unwrap().permissions().mode() & 0o777, MODE);
        fs::write(&file, "precious").unwrap();
        assert!(matches!(tidy(&target).await, Ok(Reply::Done(Some(_)))));
        assert_eq!(fs::read(&file).unwrap(), b"precious");

        fs::remove_file(&file).unwrap();
        for _replay in 0..2 {
            assert!(matches!(tidy(&target).await, Ok(Reply::Done(None))));
            assert!(!disk.exists() && root.path().join("mounts").exists());
        }
    }
}
