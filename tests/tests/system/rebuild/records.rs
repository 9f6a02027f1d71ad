//! The inventory, a new ledger that waits, and `recover`.

use fake_plugin::{Access, Capability, Quirk, Rpc};

use super::*;
use crate::using::*;

const PROFILE: &str = "profiles.fast = { fs_type = 'xfs', mount_flags = ['password=hunter2'], parameters = { stripes = 2 } }";

fn records(sidecar: &Sidecar) -> [Value; 2] {
    ["disk list", "snapshot list"].map(|list| sidecar.run(list).ok())
}

#[test]
fn one_command_brings_back_all_that_went_with_the_state_directory() {
    let (plugin, mut sidecar) = prepared();
    let context = |it: &mut fake_plugin::Settings| {
        it.volume_context = [("pool".into(), "blue".into())].into()
    };
    plugin.control().configure(context).unwrap();
    sidecar.configure(PROFILE).start();
    let table = |name| format!("[disks.{name}]\nsize = '1GiB'\nprofile = 'fast'\n");
    sidecar
        .world()
        .write("disks.toml", ('a'..='z').map(table).collect::<String>());
    sidecar.run("apply disks.toml").ok();
    write(&publish(&sidecar, "q", "web")).unwrap();
    unpublish(&sidecar, "q", "web");
    sidecar.create("raw --block --framework web --epoch 1");
    sidecar.create("destroyed");
    for line in [
        "snapshot create nightly --disk q",
        "disk protect q",
        "disk expand raw --size 2GiB",
        "disk modify raw --param tier=cold",
        "disk destroy destroyed",
    ] {
        sidecar.run(line).ok();
    }
    let (before, volumes) = (records(&sidecar), plugin.volumes());
    sidecar.stop();
    for file in fs::read_dir(inventory_dir(&sidecar)).unwrap() {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("hunter2"));
    }
    fs::remove_dir_all(sidecar.state_dir()).unwrap();

    sidecar.start();
    // The wait is on record, and so outlasts a restart.
    sidecar.restart();
    assert_contains(
        sidecar.run("apply disks.toml").refused("wrong_state"),
        &["diskward recover"],
    );
    assert_creates_wait(&sidecar, "other");
    let report = sidecar.run("reconcile").exits(3);
    assert!(!report.to_string().contains("delete"), "{report:#}");
    let delete = format!(
        "untracked delete {} --snapshot --yes",
        plugin.snapshots()[0]
    );
    sidecar.run(delete).refused("wrong_state");
    let plan = sidecar.run("recover --dry-run").ok();
    sidecar.run("recover").refused("not_confirmed");
    assert!(sidecar.run("disk list").ok().items().is_empty());

    let report = sidecar.run("recover --yes").ok();
    assert_eq!(report["items"], plan["items"]);
    assert_eq!(report["items"].column("result"), ["recovered"; 28]);
    assert_eq!(records(&sidecar), before);
    assert_eq!(
        sidecar.run("apply disks.toml").ok().column("result"),
        ["exists"; 26]
    );
    assert_eq!(plugin.volumes(), volumes);
    sidecar.run("reconcile").ok();
    // The plugin demands its context back.
    assert!(holds_data(&publish(&sidecar, "q", "web")));
    let stages = plugin.calls(Rpc::NodeStageVolume);
    assert_eq!(stages[0].request, stages[1].request);
    sidecar.run("disk create copy --from-snapshot nightly").ok();
    assert!(holds_data(&publish(&sidecar, "copy", "web")));
    assert!(results(&sidecar.run("recover").ok()).is_empty());
}

#[test]
fn a_plugin_that_cannot_list_is_asked_by_id_and_one_that_is_down_is_not_waited_for() {
    let (mut plugin, mut sidecar) = prepared();
    plugin.control().disable(Capability::ListVolumes).unwrap();
    sidecar.start();
    sidecar.create("kept");
    let gone = sidecar.create("gone");
    wait_inventory(&sidecar, &["disk/gone", "disk/kept"]);
    sidecar.kill();
    fs::remove_dir_all(sidecar.state_dir()).unwrap();
    plugin.control().remove(&gone).unwrap();
    sidecar.start();
    assert_eq!(findings(&sidecar, "unrecovered").len(), 1);
    // A denial is proof only beside a listing.
    assert_eq!(
        results(&sidecar.run("recover --yes").ok()),
        ["gone=unchecked", "kept=recovered"]
    );

    lose_ledger(&mut sidecar);
    plugin.control().enable(Capability::ListVolumes).unwrap();
    sidecar.start();
    assert_eq!(
        results(&sidecar.run("recover --yes").ok()),
        ["gone=missing", "kept=recovered"]
    );
    assert_eq!(findings(&sidecar, "missing")[0]["disk"], "gone");

    lose_ledger(&mut sidecar);
    plugin.kill();
    sidecar.start_unhealthy();
    assert_eq!(
        results(&sidecar.run("recover --yes").ok()),
        ["gone=unchecked", "kept=unchecked"]
    );
}

#[test]
fn an_old_backup_gets_back_what_was_made_since_and_gives_its_names_to_nothing_else() {
    let (plugin, mut sidecar) = started();
    sidecar.create("reused");
    let backup = back_up(&sidecar);
    sidecar.run("disk destroy reused").ok();
    let [reused, newer] = ["reused", "newer"].map(|name| sidecar.create(name));
    sidecar.run("snapshot create nightly --disk newer").ok();
    restore(&mut sidecar, &backup);
    sidecar.run("plugin resume fake").ok();

    assert_creates_wait(&sidecar, "newer");
    sidecar.create("unrelated");
    sidecar
        .run(format!("untracked delete {newer} --yes"))
        .refused("wrong_state");
    let report = sidecar.run("recover --yes").exits(3);
    assert_eq!(
        results(&report),
        ["newer=recovered", "nightly=recovered", "reused=unplaced"]
    );
    assert_contains(report.to_string(), &["diskward disk forget reused"]);
    sidecar.run("disk forget reused --yes").ok();
    assert_eq!(
        results(&sidecar.run("recover --yes").ok()),
        ["reused=recovered"]
    );
    assert_eq!(sidecar.run("disk show reused").ok()["volume_id"], reused);
    sidecar.assert_settled(&plugin);
}

#[test]
fn what_could_not_be_placed_keeps_the_ledger_waiting_until_it_is_given_up() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure(PROFILE).start();
    sidecar.create("plain");
    let flagged = sidecar.create("flagged --profile fast");
    lose_ledger(&mut sidecar);
    sidecar.unset("profiles.fast").start();
    let report = sidecar.run("recover --yes").exits(3);
    assert_eq!(results(&report), ["flagged=unplaced", "plain=recovered"]);
    assert_creates_wait(&sidecar, "other");

    sidecar.run("recover --afresh --dry-run").ok();
    assert_creates_wait(&sidecar, "other");
    assert_contains(
        results(&sidecar.run("recover --afresh --yes").ok()).join(" "),
        &["flagged=given_up"],
    );
    sidecar.restart();
    sidecar.create("flagged");
    assert_eq!(plugin.volumes().len(), 3);
    let kept = fs::read_to_string(inventory_dir(&sidecar).join("given-up.jsonl"));
    assert_contains(kept.unwrap(), &[&flagged]);
}

#[test]
fn adopting_or_ignoring_by_hand_ends_the_wait_too() {
    let (_plugin, mut sidecar) = started();
    let [a, b] = ["a", "b"].map(|name| sidecar.create(name));
    lose_ledger(&mut sidecar);
    sidecar.start();
    sidecar
        .run(format!("disk adopt renamed --volume-id {a}"))
        .ok();
    assert_creates_wait(&sidecar, "a");
    sidecar.run(format!("untracked ignore {b}")).ok();
    sidecar.wait_for("disk create a --size 1GiB", |_| true);
}

#[test]
fn a_first_start_beside_other_peoples_volumes_does_not_wait_nor_does_losing_an_empty_ledger() {
    let (plugin, mut sidecar) = prepared();
    plugin.control().seed("theirs", 3, 1 << 30).unwrap();
    sidecar.start();
    sidecar.create("data");
    wait_inventory(&sidecar, &["disk/data"]);
    sidecar.run("disk destroy data").ok();
    lose_ledger(&mut sidecar);
    sidecar.start();
    sidecar.create("data");
}

#[test]
fn without_an_inventory_a_ledger_moved_aside_is_a_sign() {
    let (_plugin, mut sidecar) = started();
    let volume = sidecar.create("data");
    sidecar.stop();
    fs::rename(sidecar.ledger(), sidecar.ledger().with_extension("broken")).unwrap();
    fs::remove_dir_all(inventory_dir(&sidecar)).unwrap();
    sidecar.start();
    assert_creates_wait(&sidecar, "data");
    assert_eq!(
        results(&sidecar.run("recover --yes").exits(3)),
        ["?=unknown"]
    );
    sidecar
        .run(format!("disk adopt data --volume-id {volume}"))
        .ok();
    sidecar.run("recover --yes").ok();
    sidecar.create("other");
}

#[test]
fn with_nothing_left_on_the_machine_our_names_in_a_listing_are_a_sign() {
    let (plugin, mut sidecar) = prepared();
    let id = Quirk::NewId("vg0/dw-0123456789abcdefghijklmno".into());
    plugin.inject(fake_plugin::Fault::on(Rpc::CreateVolume).times(1).quirk(id));
    sidecar.start();
    sidecar.create("data");
    lose_ledger(&mut sidecar);
    fs::remove_dir_all(inventory_dir(&sidecar)).unwrap();
    sidecar.start();
    assert_creates_wait(&sidecar, "data");
    sidecar.run("recover --afresh --yes").ok();
    sidecar.restart();
    sidecar.create("data");
}

#[test]
fn an_inventory_that_is_gone_damaged_or_behind_is_made_again_from_the_ledger() {
    let (_plugin, mut sidecar) = started();
    sidecar.create("old");
    sidecar.stop();
    let file = inventory_dir(&sidecar).join("inventory.db");
    let stale = fs::read(&file).unwrap();
    sidecar.start();
    sidecar.run("disk destroy old").ok();
    sidecar.create("new");
    for contents in [None, Some(vec![7; 8192]), Some(stale)] {
        sidecar.stop();
        fs::remove_dir_all(inventory_dir(&sidecar)).unwrap();
        if let Some(contents) = contents {
            fs::create_dir(inventory_dir(&sidecar)).unwrap();
            fs::write(&file, contents).unwrap();
        }
        sidecar.start();
        wait_inventory(&sidecar, &["disk/new"]);
        sidecar.run("reconcile").ok();
    }
}

#[test]
fn the_inventory_can_be_put_elsewhere_and_falls_back_into_the_state_directory() {
    let (_plugin, mut sidecar) = prepared();
    fs::write(inventory_dir(&sidecar), "in the way").unwrap();
    for place in ["inventory", "../../elsewhere"] {
        sidecar.start();
        sidecar.create("data");
        eventually("the copy", || {
            let log = fs::read(sidecar.state_dir().join(place).join("inventory.db-wal"));
            String::from_utf8_lossy(&log.unwrap_or_default()).contains("disk/data")
        });
        lose_ledger(&mut sidecar);
        sidecar.start();
        assert_eq!(
            results(&sidecar.run("recover --yes").ok()),
            ["data=recovered"]
        );
        sidecar.stop();
        let elsewhere = sidecar.world().path("elsewhere");
        sidecar.configure(format!("inventory_dir = {elsewhere:?}"));
    }
}

#[test]
fn more_than_a_page_of_records_comes_back() {
    let (plugin, mut sidecar) = started();
    let table = |n| format!("[disks.d{n}]\nsize = '1MiB'\n");
    sidecar
        .world()
        .write("disks.toml", (0..260).map(table).collect::<String>());
    sidecar.run("apply disks.toml").ok();
    sidecar.stop();
    fs::remove_dir_all(inventory_dir(&sidecar)).unwrap();
    sidecar.start();
    let mut names: Vec<_> = (0..260).map(|n| format!("disk/d{n}")).collect();
    names.sort();
    wait_inventory(
        &sidecar,
        &names.iter().map(String::as_str).collect::<Vec<_>>(),
    );
    lose_ledger(&mut sidecar);
    sidecar.start();
    assert_eq!(
        sidecar.run("recover --yes").ok()["items"].column("result"),
        ["recovered"; 260]
    );
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_snapshot_is_adopted_if_the_plugin_has_it_and_then_restores() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    write(&publish(&sidecar, "data", "web")).unwrap();
    let id = plugin
        .control()
        .create_snapshot("theirs", &volume)
        .unwrap()
        .id;
    sidecar
        .run("snapshot adopt nightly --snapshot-id no-such-thing")
        .refused("not_found");
    let adopt = format!("snapshot adopt nightly --snapshot-id {id} --disk data");
    sidecar.run(format!("{adopt} --dry-run")).ok();
    assert!(sidecar.run("snapshot list").ok().items().is_empty());
    let adopted = sidecar.run(&adopt).ok();
    assert_eq!(
        [adopted.text("kind"), adopted.text("snapshot_id")],
        ["ADOPT_SNAPSHOT", &id]
    );
    assert_eq!(sidecar.run(&adopt).ok()["id"], adopted["id"]);
    sidecar
        .run(format!("snapshot adopt twin --snapshot-id {id}"))
        .refused("volume_taken");
    sidecar.run("disk create copy --from-snapshot nightly").ok();
    assert!(holds_data(&publish(&sidecar, "copy", "web")));

    let raw = plugin
        .control()
        .create_volume("raw", 1 << 30, Access::Block)
        .unwrap();
    plugin.control().create_snapshot("of-raw", &raw.id).unwrap();
    let found = findings(&sidecar, "untracked")
        .into_iter()
        .find(|it| it["snapshot_id"].is_string());
    repair(&sidecar, &found.unwrap(), "weekly --block --size 1GiB").ok();
    sidecar
        .run("disk create device --from-snapshot weekly")
        .ok();
    assert_eq!(sidecar.run("disk show device").ok()["block"], true);
}
