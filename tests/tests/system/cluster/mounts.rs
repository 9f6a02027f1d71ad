//! Disks on members' nodes, and plugins that only one member can reach.

use std::fs;

use fake_plugin::{Code, Quirk};

use super::*;

fn nodes(cluster: &Cluster) -> [Vec<String>; 2] {
    let state = cluster.plugin.state();
    let attached = state.attachments.into_iter().map(|it| it.node);
    [
        attached.collect(),
        state.publications.into_iter().map(|it| it.node).collect(),
    ]
}

#[test]
fn a_disk_leaves_a_dead_member_only_by_a_detach_and_its_stale_mounts_go_first() {
    let Some(mut cluster) = Cluster::started(LEASE) else {
        return;
    };
    cluster.members[1].create("data");
    cluster.members[1].create("other");
    let path = cluster.members[0]
        .run("disk publish data --holder app")
        .ok()
        .text("path");
    fs::write(format!("{path}/file"), "kept").unwrap();
    assert_eq!(nodes(&cluster), [["node-0"], ["node-0"]]);
    let (publish, detach) = (
        "disk publish data --holder app",
        "disk detach data --member node-0 --yes",
    );
    cluster.members[1].run(detach).refused("wrong_state");

    cluster.members[0].kill();
    cluster.wait_state(1, 0, "unreachable");
    assert_contains(
        cluster.members[1].run(publish).refused("held"),
        &["node-0", "disk detach"],
    );
    assert_contains(
        cluster.members[1]
            .run("cluster remove node-0")
            .refused("held"),
        &["disk detach data"],
    );
    let unpublish = cluster.members[1].begin("disk unpublish data --holder app");
    let waiting = cluster.members[2]
        .run(format!("op show {unpublish}"))
        .json();
    assert_contains(waiting.text("waiting_on"), &["node-0", "unreachable"]);

    // Until the plugin confirms the detach, the disk still goes nowhere.
    let dead_node = Fault::on(Rpc::ControllerUnpublishVolume).quirk(Quirk::NoOrderChecks);
    cluster
        .plugin
        .inject(dead_node.before(Step::hold("detach")));
    let id = cluster.members[1].begin(detach);
    cluster.plugin.wait_held("detach");
    cluster.members[1].run(publish).refused("held");
    cluster.plugin.release("detach");
    assert_eq!(
        wait_finished(&cluster.members[2], &id)["kind"],
        "DETACH_DISK"
    );
    let moved = cluster.members[1].run(publish).ok().text("path");
    assert_eq!(fs::read_to_string(format!("{moved}/file")).unwrap(), "kept");
    assert_eq!(cluster.wait_state(1, 0, "unreachable")["stale_disks"], 1);

    cluster
        .plugin
        .inject(Fault::on(Rpc::NodeUnpublishVolume).before(Step::hold("stale")));
    cluster.members[0].start();
    cluster.plugin.wait_held("stale");
    let next = cluster.members[0].begin("disk publish other --holder app");
    let waiting = cluster.members[0].run(format!("op show {next}")).json();
    assert_contains(waiting.text("waiting_on"), &["stale mounts"]);
    assert_eq!(waiting["attempts"], 0);
    cluster.plugin.release("stale");
    wait_finished(&cluster.members[0], &next);
    cluster.members[0]
        .run("disk unpublish other --holder app")
        .ok();
    assert_eq!(nodes(&cluster), [["node-1"], ["node-1"]]);
    assert_eq!(cluster.plugin.state().stagings.len(), 1);
    assert_eq!(cluster.wait_state(1, 0, "active")["stale_disks"], 0);
}

#[test]
fn a_detach_that_the_plugin_refuses_waits_until_it_is_forced() {
    let Some(mut cluster) = Cluster::started(NEVER) else {
        return;
    };
    cluster.members[0].create("data");
    cluster.members[0]
        .run("disk publish data --holder app")
        .ok();
    cluster.members[0].stop();
    cluster.plugin.inject(
        Fault::on(Rpc::ControllerUnpublishVolume).before(Step::Fail(Code::InvalidArgument)),
    );
    let (operator, detach) = (
        &cluster.members[1],
        "disk detach data --member node-0 --yes",
    );
    let id = operator.begin(detach);
    operator.wait_for(format!("op show {id}"), |it| {
        it["waiting_on"].to_string().contains("operator")
    });
    operator
        .run("disk publish data --holder app")
        .refused("held");

    assert_contains(
        operator
            .run(format!("{detach} --force"))
            .ok()
            .text("message"),
        &["by force"],
    );
    operator.run("cluster remove node-0").ok();
    assert_eq!(
        operator.run("cluster members").ok().column("name"),
        ["node-1", "node-2"]
    );
    assert_eq!(cluster.database.sql("SELECT count(*) FROM intents"), "0");
}

#[test]
fn a_node_scoped_plugins_work_and_ids_belong_to_its_member_alone() {
    let Some(mut cluster) = Cluster::prepared(2, NEVER) else {
        return;
    };
    let world = cluster.members[0].world().clone();
    let locals = [0, 1].map(|n| {
        let mut local = world.plugin(&format!("local-{n}"));
        local.flags("--quirk new-id=same").start();
        cluster.members[n].configure(format!("[plugins.lvm]\nendpoint = {:?}", local.endpoint()));
        local
    });
    cluster.start();
    assert_eq!(cluster.members[0].create("zero --plugin lvm"), "same");
    locals[1].inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("gate")),
    );
    cluster.members[1].begin("disk create one --size 1GiB --plugin lvm --id one");
    locals[1].wait_held("gate");
    cluster.members[1].stop();
    locals[1].release("gate");

    // Shared work shows that the survivor has taken in the departure.
    (0..4).for_each(|n| drop(cluster.members[0].create(format!("shared-{n} --plugin fake"))));
    let waiting = cluster.members[0].run("op show one").json();
    assert_contains(waiting.text("waiting_on"), &["node-1", "left"]);
    assert_eq!(locals[0].calls(Rpc::CreateVolume).len(), 1);
    cluster.members[0].run("reconcile").ok();
    cluster.members[0]
        .run("cluster remove node-1")
        .refused("in_use");

    cluster.members[1].start();
    assert_eq!(
        wait_finished(&cluster.members[0], "one")["volume_id"],
        "same"
    );
    cluster.members[0]
        .run("disk publish one --holder app")
        .refused("wrong_state");
    cluster.members[0].run("disk destroy one --yes").ok();
    assert_eq!(locals[0].volumes(), ["same"]);
    assert!(
        locals[0].calls(Rpc::DeleteVolume).is_empty()
            && !locals[1].calls(Rpc::DeleteVolume).is_empty()
    );
}

#[test]
fn container_engines_are_told_that_volumes_are_global_while_every_plugin_is_shared() {
    let Some(mut cluster) = Cluster::prepared(1, NEVER) else {
        return;
    };
    let driver = VolumeDriver::configure(&mut cluster.members[0], "");
    cluster.start();
    let scope = || {
        let reply = driver.call("Capabilities", serde_json::json!({}));
        reply.unwrap()["Capabilities"].text("Scope")
    };
    assert_eq!(scope(), "global");

    let member = &mut cluster.members[0];
    let local = member.world().plugin("local");
    member.supervise(&local).signal(Signal::HUP);
    eventually("the scope to be local", || scope() == "local");
}
