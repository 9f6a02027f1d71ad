//! Members that die, freeze or are cut off, and a database that goes away.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use fake_plugin::Code;

use super::*;
use crate::observing::{scrape, value};

#[test]
fn a_killed_members_create_is_finished_by_another_under_the_same_name() {
    let Some(mut cluster) = Cluster::prepared(3, LEASE) else {
        return;
    };
    let ports = [(); 3].map(|()| free_port());
    for (member, port) in cluster.members.iter_mut().zip(ports) {
        member.configure(format!("metrics_listen = '127.0.0.1:{port}'"));
    }
    cluster.start();
    let [owner, other, third] = held_create(&cluster, Fault::after);
    let waiting = cluster.members[other].spawn("op wait create");
    let total = |series| {
        [other, third]
            .map(|n| value(&scrape(ports[n]), series))
            .iter()
            .sum::<f64>()
    };
    let ring_changes = total("ring_changes_total");

    cluster.members[owner].kill();
    wait_taken_over(&cluster, owner);
    cluster.plugin.release("gate");
    assert_eq!(
        cluster.plugin.volumes(),
        [waiting.wait().ok().text("volume_id")]
    );
    assert_eq!(
        cluster.wait_state(third, owner, "unreachable")["share"],
        0.0
    );
    assert!(total("takeovers_total") >= 1.0 && total("ring_changes_total") > ring_changes);

    cluster.members[owner].start();
    cluster.wait_whole();
    cluster.assert_settled(owner, 1);
}

#[test]
fn a_dead_members_leftover_and_reconciliation_are_taken_over() {
    let Some(mut cluster) = Cluster::prepared(3, LEASE) else {
        return;
    };
    for member in &mut cluster.members {
        member.configure("reconcile_interval = '200ms'");
    }
    cluster.start();
    let [owner, other, third] = held_create(&cluster, Fault::after);
    cluster.members[other].wait_for("op cancel create", |it| it["state"] == "cancelled");
    cluster.members[other].wait_for("leftover list", |list| list.items().len() == 1);

    // Whichever of them owns the leftover or reconciles, one survivor must come to do both.
    let listings = || cluster.plugin.calls(Rpc::ListVolumes);
    let reconciler = eventually_some("ten rounds in a row by one member", || {
        let callers: Vec<_> = listings().iter().map(|call| cluster.caller(call)).collect();
        let last = callers.last_chunk::<10>()?;
        last.iter().all(|it| *it == last[0]).then_some(last[0])
    });
    let survivor = if reconciler == other { third } else { other };
    for dead in [owner, other + third - survivor] {
        cluster.members[dead].kill();
    }
    let before = cluster.plugin.calls(Rpc::ListVolumes).len();
    cluster.plugin.release("gate");
    cluster.assert_settled(survivor, 0);
    eventually("the survivor to reconcile", || {
        let rounds = cluster.plugin.calls(Rpc::ListVolumes);
        rounds[before..]
            .iter()
            .any(|call| cluster.caller(call) == survivor)
    });
}

#[test]
fn a_clean_shutdown_hands_over_without_waiting_for_the_lease() {
    let Some(mut cluster) = Cluster::started(NEVER) else {
        return;
    };
    let [owner, other, _] = held_create(&cluster, Fault::after);
    cluster.members[owner].stop();
    wait_taken_over(&cluster, owner);
    cluster.plugin.release("gate");
    wait_finished(&cluster.members[other], "create");
    cluster.wait_state(other, owner, "left");
    cluster.assert_settled(other, 1);
}

#[test]
fn a_frozen_member_commits_nothing_stale_when_it_wakes() {
    let Some(mut cluster) = Cluster::prepared(3, LEASE) else {
        return;
    };
    let ports = [(); 3].map(|()| free_port());
    for (member, port) in cluster.members.iter_mut().zip(ports) {
        member.configure(format!("metrics_listen = '127.0.0.1:{port}'"));
    }
    cluster.start();
    // It will wake to a refusal, which would fail the operation.
    let [owner, other, _] = held_create(&cluster, |fault, hold| {
        fault
            .on_arrival(hold)
            .before(Step::Fail(Code::InvalidArgument))
    });
    cluster.members[owner].signal(Signal::STOP);
    let finished = wait_finished(&cluster.members[other], "create");
    let before = cluster.wait_state(other, owner, "unreachable");
    cluster.plugin.release("gate");
    cluster.members[owner].signal(Signal::CONT);

    let after = cluster.wait_state(other, owner, "active");
    assert!(after.number("incarnation") > before.number("incarnation"));
    let now = cluster.members[owner].wait_for("op show create", |it| {
        it["history"].to_string().contains("losing its lease")
    });
    for key in ["state", "volume_id", "last_error", "ended_at"] {
        assert_eq!(now.field(key), finished.field(key));
    }
    assert!(value(&scrape(ports[owner]), "fenced_writes_total") >= 1.0);
    cluster.assert_settled(owner, 1);
}

#[test]
fn a_frozen_members_create_that_lands_after_the_delete_becomes_a_leftover() {
    let Some(mut cluster) = Cluster::started(LEASE) else {
        return;
    };
    let [owner, other, _] = held_create(&cluster, Fault::on_arrival);
    cluster.members[owner].signal(Signal::STOP);
    wait_finished(&cluster.members[other], "create");
    cluster.members[other].run("disk destroy data --yes").ok();
    // Even the final leftover has come and gone.
    eventually("all work to end", || {
        cluster.database.sql("SELECT count(*) FROM intents") == "0"
    });

    cluster.plugin.release("gate");
    eventually("the late create to land", || {
        cluster.plugin.volumes().len() == 1
    });
    cluster.members[owner].signal(Signal::CONT);
    cluster.assert_settled(other, 0);
}

#[test]
fn a_member_that_is_cut_off_stops_calling_and_says_not_now() {
    let Some(cluster) = Cluster::started(LEASE) else {
        return;
    };
    let [owner, other, _] = held_create(&cluster, Fault::after);
    cluster.cables[owner].cut();
    wait_taken_over(&cluster, owner);
    let calls = cluster.plugin.calls(Rpc::CreateVolume);
    assert!(
        calls[0].abandoned && calls.iter().all(|call| call.overlap <= 1),
        "{calls:#?}"
    );

    let late = "disk create late --size 1GiB --id late";
    assert_contains(
        cluster.members[owner]
            .run(late)
            .error(3, "ledger_unavailable"),
        &["lease"],
    );
    assert_contains(
        cluster.members[owner]
            .run("status")
            .json()
            .text("not_ready"),
        &["lease"],
    );
    cluster.plugin.release("gate");
    wait_finished(&cluster.members[other], "create");

    cluster.cables[owner].mend();
    cluster.wait_whole();
    cluster.members[owner].run(late).ok();
    cluster.assert_settled(owner, 2);
}

#[test]
fn a_database_crash_loses_nothing_and_nobody_is_declared_dead() {
    let Some(mut cluster) = Cluster::started("8s") else {
        return;
    };
    let [owner, other, _] = held_create(&cluster, Fault::after);
    let incarnations = |cluster: &Cluster| -> Vec<_> {
        (0..3)
            .map(|n| cluster.wait_state(n, n, "active").number("incarnation"))
            .collect()
    };
    let before = incarnations(&cluster);

    cluster.database.crash();
    cluster.plugin.release("gate");
    for member in &cluster.members {
        member.wait_for("status", |status| {
            status["not_ready"].to_string().contains("could not renew")
        });
    }
    let refusal = cluster.members[other].run("disk create late --size 1GiB");
    assert_contains(refusal.error(3, "ledger_unavailable"), &["postgresql://"]);

    // One member is back before the others, and finds their leases expired.
    cluster.cables[owner].cut();
    cluster.database.start();
    cluster.wait_member(other, owner, |it| it.number("lease_age_ms") > 8000);
    cluster.cables[owner].mend();
    wait_finished(&cluster.members[other], "create");
    cluster.wait_whole();
    assert_eq!(incarnations(&cluster), before);
    cluster.assert_settled(owner, 1);
}

#[test]
fn members_that_join_and_die_under_load_leave_one_volume_for_each_disk() {
    let Some(mut cluster) = Cluster::prepared(3, LEASE) else {
        return;
    };
    let flaky = Fault::on(Rpc::CreateVolume).probability(0.3, 1);
    cluster
        .plugin
        .inject(flaky.after(Step::Fail(Code::Unavailable)));
    let (
        Cluster {
            members, plugin, ..
        },
        enough,
    ) = (&mut cluster, AtomicBool::new(false));
    let (first, rest) = members.split_first_mut().unwrap();
    first.start();
    let disks = thread::scope(|scope| {
        let load = |lane| {
            let (first, enough) = (&*first, &enough);
            scope.spawn(move || {
                let more = |n: &usize| *n < 500 && !enough.load(Ordering::Relaxed);
                let create =
                    |n| format!("disk create d{lane}-{n} --size 1GiB --id {lane}-{n} --no-wait");
                let accepted = (0..)
                    .take_while(more)
                    .map(|n| first.wait_for(create(n), |_| true));
                accepted
                    .filter(|operation| operation["state"] != "failed")
                    .count()
            })
        };
        let lanes = [0, 1].map(load);
        for (member, name) in rest.iter_mut().zip(["node-1", "node-2"]) {
            member.start();
            eventually("the new member to get a share", || {
                plugin
                    .calls(Rpc::CreateVolume)
                    .iter()
                    .filter(|call| call.node == name)
                    .count()
                    >= 5
            });
        }
        rest[0].restart();
        rest[1].kill();
        enough.store(true, Ordering::Relaxed);
        lanes.map(|lane| lane.join().unwrap()).iter().sum()
    });
    cluster.assert_settled(1, disks);
    let ready = cluster.members[0].wait_for("disk list --state ready", |_| true);
    assert_eq!(ready.items().len(), disks);
}

/// Both survivors have seen `node-0`'s lease overdue, and have yet to write that.
fn about_to_mark(cluster: &mut Cluster, silence: fn(&mut Sidecar)) -> impl Fn() + use<> {
    let world = cluster.members[0].world().clone();
    let holds = [1, 2].map(|n| world.path(Cluster::name(n)).join("overdue"));
    for (member, hold) in cluster.members[1..].iter_mut().zip(&holds) {
        member.env("DISKWARD_HOLDS", hold.parent().unwrap().to_str().unwrap());
        fs::write(hold, "").unwrap();
    }
    cluster.start();
    silence(&mut cluster.members[0]);
    for hold in &holds {
        eventually("the lease to be seen overdue", || {
            fs::metadata(hold).unwrap().len() > 0
        });
    }
    move || holds.iter().for_each(|hold| fs::remove_file(hold).unwrap())
}

#[test]
fn a_return_that_commits_before_the_mark_leaves_the_member_active() {
    type Change = fn(&mut Sidecar);
    let renews: [Change; 2] = [|it| it.signal(Signal::STOP), |it| it.signal(Signal::CONT)];
    for [silence, revive] in [renews, [Sidecar::kill, Sidecar::start]] {
        let Some(mut cluster) = Cluster::prepared(3, LEASE) else {
            return;
        };
        let mark = about_to_mark(&mut cluster, silence);
        revive(&mut cluster.members[0]);
        let back = cluster.wait_member(1, 0, |it| it.number("lease_age_ms") < 2000);
        mark();
        for marker in &cluster.members[1..] {
            eventually("the mark to be dropped", || {
                marker.log().contains("but has changed since")
            });
        }
        assert_eq!(
            cluster.wait_state(1, 0, "active")["incarnation"],
            back["incarnation"]
        );
        cluster.members[0].create("data");
        cluster.assert_settled(0, 1);
    }
}

#[test]
fn a_return_that_commits_after_the_mark_joins_again() {
    let Some(mut cluster) = Cluster::prepared(3, LEASE) else {
        return;
    };
    let mark = about_to_mark(&mut cluster, |it| it.signal(Signal::STOP));
    mark();
    let marked = cluster.wait_state(1, 0, "unreachable");
    cluster.members[0].signal(Signal::CONT);
    let back = cluster.wait_state(1, 0, "active");
    assert!(back.number("incarnation") > marked.number("incarnation"));
    cluster.wait_whole();
    cluster.members[0].create("data");
    cluster.assert_settled(0, 1);
}
