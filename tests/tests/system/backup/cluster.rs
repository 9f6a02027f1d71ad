//! A cluster's ledger is restored with PostgreSQL's own means.

use std::fs;

use diskward_tests::harness::*;
use fake_plugin::Rpc;

/// Two members, with a destroy of `data` that waits for the plugin to come back.
fn with_pending_destroy() -> Option<Cluster> {
    let mut cluster = Cluster::prepared(2, "4s")?;
    cluster.start();
    cluster.members[0].create("data");
    cluster.plugin.kill();
    for (asked, about) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        cluster.wait_member(asked, about, |it| it["plugins"].items().is_empty());
    }
    cluster.members[0].wait_for("disk destroy data --id stale --no-wait", |_| true);
    Some(cluster)
}

fn cancel(cluster: &Cluster) {
    cluster.members[0].wait_for("op cancel stale", |it| it["state"] == "cancelled");
}

fn paused(member: &Sidecar) -> Value {
    member.wait_for("plugin list", |_| true)[0]["paused"].clone()
}

/// Copies the stopped server's files, as a base backup would have them.
fn copy_files(cluster: &Cluster) {
    let world = cluster.members[0].world();
    let mut copy = world.command("cp");
    copy.arg("-a").arg(cluster.database.dir()).arg("base");
    assert!(world.spawn(&mut copy).wait().status.success());
}

fn restore_files(cluster: &mut Cluster) {
    cluster.database.crash();
    fs::remove_dir_all(cluster.database.dir()).unwrap();
    let base = cluster.members[0].world().path("base");
    fs::rename(base, cluster.database.dir()).unwrap();
}

/// Starts the server on a new timeline, as a promotion and a point-in-time recovery both do.
fn promote(database: &mut Database) {
    for (name, text) in [
        ("recovery.signal", ""),
        (
            "postgresql.auto.conf",
            "restore_command = 'false'\nhot_standby = off",
        ),
    ] {
        fs::write(database.dir().join(name), text).unwrap();
        database.give(&database.dir().join(name));
    }
    database.start();
    let timeline = "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)::int";
    eventually("the recovery to end", || {
        !database.dir().join("recovery.signal").exists()
    });
    assert_eq!(database.sql(timeline), "2");
}

#[track_caller]
fn assert_held_back(cluster: &Cluster, member: usize) {
    let member = &cluster.members[member];
    member.wait_for("plugin list", |list| {
        list[0]["paused"].to_string().contains("restored")
    });
    member.wait_for("disk forget data --yes --id forget", |_| true);
    member.wait_for("plugin resume fake", |_| true);
    let volume = cluster.plugin.volumes().remove(0);
    member.wait_for(
        format!("disk adopt data --volume-id {volume} --id adopt"),
        |_| true,
    );
    assert!(cluster.plugin.calls(Rpc::DeleteVolume).is_empty());
}

#[test]
fn a_restored_dump_is_paused_once_even_by_a_member_with_a_new_state_directory() {
    let Some(mut cluster) = with_pending_destroy() else {
        return;
    };
    let dump = cluster.database.dump();
    cancel(&cluster);
    cluster.members.iter_mut().for_each(Sidecar::stop);
    let clean = "DROP SCHEMA public CASCADE; CREATE SCHEMA public;";
    cluster.database.sql(&format!("{clean} {dump}"));
    fs::remove_dir_all(cluster.members[0].state_dir()).unwrap();

    cluster.plugin.start();
    cluster.members[0].start();
    assert_held_back(&cluster, 0);
    cluster.members[1].start();
    assert!(paused(&cluster.members[1]).is_null());
    cluster.assert_settled(1, 1);
}

#[test]
fn restored_files_are_paused_whether_the_members_were_stopped_or_not() {
    for stopped in [true, false] {
        let Some(mut cluster) = with_pending_destroy() else {
            return;
        };
        cluster.database.crash();
        copy_files(&cluster);
        cluster.database.start();
        cancel(&cluster);
        // This member has done no work since, but has been there for a while.
        let mark = cluster.members[1].state_dir().join("member-node-1.mark");
        for _ in 0..2 {
            let before = fs::read(&mark).unwrap();
            eventually("a commit", || fs::read(&mark).unwrap() != before);
        }
        cluster.members[0].kill();
        if stopped {
            cluster.members[1].kill();
        }
        restore_files(&mut cluster);
        cluster.plugin.start();
        promote(&mut cluster.database);
        if stopped {
            cluster.members[1].start();
        }
        assert_held_back(&cluster, 1);
        cluster.members[0].start();
        assert!(paused(&cluster.members[0]).is_null());
        cluster.assert_settled(0, 1);
    }
}

#[test]
fn a_restart_a_vacuum_or_a_promotion_that_loses_nothing_pauses_nothing() {
    let Some(mut cluster) = Cluster::prepared(2, "4s") else {
        return;
    };
    cluster.start();
    cluster.members[0].create("first");
    cluster.members[0].kill();
    cluster.database.sql("VACUUM (FULL, FREEZE) formats");
    cluster.database.crash();
    promote(&mut cluster.database);
    cluster.members[0].start();
    for (member, name) in cluster.members.iter().zip(["second", "third"]) {
        let create = format!("disk create {name} --size 1GiB --id {name} --no-wait");
        member.wait_for(create, |_| true);
        assert!(paused(member).is_null());
    }
    cluster.assert_settled(0, 3);
}
