//! `disk publish --at`, judged by the mount table and by where writes land.

use std::os::unix::fs::{PermissionsExt, chown, symlink};

use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::*;

#[test]
fn a_disk_is_at_its_directory_until_it_is_unpublished_and_leaves_it_as_it_was() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (world, volume) = (sidecar.world(), sidecar.create("data"));
    let existing = world.path("existing");
    fs::create_dir(&existing).unwrap();
    chown(&existing, Some(1234), Some(4321)).unwrap();
    fs::set_permissions(&existing, fs::Permissions::from_mode(0o2750)).unwrap();

    let is_labelled = setxattr(&existing, "user.note", b"kept", XattrFlags::empty()).is_ok();

    for dir in ["existing", "new/and/deep"] {
        let at = publish_at(&sidecar, "data", "web", dir);
        write(&at).unwrap();
        assert!(holds_data(&backing(&plugin, &volume)));
        // Asking again, with or without the directory, gives the same and stacks nothing.
        assert_eq!(publish(&sidecar, "data", "web"), at);
        publish_at(&sidecar, "data", "web", dir);
        assert_eq!(world.mounts().iter().filter(|it| **it == at).count(), 1);
        unpublish(&sidecar, "data", "web");
        assert_down(&sidecar, &plugin);
    }
    let left = existing.metadata().unwrap();
    assert_eq!(
        (left.uid(), left.gid(), left.mode() & 0o7777),
        (1234, 4321, 0o2750)
    );
    assert_eq!(
        getxattr(&existing, "user.note", &mut [0; 8]).is_ok(),
        is_labelled
    );
    fs::write(existing.join("file"), "").unwrap();
    assert!(!world.path("new/and/deep").exists());
}

#[test]
fn a_directory_that_would_hide_or_lead_elsewhere_is_refused_before_any_call() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let world = sidecar.world();
    for name in ["data", "other", "raw --block"] {
        sidecar.create(name);
    }
    publish_at(&sidecar, "other", "web", "taken");
    world.shell(
        "mkdir full empty mounted; touch full/.hidden file; mount -t tmpfs none mounted",
        &[""],
    );
    symlink(world.path("empty"), world.path("link")).unwrap();
    let attaches = plugin.calls(Rpc::ControllerPublishVolume).len();

    let cases = [
        ("full", "not empty"),
        ("file", "not a directory"),
        ("file/below", "not a directory"),
        ("link", "symbolic link"),
        ("link/below", "symbolic link"),
        ("mounted", "something else is mounted"),
        ("taken", "something else is mounted"),
        ("taken/within", "disk other is published at"),
        ("sidecar/state/mine", "its own files"),
    ];
    for (dir, why) in cases {
        for dry_run in ["", "--dry-run"] {
            let refused = sidecar.run(format!(
                "disk publish data --holder web --at {dir} {dry_run}"
            ));
            assert_contains(refused.refused("wrong_state"), &[why]);
        }
    }
    let block = sidecar.run("disk publish raw --holder web --at empty");
    assert_contains(block.error(2, "invalid_argument"), &["block device"]);
    let moved = sidecar.run("disk publish other --holder web --at empty");
    assert_contains(moved.refused("held"), &["unpublish it first"]);
    assert_eq!(plugin.calls(Rpc::ControllerPublishVolume).len(), attaches);
    assert!(world.path("full/.hidden").exists() && !world.path("empty/below").exists());
}

#[test]
fn files_that_appear_while_the_disk_is_attached_fail_the_publish_and_stay() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    plugin.inject(Fault::on(Rpc::NodePublishVolume).before(Step::hold("gate")));
    let id = sidecar.begin("disk publish data --holder web --at srv");
    plugin.wait_held("gate");
    sidecar
        .world()
        .shell("mkdir srv; echo mine > srv/file", &[""]);
    plugin.heal();

    assert_contains(
        sidecar
            .run(format!("op wait {id}"))
            .exits(1)
            .text("message"),
        &["not empty"],
    );
    assert_down(&sidecar, &plugin);
    assert_eq!(
        fs::read(sidecar.world().path("srv/file")).unwrap(),
        b"mine\n"
    );
}

#[test]
fn it_takes_no_write_while_it_is_lost_and_comes_back_even_without_its_plugin() {
    let Some((mut plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    let at = publish_at(&sidecar, "data", "web", "srv");
    write(&at).unwrap();
    plugin.kill();
    sidecar.wait_for("status", |it| it["healthy"] == false);

    sidecar
        .world()
        .shell("umount -l srv; ! touch srv/x || mountpoint srv", &[""]);
    sidecar.wait_for("disk show data", |it| {
        it["holds"][0]["state"] == "published"
    });
    assert!(holds_data(&at));
    assert_contains(
        &events(&sidecar, "--disk data", "finding")[0],
        &["srv", "not mounted"],
    );
    assert_contains(
        &events(&sidecar, "--disk data", "repair")[0],
        &["srv", "again"],
    );
}

#[test]
fn it_comes_back_after_a_reboot_unasked() {
    let Some((plugin, mut sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    let at = publish_at(&sidecar, "data", "web", "srv");
    write(&at).unwrap();
    for boot in ["second", "second"] {
        sidecar.kill();
        unmount(&at, UnmountFlags::DETACH).unwrap();
        plugin.control().reboot().unwrap();
        assert!(write(&at).is_err());
        sidecar.env("DISKWARD_BOOT_ID", boot).launch();
        eventually("the disk to be back", || holds_data(&at));
        sidecar.wait_for("op list --state pending", |it| it.items().is_empty());
    }
}

#[test]
fn it_follows_a_fuse_server_that_was_replaced() {
    let Some((mut plugin, sidecar)) = started_as_root("--quirk fuse", "") else {
        return;
    };
    sidecar.create("data");
    let at = publish_at(&sidecar, "data", "web", "srv");
    write(&at).unwrap();
    plugin.restart();
    eventually("the disk to be back", || holds_data(&at));
    unpublish(&sidecar, "data", "web");
    assert_down(&sidecar, &plugin);
}

#[test]
fn an_unpublish_leaves_it_while_it_is_used_but_not_for_a_mere_copy() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    for (namespace, script) in [
        (false, "cd $0"),
        (true, "cd $0"),
        (true, "mkdir -p in; mount --bind $0 in"),
    ] {
        let at = publish_at(&sidecar, "data", "web", "srv");
        let _bystander = user(sidecar.world(), true, "true", &at);
        let occupant = user(sidecar.world(), namespace, script, &at);
        let id = sidecar.begin("disk unpublish data --holder web");
        wait_waiting(&sidecar, &id, &format!("process {}", occupant.pid()));
        write(&at).unwrap();
        drop(occupant);
        sidecar.run(format!("op wait {id}")).ok();
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn holders_have_directories_of_their_own_or_share_one() {
    let config = "[profiles.many]\naccess_mode = 'single-node-multi-writer'";
    let Some((plugin, sidecar)) = started_as_root("", config) else {
        return;
    };
    for (disk, options) in [("one", ""), ("many", "--profile many")] {
        sidecar.create(format!("{disk} {options}"));
        let [a, b, _] = [("a", "a"), ("b", "b"), ("c", "b")]
            .map(|(holder, dir)| publish_at(&sidecar, disk, holder, dir));
        write(&a).unwrap();
        let occupant = user(sidecar.world(), false, "cd $0", &b);

        unpublish(&sidecar, disk, "a");
        unpublish(&sidecar, disk, "b");
        assert!(!a.exists() && holds_data(&b));
        drop(occupant);
        unpublish(&sidecar, disk, "c");
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn one_that_a_forced_unpublish_left_to_its_user_goes_with_the_last_holder() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    let [_, b] = ["a", "b"].map(|it| publish_at(&sidecar, "data", it, it));
    let occupant = user(sidecar.world(), false, "cd $0", &b);
    let forced = sidecar
        .run("disk unpublish data --holder b --force --yes")
        .ok();
    assert_contains(forced.text("message"), &["/b is in use"]);
    write(&b).unwrap();

    drop(occupant);
    unpublish(&sidecar, "data", "a");
    assert_down(&sidecar, &plugin);
    assert!(!b.exists());
}

#[test]
fn a_link_in_place_of_a_parent_leads_no_teardown_to_another_disk() {
    let Some((_plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let [kept, _] = [("kept", "srv/db"), ("going", "home/db")].map(|(disk, dir)| {
        sidecar.create(disk);
        publish_at(&sidecar, disk, "web", dir)
    });
    write(&kept).unwrap();
    sidecar
        .world()
        .shell("umount home/db; mv home old; ln -s srv home", &[""]);
    unpublish(&sidecar, "going", "web");

    assert!(holds_data(&kept));
    unmount(&kept, UnmountFlags::DETACH).unwrap();
    assert!(write(&kept).is_err());
}

#[test]
fn a_publish_that_fails_before_it_mounts_leaves_the_directory_untouched() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    let at = sidecar.world().path("srv");
    fs::create_dir(&at).unwrap();
    let open = fs::File::open(&at).unwrap();
    plugin.inject(Fault::on(Rpc::NodeStageVolume).before(Step::Fail(Code::InvalidArgument)));
    sidecar
        .run("disk publish data --holder web --at srv")
        .exits(1);
    sidecar.wait_for("op list --state pending", |it| it.items().is_empty());
    assert_ne!(open.metadata().unwrap().nlink(), 0);
}

#[test]
fn a_publish_that_calls_off_an_unpublish_gets_its_directory_back() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    let at = publish_at(&sidecar, "data", "web", "srv");
    write(&at).unwrap();
    plugin.inject(Fault::on(Rpc::NodeUnpublishVolume).before(Step::hold("gate")));
    sidecar.begin("disk unpublish data --holder web");
    plugin.wait_held("gate");
    let id = sidecar.begin("disk publish data --holder web");
    plugin.heal();
    sidecar.run(format!("op wait {id}")).ok();
    assert!(holds_data(&at));
}

#[test]
fn a_reader_gets_a_read_only_directory() {
    let Some((_plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    let at = publish_at(&sidecar, "data", "web --read-only", "srv");
    assert_eq!(
        write(&at).unwrap_err().kind(),
        std::io::ErrorKind::ReadOnlyFilesystem
    );
}

#[test]
fn somebody_elses_mount_on_top_is_reported_and_never_removed() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    // As under systemd, where whatever is mounted on a copy of a mount appears on the original.
    let target = publish(&sidecar, "data", "web");
    sidecar
        .world()
        .shell("mount --make-shared $1", &[target.display().to_string()]);
    let at = publish_at(&sidecar, "data", "web", "srv");
    sidecar
        .world()
        .shell("mount -t tmpfs none srv; touch srv/theirs", &[""]);
    assert!(!target.join("theirs").exists());
    assert_eq!(findings(&sidecar, "broken_mount").len(), 1);
    let id = sidecar.begin("disk unpublish data --holder web");
    wait_waiting(&sidecar, &id, "on top");
    assert!(at.join("theirs").exists());

    unmount(&at, UnmountFlags::DETACH).unwrap();
    sidecar.run(format!("op wait {id}")).ok();
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_kill_at_any_step_leaves_one_mount_and_then_none() {
    if !need_root() {
        return;
    }
    let steps = [
        ("accepted", "accepted"),
        ("after:NodePublishVolume", "before:NodeUnpublishVolume"),
        (
            "committed:NodePublishVolume",
            "committed:ControllerUnpublishVolume",
        ),
    ];
    for (up, down) in steps {
        let (plugin, mut sidecar) = started();
        sidecar.create("data");
        let at = sidecar.world().path("srv");
        for (point, line, mounts) in [(up, "publish --at srv", 1), (down, "unpublish", 0)] {
            sidecar.stop();
            sidecar.start_crashing_at(point);
            let command = sidecar.spawn(format!("disk {line} data --holder web"));
            sidecar.wait_crashed();
            sidecar.start();
            command.wait().ok();
            let found = sidecar
                .world()
                .mounts()
                .iter()
                .filter(|it| **it == at)
                .count();
            assert_eq!(found, mounts, "{point}");
        }
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn it_is_still_its_holders_after_the_ledger_is_lost() {
    let Some((plugin, mut sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    let at = publish_at(&sidecar, "data", "web", "srv");
    write(&at).unwrap();
    sidecar.stop();
    sidecar.world().shell("rm sidecar/state/ledger.db*", &[""]);
    sidecar.start();
    sidecar.run("recover --yes").ok();

    assert_eq!(publish(&sidecar, "data", "web"), at);
    assert!(holds_data(&at));
    unpublish(&sidecar, "data", "web");
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_forced_unpublish_without_the_plugin_gives_the_directory_back() {
    let Some((mut plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    let at = publish_at(&sidecar, "data", "web", "srv");
    plugin.kill();
    sidecar.wait_for("status", |it| it["healthy"] == false);
    unpublish(&sidecar, "data", "web --force --yes");
    assert!(!is_mounted(&sidecar, &at) && !at.exists());
}
