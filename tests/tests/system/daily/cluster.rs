//! The same, across members.

use super::{growing::*, *};

#[test]
fn any_member_shows_a_disk_and_its_history_and_says_when_its_member_is_dead() {
    let (Some(mut cluster), true) = (Cluster::prepared(2, "2s"), need_root()) else {
        return;
    };
    let port = free_port();
    cluster.members[1].configure(format!("metrics_listen = '127.0.0.1:{port}'"));
    cluster.start();
    let follower = cluster.members[1].spawn("events --follow --disk data");
    cluster.members[0].create("data --label team=web");
    fill(&publish_at(&cluster.members[0], "data", "web", "srv"), 100);
    cluster.members[0].run("reconcile").ok();

    let other = &cluster.members[1];
    assert_eq!(
        other.run("disk list --label team=web").ok()[0]["usage"].number("used_bytes"),
        100 << 20
    );
    assert_contains(other.run_plain("disk list").stdout, &["10%", "node-0"]);
    eventually("the other member's events", || {
        follower.stdout().contains("publish disk data")
    });
    assert_eq!(
        other.run("disk expand data --size +1GiB --dry-run").ok()["member"],
        "node-0"
    );

    cluster.members[0].kill();
    cluster.wait_state(1, 0, "unreachable");
    let other = &cluster.members[1];
    let hold = &other.run("disk list").ok()[0]["holds"][0];
    assert!(
        hold["state"] == "unreachable" && hold.field("path").is_null(),
        "{hold}"
    );
    assert_contains(other.run_plain("disk list").stdout, &["web(unreachable)"]);
    assert_contains(
        other.run_plain("status --check").stdout,
        &["degraded", "node-0 is unreachable"],
    );
    assert_eq!(value(&scrape(port), r#"members{state="unreachable"}"#), 1.0);

    // It takes its stale mounts down, the holder's directory among them.
    other
        .run("disk detach data --member node-0 --force --yes")
        .ok();
    cluster.members[0].start();
    eventually("the eviction", || {
        cluster.members[0].world().mounts().is_empty()
    });
    assert!(!cluster.members[0].world().path("srv").exists());
}

#[test]
fn members_that_share_a_disk_grow_it_once() {
    let Some(mut cluster) = Cluster::prepared(2, "10s") else {
        return;
    };
    for member in &mut cluster.members {
        member
            .configure(GROWS)
            .configure(OFTEN)
            .configure("profiles.grows.access_mode = 'multi-node-multi-writer'");
    }
    cluster.start();
    let (volume, path) = growing_disk(&cluster.members[0]);
    publish(&cluster.members[1], "data", "web");
    fill(&path, 9);
    for member in &cluster.members {
        member.wait_for("disk show data", |it| {
            it["usage"]["total_bytes"] == 20 << 20
        });
        check(member);
    }
    assert_eq!(
        cluster
            .plugin
            .state()
            .volume(&volume)
            .unwrap()
            .capacity_bytes,
        20 << 20
    );
}

#[test]
fn what_cannot_be_read_is_unknown_and_not_zero() {
    let Some(mut cluster) = Cluster::prepared(1, "2s") else {
        return;
    };
    cluster.start();
    cluster.cables[0].cut();
    let status = cluster.members[0].wait_for("status", |it| it["health"] == "unknown");
    assert!(
        status["plugins"][0].field("findings").is_null(),
        "{status:#}"
    );
    let shown = cluster.members[0].run_plain("status");
    assert_eq!(
        (shown.code(), shown.stdout.matches("unknown").count() >= 4),
        (Some(3), true),
        "{shown}"
    );
}
