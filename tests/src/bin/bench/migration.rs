//! Migrating a million records from format 1. It is run once, since each run needs a new ledger.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use diskward_tests::harness::World;

use crate::{
    figures::{Figures, Target},
    rig::{self, PLUGIN},
};

const FIXTURE: &str = include_str!("../../../fixtures/ledgers/format-1.sqlite.sql");

/// Copies the three records of one disk, with scattered names and ids.
const MULTIPLY: &str = "
    CREATE TEMP TABLE copies AS
        WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 333334)
        SELECT lower(hex(randomblob(8))) AS name,
            printf('%08x-0000-7000-8000-%012x', n * 2654435761 % 4294967296, n) AS id
        FROM numbers;
    INSERT INTO assets SELECT 'disk/' || name, json_set(body, '$.at.id', id, '$.at.name', name,
            '$.backend_id', name, '$.created_by.id', name)
        FROM copies, assets WHERE key = 'disk/leaving' ORDER BY name;
    INSERT INTO claims SELECT 'fake/disk/' || name, NULL, json_set(body, '$.object.id', name,
            '$.standing.held.id', id, '$.standing.held.name', name)
        FROM copies, (SELECT body FROM claims WHERE body ->> '$.standing.held.name' = 'leaving' LIMIT 1);
    INSERT INTO operations SELECT '/' || name, name, NULL, json_set(body, '$.key.id', name,
            '$.asset.id', id, '$.asset.name', name, '$.request.create_disk.name', name)
        FROM copies, (SELECT body FROM operations WHERE body ->> '$.request.create_disk.name' = 'leaving' LIMIT 1);";

pub fn million(figures: &mut Figures) {
    let world = World::new();
    let plugin = rig::plugin(&world, PLUGIN, "--disable LIST_VOLUMES");
    let mut sidecar = rig::sidecar(&world, "sidecar", &plugin);
    fs::create_dir(sidecar.state_dir()).unwrap();
    let sql = FIXTURE.replace("@WORLD@/", world.path("").to_str().unwrap()) + MULTIPLY;
    let db = rusqlite::Connection::open(sidecar.ledger()).unwrap();
    db.execute_batch(&sql).unwrap();
    drop(db);

    let started = Instant::now();
    sidecar.launch();
    while !sidecar.log().contains("is now in format") {
        assert_eq!(sidecar.process().status(), None, "the sidecar ended");
        assert!(!sidecar.log().contains("cannot open"), "{}", sidecar.log());
        thread::sleep(Duration::from_millis(20));
    }
    figures.report("migration_1000000_s", [started.elapsed().as_secs_f64()]);
    let peak = rig::memory_mib(&mut sidecar, "VmHWM");
    figures.judge("migration_rss_mib", [peak], Target::AtMost(64.0));
}
