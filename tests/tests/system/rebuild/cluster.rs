//! A cluster whose database is lost or restored.

use super::*;
use crate::using::*;

#[test]
fn one_member_recovers_for_all_and_none_deletes_under_anothers_mount() {
    let Some(mut cluster) = Cluster::prepared(2, "10s") else {
        return;
    };
    cluster.start();
    let [a, b] = &mut cluster.members[..] else {
        panic!()
    };
    a.create("ours");
    b.create("theirs");
    b.create("destroyed");
    a.run("disk destroy destroyed").ok();
    b.run("snapshot create nightly --disk ours").ok();
    let path = publish(b, "theirs", "db");
    write(&path).unwrap();
    let before = a.run("disk list").ok().column("volume_id");
    for member in [&mut *a, &mut *b] {
        wait_inventory(member, &["disk/ours", "disk/theirs", "snapshot/nightly"]);
    }
    cluster.members.iter_mut().for_each(Sidecar::stop);
    cluster
        .database
        .sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public");

    // One that has nothing of its own to go by waits with the others.
    fs::remove_dir_all(inventory_dir(&cluster.members[1])).unwrap();
    cluster.start();
    let [a, b] = &cluster.members[..] else {
        panic!()
    };
    assert_creates_wait(a, "ours");
    assert_creates_wait(b, "ours");
    let report = a.run("recover --yes").ok();
    assert_eq!(
        results(&report),
        ["nightly=recovered", "ours=recovered", "theirs=recovered"]
    );
    assert_eq!(b.run("disk list").ok().column("volume_id"), before);
    wait_inventory(b, &["disk/ours", "disk/theirs", "snapshot/nightly"]);
    b.wait_for("disk create new --size 1GiB", |_| true);

    eventually("the other's mount to be known", || {
        (a.run("disk destroy theirs --dry-run").to_string()).contains("is mounted under")
    });
    assert_contains(a.run("disk destroy theirs").refused("held"), &["node-1"]);
    let second_node = a.run("disk publish theirs --holder other");
    assert_contains(second_node.refused("held"), &["node-1"]);
    assert_eq!(results(&b.run("recover --yes").ok()), ["theirs=taken_over"]);
    assert!(holds_data(&path));
    unpublish(b, "theirs", "db");
    a.wait_for("disk destroy theirs", |_| true);
}

#[test]
fn nothing_is_deleted_until_every_member_has_said_what_it_has_mounted() {
    for is_restored in [true, false] {
        let Some(mut cluster) = Cluster::prepared(3, "10s") else {
            return;
        };
        cluster.start();
        cluster.members[0].create("mounted");
        cluster.members[0].create("idle");
        // In ordinary running, a member that is away holds nothing up.
        cluster.members[2].stop();
        cluster.members[0].create("ordinary");
        cluster.members[0].run("disk destroy ordinary").ok();
        let dump = match is_restored {
            true => cluster.database.dump(),
            false => String::new(),
        };
        let path = publish(&cluster.members[1], "mounted", "db");
        write(&path).unwrap();
        wait_inventory(&cluster.members[0], &["disk/idle", "disk/mounted"]);
        cluster.members[..2].iter_mut().for_each(Sidecar::stop);
        let clean = "DROP SCHEMA public CASCADE; CREATE SCHEMA public;";
        cluster.database.sql(&format!("{clean} {dump}"));

        let [a, b, removed] = &mut cluster.members[..] else {
            panic!()
        };
        a.start();
        a.run("recover --yes").ok();
        a.run("plugin resume fake").ok();
        let refusal = a.run("disk destroy mounted").refused("held");
        assert_contains(refusal, &["node-1, node-2", "diskward cluster remove"]);
        a.run("cluster remove node-2").ok();
        a.run("disk destroy idle").refused("held");
        b.start();
        a.wait_for("disk destroy idle", |_| true);
        a.run("disk destroy mounted").refused("held");
        assert!(holds_data(&path));

        if !is_restored {
            removed.start();
            assert!(removed.run("plugin list").ok()[0]["paused"].is_null());
        }
    }
}
