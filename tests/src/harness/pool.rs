//! A pool of the built-in driver, as the file system and the kernel show it.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{major, minor},
    thread::{CapabilitySet, CapabilitySets, capabilities},
};

use super::{Need, Sidecar, World, eventually, eventually_some, need_root, not_run, world};

#[derive(Clone)]
pub struct Pool {
    /// What the configuration calls `directory`.
    pub directory: PathBuf,
    world: World,
}

impl Pool {
    /// Whether this machine can run the driver. If not, the test has been reported as not run.
    #[track_caller]
    pub fn is_possible() -> bool {
        if need_root() && !Self::has_loop_devices() {
            not_run("it needs loop devices, and the right to mount");
        }
        Self::has_loop_devices() && [Need::EXT4, Need::XFS].iter().all(|it| it.meet().is_some())
    }

    /// What [`Self::is_possible`] says, without a report, and without xfs.
    pub fn is_at_hand() -> bool {
        Self::has_loop_devices() && Need::EXT4.find().is_some()
    }

    fn has_loop_devices() -> bool {
        let may_mount = |it: CapabilitySets| it.effective.contains(CapabilitySet::SYS_ADMIN);
        capabilities(None).is_ok_and(may_mount) && File::open("/dev/loop-control").is_ok()
    }

    /// Gives the sidecar a pool on the file system that has the world.
    pub fn configure(sidecar: &mut Sidecar, name: &str) -> Self {
        let directory = sidecar.state_dir().join("pools").join(name);
        sidecar.builtin(name);
        let world = sidecar.world().clone();
        Self { directory, world }
    }

    /// Gives the sidecar a pool on a new file system of this type and size, which it has to itself.
    pub fn on_host(sidecar: &mut Sidecar, name: &str, fs_type: &str, size: &str) -> Self {
        let world = sidecar.world().clone();
        let directory = world.file_system(&format!("host-{name}"), fs_type, size);
        (sidecar.builtin(name)).configure(format!("plugins.{name}.directory = {directory:?}"));
        Self { directory, world }
    }

    pub fn folder(&self) -> PathBuf {
        self.directory.join("diskward-pool")
    }

    pub fn image(&self, id: &str) -> PathBuf {
        self.folder().join(format!("{id}.img"))
    }

    /// The names of all its files.
    pub fn files(&self) -> Vec<String> {
        let names = fs::read_dir(self.folder()).unwrap().flatten();
        let mut names = Vec::from_iter(names.map(|it| it.file_name().into_string().unwrap()));
        names.sort();
        names
    }

    /// Waits until no snapshot shares blocks with a reserved disk.
    #[track_caller]
    pub fn wait_unshared(&self) {
        eventually("the snapshots to have their own blocks", || {
            !self.files().iter().any(|it| it.ends_with(".twin"))
        });
    }

    /// The bytes that the host has given to an image.
    pub fn allocated(&self, id: &str) -> u64 {
        self.image(id).metadata().unwrap().blocks() * 512
    }

    /// The bytes that its file system has free.
    pub fn host_free(&self) -> u64 {
        let host = rustix::fs::statvfs(&self.directory).unwrap();
        host.f_bavail * host.f_frsize
    }

    /// Each loop device that has one of its files, with that file.
    pub fn loops(&self) -> Vec<(PathBuf, PathBuf)> {
        world::loops_under(&self.folder())
    }

    /// The image behind an open file, by way of the device that the file is on.
    pub fn image_under(file: &File) -> Option<PathBuf> {
        let device = file.metadata().ok()?.dev();
        let sysfs = format!("/sys/dev/block/{}:{}", major(device), minor(device));
        let image = fs::read_to_string(sysfs + "/loop/backing_file").ok()?;
        Some(image.trim_end().into())
    }

    /// The driver's process, once there is one.
    #[track_caller]
    pub fn driver(&self) -> u32 {
        // A child has its parent's arguments until it has started its own program.
        let only = |pids: Vec<u32>| (pids.len() == 1).then(|| pids[0]);
        eventually_some("the driver to run", || only(self.drivers()))
    }

    fn drivers(&self) -> Vec<u32> {
        let mut pids = self.world.pids_with("local-driver");
        pids.retain(|it| self.world.pids_with(&self.directory).contains(it));
        pids
    }

    /// `kill -9` of the driver, unless it is between two runs.
    #[track_caller]
    pub fn kill_driver(&self) {
        let pids = self.drivers();
        pids.iter().copied().for_each(world::kill);
        eventually("the driver to end", || {
            !self.drivers().iter().any(|it| pids.contains(it))
        });
    }

    /// What a reboot does to the disks whose image is chosen. Users keep what they have open.
    pub fn take_away(&self, is_chosen: impl Fn(&Path) -> bool) {
        for (device, image) in self.loops().iter().filter(|(_, it)| is_chosen(it)) {
            world::take_away(device, image);
        }
    }

    /// Mounts a copy of an image without the driver's help, after its file system's checker has
    /// passed it.
    pub fn look_into<T>(&self, id: &str, look: impl FnOnce(&Path) -> T) -> Result<T, String> {
        let (copy, at) = (self.directory.join("copy"), self.world.path("copy"));
        let paths = [self.image(id), copy.clone(), at.clone()];
        let shell = |script: &str| {
            let output = self.world.try_shell(script, &paths);
            (output.status.success().then_some(())).ok_or(output.to_string())
        };
        shell(
            r#"cp --sparse=always "$1" "$2"; mkdir -p "$3"
            mount -o loop "$2" "$3" || mount -o loop,nouuid "$2" "$3""#,
        )?;
        let seen = look(&at);
        // Removing the directory ends the copies of the mount in other tests' namespaces.
        let checked = shell(
            r#"umount "$3"; rmdir "$3"
            case $(blkid -p -o value -s TYPE "$2") in
                xfs) xfs_repair -n -f "$2" ;;
                *) e2fsck -nf "$2" ;;
            esac"#,
        );
        fs::remove_file(copy).unwrap();
        checked.map(|()| seen)
    }
}
