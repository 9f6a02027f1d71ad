//! A real Podman or Docker, with storage and configuration of its own and no network.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

use super::{
    Need, Output, Process, Sidecar, VolumeDriver, World, eventually, need_root,
    not_run_even_under_ci,
};

/// Below what any machine allows, where the engines' defaults are not.
const RUN: &str =
    "run --network none --ulimit nofile=1024:1024 --ulimit nproc=4096:4096 --env TEST_WORLD";
/// A loaded machine can miss Podman's five seconds.
const PATIENT: &str = "volume_plugin_timeout = 80";
const IMAGE: &str = "diskward-test";

/// Its containers are removed when it is dropped.
pub struct ContainerEngine {
    kind: Kind,
    dir: PathBuf,
    world: World,
}

enum Kind {
    Podman {
        program: PathBuf,
    },
    Docker {
        dockerd: Option<Process>,
        /// Keeps the namespaces that `dockerd` runs in.
        containerd: Process,
    },
}

impl ContainerEngine {
    /// On `None` the test has been reported as not run.
    #[track_caller]
    pub fn podman(sidecar: &Sidecar, driver: &VolumeDriver) -> Option<Self> {
        need_root().then_some(())?;
        let (program, runc) = (Need::PODMAN.meet()?, Need::RUNC.meet()?);
        let (world, socket) = (sidecar.world().clone(), &driver.socket);
        let dir = with_root_file_system(&world, "podman")?;
        let at = |name| dir.join(name);
        let settings = format!(
            "[containers]\nlog_driver = 'k8s-file'\n\
             [network]\nnetwork_config_dir = {:?}\n\
             [engine]\n{PATIENT}\nruntime = {runc:?}\ntmp_dir = {:?}\nlock_type = 'file'\n\
             cgroup_manager = 'cgroupfs'\nevents_logger = 'none'\n\
             [engine.volume_plugins]\ndiskward = {socket:?}\n",
            at("networks"),
            at("tmp"),
        );
        fs::write(at("containers.conf"), settings).unwrap();
        let (store, run) = (at("store"), at("run"));
        let storage =
            format!("[storage]\ndriver = 'vfs'\ngraphroot = {store:?}\nrunroot = {run:?}\n");
        fs::write(at("storage.conf"), storage).unwrap();
        let kind = Kind::Podman { program };
        Some(Self { kind, dir, world }.with_image())
    }

    /// Call this before the sidecar starts. Docker is never installed for a test, since
    /// its package starts a daemon that changes the machine's firewall.
    #[track_caller]
    pub fn docker(sidecar: &Sidecar, driver: &VolumeDriver) -> Option<Self> {
        let programs = ["dockerd", "containerd", "docker"];
        if programs
            .iter()
            .any(|it| Need::new(it, "docker.io").find().is_none())
        {
            not_run_even_under_ci(
                "it needs dockerd; on Debian, `sudo apt-get install docker.io` provides it",
            );
            return None;
        }
        need_root().then_some(())?;
        Need::RUNC.meet()?;
        let world = sidecar.world().clone();
        let dir = with_root_file_system(&world, "docker")?;

        // Docker finds drivers only at fixed paths, so it gets a `/run` of its own.
        // The disks' mounts must reach it there.
        let shared = sidecar.state_dir();
        fs::create_dir_all(&shared).unwrap();
        mount_bind(&shared, &shared).unwrap();
        mount_change(&shared, MountPropagationFlags::SHARED).unwrap();
        let address = dir.join("containerd.sock");
        let settings = format!(
            "version = 2\nroot = {:?}\nstate = '/run/containerd'\n\
             disabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.internal.v1.opt']\n\
             [grpc]\naddress = {address:?}\n",
            dir.join("containerd"),
        );
        fs::write(dir.join("containerd.toml"), settings).unwrap();
        let script = "mount -t tmpfs tmpfs /run && mkdir -p /run/docker/plugins && \
                      ln -s \"$1\" /run/docker/plugins/diskward.sock && \
                      exec containerd --config docker/containerd.toml";
        let mut command = world.command("unshare");
        command.args([
            "--mount",
            "--net",
            "--propagation",
            "slave",
            "sh",
            "-c",
            script,
            "sh",
        ]);
        let containerd = world.serve("containerd", command.arg(&driver.socket));
        eventually("containerd to listen", || address.exists());

        let kind = Kind::Docker {
            dockerd: None,
            containerd,
        };
        let mut docker = Self { kind, dir, world };
        docker.start_daemon();
        Some(docker.with_image())
    }

    #[track_caller]
    fn with_image(self) -> Self {
        let mut tar = self.world.command("tar");
        tar.args(["-cf", "image.tar", "-C", "rootfs", "."]);
        assert!(tar.current_dir(&self.dir).status().unwrap().success());
        self.ok(format!("import {}/image.tar {IMAGE}", self.dir.display()));
        self
    }

    /// Gives Podman back the timeout that it ships with.
    pub fn use_default_timeout(&self) {
        let path = self.dir.join("containers.conf");
        let settings = fs::read_to_string(&path).unwrap();
        fs::write(path, settings.replace(PATIENT, "")).unwrap();
    }

    /// Starts `dockerd`, after a `kill -9` of the one that is running.
    #[track_caller]
    pub fn start_daemon(&mut self) {
        let Kind::Docker {
            dockerd,
            containerd,
        } = &mut self.kind
        else {
            panic!("Podman has no daemon");
        };
        *dockerd = None;
        let dir = self.dir.display();
        let version = self
            .world
            .command("dockerd")
            .arg("--version")
            .output()
            .unwrap();
        // Before 23, it would write a key to /etc/docker.
        let settings = if String::from_utf8_lossy(&version.stdout).contains("version 20.") {
            format!(r#"{{"deprecated-key-path": "{dir}/key.json"}}"#)
        } else {
            "{}".to_owned()
        };
        fs::write(self.dir.join("daemon.json"), settings).unwrap();
        let line = format!(
            "--target {} --mount --net dockerd --config-file {dir}/daemon.json \
             --host unix://{dir}/docker.sock --containerd {dir}/containerd.sock \
             --data-root {dir}/data --exec-root /run/docker --pidfile /run/docker.pid \
             --storage-driver vfs --bridge none --iptables=false \
             --ip-forward=false --ip-masq=false",
            containerd.pid()
        );
        let mut command = self.world.command("nsenter");
        *dockerd = Some(
            self.world
                .serve("dockerd", command.args(line.split_whitespace())),
        );
        eventually("dockerd to answer", || self.run("version").status.success());
    }

    /// A `line` is what follows `podman` or `docker`, with no quoting.
    pub fn command(&self, line: impl AsRef<str>) -> Command {
        let mut command;
        match &self.kind {
            Kind::Podman { program } => {
                command = self.world.command(program);
                command
                    .env_remove("CONTAINER_HOST")
                    .env_remove("CONTAINER_CONNECTION")
                    .env("CONTAINERS_CONF", self.dir.join("containers.conf"))
                    .env("CONTAINERS_STORAGE_CONF", self.dir.join("storage.conf"));
            }
            Kind::Docker { .. } => {
                command = self.world.command("docker");
                let host = format!("--host=unix://{}/docker.sock", self.dir.display());
                command
                    .env("DOCKER_CONFIG", self.dir.join("client"))
                    .arg(host);
            }
        }
        command.args(line.as_ref().split_whitespace());
        command
    }

    #[track_caller]
    pub fn run(&self, line: impl AsRef<str>) -> Output {
        self.world.spawn(&mut self.command(line)).wait()
    }

    /// Asserts that a command succeeds, and returns what it printed.
    #[track_caller]
    pub fn ok(&self, line: impl AsRef<str>) -> String {
        printed(self.run(line))
    }

    /// Starts a shell script in a new container. If the last flag is Podman's `--rootfs`,
    /// it runs from a folder and not from an image.
    pub fn spawn_container(&self, flags: &str, script: &str) -> Process {
        let image = if flags.ends_with("--rootfs") {
            format!("{}/rootfs", self.dir.display())
        } else {
            format!("--pull never {IMAGE}")
        };
        let mut command = self.command(format!("{RUN} {flags} {image} /bin/sh -c"));
        self.world.spawn(command.arg(script))
    }

    /// Asserts that a script succeeds in a new container, and returns what it printed.
    #[track_caller]
    pub fn container(&self, flags: &str, script: &str) -> String {
        printed(self.spawn_container(flags, script).wait())
    }
}

impl Drop for ContainerEngine {
    fn drop(&mut self) {
        let Ok(listed) = self.command("ps --all --quiet").output() else {
            return;
        };
        for id in String::from_utf8_lossy(&listed.stdout).lines() {
            for verb in ["kill", "rm --force"] {
                let _ = self.command(format!("{verb} {id}")).output();
            }
        }
    }
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{output}");
    output.stdout.trim().to_owned()
}

/// A new directory, whose `rootfs` holds nothing but busybox.
#[track_caller]
fn with_root_file_system(world: &World, name: &str) -> Option<PathBuf> {
    let busybox = Need::BUSYBOX.meet()?;
    let dir = world.path(name);
    let bin = dir.join("rootfs/bin");
    fs::create_dir_all(&bin).unwrap();
    fs::copy(&busybox, bin.join("busybox")).unwrap();
    // A busybox that is not the static one needs its libraries.
    let libraries = Command::new("ldd").arg(&busybox).output().unwrap().stdout;
    for word in String::from_utf8_lossy(&libraries).split_whitespace() {
        if let Ok(relative) = Path::new(word).strip_prefix("/") {
            let copy = dir.join("rootfs").join(relative);
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::copy(word, copy).unwrap();
        }
    }
    for program in ["sh", "cat", "sleep", "stat"] {
        symlink("busybox", bin.join(program)).unwrap();
    }
    Some(dir)
}
