//! The fake plugin, run from an image by a real container runtime.

use std::{
    fs,
    path::{Path, PathBuf},
};

use diskward_tests::harness::*;
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

const LOGIN: &str = "me:secret";
/// crun refuses a machine that has both versions of cgroups, so it is shown none.
const CRUN: &str = r#"#!/bin/sh
exec unshare --mount --propagation unchanged sh -ec '
    mount --make-rprivate /sys; mount -t tmpfs none /sys/fs/cgroup; exec crun "$@"' sh "$@""#;

/// The sidecar is not running yet.
struct Rig {
    plugin: Plugin,
    sidecar: Sidecar,
    layout: Layout,
    runtime: PathBuf,
}

impl Rig {
    fn new(flags: &str) -> Option<Self> {
        Self::with(&Need::RUNC, flags, MountPropagationFlags::PRIVATE)
    }

    /// The world is a mount of its own, so that the sidecar makes none of the machine's shared.
    fn with(runtime: &Need, flags: &str, propagation: MountPropagationFlags) -> Option<Self> {
        need_root().then_some(())?;
        let (mut runtime, world) = (runtime.meet()?, World::new());
        if runtime.ends_with("crun") {
            runtime = world.write("crun", CRUN);
            world.shell(r#"chmod +x "$1""#, &[&runtime]);
        }
        let (mut plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
        let dir = world.path("");
        mount_bind(&dir, &dir).unwrap();
        mount_change(&dir, MountPropagationFlags::PRIVATE).unwrap();
        mount_change(&dir, propagation).unwrap();

        let layout = Layout::new(&world);
        layout.build("v1", "first");
        let args = &plugin
            .flags(format!("--node-id={{node}} {flags}"))
            .command_line()[1..];
        sidecar.attach(&plugin).unset("plugins.fake.endpoint");
        sidecar.configure(format!(
            "[plugins.fake]\nimage = 'oci:../image:v1'\nargs = {args:?}\nruntime = {runtime:?}\n\
             host_paths = [{:?}]\nenv.TEST_WORLD = {:?}",
            world.path("plugins"),
            world.path("").components().as_path(),
        ));
        Some(Self {
            plugin,
            sidecar,
            layout,
            runtime,
        })
    }

    #[track_caller]
    fn pid(&self) -> u32 {
        let pids = self.plugin.pids();
        assert_eq!(pids.len(), 1, "{pids:?}");
        pids[0]
    }

    /// A path as the running plugin sees it.
    fn inside(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root/{path}", self.pid()).into()
    }

    fn version(&self) -> String {
        fs::read_to_string(self.inside("version"))
            .unwrap()
            .trim()
            .into()
    }

    #[track_caller]
    fn wait_version(&self, version: &str) {
        let file = self.sidecar.state_dir().join("images/fake/rootfs/version");
        eventually(version, || {
            fs::read_to_string(&file).is_ok_and(|it| it.trim() == version)
        });
        self.sidecar.wait_healthy();
        assert_eq!(self.version(), version);
    }

    fn use_image(&mut self, image: &str) -> &mut Sidecar {
        self.sidecar
            .configure(format!("plugins.fake.image = {image:?}"))
    }

    fn publish(&self, disk: &str) -> PathBuf {
        let published = self.sidecar.run(format!("disk publish {disk} --holder me"));
        published.ok().text("path").into()
    }

    /// Those that the runtime knows of.
    fn containers(&self) -> Vec<String> {
        let (world, dir) = (self.sidecar.world(), self.sidecar.state_dir());
        let list = r#""$1" list | grep -F "$2" | cut -d' ' -f1"#;
        let listed = world.shell(list, &[&self.runtime, &dir]);
        listed.lines().map(str::to_owned).collect()
    }

    #[track_caller]
    fn wait_down(&self, parts: &[&str]) {
        self.sidecar.wait_for("plugin list", |plugins| {
            let error = plugins[0]["error"].to_string();
            parts.iter().all(|it| error.contains(it))
        });
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // Or it would start another.
        let _ = self.sidecar.run("plugin stop fake");
        for id in self.containers() {
            let mut delete = self.sidecar.world().command(&self.runtime);
            let _ = delete.args(["delete", "--force", &id]).output();
        }
    }
}

fn is_sound(dir: &Path) -> bool {
    fs::read_to_string(dir.join("file")).is_ok_and(|it| it == "kept")
}

#[test]
fn a_disk_lives_through_a_container_whose_mounts_reach_the_host() {
    let crun = Need::new("crun", "crun");
    for (runtime, propagation) in [
        (&Need::RUNC, MountPropagationFlags::PRIVATE),
        (&Need::RUNC, MountPropagationFlags::SHARED),
        (&crun, MountPropagationFlags::SHARED),
    ] {
        let Some(mut rig) = Rig::with(runtime, "", propagation) else {
            return;
        };
        rig.sidecar.start();
        assert_eq!(rig.version(), "first");
        assert!(!rig.inside("removed").exists() && !rig.inside("etc/passwd").exists());
        assert!(rig.inside("dev/loop-control").exists());
        let of = |pid: u32, file: &str| format!("/proc/{pid}/{file}");
        let network = |pid| fs::read_link(of(pid, "ns/net")).unwrap();
        assert_eq!(network(rig.pid()), network(std::process::id()));
        let env = fs::read_to_string(of(rig.pid(), "environ")).unwrap();
        assert_contains(
            env,
            &["FROM_IMAGE=yes", "CSI_ENDPOINT=unix://", "/csi.sock\0"],
        );
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        assert_eq!(
            rig.sidecar.run("plugin list").ok()[0]["node_id"],
            host.trim()
        );

        let volume = rig.sidecar.create("data");
        let (dir, first) = (rig.publish("data"), rig.pid());
        fs::write(dir.join("file"), "kept").unwrap();
        assert!(is_sound(&rig.plugin.data_dir().join(volume)));

        for end in [Sidecar::stop, Sidecar::kill] {
            end(&mut rig.sidecar);
            rig.sidecar.start();
            assert_eq!(rig.pid(), first);
        }
        rig.plugin.kill();
        rig.sidecar.wait_for("plugin list", |it| {
            it[0]["restarts"] == 1 && it[0]["up"] == true
        });
        assert!(is_sound(&dir));
        assert_eq!(rig.containers().len(), 1);

        rig.sidecar.run("disk unpublish data --holder me").ok();
        rig.sidecar
            .run("disk publish data --holder me --read-only")
            .ok();
        assert!(is_sound(&dir) && fs::write(dir.join("file"), "lost").is_err());
        rig.sidecar.run("disk unpublish data --holder me").ok();
        rig.sidecar.run("disk destroy data").ok();
        rig.sidecar.assert_settled(&rig.plugin);
        assert_eq!(rig.sidecar.world().mounts().len(), 1);

        rig.sidecar
            .configure("plugins.other.endpoint = 'none.sock'")
            .unset("plugins.fake");
        rig.sidecar.run("config reload").ok();
        assert!(rig.plugin.pids().is_empty() && rig.containers().is_empty());
        assert!(
            !rig.sidecar
                .state_dir()
                .join("images/fake/rootfs/bin")
                .exists()
        );
    }
}

#[test]
fn a_restart_takes_a_new_image_and_keeps_what_the_plugin_wrote_in_the_old_one() {
    let Some(mut rig) = Rig::new("--quirk fuse") else {
        return;
    };
    rig.sidecar.start();
    rig.sidecar.create("data");
    let dir = rig.publish("data");
    for dir in [&dir, &rig.inside("bin")] {
        fs::write(dir.join("file"), "kept").unwrap();
    }

    // One that cannot be had costs no mount.
    let first = rig.pid();
    rig.use_image("oci:../image:v2").run("config reload").ok();
    rig.sidecar
        .wait_for("plugin list", |it| it[0]["outdated"].is_string());
    let refusal = rig
        .sidecar
        .run("plugin restart fake")
        .refused("wrong_state");
    assert_contains(refusal, &["left as it was", "tags", "v1"]);
    assert!(rig.pid() == first && is_sound(&dir));

    rig.layout.build("v2", "second");
    let restart = rig.sidecar.run("plugin restart fake");
    assert_eq!(restart.ok()["repaired"], serde_json::json!(["data"]));
    assert_contains(&restart.stderr, &["pulling", "unpacking"]);
    assert_eq!(rig.version(), "second");
    assert!(is_sound(&dir) && is_sound(&rig.inside("bin")));

    // A crash is no reason to upgrade.
    rig.layout.build("v2", "third");
    rig.sidecar.restart();
    rig.plugin.kill();
    eventually("the repair", || {
        !rig.plugin.pids().is_empty() && is_sound(&dir)
    });
    assert_eq!(rig.version(), "second");
}

#[test]
fn a_registry_is_pulled_from_with_the_usual_login_and_not_needed_afterwards() {
    let Some(mut rig) = Rig::new("") else { return };
    let registry = Registry::new(&rig.layout, LOGIN);
    let (name, world) = (
        format!("{}/csi/fake", registry.address),
        rig.sidecar.world().clone(),
    );
    let logins = world.path("").display().to_string();
    rig.use_image(&format!("{name}:v1"))
        .env("DOCKER_CONFIG", &logins);
    rig.sidecar.start_unhealthy();
    rig.wait_down(&["cannot fetch", "docker login"]);

    world.write("config.json", registry.credentials(LOGIN));
    rig.sidecar.wait_healthy();
    assert_eq!(rig.version(), "first");
    assert_contains(
        rig.sidecar.run_plain("plugin logs fake").stdout,
        &["pulling", " of "],
    );

    let blobs = registry.requests_for("/blobs/");
    rig.sidecar.run("plugin restart fake").ok();
    assert_eq!(registry.requests_for("/blobs/"), blobs);
    let pinned = rig.layout.build("v1", "second");
    rig.layout.build("v1", "third");
    rig.sidecar.run("plugin restart fake").ok();
    assert_eq!(rig.version(), "third");

    rig.use_image(&format!("{name}@{pinned}"))
        .run("config reload")
        .ok();
    rig.wait_version("second");
    let requests = registry.requests_for("/");
    rig.sidecar.run("plugin restart fake").ok();
    assert_eq!(registry.requests_for("/"), requests);

    rig.use_image(&format!("{name}:v1"))
        .run("config reload")
        .ok();
    rig.wait_version("third");
    drop(registry);
    rig.sidecar.kill();
    rig.plugin.kill();
    rig.sidecar.start();
    assert_eq!(rig.version(), "third");
    assert_contains(rig.sidecar.log(), &["its cached copy"]);
    assert!(!rig.sidecar.log().contains("secret"));
}

#[test]
fn an_image_that_does_not_match_its_digests_is_never_run() {
    let Some(mut rig) = Rig::new("") else { return };
    let registry = Registry::new(&rig.layout, LOGIN);
    let logins = rig
        .sidecar
        .world()
        .write("auth.json", registry.credentials(LOGIN));
    let digest = rig.layout.build("v1", "first");
    let index = rig.layout.dir.join("blobs").join(digest.replace(':', "/"));
    rig.sidecar
        .env("REGISTRY_AUTH_FILE", logins.to_str().unwrap());
    for damaged in [rig.layout.program_layer(), index] {
        // Neither tar nor JSON minds.
        rig.sidecar.world().shell(r#"echo >> "$1""#, &[&damaged]);
        let hex = damaged.file_name().unwrap().to_str().unwrap();
        for image in [
            "oci:../image:v1",
            &format!("{}/fake@{digest}", registry.address),
        ] {
            rig.use_image(image).start_unhealthy();
            rig.wait_down(&["cannot fetch", hex]);
            rig.sidecar.stop();
        }
    }
    assert!(!rig.sidecar.log().contains("started the plugin"));
}

#[test]
fn a_container_that_cannot_start_says_why() {
    let Some(mut rig) = Rig::new("--no-such-flag") else {
        return;
    };
    rig.sidecar.start_unhealthy();
    rig.wait_down(&["unexpected argument '--no-such-flag'"]);

    rig.sidecar
        .configure("plugins.fake.command = ['/bin/absent']");
    rig.sidecar.run("config reload").ok();
    rig.wait_down(&["cannot run oci:", "/bin/absent"]);

    rig.sidecar
        .configure("plugins.fake.host_paths = ['/not/here:/data:ro']");
    let check = rig.sidecar.run(format!(
        "config check {}",
        rig.sidecar.config_file().display()
    ));
    assert_contains(&check.stderr, &["/not/here does not exist"]);
    rig.sidecar.run("config reload").ok();
    rig.wait_down(&["/not/here does not exist"]);
    rig.sidecar.stop();
    assert_eq!(rig.sidecar.world().mounts().len(), 1);
}

#[test]
fn a_mistyped_tag_leaves_the_plugin_working_and_a_new_name_keeps_its_files() {
    let Some(mut rig) = Rig::new("") else { return };
    rig.sidecar.start();
    let first = rig.pid();
    fs::write(rig.inside("file"), "kept").unwrap();
    rig.use_image("oci:../image:typo").run("config reload").ok();
    rig.sidecar.wait_for("plugin list", |it| {
        it[0]["outdated"].to_string().contains("cannot fetch")
    });
    rig.sidecar.create("data");
    assert_eq!(rig.pid(), first);

    rig.use_image("oci:../image:v1").stop();
    fs::remove_dir_all(&rig.layout.dir).unwrap();
    let file = rig.sidecar.config_file();
    let config = fs::read_to_string(&file).unwrap();
    fs::write(&file, config.replace("plugins.fake", "plugins.renamed")).unwrap();
    rig.sidecar.start();
    assert!(is_sound(&rig.inside("")));
    rig.sidecar.run("plugin stop renamed").ok();
}

#[test]
fn a_plugin_that_has_left_its_entry_points_process_group_is_still_found_and_stopped() {
    let (Some(mut rig), Some(busybox)) = (Rig::new("--quirk fuse"), Need::BUSYBOX.meet()) else {
        return;
    };
    // As under tini.
    let script = r#"(/busybox setsid /bin/fake-csi-plugin "$@"; exit) & /busybox setsid /busybox sleep 600 & wait"#;
    let paths = [
        format!("{}:/busybox:ro", busybox.display()),
        rig.sidecar.world().path("plugins").display().to_string(),
    ];
    rig.sidecar.configure(format!(
        "[plugins.fake]\ncommand = ['/busybox', 'sh', '-c', {script:?}, 'sh']\nhost_paths = {paths:?}"
    ));
    rig.sidecar.start();
    rig.sidecar.create("data");
    let dir = rig.publish("data");
    fs::write(dir.join("file"), "kept").unwrap();
    let before = rig.plugin.pids();
    rig.sidecar.run("plugin restart fake").ok();
    assert!(is_sound(&dir) && rig.plugin.pids().iter().all(|it| !before.contains(it)));

    let open = fs::File::open(dir.join("file")).unwrap();
    let shells = rig.sidecar.world().pids_with(script);
    let shells = Vec::from_iter(shells.iter().map(u32::to_string));
    rig.sidecar.world().shell(r#"kill -9 "$@""#, &shells);
    rig.sidecar.wait_for("plugin list", |it| {
        it[0]["restarts"] == 1 && it[0]["up"] == true
    });
    assert_eq!(std::io::read_to_string(open).unwrap(), "kept");

    rig.sidecar.run("plugin stop fake").ok();
    assert!(rig.plugin.pids().is_empty() && rig.sidecar.world().pids_with("sleep").is_empty());
    assert!(rig.containers().is_empty());
}
