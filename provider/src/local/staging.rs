//! Attaching a volume, mounting its file system and growing that. Every call blocks.

use std::{fs, io, path::Path};

use super::{
    Driver,
    error::{Error, Result, cannot, fail},
    file_system::FileSystem,
    id::Id,
    pool::{self, Formatted, Image, Part},
    request::Capability,
};
use crate::{
    host::{
        loops::{self, Loop, Options},
        mounts::mount,
        tools::Tool,
    },
    model::AssetKind,
};

const MOUNT: Tool = Tool("mount", "mount (util-linux)");

impl Driver {
    /// The volume, if it can be used in this way.
    pub(super) fn usable(&self, id: &Id, how: &Capability) -> Result<Image> {
        let image = self.pool.locked(id)?;
        if let Some(why) = how.form.conflict(&image) {
            fail!(FailedPrecondition, "{why}");
        }
        Ok(image)
    }

    /// The device that it has, or else a new one. Two writable ones would corrupt it.
    pub(super) fn attach(&self, image: &Image, read_only: bool) -> Result<Loop> {
        let mut devices = Loop::of(&image.path)?;
        if let Some(foreign) = devices
            .iter()
            .find(|it| !it.is_ours() && !it.is_read_only())
        {
            let (id, path) = (&image.id, foreign.path.display());
            fail!(
                FailedPrecondition,
                "somebody has attached {id} to {path}; when they have finished, run `losetup --detach {path}`"
            );
        }
        devices.retain(|it| it.is_ours() && it.is_read_only() == read_only);
        let options = Options {
            read_only,
            discards: !self.space.is_reserved(),
        };
        let (is_new, device) = match devices.pop() {
            Some(device) => (false, device),
            None => (true, Loop::attach(&image.path, &image.file, options)?),
        };
        // An earlier run may have ended between attaching it and this.
        if let Err(error) = device.prepare(&image.file, options) {
            if is_new {
                device.detach()?.wait();
            }
            return Err(error.into());
        }
        Ok(device)
    }

    /// A block volume is attached when it is published, since only then is the access known.
    pub(super) fn stage(&self, id: &Id, path: &Path, how: &Capability) -> Result<()> {
        let mut image = self.usable(id, how)?;
        if let Err(why) = self.space.refill(&self.pool, &image.file) {
            tracing::warn!("part of the space of {id} is not reserved: {why}");
        }
        let Some(Formatted { kind, .. }) = image.record.file_system else {
            return Ok(());
        };
        if mount::device_at(path)?.is_some() {
            return match device_mounted_at(&image, path)? {
                Some(_) => Ok(()),
                None => fail!(
                    AlreadyExists,
                    "something else is mounted at {}",
                    path.display()
                ),
            };
        }
        fs::create_dir_all(path).map_err(cannot("create", path))?;
        let device = self.attach(&image, false)?;
        if let Err(error) = self.mount(&mut image, kind, &device, path, &how.flags) {
            // So that an operator can work on the image.
            device.detach()?.wait();
            return Err(error);
        }
        kind.tune(&device, path);
        // It works at its old size, and an expansion reports the error.
        if let Err(why) = self.grow_mounted(&mut image, &device, path) {
            tracing::warn!("cannot grow the file system of {id}: {why}");
        }
        Ok(())
    }

    fn mount(
        &self,
        image: &mut Image,
        kind: FileSystem,
        device: &Loop,
        path: &Path,
        flags: &[String],
    ) -> Result<()> {
        let flags = format!("--options={},{}", kind.mount_flag(), flags.join(","));
        let types = format!("--types={kind}");
        let mount = |image: &Image| {
            let args = [&types as _, &flags as _, &device.path as _, &path as _];
            MOUNT.run(&args, &image.file)
        };
        let check = |image: &Image, thoroughly| match kind.check(device, thoroughly, &image.file)? {
            Some(finding) => Err(damaged(image, kind, &finding)),
            None => Ok(()),
        };
        // A container may still have it, from a mount that was lost here.
        let is_idle = !device.is_claimed();
        if is_idle {
            let must_grow = lags(image) && !kind.can_grow_mounted();
            check(image, must_grow)?;
            if must_grow {
                match kind.grow_unmounted(device, &image.file) {
                    Ok(()) => self.note_growth(image),
                    Err(why) => {
                        tracing::warn!("cannot grow the file system of {}: {why}", image.id);
                        check(image, true)?;
                    }
                }
            }
        }
        let failed = mount(image)?;
        if failed.status.success() {
            return Ok(());
        }
        let (id, why) = (&image.id, failed.output);
        if !is_idle {
            fail!(
                FailedPrecondition,
                "{id} is still in use from an earlier mount, and cannot be mounted again ({why}); stop whatever has {}",
                device.path.display()
            );
        }
        if mount::is_mountable(kind.into(), &device.path, &[kind.mount_flag()]) {
            fail!(
                InvalidArgument,
                "{kind} does not take these mount flags ({why}); correct them"
            );
        }
        if !mount::is_supported(kind.into()) {
            fail!(
                FailedPrecondition,
                "this kernel has no {kind}; run `modprobe {kind}`"
            );
        }
        check(image, true)?;
        match mount(image)?.status.success() {
            true => Ok(()),
            false => Err(damaged(
                image,
                kind,
                "the kernel refuses it, and its log says why",
            )),
        }
    }

    /// Returns the size that the volume's user now has.
    pub(super) fn expand_on_node(&self, id: &Id, path: &Path) -> Result<u64> {
        let mut image = self.pool.locked(id)?;
        let Some(device) = device_mounted_at(&image, path)? else {
            fail!(NotFound, "{id} is not mounted at {}", path.display());
        };
        (Loop::of(&image.path)?.iter()).try_for_each(|it| it.resize(&image.file))?;
        self.grow_mounted(&mut image, &device, path)?;
        Ok((image.record.file_system).map_or(image.bytes, |it| it.bytes))
    }

    /// If the kernel does not allow it, or the mount is read-only, a later mount does it.
    fn grow_mounted(&self, image: &mut Image, device: &Loop, path: &Path) -> io::Result<()> {
        match image.record.file_system {
            Some(Formatted { kind, .. })
                if lags(image) && kind.can_grow_mounted() && !mount::is_read_only(path)? =>
            {
                (kind.grow_mounted(device, path, &image.file)).map(|()| self.note_growth(image))
            }
            _ => Ok(()),
        }
    }

    fn note_growth(&self, image: &mut Image) {
        if let Some(file_system) = &mut image.record.file_system {
            file_system.bytes = image.bytes;
        }
        // Growing again does no harm, so a full host is no reason to fail.
        if let Err(why) = self.pool.save(image) {
            tracing::warn!("cannot record the growth of {}: {why}", image.id);
        }
        // Growth writes zeros, which may punch holes.
        let _ = self.space.refill(&self.pool, &image.file);
    }

    /// It works without the volume's files, so that a disk whose image is lost can be let go.
    pub(super) fn unstage(&self, id: &Id, path: &Path) -> Result<()> {
        let (image, file) = (
            self.pool.path(id, Part::Image),
            self.pool.file(id, Part::Image)?,
        );
        // A program that an earlier run started may be about to attach or mount it.
        file.iter().try_for_each(|it| pool::lock(id, it))?;
        unmount(id, path)?;
        let mut devices = Loop::of_deleted(&image)?;
        if file.is_some() {
            devices.extend(Loop::of(&image)?);
        }
        for device in devices.into_iter().filter(Loop::is_ours) {
            // Another namespace's copy of the mount has it until the host removes the directory.
            let is_in_use = device.is_claimed();
            if is_in_use && let Err(why) = device.flush() {
                tracing::warn!("cannot write out what {id} has in the cache: {why}");
            }
            let leaving = device.detach()?;
            if is_in_use || !leaving.wait() {
                tracing::info!("the device of {id} goes when its last user lets go");
            }
        }
        Ok(())
    }
}

/// Unless the path has another volume.
pub fn unmount(id: &Id, path: &Path) -> Result<()> {
    let image = mount::device_at(path)?.and_then(loops::file_of);
    let other = image.and_then(|it| Id::parse(AssetKind::Disk, it.file_stem()?.to_str()?));
    if let Some(other) = other.filter(|it| it != id) {
        fail!(
            FailedPrecondition,
            "{} has {other}, and not {id}",
            path.display()
        );
    }
    Ok(mount::unmount(path).map_err(cannot("unmount", path))?)
}

/// Whether its file system has yet to grow to its size.
pub fn lags(image: &Image) -> bool {
    (image.record.file_system).is_some_and(|it| it.bytes < image.bytes)
}

/// The volume's device, if that is what the path shows.
pub fn device_mounted_at(image: &Image, path: &Path) -> io::Result<Option<Loop>> {
    let Some(there) = mount::device_at(path)? else {
        return Ok(None);
    };
    Loop::numbered(there, &image.path)
}

/// The lock keeps our own attempts to mount it out of the operator's repair.
fn damaged(image: &Image, kind: FileSystem, finding: &str) -> Error {
    let path = image.path.display().to_string().replace('\'', r"'\''");
    Error(
        tonic::Code::FailedPrecondition,
        format!(
            "the file system is damaged, and a repair could lose data; take a snapshot, run `flock '{path}' {} '{path}'`, and publish again ({finding})",
            kind.repair_command()
        ),
    )
}
