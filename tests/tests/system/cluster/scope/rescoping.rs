//! Correcting the scope of disks that exist.

use std::fs;

use fake_plugin::Quirk;

use super::*;

const MOVE: &str = "plugin move-records fake";

#[test]
fn disks_become_shared_one_member_at_a_time_under_their_mounts_and_work() {
    let Some(mut cluster) = pair("node") else {
        return;
    };
    let [first, second] = &cluster.members[..] else {
        unreachable!()
    };
    let volume = first.create("data");
    first.run("snapshot create nightly --disk data").ok();
    let published = first.run("disk publish data --holder app").ok();
    let file = format!("{}/file", published.text("path"));
    fs::write(&file, "kept").unwrap();
    second.create("theirs");
    // With the wrong scope, each member took the other's volumes for strangers.
    second.run(format!("untracked ignore {volume}")).ok();
    let refusal = second.run("disk publish data --holder app");
    assert_contains(refusal.refused("wrong_state"), &["lives on member node-0"]);

    reload_with_scope(&mut cluster, 0, "shared");
    let [first, second] = &cluster.members[..] else {
        unreachable!()
    };
    assert_eq!(repair(&wait_finding(first, "stranded")), MOVE);
    assert_contains(
        wait_finding(second, "scope_differs").text("detail"),
        &["node here, but shared on node-0"],
    );
    assert_eq!(
        amounts(&first.run(format!("{MOVE} --dry-run")).ok()),
        [1, 1, 0]
    );
    assert_eq!(first.run("disk show data").ok()["member"], "node-0");
    // This call is under way throughout the move.
    let held = Fault::on(Rpc::CreateSnapshot).times(1);
    cluster.plugin.inject(held.after(Step::hold("copy")));
    first.begin("snapshot create late --disk data --id late");
    cluster.plugin.wait_held("copy");
    let moved = first.run(MOVE).ok();
    assert_eq!(amounts(&moved), [1, 2, 1]);
    assert_eq!(moved["scope"], "shared");
    assert_eq!(amounts(&first.run(MOVE).ok()), [0; 3]);
    cluster.plugin.release("copy");
    wait_finished(second, "late");
    assert_eq!(cluster.plugin.calls(Rpc::CreateSnapshot).len(), 2);

    // The member that has yet to reload must not take the shared disks for its own.
    assert!(findings(&second.run("reconcile").json(), "stranded").is_empty());
    assert_contains(
        second.run(MOVE).refused("wrong_state"),
        &["shared on node-0"],
    );
    let theirs = first.run(format!("{MOVE} --from fake@node-1"));
    assert_contains(theirs.refused("wrong_state"), &["node on node-1"]);
    reload_with_scope(&mut cluster, 1, "shared");
    let first = &cluster.members[0];
    let moved = first.run(repair(&wait_finding(first, "stranded"))).ok();
    assert_eq!(amounts(&moved), [1, 0, 0]);
    cluster.members.iter().for_each(wait_no_findings);

    assert_eq!(fs::read_to_string(&file).unwrap(), "kept");
    assert_eq!(cluster.plugin.calls(Rpc::NodePublishVolume).len(), 1);
    first.run("disk unpublish data --holder app").ok();
    cluster.members[0].stop();
    let second = &cluster.members[1];
    let path = second.run("disk publish data --holder app").ok();
    let file = format!("{}/file", path.text("path"));
    assert_eq!(fs::read_to_string(file).unwrap(), "kept");
    second.run("snapshot destroy late --yes").ok();
    cluster.assert_settled(1, 2);
}

#[test]
fn the_disks_and_work_of_a_member_that_is_gone_can_be_shared_without_it() {
    let Some(mut cluster) = pair("node") else {
        return;
    };
    let first = &cluster.members[0];
    first.create("data");
    first.run("disk publish data --holder app").ok();
    start_unfinished_work(&cluster.plugin, first);
    cluster.members[0].stop();
    cluster.plugin.heal();
    let dead_node = Fault::on(Rpc::ControllerUnpublishVolume).quirk(Quirk::NoOrderChecks);
    cluster.plugin.inject(dead_node);
    let (second, take) = (&cluster.members[1], format!("{MOVE} --from fake@node-0"));
    second.run("disk detach data --member node-0 --yes").ok();
    assert_contains(second.run(&take).refused("wrong_state"), &["not shared"]);

    reload_with_scope(&mut cluster, 1, "shared");
    let second = &cluster.members[1];
    // Nothing says that it had the same storage, so it has to be named.
    assert_eq!(amounts(&second.run(MOVE).ok()), [0; 3]);
    assert_eq!(amounts(&second.run(&take).ok()), [2, 0, 2]);
    wait_finished(second, "pending");
    eventually("the disk to be detached", || {
        cluster.plugin.state().attachments.is_empty()
    });
    second.wait_for("disk publish data --holder app", |_| true);
    let volumes = second.run("disk list").ok().column("volume_id");
    eventually("the leftover to go", || cluster.plugin.volumes() == volumes);
}

#[test]
fn shared_disks_go_to_one_member_only_if_no_other_is_using_them() {
    let Some(mut cluster) = pair("shared") else {
        return;
    };
    for (member, disk) in cluster.members.iter().zip(["here", "there"]) {
        member.create(disk);
        member.run(format!("disk publish {disk} --holder app")).ok();
    }
    reload_with_scope(&mut cluster, 0, "node");
    let refusal = cluster.members[0].run(MOVE).refused("wrong_state");
    assert_contains(refusal, &["shared on node-1"]);
    reload_with_scope(&mut cluster, 1, "node");
    let [first, second] = &cluster.members[..] else {
        unreachable!()
    };
    assert_eq!(repair(&wait_finding(first, "stranded")), MOVE);
    let refusal = first.run(MOVE).refused("held");
    assert_contains(refusal, &["disk there", "node-1", "app"]);
    assert!(first.run("disk show here").ok().field("member").is_null());

    second.run("disk unpublish there --holder app").ok();
    second.begin("snapshot create nightly --disk there --id nightly");
    assert_eq!(amounts(&first.run(MOVE).ok()), [2, 1, 1]);
    wait_finished(second, "nightly");
    assert_eq!(
        cluster.caller(&cluster.plugin.calls(Rpc::CreateSnapshot)[0]),
        0
    );
    let elsewhere = second.run("disk publish there --holder app");
    assert_contains(elsewhere.refused("wrong_state"), &["node-0"]);
    first.run("disk unpublish here --holder app").ok();
    wait_no_findings(first);
    cluster.assert_settled(0, 2);
}

#[test]
fn shared_disks_do_not_go_to_one_member_under_anothers_call() {
    let Some(mut cluster) = pair("shared") else {
        return;
    };
    let [owner, ..] = held_create(&cluster, Fault::after);
    (0..2).for_each(|n| reload_with_scope(&mut cluster, n, "node"));
    let other = &cluster.members[1 - owner];
    assert_contains(
        other.run(MOVE).json().to_string(),
        &["busy", "CreateVolume"],
    );
    cluster.plugin.release("gate");
    wait_finished(other, "create");
    assert_eq!(amounts(&other.run(MOVE).ok()), [1, 0, 0]);
    cluster.assert_settled(owner, 1);
}

#[test]
fn a_move_that_would_put_two_records_on_one_volume_moves_nothing() {
    let Some(mut cluster) = pair("node") else {
        return;
    };
    let volume = cluster.members[0].create("data");
    cluster.members[0].create("another");
    let adopt = format!("disk adopt twin --volume-id {volume}");
    cluster.members[1].run(adopt).ok();
    (0..2).for_each(|n| reload_with_scope(&mut cluster, n, "shared"));
    let first = &cluster.members[0];
    let refusal = first.run(MOVE).refused("volume_taken");
    assert_contains(refusal, &[&volume, "disk data", "disk twin"]);
    assert_eq!(first.run("disk show another").ok()["member"], "node-0");

    first.run("disk forget twin --yes").ok();
    assert_eq!(amounts(&first.run(MOVE).ok()), [2, 0, 0]);
    wait_no_findings(first);
    first.run("disk destroy data --yes").ok();
    cluster.assert_settled(1, 1);
}
