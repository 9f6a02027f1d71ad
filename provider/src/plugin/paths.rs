//! The host's share of staging and publishing: directories before, and checks after.
//!
//! Nothing here removes anything that is not empty. Mounts are found in the mount table, since
//! looking at a dead one can hang.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{major, minor};

use super::blocking;
use crate::{
    model::{Failure, Outcome, Reply, Text},
    mount_dirs::{self, is_device_or_link, make},
    mount_table,
};

const LIMIT: Duration = Duration::from_secs(10);

/// Makes a call that needs `dir`. A refused call is never undone, so what was made for it goes now.
pub(super) async fn with_directory<T>(
    dir: &Path,
    call: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let dir = dir.to_owned();
    let prepare = move || {
        make(&dir)
            .map_err(|error| format!("cannot create {}: {error}; check mount_root", dir.display()))
    };
    let made = blocking("creating a directory", LIMIT, prepare)
        .await
        .map_err(Failure::NotSent)?;
    let answer = call.await;
    if let Err(failure @ Failure::Plugin(..)) = &answer
        && !failure.class().raises_doubt()
    {
        let remove = move || {
            let mut own = made.iter().rev();
            own.try_for_each(fs::remove_dir).map_err(|e| e.to_string())
        };
        let _ = blocking("removing a directory", LIMIT, remove).await;
    }
    answer
}

/// Whether a volume shows at any of the paths.
pub(super) async fn any_stands(paths: [&PathBuf; 2]) -> Result<bool, Failure> {
    let paths = paths.map(PathBuf::clone);
    let check = move || {
        paths.iter().try_fold(false, |found, path| {
            Ok(found || !mounts_under(path)?.is_empty() || is_device_or_link(path))
        })
    };
    blocking("checking the mount", LIMIT, check)
        .await
        .map_err(Failure::NotSent)
}

/// Keeps us from handing out an empty directory of the host as if it were the volume,
/// or a writable mount as a read-only one.
pub(super) async fn verify(target: &Path, read_only: bool) -> Outcome {
    let target = target.to_owned();
    let check = move || {
        let shown = target.display();
        let mounts = mounts_under(&target)?;
        let mount = mounts.iter().rfind(|it| it.point.as_os_str().is_empty());
        if mount.is_none() && !is_device_or_link(&target) {
            return Err(format!(
                "nothing is mounted at {shown}; if the plugin runs in a container, give it \
                 mount_root at the same path with shared mount propagation; if it does not \
                 mount, set verify_mounts = false"
            ));
        }
        if !read_only {
            return Ok(Reply::Done(None));
        }
        // A read-only mount does not stop writes to a device, and few drivers do more.
        match (device_is_writable(&target), mount) {
            (Some(true), _) => Ok(Reply::Done(Some(Text::new(
                "the plugin left the device writable, although read-only was asked for",
            )))),
            (None, Some(mount)) if !mount.read_only => Err(format!(
                "{shown} is mounted read-write, although read-only was asked for; see the plugin's log"
            )),
            _ => Ok(Reply::Done(None)),
        }
    };
    blocking("checking the mount", LIMIT, check)
        .await
        .map_err(Failure::Unusable)
}

/// After an unpublish or unstage: checks that it is true, and removes what is empty.
pub(super) async fn tidy(path: &Path) -> Outcome {
    let path = path.to_owned();
    let tidy = move || {
        if !mounts_under(&path)?.is_empty() || (path.is_symlink() && path.exists()) {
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
        if let Some(dir) = path.parent() {
            mount_dirs::remove_if_unused(dir);
        }
        Ok(Reply::Done(warning))
    };
    blocking("checking the unmount", LIMIT, tidy)
        .await
        .map_err(Failure::Unusable)
}

/// `None` unless it is a block device.
fn device_is_writable(path: &Path) -> Option<bool> {
    let found = fs::metadata(path).ok()?;
    let (major, minor) = (major(found.rdev()), minor(found.rdev()));
    found.file_type().is_block_device().then(|| {
        fs::read(format!("/sys/dev/block/{major}:{minor}/ro")).is_ok_and(|flag| flag == b"0\n")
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

#[derive(Debug, PartialEq)]
struct Mount {
    point: PathBuf,
    read_only: bool,
}

/// The mounts at or below `path`, relative to it, and the topmost last.
fn mounts_under(path: &Path) -> Result<Vec<Mount>, String> {
    let unknown = |error| format!("cannot tell whether {} is mounted: {error}", path.display());
    // The table has real paths, and mount_root may lead through a link.
    let real = match (path.parent().map(fs::canonicalize), path.file_name()) {
        (Some(Ok(parent)), Some(name)) => parent.join(name),
        (Some(Err(error)), _) if error.kind() != ErrorKind::NotFound => return Err(unknown(error)),
        _ => return Ok(Vec::new()),
    };
    let table = fs::read(mount_table::OURS).map_err(unknown)?;
    let below = mount_table::parse(&table).filter_map(|entry| {
        Some(Mount {
            point: entry.point.strip_prefix(&real).ok()?.to_owned(),
            read_only: entry.read_only,
        })
    });
    Ok(below.collect())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use strum::VariantArray;

    use super::*;
    use crate::{model::Code, mount_dirs::MODE};

    #[tokio::test]
    async fn a_new_directory_stays_while_its_call_is_in_doubt() {
        const DOUBTFUL: &str = "DEADLINE_EXCEEDED CANCELLED UNAVAILABLE ABORTED \
                                INTERNAL UNKNOWN DATA_LOSS ALREADY_EXISTS";
        let root = tempfile::tempdir().unwrap();
        for code in Code::VARIANTS {
            let dir = root.path().join(code.to_string());
            let call = async { Err::<(), _>(Failure::Plugin(*code, Text::new(""))) };
            with_directory(&dir, call).await.unwrap_err();
            let doubt = DOUBTFUL.split(' ').any(|name| name == code.to_string());
            assert_eq!(dir.exists(), doubt, "{code}");
        }
    }

    #[tokio::test]
    async fn only_a_mount_device_or_live_link_counts_as_published() {
        let dir = tempfile::tempdir().unwrap();
        let (plain, link) = (dir.path().join("plain"), dir.path().join("link"));
        std::os::unix::fs::symlink(&plain, &link).unwrap();
        assert!(verify(&link, false).await.is_err());
        make(&plain).unwrap();
        assert!(matches!(
            verify(&plain, false).await,
            Err(Failure::Unusable(_))
        ));
        assert!(verify(&link, false).await.is_ok());
        assert!(verify(Path::new("/proc"), false).await.is_ok());
        assert!(verify(Path::new("/proc"), true).await.is_err());
    }

    #[tokio::test]
    async fn tidying_removes_what_is_empty_and_reports_the_rest() {
        let root = tempfile::tempdir().unwrap();
        let disk = root.path().join("mounts/disk");
        let (target, file) = (disk.join("target"), disk.join("target/data"));
        make(&target).unwrap();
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
