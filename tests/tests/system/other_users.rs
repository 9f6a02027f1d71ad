//! Another user reaches a disk at the default path, and nothing else in the state directory.

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    os::unix::{
        fs::{MetadataExt, PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use diskward_tests::harness::*;

const NOBODY: u32 = 65534;
/// Runs a sidecar that is not root.
const SERVICE: u32 = 65533;

fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode(path: impl AsRef<Path>) -> u32 {
    path.as_ref().metadata().unwrap().mode() & 0o777
}

fn nobody_can(world: &World, script: &str, path: impl AsRef<OsStr>) -> bool {
    let mut shell = world.command("sh");
    shell.args(["-c", script, "sh"]).arg(path);
    let output = world.spawn(shell.uid(NOBODY).gid(NOBODY)).wait();
    output.status.success()
}

fn can_write(sidecar: &Sidecar, disk: &Path) -> bool {
    nobody_can(sidecar.world(), "echo one > \"$1/file\"", disk)
}

/// Publishes a new disk, and gives it to the other user.
fn hand_over(sidecar: &Sidecar, name: &str) -> PathBuf {
    sidecar.create(name);
    let published = sidecar.run(format!("disk publish {name} --holder db")).ok();
    let path = PathBuf::from(published.text("path"));
    chown(&path, Some(NOBODY), Some(NOBODY)).unwrap();
    path
}

/// What the other user can read, list or write there, knowing every name. Volumes are left out.
fn exposed(world: &World, path: &Path) -> Vec<PathBuf> {
    if path.ends_with("target") || path.ends_with("staging") {
        return Vec::new();
    }
    let is_open = nobody_can(world, "test -r \"$1\" || test -w \"$1\"", path);
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let below = entries.flat_map(|entry| exposed(world, &entry.path()));
    below.chain(is_open.then(|| path.to_owned())).collect()
}

#[track_caller]
fn assert_private(world: &World, dir: &Path) {
    assert!(dir.join("ledger.db-wal").exists());
    assert_eq!(exposed(world, dir), [] as [PathBuf; 0]);
}

fn with_umask(world: &World, umask: &str, command: &Command) -> Command {
    let mut shell = world.command("sh");
    shell.args(["-c", &format!("umask {umask}; exec \"$@\""), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell
}

/// The test's own directories are open, whatever its umask.
fn open_sidecar(world: &World) -> Option<Sidecar> {
    need_root().then_some(())?;
    let sidecar = world.sidecar("sidecar");
    chmod(world.path("."), 0o755);
    chmod(world.path("sidecar"), 0o755);
    Some(sidecar)
}

fn running() -> Option<(Plugin, Sidecar)> {
    let world = World::new();
    let (mut sidecar, mut plugin) = (open_sidecar(&world)?, world.plugin("fake"));
    plugin.start();
    sidecar.attach(&plugin).start();
    Some((plugin, sidecar))
}

#[test]
fn the_disk_is_open_and_the_rest_closed_whatever_the_umask() {
    for umask in ["0", "077"] {
        let world = World::new();
        let Some(mut sidecar) = open_sidecar(&world) else {
            return;
        };
        let state = world.path("made/by/us");
        let plugin = world.plugin("fake");
        sidecar.supervise(&plugin).configure(format!(
            "state_dir = {state:?}\ninventory_dir = {:?}",
            state.join("inventory")
        ));
        let driver = VolumeDriver::configure(&mut sidecar, "");
        let mut serve = with_umask(&world, umask, &sidecar.serve_command());
        let _server = world.serve("sidecar", &mut serve);
        sidecar.wait_healthy();
        assert!(can_write(&sidecar, &hand_over(&sidecar, "data")));
        driver.mount("data", "a").unwrap();
        let backup = format!("backup {}/copy.db", state.display());
        sidecar.run(backup).ok();
        assert_private(&world, &state);
        assert!(!nobody_can(&world, "test -w \"$1\"", world.path("made")));
    }
}

#[test]
fn initdb_runs_on_a_disk_at_the_default_path() {
    let Some(((_plugin, sidecar), initdb)) = running().zip(Need::POSTGRESQL.meet()) else {
        return;
    };
    let path = hand_over(&sidecar, "data");
    let script = format!("{} --no-sync -U db \"$1\"", initdb.display());
    assert!(nobody_can(sidecar.world(), &script, &path));
    assert!(path.join("PG_VERSION").exists());
}

#[test]
fn what_was_left_in_a_closed_directory_is_closed_before_that_is_opened() {
    let Some((_plugin, mut sidecar)) = running() else {
        return;
    };
    let (path, state) = (hand_over(&sidecar, "data"), sidecar.state_dir());
    sidecar.kill();
    chmod(&state, 0o700);
    fs::create_dir(state.join("backups")).unwrap();
    for copy in ["ledger.db.old", "backups/monday.db"] {
        fs::copy(sidecar.ledger(), state.join(copy)).unwrap();
        chmod(state.join(copy), 0o644);
    }
    for end in ["db", "db-wal", "db-shm", "mark"] {
        chmod(sidecar.ledger().with_extension(end), 0o666);
    }
    chmod(state.join("backups"), 0o755);
    chown(sidecar.ledger(), Some(NOBODY), None).unwrap();
    assert!(!can_write(&sidecar, &path));
    sidecar.start();
    assert_private(sidecar.world(), &state);
    assert!(can_write(&sidecar, &path));

    fs::write(state.join("later.db"), "").unwrap();
    chmod(state.join("later.db"), 0o644);
    eventually("a new file to be closed", || {
        mode(state.join("later.db")) == 0o600
    });
    sidecar.stop();
    assert!(can_write(&sidecar, &path));
}

#[test]
fn the_directory_is_open_only_while_disks_can_be_in_it() {
    let Some((plugin, mut sidecar)) = running() else {
        return;
    };
    let inside = hand_over(&sidecar, "inside");
    let elsewhere = sidecar.world().path("elsewhere/mounts");
    (sidecar.configure(format!("mount_root = {elsewhere:?}"))).restart();
    assert!(can_write(&sidecar, &inside));
    assert!(can_write(&sidecar, &hand_over(&sidecar, "outside")));
    sidecar.run("disk unpublish inside --holder db").ok();
    sidecar.assert_settled(&plugin);
    eventually("it to be closed", || mode(sidecar.state_dir()) == 0o700);

    sidecar.unset("mount_root").run("config reload").ok();
    let again = hand_over(&sidecar, "again");
    assert!(can_write(&sidecar, &again));
    chmod(sidecar.state_dir().join("mounts"), 0o700);
    sidecar.restart();
    assert!(!can_write(&sidecar, &again));
}

#[test]
fn dev_mode_opens_its_disks_and_not_its_plugins_files() {
    let world = World::new();
    let Some(client) = open_sidecar(&world) else {
        return;
    };
    let mut serve = with_umask(&world, "0", &client.command("serve --dev"));
    let _server = world.serve("dev", serve.env("DISKWARD_SOCKET", client.socket()));
    client.wait_healthy();
    assert_eq!(mode(world.path(".diskward/fake")), 0o700);
    assert!(can_write(&client, &hand_over(&client, "data")));
    assert_private(&world, &world.path(".diskward"));
}

#[test]
fn a_sidecar_that_is_not_root_opens_nothing_while_it_cannot_close_a_file() {
    let world = World::new();
    let Some(mut sidecar) = open_sidecar(&world) else {
        return;
    };
    let (mut plugin, state) = (world.plugin("fake"), sidecar.state_dir());
    plugin.start();
    sidecar.attach(&plugin);
    fs::create_dir(&state).unwrap();
    chmod(&state, 0o700);
    fs::write(state.join("roots.db"), "").unwrap();
    chmod(state.join("roots.db"), 0o644);
    let socket = plugin.socket();
    let own = [
        &state,
        &world.path("sidecar"),
        &sidecar.config_file(),
        &socket,
    ];
    for path in own.into_iter().map(PathBuf::as_path).chain(socket.parent()) {
        chown(path, Some(SERVICE), Some(SERVICE)).unwrap();
    }
    // The build may be where only root can reach it.
    let program = world.write("diskward", "");
    rustix::mount::mount_bind(binary("diskward"), &program).unwrap();
    let mut serve = world.command(program);
    serve.args(sidecar.serve_command().get_args());
    let _server = world.serve("sidecar", serve.uid(SERVICE).gid(SERVICE));
    sidecar.wait_healthy();
    let path = hand_over(&sidecar, "data");
    assert!(!can_write(&sidecar, &path));
    assert_contains(
        sidecar.log(),
        &["cannot set the mode or owner of", "roots.db"],
    );
    assert_private(&world, &state);

    chmod(state.join("roots.db"), 0o600);
    eventually("the disk to be reached", || can_write(&sidecar, &path));
    assert_private(&world, &state);
}
