//! Paths and holders in a cluster.

use super::*;

const NEVER: &str = "10m";

#[test]
fn an_unpublish_leaves_another_live_members_hold_alone_unless_it_is_named() {
    let Some(cluster) = Cluster::started(NEVER) else {
        return;
    };
    let (_, path) = in_service(&cluster.members[0], "");
    let elsewhere = cluster.members[1].run("disk unpublish data --holder web");
    assert_contains(elsewhere.refused("held"), &["--member node-0"]);
    let wrong = unpublish(&cluster.members[1], "data", "web --member node-2");
    assert_contains(wrong.text("message"), &["web on member node-0"]);
    assert!(holds_data(&path));

    unpublish(&cluster.members[1], "data", "web --member node-0");
    assert_eq!(cluster.plugin.state().attachments, []);
}

#[test]
fn a_holder_whose_mount_stands_gets_its_path_while_the_database_is_down() {
    let Some(mut cluster) = Cluster::started("4s").filter(|_| need_root()) else {
        return;
    };
    let member = &cluster.members[0];
    let (_, path) = in_service(member, "");
    publish(member, "data", "joined");
    publish(member, "data", "left");
    unpublish(member, "data", "left");
    let lost = member.create("lost");
    publish(member, "lost", "web");
    cluster.database.crash();
    cluster.plugin.control().lose_mounts(&lost, None).unwrap();

    let ask = |cluster: &Cluster| {
        let member = &cluster.members[0];
        for holder in ["web", "joined"] {
            let said = member.run_plain(format!("disk publish data --holder {holder}"));
            assert_eq!(
                said.stdout,
                format!("{}\n", path.display()),
                "{}",
                said.stderr
            );
        }
        let unsafe_ones = [
            "data --holder left",
            "data --holder new",
            "data --holder web --read-only",
            "lost --holder web",
        ];
        let asked = unsafe_ones.map(|it| member.spawn(format!("disk publish {it} --timeout 1s")));
        for asked in asked {
            asked.wait().exits(3);
        }
    };
    ask(&cluster);
    cluster.members[0].kill();
    cluster.members[0].launch();
    ask(&cluster);
}

#[test]
fn every_node_that_has_a_disk_mounted_follows_its_expansion() {
    let Some(mut cluster) = Cluster::prepared(3, NEVER) else {
        return;
    };
    for member in &mut cluster.members {
        member.configure("profiles.many.access_mode = 'multi-node-multi-writer'");
    }
    cluster.start();
    cluster.members[0].create("data --profile many");
    for member in &cluster.members {
        publish(member, "data", "web");
    }
    cluster.members[2].stop();
    let grown = |cluster: &Cluster| {
        let calls = cluster.plugin.calls(Rpc::NodeExpandVolume);
        let mut callers: Vec<_> = calls.iter().map(|call| cluster.caller(call)).collect();
        callers.sort();
        callers
    };
    let ended = cluster.members[1].run("disk expand data --size 2GiB").ok();
    assert_contains(ended.text("message"), &["node-2 will follow"]);
    assert_eq!(grown(&cluster), [0, 1]);
    cluster.members[2].start();
    eventually("the third to follow", || grown(&cluster) == [0, 1, 2]);
}
