//! Upgrading from the earlier release, which these tests run.

use std::{collections::BTreeSet, path::Path};

use diskward_tests::harness::*;
use fake_plugin::{Access, Fault, Quirk, Rpc, Step};

use super::GIB;

const PUBLISH: &str = "disk publish NAME --holder app";
const UNPUBLISH: &str = "disk unpublish NAME --holder app";
const EXPAND: &str = "disk expand NAME --size 2GiB";
const SNAPSHOT: &str = "snapshot create NAME --disk NAME";

/// A call, what is done to a new disk first, and the command that comes to make the call.
const STEPS: [(Rpc, &str, &str); 15] = [
    (Rpc::CreateVolume, "", "disk create NAME-new --size 1GiB"),
    (
        Rpc::CreateVolume,
        "",
        "disk create NAME-new --from-disk NAME",
    ),
    (Rpc::DeleteVolume, "", "disk destroy NAME"),
    (Rpc::CreateSnapshot, "", SNAPSHOT),
    (Rpc::DeleteSnapshot, SNAPSHOT, "snapshot destroy NAME"),
    (
        Rpc::ValidateVolumeCapabilities,
        "disk forget NAME --yes",
        "disk adopt NAME --volume-id ID",
    ),
    (Rpc::ControllerPublishVolume, "", PUBLISH),
    (Rpc::NodeStageVolume, "", PUBLISH),
    (Rpc::NodePublishVolume, "", PUBLISH),
    (Rpc::NodeUnpublishVolume, PUBLISH, UNPUBLISH),
    (Rpc::NodeUnstageVolume, PUBLISH, UNPUBLISH),
    (Rpc::ControllerUnpublishVolume, PUBLISH, UNPUBLISH),
    (Rpc::ControllerExpandVolume, "", EXPAND),
    (Rpc::NodeExpandVolume, PUBLISH, EXPAND),
    (
        Rpc::ControllerModifyVolume,
        "",
        "disk modify NAME --param tier=cold",
    ),
];

/// Kills the release with every call under way twice: not yet carried out, and not yet answered.
fn finishes_every_step(released: &Path, sidecar: &mut Sidecar, plugin: &Plugin) {
    sidecar.run_as(released).start();
    let mut cases = Vec::new();
    for (n, (rpc, first, line)) in STEPS.iter().flat_map(|it| [it, it]).enumerate() {
        let name = format!("disk{n}");
        let volume = sidecar.create(&name);
        let fill = |line: &str| line.replace("NAME", &name).replace("ID", &volume);
        if !first.is_empty() {
            sidecar.run(fill(first)).ok();
        }
        let (fault, hold) = (Fault::on(*rpc).times(1), Step::hold(&name));
        plugin.inject(if n % 2 == 0 {
            fault.before(hold)
        } else {
            fault.after(hold)
        });
        sidecar.begin(format!("{} --id {name}", fill(line)));
        plugin.wait_held(&name);
        cases.push((name, volume, *first, *line));
    }
    sidecar.kill();
    cases.iter().for_each(|(name, ..)| plugin.release(name));

    sidecar.run_as(&binary("diskward")).start();
    sidecar.wait_for("status", |status| status["ledger_format"] == 2);
    for (name, id, first, line) in cases {
        assert_eq!(
            sidecar.run(format!("op wait {name}")).ok()["state"],
            "finished"
        );
        let state = plugin.state();
        let Some(volume) = state.volume(&id) else {
            assert_eq!(line, "disk destroy NAME");
            continue;
        };
        let is_held = [first, line].contains(&PUBLISH) && line != UNPUBLISH;
        let is_attached = state.attachments.iter().any(|it| it.volume_id == id);
        assert_eq!(is_attached, is_held, "{name}");
        assert_eq!(volume.capacity_bytes == 2 * GIB, line == EXPAND, "{name}");
        assert_eq!(
            volume.mutable_parameters.contains_key("tier"),
            line.contains("tier")
        );
        if is_held {
            let path = sidecar.run(format!("disk show {name}")).ok()["holds"][0].text("path");
            std::fs::write(Path::new(&path).join("file"), &name).unwrap();
            assert!(volume.data_path.as_ref().unwrap().join("file").exists());
        }
    }
    sidecar.assert_settled(plugin);
    assert_eq!((plugin.volumes().len(), plugin.snapshots().len()), (32, 2));
}

#[test]
fn work_that_the_release_left_at_every_step_in_sqlite_is_finished() {
    let Some(released) = released() else { return };
    let (plugin, mut sidecar) = prepared();
    finishes_every_step(&released, &mut sidecar, &plugin);
}

#[test]
fn work_that_the_release_left_at_every_step_in_postgresql_is_finished() {
    let Some((released, mut cluster)) = released().zip(Cluster::prepared(1, "30s")) else {
        return;
    };
    finishes_every_step(&released, &mut cluster.members[0], &cluster.plugin);
}

#[test]
fn a_backup_that_the_release_made_is_restored() {
    let Some(released) = released() else { return };
    let (plugin, mut sidecar) = prepared();
    sidecar.run_as(&released).start();
    let (volume, backup) = (sidecar.create("data"), sidecar.world().path("backup.db"));
    sidecar.run(format!("backup {}", backup.display())).ok();
    sidecar.stop();
    sidecar.run_as(&binary("diskward")).start();
    sidecar.stop();

    std::fs::copy(backup, sidecar.ledger()).unwrap();
    sidecar.start();
    assert!(sidecar.run("plugin list").ok()[0]["paused"].is_string());
    assert_eq!(sidecar.run("disk show data").ok()["volume_id"], volume);
    sidecar.run("plugin resume fake").ok();
    sidecar.run("disk destroy data --yes").ok();
    assert!(plugin.volumes().is_empty());
}

fn upgrade(member: &mut Sidecar) {
    member.stop();
    member.run_as(&binary("diskward")).start();
}

#[test]
fn two_releases_run_side_by_side_until_the_last_member_is_upgraded() {
    let Some((released, mut cluster)) = released().zip(Cluster::prepared(3, "30s")) else {
        return;
    };
    (cluster.members.iter_mut()).for_each(|it| _ = it.run_as(&released));
    cluster.start();
    let Cluster {
        members,
        plugin,
        database,
        ..
    } = &mut cluster;
    let [old, new, absent] = &mut members[..] else {
        unreachable!()
    };
    absent.create("stranded");
    absent.run("disk publish stranded --holder app").ok();
    absent.stop();
    let dead_node = Fault::on(Rpc::ControllerUnpublishVolume).quirk(Quirk::NoOrderChecks);
    plugin.inject(dead_node.times(1));
    old.run("disk detach stranded --member node-2 --yes").ok();
    upgrade(new);

    // Each does the work that the other accepted, and reads what the other wrote.
    for (name, asked, other, idle) in [("a", &*new, &*old, 1), ("b", &*old, &*new, 0)] {
        asked.run(format!("cluster drain node-{idle}")).ok();
        let volume = asked.create(name);
        asked
            .run(format!("snapshot create {name} --disk {name}"))
            .ok();
        asked
            .run(format!("disk create {name}-copy --from-snapshot {name}"))
            .ok();
        asked.run(format!("disk publish {name} --holder app")).ok();
        asked.create(format!("{name}-gone"));
        other.run(format!("disk destroy {name}-gone --yes")).ok();
        let seen = other.run(format!("disk show {name}")).ok();
        assert_eq!(
            [seen.text("volume_id"), seen["holds"][0].text("state")],
            [&volume, "published"]
        );
        assert_eq!(
            other.run(format!("disk show {name}-copy")).ok()["from_snapshot"],
            name
        );
        other
            .run(format!("disk create {name} --size 2GiB"))
            .refused("name_taken");
        let taken = other.run(format!("disk adopt twin --volume-id {volume}"));
        assert_contains(taken.to_string(), &[&format!("belongs to disk {name}")]);
        asked.run(format!("cluster undrain node-{idle}")).ok();
    }
    old.run("reconcile").ok();
    assert!(!old.log().contains("damaged"), "{}", old.log());

    // The release finished this snapshot, and dropped a field that it does not know.
    assert!(
        !database
            .sql("SELECT body FROM assets WHERE key = 'snapshot/a'")
            .contains("disk_size")
    );
    let disk_size =
        |member: &Sidecar| member.run("snapshot list").ok()[0]["disk_size_bytes"].clone();
    assert_eq!(disk_size(new), GIB);

    let source = plugin
        .control()
        .create_volume("source", GIB, Access::Mount)
        .unwrap()
        .id;
    let found = plugin
        .control()
        .create_snapshot("found", &source)
        .unwrap()
        .id;
    new.run(format!("disk adopt source --volume-id {source}"))
        .ok();
    let adopt = format!("snapshot adopt found --snapshot-id {found}");
    assert_contains(
        new.run(&adopt).refused("unsupported"),
        &["format 2", "node-0, node-2"],
    );
    new.configure("profiles.zones.topology = [{ zone = 'a' }, { zone = 'b' }]");
    new.run("config reload").ok();
    let regional = new.run("disk create regional --size 1GiB --profile zones");
    assert_contains(regional.refused("unsupported"), &["topologies", "format 2"]);
    new.unset("profiles.zones").run("config reload").ok();
    upgrade(old);
    let status = new.run("status").ok();
    assert_eq!(status["ledger_format"], 1);
    assert_eq!(status["members_to_upgrade"], serde_json::json!(["node-2"]));

    absent.run_as(&binary("diskward")).start();
    new.wait_for("status", |status| status["ledger_format"] == 2);
    new.run(&adopt).ok();
    assert_eq!(disk_size(old), GIB);
    new.wait_for("cluster members", |it| it[2]["stale_disks"] == 0);
    new.run("disk unpublish a --holder app").ok();
    old.run("disk unpublish b --holder app").ok();
    assert!(plugin.state().attachments.is_empty() && plugin.state().publications.is_empty());
    let recorded = new.run("disk list").ok().column("volume_id");
    assert_eq!(
        BTreeSet::from_iter(plugin.volumes()),
        BTreeSet::from_iter(recorded)
    );
    // Only the operator's detach, from under the mounts of the member that was down.
    assert_eq!(plugin.control().calls().unwrap().out_of_order().len(), 1);

    absent.stop();
    absent.run_as(&released).launch();
    assert_eq!(absent.wait().code(), Some(1));
    assert_contains(absent.log(), &["has format 2, from a newer diskward"]);
}

#[test]
fn a_long_migration_costs_no_lease_and_outlives_the_member_that_began_it() {
    let Some((released, mut cluster)) = released().zip(Cluster::prepared(3, "4s")) else {
        return;
    };
    cluster.members[2].run_as(&released).start();
    let volume = cluster.members[2].create("data");
    cluster.members[2].stop();
    cluster.members[..2].iter_mut().for_each(Sidecar::start);
    let Cluster {
        members, database, ..
    } = &mut cluster;
    database.sql(
        "CREATE TABLE gate AS SELECT 1;
         CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             WHILE EXISTS (SELECT FROM gate) LOOP PERFORM pg_sleep(0.05); END LOOP;
             RETURN NEW;
         END $$;
         CREATE TRIGGER stall BEFORE UPDATE ON claims FOR EACH ROW EXECUTE FUNCTION stall()",
    );
    members[0].run("cluster remove node-2").ok();
    let began = |member: &Sidecar| member.log().contains("migrating the ledger");
    let first = eventually_some("a migration", || members.iter().position(began));
    let (second, ask) = (1 - first, |sql: &str| database.sql(sql));
    let incarnations = "SELECT body::json ->> 'incarnation' FROM members ORDER BY key";
    let (before, since) = (
        ask(incarnations),
        ask("SELECT extract(epoch FROM now()) * 1e6"),
    );

    let refusal = members[second].run("disk create later --size 1GiB --timeout 1s");
    assert!(!refusal.status.success(), "{refusal}");
    eventually("the cause to be logged", || {
        members[second].log().contains("is migrating it")
    });
    let renewed = format!(
        "SELECT count(*) FROM leases WHERE (body::json ->> 'renewed_at')::bigint > {since} + 6e6"
    );
    eventually("both leases to outlast their length", || {
        ask(&renewed) == "2"
    });
    assert_eq!(
        members[second].run("disk show data").ok()["volume_id"],
        volume
    );
    assert_eq!(ask(incarnations), before);

    members[first].kill();
    ask("DELETE FROM gate");
    members[second].wait_for("status", |status| status["ledger_format"] == 2);
    assert!(began(&members[second]));
    members[second].run("disk destroy data --yes").ok();
    assert!(!cluster.plugin.volumes().contains(&volume));
}

#[test]
fn a_dump_does_not_hold_up_the_migration() {
    let Some((released, mut cluster)) = released().zip(Cluster::prepared(2, "30s")) else {
        return;
    };
    cluster.members[0].run_as(&released).start();
    let volume = cluster.members[0].create("data");
    cluster.members[1].start();
    let Cluster {
        members, database, ..
    } = &mut cluster;
    // It has the lock that a dump takes, and fails unless the format rises meanwhile.
    let dump = "DO $$ BEGIN
        LOCK assets IN ACCESS SHARE MODE;
        FOR i IN 1..1200 LOOP
            IF (SELECT body::json ->> 'version' FROM formats WHERE key = 'ledger') = '2' THEN RETURN; END IF;
            PERFORM pg_sleep(0.05);
        END LOOP;
        RAISE 'the migration waited for the dump';
    END $$";
    let sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    std::thread::scope(|scope| {
        scope.spawn(|| database.sql(dump));
        eventually("the dump to begin", || database.sql(sleepers) == "1");
        upgrade(&mut members[0]);
    });
    assert_eq!(members[0].run("disk show data").ok()["volume_id"], volume);
}
