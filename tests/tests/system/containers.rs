//! Real containers on diskward's volumes, run by Podman and by Docker.

use std::fs;

use diskward_tests::harness::*;
use fake_plugin::{Fault, Rpc, Step};

type Start = fn(&Sidecar, &VolumeDriver) -> Option<ContainerEngine>;

/// The engine comes last, so that it is dropped first.
fn with(start: Start, settings: &str) -> Option<(Plugin, Sidecar, VolumeDriver, ContainerEngine)> {
    let (plugin, mut sidecar) = prepared();
    let driver = VolumeDriver::configure(&mut sidecar, settings);
    let engine = start(&sidecar, &driver)?;
    sidecar.start();
    Some((plugin, sidecar, driver, engine))
}

fn wait_unpublished(plugin: &Plugin) {
    eventually("the volume to be unpublished", || {
        plugin.state().publications.is_empty()
    });
}

fn data_outlives_containers_and_the_sidecar(start: Start) {
    let Some((plugin, mut sidecar, _, engine)) = with(start, "") else {
        return;
    };
    engine.ok(
        "volume create --driver diskward -o size=10GiB -o uid=1000 -o gid=1000 -o mode=0750 data",
    );
    assert_eq!(plugin.state().volumes[0].capacity_bytes, 10 << 30);
    let user = "--rm --user 1000:1000 -v data:/data";
    let root = engine.container(user, "echo one > /data/file && stat -c %u:%g:%a /data");
    assert_eq!(root, "1000:1000:750");
    sidecar.restart();
    assert_eq!(engine.container(user, "cat /data/file"), "one");
    wait_unpublished(&plugin);

    // This container runs through a crash, and another comes and goes beside it.
    engine.container("-d --name long -v data:/data", "exec sleep 600");
    sidecar.restart();
    engine.container(user, "echo two > /data/file");
    engine.ok("cp long:/data/file copied");
    assert_eq!(fs::read(sidecar.world().path("copied")).unwrap(), b"two\n");
    assert_eq!(engine.ok("exec long cat /data/file"), "two");
    assert_eq!(plugin.state().publications.len(), 1);
    sidecar.run("disk destroy data").refused("held");
    engine.ok("kill long");
    engine.ok("rm --force long");
    wait_unpublished(&plugin);

    sidecar.run("snapshot create nightly --disk data").ok();
    engine.ok("volume create --driver diskward -o from-snapshot=nightly copy");
    assert_eq!(
        engine.container("--rm -v copy:/data", "cat /data/file"),
        "two"
    );
    sidecar.run("snapshot destroy nightly").ok();

    let refused = engine.run("volume create --driver diskward -o colour=red other");
    assert!(!refused.status.success(), "{refused}");
    assert_contains(refused.stderr, &["colour", "is unknown", "from-snapshot"]);

    engine.ok("volume rm data copy");
    sidecar.assert_settled(&plugin);
    assert!(plugin.volumes().is_empty());
}

#[test]
fn podman_keeps_data_through_containers_and_sidecar_crashes() {
    data_outlives_containers_and_the_sidecar(ContainerEngine::podman);
}

#[test]
fn docker_keeps_data_through_containers_and_sidecar_crashes() {
    data_outlives_containers_and_the_sidecar(ContainerEngine::docker);
}

/// Podman 4.3 unmounts nothing after such a container, and gives the next one the same path.
#[test]
fn podman_finds_its_mount_again_after_a_container_run_from_a_folder() {
    let Some((plugin, mut sidecar, driver, podman)) = with(ContainerEngine::podman, "") else {
        return;
    };
    podman.ok("volume create --driver diskward data");
    let flags = "--rm -v data:/data --rootfs";
    podman.container(flags, "echo one > /data/file");
    driver.create("idle", Value::Null).unwrap();
    driver.mount("idle", "crashed").unwrap();
    VolumeDriver::restart_releasing_soon(&mut sidecar);
    sidecar.wait_for("disk show idle", |disk| disk["holders"].items().is_empty());
    driver.remove("idle").unwrap();

    assert_eq!(podman.container(flags, "cat /data/file"), "one");
    podman.ok("volume rm data");
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_create_or_mount_slower_than_podmans_timeout_is_finished_and_found() {
    let Some((plugin, sidecar, _, podman)) = with(ContainerEngine::podman, "") else {
        return;
    };
    podman.use_default_timeout();
    plugin.inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    let create = "volume create --driver diskward -o size=2GiB slow";
    assert!(!podman.run(create).status.success());
    assert_eq!(sidecar.run("disk show slow").ok()["state"], "creating");
    podman.ok(create);

    plugin.inject(Fault::on(Rpc::NodePublishVolume).after(Step::hold("mounted")));
    plugin.release("made");
    let (flags, script) = ("--rm -v slow:/data", "echo one > /data/file");
    assert!(
        !podman
            .spawn_container(flags, script)
            .wait()
            .status
            .success()
    );
    plugin.wait_held("mounted");
    plugin.release("mounted");
    podman.container(flags, script);
    wait_unpublished(&plugin);
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 1);
    assert_eq!(plugin.calls(Rpc::NodePublishVolume).len(), 1);

    // Had this Unmount timed out, Podman would not ask for the next container's mount.
    plugin.inject(Fault::on(Rpc::NodeUnpublishVolume).before(Step::hold("leaving")));
    podman.container(flags, script);
    plugin.release("leaving");
    wait_unpublished(&plugin);
    assert_eq!(podman.container(flags, "cat /data/file"), "one");

    podman.ok("volume rm slow");
    sidecar.assert_settled(&plugin);
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_volume_that_a_container_uses_is_never_taken_for_stale() {
    let Some((plugin, mut sidecar, driver, podman)) =
        with(ContainerEngine::podman, "release_after = '1h'")
    else {
        return;
    };
    driver.create("data", Value::Null).unwrap();
    podman.ok("volume reload");
    podman.container("-d --name long -v data:/data", "exec sleep 600");
    driver.mount("data", "crashed").unwrap();
    driver.create("idle", Value::Null).unwrap();
    driver.mount("idle", "crashed").unwrap();
    VolumeDriver::restart_releasing_soon(&mut sidecar);

    // The idle disk shows that the sweep has been by.
    sidecar.wait_for("disk show idle", |disk| disk["holders"].items().is_empty());
    assert_eq!(
        sidecar.run("disk show data").ok()["holders"].items().len(),
        2
    );
    assert_contains(driver.remove("data").unwrap_err(), &["in use by process"]);

    podman.ok("kill long");
    podman.ok("rm --force long");
    wait_unpublished(&plugin);
}

#[test]
fn podmans_prune_destroys_its_own_volumes_and_releases_the_others() {
    let Some((plugin, sidecar, driver, podman)) = with(ContainerEngine::podman, "") else {
        return;
    };
    sidecar.create("by-hand");
    driver.create("dockers", Value::Null).unwrap();
    podman.ok("volume create --driver diskward own");
    podman.ok("volume reload");
    podman.container("--rm -v by-hand:/data --rootfs", "echo one > /data/file");
    podman.ok("volume prune --force");
    assert_eq!(podman.ok("volume ls --quiet"), "");
    sidecar.assert_settled(&plugin);
    assert_eq!(driver.names(), ["by-hand", "dockers"]);
    wait_unpublished(&plugin);

    podman.ok("volume reload");
    let read = podman.container("--rm -v by-hand:/data", "cat /data/file");
    assert_eq!(read, "one");
}

#[test]
fn a_mount_that_docker_forgot_in_a_crash_does_not_pin_its_disk() {
    let Some((plugin, mut sidecar, _, mut docker)) =
        with(ContainerEngine::docker, "default_size = '3GiB'")
    else {
        return;
    };
    docker.container(
        "-d --name long --volume-driver diskward -v data:/data",
        "exec sleep 600",
    );
    assert_eq!(plugin.state().volumes[0].capacity_bytes, 3 << 30);
    docker.start_daemon();
    docker.ok("rm --force long");
    assert_eq!(plugin.state().publications.len(), 1, "Docker did unmount");
    VolumeDriver::restart_releasing_soon(&mut sidecar);
    wait_unpublished(&plugin);
    docker.ok("volume rm data");
    assert!(plugin.volumes().is_empty());
}
