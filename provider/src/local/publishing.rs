//! Showing a volume at a target, and saying how full it is. Every call blocks.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::Path,
};

use bytesize::ByteSize;
use csi_proto::{self as csi, volume_capability::access_mode::Mode, volume_usage::Unit};
use rustix::fs::fstatvfs;

use super::{
    Driver,
    error::{Result, cannot, fail},
    id::Id,
    pool::Image,
    request::Capability,
    staging::{device_mounted_at, lags, unmount},
};
use crate::host::{
    loops::Loop,
    mounts::{mount, steps::remove_if_empty},
};

pub struct Target<'a> {
    pub staging: &'a Path,
    pub path: &'a Path,
    pub read_only: bool,
}

impl Driver {
    pub(super) fn publish(&self, id: &Id, target: &Target<'_>, how: &Capability) -> Result<()> {
        let (image, path) = (self.usable(id, how)?, target.path);
        let read_only = target.read_only || how.mode == Mode::SingleNodeReaderOnly;
        if mount::device_at(path)?.is_some() {
            return match device_mounted_at(&image, path)? {
                Some(device) if has_access(&image, &device, target, read_only)? => Ok(()),
                Some(_) => fail!(
                    AlreadyExists,
                    "{id} is at {} with other access",
                    path.display()
                ),
                None => fail!(
                    AlreadyExists,
                    "something else is mounted at {}",
                    path.display()
                ),
            };
        }
        if how.mode == Mode::SingleNodeSingleWriter {
            let stagings = usize::from(image.record.file_system.is_some());
            for device in Loop::of(&image.path)? {
                if mount::places(device.device)? > stagings {
                    fail!(
                        FailedPrecondition,
                        "{id} allows one user, and is mounted elsewhere"
                    );
                }
            }
        }
        let Some(file_system) = image.record.file_system else {
            return self.publish_device(&image, path, read_only);
        };
        let staged = device_mounted_at(&image, target.staging)?
            .and_then(|it| Some((mount::open_on(target.staging, &[it.device])?, it)));
        let Some((root, device)) = staged else {
            fail!(
                FailedPrecondition,
                "{id} is not staged at {}",
                target.staging.display()
            );
        };
        unless_present(fs::create_dir(path)).map_err(cannot("create", path))?;
        let mounted = match read_only {
            true => mount::bind_read_only(&root, file_system.kind.into(), &device.path, path),
            false => mount::bind(&root, path),
        };
        Ok(mounted.map_err(cannot("mount", path))?)
    }

    /// A read-only mount does not stop writes to a device, so a reader gets a device of its own.
    fn publish_device(&self, image: &Image, path: &Path, read_only: bool) -> Result<()> {
        let device = self.attach(image, read_only)?;
        if device.is_leaving() {
            fail!(
                FailedPrecondition,
                "{} is still open from an earlier publish, and will be detached when it is closed; stop whatever has it",
                device.path.display()
            );
        }
        unless_present(File::create_new(path).map(drop)).map_err(cannot("create", path))?;
        Ok(mount::bind(&File::open(&device.path)?, path).map_err(cannot("mount", path))?)
    }

    pub(super) fn usage(&self, id: &Id, path: &Path) -> Result<csi::NodeGetVolumeStatsResponse> {
        let image = self.pool.image(id)?;
        let Some(device) = device_mounted_at(&image, path)? else {
            fail!(NotFound, "{id} is not mounted at {}", path.display());
        };
        let amount = |unit: Unit, [total, free, available]: [u64; 3]| csi::VolumeUsage {
            total: total.cast_signed(),
            used: total.saturating_sub(free).cast_signed(),
            available: available.cast_signed(),
            unit: unit.into(),
        };
        let mut problem = self.space.risk(&self.pool, &image)?;
        let usage = match image.record.file_system {
            None => vec![amount(Unit::Bytes, [image.bytes, image.bytes, 0])],
            Some(file_system) => {
                let Some(root) = mount::open_on(path, &[device.device]) else {
                    fail!(
                        Internal,
                        "the file system of {id} has shut down; see the kernel's log"
                    );
                };
                if lags(&image) {
                    let [has, gets] = [file_system.bytes, image.bytes].map(ByteSize);
                    problem.get_or_insert(format!(
                        "its file system has {has}, and grows to {gets} when it is next mounted"
                    ));
                }
                let it = fstatvfs(root).map_err(io::Error::from)?;
                let bytes = [it.f_blocks, it.f_bfree, it.f_bavail].map(|n| n * it.f_frsize);
                let inodes = [it.f_files, it.f_ffree, it.f_ffree];
                vec![amount(Unit::Bytes, bytes), amount(Unit::Inodes, inodes)]
            }
        };
        Ok(csi::NodeGetVolumeStatsResponse {
            usage,
            volume_condition: Some(csi::VolumeCondition {
                abnormal: problem.is_some(),
                message: problem.unwrap_or_else(|| "healthy".to_owned()),
            }),
        })
    }
}

/// Whether a target that is there has the access that publishing it now would give.
fn has_access(
    image: &Image,
    device: &Loop,
    target: &Target<'_>,
    read_only: bool,
) -> io::Result<bool> {
    if image.record.file_system.is_none() {
        return Ok(device.is_read_only() == read_only);
    }
    let is_staged_read_only = mount::is_read_only(target.staging).unwrap_or(false);
    Ok(mount::is_read_only(target.path)? == (read_only || is_staged_read_only))
}

pub fn unpublish(id: &Id, path: &Path) -> Result<()> {
    unmount(id, path)?;
    // What has contents, or what the host has made immutable, is the host's to deal with.
    let _ = remove_if_empty(path);
    Ok(())
}

fn unless_present(made: io::Result<()>) -> io::Result<()> {
    match made {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}
