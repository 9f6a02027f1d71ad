//! When reconciliation runs, and how it copes with listings that race or mislead.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use diskward_tests::harness::*;
use fake_plugin::{Capability, Code, Fault, Quirk, Rpc, Step};

fn on_list() -> Fault {
    Fault::on(Rpc::ListVolumes)
}

fn wait_for_findings(sidecar: &Sidecar, count: u64) {
    sidecar.wait_for("status", |status| status["plugins"][0]["findings"] == count);
}

fn wait_for_first_round(sidecar: &Sidecar) {
    sidecar.wait_for("status", |status| {
        status["plugins"][0]["reconciled"].is_object()
    });
}

#[test]
fn it_runs_at_start_up_and_after_a_reconnection() {
    let (mut plugin, mut sidecar) = prepared();
    plugin.control().seed("early-", 1, 1 << 20).unwrap();
    sidecar.start();
    wait_for_findings(&sidecar, 1);
    plugin.control().seed("late-", 1, 1 << 20).unwrap();
    plugin.restart();
    wait_for_findings(&sidecar, 2);
}

#[test]
fn failed_rounds_do_not_end_the_schedule() {
    let (plugin, mut sidecar) = prepared();
    plugin.inject(on_list().times(3).before(Step::Fail(Code::Internal)));
    plugin.control().seed("stranger-", 1, 1 << 20).unwrap();
    sidecar.configure("reconcile_interval = '50ms'").start();
    wait_for_findings(&sidecar, 1);
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
}

#[test]
fn no_quirk_of_listing_makes_a_disk_missing_or_a_listing_falsely_complete() {
    let (plugin, sidecar) = started();
    let volumes = ["a", "b", "c", "d", "e"].map(|name| sidecar.create(name));
    let paged = || on_list().quirk(Quirk::PageSize(2));
    let cases = [
        (paged(), "complete"),
        (paged().quirk(Quirk::RepeatEntries), "complete"),
        (paged().quirk(Quirk::NoToken), "incomplete"),
        (
            on_list().quirk(Quirk::Omit(volumes[0].clone())),
            "incomplete",
        ),
        (on_list().quirk(Quirk::Pad(20 << 20)), "complete"),
        (paged().quirk(Quirk::RejectTokens), "incomplete"),
        (paged().quirk(Quirk::LoopTokens), "incomplete"),
        (on_list().quirk(Quirk::Garble), "incomplete"),
        (on_list().before(Step::Fail(Code::Internal)), "incomplete"),
        (
            on_list().before(Step::Fail(Code::Unimplemented)),
            "unsupported",
        ),
    ];
    for (fault, listing) in cases {
        plugin.heal();
        plugin.inject(fault.clone());
        let exit = if listing == "incomplete" { 3 } else { 0 };
        let report = sidecar.run("reconcile").exits(exit);
        assert_eq!(report["plugins"].column("listing"), [listing], "{fault:?}");
        assert!(
            report["findings"].items().is_empty(),
            "{fault:?}: {report:#}"
        );
    }
    assert_eq!(
        sidecar.run("disk list --state ready").ok().items().len(),
        volumes.len()
    );
}

#[test]
fn every_page_of_a_listing_is_reported_once() {
    let (plugin, sidecar) = started();
    plugin.inject(
        on_list()
            .quirk(Quirk::PageSize(1000))
            .quirk(Quirk::RepeatEntries),
    );
    plugin.control().seed("seed-", 1500, 1 << 20).unwrap();
    let report = sidecar.run("reconcile").exits(3);
    assert_eq!(report["findings"].column("volume_id"), plugin.volumes());
}

#[test]
fn without_a_listing_disks_are_checked_by_id() {
    let no_listing = [Capability::ListVolumes, Capability::GetVolume];
    // With ControllerGetVolume, then with ValidateVolumeCapabilities alone.
    for lacking in [&no_listing[..1], &no_listing] {
        let (plugin, mut sidecar) = prepared();
        plugin
            .control()
            .configure(|it| it.disabled.extend(lacking))
            .unwrap();
        sidecar.start();
        sidecar.create("kept");
        plugin.control().remove(&sidecar.create("lost")).unwrap();
        let report = sidecar.run("reconcile").exits(3);
        assert_eq!(report["plugins"].column("listing"), ["unsupported"]);
        assert_eq!(report["findings"].column("kind"), ["missing"]);
        assert_eq!(report["findings"].column("disk"), ["lost"]);
    }
}

#[test]
fn a_plugin_that_is_down_is_incomplete_and_loses_no_disk() {
    let (mut plugin, sidecar) = started();
    sidecar.create("data");
    plugin.kill();
    let report = sidecar.run("reconcile").exits(3);
    assert_eq!(report["plugins"].column("listing"), ["incomplete"]);
    assert!(report["findings"].items().is_empty());
}

#[test]
fn a_stale_listing_blocks_nothing_and_yields_no_finding() {
    let (plugin, sidecar) = started();
    sidecar.create("old");
    wait_for_first_round(&sidecar);
    plugin.inject(on_list().times(1).after(Step::hold("listed")));
    let round = sidecar.spawn("reconcile");
    plugin.wait_held("listed");
    sidecar.run("disk destroy old").ok();
    sidecar.create("new");
    plugin.release("listed");
    round.wait().ok();
}

#[test]
fn constant_creates_and_destroys_yield_no_false_finding() {
    /// Ends the load even if the test fails.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let (plugin, mut sidecar) = prepared();
    sidecar.configure("reconcile_interval = '20ms'").start();
    let pause = || Step::Delay(Duration::from_millis(15));
    let slow = [
        Rpc::CreateVolume,
        Rpc::DeleteVolume,
        Rpc::ListVolumes,
        Rpc::ControllerGetVolume,
    ];
    plugin.inject(
        Fault::on_any(slow)
            .before(pause())
            .after(pause())
            .quirk(Quirk::PageSize(2)),
    );

    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        let (sidecar, stopped, _stop) = (&sidecar, &stopped, Stop(&stopped));
        for name in ["a", "b", "c", "d"] {
            scope.spawn(move || {
                while !stopped.load(Ordering::Relaxed) {
                    sidecar.create(name);
                    sidecar.run(format!("disk destroy {name}")).ok();
                }
            });
        }
        let mut rounds = 0;
        eventually("30 rounds and 60 destroys", || {
            let findings = &sidecar.run("reconcile").json()["findings"];
            // A volume whose create has not been answered is truly unsettled.
            let kinds = findings.column("kind");
            assert!(kinds.iter().all(|kind| kind == "unsettled"), "{findings:#}");
            rounds += 1;
            rounds >= 30 && plugin.state().deleted_volumes.len() >= 60
        });
    });
    sidecar.assert_settled(&plugin);
    sidecar.run("reconcile").ok();
}

#[test]
fn an_offline_round_runs_the_plugin_only_meanwhile_and_changes_nothing() {
    let world = World::new();
    let (plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
    sidecar.supervise(&plugin).start();
    let lost = sidecar.create("lost");
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("made")),
    );
    sidecar.begin("disk create unfinished --size 1GiB");
    plugin.wait_held("made");
    let offline = format!(
        "reconcile --offline --config {}",
        sidecar.config_file().display()
    );
    assert_contains(
        sidecar.run(&offline).error(1, "failed"),
        &["running", "--offline"],
    );
    sidecar.stop();
    plugin.control().remove(&lost).unwrap();

    let ledger = || fs::read(sidecar.ledger()).unwrap();
    let before = (
        ledger(),
        plugin.state(),
        plugin.calls(Rpc::CreateVolume).len(),
    );
    let findings = &sidecar.run(&offline).exits(3)["findings"];
    assert_eq!(findings.column("kind"), ["missing", "unsettled"]);
    assert!(plugin.pids().is_empty());
    assert!(
        before
            == (
                ledger(),
                plugin.state(),
                plugin.calls(Rpc::CreateVolume).len()
            )
    );
}

#[test]
fn an_offline_round_of_one_plugin_leaves_the_others_alone() {
    let (_plugin, mut sidecar) = prepared();
    let mut other = sidecar.world().plugin("other");
    other.start();
    sidecar.attach(&other).start();
    sidecar.stop();
    let handshakes = other.calls(Rpc::GetPluginInfo).len();
    let file = sidecar.config_file();
    let offline = format!("reconcile --offline --config {} --plugin", file.display());
    let report = sidecar.run(format!("{offline} fake")).ok();
    assert_eq!(report["plugins"].column("name"), ["fake"]);
    sidecar
        .run(format!("{offline} nobody"))
        .error(2, "invalid_argument");
    assert_eq!(other.calls(Rpc::GetPluginInfo).len(), handshakes);
}
