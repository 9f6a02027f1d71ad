//! Backing the ledger up, restoring it, and doing without it.

mod cluster;

use std::{fs, os::unix::fs::PermissionsExt};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step};

#[test]
fn a_restored_backup_calls_no_plugin_until_its_stale_work_is_reviewed() {
    let (plugin, mut sidecar) = started();
    let reprieved = sidecar.create("reprieved");
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::Fail(Code::Unavailable)));
    sidecar.begin("disk destroy reprieved");
    let backup = sidecar.run("backup copy.db").ok().text("path");
    assert_eq!(
        fs::metadata(&backup).unwrap().permissions().mode() & 0o077,
        0
    );
    // The live ledger is not paused.
    let newer = sidecar.create("newer");
    sidecar.kill();

    fs::copy(backup, sidecar.ledger()).unwrap();
    plugin.control().clear_faults().unwrap();
    sidecar.start();
    assert_contains(
        sidecar.run("plugin list").ok()[0].text("paused"),
        &["backup"],
    );
    let stale = sidecar.run("op list --state pending").ok()[0].text("id");
    sidecar
        .run(format!("op wait {stale} --timeout 500ms"))
        .exits(3);
    assert_eq!(
        sidecar.run("reconcile").exits(3)["findings"].column("volume_id"),
        [newer.as_str()]
    );

    sidecar.run("disk forget reprieved --yes").ok();
    sidecar.run("plugin resume fake").ok();
    for (name, volume) in [("reprieved", reprieved), ("newer", newer)] {
        sidecar
            .run(format!("disk adopt {name} --volume-id {volume}"))
            .ok();
    }
    sidecar.assert_settled(&plugin);
    assert!(plugin.state().deleted_volumes.is_empty());
}

#[test]
fn an_offline_round_sees_a_restored_backup_and_not_the_log_of_the_ledger_it_replaced() {
    let (_plugin, mut sidecar) = started();
    let backup = sidecar.run("backup copy.db").ok().text("path");
    let newer = sidecar.create("newer");
    sidecar.kill();
    fs::copy(backup, sidecar.ledger()).unwrap();

    let offline = format!(
        "reconcile --offline --config {}",
        sidecar.config_file().display()
    );
    assert_eq!(
        sidecar.run(offline).exits(3)["findings"].column("volume_id"),
        [newer]
    );
    sidecar.start();
    assert_contains(
        sidecar.run("plugin list").ok()[0].text("paused"),
        &["backup"],
    );
}

#[test]
fn a_backup_overwrites_nothing() {
    let (_plugin, sidecar) = started();
    let precious = sidecar.world().write("precious", "keep me");
    for target in ["precious", "no/such/folder/copy.db"] {
        let refused = sidecar.run(format!("backup {target}"));
        assert_ne!(refused.code(), Some(0), "{refused}");
        assert_contains(&refused.stderr, &[target]);
    }
    assert_eq!(fs::read_to_string(precious).unwrap(), "keep me");
    sidecar.create("still-serving");
}

#[test]
fn a_lost_ledger_is_rebuilt_by_adoption() {
    let (plugin, mut sidecar) = started();
    for name in ["a", "b", "c"] {
        sidecar.create(name);
    }
    sidecar.kill();
    fs::remove_dir_all(sidecar.state_dir()).unwrap();
    sidecar.start();
    for volume in sidecar.run("reconcile").exits(3)["findings"].column("volume_id") {
        sidecar
            .run(format!("disk adopt {volume} --volume-id {volume}"))
            .ok();
    }
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes().len(), 3);
}
