//! The host's part of each stage, publish, unpublish and unstage: directories before the call, and
//! checks after it.
//!
//! Nothing here removes anything that is not empty.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use rustix::{fs::AtFlags, mount::UnmountFlags};

use super::{
    dirs,
    hollow::{Guarded, guard_staging, is_bare_staging, unseal_staging},
    mount,
    path::{self, PathKind},
    probe::{Answer, Fingerprint, probe},
    records::{self, MountRecord, MountRecords},
    seal,
};
use crate::{
    host::with_path,
    model::{Failure, Outcome, Part, Reply, Text},
};

/// The disk's directory and the part that a path is.
fn split(path: &Path) -> Option<(&Path, Part)> {
    Some((path.parent()?, dirs::part_at(path)?))
}

fn unusable(why: impl AsRef<str>) -> Failure {
    Failure::Unusable(Text::new(why))
}

fn unchecked(path: &Path, error: &io::Error) -> Failure {
    unusable(format!("{} could not be checked: {error}", path.display()))
}

/// Makes the staging directory, writable, and says what is there now.
pub async fn prepare_stage(staging: &Path) -> Result<PathKind, Failure> {
    let make = |staging: &Path| {
        dirs::make(staging)?;
        unseal_staging(staging);
        Ok(())
    };
    Ok(prepare(staging, make).await?.0)
}

/// Makes the directory that a target will be in, and says what is at the target now.
pub async fn prepare_publish(
    target: &Path,
    staging: Option<PathBuf>,
    is_block: bool,
) -> Result<(PathKind, Guarded), Failure> {
    let make = move |target: &Path| {
        dirs::make(target.parent().unwrap_or(target))?;
        let guarded = staging
            .map(|it| guard_staging(&it, target, is_block))
            .transpose()?;
        Ok(guarded.unwrap_or_default())
    };
    prepare(target, make).await
}

async fn prepare<T: Send + 'static>(
    path: &Path,
    make: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<(PathKind, T), Failure> {
    let prepare = move |path: &Path| {
        seal::seal_directory(path.parent().unwrap_or(path), false);
        let made = make(path)?;
        Ok((path::kind(path)?, made))
    };
    with_path(path, prepare)
        .await
        .flatten()
        .map_err(|error: io::Error| {
            let path = path.display();
            Failure::NotSent(Text::new(format!(
                "cannot create {path}: {error}; check mount_root"
            )))
        })
}

/// Lets the driver remove what it has made there.
pub async fn prepare_unstage(staging: &Path) {
    let _ = with_path(staging, unseal_staging).await;
}

/// After a read-only publish. Drivers bind a target and then remount it, and in a container only
/// the bind reaches the host. [`verify_mount`] finds out if this has not helped.
pub async fn make_read_only(target: &Path) {
    if matches!(with_path(target, path::kind).await, Ok(Ok(PathKind::Mount)))
        && let Answer::Alive(found, _) = probe(target).await
        && found.is_dir
        && !found.read_only
    {
        let _ = with_path(target, mount::remount_read_only).await;
    }
}

/// Runs a `publish` for a driver that insists on making the target itself, if there is an empty one
/// in its way. That is put back if the driver leaves none.
pub async fn without_placeholder<T>(target: &Path, publish: impl Future<Output = T>) -> Option<T> {
    let remove = |target: &Path| {
        path::kind(target).ok().filter(|it| *it == PathKind::Bare)?;
        let is_dir = target.is_dir();
        seal::unseal(target);
        remove_if_empty(target).ok().map(|()| is_dir)
    };
    let is_dir = with_path(target, remove).await.ok()??;
    let answer = publish.await;
    let _ = with_path(target, move |it| seal::put_placeholder(it, is_dir)).await;
    Some(answer)
}

/// After a stage or a publish, whatever its `answer`: seals the path, and checks that an OK is
/// true. `read_only` is what a target must be, if that is known. `before` is what was there before the call.
pub async fn verify_mount(
    path: &Path,
    before: PathKind,
    read_only: Option<bool>,
    must_mount: bool,
    answer: Result<(), Failure>,
) -> Outcome {
    let Some((dir, part)) = split(path) else {
        return answer.map(|()| Reply::Done(None));
    };
    let find = move |path: &Path| {
        let found = path::find(path, part)?;
        if part != Part::Staging && (must_mount || found.is_some()) {
            seal::seal(path);
        }
        Ok(found)
    };
    let found = with_path(path, find).await.flatten();
    answer?;
    let Some((shown, at)) = found.map_err(|error| unchecked(path, &error))? else {
        return match must_mount && part != Part::Staging {
            false => Ok(Reply::Done(None)),
            true => Err(unusable(format!(
                "nothing is mounted at {}; if the plugin runs in a container, give it mount_root at the same path with shared mount propagation; if it does not mount, set verify_mounts = false",
                path.display()
            ))),
        };
    };
    let fingerprint = match probe(&shown).await {
        Answer::Alive(fingerprint, _) => fingerprint,
        Answer::Dead(why) | Answer::Unresponsive(why) => {
            let why = format!("{} does not answer: {why}", shown.display());
            return Err(unusable(why));
        }
    };
    let record = MountRecord::new(fingerprint.clone(), shown.clone(), at);
    let check = move |path: &Path| {
        if must_mount
            && part != Part::Staging
            && let Some(fault) = fault(path, at, &fingerprint, read_only)
        {
            // Its holder may have the path already.
            if !before.shows_a_volume() {
                let _ = path::force_unmount(path);
            }
            return Err(fault);
        }
        let is_foreign = |it: &MountRecord| it.foreign.as_ref() == Some(&fingerprint);
        let dir = path.parent().unwrap_or(path);
        if before.shows_a_volume() && MountRecords::read(dir).of(part).is_some_and(is_foreign) {
            let shown = shown.display();
            return Err(unusable(format!(
                "something other than the disk is mounted at {shown}; unmount it"
            )));
        }
        records::save(dir, part, record);
        Ok(())
    };
    (with_path(path, check).await).map_err(|it| unchecked(path, &it))??;
    // A publish follows a stage at once, and one reading of the mount table does for both.
    if part != Part::Staging {
        records::locate_soon(dir);
    }
    Ok(Reply::Done(None))
}

/// Why a target that answers must not be handed out.
fn fault(
    target: &Path,
    at: PathKind,
    fingerprint: &Fingerprint,
    read_only: Option<bool>,
) -> Option<Failure> {
    let shown = target.display();
    if is_bare_staging(fingerprint, target) {
        return Some(unusable(format!(
            "{shown} shows the empty staging path, and not the volume"
        )));
    }
    let why = match (read_only?, fingerprint.is_writable(at), fingerprint.node) {
        (true, true, Some(_)) => format!(
            "the device at {shown} is writable, although read-only was asked for; this driver cannot give a read-only block device"
        ),
        (true, true, None) => format!(
            "{shown} is mounted read-write, although read-only was asked for; see the plugin's log"
        ),
        (false, ..) if fingerprint.read_only => format!(
            "{shown} is read-only, although read-write was asked for; see the kernel's log, or publish it read-only"
        ),
        _ => return None,
    };
    Some(Failure::Unfit(Text::new(why)))
}

/// Runs an `unpublish` in which the driver is free to remove the target. While its holder
/// still has the path, the disk's directory is sealed in its place.
pub async fn with_target_unsealed(
    target: &Path,
    is_held: bool,
    unpublish: impl Future<Output = Result<(), Failure>>,
) -> Outcome {
    // Returns whether the placeholder to put back is a directory, if there is one.
    let unseal = move |target: &Path| -> io::Result<_> {
        let (at, dir) = (path::kind(target)?, target.parent().unwrap_or(target));
        let is_dir =
            path::cached(target, AtFlags::empty()).is_ok_and(|it| path::file_type(&it).is_dir());
        seal::seal_directory(dir, false);
        seal::unseal(target);
        if is_held && at == PathKind::Bare && remove_if_empty(target).is_ok() {
            seal::seal_directory(dir, true);
        }
        Ok(matches!(at, PathKind::Bare | PathKind::Mount).then_some(is_dir))
    };
    let placeholder = (with_path(target, unseal).await.flatten())
        .map_err(|error| Failure::NotSent(Text::new(error.to_string())))?;

    let answer = unpublish.await;
    let is_done = answer.is_ok();
    let reseal = move |target: &Path| {
        seal::seal_directory(target.parent().unwrap_or(target), false);
        if is_held && let Some(is_dir) = placeholder {
            seal::put_placeholder(target, is_dir);
        }
        if is_held || !is_done {
            seal::seal(target);
        }
    };
    (with_path(target, reseal).await).map_err(|it| unchecked(target, &it))?;
    answer?;
    verify_unmount(target, is_held).await
}

/// Unmounts a staging path that its plugin no longer knows.
pub async fn unmount(staging: &Path) -> Result<(), Failure> {
    let unmount = |staging: &Path| {
        while let Some(mount) = path::mount_in(staging)? {
            rustix::mount::unmount(&mount, UnmountFlags::NOFOLLOW)?;
        }
        Ok(())
    };
    with_path(staging, unmount).await.flatten().map_err(|error: io::Error| {
        Failure::NotSent(Text::new(format!(
            "the plugin no longer supports staging, and {} cannot be unmounted: {error}; unmount it by hand",
            staging.display()
        )))
    })
}

/// After an unpublish or an unstage: checks that it is true. Unless a holder still has the path,
/// removes it if it is empty.
pub async fn verify_unmount(path: &Path, is_held: bool) -> Outcome {
    let finish = move |path: &Path| {
        let shown = path.display();
        if path::mount_in(path)?.is_some() {
            if !path.ends_with(Part::Staging.file_name()) {
                seal::seal(path);
            }
            let why =
                format!("{shown} is still mounted; see the plugin's log, or unmount it by hand");
            return Ok(Err(unusable(why)));
        }
        let split = split(path);
        split.inspect(|(dir, part)| records::forget(dir, *part));
        if is_held {
            return Ok(Ok(Reply::Done(None)));
        }
        let warning = remove_if_empty(path).err().map(|error| {
            Text::new(format!(
                "{shown} was left in place: {error}; look at it and remove it by hand"
            ))
        });
        path.parent().map(dirs::remove_if_unused);
        Ok(Ok(Reply::Done(warning)))
    };
    with_path(path, finish)
        .await
        .flatten()
        .map_err(|it| unchecked(path, &it))?
}

pub fn remove_if_empty(path: &Path) -> io::Result<()> {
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[tokio::test]
    async fn an_unstage_removes_what_is_empty_and_reports_the_rest() {
        let root = tempfile::tempdir().unwrap();
        let disk = root.path().join("mounts/disk");
        let (staging, file) = (disk.join("staging"), disk.join("staging/data"));
        prepare_stage(&staging).await.unwrap();
        let mode = disk.metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o777, dirs::MODE);
        fs::write(&file, "precious").unwrap();
        assert!(matches!(
            verify_unmount(&staging, false).await,
            Ok(Reply::Done(Some(_)))
        ));
        assert_eq!(fs::read(&file).unwrap(), b"precious");

        fs::remove_file(&file).unwrap();
        for _replay in 0..2 {
            assert!(matches!(
                verify_unmount(&staging, false).await,
                Ok(Reply::Done(None))
            ));
            assert!(!disk.exists() && root.path().join("mounts").exists());
        }
    }
}
