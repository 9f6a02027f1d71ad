//! Ledgers of every format open whole, and their pending work is finished.
//!
//! The files in `tests/fixtures/ledgers` are never rewritten once their format is released.

mod record;
mod released;
mod sqlite;

use std::{
    fs,
    path::{Path, PathBuf},
};

use diskward_tests::{harness::*, mesos::Agent};
use fake_plugin::Access;

/// Stands for the directory of the world in which a ledger was recorded.
const WORLD: &str = "@WORLD@/";
const GIB: i64 = 1 << 30;

/// The operations that each ledger holds unfinished, by id.
const PENDING: [(&str, &str); 9] = [
    ("create", "disk create new --size 1GiB"),
    ("restore", "disk create copy --from-snapshot nightly"),
    ("snapshot", "snapshot create weekly --disk data"),
    ("destroy", "disk destroy doomed"),
    ("expand", "disk expand data --size 2GiB"),
    ("modify", "disk modify data --param tier=cold"),
    ("publish", "disk publish data --holder backup"),
    ("unpublish", "disk unpublish leaving --holder app"),
    ("adopt", "disk adopt found --volume-id"),
];

fn fixture(store: &str, format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(format!("fixtures/ledgers/format-{format}.{store}.sql"))
}

fn configure(sidecar: &mut Sidecar, agent: &Agent) {
    sidecar.configure(format!(
        "retention = '36500d'\nprofiles.fast = {{ fs_type = 'xfs', parameters = {{ stripes = 2 }} }}\nmesos.agent = 'http://{}'",
        agent.address()
    ));
}

/// Gives the plugin what the file's comments say it had, and returns the SQL with the new ids.
fn load(file: &Path, world: &World, plugin: &Plugin) -> String {
    let mut sql = fs::read_to_string(file)
        .unwrap()
        .replace(WORLD, world.path("").to_str().unwrap());
    for line in 0..sql
        .lines()
        .take_while(|line| line.starts_with("--"))
        .count()
    {
        let words: Vec<_> = sql.lines().nth(line).unwrap().split(' ').collect();
        let (old, new) = match words[..] {
            ["--", "volume", id, name] => (
                id,
                plugin
                    .control()
                    .create_volume(name, GIB, Access::Mount)
                    .unwrap()
                    .id,
            ),
            ["--", "snapshot", id, name, of] => {
                (id, plugin.control().create_snapshot(name, of).unwrap().id)
            }
            _ => continue,
        };
        sql = sql.replace(old, &new);
    }
    sql
}

fn assert_whole(sidecar: &Sidecar, plugin: &Plugin, agent: &Agent) {
    assert!(sidecar.run("plugin list").ok()[0]["paused"].is_string());
    let pending = sidecar.run("op list --state pending").ok();
    let asked_for = pending
        .items()
        .iter()
        .filter(|it| it["requested_by"] != "diskward");
    assert_eq!(asked_for.count(), PENDING.len());
    assert_eq!(
        sidecar.run("leftover list").ok().column("disk"),
        ["abandoned"]
    );

    assert_eq!(
        sidecar.run("snapshot list").ok().column("disk"),
        ["data"; 2]
    );

    sidecar.run("plugin resume fake").ok();
    for (id, _) in PENDING {
        assert_eq!(
            sidecar.run(format!("op wait {id}")).ok()["state"],
            "finished"
        );
    }
    sidecar.assert_settled(plugin);
    let disk = |name: &str| sidecar.run(format!("disk show {name}")).ok();
    let data = disk("data");
    let volume = plugin
        .state()
        .volume(&data.text("volume_id"))
        .unwrap()
        .clone();
    assert_eq!(
        (
            volume.capacity_bytes,
            volume.mutable_parameters["tier"].as_str()
        ),
        (2 * GIB, "cold")
    );
    assert_eq!(data["holders"], serde_json::json!(["app", "backup"]));
    fs::write(
        Path::new(&data["holds"][0].text("path")).join("file"),
        "kept",
    )
    .unwrap();
    assert_eq!(
        fs::read_to_string(volume.data_path.unwrap().join("file")).unwrap(),
        "kept"
    );
    assert!(disk("leaving")["holders"].items().is_empty());
    sidecar.run("disk show doomed").refused("not_found");

    sidecar
        .run("op reconcile --framework scheduler --epoch 2")
        .refused("stale_epoch");
    let joined = sidecar.run("op show again --framework scheduler").ok();
    assert_eq!(joined["volume_id"], disk("ordered")["volume_id"]);
    let watch = sidecar.spawn("watch --framework scheduler --epoch 3");
    eventually("the stored result to be delivered", || {
        watch.stdout().contains("\"state\":\"finished\"")
    });

    let names = sidecar.run("disk list").ok().column("name");
    let offered = disk(
        names
            .iter()
            .find(|name| name.starts_with("mesos-"))
            .unwrap(),
    );
    agent.wait_offer(|it| it["disk"]["source"]["id"] == offered["volume_id"]);
}

#[test]
fn a_postgresql_ledger_of_format_1_opens_whole() {
    let (agent, Some(mut cluster)) = (Agent::start(), Cluster::prepared(1, "30s")) else {
        return;
    };
    let sql = load(
        &fixture("postgresql", 1),
        cluster.members[0].world(),
        &cluster.plugin,
    );
    cluster.database.sql(&sql);
    configure(&mut cluster.members[0], &agent);
    cluster.start();
    cluster.members[0].wait_for("status", |status| status["ledger_format"] == 2);
    assert_whole(&cluster.members[0], &cluster.plugin, &agent);
}
