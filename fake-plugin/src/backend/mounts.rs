//! Makes volumes appear at the host's paths. Every step can be repeated.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use rustix::{
    io::Errno,
    mount::{self, MountFlags, UnmountFlags},
    thread::{CapabilitySet, capabilities},
};

use super::loop_device;
use crate::{Access, Error, Publication, Volume};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mounter {
    /// Bind mounts and loop devices.
    Bind,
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

    fn data(self, volume: &Volume) -> Option<&Path> {
        volume.data_path.as_deref().filter(|_| self != Self::Inert)
    }

    fn uses_loop(self, volume: &Volume) -> bool {
        self == Self::Bind && volume.access == Access::Block && loop_device::available()
    }

    fn mounts_at_staging(self, volume: &Volume) -> bool {
        self == Self::Bind && volume.access == Access::Mount
    }

    pub fn stage(self, volume: &Volume, path: &Path) -> Result<(), Error> {
        match self.data(volume) {
            Some(data) if self.mounts_at_staging(volume) && !same_file(data, path) => {
                mount::mount_bind(data, path).map_err(Error::at(path))
            }
            Some(_) | None => Ok(()),
        }
    }

    /// Whether a recorded staging is really there.
    pub fn is_staged(self, volume: &Volume, path: &Path) -> bool {
        !self.mounts_at_staging(volume) || self.data(volume).is_none_or(|it| same_file(it, path))
    }

    pub fn unstage(self, path: &Path) -> Result<(), Error> {
        self.unmount(path, UnmountFlags::empty())
    }

    /// Shows the volume at the target, or `instead` if that is given.
    pub fn publish(
        self,
        volume: &Volume,
        publication: &Publication,
        instead: Option<&Path>,
    ) -> Result<(), Error> {
        let Some(data) = self.data(volume) else {
            return Ok(());
        };
        let (source, target) = (instead.unwrap_or(data), publication.path.as_path());
        if self.uses_loop(volume) {
            if loop_device::number(target).is_none() {
                File::create(target).map_err(Error::at(target))?;
                // A read-only bind would not stop writes to a device node.
                let device = loop_device::attach(data, publication.read_only)?;
                mount::mount_bind(device, target).map_err(Error::at(target))?;
            }
        } else if self.mounts_at_staging(volume) {
            if !same_file(source, target) {
                fs::create_dir_all(target).map_err(Error::at(target))?;
                mount::mount_bind(source, target).map_err(Error::at(target))?;
            }
            if publication.read_only {
                let flags = MountFlags::BIND | MountFlags::RDONLY;
                mount::mount_remount(target, flags, "").map_err(Error::at(target))?;
            }
        } else if !same_file(source, target) {
            self.remove_placeholder(target);
            symlink(source, target).map_err(Error::at(target))?;
        }
        Ok(())
    }

    pub fn unpublish(self, target: &Path) -> Result<(), Error> {
        self.unmount(target, UnmountFlags::empty())?;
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

    /// Frees the loop devices that none of the `remaining` publications uses.
    pub fn free_devices(self, volume: &Volume, remaining: &[Publication]) -> Result<(), Error> {
        let targets: Vec<_> = remaining.iter().map(|it| it.path.as_path()).collect();
        match self.data(volume) {
            Some(data) if self.uses_loop(volume) => loop_device::detach_unused(data, &targets),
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
        if self != Self::Bind {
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

fn same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}
