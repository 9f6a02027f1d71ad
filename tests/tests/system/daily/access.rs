//! The socket's group.

use std::os::unix::{fs::PermissionsExt, process::CommandExt};

use super::*;

const NOBODY: u32 = 65534;
const GROUP: u32 = 4242;

fn shared(config: &str) -> Option<(Plugin, Sidecar)> {
    let (plugin, sidecar) = started_as_root("", &format!("socket_group = {GROUP}\n{config}"))?;
    let world = sidecar.world();
    for dir in ["", "sidecar"] {
        fs::set_permissions(world.path(dir), fs::Permissions::from_mode(0o755)).unwrap();
    }
    // The build may be where that user cannot reach it.
    world.shell("ln $1 diskward || cp $1 diskward", &[binary("diskward")]);
    sidecar.create("data");
    Some((plugin, sidecar))
}

fn run_in(group: u32, sidecar: &Sidecar, line: &str) -> Output {
    let mut command = sidecar.world().command(sidecar.world().path("diskward"));
    command
        .args(line.split(' '))
        .env("DISKWARD_SOCKET", sidecar.socket());
    sidecar.world().spawn(command.uid(NOBODY).gid(group)).wait()
}

#[test]
fn the_group_may_look_and_take_backups_and_change_nothing() {
    let Some((plugin, sidecar)) = shared("") else {
        return;
    };
    let run = |line: &str| run_in(GROUP, &sidecar, &format!("{line} --json"));
    run_in(NOBODY, &sidecar, "status --json").error(4, "unreachable");
    for line in [
        "status --check",
        "disk list",
        "disk show data",
        "op list",
        "events",
        "reconcile --last",
        "profile list",
        "pool list",
        "cluster members",
    ] {
        run(line).ok();
    }
    for line in [
        "disk destroy data",
        "disk publish data --holder h",
        "disk label data a=b",
        "reconcile",
        "reload",
        "backup file",
        "plugin restart fake",
        "op cancel x",
        "ack 1 --framework f --epoch 9",
    ] {
        assert_contains(run(line).refused("forbidden"), &["read-only"]);
    }
    assert_eq!(plugin.volumes().len(), 1);
    let backup = run_in(GROUP, &sidecar, "backup -");
    assert!(
        backup.status.success() && backup.stdout.starts_with("SQLite format 3"),
        "{}",
        backup.stderr
    );
}

#[test]
fn an_operator_of_the_group_is_named_and_reaches_only_the_configured_directories() {
    let config = "socket_group_role = 'operator'";
    let Some((_plugin, mut sidecar)) = shared(config) else {
        return;
    };
    let srv = sidecar.world().path("srv");
    sidecar
        .configure(format!("publish_dirs = [{srv:?}]"))
        .run("reload")
        .ok();
    let run = |line: &str| run_in(GROUP, &sidecar, &format!("{line} --json"));
    sidecar
        .world()
        .shell("mkdir srv elsewhere; ln -s ../elsewhere srv/link", &[""]);

    for at in ["elsewhere", "srv", "srv2/a"] {
        assert_contains(
            run(&format!("disk publish data --holder h --at {at}")).refused("forbidden"),
            &["publish_dirs"],
        );
    }
    run("disk publish data --holder h --at srv/../elsewhere").error(2, "invalid_argument");
    run("disk publish data --holder h --at srv/link/a").refused("wrong_state");
    run("backup file").refused("forbidden");
    assert_eq!(
        fs::read_dir(sidecar.world().path("elsewhere"))
            .unwrap()
            .count(),
        0
    );

    let published = run("disk publish data --holder h --at srv/a --owner nobody").ok();
    assert_eq!(published["requested_by"], "nobody");
    assert!(is_mounted(&sidecar, &srv.join("a")));
}
