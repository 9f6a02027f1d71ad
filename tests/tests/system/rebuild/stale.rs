//! Records that a restored ledger has as they were, when the inventory or a note knows better.

use fake_plugin::{Fault, Rpc, Step};
use std::{
    fs,
    path::{Path, PathBuf},
};

use super::*;
use crate::using::*;

#[test]
fn a_holder_that_came_after_the_backup_keeps_its_mount() {
    for (options, recovers) in [("", true), ("", false), ("--profile one", true)] {
        let (plugin, mut sidecar) = prepared();
        let profile = "profiles.one.access_mode = 'single-node-single-writer'";
        if !options.is_empty() {
            sidecar.configure(profile);
        }
        sidecar.start();
        sidecar.create(format!("data {options}"));
        publish(&sidecar, "data", "old");
        let backup = back_up(&sidecar);
        unpublish(&sidecar, "data", "old");
        let path = publish(&sidecar, "data", "new");
        write(&path).unwrap();
        restore(&mut sidecar, &backup);
        sidecar.run("plugin resume fake").ok();
        assert_eq!(findings(&sidecar, "stray_mount").len(), 1);
        if recovers {
            assert_eq!(
                results(&sidecar.run("recover --yes").ok()),
                ["data=taken_over"]
            );
        }
        unpublish(&sidecar, "data", "old");
        assert_contains(sidecar.run("disk destroy data").refused("held"), &["new"]);
        assert!(holds_data(&path));
        sidecar.run("reconcile").ok();
        unpublish(&sidecar, "data", "new");
        assert_down(&sidecar, &plugin);
    }
}

/// Restores a ledger in which `db` is leaving, although it has since come back and written to the
/// disk. Returns that unpublish, and the path.
fn leaving_in_the_backup(sidecar: &mut Sidecar, options: &str) -> (String, PathBuf) {
    sidecar.create("data");
    let holder = format!("db {options}");
    publish(sidecar, "data", &holder);
    sidecar.run("plugin pause fake").ok();
    let stale = sidecar.begin("disk unpublish data --holder db");
    let backup = back_up(sidecar);
    sidecar.run("plugin resume fake").ok();
    sidecar.run(format!("op wait {stale}")).ok();
    let path = publish(sidecar, "data", &holder);
    write(&path).unwrap();
    if !options.is_empty() {
        // A mark that a mount which is taken down and made again would lack.
        let mark = r#"mount -o remount,bind,nodiratime "$1""#;
        sidecar.world().shell(mark, &[&path]);
    }
    restore(sidecar, &backup);
    (stale, path)
}

/// Asserts that the unpublish ends without having touched the mount.
#[track_caller]
fn assert_spared(plugin: &Plugin, sidecar: &Sidecar, stale: &str, path: &Path) {
    let overtaken = sidecar.run(format!("op wait {stale}")).exits(1);
    assert_eq!(overtaken["state"], "cancelled");
    assert_eq!(plugin.calls(Rpc::NodeUnpublishVolume).len(), 1);
    assert!(holds_data(path));
    if !path.starts_with(sidecar.state_dir()) {
        let flags = sidecar
            .world()
            .shell(r#"findmnt -no OPTIONS "$1""#, &[path]);
        assert_contains(flags, &["nodiratime"]);
    }
    unpublish(sidecar, "data", "db");
    assert_down(sidecar, plugin);
}

/// No option, and as root also a directory of the holder's own.
fn with_and_without_at(mut test: impl FnMut(Plugin, Sidecar, &str)) {
    for has_at in [false, true] {
        if !has_at || need_root() {
            let (plugin, sidecar) = started();
            let at = format!("--at {}", sidecar.world().path("db").display());
            test(plugin, sidecar, if has_at { &at } else { "" });
        }
    }
}

#[test]
fn an_unpublish_that_was_pending_in_the_backup_spares_a_later_mount() {
    with_and_without_at(|plugin, mut sidecar, options| {
        let (stale, path) = leaving_in_the_backup(&mut sidecar, options);
        sidecar.run("plugin resume fake").ok();
        let field = if options.is_empty() {
            "last_error"
        } else {
            "waiting_on"
        };
        sidecar.wait_for(format!("op show {stale}"), |it| {
            it[field].to_string().contains("diskward recover")
        });
        assert!(holds_data(&path), "{options}");
        sidecar.run("recover --yes").ok();
        assert_spared(&plugin, &sidecar, &stale, &path);
    });
}

#[test]
fn it_spares_a_holder_that_is_put_on_record_just_before_its_step() {
    with_and_without_at(|plugin, mut sidecar, options| {
        let holds = sidecar.world().path("sidecar");
        sidecar.env("DISKWARD_HOLDS", holds.to_str().unwrap());
        let (stale, path) = leaving_in_the_backup(&mut sidecar, options);
        let hold = holds.join("unpublishing");
        fs::write(&hold, "").unwrap();
        sidecar.run("plugin resume fake").ok();
        eventually("the step to be planned", || {
            fs::metadata(&hold).unwrap().len() > 0
        });
        sidecar.begin(format!("disk publish data --holder db {options}"));
        fs::remove_file(hold).unwrap();
        assert_spared(&plugin, &sidecar, &stale, &path);
    });
}

#[test]
fn a_note_that_lags_an_unpublish_brings_no_holder_back_before_or_after_a_restore() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    publish(&sidecar, "data", "stays");
    for _ in 0..2 {
        publish(&sidecar, "data", "leaves");
        unpublish(&sidecar, "data", "leaves");
        sidecar.run("reconcile").ok();
        let backup = back_up(&sidecar);
        sidecar.run("plugin pause fake").ok();
        restore(&mut sidecar, &backup);
        fs::remove_file(backup).unwrap();
        sidecar.run("plugin resume fake").ok();
        sidecar.run("reconcile").ok();
    }
    unpublish(&sidecar, "data", "stays");
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_volume_that_got_another_name_after_the_backup_gets_it_back() {
    let (_plugin, mut sidecar) = started();
    let volume = sidecar.create("tmp");
    let backup = back_up(&sidecar);
    sidecar.run("disk forget tmp --yes").ok();
    sidecar
        .run(format!("disk adopt prod --volume-id {volume}"))
        .ok();
    publish(&sidecar, "prod", "db");
    restore(&mut sidecar, &backup);
    sidecar.run("plugin resume fake").ok();
    assert_creates_wait(&sidecar, "prod");
    let report = sidecar.run("recover --yes").exits(3);
    assert_eq!(results(&report), ["?=stray", "prod=unplaced"]);
    assert_contains(report.to_string(), &["diskward disk forget tmp"]);
    sidecar.run("disk forget tmp --yes").ok();
    let report = sidecar.run("recover --yes").ok();
    assert_eq!(results(&report), ["prod=recovered", "prod=taken_over"]);
}

#[test]
fn with_a_backup_and_no_inventory_the_notes_bring_back_what_is_mounted() {
    let (_plugin, mut sidecar) = started();
    let backup = back_up(&sidecar);
    sidecar.create("data");
    publish(&sidecar, "data", "db");
    sidecar.stop();
    fs::remove_dir_all(inventory_dir(&sidecar)).unwrap();
    fs::copy(backup, sidecar.ledger()).unwrap();
    sidecar.start();
    sidecar.run("plugin resume fake").ok();
    assert_creates_wait(&sidecar, "data");
    let report = sidecar.run("recover --yes").ok();
    assert_eq!(results(&report), ["data=recovered", "data=taken_over"]);
}

#[test]
fn a_mount_that_has_no_note_gets_one_at_the_next_start() {
    let (_plugin, mut sidecar) = started();
    sidecar.create("data");
    let note = publish(&sidecar, "data", "db").with_file_name("disk.json");
    fs::remove_file(&note).unwrap();
    sidecar.restart();
    eventually("the note to be written", || note.exists());
    lose_ledger(&mut sidecar);
    sidecar.start();
    let report = sidecar.run("recover --yes").ok();
    assert_eq!(results(&report), ["data=recovered", "data=taken_over"]);
}

#[test]
fn protection_that_is_newer_than_the_backup_holds_and_comes_back() {
    let (plugin, mut sidecar) = started();
    let names = ["doomed", "kept", "released"];
    names.iter().for_each(|name| drop(sidecar.create(name)));
    sidecar.run("plugin pause fake").ok();
    let destroy = sidecar.begin("disk destroy doomed");
    let backup = back_up(&sidecar);
    sidecar.run(format!("op cancel {destroy}")).ok();
    for name in names {
        sidecar.run(format!("disk protect {name}")).ok();
    }
    restore(&mut sidecar, &backup);
    sidecar.run("plugin resume fake").ok();
    publish(&sidecar, "kept", "db");
    unpublish(&sidecar, "kept", "db");
    sidecar.run("disk unprotect released").ok();
    // Not a kill, which could come before the inventory has followed.
    sidecar.stop();
    sidecar.start();
    sidecar.run("disk destroy kept").refused("wrong_state");
    let report = sidecar.run("recover --yes").ok();
    assert_eq!(results(&report), ["doomed=recovered", "kept=recovered"]);
    for name in ["doomed", "kept"] {
        sidecar
            .run(format!("disk destroy {name}"))
            .refused("protected");
    }
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
    sidecar.run("disk unprotect kept").ok();
    sidecar.run("disk destroy kept").ok();
    sidecar.assert_settled(&plugin);
}

#[test]
fn an_old_copy_of_the_whole_state_directory_opens_paused_and_a_current_one_does_not() {
    let (_plugin, mut sidecar) = started();
    let (state, world) = (sidecar.state_dir(), sidecar.world().clone());
    let copy = |name: &str| {
        let mut copy = world.command("cp");
        copy.arg("-a").arg(&state).arg(world.path(name));
        assert!(world.spawn(&mut copy).wait().status.success());
    };
    sidecar.stop();
    copy("old");
    sidecar.start();
    sidecar.create("data");
    sidecar.stop();
    copy("current");
    for (name, is_paused) in [("current", false), ("old", true)] {
        fs::remove_dir_all(&state).unwrap();
        fs::rename(world.path(name), &state).unwrap();
        sidecar.start();
        let paused = &sidecar.run("plugin list").ok()[0]["paused"];
        assert_eq!(paused.is_string(), is_paused, "{name}");
        sidecar.stop();
    }
}

#[test]
fn a_publish_that_was_pending_in_the_backup_is_not_undone_under_its_holder() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    let fault = Fault::on(Rpc::NodePublishVolume).times(1);
    plugin.inject(fault.after(Step::hold("mounted")));
    let stale = sidecar.begin("disk publish data --holder db");
    plugin.wait_held("mounted");
    let backup = back_up(&sidecar);
    plugin.release("mounted");
    let path = PathBuf::from(sidecar.run(format!("op wait {stale}")).ok().text("path"));
    write(&path).unwrap();
    restore(&mut sidecar, &backup);
    let cancelled = sidecar.run(format!("op cancel {stale}")).ok();
    assert_contains(cancelled.text("message"), &["db still holds"]);
    sidecar.run("plugin resume fake").ok();
    // This queues behind whatever the cancel has left to do.
    sidecar.run("disk modify data --param a=b").ok();
    assert!(holds_data(&path));
    assert_contains(sidecar.run("disk destroy data").refused("held"), &["db"]);
    unpublish(&sidecar, "data", "db");
    assert_down(&sidecar, &plugin);
}
