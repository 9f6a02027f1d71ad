//! The command line in a shell: background jobs, Ctrl-C, pipes and terminals.

use std::{
    fs::File,
    io,
    os::unix::net::UnixListener,
    time::{Duration, Instant},
};

use diskward_tests::harness::*;
use fake_plugin::{Fault, Rpc, Step};

/// Runs a command on a pseudo-terminal, whose screen becomes the standard output.
fn on_terminal(sidecar: &Sidecar, variables: &str, line: &str, typed: &str) -> Output {
    let world = sidecar.world();
    let shell = format!("stty cols 200 rows 50; {variables} \"$PROGRAM\" {line}");
    let mut script = world.command("script");
    script
        .args(["--quiet", "--return", "--command", &shell, "/dev/null"])
        .env("SHELL", "/bin/sh")
        .env("TERM", "xterm")
        .env("PROGRAM", binary("diskward"))
        .env("DISKWARD_SOCKET", sidecar.socket())
        .env_remove("NO_COLOR")
        .stdin(File::open(world.write("typed", typed)).unwrap());
    world.spawn(&mut script).wait()
}

fn has_terminals() -> bool {
    Need::new("script", "bsdutils").meet().is_some()
}

#[test]
fn an_absent_or_refusing_socket_is_given_a_second() {
    let sidecar = World::new().sidecar("sidecar");
    let gives_up_late = |line| {
        let began = Instant::now();
        sidecar.run(line).error(4, "unreachable");
        assert!(began.elapsed() >= Duration::from_secs(1), "{line}");
    };
    gives_up_late("disk create data --size 1GiB");
    drop(UnixListener::bind(sidecar.socket()).unwrap());
    gives_up_late("status");
}

#[test]
fn a_command_that_meets_a_starting_sidecar_waits_for_it_and_its_plugin() {
    for line in [
        "status",
        "plugin check fake --size 1MiB",
        "disk create data --size 1GiB",
    ] {
        let world = World::new();
        let (plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
        sidecar.supervise(&plugin).launch();
        eventually("the sidecar to listen", || sidecar.socket().exists());
        sidecar.run(line).ok();
    }
}

#[test]
fn ctrl_c_stops_only_the_waiting_and_says_how_to_take_it_up() {
    let (plugin, sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::hold("gate")));
    let mut command = sidecar.command("disk create data --size 1GiB --id mine");
    let mut create = sidecar.world().spawn(&mut command);
    eventually("the command to wait", || create.stderr().contains("mine: "));
    create.signal(Signal::INT);
    let output = create.wait();
    assert_eq!(output.code(), Some(3), "{output}");
    assert_contains(&output.stderr, &["goes on", "`diskward op wait mine`"]);

    plugin.heal();
    let volume = sidecar.run("op wait mine").ok().text("volume_id");
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (_plugin, sidecar) = started();
    sidecar.create("data");
    for line in ["disk list", "disk list --json"] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let output = sidecar.command(line).stdout(writer).output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
    }
}

#[test]
fn a_terminal_gets_styles_unless_no_color_is_set() {
    if !has_terminals() {
        return;
    }
    let (_plugin, sidecar) = started();
    sidecar.create("data");
    for (variables, styled) in [("", true), ("NO_COLOR=", true), ("NO_COLOR=1", false)] {
        let output = on_terminal(&sidecar, variables, "disk list", "");
        assert_contains(&output.stdout, &["data"]);
        assert_eq!(output.stdout.contains('\x1b'), styled, "{output}");
    }
}

#[test]
fn a_destructive_repair_asks_on_a_terminal_and_takes_only_a_yes() {
    if !has_terminals() {
        return;
    }
    let (_plugin, sidecar) = started();
    sidecar.create("data");
    for (typed, code, disks) in [("\n", 1, 1), ("n\n", 1, 1), ("Y\n", 0, 0)] {
        let output = on_terminal(&sidecar, "", "disk forget data", typed);
        assert_eq!(output.code(), Some(code), "{output}");
        assert_contains(&output.stdout, &["would", "[y/N]"]);
        assert_eq!(sidecar.run("disk list").ok().items().len(), disks);
    }
}
