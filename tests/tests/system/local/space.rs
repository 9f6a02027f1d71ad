//! A disk's size is a promise.

use super::*;

/// Takes all that a file system has, root's share too.
fn fill_host(local: &Local) {
    let script = r#"for size in 64M 1M 4K; do
        while fallocate -l $size "$(mktemp -p $1)"; do :; done
    done"#;
    local.world.shell(script, &[&local.pool.directory]);
    assert!(local.pool.host_free() < MIB);
}

/// Overwrites all of a disk, and reads it back through a new mount.
#[track_caller]
fn assert_all_writable(local: &Local, name: &str, dir: &Path) {
    let written = fill(&dir.join("all"));
    local.unpublish(name);
    let read = fs::read(local.publish(name).join("all")).unwrap();
    assert_eq!(read.len() as u64, written);
    let chunk = noise(0, MIB);
    assert!(read.chunks(chunk.len()).all(|it| chunk.starts_with(it)));
}

#[test]
fn a_full_host_takes_nothing_from_a_disk_that_was_trimmed() {
    for (host, (kind, size)) in ["xfs", "ext4"].into_iter().zip(FILE_SYSTEMS) {
        let Some(local) = Local::started(Some((host, "600M"))) else {
            return;
        };
        let id = local.create("a", kind, size);
        assert!(local.pool.allocated(&id) >= size * MIB);
        let dir = local.publish("a");
        // So that nothing but the device's own setting keeps the space.
        let driver = local.pool.driver().to_string();
        local.world.shell("kill -STOP $1", &[&driver]);
        let _ = local.world.try_shell("fstrim $1", &[&dir]);
        assert!(local.pool.allocated(&id) >= size * MIB);
        fill_host(&local);
        local.world.shell("kill -CONT $1", &[&driver]);
        assert_all_writable(&local, "a", &dir);

        local.unpublish("a");
        local.sidecar.run("disk destroy a").ok();
        assert_eq!(local.pool.files(), [""; 0]);
    }
}

#[test]
fn a_full_host_takes_nothing_from_a_disk_that_has_a_snapshot() {
    let Some(local) = Local::started(Some(("xfs", "600M"))) else {
        return;
    };
    local.create("a", "ext4", 64);
    let dir = local.publish("a");
    fs::write(dir.join("all"), noise(1, 40 * MIB)).unwrap();
    local.snapshot("s", "a");
    local.pool.wait_unshared();
    local.sidecar.run("disk create twin --from-disk a").ok();
    local.sidecar.run("disk create s --from-snapshot s").ok();
    fill_host(&local);
    assert_all_writable(&local, "a", &dir);
    for copy in ["twin", "s"] {
        let dir = local.publish(copy);
        assert!(fs::read(dir.join("all")).unwrap() == noise(1, 40 * MIB));
        assert_all_writable(&local, copy, &dir);
    }
}

#[test]
fn a_copy_that_a_full_host_has_no_room_for_takes_nothing_from_a_busy_disk() {
    let Some(local) = Local::started(Some(("xfs", "600M"))) else {
        return;
    };
    local.create("a", "ext4", 128);
    let file = local.publish("a").join("file");
    fs::write(&file, noise(1, 80 * MIB)).unwrap();
    fill_host(&local);
    // Enough for the driver's own small files.
    local.world.shell(
        "truncate -s -4M $(ls -Sd $1/tmp.* | head -1)",
        &[&local.pool.directory],
    );
    let script =
        "while [ ! -e stop ]; do dd if=/dev/zero of=$0 bs=1M count=80 conv=notrunc,fsync; done";
    let writer = local
        .world
        .spawn(local.world.command("sh").args(["-ec", script]).arg(file));
    for _ in 0..5 {
        assert_contains(
            local.failure("snapshot create s --disk a"),
            &["RESOURCE_EXHAUSTED"],
        );
    }
    local.world.write("stop", "");
    let written = writer.wait();
    assert!(written.status.success(), "{written}");
}

#[test]
fn space_that_a_killed_expansion_took_serves_its_retry() {
    let Some(local) = Local::started(Some(("ext4", "400M"))) else {
        return;
    };
    let id = local.create("a", "block", 16);
    local
        .world
        .shell("fallocate --keep-size -l 256M $1", &[local.pool.image(&id)]);
    local.sidecar.run("disk expand a --size 256MiB").ok();
    assert!(local.pool.allocated(&id) >= 256 * MIB);
}

#[test]
fn a_block_disk_refuses_discards_and_a_hole_is_reserved_again() {
    let Some(local) = Local::started(None) else {
        return;
    };
    let id = local.create("a", "block", 32);
    let device = local.publish("a");
    assert!(
        !local
            .world
            .try_shell("blkdiscard $1", &[&device])
            .status
            .success()
    );
    // As a sparse copy of the pool would have it.
    local
        .world
        .shell("fallocate --punch-hole -l 16M $1", &[local.pool.image(&id)]);
    eventually("the hole to be filled", || {
        local.pool.allocated(&id) >= 32 * MIB
    });
}

#[test]
fn more_than_the_pool_has_is_refused_and_the_ledger_keeps_its_room() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    let state_dir = local.world.file_system("small", "ext4", "256M");
    local.pool.directory = state_dir.join("pools/local");
    local
        .sidecar
        .configure(format!("state_dir = {state_dir:?}"))
        .start();
    let available = || local.sidecar.run("pool list").ok()[0].number("available_bytes");
    let free = available();
    assert!(free > 128 * MIB && free + 32 * MIB <= local.pool.host_free());
    let refusal = local.failure("disk create a --size 1GiB");
    assert_contains(
        refusal,
        &[
            "needs 1.0 GiB",
            &format!("has {}.", free / MIB)[..6],
            "MiB free",
        ],
    );
    assert_eq!(local.pool.files(), [""; 0]);

    // They race for room that only some can have.
    let creates = Vec::from_iter((0..8).map(|n| {
        local
            .sidecar
            .spawn(format!("disk create d{n} --size 48MiB"))
    }));
    let made = creates.into_iter().map(|it| it.wait().code() == Some(0));
    assert_eq!(made.filter(|it| *it).count() as u64, free / (48 * MIB));
    let last = local.create("last", "block", available() / MIB - 1);
    let name = &local.sidecar.run("disk list").ok().column("name")[0];
    fill(&local.publish(name).join("all"));
    for line in [
        format!("snapshot create s --disk {name}"),
        format!("disk create copy --from-disk {name}"),
        "disk expand last --size 200MiB".to_owned(),
    ] {
        assert_contains(local.failure(&line), &["RESOURCE_EXHAUSTED", "free"]);
    }
    assert!(local.pool.image(&last).metadata().unwrap().len() < 48 * MIB);
    assert!(
        local
            .pool
            .files()
            .iter()
            .all(|it| it.starts_with("vol-") && !it.ends_with("draft"))
    );
    assert!(local.pool.host_free() > 28 * MIB);
}

#[test]
fn thin_disks_stop_at_the_stated_overcommit_and_give_space_back() {
    let Some(mut local) = Local::prepared(Some(("xfs", "512M"))) else {
        return;
    };
    local
        .sidecar
        .configure("plugins.local.overcommit = 3")
        .start();
    let id = local.create("a", "ext4", 1000);
    assert_contains(
        local.failure("disk create b --size 500MiB"),
        &["needs 500.0 MiB"],
    );
    let dir = local.publish("a");
    fs::write(dir.join("file"), noise(1, 64 * MIB)).unwrap();

    local.world.shell("sync -f $1", &[&dir]);
    let (used, free) = (local.pool.allocated(&id), local.pool.host_free());
    assert!((64 * MIB..128 * MIB).contains(&used), "{used}");
    local.snapshot("s", "a");
    assert!(
        local.pool.host_free() + 8 * MIB > free,
        "it is not a reflink"
    );

    local
        .world
        .shell("rm $1/file; sync -f $1; fstrim $1", &[&dir]);
    assert!(local.pool.allocated(&id) + 60 * MIB < used);
    fill_host(&local);
    let disk = local.sidecar.run("disk show a").ok();
    assert_contains(disk["usage"].text("condition"), &["nearly full"]);
}

#[test]
fn thin_disks_are_kept_off_the_ledgers_file_system() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    local
        .sidecar
        .configure("plugins.local.overcommit = 2")
        .start_unhealthy();
    local
        .sidecar
        .wait_for("status", |it| it.to_string().contains("stop the ledger"));
}
