//! A disk's life.

use std::{
    fs::File,
    io::{Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt, chown},
};

use super::*;

#[test]
fn a_disk_is_bounded_private_and_leaves_nothing_behind() {
    let Some(local) = Local::started(None).filter(|_| Need::FINCORE.meet().is_some()) else {
        return;
    };
    for (kind, size) in FILE_SYSTEMS {
        let id = local.create("a", kind, size);
        let dir = local.publish("a");
        assert_eq!(local.world.shell("findmnt -no FSTYPE $1", &[&dir]), kind);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
        let image = local.pool.image(&id);
        assert_eq!(
            Pool::image_under(&File::open(&dir).unwrap()).as_ref(),
            Some(&image)
        );
        for path in [image.clone(), local.pool.folder()] {
            let found = path.metadata().unwrap();
            assert_eq!((found.uid(), found.mode() & 0o077), (0, 0), "{path:?}");
        }

        let written = fill(&dir.join("all"));
        assert!(
            (size * MIB * 2 / 3..size * MIB).contains(&written),
            "{written}"
        );
        let cached = local.world.shell("fincore -bno RES $1", &[&image]);
        assert_eq!(cached, "0", "pages are cached twice");
        let disk = local.sidecar.run("disk show a").ok();
        assert!(disk["usage"].number("used_bytes") >= written, "{disk:#}");
        assert!(disk["usage"]["condition"].is_null(), "{disk:#}");

        local.unpublish("a");
        local.assert_nothing_is_attached();
        let dir = local.publish("a --read-only");
        assert_eq!(dir.join("all").metadata().unwrap().len(), written);
        let refused = fs::remove_file(dir.join("all")).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ReadOnlyFilesystem);
        local.unpublish("a");
        local.sidecar.run("disk destroy a").ok();
        assert_eq!(local.pool.files(), [""; 0]);
    }
}

#[test]
fn a_disk_grows_now_or_at_its_next_mount_and_says_which() {
    let Some(local) = Local::started(None) else {
        return;
    };
    for (kind, size) in FILE_SYSTEMS {
        let id = local.create(kind, kind, size);
        let dir = local.publish(kind);
        fs::write(dir.join("file"), "kept").unwrap();
        let line = format!("disk expand {kind} --size {}MiB", size * 3);
        let expanded = local.sidecar.run(line).ok();
        let has_grown = size_of_file_system(&dir) > size * 2 * MIB;
        let condition = &local.sidecar.run(format!("disk show {kind}")).ok()["usage"]["condition"];
        for said in [&expanded["message"], condition] {
            assert_eq!(
                said.to_string().contains("next mounted"),
                !has_grown,
                "{said}"
            );
        }
        // The kernel lets only a process with CAP_SYS_RESOURCE grow a mounted ext4.
        let allowed = rustix::thread::capabilities(None).unwrap().effective;
        let may = allowed.contains(rustix::thread::CapabilitySet::SYS_RESOURCE);
        assert_eq!(has_grown, may || kind == "xfs");

        local.unpublish(kind);
        let dir = local.publish(kind);
        assert!(size_of_file_system(&dir) > size * 2 * MIB);
        assert!(local.pool.allocated(&id) >= size * 3 * MIB);
        local.unpublish(kind);

        let line = format!("disk expand {kind} --size {}MiB", size * 5);
        local.sidecar.run(line).ok();
        let dir = local.publish(kind);
        assert!(size_of_file_system(&dir) > size * 4 * MIB);
        assert_eq!(fs::read(dir.join("file")).unwrap(), b"kept");
    }
}

#[test]
fn a_disk_that_its_flags_make_read_only_can_be_expanded_and_published() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    let profile = "[profiles.ro]\nfs_type = 'xfs'\nmount_flags = ['ro']";
    local.sidecar.configure(profile).start();
    local
        .sidecar
        .run("disk create a --size 300MiB --profile ro")
        .ok();
    local.sidecar.run("disk expand a --size 400MiB").ok();
    assert!(fs::write(local.publish("a").join("file"), "").is_err());
}

#[test]
fn a_block_disk_grows_and_its_reader_cannot_write() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    let profile = "[profiles.raw]\nblock = true\naccess_mode = 'single-node-multi-writer'";
    local.sidecar.configure(profile).start();
    local
        .sidecar
        .run("disk create a --size 8MiB --profile raw")
        .ok();
    let path = local.publish("a");
    let open = |path: &Path| File::options().read(true).write(true).open(path);
    let mut device = open(&path).unwrap();
    device.write_all_at(b"first", 0).unwrap();
    device.sync_all().unwrap();
    let past_the_end = device.write_all_at(b"x", 8 * MIB).unwrap_err();
    assert_eq!(past_the_end.kind(), ErrorKind::StorageFull);

    let reader = local.sidecar.run("disk publish a --holder r --read-only");
    let reader = PathBuf::from(reader.ok().text("path"));
    assert!(fs::read(&reader).unwrap().starts_with(b"first"));
    assert!(
        open(&reader)
            .and_then(|it| it.write_all_at(b"x", 0))
            .is_err()
    );

    local.sidecar.run("disk expand a --size 24MiB").ok();
    assert_eq!(device.seek(SeekFrom::End(0)).unwrap(), 24 * MIB);
    assert_eq!(fs::read(&reader).unwrap().len() as u64, 24 * MIB);
    drop(device);

    // Whoever gets the device next must not be open to this disk's owner.
    chown(&path, Some(1234), None).unwrap();
    let devices = local.pool.loops();
    local.sidecar.run("disk unpublish a --holder r").ok();
    local.unpublish("a");
    local.assert_nothing_is_attached();
    assert!(
        devices
            .iter()
            .all(|(it, _)| it.metadata().unwrap().uid() != 1234)
    );
}

#[test]
fn a_reader_beside_a_writer_gets_the_profiles_flags() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    let profiles =
        "[profiles.many]\naccess_mode = 'single-node-multi-writer'\nmount_flags = ['nosuid']
        [profiles.readers]\naccess_mode = 'single-node-reader-only'
        [profiles.far]\naccess_mode = 'multi-node-multi-writer'
        [profiles.btrfs]\nfs_type = 'btrfs'";
    local.sidecar.configure(profiles).start();
    local
        .sidecar
        .run("disk create a --size 16MiB --profile many")
        .ok();
    let writer = local.publish("a");
    let reader = local.sidecar.run("disk publish a --holder r --read-only");
    let reader = PathBuf::from(reader.ok().text("path"));
    fs::write(writer.join("file"), "seen").unwrap();
    assert_eq!(fs::read(reader.join("file")).unwrap(), b"seen");
    let flags = |path| local.world.shell("findmnt -no VFS-OPTIONS $1", &[path]);
    assert!(flags(&reader).starts_with("ro,nosuid") && flags(&writer).starts_with("rw,nosuid"));

    local
        .sidecar
        .run("disk create b --size 16MiB --profile readers")
        .ok();
    assert!(flags(&local.publish("b")).starts_with("ro"));
    for (options, cause) in [
        ("--profile far", "single-node"),
        ("--profile btrfs", "use ext4 or xfs"),
        ("--param stripes=2", "no parameter"),
    ] {
        assert_contains(
            local.failure(&format!("disk create c --size 1GiB {options}")),
            &[cause],
        );
    }
}

#[test]
fn after_a_reboot_each_path_has_its_own_disk_whatever_the_device_numbers() {
    let Some(mut local) = Local::started(None) else {
        return;
    };
    let disks = [("a", "ext4"), ("b", "xfs"), ("c", "block"), ("d", "block")];
    let files = disks.map(|(name, kind)| {
        local.create(name, kind, 300);
        let path = local.publish(name);
        let file = if kind == "block" {
            path
        } else {
            path.join("file")
        };
        fs::write(&file, name).unwrap();
        file
    });
    local.sidecar.stop();
    for point in local.world.mounts().iter().rev() {
        local.world.shell("umount $1", &[point]);
    }
    let old = local.pool.loops();
    local.pool.take_away(|_| true);
    local.assert_nothing_is_attached();
    // Unless another test's disk has taken the number, which serves as well.
    let decoy = local.world.write("decoy", vec![b'x'; MIB as usize]);
    for (device, _) in old {
        let _ = local.world.try_shell("losetup $1 $2", &[&device, &decoy]);
    }

    local.sidecar.env("DISKWARD_BOOT_ID", "next").start();
    for ((name, _), file) in disks.iter().zip(&files) {
        local.publish(name);
        assert_eq!(local.world.shell("head -c1 $1", &[file]), *name);
    }
    assert_eq!(local.pool.loops().len(), disks.len());
    assert!(fs::read(decoy).unwrap().iter().all(|it| *it == b'x'));
}

#[test]
fn a_lost_mount_that_is_still_in_use_gets_no_second_device() {
    let Some(local) = Local::started(None) else {
        return;
    };
    local.create("a", "ext4", 16);
    let dir = local.publish("a");
    let mut held = File::create(dir.join("file")).unwrap();
    local.pool.take_away(|_| true);
    held.write_all(b"unsynced").unwrap();
    local.snapshot("s", "a");

    assert_eq!(local.publish("a"), dir);
    assert_eq!(fs::read(dir.join("file")).unwrap(), b"unsynced");
    assert_eq!(local.pool.loops().len(), 1);
    assert_eq!(
        fs::read(local.restore("s").join("file")).unwrap(),
        b"unsynced"
    );
}

#[test]
fn plugin_check_passes() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    local
        .sidecar
        .configure("profiles.xfs.fs_type = 'xfs'")
        .start();
    for options in ["", "--profile xfs"] {
        let report = local
            .sidecar
            .run_plain(format!("plugin check local {options}"));
        assert_eq!(report.code(), Some(0), "{report}");
        assert!(!report.stdout.contains("quirk"), "{report}");
        assert_contains(&report.stdout, &["restore", "data read back"]);
    }
    local.assert_nothing_is_attached();
    assert_eq!(local.pool.files(), [""; 0]);
}

#[test]
fn podman_keeps_its_data_on_a_real_disk() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    let driver = VolumeDriver::configure(&mut local.sidecar, "");
    let Some(podman) = ContainerEngine::podman(&local.sidecar, &driver) else {
        return;
    };
    local.sidecar.start();
    podman.ok("volume create --driver diskward -o size=32m -o uid=1000 data");
    let flags = "--rm --user 1000 -v data:/data";
    podman.container(
        flags,
        "echo one > /data/file; ! head -c 40000000 /dev/zero > /data/big",
    );
    assert_eq!(podman.container(flags, "cat /data/file"), "one");
    podman.ok("volume rm data");
    local.assert_nothing_is_attached();
    assert_eq!(local.pool.files(), [""; 0]);
}
