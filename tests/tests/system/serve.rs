//! Starting the sidecar, and what it refuses to start on.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use diskward_tests::harness::*;
use fake_plugin::{Control, Fault, Rpc, Step};

/// Starts a sidecar that must refuse to, and returns what it said.
#[track_caller]
fn refusal(sidecar: &Sidecar, exit: i32) -> String {
    let output = sidecar.world().spawn(&mut sidecar.serve_command()).wait();
    assert_eq!(output.code(), Some(exit), "{output}");
    output.stderr
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
fn dev_mode_needs_no_configuration_and_keeps_its_disks() {
    let world = World::new();
    let client = world.sidecar("client");
    let serve = || {
        let process = world.serve("dev", &mut client.command("serve --dev"));
        client.wait_healthy();
        process
    };
    let first = serve();
    let volume = client.create("data");
    drop(first);

    let mut second = serve();
    client.run("reconcile").ok();
    assert_eq!(client.run("disk show data").ok()["volume_id"], volume);
    second.signal(Signal::INT);
    assert_eq!(second.wait().code(), Some(0));
    let plugin = world.path(".diskward/fake");
    assert!(world.pids_with(&plugin).is_empty());
    assert!(
        Control::new(plugin)
            .state()
            .unwrap()
            .volume(&volume)
            .is_some()
    );
}

#[test]
fn a_second_sidecar_takes_neither_the_state_nor_the_socket_of_the_first() {
    let (plugin, first) = started();
    for (key, taken) in [("state_dir", first.state_dir()), ("socket", first.socket())] {
        let mut second = first.world().sidecar(key);
        second
            .attach(&plugin)
            .configure(format!("{key} = {taken:?}"));
        assert_contains(refusal(&second, 1), &[text(&taken), "another"]);
        first.create(key);
    }
    fs::remove_file(first.state_dir().join("lock")).unwrap();
    let mut third = first.world().sidecar("third");
    (third.attach(&plugin)).configure(format!("state_dir = {:?}", first.state_dir()));
    assert_contains(refusal(&third, 1), &["another diskward"]);
    // An exact twin must not remove the socket on its way out.
    refusal(&first, 1);
    first.assert_settled(&plugin);
}

#[test]
fn the_state_and_the_socket_are_closed_to_other_users_whatever_the_umask() {
    let (_plugin, sidecar) = prepared();
    let serve = sidecar.serve_command();
    let mut careless = sidecar.world().command("sh");
    careless.args(["-c", "umask 0; exec \"$@\"", "sh"]);
    careless.arg(serve.get_program()).args(serve.get_args());
    let _server = sidecar.world().serve("careless", &mut careless);
    sidecar.wait_healthy();
    for path in [sidecar.state_dir(), sidecar.ledger(), sidecar.socket()] {
        let mode = fs::metadata(&path).unwrap().permissions().mode();
        assert_eq!(mode & 0o066, 0, "{path:?} has mode {mode:o}");
    }
}

#[test]
fn a_bad_configuration_names_its_line_and_creates_nothing() {
    let long = format!("socket = '{}.sock'", "x".repeat(120));
    let cases = [
        ("plugins.fake.rpc_timeuot = '1s'", "rpc_timeuot"),
        ("retention = 'soon'", "retention"),
        ("profiles.p.plugin = 'nobody'", "nobody"),
        (&long, "107"),
    ];
    for (setting, cause) in cases {
        let world = World::new();
        let mut sidecar = world.sidecar("sidecar");
        let check = format!("config check {}", text(&sidecar.config_file()));
        sidecar.attach(&world.plugin("fake")).run(&check).ok();
        sidecar.configure(setting);
        let message = sidecar.run(&check).error(2, "invalid_argument");
        assert_contains(&message, &["diskward.toml, line ", cause]);
        assert_contains(refusal(&sidecar, 2), &[&message]);
        assert!(!sidecar.state_dir().exists());
    }
}

#[test]
fn a_bad_request_names_its_cause_and_starts_nothing() {
    let (plugin, sidecar) = started();
    let long = format!("{} --size 1GiB", "n".repeat(300));
    let cases = [
        ("../up --size 1GiB", "name"),
        (&long, "name"),
        ("data", "size"),
        ("data --size 0", "size"),
        ("data --size 10", "no unit"),
        ("data --size 10parsecs", "GiB"),
        ("data --size 99999999TiB", "size"),
        ("data --size 1GiB --profile nope", "no profile nope"),
        ("data --size 1GiB --plugin nope", "no plugin nope"),
        ("data --size 1GiB --param novalue", "KEY=VALUE"),
    ];
    for (arguments, cause) in cases {
        let refused = sidecar.run(format!("disk create {arguments}"));
        assert_contains(refused.error(2, "invalid_argument"), &[cause]);
    }
    assert!(sidecar.run("op list").ok().items().is_empty());
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
}

#[test]
fn a_ledger_that_is_corrupt_or_newer_is_refused_and_left_as_it_is() {
    /// Where SQLite's header has the format's version.
    const USER_VERSION: std::ops::Range<usize> = 60..64;

    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    sidecar.stop();
    let good = fs::read(sidecar.ledger()).unwrap();
    let mut newer = good.clone();
    newer[USER_VERSION].copy_from_slice(&999_u32.to_be_bytes());
    let mut scribbled = good.clone();
    scribbled[100..].fill(0xab);
    let cases = [
        (newer, "newer"),
        (scribbled, "backup"),
        (good[..good.len() / 2].to_vec(), "truncated"),
        (good[..good.len() - 1].to_vec(), "truncated"),
        (Vec::new(), "corrupt"),
        (b"these are not records".repeat(100), "backup"),
    ];
    let calls = plugin.control().calls().unwrap().calls.len();
    for (bad, remedy) in cases {
        fs::write(sidecar.ledger(), &bad).unwrap();
        assert_contains(refusal(&sidecar, 1), &[text(&sidecar.ledger()), remedy]);
        assert!(fs::read(sidecar.ledger()).unwrap() == bad, "it was changed");
    }
    assert_eq!(plugin.control().calls().unwrap().calls.len(), calls);

    fs::write(sidecar.ledger(), good).unwrap();
    sidecar.start();
    sidecar.assert_settled(&plugin);
}

#[test]
fn an_unreadable_standalone_ledger_keeps_a_member_out_of_the_cluster() {
    let (_plugin, mut sidecar) = prepared();
    fs::create_dir(sidecar.state_dir()).unwrap();
    fs::write(sidecar.ledger(), b"these are not records".repeat(100)).unwrap();
    let url = format!("postgresql://diskward@127.0.0.1:{}/diskward", free_port());
    sidecar.configure(format!("[cluster]\npostgres = '{url}'\nmember = 'a'"));
    assert_contains(refusal(&sidecar, 1), &[text(&sidecar.ledger()), "corrupt"]);
}

#[test]
fn a_stop_logs_the_end_of_an_operation_that_commits_during_it() {
    let (plugin, mut sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    sidecar.begin("disk create data --size 1GiB --id last");
    plugin.wait_held("made");
    let Some(strace) = Strace::attach(&mut sidecar, "fsync,fdatasync:delay_enter=1s:when=1") else {
        return;
    };
    plugin.release("made");
    eventually("the result to be on its way to the disk", || {
        (strace.lines().iter()).any(|line| line.contains("sync(") && line.contains("ledger.db"))
    });
    sidecar.stop();
    let is_end = |line: &&str| line.contains("finished") && line.contains("operation=last");
    assert_eq!(sidecar.log().lines().filter(is_end).count(), 1);
}

#[test]
fn the_demo_survives_a_closed_pipe() {
    let world = World::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let demo = world
        .command(binary("demo"))
        .stdout(writer)
        .output()
        .unwrap();
    assert!(demo.status.success(), "{demo:?}");
}
