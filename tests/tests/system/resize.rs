//! Expanding and modifying disks, and where and how full they are.

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Quirk, Rpc, Step};

use crate::using::*;

const EXPAND: &str = "disk expand data --size 2GiB";

/// A plugin with these flags, a sidecar, and the disk `data` of 1 GiB.
fn with_disk(flags: &str) -> (Plugin, Sidecar) {
    let (mut plugin, mut sidecar) = prepared();
    plugin.flags(flags).restart();
    sidecar.start();
    sidecar.create("data");
    (plugin, sidecar)
}

/// The first volume's size in GiB, for the controller and for the node.
fn sizes(plugin: &Plugin) -> (i64, i64) {
    let volume = &plugin.state().volumes[0];
    (
        volume.capacity_bytes >> 30,
        volume.node_capacity_bytes >> 30,
    )
}

#[test]
fn a_published_disk_grows_on_both_sides_through_a_kill_at_every_step() {
    let (plugin, mut sidecar) = with_disk("");
    let path = publish(&sidecar, "data", "web");
    write(&path).unwrap();
    let points = ["ControllerExpandVolume", "NodeExpandVolume"]
        .into_iter()
        .flat_map(|rpc| ["before", "after", "committed"].map(|when| format!("{when}:{rpc}")));
    for (size, point) in (2..).zip(points) {
        sidecar.kill();
        sidecar.start_crashing_at(&point);
        let caller = sidecar.spawn(format!("disk expand data --size {size}GiB --id {point}"));
        sidecar.wait_crashed();
        drop(caller);
        sidecar.start();
        sidecar.run(format!("op wait {point}")).ok();
        assert_eq!(sizes(&plugin), (size, size), "{point}");
        assert_eq!(sidecar.run("disk show data").ok()["size_bytes"], size << 30);
    }
    assert!(holds_data(&path));
    sidecar.run("reconcile").ok();
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_disk_never_shrinks() {
    let (plugin, sidecar) = with_disk("");
    let shrink = sidecar.run("disk expand data --size 512MiB");
    assert_contains(shrink.error(2, "invalid_argument"), &["shrink"]);
    sidecar.run("disk expand data --size 1GiB").ok();
    assert!(plugin.calls(Rpc::ControllerExpandVolume).is_empty());
}

#[test]
fn offline_expansion_waits_for_the_holders_and_the_node_follows_for_a_writer() {
    let (plugin, mut sidecar) = with_disk("--disable ONLINE_EXPANSION");
    publish(&sidecar, "data", "web");
    assert_contains(sidecar.run(EXPAND).refused("held"), &["ONLINE", "web"]);
    unpublish(&sidecar, "data", "web");
    assert_contains(
        sidecar.run(EXPAND).ok().text("message"),
        &["next published"],
    );
    sidecar.restart();
    publish(&sidecar, "data", "web --read-only");
    unpublish(&sidecar, "data", "web");
    assert_eq!(sizes(&plugin), (2, 1));

    publish(&sidecar, "data", "web");
    assert_eq!(sizes(&plugin), (2, 2));
    publish(&sidecar, "data", "guest");
    assert_eq!(plugin.calls(Rpc::NodeExpandVolume).len(), 1);
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_copy_of_a_half_grown_disk_is_grown_when_published() {
    let (plugin, sidecar) = with_disk("");
    sidecar.run(EXPAND).ok();
    sidecar.run("snapshot create half --disk data").ok();
    let copy = sidecar.run("disk create copy --from-snapshot half").ok();
    publish(&sidecar, "copy", "web");
    let grown = plugin.calls(Rpc::NodeExpandVolume).remove(0);
    assert_eq!(grown.id, Some(copy.text("volume_id")));
}

#[test]
fn a_plugin_that_expands_on_one_side_is_called_on_that_side() {
    let (plugin, sidecar) = with_disk("--disable EXPAND_VOLUME");
    assert_contains(sidecar.run(EXPAND).exits(1).text("message"), &["publish"]);
    publish(&sidecar, "data", "web");
    sidecar.run(EXPAND).ok();
    assert_eq!(sizes(&plugin), (2, 2));
    assert!(plugin.calls(Rpc::ControllerExpandVolume).is_empty());
    sidecar.run("reconcile").ok();

    let (plugin, sidecar) = with_disk("--disable NODE_EXPAND_VOLUME");
    publish(&sidecar, "data", "web");
    sidecar.run(EXPAND).ok();
    assert_eq!(sizes(&plugin), (2, 2));
    assert!(plugin.calls(Rpc::NodeExpandVolume).is_empty());
}

#[test]
fn a_node_that_cannot_grow_fails_the_expansion_but_no_publish() {
    let (plugin, sidecar) = with_disk("");
    publish(&sidecar, "data", "web");
    plugin.inject(refuse(Rpc::NodeExpandVolume, Code::FailedPrecondition).times(2));
    sidecar.run(EXPAND).exits(1);
    let guest = sidecar.run_plain("disk publish data --holder guest");
    assert_eq!(guest.code(), Some(0));
    assert_contains(guest.stderr, &["warning", "has not grown"]);
    assert_eq!(sizes(&plugin), (2, 1));
    sidecar.run(EXPAND).ok();
    assert_eq!(sizes(&plugin), (2, 2));
}

#[test]
fn an_expansion_that_falls_short_fails_and_records_the_real_size() {
    let (plugin, sidecar) = with_disk("");
    plugin.inject(Fault::on(Rpc::ControllerExpandVolume).quirk(Quirk::Capacity(3 << 29)));
    sidecar.run(EXPAND).exits(1);
    assert_eq!(sidecar.run("disk show data").ok()["size_bytes"], 3 << 29);
}

#[test]
fn a_modification_is_recorded_only_once_the_plugin_has_made_it() {
    let (plugin, sidecar) = with_disk("");
    let lost = Fault::on(Rpc::ControllerModifyVolume).after(Step::Fail(Code::Unavailable));
    plugin.inject(lost.times(1));
    sidecar.run("disk modify data --param iops=3000").ok();
    sidecar.run("disk modify data --param tier=hot").ok();
    sidecar.run("disk modify data --param Bad=1").exits(1);
    let real = plugin.state().volumes.remove(0).mutable_parameters;
    assert_eq!(real.keys().collect::<Vec<_>>(), ["iops", "tier"]);
    let recorded = sidecar.run("disk show data").ok()["mutable_parameters"].clone();
    assert_eq!(recorded, serde_json::json!(real));
}

#[test]
fn a_disk_is_made_where_its_profile_or_node_is_and_published_only_there() {
    let (mut plugin, mut sidecar) = prepared();
    let far = sidecar.world().path("far.sock");
    let far = format!("{},node=far,topology.zone=b", far.display());
    (plugin.flags(format!("--topology zone=a --extra-endpoint {far}"))).restart();
    sidecar
        .configure("profiles.far.topology.zone = 'b'")
        .start();
    for (disk, zone) in [("near", "a"), ("far --profile far", "b")] {
        let volume = sidecar.create(disk);
        assert_eq!(
            plugin.state().volume(&volume).unwrap().topology["zone"],
            zone
        );
    }
    publish(&sidecar, "near", "web");
    let refusal = sidecar.run("disk publish far --holder web");
    assert_contains(refusal.refused("wrong_state"), &["zone=a", "zone=b"]);
    assert_eq!(plugin.calls(Rpc::ControllerPublishVolume).len(), 1);
}

#[test]
fn a_pool_shows_what_is_left_or_why_that_is_unknown() {
    let (mut plugin, mut sidecar) = prepared();
    plugin.flags("--pool-size 10GiB").restart();
    sidecar.configure("profiles.fs = {}\nprofiles.raw.block = true");
    sidecar.start();
    sidecar.create("data");
    let pools = sidecar.run("pool list").ok();
    assert_eq!(pools.column("profile"), ["fs", "raw"]);
    assert!((pools.items().iter()).all(|pool| pool.number("available_bytes") == 9 << 30));

    sidecar.stop();
    plugin.flags("--disable GET_CAPACITY").restart();
    sidecar.start();
    let pool = sidecar.run("pool list").ok()[0].clone();
    assert!(pool.field("available_bytes").is_null());
    assert_contains(pool.text("error"), &["GET_CAPACITY"]);
}

#[test]
fn a_published_disk_shows_its_usage_or_why_that_is_unknown() {
    let (plugin, sidecar) = with_disk("");
    let usage = || sidecar.run("disk show data").ok().field("usage").clone();
    assert!(usage().is_null());
    let path = publish(&sidecar, "data", "web");
    std::fs::write(path.join("big"), vec![1; 1 << 20]).unwrap();
    assert_eq!(usage().number("total_bytes"), 1 << 30);
    assert!(usage().number("used_bytes") >= 1 << 20);
    plugin.inject(refuse(Rpc::NodeGetVolumeStats, Code::Internal));
    assert_contains(usage().text("condition"), &["unknown", "INTERNAL"]);
}

#[test]
fn a_source_does_not_outgrow_a_clone_that_may_be_replayed() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("cloned")),
    );
    let clone = sidecar.begin("disk create copy --from-disk data");
    plugin.wait_held("cloned");
    assert_contains(
        sidecar
            .run("disk expand data --size 2GiB")
            .refused("in_use"),
        &[&clone],
    );
    plugin.release("cloned");
    sidecar.run(format!("op wait {clone}")).ok();

    plugin.inject(Fault::on(Rpc::ControllerExpandVolume).before(Step::hold("growing")));
    let expand = sidecar.begin("disk expand data --size 2GiB");
    plugin.wait_held("growing");
    sidecar
        .run("disk create late --from-disk data")
        .refused("in_use");
    plugin.release("growing");
    sidecar.run(format!("op wait {expand}")).ok();
    assert_eq!(
        plugin.state().volume(&volume).unwrap().capacity_bytes,
        2 << 30
    );
    sidecar.assert_settled(&plugin);
}
