//! Snapshots, clones and restores, with reflinks and without.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread,
};

use super::*;

#[test]
fn a_copy_has_the_unsynced_writes_and_mounts_beside_its_source() {
    let kernel = fs::read_to_string("/proc/filesystems").unwrap();
    let mut hosts = vec!["ext4", "xfs"];
    if !kernel.contains("btrfs") {
        not_run_even_under_ci("it left out btrfs, which this kernel has not loaded");
    } else if Need::new("mkfs.btrfs", "btrfs-progs").meet().is_some() {
        hosts.push("btrfs");
    }
    for host in hosts {
        let Some(local) = Local::started(Some((host, "4G"))) else {
            return;
        };
        for (kind, size) in FILE_SYSTEMS {
            local.create(kind, kind, size);
            let (dir, data) = (local.publish(kind), noise(1, 4 * MIB));
            fs::write(dir.join("file"), &data).unwrap();
            let (snapshot, clone) = (format!("{kind}-s"), format!("{kind}-c"));
            let id = local.snapshot(&snapshot, kind);
            local.pool.wait_unshared();
            assert!(
                local.pool.allocated(&id) < 12 * MIB,
                "more than the data was copied"
            );
            let line = format!(
                "disk create {clone} --from-disk {kind} --size {}MiB",
                size * 2
            );
            local.sidecar.run(line).ok();
            fs::write(dir.join("file"), "later").unwrap();

            let (restored, cloned) = (local.restore(&snapshot), local.publish(&clone));
            assert!(size_of_file_system(&cloned) > size * MIB);
            for copy in [restored, cloned] {
                assert!(fs::read(copy.join("file")).unwrap() == data);
                fs::write(copy.join("file"), "its own").unwrap();
            }
            assert_eq!(fs::read(dir.join("file")).unwrap(), b"later");
            local.unpublish(kind);
            local.sidecar.run(format!("disk destroy {kind}")).ok();
            let kept = local
                .pool
                .look_into(&id, |it| fs::read(it.join("file")).unwrap());
            assert!(kept.unwrap() == data);
        }
        let report = local.sidecar.run("reconcile").ok();
        assert_eq!(report["findings"].items(), [] as [Value; 0]);
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// A writer counts in the first block, and then in the last. No instant has them further apart than 1.
#[test]
fn a_busy_block_disk_is_copied_at_one_instant_or_not_at_all() {
    const LAST: u64 = 48 * MIB - 4096;
    for host in ["ext4", "xfs"] {
        let Some(local) = Local::started(Some((host, "1G"))) else {
            return;
        };
        local.create("a", "block", 48);
        let device = File::options()
            .write(true)
            .open(local.publish("a"))
            .unwrap();
        device.write_all_at(&noise(1, 48 * MIB), 0).unwrap();
        let (count, stop) = (AtomicU64::new(0), AtomicBool::new(false));
        let (before, taken) = thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    for at in [0, LAST] {
                        device
                            .write_all_at(&count.load(SeqCst).to_le_bytes(), at)
                            .unwrap();
                        device.sync_data().unwrap();
                    }
                    count.fetch_add(1, SeqCst);
                }
            });
            let _stop = SetOnDrop(&stop);
            eventually("the writer to start", || count.load(SeqCst) > 0);
            (
                count.load(SeqCst),
                local.sidecar.run("snapshot create s --disk a"),
            )
        });
        let id = match (taken.code(), host) {
            (Some(1), "ext4") => {
                assert_contains(&taken.stdout, &["being written to", "reflinks"]);
                local.snapshot("idle", "a")
            }
            _ => taken.ok().text("snapshot_id"),
        };
        drop(device);
        local.unpublish("a");
        local.publish("a");
        let is_direct = local
            .world
            .shell("losetup -nO DIO $1", &[&local.pool.loops()[0].0]);
        assert_eq!(is_direct, "1");
        let image = fs::read(local.pool.image(&id)).unwrap();
        let number = |at: u64| u64::from_le_bytes(*image[at as usize..].first_chunk().unwrap());
        assert!(number(LAST) + 1 >= before && [0, 1].contains(&(number(0) - number(LAST))));
    }
}

#[test]
fn a_file_system_that_a_block_disks_user_made_is_frozen_too() {
    let Some(local) = Local::started(None) else {
        return;
    };
    local.create("a", "block", 32);
    let script = "mkfs.ext4 -q $1; mkdir own; mount $1 own; echo unsynced > own/file";
    local.world.shell(script, &[local.publish("a")]);
    let writing = "while :; do echo busy > own/other; sync own/other; done";
    let _writer = local
        .world
        .spawn(local.world.command("sh").args(["-c", writing]));
    let id = local.snapshot("s", "a");
    let read = local
        .pool
        .look_into(&id, |it| fs::read(it.join("file")).unwrap());
    assert_eq!(read.unwrap(), b"unsynced\n");
}
