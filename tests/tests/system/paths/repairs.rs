//! Mounts that die, hang, are lost or show something else.

use std::{
    io::ErrorKind,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use rustix::mount::{MountFlags, mount_bind, mount_remount};

use super::*;

const NO_STAGING: &str = "--disable STAGE_UNSTAGE_VOLUME";

#[track_caller]
fn assert_takes_no_write(path: &Path) {
    let attempt = fs::create_dir_all(path).and_then(|()| fs::write(path.join("stray"), "lost"));
    assert!(attempt.is_err(), "{} took a write", path.display());
}

#[test]
fn a_dead_mount_is_torn_down_and_mounted_again_under_a_user_of_the_dead_one() {
    for flags in ["", NO_STAGING] {
        let flags = format!("--quirk fuse --quirk refuse-republish {flags}");
        let Some((mut plugin, sidecar)) = started_as_root(&flags, "") else {
            return;
        };
        let (_, path) = in_service(&sidecar, "");
        let _user = user(sidecar.world(), false, "cd $0", &path);
        plugin.kill();
        let dead = fs::read_dir(&path).unwrap_err();
        assert_eq!(dead.kind(), ErrorKind::NotConnected);

        let disk = sidecar.run("disk show data").ok();
        assert_eq!(disk["holds"].column("state"), ["broken"]);
        assert!(disk["holds"][0]["path"].is_null());
        assert_contains(broken(&sidecar)[0].text("detail"), &["is dead"]);
        assert_contains(
            sidecar.run_plain("status").stdout,
            &["disk data", "is dead"],
        );
        let asking = sidecar.spawn("disk publish data --holder web");
        plugin.start();
        assert_eq!(asking.wait().ok().text("path"), path.to_str().unwrap());
        assert!(holds_data(&path));
        assert_eq!(broken(&sidecar), [] as [Value; 0]);
        unpublish(&sidecar, "data", "web");
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn a_sound_mount_takes_no_call_and_needs_no_plugin() {
    let Some((mut plugin, sidecar)) = started_as_root("--quirk refuse-republish", "") else {
        return;
    };
    let (_, path) = in_service(&sidecar, "");
    assert_eq!(publish(&sidecar, "data", "web"), path);
    assert_eq!(broken(&sidecar), [] as [Value; 0]);
    plugin.kill();
    assert_eq!(publish(&sidecar, "data", "other"), path);
    assert_eq!(steps(&plugin), UP);
}

#[test]
fn a_hung_mount_is_reported_is_left_alone_and_stalls_nothing_else() {
    let Some((plugin, mut sidecar)) = started_as_root("--quirk fuse", "") else {
        return;
    };
    let mut other = sidecar.world().plugin("other");
    other.start();
    sidecar.attach(&other).restart();
    let (_, path) = in_service(&sidecar, "--plugin fake");
    let signal = |signal| {
        let pid = rustix::process::Pid::from_raw(plugin.pids()[0].cast_signed()).unwrap();
        rustix::process::kill_process(pid, signal).unwrap();
    };
    signal(Signal::STOP);
    let id = sidecar.begin("disk publish data --holder web");
    sidecar.create("free --plugin other");
    write(&publish(&sidecar, "free", "web")).unwrap();
    unpublish(&sidecar, "free", "web");
    wait_waiting(&sidecar, &id, "does not answer");
    assert_contains(
        sidecar.run_plain("status").stdout,
        &["disk data", "does not answer"],
    );
    sidecar.stop();

    signal(Signal::CONT);
    sidecar.start();
    assert_eq!(
        sidecar.run(format!("op wait {id}")).ok().text("path"),
        path.to_str().unwrap()
    );
    assert!(holds_data(&path));
    assert_eq!(steps(&plugin), UP);
}

#[test]
fn a_lost_mount_is_repaired_unasked_with_a_finding_and_takes_no_write_meanwhile() {
    for options in ["", "--block"] {
        let config = "reconcile_interval = '1s'";
        let Some((plugin, sidecar)) = started_as_root("--quirk refuse-republish", config) else {
            return;
        };
        let (volume, path) = in_service(&sidecar, options);
        let gates = [
            Rpc::NodeUnpublishVolume,
            Rpc::ControllerPublishVolume,
            Rpc::NodePublishVolume,
        ];
        for rpc in gates {
            plugin.inject(
                Fault::on(rpc)
                    .times(1)
                    .before(Step::hold(format!("{rpc:?}"))),
            );
        }
        plugin.control().lose_mounts(&volume, None).unwrap();
        for rpc in gates {
            plugin.wait_held(&format!("{rpc:?}"));
            assert_takes_no_write(&path);
            assert!(fs::write(&path, "lost").is_err());
            assert_contains(broken(&sidecar)[0].text("detail"), &["is not mounted"]);
            plugin.release(&format!("{rpc:?}"));
        }
        eventually("the repair", || holds_data(&path));
        eventually("the finding to go", || broken(&sidecar).is_empty());
        unpublish(&sidecar, "data", "web");
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn a_driver_that_forgets_a_target_only_by_removing_it_is_let_do_so_and_no_write_gets_through() {
    let flags = "--quirk must-remove-target --quirk refuse-republish";
    let Some((plugin, sidecar)) = started_as_root(flags, "") else {
        return;
    };
    let (volume, path) = in_service(&sidecar, "");
    let third = Fault::on(Rpc::NodeUnpublishVolume).skip(2).times(1);
    plugin.inject(third.after(Step::hold("removed")));
    plugin.control().lose_mounts(&volume, None).unwrap();
    let asking = sidecar.spawn("disk publish data --holder web");
    plugin.wait_held("removed");
    assert!(!path.exists());
    assert_takes_no_write(&path);
    plugin.release("removed");
    asking.wait().ok();
    assert!(holds_data(&path));
}

#[test]
fn after_a_reboot_no_write_gets_through_before_the_sidecar_has_started() {
    let Some((plugin, mut sidecar)) = started_as_root("--quirk refuse-republish", "") else {
        return;
    };
    let (_, path) = in_service(&sidecar, "");
    sidecar.kill();
    plugin.control().reboot().unwrap();
    assert_takes_no_write(&path);
    sidecar.env("DISKWARD_BOOT_ID", "second").start();
    eventually("the disk to be back", || holds_data(&path));
}

#[test]
fn every_write_that_succeeds_during_repairs_is_in_the_volume() {
    let Some((plugin, sidecar)) = started_as_root("--quirk must-remove-target", "") else {
        return;
    };
    let (volume, path) = in_service(&sidecar, "");
    let is_over = AtomicBool::new(false);
    let written = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let names = (0..)
                .map(|n| format!("{n}"))
                .take_while(|_| !is_over.load(Relaxed));
            Vec::from_iter(names.filter(|name| {
                thread::yield_now();
                fs::File::create(path.join(name)).is_ok()
            }))
        });
        let repairs = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for _ in 0..20 {
                plugin.control().lose_mounts(&volume, None).unwrap();
                publish(&sidecar, "data", "web");
            }
        }));
        is_over.store(true, Relaxed);
        repairs.unwrap();
        writer.join().unwrap()
    });
    let backing = backing(&plugin, &volume);
    let lost: Vec<_> = written
        .iter()
        .filter(|it| !backing.join(it).exists())
        .collect();
    assert!(!written.is_empty() && lost.is_empty(), "{lost:?}");
}

#[test]
fn a_mount_of_an_earlier_release_is_guarded_from_the_next_start() {
    let Some((plugin, mut sidecar)) = started_as_root("", "") else {
        return;
    };
    let (volume, path) = in_service(&sidecar, "");
    sidecar.stop();
    let prints = path.with_file_name("mounts.json");
    fs::remove_file(&prints).unwrap();
    unmount(&path, UnmountFlags::DETACH).unwrap();
    unseal(&path);
    mount_bind(backing(&plugin, &volume), &path).unwrap();

    sidecar.start();
    eventually("the mount to be seen", || prints.exists());
    sidecar.stop();
    unmount(&path, UnmountFlags::DETACH).unwrap();
    assert_takes_no_write(&path);
    assert_eq!(steps(&plugin), UP);
}

#[test]
fn another_disk_at_the_path_is_taken_away() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (_, path) = in_service(&sidecar, "");
    sidecar.create("other");
    let other = publish(&sidecar, "other", "web");
    for is_own_mount_gone in [false, true] {
        if is_own_mount_gone {
            unmount(&path, UnmountFlags::DETACH).unwrap();
        }
        let before = steps(&plugin).len();
        mount_bind(&other, &path).unwrap();
        assert_eq!(publish(&sidecar, "data", "web"), path);
        assert!(holds_data(&path) && !holds_data(&other));
        assert_eq!(steps(&plugin).len() > before, is_own_mount_gone);
    }
}

#[test]
fn a_mount_that_has_turned_read_only_is_made_anew_once_it_is_free() {
    let Some((_plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (_, path) = in_service(&sidecar, "");
    let user = user(sidecar.world(), false, "cd $0", &path);
    mount_remount(&path, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
    let id = sidecar.begin("disk publish data --holder web");
    wait_waiting(&sidecar, &id, &format!("process {}", user.pid()));
    drop(user);
    sidecar.run(format!("op wait {id}")).ok();
    write(&path).unwrap();
}

#[test]
fn a_repair_attaches_again_and_spares_the_staging_that_is_sound() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (volume, path) = in_service(&sidecar, "");
    unmount(&path, UnmountFlags::DETACH).unwrap();
    publish(&sidecar, "data", "web");
    assert_eq!(steps(&plugin)[3..], [&DOWN[..1], &UP].concat());

    plugin.control().detach(&volume, None).unwrap();
    publish(&sidecar, "data", "web");
    assert!(holds_data(&path));
    assert_eq!(plugin.state().attachments.len(), 1);
}

#[test]
fn a_repair_goes_on_when_the_driver_cannot_undo_what_is_gone() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (volume, path) = in_service(&sidecar, "");
    plugin.control().detach(&volume, None).unwrap();
    DOWN.iter()
        .for_each(|rpc| plugin.inject(refuse(*rpc, Code::NotFound)));
    publish(&sidecar, "data", "web");
    assert!(holds_data(&path));
}

#[test]
fn a_node_with_a_new_id_is_attached_under_that_and_detached_under_the_old() {
    let Some((mut plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (volume, path) = in_service(&sidecar, "");
    let old = plugin.state().attachments.remove(0).node;
    plugin.control().rename_node(&old, "renamed").unwrap();
    plugin.restart();
    sidecar.wait_for("plugin list", |it| it[0]["node_id"] == "renamed");
    assert_eq!(publish(&sidecar, "data", "web"), path);
    assert_eq!(steps(&plugin), UP);

    plugin.control().lose_mounts(&volume, None).unwrap();
    publish(&sidecar, "data", "web");
    assert!(holds_data(&path));
    let nodes: Vec<_> = (plugin.state().attachments.into_iter().map(|it| it.node)).collect();
    assert_eq!(nodes, ["renamed"]);
    unpublish(&sidecar, "data", "web");
    assert_down(&sidecar, &plugin);
}
