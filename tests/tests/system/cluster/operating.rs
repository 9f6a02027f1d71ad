//! A healthy cluster, and an operator's commands.

use std::collections::BTreeSet;

use super::*;

/// Creates some disks, and returns the members that called the plugin for them.
fn makers(cluster: &Cluster, prefix: &str) -> BTreeSet<usize> {
    let before = cluster.plugin.calls(Rpc::CreateVolume).len();
    let disks = (0..40).map(|n| format!("[disks.{prefix}{n}]\nsize = '1GiB'\n"));
    cluster.members[0]
        .world()
        .write("disks.toml", disks.collect::<String>());
    cluster.members[0].run("apply disks.toml").ok();
    let calls = cluster.plugin.calls(Rpc::CreateVolume);
    calls[before..]
        .iter()
        .map(|call| cluster.caller(call))
        .collect()
}

#[test]
fn work_is_shared_and_a_drained_member_gets_none_until_it_is_undrained() {
    let Some(mut cluster) = Cluster::started(NEVER) else {
        return;
    };
    assert_eq!(makers(&cluster, "a"), [0, 1, 2].into());
    cluster.members[1].run("cluster drain node-2").ok();
    cluster.members[2].restart();
    assert_eq!(
        cluster.wait_member(0, 2, |it| it["draining"] == true)["share"],
        0.0
    );
    assert_eq!(cluster.wait_state(0, 1, "active")["share"], 0.5);
    assert_eq!(makers(&cluster, "b"), [0, 1].into());
    cluster.members[0]
        .run("cluster remove node-2")
        .refused("wrong_state");
    cluster.members[0]
        .run("cluster drain node-9")
        .refused("not_found");

    cluster.members[0].run("cluster undrain node-2").ok();
    cluster.wait_whole();
    assert_eq!(makers(&cluster, "c"), [0, 1, 2].into());
    cluster.assert_settled(2, 120);
}

#[test]
fn work_waits_with_a_reason_while_no_member_can_reach_its_plugin() {
    let Some(mut cluster) = Cluster::started(NEVER) else {
        return;
    };
    cluster.plugin.kill();
    (0..3).for_each(|n| drop(cluster.wait_member(0, n, |it| it["share"] == 0.0)));
    cluster.members[0].begin("disk create data --size 1GiB --id create");
    cluster.members[1].wait_for("op show create", |it| {
        it["waiting_on"]
            .to_string()
            .contains("to be up on a member")
    });
    cluster.plugin.start();
    wait_finished(&cluster.members[2], "create");
    cluster.assert_settled(0, 1);
}

#[test]
fn any_member_delivers_updates_and_cancels_what_another_owns() {
    let Some(cluster) = Cluster::started(NEVER) else {
        return;
    };
    let leader = "--framework scheduler --epoch 1";
    let watch = cluster.members[2].spawn(format!("watch {leader} --ack"));
    cluster.members[0].create(format!("data {leader}"));
    eventually("the update", || watch.stdout().contains("finished"));

    cluster.members[0].run("plugin pause fake").ok();
    for member in &cluster.members {
        let id = cluster.members[0].begin("disk destroy data --yes");
        assert_eq!(
            member.run(format!("op cancel {id}")).json()["state"],
            "cancelled"
        );
    }
    cluster.members[1].run("plugin resume fake").ok();
    cluster.assert_settled(1, 1);
    assert!(cluster.plugin.calls(Rpc::DeleteVolume).is_empty());
}

#[test]
fn a_second_process_under_one_name_is_refused() {
    let Some(mut cluster) = Cluster::prepared(2, LEASE) else {
        return;
    };
    cluster.members[0].start();
    cluster.members[1]
        .configure("cluster.member = 'node-0'")
        .launch();
    let twin = cluster.members[1].wait();
    assert_eq!(twin.code(), Some(1), "{twin}");
    assert_contains(twin.stderr, &["another live process is member node-0"]);
    assert_eq!(cluster.wait_state(0, 0, "active")["incarnation"], 1);

    // Once the first is dead, its replacement has only to wait out the lease.
    cluster.members[0].kill();
    cluster.members[1].start();
    assert_eq!(cluster.wait_state(1, 0, "active")["incarnation"], 2);
}

#[test]
fn offline_reconciliation_reads_the_clusters_ledger_and_backup_points_to_its_tools() {
    let Some(mut cluster) = Cluster::started(NEVER) else {
        return;
    };
    cluster.members[0].create("data");
    let backup = cluster.members[0].world().path("backup.db");
    assert_contains(
        cluster.members[0]
            .run(format!("backup {}", backup.display()))
            .refused("unsupported"),
        &["pg_dump"],
    );

    cluster.members[2].stop();
    let offline = format!(
        "reconcile --offline --config {}",
        cluster.members[2].config_file().display()
    );
    cluster.members[2].run(&offline).ok();
    cluster
        .plugin
        .control()
        .remove(&cluster.plugin.volumes()[0])
        .unwrap();
    assert_eq!(
        cluster.members[2].run(&offline).exits(3)["findings"].column("kind"),
        ["missing"]
    );
    cluster.wait_state(0, 2, "left");
}
