//! `disk run`.

use super::*;

fn start(sidecar: &Sidecar, options: &str, script: &str) -> Process {
    let mut command = sidecar.command(format!("disk run data {options} -- sh -c"));
    sidecar.world().spawn(command.arg(script))
}

/// One that has printed its process id.
fn running(sidecar: &Sidecar, script: &str) -> (Process, String) {
    let process = start(
        sidecar,
        "",
        &format!("{script}; echo $$; while :; do sleep 0.05; done"),
    );
    let pid = eventually_some("the command to start", || {
        process.stdout().strip_suffix('\n').map(str::to_owned)
    });
    (process, pid)
}

#[test]
fn the_command_has_the_disk_its_output_and_the_last_word() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let volume = sidecar.create("data");
    let script = r#"printf precious > srv/file; echo "$DISKWARD_PATH"; exit 42"#;
    let output = start(&sidecar, "--at srv", script).wait();
    assert_eq!(
        (output.code(), output.stdout.trim()),
        (Some(42), sidecar.world().path("srv").to_str().unwrap())
    );
    assert!(holds_data(&backing(&plugin, &volume)));
    assert_eq!(plugin.state().attachments, []);

    assert_eq!(
        sidecar.run_plain("disk run data -- no-such-program").code(),
        Some(127)
    );
    assert_eq!(start(&sidecar, "", "kill -9 $$").wait().code(), Some(137));
    sidecar
        .run_plain("disk run nope -- touch ran")
        .stderr
        .find("no disk nope")
        .unwrap();
    plugin.inject(refuse(Rpc::NodeStageVolume, Code::InvalidArgument));
    assert_eq!(
        sidecar.run_plain("disk run data -- touch ran").code(),
        Some(1)
    );
    assert!(!sidecar.world().path("ran").exists());
    assert_down(&sidecar, &plugin);
}

#[test]
fn signals_reach_the_command_which_decides_when_to_end() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    let (mut process, _) = running(&sidecar, "trap 'echo hup >&2' HUP; trap 'exit 7' TERM");
    process.signal(Signal::HUP);
    eventually("the signal to arrive", || process.stderr().contains("hup"));
    assert_eq!(plugin.state().publications.len(), 1);
    process.signal(Signal::TERM);
    assert_eq!(process.wait().code(), Some(7));
    assert_eq!(plugin.state().publications, []);
}

#[test]
fn when_it_is_killed_the_disk_stays_for_the_command_and_no_longer() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    let (mut process, pid) = running(&sidecar, "true");
    process.signal(Signal::KILL);
    let _ = process.wait();
    sidecar.run("reconcile").ok();
    assert_eq!(
        sidecar.run("disk show data").ok()["holds"][0]["state"],
        "published"
    );

    sidecar.world().shell("kill -9 $1", &[pid]);
    assert_down(&sidecar, &plugin);
}
