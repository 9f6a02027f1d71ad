//! The host's share of each step: directories before, and checks after.
//!
//! Nothing here removes anything that is not empty.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, makedev},
    mount::UnmountFlags,
};

use super::{
    blocking, look, mount_dirs,
    path::{self, At},
    prints::{self, Print, Prints},
    probe::{Answer, Face, probe},
    seal,
};
use crate::model::{Failure, Outcome, Part, Reply, Text};

/// The disk's directory and the part that a path is.
fn split(path: &Path) -> Option<(&Path, Part)> {
    Some((path.parent()?, mount_dirs::part_at(path)?))
}

fn unusable(why: impl AsRef<str>) -> Failure {
    Failure::Unusable(Text::new(why))
}

fn unchecked(path: &Path, error: &io::Error) -> Failure {
    unusable(format!("{} could not be checked: {error}", path.display()))
}

/// Makes the directory that a stage or a publish needs, and says what is at its path now.
pub async fn prepare(path: &Path, is_staging: bool) -> Result<At, Failure> {
    let owned = path.to_owned();
    let prepare = move || {
        let dir = owned.parent().unwrap_or(&owned);
        seal::seal_directory(dir, false);
        mount_dirs::make(if is_staging { &owned } else { dir })?;
        path::at(&owned)
    };
    blocking(prepare).await.map_err(|error| {
        let why = format!(
            "cannot create {}: {error}; check mount_root",
            path.display()
        );
        Failure::NotSent(Text::new(why))
    })
}

/// For a driver that cannot mount on a sealed path. Says whether it was sealed.
pub async fn unseal(target: &Path) -> bool {
    let target = target.to_owned();
    blocking(move || Ok(seal::unseal(&target)))
        .await
        .unwrap_or(false)
}

pub async fn reseal(target: &Path) {
    let target = target.to_owned();
    let reseal = move || {
        seal::seal(&target);
        Ok(())
    };
    let _ = blocking(reseal).await;
}

/// After a stage or a publish, whatever its `answer`: guards the path, and checks that an OK is
/// true. `read_only` is what a target must be, if that is known. `before` is what [`prepare`] found.
pub async fn mounted(
    path: &Path,
    before: At,
    read_only: Option<bool>,
    must_mount: bool,
    answer: Result<(), Failure>,
) -> Outcome {
    let Some((dir, part)) = split(path) else {
        return answer.map(|()| Reply::Done(None));
    };
    let owned = path.to_owned();
    let found = blocking(move || {
        let found = look::find(&owned, part)?;
        if part != Part::Staging && (must_mount || found.is_some()) {
            seal::seal(&owned);
        }
        Ok(found)
    });
    let found = found.await;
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
    let face = match probe(&shown).await {
        Answer::Shows(face) => face,
        Answer::Dead(why) | Answer::Silent(why) => {
            return Err(unusable(format!(
                "{} does not answer: {why}",
                shown.display()
            )));
        }
    };
    if must_mount && part != Part::Staging {
        let (target, face) = (path.to_owned(), face.clone());
        let judge = move || {
            let fault = fault(&target, at, &face, read_only);
            // Its holder may have the path already.
            if fault.is_some() && !before.shows_a_volume() {
                let _ = look::cut(&target);
            }
            Ok(fault)
        };
        if let Some(fault) = blocking(judge).await.map_err(|it| unchecked(path, &it))? {
            return Err(fault);
        }
    }
    let (owned, seen) = (dir.to_owned(), Some(face.clone()));
    let is_intruder = move || {
        Ok(Prints::read(&owned)
            .of(part)
            .is_some_and(|it| it.intruder == seen))
    };
    if before.shows_a_volume() && blocking(is_intruder).await.unwrap_or(false) {
        return Err(unusable(format!(
            "{} shows something other than its disk; unmount that",
            shown.display()
        )));
    }
    let print = Print::new(face, shown, at);
    prints::record(dir, part, print).await;
    Ok(Reply::Done(None))
}

/// Drivers bind whatever is at the staging path, even a bare directory of the host.
pub(super) fn is_hollow(target: &Path, face: &Face) -> bool {
    let staging = target.with_file_name(Part::Staging.file_name());
    path::at(&staging).is_ok_and(|it| it == At::Bare)
        && path::cached(&staging, AtFlags::empty()).is_ok_and(|it| {
            (makedev(it.stx_dev_major, it.stx_dev_minor), it.stx_ino) == (face.device, face.inode)
        })
}

/// A link to a directory enforces nothing, and is all that a driver without privileges can give.
pub(super) fn is_writable(at: At, face: &Face) -> bool {
    !face.read_only && (face.node.is_some() || at == At::Mount)
}

/// Why a target that answers must not be handed out.
fn fault(target: &Path, at: At, face: &Face, read_only: Option<bool>) -> Option<Failure> {
    let shown = target.display();
    if is_hollow(target, face) {
        return Some(unusable(format!(
            "{shown} shows the empty staging directory, and not the volume"
        )));
    }
    let why = match (read_only?, is_writable(at, face), face.node) {
        (true, true, Some(_)) => format!(
            "the device at {shown} is writable, although read-only was asked for; this driver cannot give a read-only block device"
        ),
        (true, true, None) => format!(
            "{shown} is mounted read-write, although read-only was asked for; see the plugin's log"
        ),
        (false, ..) if face.read_only => format!(
            "{shown} is read-only, although read-write was asked for; see the kernel's log, or publish it read-only"
        ),
        _ => return None,
    };
    Some(Failure::Unfit(Text::new(why)))
}

pub(super) fn put_placeholder(path: &Path, is_dir: bool) {
    let _ = match is_dir {
        true => fs::create_dir(path),
        false => File::create_new(path).map(drop),
    };
}

/// A target that the driver is free to remove during its unpublish. While its holder
/// still has the path, the disk's directory is sealed in its place.
pub struct Unmounting {
    target: PathBuf,
    is_held: bool,
    /// Whether the placeholder to put back is a directory.
    placeholder: Option<bool>,
}

impl Unmounting {
    pub async fn begin(target: &Path, is_held: bool) -> Result<Self, Failure> {
        let target = target.to_owned();
        let begin = move || {
            let (at, dir) = (path::at(&target)?, target.parent().unwrap_or(&target));
            let is_dir = path::cached(&target, AtFlags::empty())
                .is_ok_and(|it| rustix::fs::FileType::from_raw_mode(it.stx_mode.into()).is_dir());
            seal::seal_directory(dir, false);
            seal::unseal(&target);
            if is_held && at == At::Bare && remove_if_empty(&target).is_ok() {
                seal::seal_directory(dir, true);
            }
            let placeholder = matches!(at, At::Bare | At::Mount).then_some(is_dir);
            Ok(Self {
                target,
                is_held,
                placeholder,
            })
        };
        (blocking(begin).await).map_err(|error| Failure::NotSent(Text::new(error.to_string())))
    }

    /// Whatever the plugin answered.
    pub async fn end(self, answer: Result<(), Failure>) -> Outcome {
        let (target, is_done) = (self.target.clone(), answer.is_ok());
        let guard = move || {
            let Self { target, .. } = &self;
            seal::seal_directory(target.parent().unwrap_or(target), false);
            if let (true, Some(is_dir)) = (self.is_held, self.placeholder) {
                put_placeholder(target, is_dir);
            }
            if self.is_held || !is_done {
                seal::seal(target);
            }
            Ok(self.is_held)
        };
        let is_held = blocking(guard)
            .await
            .map_err(|it| unchecked(&target, &it))?;
        answer?;
        finish(&target, is_held).await
    }
}

/// Unmounts a staging path that its plugin no longer knows.
pub async fn unmount(staging: &Path) -> Result<(), Failure> {
    let owned = staging.to_owned();
    let unmount = move || {
        while let Some(mount) = path::mount_in(&owned)? {
            rustix::mount::unmount(&mount, UnmountFlags::NOFOLLOW)?;
        }
        Ok(())
    };
    blocking(unmount).await.map_err(|error| {
        Failure::NotSent(Text::new(format!(
            "the plugin no longer stages, and {} cannot be unmounted: {error}; unmount it by hand",
            staging.display()
        )))
    })
}

/// After the unpublish of a target that stays sealed: checks that it is true.
pub async fn keep(target: &Path) -> Outcome {
    finish(target, true).await
}

/// After an unstage: checks that it is true, and removes what is empty.
pub async fn tidy(staging: &Path) -> Outcome {
    finish(staging, false).await
}

async fn finish(path: &Path, is_held: bool) -> Outcome {
    let owned = path.to_owned();
    let finish = move || {
        let (path, shown) = (owned.as_path(), owned.display());
        if path::mount_in(path)?.is_some() {
            if !path.ends_with(Part::Staging.file_name()) {
                seal::seal(path);
            }
            let why =
                format!("{shown} is still mounted; see the plugin's log, or unmount it by hand");
            return Ok(Err(unusable(why)));
        }
        let split = split(path);
        split.inspect(|(dir, part)| prints::forget(dir, *part));
        if is_held {
            return Ok(Ok(Reply::Done(None)));
        }
        let warning = remove_if_empty(path).err().map(|error| {
            Text::new(format!(
                "{shown} was left in place: {error}; look at it and remove it by hand"
            ))
        });
        path.parent().map(mount_dirs::remove_if_unused);
        Ok(Ok(Reply::Done(warning)))
    };
    blocking(finish).await.map_err(|it| unchecked(path, &it))?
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[tokio::test]
    async fn tidying_removes_what_is_empty_and_reports_the_rest() {
        let root = tempfile::tempdir().unwrap();
        let disk = root.path().join("mounts/disk");
        let (staging, file) = (disk.join("staging"), disk.join("staging/data"));
        prepare(&staging, true).await.unwrap();
        let mode = disk.metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o777, mount_dirs::MODE);
        fs::write(&file, "precious").unwrap();
        assert!(matches!(tidy(&staging).await, Ok(Reply::Done(Some(_)))));
        assert_eq!(fs::read(&file).unwrap(), b"precious");

        fs::remove_file(&file).unwrap();
        for _replay in 0..2 {
            assert!(matches!(tidy(&staging).await, Ok(Reply::Done(None))));
            assert!(!disk.exists() && root.path().join("mounts").exists());
        }
    }
}
