//! Has the earlier release write the fixtures. After `make released`, run
//! `cargo test --workspace stored::record -- --ignored`.

use std::{fmt::Write, fs, path::Path};

use diskward_tests::{harness::*, mesos::Agent};
use fake_plugin::{Access, Fault, Rpc, Step};
use serde_json::json;

use super::{GIB, PENDING, WORLD, configure, fixture};

/// That of [`released`].
const FORMAT: u32 = 1;

/// Leaves every kind of record, and every kind of work unfinished.
fn fill(sidecar: &mut Sidecar, plugin: &Plugin, agent: &Agent) {
    plugin
        .control()
        .configure(|it| it.pool_bytes = 100 * GIB)
        .unwrap();
    configure(sidecar.run_as(&released().unwrap()), agent);
    sidecar.env("DISKWARD_BOOT_ID", "an-earlier-boot").start();
    let mut pool = agent.wait_offer(|_| true);
    pool["scalar"]["value"] = json!(1024.0);
    agent.run(
        "CREATE_DISK",
        json!({ "source": pool, "target_type": "MOUNT" }),
    );

    for name in ["data --profile fast", "doomed", "leaving", "gone"] {
        sidecar.create(name);
    }
    for id in ["order", "again"] {
        sidecar.create(format!("ordered --framework scheduler --epoch 3 --id {id}"));
    }
    for line in [
        "disk destroy gone",
        "snapshot create nightly --disk data",
        "disk publish data --holder app",
        "disk publish leaving --holder app",
    ] {
        sidecar.run(line).ok();
    }
    let stray = plugin
        .control()
        .create_volume("stray", GIB, Access::Mount)
        .unwrap()
        .id;
    sidecar.run("reconcile").exits(3);

    plugin.inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    let abandoned = sidecar.begin("disk create abandoned --size 1GiB");
    plugin.wait_held("made");
    sidecar.run(format!("op cancel {abandoned}")).ok();
    sidecar.run("plugin pause fake").ok();
    for (id, line) in PENDING {
        let volume = if id == "adopt" { stray.as_str() } else { "" };
        sidecar.begin(format!("{line} {volume} --id {id}"));
    }
    sidecar.kill();
}

fn save(store: &str, world: &World, plugin: &Plugin, sql: &str) {
    let mut text =
        format!("-- A {store} ledger of format {FORMAT}, left by kill -9. Its plugin had:\n");
    let state = plugin.state();
    for volume in &state.volumes {
        writeln!(text, "-- volume {} {}", volume.id, volume.name).unwrap();
    }
    for it in &state.snapshots {
        writeln!(
            text,
            "-- snapshot {} {} {}",
            it.id, it.name, it.source_volume_id
        )
        .unwrap();
    }
    text += sql
        .replace(world.path("").to_str().unwrap(), WORLD)
        .trim_end();
    fs::write(fixture(store, FORMAT), text + "\n").unwrap();
}

pub fn dump(file: &Path) -> String {
    let db = rusqlite::Connection::open(file).unwrap();
    let texts = |query: &str| -> Vec<String> {
        let mut statement = db.prepare(query).unwrap();
        statement
            .query_map([], |row| row.get(0))
            .unwrap()
            .map(Result::unwrap)
            .collect()
    };
    let mut lines =
        texts("SELECT 'PRAGMA application_id = ' || application_id FROM pragma_application_id");
    lines.extend(texts(
        "SELECT 'PRAGMA user_version = ' || user_version FROM pragma_user_version",
    ));
    lines.extend(texts("SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL"));
    for table in texts("SELECT name FROM sqlite_schema WHERE type = 'table'") {
        let values = texts(&format!(
            "SELECT 'quote(' || name || ')' FROM pragma_table_info('{table}')"
        ))
        .join(" || ', ' || ");
        lines.extend(texts(&format!(
            "SELECT 'INSERT INTO {table} VALUES (' || {values} || ')' FROM {table}"
        )));
    }
    lines.join(";\n") + ";"
}

#[test]
#[ignore = "writes a fixture"]
fn sqlite() {
    let (agent, (plugin, mut sidecar)) = (Agent::start(), prepared());
    fill(&mut sidecar, &plugin, &agent);
    save(
        "sqlite",
        sidecar.world(),
        &plugin,
        &dump(&sidecar.state_dir().join("ledger.db")),
    );
}

#[test]
#[ignore = "writes a fixture"]
fn postgresql() {
    let (agent, mut cluster) = (Agent::start(), Cluster::prepared(1, "30s").unwrap());
    fill(&mut cluster.members[0], &cluster.plugin, &agent);
    save(
        "postgresql",
        cluster.members[0].world(),
        &cluster.plugin,
        &cluster.database.dump(),
    );
}
