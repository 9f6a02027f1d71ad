//! Loop devices, through `losetup`: their ioctls would need `unsafe`.

use std::{
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    process::Command,
};

use super::data::run;
use crate::Error;

fn losetup() -> Command {
    let places = ["/usr/sbin/losetup", "/sbin/losetup"];
    let found = places.into_iter().find(|path| Path::new(path).exists());
    Command::new(found.unwrap_or("losetup"))
}

pub(super) fn available() -> bool {
    Path::new("/dev/loop-control").exists()
}

/// The number of the block device at `path`, if there is one.
pub(super) fn number(path: &Path) -> Option<u64> {
    let found = path.metadata().ok()?;
    found.file_type().is_block_device().then(|| found.rdev())
}

pub(super) fn attach(file: &Path, read_only: bool) -> Result<PathBuf, Error> {
    let mut command = losetup();
    command.args(["--find", "--show"]);
    command.args(read_only.then_some("--read-only"));
    Ok(run(command.arg(file))?.trim().into())
}

/// Asks the kernel instead of a record, which a crash could have cut short.
fn backed_by(file: &Path) -> Result<Vec<PathBuf>, Error> {
    let options = ["--noheadings", "--output", "NAME", "--associated"];
    let names = run(losetup().args(options).arg(file))?;
    Ok(names.split_whitespace().map(PathBuf::from).collect())
}

/// Detaches the devices of `file` that none of `targets` shows.
pub(super) fn detach_unused(file: &Path, targets: &[PathBuf]) -> Result<(), Error> {
    for device in backed_by(file)? {
        if !targets.iter().any(|path| number(path) == number(&device)) {
            run(losetup().arg("--detach").arg(device))?;
        }
    }
    Ok(())
}

pub(super) fn refresh_size(file: &Path) -> Result<(), Error> {
    for device in backed_by(file)? {
        run(losetup().arg("--set-capacity").arg(device))?;
    }
    Ok(())
}
