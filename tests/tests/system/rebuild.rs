//! A ledger that was lost or is out of date: stray mounts, and getting the records back.

mod cluster;
mod directories;
mod mounts;
mod records;
mod stale;

use std::{fs, path::PathBuf};

use diskward_tests::harness::*;
use rusqlite::{Connection, OpenFlags};

fn inventory_dir(sidecar: &Sidecar) -> PathBuf {
    sidecar.state_dir().with_file_name("state-inventory")
}

/// Waits until the inventory has exactly these names, such as `disk/data`, and is whole.
#[track_caller]
fn wait_inventory(sidecar: &Sidecar, names: &[&str]) {
    let read = || {
        let file = inventory_dir(sidecar).join("inventory.db");
        let db = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        let mut query = db.prepare(
            "SELECT name FROM entries, pragma_user_version WHERE user_version ORDER BY name",
        )?;
        query
            .query_map([], |row| row.get(0))?
            .collect::<rusqlite::Result<Vec<String>>>()
    };
    eventually("the inventory to follow", || {
        read().is_ok_and(|found| found == names)
    });
}

/// Stops the sidecar and removes its ledger, and nothing else.
fn lose_ledger(sidecar: &mut Sidecar) {
    sidecar.stop();
    for end in ["db", "db-wal", "db-shm"] {
        let _ = fs::remove_file(sidecar.ledger().with_extension(end));
    }
}

fn back_up(sidecar: &Sidecar) -> String {
    sidecar.run("backup copy.db").ok().text("path")
}

/// Starts the sidecar on a backup. Its plugin is paused.
fn restore(sidecar: &mut Sidecar, backup: &str) {
    sidecar.stop();
    fs::copy(backup, sidecar.ledger()).unwrap();
    sidecar.start();
}

#[track_caller]
fn findings(sidecar: &Sidecar, kind: &str) -> Vec<Value> {
    let report = sidecar.run("reconcile").json();
    let all = report["findings"].items().iter();
    all.filter(|it| it["kind"] == kind).cloned().collect()
}

/// Runs a finding's repair as it is written.
fn repair(sidecar: &Sidecar, finding: &Value, name: &str) -> Output {
    let line = finding.text("repair").replace("NAME", name);
    sidecar.run(line.strip_prefix("diskward ").unwrap())
}

/// Each item of a report of `recover` as `name=result`, sorted.
fn results(report: &Value) -> Vec<String> {
    let result = |item: &Value| {
        let name = item["disk"].as_str().or(item["snapshot"].as_str());
        format!("{}={}", name.unwrap_or("?"), item.text("result"))
    };
    let mut results: Vec<_> = report["items"].items().iter().map(result).collect();
    results.sort();
    results
}

#[track_caller]
fn assert_creates_wait(sidecar: &Sidecar, name: &str) {
    let refusal = sidecar.run(format!("disk create {name} --size 1GiB"));
    assert_contains(refusal.refused("wrong_state"), &["`diskward recover`"]);
}
