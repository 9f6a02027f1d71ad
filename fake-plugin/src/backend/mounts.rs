//! Makes volumes appear at the host's paths. Every step can be repeated.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use rustix::{
    fs::{
        AtFlags, CWD, IFlags, StatxAttributes, StatxFlags, ioctl_getflags, ioctl_setflags, statx,
    },
    io::Errno,
    mount::{self, MountFlags, UnmountFlags},
    thread::{CapabilitySet, capabilities},
};

use super::{Usage, fuse, loop_device};
use crate::{Access, Error, Layout, Publication, Quirk, Staging, Volume, script::Quirks};

/// What the driver keeps for itself in a staging path that it does not mount on.
const OWN_FILE: &str = "driver.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mounter {
    /// Bind mounts and loop devices.
    Bind,
    /// The same, but what is bound is a FUSE mount, and any mount passes for a good one.
    Fuse,
    /// The target is a symbolic link, and read-only is not enforced.
    Symlink,
    /// Touches nothing.
    Inert,
}

impl Mounter {
    /// Root in a container may lack the right to mount, so the user id will not do.
    pub fn detect() -> Self {
        match capabilities(None) {
            Ok(sets) if sets.effective.contains(CapabilitySet::SYS_ADMIN) => Self::Bind,
            Ok(_) | Err(_) => Self::Symlink,
        }
    }

    /// The mounter for one call.
    pub fn with(self, quirks: Quirks<'_>) -> Self {
        match self {
            Self::Bind if quirks.has(&Quirk::Fuse) => Self::Fuse,
            _ => self,
        }
    }

    fn mounts(self) -> bool {
        matches!(self, Self::Bind | Self::Fuse)
    }

    /// Whether anything is shown at `path`, good or not.
    pub fn occupies(self, path: &Path) -> bool {
        self == Self::Inert || is_mount(path) || path.is_symlink()
    }

    pub fn is_directory(self, path: &Path) -> bool {
        (self == Self::Fuse && is_mount(path)) || path.is_dir()
    }

    fn shows(self, source: &Path, path: &Path) -> bool {
        match self {
            Self::Fuse => is_mount(path),
            _ => same_file(source, path),
        }
    }

    fn mount(self, data: &Path, path: &Path) -> Result<(), Error> {
        match self {
            Self::Fuse => fuse::mount(data, path).map_err(Error::at(path)),
            _ => mount::mount_bind(data, path).map_err(Error::at(path)),
        }
    }

    fn data(self, volume: &Volume) -> Option<&Path> {
        volume.data_path.as_deref().filter(|_| self != Self::Inert)
    }

    fn uses_loop(self, volume: &Volume) -> bool {
        self.mounts() && volume.access == Access::Block && loop_device::available()
    }

    fn mounts_files(self, volume: &Volume) -> bool {
        self.mounts() && volume.access == Access::Mount
    }

    pub fn stage(self, volume: &Volume, staging: &Staging) -> Result<(), Error> {
        let Some(data) = self
            .data(volume)
            .filter(|_| !self.is_staged(volume, staging))
        else {
            return Ok(());
        };
        let point = &staging.point();
        if staging.layout == Layout::Below {
            write_own_file(staging)?;
        }
        match volume.access {
            Access::Mount => {
                fs::create_dir_all(point).map_err(Error::at(point))?;
                self.mount(data, point)
            }
            Access::Block => {
                File::create(point).map_err(Error::at(point))?;
                Self::Bind.mount(&loop_device::attach(data, false)?, point)
            }
        }
    }

    /// Whether a recorded staging is really there.
    pub fn is_staged(self, volume: &Volume, staging: &Staging) -> bool {
        match self.data(volume).filter(|_| staging.mounts(volume.access)) {
            Some(_) if self.uses_loop(volume) => loop_device::number(&staging.point()).is_some(),
            Some(data) if self.mounts_files(volume) => self.shows(data, &staging.point()),
            Some(_) | None => true,
        }
    }

    pub fn unstage(self, staging: &Staging, quirks: Quirks<'_>) -> Result<(), Error> {
        self.unmount(&staging.point(), unmount_flags(quirks))
    }

    /// Removes what the driver has made in a staging path.
    pub fn clear(self, staging: &Staging) -> Result<(), Error> {
        let made = match staging.layout {
            _ if self == Self::Inert => vec![],
            Layout::Direct => vec![],
            Layout::Below => vec![staging.point(), staging.path.join(OWN_FILE)],
            Layout::Scratch => vec![staging.path.join(OWN_FILE)],
        };
        made.iter().filter(|it| it.exists()).try_for_each(|path| {
            match path.is_dir() {
                true => fs::remove_dir(path),
                false => fs::remove_file(path),
            }
            .map_err(Error::at(path))
        })
    }

    /// Shows the volume at the target, or what is under the staging mount if it is hollow.
    pub fn publish(
        self,
        volume: &Volume,
        publication: &Publication,
        staging: Option<&Staging>,
        quirks: Quirks<'_>,
    ) -> Result<(), Error> {
        let Some(data) = self.data(volume) else {
            return Ok(());
        };
        if let Some(staging) = staging.filter(|it| it.layout == Layout::Scratch) {
            write_own_file(staging)?;
        }
        let staging = staging.map(Staging::point);
        let staged_fuse = |path: &&Path| self == Self::Fuse && is_mount(path);
        let instead = (staging.as_deref()).filter(|path| publication.hollow || staged_fuse(path));
        let (source, target) = (instead.unwrap_or(data), publication.path.as_path());
        if self.uses_loop(volume) {
            if loop_device::number(target).is_none() && !same_file(source, target) {
                // The host may have made it, and made it immutable.
                if !target.is_file() {
                    File::create(target).map_err(Error::at(target))?;
                }
                // A read-only bind would not stop writes to a device node.
                let read_only = publication.read_only && !quirks.has(&Quirk::WritableDevice);
                let device = match instead {
                    Some(staged) => staged.to_owned(),
                    None => loop_device::attach(data, read_only)?,
                };
                mount::mount_bind(device, target).map_err(Error::at(target))?;
            }
        } else if self.mounts_files(volume) {
            if !self.shows(source, target) {
                match quirks.has(&Quirk::MustMakeTarget) {
                    true => fs::create_dir(target),
                    false => fs::create_dir_all(target),
                }
                .map_err(Error::at(target))?;
                match instead {
                    Some(staging) => Self::Bind.mount(staging, target)?,
                    None => self.mount(data, target)?,
                }
            }
            if publication.read_only {
                let flags = MountFlags::BIND | MountFlags::RDONLY;
                mount::mount_remount(target, flags, "").map_err(Error::at(target))?;
            }
        } else if !same_file(source, target) {
            // A mount could cover an immutable target, so its stand-in must too.
            let _ = make_mutable(target);
            self.remove_placeholder(target);
            symlink(source, target).map_err(Error::at(target))?;
        }
        Ok(())
    }

    pub fn unpublish(self, target: &Path, quirks: Quirks<'_>) -> Result<(), Error> {
        self.unmount(target, unmount_flags(quirks))?;
        if self != Self::Inert && target.is_symlink() {
            fs::remove_file(target).map_err(Error::at(target))?;
        }
        self.remove_placeholder(target);
        Ok(())
    }

    /// Removes an empty directory or file, and leaves anything else.
    pub fn remove_placeholder(self, target: &Path) {
        let _ = match target.symlink_metadata() {
            _ if self == Self::Inert => Ok(()),
            Ok(found) if found.is_file() && found.len() == 0 => fs::remove_file(target),
            _ => fs::remove_dir(target),
        };
    }

    /// Leaves a file at an unmounted target, as a careless driver might.
    pub fn litter(self, target: &Path) -> Result<(), Error> {
        if self == Self::Inert {
            return Ok(());
        }
        fs::create_dir_all(target)
            .and_then(|()| fs::write(target.join("left-behind"), "not the host's to delete\n"))
            .map_err(Error::at(target))
    }

    /// Leaves the empty directory or file that a reboot would.
    pub fn lose(self, path: &Path, access: Access) -> Result<(), Error> {
        self.unmount(path, UnmountFlags::DETACH)?;
        if self == Self::Inert || !path.is_symlink() {
            return Ok(());
        }
        let replace = || -> io::Result<()> {
            fs::remove_file(path)?;
            match access {
                Access::Mount => fs::create_dir(path),
                Access::Block => File::create(path).map(drop),
            }
        };
        replace().map_err(Error::at(path))
    }

    /// Frees the loop devices that nothing in the `remaining` usage has.
    pub fn free_devices(self, volume: &Volume, remaining: &Usage) -> Result<(), Error> {
        let targets = remaining.publications.iter().map(|it| it.path.clone());
        let paths = targets.chain(remaining.stagings.iter().map(Staging::point));
        match self.data(volume) {
            Some(data) if self.uses_loop(volume) => {
                loop_device::detach_unused(data, &Vec::from_iter(paths))
            }
            Some(_) | None => Ok(()),
        }
    }

    pub fn refresh_size(self, volume: &Volume) -> Result<(), Error> {
        match self.data(volume) {
            Some(data) if self.uses_loop(volume) => loop_device::refresh_size(data),
            Some(_) | None => Ok(()),
        }
    }

    fn unmount(self, path: &Path, flags: UnmountFlags) -> Result<(), Error> {
        if !self.mounts() {
            return Ok(());
        }
        // Mounts can be stacked.
        loop {
            match mount::unmount(path, flags | UnmountFlags::NOFOLLOW) {
                Ok(()) => {}
                Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
                Err(error) => return Err(Error::at(path)(error)),
            }
        }
    }
}

fn write_own_file(staging: &Staging) -> Result<(), Error> {
    let path = staging.path.join(OWN_FILE);
    fs::write(&path, "{}\n").map_err(Error::at(&path))
}

fn unmount_flags(quirks: Quirks<'_>) -> UnmountFlags {
    match quirks.has(&Quirk::LazyUnmount) {
        true => UnmountFlags::DETACH,
        false => UnmountFlags::empty(),
    }
}

/// Asks the kernel alone, so a dead or hung mount answers too.
fn is_mount(path: &Path) -> bool {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    statx(CWD, path, flags, StatxFlags::empty())
        .is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn make_mutable(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    Ok(ioctl_setflags(
        &file,
        ioctl_getflags(&file)? - IFlags::IMMUTABLE,
    )?)
}

fn same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}
