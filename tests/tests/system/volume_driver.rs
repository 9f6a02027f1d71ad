//! The volume plugin protocol, spoken directly so that any order of calls can be forced.

mod failed_mounts;
mod new_volumes;
mod outage;
mod removal;

use std::{
    fs::{self, Permissions},
    io::Read,
    net::Shutdown,
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        net::UnixStream,
    },
    path::{Path, PathBuf},
};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step};
use serde_json::json;

const PODMAN: &str = "2f73349cfc4630255319c6c8dfc1b46a8996ace9d14d8e07563b165915918ec2";

/// Nothing is stale unless the test says so. More tables may follow the `[docker]` lines.
fn serving(settings: &str) -> (Plugin, Sidecar, VolumeDriver) {
    let (plugin, mut sidecar) = prepared();
    let driver =
        VolumeDriver::configure(&mut sidecar, &format!("release_after = '1h'\n{settings}"));
    sidecar.start();
    (plugin, sidecar, driver)
}

fn with_volume() -> (Plugin, Sidecar, VolumeDriver) {
    let (plugin, sidecar, driver) = serving("");
    driver.create("data", Value::Null).unwrap();
    (plugin, sidecar, driver)
}

fn begin_mount(driver: &VolumeDriver, id: &str) -> UnixStream {
    driver.send("VolumeDriver.Mount", json!({ "Name": "data", "ID": id }))
}

/// Hangs up, and waits until the sidecar has noticed.
fn abandon(mut call: UnixStream) {
    call.shutdown(Shutdown::Write).unwrap();
    assert_eq!(call.read(&mut [0]).unwrap(), 0);
}

/// Once no work is pending.
fn is_published(plugin: &Plugin, sidecar: &Sidecar) -> bool {
    sidecar.assert_settled(plugin);
    !plugin.state().publications.is_empty()
}

fn holders(driver: &VolumeDriver) -> Value {
    driver.get("data").unwrap()["Status"]["holders"].clone()
}

#[test]
fn the_socket_is_private_and_answers_every_endpoint() {
    let (_plugin, sidecar, driver) = with_volume();
    assert_eq!(driver.socket.metadata().unwrap().mode() & 0o777, 0o600);
    assert_eq!(
        sidecar.run("status").ok()["front_ends"].column("name"),
        ["docker"]
    );
    let raw = |path, body| VolumeDriver::receive(driver.send(path, body));
    assert_eq!(
        raw("Plugin.Activate", "").unwrap()["Implements"],
        json!(["VolumeDriver"])
    );
    assert_eq!(
        raw("VolumeDriver.Capabilities", "").unwrap()["Capabilities"]["Scope"],
        "local"
    );
    assert_contains(raw("VolumeDriver.Get", "{").unwrap_err(), &["not the JSON"]);
    assert_contains(
        raw("VolumeDriver.Grow", "{}").unwrap_err(),
        &["not part of"],
    );
    assert_contains(driver.get("../x").unwrap_err(), &["contains '/'"]);

    let path = || {
        driver
            .call("Path", json!({ "Name": "data" }))
            .unwrap()
            .text("Mountpoint")
    };
    assert_eq!(path(), "");
    let mounted = driver.mount("data", "a").unwrap();
    assert_eq!(Path::new(&path()), mounted);
    assert_eq!(holders(&driver), json!(["docker:a"]));
}

#[test]
fn options_and_defaults_decide_the_volume_and_bad_ones_make_none() {
    let (plugin, sidecar, driver) = serving(
        "default_size = '3GiB'\ndefault_profile = 'usual'\n\
         [profiles.usual]\n[profiles.fast]\n[profiles.raw]\nblock = true",
    );
    for (options, cause) in [
        (
            json!({ "sise": "1GiB" }),
            "size, profile, plugin, from-snapshot, from-disk, uid, gid, mode",
        ),
        (json!({ "size": "10" }), "no unit"),
        (json!({ "uid": "postgres" }), "numeric id"),
        (json!({ "mode": "0999" }), "octal"),
        (json!({ "profile": "slow" }), "no profile slow"),
        (json!({ "profile": "raw" }), "block device"),
        (
            json!({ "from-disk": "a", "from-snapshot": "b" }),
            "not both",
        ),
        (json!({ "from-disk": "a", "uid": "1" }), "keeps the owner"),
    ] {
        assert_contains(driver.create("data", options).unwrap_err(), &[cause]);
    }
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());

    let fast = json!({ "size": "5GiB", "profile": "fast" });
    for (name, options, profile, size) in [
        ("plain", json!({}), "usual", "3GiB"),
        ("big", fast.clone(), "fast", "5GiB"),
        ("big", fast, "fast", "5GiB"),
        ("big", Value::Null, "fast", "5GiB"),
        ("copy", json!({ "from-disk": "big" }), "fast", "5GiB"),
    ] {
        driver.create(name, options).unwrap();
        let status = &driver.get(name).unwrap()["Status"];
        assert_eq!(
            [status.text("profile"), status.text("size")],
            [profile, size]
        );
    }
    assert_contains(
        driver.create("big", json!({ "size": "6GiB" })).unwrap_err(),
        &["size 5GiB, not 6GiB"],
    );
    assert_eq!(plugin.volumes().len(), 3);

    sidecar.create("device --block");
    assert_contains(driver.mount("device", "a").unwrap_err(), &["block device"]);
    assert!(!is_published(&plugin, &sidecar));
}

#[test]
fn a_plugins_refusal_reaches_the_user_and_pins_nothing() {
    let (plugin, sidecar, driver) = with_volume();
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::Fail(Code::ResourceExhausted)));
    assert_contains(
        driver.create("more", Value::Null).unwrap_err(),
        &["failed", "RESOURCE_EXHAUSTED"],
    );
    plugin.inject(
        Fault::on(Rpc::NodePublishVolume)
            .times(1)
            .before(Step::Fail(Code::InvalidArgument)),
    );
    assert_contains(
        driver.mount("data", "a").unwrap_err(),
        &["failed", "INVALID_ARGUMENT"],
    );
    driver.mount("data", "a").unwrap();
    driver.unmount("data", "a");
    assert!(!is_published(&plugin, &sidecar));
    assert_eq!(driver.names(), ["data"]);
}

#[test]
fn a_frameworks_disk_can_be_neither_seen_nor_touched() {
    let (plugin, sidecar, driver) = with_volume();
    let _leader = sidecar.spawn("watch --framework f --epoch 1 --ack");
    sidecar.wait_for("framework list", |list| !list.items().is_empty());
    sidecar.create("theirs --framework f --epoch 1");
    assert_eq!(driver.names(), ["data"]);
    assert_contains(driver.get("theirs").unwrap_err(), &["no such volume"]);
    assert_contains(
        driver.mount("theirs", "a").unwrap_err(),
        &["no such volume"],
    );
    assert_contains(driver.remove("theirs").unwrap_err(), &["no such volume"]);
    driver.create("theirs", Value::Null).unwrap_err();
    driver
        .create("copy", json!({ "from-disk": "theirs" }))
        .unwrap_err();
    assert_eq!(plugin.volumes().len(), 2);
}

#[test]
fn an_abandoned_create_is_listed_at_once_and_a_mount_waits_for_it() {
    let (plugin, sidecar, driver) = serving("");
    plugin.inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    let create = driver.send("VolumeDriver.Create", json!({ "Name": "data" }));
    plugin.wait_held("made");
    abandon(create);
    let mount = begin_mount(&driver, "a");
    assert_eq!(driver.names(), ["data"]);
    assert_eq!(driver.get("data").unwrap()["Status"]["state"], "creating");
    plugin.release("made");
    VolumeDriver::receive(mount).unwrap();
    assert!(is_published(&plugin, &sidecar));
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 1);
}

#[test]
fn nested_mounts_of_one_id_are_counted_through_a_crash() {
    let (plugin, mut sidecar, driver) = with_volume();
    // Both callers still wait, so neither is a repeat of the other.
    plugin.inject(
        Fault::on(Rpc::NodePublishVolume)
            .times(1)
            .after(Step::hold("mounted")),
    );
    let mounts = ["a", "a"].map(|id| begin_mount(&driver, id));
    plugin.wait_held("mounted");
    plugin.release("mounted");
    let [first, second] = mounts.map(|mount| VolumeDriver::receive(mount).unwrap());
    assert_eq!(first, second);
    sidecar.restart();
    driver.unmount("data", "a");
    driver.unmount("data", "stranger");
    assert!(is_published(&plugin, &sidecar));
    assert_contains(
        driver.remove("data").unwrap_err(),
        &["disk unpublish data --holder docker:a"],
    );
    driver.unmount("data", "a");
    assert!(!is_published(&plugin, &sidecar));
    driver.remove("data").unwrap();
    driver.remove("data").unwrap();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_mount_that_is_repeated_after_a_hang_up_or_a_crash_counts_once() {
    for crash in [false, true] {
        let (plugin, mut sidecar, driver) = with_volume();
        plugin.inject(Fault::on(Rpc::NodePublishVolume).after(Step::hold("mounted")));
        let first = begin_mount(&driver, "a");
        plugin.wait_held("mounted");
        if crash {
            sidecar.restart()
        } else {
            abandon(first)
        }
        let repeat = begin_mount(&driver, "a");
        driver.get("data").unwrap();
        plugin.release("mounted");
        VolumeDriver::receive(repeat).unwrap();
        driver.unmount("data", "a");
        assert!(!is_published(&plugin, &sidecar), "crash: {crash}");
    }
}

#[test]
fn podmans_unmount_also_undoes_the_mounts_that_it_forgot() {
    if !need_root() {
        return;
    }
    let (plugin, sidecar, driver) = with_volume();
    driver.mount("data", PODMAN).unwrap();
    driver.mount("data", PODMAN).unwrap();
    driver.unmount("data", PODMAN);
    assert!(!is_published(&plugin, &sidecar));
}

#[test]
fn a_reboot_or_the_command_line_releases_a_mount() {
    let (plugin, mut sidecar, driver) = with_volume();
    for _ in 0..2 {
        driver.mount("data", "a").unwrap();
    }
    sidecar.run("disk unpublish data --holder docker:a").ok();
    assert!(!is_published(&plugin, &sidecar));

    fs::write(driver.mount("data", PODMAN).unwrap().join("file"), "kept").unwrap();
    sidecar.kill();
    plugin.control().reboot().unwrap();
    sidecar.env("DISKWARD_BOOT_ID", "second").start();
    let path = driver.mount("data", "b").unwrap();
    assert_eq!(fs::read(path.join("file")).unwrap(), b"kept");
    driver.unmount("data", "b");
    driver.remove("data").unwrap();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn podmans_idle_mount_is_released_only_if_unanswered_or_at_remove() {
    if !need_root() {
        return;
    }
    let (plugin, mut sidecar, driver) = with_volume();
    VolumeDriver::restart_releasing_soon(&mut sidecar);
    driver.create("answered", Value::Null).unwrap();
    let path = driver.mount("answered", PODMAN).unwrap();

    plugin.inject(Fault::on(Rpc::NodePublishVolume).after(Step::hold("mounted")));
    let mount = begin_mount(&driver, PODMAN);
    plugin.wait_held("mounted");
    abandon(mount);
    plugin.release("mounted");
    sidecar.wait_for("disk show data", |disk| disk["holders"].items().is_empty());
    let published: Vec<_> = plugin
        .state()
        .publications
        .into_iter()
        .map(|it| it.path)
        .collect();
    assert_eq!(published, [path]);

    driver.remove("answered").unwrap();
    assert!(!is_published(&plugin, &sidecar));
    assert_eq!(plugin.volumes().len(), 1);
}

#[test]
fn a_persons_hold_is_never_stale_whatever_it_is_called() {
    if !need_root() {
        return;
    }
    let (plugin, mut sidecar, driver) = with_volume();
    sidecar.run("disk publish data --holder docker:a").ok();
    driver.mount("data", "b").unwrap();
    VolumeDriver::restart_releasing_soon(&mut sidecar);
    // Holders are released in order, so a sweep has passed over `a` once `b` has gone.
    eventually("the container's mount to be released", || {
        !holders(&driver).items().contains(&json!("docker:b"))
    });
    assert_eq!(holders(&driver), json!(["docker:a"]));
    assert!(is_published(&plugin, &sidecar));
}

#[test]
fn a_remove_that_another_holder_refuses_releases_nothing() {
    if !need_root() {
        return;
    }
    let (plugin, mut sidecar, driver) = with_volume();
    VolumeDriver::restart_releasing_soon(&mut sidecar);
    driver.mount("data", PODMAN).unwrap();
    sidecar.run("disk publish data --holder backup").ok();
    eventually("Podman's mount to be old enough to release", || {
        !driver
            .remove("data")
            .unwrap_err()
            .contains("may be starting")
    });
    sidecar.run("disk unpublish data --holder backup").ok();
    assert!(is_published(&plugin, &sidecar));
}

#[test]
fn the_owner_and_mode_are_set_once_even_after_a_crash() {
    if !need_root() {
        return;
    }
    let (_plugin, mut sidecar, driver) = serving("");
    let options = json!({ "uid": "70", "gid": "71", "mode": "2770" });
    driver.create("data", options.clone()).unwrap();
    sidecar.kill();
    sidecar.start_crashing_at("committed:NodePublishVolume");
    let _lost = begin_mount(&driver, "a");
    sidecar.wait_crashed();
    sidecar.start();

    let root = |path: &Path| {
        let found = path.metadata().unwrap();
        (found.uid(), found.gid(), found.mode() & 0o7777)
    };
    let path = driver.mount("data", "b").unwrap();
    assert_eq!(root(&path), (70, 71, 0o2770));
    fs::set_permissions(&path, Permissions::from_mode(0o700)).unwrap();
    sidecar.restart();
    driver.create("data", options).unwrap();
    assert_eq!(root(&driver.mount("data", "c").unwrap()), (70, 71, 0o700));
}
