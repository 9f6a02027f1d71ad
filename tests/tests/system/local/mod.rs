//! The built-in driver, judged by its files, the kernel's loop devices and the data on the disks.

mod copies;
mod damage;
mod disks;
mod groups;
mod kills;
mod postgres;
mod setup;
mod space;

use std::{
    env, fs,
    io::{ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use diskward_tests::harness::*;

const MIB: u64 = 1 << 20;
/// Each file system, with a size in MiB that it can have.
const FILE_SYSTEMS: [(&str, u64); 2] = [("ext4", 64), ("xfs", 320)];

/// A sidecar with the pool `local`. On `None` the test has been reported as not run.
struct Local {
    sidecar: Sidecar,
    pool: Pool,
    world: World,
}

impl Local {
    /// Not started yet. `host` is the type and size of a file system for the pool alone.
    fn prepared(host: Option<(&str, &str)>) -> Option<Self> {
        Pool::is_possible().then(|| {
            let world = World::new();
            let mut sidecar = world.sidecar("sidecar");
            let pool = match host {
                Some((fs_type, size)) => Pool::on_host(&mut sidecar, "local", fs_type, size),
                None => Pool::configure(&mut sidecar, "local"),
            };
            Self {
                sidecar,
                pool,
                world,
            }
        })
    }

    fn started(host: Option<(&str, &str)>) -> Option<Self> {
        let mut local = Self::prepared(host)?;
        local.sidecar.start();
        Some(local)
    }

    /// Returns the volume's id. `kind` is a file system, or `block`.
    #[track_caller]
    fn create(&self, name: &str, kind: &str, mebibytes: u64) -> String {
        let kind = match kind {
            "block" => "--block".to_owned(),
            fs_type => format!("--param fsType={fs_type}"),
        };
        let line = format!("disk create {name} --size {mebibytes}MiB {kind}");
        self.sidecar.run(line).ok().text("volume_id")
    }

    /// Options may follow the name.
    #[track_caller]
    fn publish(&self, name: &str) -> PathBuf {
        let published = self.sidecar.run(format!("disk publish {name} --holder h"));
        published.ok().text("path").into()
    }

    #[track_caller]
    fn unpublish(&self, name: &str) {
        self.sidecar
            .run(format!("disk unpublish {name} --holder h"))
            .ok();
    }

    /// Returns its id.
    #[track_caller]
    fn snapshot(&self, name: &str, disk: &str) -> String {
        let line = format!("snapshot create {name} --disk {disk}");
        self.sidecar.run(line).ok().text("snapshot_id")
    }

    /// Restores a snapshot as a disk of the same name, and publishes that.
    #[track_caller]
    fn restore(&self, name: &str) -> PathBuf {
        self.sidecar
            .run(format!("disk create {name} --from-snapshot {name}"))
            .ok();
        self.publish(name)
    }

    /// Runs a command that must fail, and returns all that it says.
    #[track_caller]
    fn failure(&self, line: &str) -> String {
        let output = self.sidecar.run_plain(line);
        assert_eq!(output.code(), Some(1), "{output}");
        output.stderr
    }

    /// Puts a script in the place of a program, for the next start. It has the real one as `$real`.
    fn wrap(&mut self, program: &'static str, script: &str) {
        let real = Need::new(program, "").find().unwrap();
        fs::create_dir_all(self.world.path("bin")).unwrap();
        let root = self.world.path("");
        let script = format!("#!/bin/sh\nreal={real:?} world={root:?}\n{script}");
        let path = self.world.write(&format!("bin/{program}"), script);
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        let path = format!(
            "{}:{}",
            self.world.path("bin").display(),
            env::var("PATH").unwrap()
        );
        self.sidecar.env("PATH", &path);
    }

    #[track_caller]
    fn assert_nothing_is_attached(&self) {
        // Another test's new mount namespace has a copy of each mount for a moment.
        eventually("the devices to go", || self.pool.loops().is_empty());
        let mount_root = self.sidecar.state_dir().join("mounts");
        assert!(
            !self
                .world
                .mounts()
                .iter()
                .any(|it| it.starts_with(&mount_root))
        );
    }
}

/// Bytes that differ from block to block, and from seed to seed.
fn noise(seed: u64, bytes: u64) -> Vec<u8> {
    let mut block = vec![0; 4096];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    let mut data = block.repeat(bytes as usize / 4096);
    for (nth, block) in data.chunks_mut(4096).enumerate() {
        block[..8].copy_from_slice(&nth.to_le_bytes());
    }
    data
}

/// Writes a file until the file system is full, and returns its length.
#[track_caller]
fn fill(path: &Path) -> u64 {
    let (mut file, chunk) = (fs::File::create(path).unwrap(), noise(0, MIB));
    let error = std::iter::repeat_with(|| file.write_all(&chunk)).find_map(Result::err);
    assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
    file.sync_all().unwrap();
    file.metadata().unwrap().len()
}

fn size_of_file_system(path: &Path) -> u64 {
    let found = rustix::fs::statvfs(path).unwrap();
    found.f_blocks * found.f_frsize
}
