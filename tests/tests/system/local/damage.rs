//! Nothing that was formatted is formatted again, and nothing is repaired at the cost of data.

use std::{fs::File, os::unix::fs::FileExt};

use super::*;

/// An unpublished disk `a` with a file on it. Returns its image.
fn with_data(local: &Local, kind: &str) -> PathBuf {
    let id = local.create("a", kind, 320);
    fs::write(local.publish("a").join("file"), "precious").unwrap();
    local.unpublish("a");
    local.assert_nothing_is_attached();
    local.pool.image(&id)
}

#[track_caller]
fn assert_data_is_there(local: &Local) {
    assert_eq!(
        fs::read(local.publish("a").join("file")).unwrap(),
        b"precious"
    );
}

/// Another test's new mount namespace may keep the old file system for a moment.
#[track_caller]
fn wait_repaired(local: &Local) {
    local
        .sidecar
        .wait_for("disk publish a --holder h", |it| it["state"] == "finished");
}

#[test]
fn a_disk_without_a_superblock_is_left_alone_and_the_command_given_repairs_it() {
    for (kind, yes) in [("ext4", "-y"), ("xfs", "")] {
        let Some(local) = Local::started(None) else {
            return;
        };
        let image = with_data(&local, kind);
        let file = File::options().write(true).open(&image).unwrap();
        file.write_all_at(&[0; 4096], 0).unwrap();
        let digest = || local.world.shell("cksum < $1", &[&image]);
        let before = digest();

        let refusal = local.failure("disk publish a --holder h");
        assert_eq!(digest(), before);
        local.assert_nothing_is_attached();
        let command = refusal.split('`').nth(1).unwrap();
        assert!(command.starts_with("flock "), "{refusal}");
        let _ = local.world.try_shell(&format!("{command} {yes}"), &[""]);
        assert_data_is_there(&local);
    }
}

#[test]
fn a_disk_of_nothing_but_zeros_is_not_taken_for_a_new_one() {
    let Some(local) = Local::started(None) else {
        return;
    };
    let image = with_data(&local, "ext4");
    local
        .world
        .shell("truncate -s 0 $1; truncate -s 320M $1", &[&image]);
    local.sidecar.run("disk create copy --from-disk a").ok();
    for disk in ["a", "copy"] {
        assert_contains(
            local.failure(&format!("disk publish {disk} --holder h")),
            &["damaged"],
        );
    }
    local.world.shell("cmp -n 320M $1 /dev/zero", &[&image]);
}

#[test]
fn damage_that_is_safe_to_repair_is_repaired() {
    let Some(local) = Local::started(None) else {
        return;
    };
    let image = with_data(&local, "ext4");
    let script = "printf 'set_inode_field file links_count 7\\nssv state 2\\n' | debugfs -w $1";
    local.world.shell(script, &[&image]);
    assert!(
        !local
            .world
            .try_shell("e2fsck -nf $1", &[&image])
            .status
            .success()
    );
    assert_data_is_there(&local);
    local.unpublish("a");
    local.world.shell("e2fsck -nf $1", &[&image]);
}

#[test]
fn a_file_system_that_was_cut_off_replays_its_journal() {
    for (kind, _) in FILE_SYSTEMS {
        let Some(local) = Local::started(None) else {
            return;
        };
        with_data(&local, kind);
        let dir = local.publish("a");
        let script = "echo synced > $1/new; sync $1/new; xfs_io -x -c shutdown $1";
        local.world.shell(script, &[&dir]);
        wait_repaired(&local);
        assert_data_is_there(&local);
        assert_eq!(fs::read(dir.join("new")).unwrap(), b"synced\n");
    }
}

#[test]
fn an_ext4_that_an_error_has_made_read_only_is_checked_and_mounted_again() {
    let Some(local) = Local::started(None) else {
        return;
    };
    with_data(&local, "ext4");
    let dir = local.publish("a");
    let script = "echo test > /sys/fs/ext4/$(basename $1)/trigger_fs_error";
    local.world.shell(script, &[&local.pool.loops()[0].0]);
    eventually("writes to fail", || fs::write(dir.join("new"), "").is_err());
    wait_repaired(&local);
    fs::write(dir.join("new"), "").unwrap();
    assert_data_is_there(&local);
}

#[test]
fn nothing_is_mounted_while_an_operator_works_on_the_image() {
    let Some(local) = Local::started(None) else {
        return;
    };
    let image = with_data(&local, "ext4");
    let device = local.world.shell("losetup --find --show $1", &[&image]);
    assert_contains(
        local.failure("disk publish a --holder h"),
        &["somebody has attached"],
    );
    local.world.shell("losetup --detach $1", &[device]);
    local.assert_nothing_is_attached();

    let repair = File::open(&image).unwrap();
    repair.lock().unwrap();
    let operation = local.sidecar.begin("disk publish a --holder h");
    local
        .sidecar
        .wait_for(format!("op show {operation}"), |it| {
            it.to_string().contains("still at work")
        });
    assert_eq!(local.pool.loops(), []);
    repair.unlock().unwrap();
    assert_data_is_there(&local);
}

#[test]
fn a_wrong_mount_flag_is_not_called_damage() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    local
        .sidecar
        .configure("profiles.odd.mount_flags = ['nonsense']")
        .start();
    for (kind, _) in FILE_SYSTEMS {
        let line = format!("disk create {kind} --size 300MiB --profile odd --param fsType={kind}");
        local.sidecar.run(line).ok();
        let refusal = local.failure(&format!("disk publish {kind} --holder h"));
        assert!(
            refusal.contains("mount flags") && !refusal.contains("damaged"),
            "{refusal}"
        );
    }
    local.assert_nothing_is_attached();
}

#[test]
fn a_disk_whose_image_was_deleted_is_reported_and_can_be_let_go() {
    let Some(local) = Local::started(None) else {
        return;
    };
    let image = with_data(&local, "ext4");
    local.publish("a");
    fs::remove_file(image).unwrap();
    local.sidecar.wait_for("reconcile", |it| {
        it["findings"].to_string().contains("missing")
    });
    local.unpublish("a");
    local.assert_nothing_is_attached();
    local.sidecar.run("disk destroy a").ok();
    assert_eq!(local.pool.files(), [""; 0]);
}
