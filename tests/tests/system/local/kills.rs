//! `kill -9` in the middle of the driver's work.

use super::*;

/// The first time, it makes `stopped` and waits until the test removes that.
const PAUSE: &str = r#"if mkdir "$world/once" 2>/dev/null; then
    echo $PPID $$ > "$world/pids"; mv "$world/pids" "$world/stopped"
    while [ -e "$world/stopped" ]; do sleep 0.02; done
fi"#;

/// Returns the ids of the paused program's parent, and of that program.
fn wait_paused(local: &Local) -> String {
    eventually_some("the pause", || {
        fs::read_to_string(local.world.path("stopped")).ok()
    })
}

fn go_on(local: &Local) {
    fs::remove_file(local.world.path("stopped")).unwrap();
}

/// A snapshot that has frozen its disk. Returns the disk's path, the operation and the guard's processes.
fn frozen() -> Option<(Local, PathBuf, String, String)> {
    let mut local = Local::prepared(Some(("ext4", "512M")))?;
    local.wrap("fsfreeze", &format!("$real \"$@\" || exit\n{PAUSE}"));
    local.sidecar.start();
    local.create("a", "ext4", 32);
    let dir = local.publish("a");
    fs::write(dir.join("file"), "before").unwrap();
    let operation = local.sidecar.begin("snapshot create s --disk a");
    let guard = wait_paused(&local);
    assert!(is_frozen(&local, &dir));
    Some((local, dir, operation, guard))
}

fn is_frozen(local: &Local, dir: &Path) -> bool {
    let attempt = (local.world).try_shell("fsfreeze --freeze $1; fsfreeze --unfreeze $1", &[dir]);
    attempt.stderr.contains("busy")
}

#[track_caller]
fn assert_finishes(local: &Local, dir: &Path, operation: &str) {
    local.sidecar.run(format!("op wait {operation}")).ok();
    assert!(!is_frozen(local, dir));
    assert_eq!(local.pool.files().len(), 4, "{:?}", local.pool.files());
    assert_eq!(
        fs::read(local.restore("s").join("file")).unwrap(),
        b"before"
    );
}

#[test]
fn a_killed_driver_leaves_nothing_frozen_even_if_nothing_starts_again() {
    let Some((mut local, dir, operation, _)) = frozen() else {
        return;
    };
    local.sidecar.kill();
    local.pool.kill_driver();
    go_on(&local);
    local.world.shell("touch $1/thawed", &[&dir]);
    local.sidecar.start();
    assert_finishes(&local, &dir, &operation);
}

#[test]
fn a_killed_guard_or_fsfreeze_leaves_nothing_frozen() {
    for kill in ["kill -9 $1", "kill -9 ${1#* }"] {
        let Some((local, dir, operation, guard)) = frozen() else {
            return;
        };
        local.world.shell(kill, &[guard]);
        assert_finishes(&local, &dir, &operation);
    }
}

#[test]
fn when_every_process_is_killed_the_next_start_thaws() {
    let Some((mut local, dir, operation, guard)) = frozen() else {
        return;
    };
    local.sidecar.kill();
    local.pool.kill_driver();
    local.world.shell("kill -9 $1", &[guard]);
    assert!(is_frozen(&local, &dir));
    local.sidecar.start();
    assert_finishes(&local, &dir, &operation);
}

#[test]
fn a_create_that_is_killed_while_it_formats_leaves_one_volume() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    local.wrap("mkfs.ext4", &format!("{PAUSE}\nexec $real \"$@\""));
    local.sidecar.start();
    let operation = local.sidecar.begin("disk create a --size 32MiB");
    wait_paused(&local);
    local.pool.kill_driver();
    let id = local
        .sidecar
        .run(format!("op wait {operation}"))
        .ok()
        .text("volume_id");
    fs::write(local.publish("a").join("file"), "kept").unwrap();

    go_on(&local);
    let late = local.world.path("bin/mkfs.ext4");
    eventually("the first mkfs to end", || {
        local.world.pids_with(&late).is_empty()
    });
    local.unpublish("a");
    assert_eq!(fs::read(local.publish("a").join("file")).unwrap(), b"kept");
    assert_eq!(
        local.pool.files(),
        [format!("{id}.img"), format!("{id}.json")]
    );
}

#[test]
fn a_check_outlives_the_driver_and_nothing_is_mounted_under_it() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    local.wrap("e2fsck", &format!("{PAUSE}\nexec $real \"$@\""));
    local.sidecar.start();
    local.create("a", "ext4", 32);
    let operation = local.sidecar.begin("disk publish a --holder h");
    wait_paused(&local);
    local.pool.kill_driver();
    let show = format!("op show {operation}");
    local
        .sidecar
        .wait_for(show, |it| it.to_string().contains("still at work"));
    assert_eq!(local.world.mounts(), [] as [PathBuf; 0]);

    go_on(&local);
    local.sidecar.run(format!("op wait {operation}")).ok();
    assert_eq!(local.pool.loops().len(), 1);
    local.unpublish("a");
    local.assert_nothing_is_attached();
}
