//! An installed copy works away from the checkout, and speaks to systemd.

use std::{
    env, fs,
    os::unix::net::UnixDatagram,
    path::{Path, PathBuf},
    process::Command,
};

use diskward_tests::harness::{
    Fields, Need, PATIENCE, Pool, Sidecar, Signal, World, assert_contains, binary, eventually,
    prepared,
};

#[track_caller]
fn succeeds(world: &World, command: &mut Command) {
    let output = world.spawn(command).wait();
    assert_eq!(output.code(), Some(0), "{output}");
}

/// Runs one of the packaging targets on the programs under test.
pub fn make(world: &World, target: &str, variable: &str, dir: &Path) {
    let mut make = world.command("make");
    make.arg("-C")
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
        .arg(target)
        .env_remove("MAKEFLAGS");
    make.arg(format!(
        "FROM={}",
        binary("diskward").parent().unwrap().display()
    ));
    succeeds(world, make.arg(format!("{variable}={}", dir.display())));
}

/// As a new user would: nothing but these programs on the PATH, and no socket named.
fn creates_a_disk(world: &World, bin: &Path) {
    let diskward = |line: &str| {
        let mut command = world.command(bin.join("diskward"));
        command
            .args(line.split(' '))
            .env("PATH", bin)
            .env("XDG_RUNTIME_DIR", world.path("run"));
        command
    };
    fs::create_dir(world.path("run")).unwrap();
    let _sidecar = world.serve("sidecar", &mut diskward("serve --dev"));
    let socket = world.path("run/diskward/api.sock");
    eventually("the sidecar to listen", || socket.exists());
    // Named, so that a sidecar installed on this machine is never reached.
    let create = world.spawn(diskward("disk create data --size 1GiB --json --socket").arg(&socket));
    let volume = create.wait().ok().text("volume_id");
    assert!(world.path(".diskward/fake/data").join(volume).is_dir());
}

#[test]
fn an_installed_copy_creates_a_disk() {
    let world = World::new();
    let staged = || {
        make(&world, "stage", "DESTDIR", &world.path("root"));
        world.path("root/usr/bin")
    };
    creates_a_disk(
        &world,
        &env::var_os("INSTALLED_BIN").map_or_else(staged, PathBuf::from),
    );
}

#[test]
fn the_debian_package_holds_all_that_an_operator_needs() {
    if Need::new("dpkg-deb", "dpkg").meet().is_none() {
        return;
    }
    let world = World::new();
    make(&world, "deb", "OUT", &world.path("dist"));
    let package = fs::read_dir(world.path("dist"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    succeeds(
        &world,
        world
            .command("dpkg-deb")
            .arg("--extract")
            .arg(package)
            .arg("root"),
    );

    let usr = world.path("root/usr");
    let read = |file: &str| fs::read_to_string(usr.join(file)).unwrap();
    assert_contains(
        read("lib/systemd/system/diskward.service"),
        &["Type=notify"],
    );
    assert_contains(
        read("share/bash-completion/completions/diskward"),
        &["DISKWARD_COMPLETE"],
    );
    assert!(
        usr.join("share/man/man1/diskward-disk-create.1.gz")
            .is_file()
    );
    let mut check = world.command(usr.join("bin/diskward"));
    check
        .args(["config", "check"])
        .arg(usr.join("share/diskward/diskward.example.toml"));
    succeeds(&world, &mut check);
    creates_a_disk(&world, &usr.join("bin"));
}

#[test]
fn the_debian_package_serves_podman_as_it_is_installed() {
    let needs = [Need::new("dpkg", "dpkg"), Need::PODMAN];
    if !Pool::is_possible() || needs.iter().any(|it| it.meet().is_none()) {
        return;
    }
    let world = World::new();
    make(&world, "deb", "OUT", &world.path("dist"));
    let output = world.on_a_new_machine(
        r#"dpkg --install --force-depends dist/*.deb
        $(sed -n 's/^ExecStart=//p' /usr/lib/systemd/system/diskward.service) > log 2>&1 &
        until diskward status > /dev/null 2>&1; do kill -0 $!; done
        podman="podman --storage-driver vfs --events-backend none"
        $podman volume create --driver diskward -o size=32m data
        $podman volume mount data; findmnt -no SOURCE,FSTYPE /var/lib/diskward/mounts/*/target
        $podman volume unmount data; $podman volume rm data
        kill $!; wait

        echo '# mine' >> /etc/diskward/diskward.toml
        dpkg --install --force-depends dist/*.deb; grep mine /etc/diskward/diskward.toml
        dpkg --purge diskward; test -f /var/lib/diskward/ledger.db
        ! grep -R diskward /etc/containers"#,
    );
    assert!(output.status.success(), "{output}");
    assert_contains(output.stdout, &["/dev/loop", "ext4"]);
}

#[test]
fn systemd_hears_of_readiness_reload_and_stop() {
    let (_plugin, mut sidecar) = prepared();
    let path = sidecar.world().path("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = |news: &str| {
        let mut message = [0; 256];
        let length = systemd.recv(&mut message).unwrap();
        assert_contains(String::from_utf8_lossy(&message[..length]), &[news]);
    };

    sidecar
        .env("NOTIFY_SOCKET", path.to_str().unwrap())
        .launch();
    hear("READY=1");
    assert!(sidecar.run("status").json().field("not_ready").is_null());
    sidecar.signal(Signal::HUP);
    hear("RELOADING=1");
    hear("READY=1");
    sidecar.stop();
    hear("STOPPING=1");
}

#[test]
fn the_units_reload_fails_unless_the_sidecar_took_the_file() {
    let (_plugin, mut sidecar) = prepared();
    sidecar.start();
    let unit = include_str!("../../../provider/dist/diskward.service");
    let line = (unit.lines()).find_map(|it| it.strip_prefix("ExecReload=/usr/bin/diskward "));
    let file = sidecar.config_file().display().to_string();
    let line = line.unwrap().replace("/etc/diskward/diskward.toml", &file);
    let reload = |sidecar: &Sidecar| {
        let mut command = sidecar.command(&line);
        // Only the file says where the socket is.
        command.env_remove("DISKWARD_SOCKET").arg("--json");
        sidecar.world().spawn(&mut command).wait()
    };

    reload(sidecar.configure("[profiles.fast]")).ok();
    sidecar.create("a --profile fast");

    let refused = reload(sidecar.configure("state_dir = 'elsewhere'\n[profiles.slow]"));
    let message = refused.error(2, "invalid_argument");
    assert_contains(message, &["state_dir", "takes a restart"]);
    let create = sidecar.run("disk create b --size 1GiB --profile slow");
    assert_contains(create.error(2, "invalid_argument"), &["no profile slow"]);

    let moved = reload(sidecar.configure("socket = 'moved.sock'"));
    assert_contains(moved.error(4, "unreachable"), &["takes a restart"]);

    sidecar.configure("colour = 'red'");
    for refused in [reload(&sidecar), sidecar.run("config reload")] {
        assert_contains(refused.error(2, "invalid_argument"), &["colour"]);
    }
}
