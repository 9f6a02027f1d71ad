//! Relative sizes and `auto_expand`, judged by the plugin's volumes.

use super::*;

pub const GROWS: &str =
    "[profiles.grows]\nauto_expand = { at = '80%', by = '10MiB', up_to = '25MiB' }";

fn mebibytes(plugin: &Plugin, volume: &str) -> i64 {
    plugin.state().volume(volume).unwrap().capacity_bytes >> 20
}

/// A disk of 10 MiB that grows, with its volume and its path.
pub fn growing_disk(sidecar: &Sidecar) -> (String, PathBuf) {
    let created = sidecar
        .run("disk create data --size 10MiB --profile grows")
        .ok();
    (created.text("volume_id"), publish(sidecar, "data", "web"))
}

pub fn fill(path: &Path, mebibytes: usize) {
    fs::write(path.join("file"), vec![1; mebibytes * MIB]).unwrap();
}

/// Has it checked, and whatever that starts finished.
pub fn check(sidecar: &Sidecar) {
    let _ = sidecar.run("reconcile");
    sidecar.wait_for("op list --state pending", |it| it.items().is_empty());
}

#[test]
fn a_relative_size_is_added_once_for_each_id_whatever_becomes_of_the_answer() {
    let (plugin, mut sidecar) = started();
    let volume = sidecar.create("data");
    plugin.inject(
        Fault::on(Rpc::ControllerExpandVolume)
            .times(1)
            .after(Step::hold("grown")),
    );
    sidecar.begin("disk expand data --size +1GiB --id first");
    plugin.wait_held("grown");
    sidecar.begin("disk expand data --size +512MiB --id second");
    sidecar.restart();
    plugin.heal();
    sidecar.run("op wait second").ok();

    let again = sidecar.run_plain("disk expand data --size +512MiB --id second");
    assert_contains(again.stdout, &["size 2.5 GiB"]);
    sidecar.run("disk expand data --size +1GiB --id first").ok();
    assert_eq!(mebibytes(&plugin, &volume), 2560);
    sidecar
        .run("disk expand data --size 1GiB --id first")
        .refused("id_taken");
}

#[test]
fn it_grows_once_for_each_crossing_across_restarts_and_the_cap_is_a_finding() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure(GROWS).start();
    let (volume, path) = growing_disk(&sidecar);
    for (used, size) in [(7, 10), (9, 20), (15, 20), (17, 25), (24, 25)] {
        fill(&path, used);
        for _ in 0..2 {
            check(&sidecar);
            assert_eq!(mebibytes(&plugin, &volume), size, "with {used} MiB used");
            sidecar.restart();
        }
        assert_eq!(findings(&sidecar, "at_cap").len(), usize::from(size == 25));
    }
    let operations = sidecar.run("op list").ok().column("requested_by");
    assert_eq!(
        operations.iter().filter(|it| *it == "auto_expand").count(),
        2
    );

    sidecar
        .configure("profiles.grows.auto_expand = { by = '100%', up_to = '1GiB' }")
        .run("reload")
        .ok();
    check(&sidecar);
    assert_eq!(
        (
            mebibytes(&plugin, &volume),
            findings(&sidecar, "at_cap").len()
        ),
        (50, 0)
    );
}

#[test]
fn an_expansion_by_hand_ends_the_finding_of_the_cap() {
    let (_plugin, mut sidecar) = prepared();
    sidecar.configure(GROWS).start();
    let (_, path) = growing_disk(&sidecar);
    for used in [9, 17] {
        fill(&path, used);
        check(&sidecar);
    }
    assert_eq!(findings(&sidecar, "at_cap").len(), 1);
    sidecar.run("disk expand data --size +100MiB").ok();
    assert!(findings(&sidecar, "at_cap").is_empty());
}

#[test]
fn it_grows_unasked_long_before_the_next_regular_check() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure(GROWS).start();
    let (volume, path) = growing_disk(&sidecar);
    fill(&path, 9);
    eventually("the disk to grow", || mebibytes(&plugin, &volume) == 20);
}

#[test]
fn a_kill_at_any_step_still_grows_it_once() {
    for point in [
        "accepted",
        "after:ControllerExpandVolume",
        "committed:ControllerExpandVolume",
        "after:NodeExpandVolume",
    ] {
        let (plugin, mut sidecar) = prepared();
        sidecar.configure(GROWS).start();
        let (volume, path) = growing_disk(&sidecar);
        sidecar.stop();
        fill(&path, 9);
        sidecar.start_crashing_at(point);
        sidecar.wait_crashed();
        sidecar.start();
        check(&sidecar);
        check(&sidecar);
        assert_eq!(mebibytes(&plugin, &volume), 20, "{point}");
    }
}

#[test]
fn an_expansion_that_fails_is_a_finding_and_is_tried_again_for_the_same_size() {
    for rpc in [Rpc::ControllerExpandVolume, Rpc::NodeExpandVolume] {
        let (plugin, mut sidecar) = prepared();
        sidecar.configure(GROWS).start();
        let (volume, path) = growing_disk(&sidecar);
        plugin.inject(refuse(rpc, Code::OutOfRange).message("the pool is full"));
        fill(&path, 9);
        let found = eventually_some("the finding", || findings(&sidecar, "cannot_grow").pop());
        assert_contains(found.text("detail"), &["the pool is full"]);

        plugin.heal();
        eventually("the finding to go", || {
            findings(&sidecar, "cannot_grow").is_empty()
        });
        assert_eq!(mebibytes(&plugin, &volume), 20);
        assert_eq!(
            sidecar.run("disk show data").ok()["usage"].number("total_bytes"),
            20 << 20
        );
    }
}

#[test]
fn a_file_system_that_does_not_follow_stops_it_after_one_step() {
    let (plugin, mut sidecar) = prepared();
    set_quirks(&plugin, &[Quirk::GrowsLater]);
    sidecar.configure(GROWS).start();
    let (volume, path) = growing_disk(&sidecar);
    fill(&path, 9);
    let found = eventually_some("the finding", || findings(&sidecar, "cannot_grow").pop());
    assert_contains(found.text("detail"), &["its file system has not"]);
    check(&sidecar);
    assert_eq!(mebibytes(&plugin, &volume), 20);
}

#[test]
fn the_setting_is_refused_unless_it_is_plain() {
    let mut sidecar = World::new().sidecar("sidecar");
    let cases = [
        ("{ at = 80, by = '1GiB', up_to = '2GiB' }", "with its sign"),
        (
            "{ at = '0.8', by = '1GiB', up_to = '2GiB' }",
            "with its sign",
        ),
        ("{ at = '100%', by = '1GiB', up_to = '2GiB' }", "99%"),
        ("{ at = '80%', by = 10, up_to = '2GiB' }", "no unit"),
        ("{ at = '80%', by = '10%' }", "up_to is missing"),
        (
            "{ at = '80 %', by = '10%', up_to = '2GiB' }\nblock = true",
            "block device",
        ),
    ];
    for (setting, why) in cases {
        let line = format!("config check {}", sidecar.config_file().display());
        let checked = sidecar
            .configure(format!("[profiles.p]\nauto_expand = {setting}"))
            .run(line);
        assert_contains(checked.error(2, "invalid_argument"), &["auto_expand", why]);
        sidecar.unset("profiles.p");
    }
}
