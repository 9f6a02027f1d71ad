//! Migrating a standalone sidecar's ledger.

use std::fs;

use diskward_tests::{harness::*, mesos::Agent};

use super::{assert_whole, configure, fixture, load, record::dump};

/// A sidecar that has yet to be started, on the fixture with some more SQL run on it.
fn old_ledger(more: &str) -> (Agent, Plugin, Sidecar) {
    let (agent, (plugin, mut sidecar)) = (Agent::start(), prepared());
    let sql = load(&fixture("sqlite", 1), sidecar.world(), &plugin);
    fs::create_dir(sidecar.state_dir()).unwrap();
    open(&sidecar).execute_batch(&(sql + more)).unwrap();
    configure(&mut sidecar, &agent);
    (agent, plugin, sidecar)
}

fn open(sidecar: &Sidecar) -> rusqlite::Connection {
    rusqlite::Connection::open(sidecar.ledger()).unwrap()
}

fn count(sidecar: &Sidecar, rows: &str) -> u32 {
    let sql = format!("SELECT count(*) FROM {rows}");
    open(sidecar).query_row(&sql, [], |row| row.get(0)).unwrap()
}

#[test]
fn a_ledger_of_format_1_opens_whole_and_so_does_the_copy_that_is_kept() {
    let (agent, plugin, mut sidecar) = old_ledger("");
    sidecar.start();
    sidecar.stop();
    assert_eq!(
        count(&sidecar, "assets WHERE body LIKE '%\"annotations\"%'"),
        1
    );
    let copy = sidecar.state_dir().join("ledger.db.format-1");
    assert!(dump(&copy).contains("PRAGMA user_version = 1"));

    fs::copy(copy, sidecar.ledger()).unwrap();
    sidecar.start();
    let paused = sidecar.run("plugin list").ok()[0].text("paused");
    assert_contains(paused, &["restored from a backup"]);
    assert_whole(&sidecar, &plugin, &agent);
}

#[test]
fn a_kill_in_the_middle_leaves_the_old_ledger_as_it_was() {
    let (agent, plugin, mut sidecar) = old_ledger(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 20000)
         INSERT INTO aliases SELECT '/' || n, settled || n,
             json_set(body, '$.request.create_disk.labels', json_object('k', hex(zeroblob(200))))
         FROM numbers, (SELECT * FROM aliases LIMIT 1)",
    );
    let (before, log) = (
        dump(&sidecar.ledger()),
        sidecar.ledger().with_extension("db-wal"),
    );
    sidecar.launch();
    eventually("the migration to have written a part", || {
        fs::metadata(&log).is_ok_and(|it| it.len() > 1 << 20)
    });
    sidecar.signal(Signal::STOP);
    assert_contains(sidecar.log(), &["migrating the ledger to format 2"]);
    sidecar.kill();
    assert!(dump(&sidecar.ledger()) == before);

    sidecar.start();
    assert_eq!(
        count(&sidecar, "aliases WHERE body LIKE '%\"annotations\"%'"),
        20_000
    );
    assert_whole(&sidecar, &plugin, &agent);
}

#[test]
fn a_damaged_row_is_carried_over_and_keeps_its_name() {
    let (_agent, _plugin, mut sidecar) = old_ledger(
        "INSERT INTO assets VALUES ('disk/garbled', '{'), ('disk/binary', CAST(x'ff' AS TEXT)), ('disk/odd', '[]');
         INSERT INTO claims VALUES ('elsewhere/disk/v', NULL, x'ff');",
    );
    sidecar.start_unhealthy();
    sidecar.run("disk show data").ok();
    for name in ["garbled", "binary", "odd"] {
        let refusal = sidecar.run(format!("disk create {name} --size 1GiB --timeout 1s"));
        assert_contains(refusal.to_string(), &["is damaged"]);
    }
    assert_eq!(
        count(&sidecar, "assets WHERE hex(body) IN ('7B', 'FF', '5B5D')"),
        3
    );
    assert_eq!(count(&sidecar, "claims WHERE body = x'ff'"), 1);
}

#[test]
fn an_offline_reconcile_and_an_import_read_an_old_ledger_without_migrating_it() {
    let (agent, plugin, mut sidecar) = old_ledger("");
    let (before, config) = (dump(&sidecar.ledger()), sidecar.config_file());
    let config = config.display();
    let report = sidecar.run(format!("reconcile --offline --config {config}"));
    assert_contains(report.exits(3).to_string(), &["abandoned"]);
    assert!(dump(&sidecar.ledger()) == before);

    let Some(database) = Database::new(sidecar.world()) else {
        return;
    };
    sidecar.configure(database.table("a", "30s", database.port()));
    sidecar
        .run(format!("cluster import --config {config}"))
        .ok();
    assert!(dump(&sidecar.ledger()).contains("PRAGMA user_version = 1"));
    let again = sidecar
        .run(format!("cluster import --config {config}"))
        .ok();
    assert!(again.field("records").is_null());
    let files = fs::read_dir(sidecar.state_dir()).unwrap();
    let mut names = files.map(|it| it.unwrap().file_name().into_string().unwrap());
    assert!(!names.any(|name| name.contains("migrated")));
    sidecar.start();
    assert_whole(&sidecar, &plugin, &agent);
}

#[test]
fn a_newer_ledger_is_refused_untouched() {
    let (_agent, _plugin, mut sidecar) = old_ledger("PRAGMA user_version = 99");
    let before = fs::read(sidecar.ledger()).unwrap();
    sidecar.launch();
    assert_eq!(sidecar.wait().code(), Some(1));
    assert_contains(sidecar.log(), &["format 99, from a newer diskward"]);
    assert!(fs::read(sidecar.ledger()).unwrap() == before);
}
