//! What this machine lets a run do.

use std::fs::{self, File};

use rustix::{
    fs::{IFlags, ioctl_getflags, ioctl_setflags},
    mount::{UnmountFlags, mount_bind, unmount},
};

use crate::harness::World;

#[derive(Clone, Copy)]
pub struct Powers {
    /// To mount, and to make a path immutable. Without both, a lost mount takes writes.
    pub mounts: bool,
    pub fuse: bool,
    pub namespaces: bool,
}

impl Powers {
    /// Root in a container may lack any of them, so each is tried.
    pub fn of(world: &World) -> Self {
        let dir = world.path("powers");
        fs::create_dir(&dir).unwrap();
        let file = File::open(&dir).unwrap();
        let seals = ioctl_getflags(&file).and_then(|flags| {
            ioctl_setflags(&file, flags | IFlags::IMMUTABLE)?;
            ioctl_setflags(&file, flags)
        });
        let binds = mount_bind(&dir, &dir).and_then(|()| unmount(&dir, UnmountFlags::DETACH));
        let mounts = seals.is_ok() && binds.is_ok();
        let unshared = world.command("unshare").args(["--mount", "true"]).output();
        Self {
            mounts,
            fuse: mounts && File::options().write(true).open("/dev/fuse").is_ok(),
            namespaces: mounts && unshared.is_ok_and(|it| it.status.success()),
        }
    }

    pub fn left_out(self) -> Vec<&'static str> {
        let needs = [
            (
                self.mounts,
                "lost mounts, detaches, reboots and open files, which need root and the immutable flag",
            ),
            (self.fuse, "dead mounts, which need root and /dev/fuse"),
            (
                self.namespaces,
                "users in another namespace, which need root and `unshare`",
            ),
        ];
        let lacking = needs.into_iter().filter(|(has, _)| !has);
        lacking.map(|(_, what)| what).collect()
    }
}
