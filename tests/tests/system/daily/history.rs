//! Labels, who asked, and `events`.

use super::*;

#[test]
fn labels_are_set_changed_and_filtered_and_never_reach_the_plugin() {
    let (plugin, mut sidecar) = started();
    sidecar.create("a --label team=web --label tier=gold");
    sidecar.create("b --label team=web");
    sidecar.run("disk label b tier=silver note=a=b").ok();
    sidecar.run("disk label a tier- --remove absent").ok();
    sidecar.restart();

    let labels = |disk: &str| sidecar.run(format!("disk show {disk}")).ok()["labels"].to_string();
    assert_eq!(labels("a"), r#"{"team":"web"}"#);
    assert_eq!(
        labels("b"),
        r#"{"note":"a=b","team":"web","tier":"silver"}"#
    );
    let named = |filter: &str| {
        sidecar
            .run(format!("disk list {filter}"))
            .ok()
            .column("name")
    };
    assert_eq!(named("--label team=web"), ["a", "b"]);
    assert_eq!(named("--label team=web --label tier=silver"), ["b"]);
    assert!(named("--label team=we").is_empty());
    for bad in [
        "label a tier",
        "label a é=1",
        "label a x=1 x-",
        "create c --size 1GiB --label .x=1",
    ] {
        sidecar
            .run(format!("disk {bad}"))
            .error(2, "invalid_argument");
    }
    assert!(
        plugin
            .calls(Rpc::CreateVolume)
            .iter()
            .all(|it| !it.request.contains("team"))
    );
}

#[test]
fn a_disks_history_has_what_became_of_its_snapshots() {
    let (_plugin, sidecar) = started();
    sidecar.create("data");
    sidecar.run("snapshot create nightly --disk data").ok();
    sidecar.run("snapshot destroy nightly").ok();
    assert_contains(
        &events(&sidecar, "--disk data", "operation")[2],
        &["destroy snapshot nightly"],
    );
}

#[test]
fn the_history_says_who_destroyed_a_disk_after_it_has_gone() {
    let (_plugin, mut sidecar) = started();
    let me = sidecar.world().shell("id -un", &[""]);
    sidecar.create("data");
    sidecar.create("data2");
    let destroyed = sidecar.run("disk destroy data").ok();
    assert_eq!(destroyed.text("requested_by"), me);
    sidecar.restart();

    let history = sidecar.run("events --disk data --since 1h").ok();
    let [created, gone] = history.items() else {
        panic!("{history:#}")
    };
    assert_contains(
        created.text("message"),
        &["create disk data of 1GiB", "finished"],
    );
    assert_eq!(
        gone.text("message"),
        format!("{me} asked to destroy disk data, and it finished")
    );
    assert_eq!(
        [gone.text("kind"), gone.text("disk"), gone.text("operation")],
        ["operation".to_owned(), "data".into(), destroyed.text("id")]
    );
    let since = sidecar
        .run(format!("events --since {}", gone.text("time")))
        .ok();
    assert_eq!(since.items(), std::slice::from_ref(gone));
}

#[test]
fn findings_and_plugin_restarts_are_events_once() {
    let world = World::new();
    let (mut plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
    sidecar.supervise(&plugin).start();
    let volume = sidecar.create("data");
    plugin.control().remove(&volume).unwrap();
    sidecar.run("reconcile").exits(3);
    sidecar.run("reconcile").exits(3);
    plugin.control().restore(&volume).unwrap();
    sidecar.run("reconcile").ok();
    let found = events(&sidecar, "--disk data", "finding");
    assert!(
        matches!(&found[..], [a, b] if a.ends_with("is missing") && b.ends_with("no longer missing")),
        "{found:?}"
    );

    plugin.kill();
    eventually("the restart", || {
        !events(&sidecar, "", "plugin_up").is_empty()
    });
    sidecar.run("plugin restart fake").ok();
    eventually("both restarts", || {
        events(&sidecar, "", "plugin_restart").len() == 2
    });
    assert_contains(
        events(&sidecar, "", "plugin_restart").join("\n"),
        &["was restarted, since", "restarted plugin fake"],
    );
}

#[test]
fn following_gives_each_event_once_across_a_restart() {
    let (_plugin, mut sidecar) = started();
    sidecar.create("d0");
    let follower = sidecar.spawn("events --follow");
    for nth in 1..4 {
        eventually("the event", || follower.stdout().lines().count() >= nth);
        sidecar.restart();
        sidecar.create(format!("d{nth}"));
    }
    eventually("the last event", || follower.stdout().contains("disk d3"));
    let disks = Vec::from_iter(
        follower
            .stdout()
            .lines()
            .map(|it| serde_json::from_str::<Value>(it).unwrap().text("disk")),
    );
    assert_eq!(disks, ["d0", "d1", "d2", "d3"]);
}

#[test]
fn the_history_is_kept_for_the_retention() {
    let (_plugin, mut sidecar) = prepared();
    sidecar.configure("retention = '1s'").start();
    sidecar.create("data");
    sidecar.wait_for("events", |it| it.items().is_empty());
    sidecar.run("disk label data a=b").ok();
    assert_eq!(sidecar.run("disk list").ok().items().len(), 1);
}
