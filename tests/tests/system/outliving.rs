//! Supervised plugins that serve mounts, and so must outlive the sidecar.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
};

use diskward_tests::harness::*;
use rustix::process::{Pid, kill_process};

const KEEPER: &str = "diskward-log-keeper";

/// Neither is running yet.
pub fn supervised(flags: &str) -> (Plugin, Sidecar) {
    let world = World::new();
    let (mut plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
    sidecar.supervise(plugin.flags(flags));
    (plugin, sidecar)
}

fn with_fuse() -> Option<(Plugin, Sidecar)> {
    if !Path::new("/dev/fuse").exists() {
        not_run("it needs /dev/fuse");
        return None;
    }
    need_root().then(|| supervised("--quirk fuse"))
}

/// A published disk with a file open, which no repair of a dead mount would bring back.
struct Workload {
    file: File,
    path: PathBuf,
}

impl Workload {
    fn start(sidecar: &Sidecar) -> Self {
        sidecar.create("data");
        let published = sidecar.run("disk publish data --holder web").ok();
        Self::at(Path::new(&published.text("path")))
    }

    fn at(dir: &Path) -> Self {
        let path = dir.join("file");
        let file = File::create(&path).unwrap();
        Self { file, path }
    }

    #[track_caller]
    fn assert_alive(&self) {
        let before = fs::read(&self.path).unwrap().len();
        (&self.file).write_all(b"x").unwrap();
        assert_eq!(fs::read(&self.path).unwrap().len(), before + 1);
    }

    fn finish(self, sidecar: &Sidecar) {
        drop(self);
        sidecar.run("disk unpublish data --holder web").ok();
    }
}

#[track_caller]
fn pid(plugin: &Plugin) -> u32 {
    let pids = plugin.pids();
    assert_eq!(pids.len(), 1, "{pids:?}");
    pids[0]
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

/// Writes to a process's standard output, as if it had.
fn say(pid: u32, text: &str) -> io::Result<()> {
    let mut output = File::options()
        .write(true)
        .open(format!("/proc/{pid}/fd/1"))?;
    output.write_all(text.as_bytes())
}

#[track_caller]
fn wait_logged(sidecar: &Sidecar, text: &str) {
    eventually(text, || sidecar.log().contains(text));
}

fn has_variable(pid: u32, variable: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/environ")).is_ok_and(|it| it.contains(variable))
}

fn reconcile_offline(sidecar: &Sidecar) {
    let file = sidecar.config_file();
    let report = sidecar.run(format!("reconcile --offline --config {}", file.display()));
    assert_eq!(report.ok()["plugins"].column("listing"), ["complete"]);
}

pub fn wrap(sidecar: &mut Sidecar, plugin: &Plugin, script: &str) {
    let script = ["sh", "-c", script, "sh"].map(String::from).to_vec();
    let command = [script, plugin.command_line()].concat();
    sidecar.configure(format!("plugins.{}.command = {command:?}", plugin.name()));
}

#[test]
fn a_fuse_mount_survives_a_stop_a_kill_and_an_offline_round() {
    let Some((plugin, mut sidecar)) = with_fuse() else {
        return;
    };
    sidecar.start();
    let (workload, first) = (Workload::start(&sidecar), pid(&plugin));
    for end in [Sidecar::stop, Sidecar::kill] {
        end(&mut sidecar);
        workload.assert_alive();
        reconcile_offline(&sidecar);
        workload.assert_alive();
        sidecar.start();
        workload.assert_alive();
        assert_eq!(pid(&plugin), first);
        assert_eq!(sidecar.world().pids_with(KEEPER).len(), 1);
    }
    assert_eq!(sidecar.run("plugin list").ok()[0]["restarts"], 0);

    workload.finish(&sidecar);
    sidecar.stop();
    assert!(plugin.pids().is_empty() && sidecar.world().pids_with(KEEPER).is_empty());
}

#[test]
fn a_mount_that_hangs_does_not_hold_up_a_reload_or_lose_its_plugin() {
    let Some((plugin, mut sidecar)) = with_fuse() else {
        return;
    };
    sidecar.start();
    let (workload, first) = (Workload::start(&sidecar), pid(&plugin));
    // Other tests' children close their copies of the file, which could wait for the mount.
    let path = workload.path.clone();
    drop(workload);
    signal(first, Signal::STOP);
    sidecar
        .configure("plugins.fake.env.A = 'new'")
        .signal(Signal::HUP);
    wait_logged(&sidecar, "took back");
    signal(first, Signal::CONT);
    fs::write(path, "alive").unwrap();
    assert_eq!(pid(&plugin), first);
}

#[test]
fn output_from_meanwhile_is_private_bounded_and_then_logged_scrubbed() {
    let (plugin, mut sidecar) = supervised("");
    let secrets = sidecar.world().write("profile.env", "KEY=hunter2");
    sidecar.configure(format!(
        "plugins.fake.outlives_sidecar = true\n\
         [profiles.p]\nsecrets_file = {secrets:?}\nmount_flags = ['pass=swordfish']"
    ));
    sidecar.start();
    let (first, spool) = (pid(&plugin), sidecar.state_dir().join("plugins/fake.spool"));
    sidecar.kill();
    say(first, &format!("{}\n", " ".repeat(999)).repeat(10_000)).unwrap();
    say(first, "away with hunter2 and swordfish\n").unwrap();
    eventually("the spool", || {
        fs::read(&spool).unwrap().ends_with(b"swordfish\n")
    });
    let found = spool.metadata().unwrap();
    assert!(found.len() <= 4 << 20 && found.permissions().mode() & 0o077 == 0);

    reconcile_offline(&sidecar);
    sidecar.start();
    say(first, "back with hunter2\n").unwrap();
    wait_logged(&sidecar, "back with <hidden>");
    assert_contains(
        sidecar.log(),
        &["no room", "away with <hidden> and <hidden>"],
    );
    assert_eq!(spool.metadata().unwrap().len(), 0);
    sidecar.restart();
    say(first, "and again\n").unwrap();
    wait_logged(&sidecar, "and again");
    assert_eq!(sidecar.log().matches("away with").count(), 1);
}

#[test]
fn a_plugin_that_was_taken_back_is_restarted_when_it_ends() {
    let (mut plugin, mut sidecar) = supervised("");
    sidecar
        .configure("plugins.fake.outlives_sidecar = true")
        .start();
    let first = pid(&plugin);
    sidecar.stop();
    sidecar.start();
    assert_eq!(pid(&plugin), first);
    plugin.kill();
    sidecar.create("data");
    assert_eq!(sidecar.run("status").ok()["plugins"][0]["restarts"], 1);
}

#[test]
fn a_plugin_that_is_to_outlive_us_but_serves_nothing_is_changed_and_removed_at_once() {
    let (plugin, mut sidecar) = supervised("");
    let other = sidecar.world().plugin("other");
    sidecar
        .supervise(&other)
        .configure("plugins.fake.outlives_sidecar = true")
        .start();
    sidecar
        .configure("plugins.fake.env.A = 'new'")
        .run("config reload")
        .ok();
    sidecar.create("data --plugin fake");
    assert!(has_variable(pid(&plugin), "A=new"));
    sidecar.unset("plugins.fake").run("config reload").ok();
    assert!(plugin.pids().is_empty());
    eventually("its keeper to end", || {
        sidecar.world().pids_with(KEEPER).len() == 1
    });
}

#[test]
fn a_change_waits_for_the_last_mount_and_says_so() {
    let Some((plugin, mut sidecar)) = with_fuse() else {
        return;
    };
    sidecar.start();
    let (workload, first) = (Workload::start(&sidecar), pid(&plugin));
    let moved = sidecar.world().path("moved.sock");
    for change in [
        "env.A = 'new'".into(),
        format!("endpoint = {moved:?}"),
        "max_in_flight = 3".into(),
    ] {
        sidecar
            .configure(format!("plugins.fake.{change}"))
            .run("config reload")
            .ok();
        sidecar.wait_healthy();
        workload.assert_alive();
    }
    sidecar.restart();
    workload.assert_alive();
    let status = sidecar.run_plain("status").stdout;
    assert_contains(
        status,
        &["up, outdated", "env has changed", &first.to_string()],
    );

    workload.finish(&sidecar);
    let listed = sidecar.wait_for("plugin list", |it| {
        it[0]["up"] == true && it[0].text("endpoint").ends_with("moved.sock")
    });
    assert!(has_variable(pid(&plugin), "A=new"));
    assert!(listed[0]["outdated"].is_null());
}

#[test]
fn a_renamed_plugin_is_taken_back_under_its_new_name() {
    let Some((plugin, mut sidecar)) = with_fuse() else {
        return;
    };
    // The default endpoint changes with the name.
    sidecar.unset("plugins.fake.endpoint").start();
    let (workload, first) = (Workload::start(&sidecar), pid(&plugin));
    let command = plugin.command_line();
    sidecar
        .unset("plugins.fake")
        .configure(format!("plugins.new.command = {command:?}"));
    sidecar.run("config reload").ok();
    sidecar.wait_healthy();
    sidecar.run("plugin move-records new --from fake").ok();
    workload.assert_alive();
    assert_eq!(pid(&plugin), first);
    say(first, "under a new name\n").unwrap();
    wait_logged(&sidecar, "under a new name");
    workload.finish(&sidecar);
}

#[test]
fn a_removed_plugin_runs_until_its_mounts_are_gone_and_can_be_put_back() {
    let Some((plugin, mut sidecar)) = with_fuse() else {
        return;
    };
    sidecar.start();
    let (workload, first) = (Workload::start(&sidecar), pid(&plugin));
    let other = sidecar.world().plugin("other");
    sidecar
        .supervise(&other)
        .unset("plugins.fake")
        .run("config reload")
        .ok();
    wait_logged(&sidecar, "no longer supervised still serves mounts");
    sidecar.restart();
    workload.assert_alive();

    sidecar.supervise(&plugin).run("config reload").ok();
    sidecar.create("more --plugin fake");
    assert_eq!(pid(&plugin), first);

    sidecar
        .unset("plugins.fake.command")
        .run("config reload")
        .ok();
    workload.assert_alive();
    workload.finish(&sidecar);
    eventually("the plugin to be ended", || plugin.pids().is_empty());
    let files = || {
        fs::read_dir(sidecar.state_dir().join("plugins"))
            .unwrap()
            .flatten()
    };
    eventually("its files to go", || {
        files().all(|it| it.file_name().to_string_lossy().starts_with("other"))
    });
}

#[test]
fn a_crash_spares_the_groups_fuse_daemon_until_it_serves_nothing() {
    let Some((daemon, mut sidecar)) = with_fuse() else {
        return;
    };
    // The daemon is a second fake plugin, which the first run starts in its group.
    let mut main = sidecar.world().plugin("main");
    let script = format!(
        "mkdir once && {{ sleep 6001 & {} --endpoint {} & }}; exec \"$@\"",
        daemon.command_line().join(" "),
        daemon.endpoint(),
    );
    sidecar.unset("plugins.fake.command").attach(&main);
    wrap(&mut sidecar, &main, &script);
    sidecar.start_unhealthy();
    sidecar.wait_healthy();
    sidecar.create("data --plugin fake");
    let published = sidecar.run("disk publish data --holder web").ok();
    let workload = Workload::at(Path::new(&published.text("path")));
    eventually("the helper", || {
        sidecar.world().pids_with("6001").len() == 1
    });

    main.kill();
    sidecar.create("more --plugin main");
    assert!(sidecar.world().pids_with("6001").is_empty());
    workload.assert_alive();
    say(pid(&daemon), "still heard\n").unwrap();
    wait_logged(&sidecar, "still heard");
    workload.finish(&sidecar);
    eventually("the daemon to be ended", || daemon.pids().is_empty());
}

#[test]
fn a_plugin_whose_wrapper_dies_is_used_as_it_runs() {
    let Some((plugin, mut sidecar)) = with_fuse() else {
        return;
    };
    wrap(&mut sidecar, &plugin, "echo $$ > wrapper; \"$@\" & wait");
    sidecar.start();
    let workload = Workload::start(&sidecar);
    let wrapper = fs::read_to_string(sidecar.config_file().with_file_name("wrapper")).unwrap();
    signal(wrapper.trim().parse().unwrap(), Signal::KILL);
    wait_logged(&sidecar, "took back");
    sidecar.create("more");
    workload.assert_alive();
}

#[test]
fn a_plugin_of_an_earlier_release_is_taken_back_with_its_dead_pipe() {
    let Some((plugin, mut sidecar)) = with_fuse() else {
        return;
    };
    // Started as that release did: in a group of its own, and writing to a plain pipe.
    let (words, (reader, writer)) = (plugin.command_line(), io::pipe().unwrap());
    let mut old = (sidecar.world().command(&words[0]).args(&words[1..]))
        .env("CSI_ENDPOINT", plugin.endpoint())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .process_group(0)
        .spawn()
        .unwrap();
    plugin.control().wait_ready().unwrap();
    sidecar.unset("plugins.fake.command").start();
    let workload = Workload::start(&sidecar);
    sidecar.kill();
    drop(reader);

    let dir = sidecar.state_dir().join("plugins");
    fs::create_dir(&dir).unwrap();
    let mut file = File::create(dir.join("fake.pid")).unwrap();
    let (first, found) = (old.id(), file.metadata().unwrap());
    let stat = fs::read_to_string(format!("/proc/{first}/stat")).unwrap();
    let started = stat.split(' ').nth(21).unwrap();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    writeln!(
        file,
        "{first} {started} {} {}:{}",
        boot.trim(),
        found.dev(),
        found.ino()
    )
    .unwrap();

    sidecar.supervise(&plugin).start();
    workload.assert_alive();
    sidecar.kill();
    say(first, "no broken pipe\n").unwrap();
    sidecar.start();
    wait_logged(&sidecar, "no broken pipe");
    workload.finish(&sidecar);
    eventually("it to be replaced", || old.try_wait().unwrap().is_some());
    sidecar.create("more");
}

#[test]
fn the_dev_sidecar_leaves_no_process_even_under_a_fuse_mount() {
    let Some((_, sidecar)) = with_fuse() else {
        return;
    };
    let world = sidecar.world();
    let mut dev = world.serve("dev", &mut sidecar.command("serve --dev"));
    sidecar.wait_healthy();
    let state_dir = world.path(".diskward/fake");
    let control = fake_plugin::Control::new(&state_dir);
    control.load("settings.quirks = ['fuse']").unwrap();
    drop(Workload::start(&sidecar));
    assert_eq!(world.pids_with(&state_dir).len(), 1);
    dev.signal(Signal::TERM);
    assert_eq!(dev.wait().code(), Some(0));
    assert!(world.pids_with(&state_dir).is_empty() && world.pids_with(KEEPER).is_empty());
}
