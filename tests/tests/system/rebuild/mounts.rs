//! Mounts that no record explains.

use std::path::Path;

use fake_plugin::{Code, Fault, Quirk, Rpc};
use serde_json::json;

use super::*;
use crate::using::*;

/// Asserts that the mount has its data, and that nothing was ever undone or deleted.
#[track_caller]
fn assert_untouched(plugin: &Plugin, path: &Path) {
    assert!(holds_data(path));
    for rpc in DOWN.into_iter().chain([Rpc::DeleteVolume]) {
        assert_eq!(plugin.calls(rpc).len(), 0, "{rpc:?}");
    }
}

/// A disk `data` that `db` has published since the backup on which the sidecar runs.
fn published_since_the_backup(options: &str) -> (Plugin, Sidecar, PathBuf) {
    let (plugin, mut sidecar) = started();
    sidecar.create(format!("data {options}"));
    let backup = back_up(&sidecar);
    let path = publish(&sidecar, "data", "db");
    write(&path).unwrap();
    restore(&mut sidecar, &backup);
    sidecar.run("plugin resume fake").ok();
    (plugin, sidecar, path)
}

/// Starts on a new ledger, with nothing to say whose the mount at `path` is.
fn lose_all_but_the_mount(sidecar: &mut Sidecar, path: &Path) {
    lose_ledger(sidecar);
    fs::remove_dir_all(inventory_dir(sidecar)).unwrap();
    fs::remove_file(path.with_file_name("disk.json")).unwrap();
    sidecar.start();
}

#[test]
fn a_mount_newer_than_the_backup_stops_a_destroy_and_is_taken_over_in_place() {
    for options in ["", "--block"] {
        let (plugin, sidecar, path) = published_since_the_backup(options);
        let dir = path.parent().unwrap().to_str().unwrap();
        assert_contains(sidecar.run("disk destroy data").refused("held"), &[dir]);
        sidecar
            .run("disk publish data --holder db --read-only")
            .refused("held");
        unpublish(&sidecar, "data", "somebody-else");
        let [stray] = &findings(&sidecar, "stray_mount")[..] else {
            panic!()
        };
        assert_eq!(
            repair(&sidecar, stray, "").ok().text("path"),
            path.to_str().unwrap()
        );
        assert_untouched(&plugin, &path);
        sidecar.run("reconcile").ok();
        unpublish(&sidecar, "data", "db");
        assert_down(&sidecar, &plugin);
        sidecar.run("disk destroy data").ok();
    }
}

#[test]
fn a_stray_mount_is_released_by_its_holders_name_or_without_one() {
    for holder in ["db", "unrecorded"] {
        let (plugin, sidecar, _) = published_since_the_backup("");
        unpublish(&sidecar, "data", holder);
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn a_takeover_that_fails_or_is_cancelled_undoes_nothing() {
    let (plugin, sidecar, path) = published_since_the_backup("");
    for rpc in UP {
        plugin.inject(refuse(rpc, Code::InvalidArgument));
        sidecar.run("disk publish data --holder db").exits(1);
        plugin.heal();
        plugin.inject(Fault::on(rpc).after(fake_plugin::Step::hold("done")));
        let id = sidecar.begin("disk publish data --holder db");
        plugin.wait_held("done");
        sidecar.run(format!("op cancel {id}")).ok();
        plugin.heal();
        sidecar.wait_for("disk show data", |disk| disk["holders"] == json!([]));
        assert_untouched(&plugin, &path);
        assert_eq!(findings(&sidecar, "stray_mount").len(), 1);
    }
}

#[test]
fn a_destroy_that_was_pending_in_the_backup_waits_for_the_mount() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    sidecar.run("plugin pause fake").ok();
    let destroy = sidecar.begin("disk destroy data");
    let backup = back_up(&sidecar);
    sidecar.run(format!("op cancel {destroy}")).ok();
    sidecar.run("plugin resume fake").ok();
    let path = publish(&sidecar, "data", "db");
    write(&path).unwrap();
    restore(&mut sidecar, &backup);
    sidecar.run("plugin resume fake").ok();
    sidecar.wait_for(format!("op show {destroy}"), |it| {
        it["last_error"].to_string().contains("is mounted under")
    });
    assert_untouched(&plugin, &path);
    unpublish(&sidecar, "data", "unrecorded");
    sidecar.run(format!("op wait {destroy}")).ok();
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_leftover_in_the_backup_does_not_delete_a_volume_that_was_put_to_use() {
    let (plugin, mut sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).after(fake_plugin::Step::Fail(Code::Unavailable)));
    let create = sidecar.begin("disk create unwanted --size 1GiB");
    plugin.wait_answered(Rpc::CreateVolume, 1);
    sidecar.run("plugin pause fake").ok();
    sidecar.run(format!("op cancel {create}")).ok();
    let leftover =
        sidecar.wait_for("leftover list", |it| it.to_string().contains("resume"))[0].text("id");
    let backup = back_up(&sidecar);
    plugin.heal();
    sidecar
        .run(format!("leftover dismiss {leftover} --yes"))
        .ok();
    sidecar.run("plugin resume fake").ok();
    sidecar
        .run(format!(
            "disk adopt data --volume-id {}",
            plugin.volumes()[0]
        ))
        .ok();
    let path = publish(&sidecar, "data", "db");
    write(&path).unwrap();
    sidecar.stop();
    fs::remove_dir_all(inventory_dir(&sidecar)).unwrap();
    fs::remove_file(path.with_file_name("disk.json")).unwrap();
    fs::copy(backup, sidecar.ledger()).unwrap();
    sidecar.start();
    sidecar.run("plugin resume fake").ok();
    sidecar.wait_for("leftover list", |it| {
        it.to_string().contains("is mounted under")
    });
    assert_untouched(&plugin, &path);
}

#[test]
fn after_a_lost_ledger_an_adopted_disk_is_published_where_it_is_mounted() {
    let (plugin, mut sidecar) = started();
    let volume = sidecar.create("data");
    let path = publish(&sidecar, "data", "db");
    write(&path).unwrap();
    lose_ledger(&mut sidecar);
    sidecar.start();
    sidecar.run("recover --afresh --yes").ok();
    sidecar
        .run(format!("untracked delete {volume} --yes"))
        .refused("held");
    sidecar
        .run(format!("disk adopt found --volume-id {volume}"))
        .ok();
    assert_eq!(publish(&sidecar, "found", "another"), path);
    assert_untouched(&plugin, &path);
    unpublish(&sidecar, "found", "another");
    assert_down(&sidecar, &plugin);
}

#[test]
fn the_note_beside_a_mount_is_enough_to_bring_back_its_disk_and_holders() {
    let (plugin, mut sidecar) = prepared();
    sidecar
        .configure("profiles.shared = { access_mode = 'multi-node-multi-writer' }")
        .start();
    sidecar.create("data --profile shared");
    let paths = ["a", "b --read-only"].map(|holder| publish(&sidecar, "data", holder));
    write(&paths[0]).unwrap();
    lose_ledger(&mut sidecar);
    fs::remove_dir_all(inventory_dir(&sidecar)).unwrap();
    sidecar.start();
    assert_creates_wait(&sidecar, "data");
    let expected = ["data=recovered", "data=taken_over", "data=taken_over"];
    assert_eq!(results(&sidecar.run("recover --dry-run").ok()), expected);
    assert_eq!(results(&sidecar.run("recover --yes").ok()), expected);
    let disk = sidecar.run("disk show data").ok();
    assert_eq!(
        disk["holds"].column("path"),
        paths.clone().map(|it| it.display().to_string())
    );
    assert_eq!(disk["profile"], "shared");
    assert_untouched(&plugin, &paths[1]);
    sidecar.run("reconcile").ok();
}

#[test]
fn the_last_holder_on_record_leaves_the_staging_to_one_that_is_not() {
    let (plugin, mut sidecar) = prepared();
    sidecar
        .configure("profiles.shared = { access_mode = 'multi-node-multi-writer' }")
        .start();
    sidecar.create("data --profile shared");
    publish(&sidecar, "data", "a");
    let backup = back_up(&sidecar);
    let path = publish(&sidecar, "data", "b");
    write(&path).unwrap();
    restore(&mut sidecar, &backup);
    sidecar.run("plugin resume fake").ok();
    assert_contains(
        unpublish(&sidecar, "data", "a").text("message"),
        &["stays mounted"],
    );
    assert!(holds_data(&path) && plugin.calls(Rpc::NodeUnstageVolume).is_empty());
    assert_eq!(publish(&sidecar, "data", "b"), path);
    unpublish(&sidecar, "data", "b");
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_container_that_the_ledger_has_lost_outlasts_the_next_one() {
    let (plugin, mut sidecar) = prepared();
    let driver = VolumeDriver::configure(&mut sidecar, "release_after = '1h'");
    sidecar.start();
    sidecar.create("data");
    let backup = back_up(&sidecar);
    let path = driver.mount("data", "first").unwrap();
    write(&path).unwrap();
    restore(&mut sidecar, &backup);
    sidecar.run("plugin resume fake").ok();
    assert_eq!(driver.mount("data", "second").unwrap(), path);
    driver.unmount("data", "second");
    assert_untouched(&plugin, &path);
    driver.unmount("data", "first");
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_mount_without_a_note_is_known_by_what_is_mounted() {
    let (plugin, mut sidecar) = started();
    let volume = sidecar.create("data");
    let path = publish(&sidecar, "data", "db");
    write(&path).unwrap();
    lose_all_but_the_mount(&mut sidecar, &path);
    assert_creates_wait(&sidecar, "data");
    assert_eq!(findings(&sidecar, "stray_mount")[0]["volume_id"], volume);
    sidecar
        .run(format!("disk adopt data --volume-id {volume}"))
        .ok();
    assert_eq!(publish(&sidecar, "data", "db"), path);
    assert_untouched(&plugin, &path);
}

#[test]
fn a_mount_that_nothing_identifies_guards_every_volume_that_it_could_be() {
    let (plugin, mut sidecar) = started();
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .quirk(Quirk::NewId("opaque".into())),
    );
    let [volume, other] = ["data", "other"].map(|name| sidecar.create(name));
    let path = publish(&sidecar, "data", "db");
    write(&path).unwrap();
    lose_all_but_the_mount(&mut sidecar, &path);
    sidecar.run("recover --afresh --yes").ok();
    for id in [&volume, &other] {
        sidecar
            .run(format!("untracked delete {id} --yes"))
            .refused("held");
    }
    sidecar
        .run(format!("disk adopt data --volume-id {volume}"))
        .ok();
    // It is staged elsewhere, so this fails, and its undo gets as far as the unstage.
    sidecar.run("disk publish data --holder db").exits(1);
    sidecar.wait_for("plugin list", |it| {
        it[0]["stuck"].to_string().contains("may be this one")
    });
    assert_untouched(&plugin, &path);

    repair(&sidecar, &findings(&sidecar, "stray_mount")[0], "data").ok();
    assert_eq!(publish(&sidecar, "data", "db"), path);
    assert_untouched(&plugin, &path);
    sidecar.run(format!("untracked delete {other} --yes")).ok();
    sidecar.create("new");
    sidecar.run("disk destroy new").ok();
}

#[test]
fn a_mount_that_went_along_with_the_state_directory_is_still_found() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    let path = publish(&sidecar, "data", "db");
    write(&path).unwrap();
    sidecar.stop();
    let aside = sidecar.state_dir().with_extension("old");
    fs::rename(sidecar.state_dir(), &aside).unwrap();
    let path = aside.join(path.strip_prefix(sidecar.state_dir()).unwrap());
    if !need_root() {
        return;
    }
    sidecar.start();
    sidecar.run("recover --yes").json();
    sidecar.run("disk destroy data").refused("held");
    assert_untouched(&plugin, &path);
}

#[test]
fn an_unknown_mount_does_not_hold_up_the_teardown_of_one_that_was_taken_over() {
    let (plugin, mut sidecar) = started();
    let opaque = Quirk::NewId("opaque".into());
    plugin.inject(Fault::on(Rpc::CreateVolume).times(1).quirk(opaque));
    let [_, volume] = ["unknown", "data"].map(|name| sidecar.create(name));
    let [unknown, path] = ["unknown", "data"].map(|name| publish(&sidecar, name, "db"));
    lose_all_but_the_mount(&mut sidecar, &unknown);
    sidecar
        .run(format!("disk adopt found --volume-id {volume}"))
        .ok();
    assert_eq!(publish(&sidecar, "found", "db"), path);
    unpublish(&sidecar, "found", "db");
    assert_eq!(plugin.state().attachments.len(), 1);
}
