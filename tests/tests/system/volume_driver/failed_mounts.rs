//! Docker forgets the id of a Mount that fails, so no Unmount will come for it.
//!
//! Nothing here is old enough to be stale, and no process is looked for.

use super::*;

fn assert_destroyable(plugin: &Plugin, sidecar: &Sidecar) {
    sidecar.wait_for("disk show data", |disk| disk["holders"].items().is_empty());
    assert!(!is_published(plugin, sidecar));
    sidecar.run("disk destroy data").ok();
    assert!(plugin.volumes().is_empty());
    let marks = fs::read_dir(sidecar.state_dir().join("docker")).unwrap();
    assert_eq!(marks.count(), 0);
}

#[test]
fn a_mount_that_is_hung_up_on_is_undone_at_whichever_step() {
    for rpc in [
        Rpc::ControllerPublishVolume,
        Rpc::NodeStageVolume,
        Rpc::NodePublishVolume,
    ] {
        let (plugin, sidecar, driver) = with_volume();
        plugin.inject(Fault::on(rpc).after(Step::hold("slow")));
        let mount = begin_mount(&driver, "a");
        plugin.wait_held("slow");
        abandon(mount);
        plugin.release("slow");
        assert_destroyable(&plugin, &sidecar);
    }
}

#[test]
fn a_mount_that_a_crash_left_unanswered_is_undone_by_the_next_start() {
    for point in [
        "accepted",
        "after:NodeStageVolume",
        "committed:NodePublishVolume",
    ] {
        let (plugin, mut sidecar, driver) = with_volume();
        sidecar.kill();
        sidecar.start_crashing_at(point);
        let _lost = begin_mount(&driver, "a");
        sidecar.wait_crashed();
        sidecar.start();
        assert_destroyable(&plugin, &sidecar);
    }
}

#[test]
fn a_mount_that_a_stop_cut_short_is_undone_by_the_next_start() {
    let (plugin, mut sidecar, driver) = with_volume();
    plugin.inject(Fault::on(Rpc::NodeStageVolume).after(Step::hold("slow")));
    let mount = begin_mount(&driver, "a");
    plugin.wait_held("slow");
    sidecar.stop();
    VolumeDriver::receive(mount).unwrap_err();
    plugin.release("slow");
    sidecar.start();
    assert_destroyable(&plugin, &sidecar);
}

#[test]
fn a_repeat_after_a_crash_counts_once_even_if_the_publish_had_finished() {
    let (plugin, mut sidecar, driver) = with_volume();
    sidecar.kill();
    sidecar.start_crashing_at("committed:NodePublishVolume");
    let _lost = begin_mount(&driver, "a");
    sidecar.wait_crashed();
    sidecar.start();
    driver.mount("data", "a").unwrap();
    sidecar.restart();
    driver.get("data").unwrap();
    assert!(is_published(&plugin, &sidecar));
    driver.unmount("data", "a");
    assert_destroyable(&plugin, &sidecar);
}

#[test]
fn the_next_container_gets_a_single_writers_disk_and_the_slow_attach() {
    let (plugin, sidecar, driver) =
        serving("[profiles.one]\naccess_mode = 'single-node-single-writer'");
    driver.create("data", json!({ "profile": "one" })).unwrap();
    plugin.inject(Fault::on(Rpc::ControllerPublishVolume).after(Step::hold("slow")));
    let first = begin_mount(&driver, "a");
    plugin.wait_held("slow");
    abandon(first);
    let second = begin_mount(&driver, "b");
    eventually("the second container to hold the disk", || {
        holders(&driver).items().contains(&json!("docker:b"))
    });
    plugin.release("slow");
    VolumeDriver::receive(second).unwrap();
    assert!(plugin.calls(Rpc::ControllerUnpublishVolume).is_empty());
    driver.unmount("data", "b");
    assert_destroyable(&plugin, &sidecar);
}

#[test]
fn a_nested_mount_that_is_lost_takes_nothing_from_the_running_container() {
    let (plugin, mut sidecar, driver) = with_volume();
    let path = driver.mount("data", "a").unwrap();
    fs::write(path.join("file"), "kept").unwrap();
    sidecar.kill();
    sidecar.start_crashing_at("accepted");
    let _lost = begin_mount(&driver, "a");
    sidecar.wait_crashed();
    for _ in 0..2 {
        sidecar.start();
        // Each Mount first undoes those that were lost.
        driver.mount("data", "b").unwrap();
        driver.unmount("data", "b");
        assert!(is_published(&plugin, &sidecar));
        sidecar.kill();
    }
    sidecar.start();
    assert_eq!(fs::read(path.join("file")).unwrap(), b"kept");
    assert!(plugin.calls(Rpc::NodeUnstageVolume).is_empty());
    driver.unmount("data", "a");
    assert_destroyable(&plugin, &sidecar);
}
