use std::{
    fs,
    process::{Command, Output},
};

use fake_plugin::{Fault, HANG, Rpc, State, Step};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{BINARY, Plugin, volume};

fn command(plugin: &Plugin, args: &[&str]) -> Output {
    let mut command = Command::new(BINARY);
    command.env("FAKE_CSI_STATE_DIR", plugin.path("state"));
    command
        .env_remove("CSI_ENDPOINT")
        .args(args)
        .output()
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_acknowledged_change_survives_kill_9() {
    let mut plugin = Plugin::start(&[]);
    let mut acknowledged = Vec::new();
    for round in 0..10 {
        let calls: Vec<_> = (0..20)
            .map(|n| plugin.begin(volume(&format!("{round}-{n}"))))
            .collect();
        let grown = |state: &State| {
            state
                .volumes
                .iter()
                .any(|it| it.name.starts_with(&format!("{round}-")))
        };
        plugin.control.wait_for_state(grown).unwrap();
        plugin.kill();
        for call in calls {
            acknowledged.extend(call.await.unwrap().map(|it| it.volume_id));
        }
        plugin.restart();
        let state = plugin.control.state().unwrap();
        assert!(acknowledged.iter().all(|id| state.volume(id).is_some()));
        let directories = fs::read_dir(plugin.path("state/data")).unwrap().count();
        assert_eq!(directories, state.volumes.len());
    }
    assert_eq!(plugin.control.calls().unwrap().starts, 11);
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_ends_the_plugin_with_a_call_hung() {
    let mut plugin = Plugin::start(&[]);
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::Hang));
    let _hung = plugin.begin(volume("a"));
    plugin.control.wait_held(HANG, 1).unwrap();
    kill_process(Pid::from_child(&plugin.child), Signal::TERM).unwrap();
    assert!(plugin.child.wait().unwrap().success());
    assert!(!plugin.path("csi.sock").exists());
}

#[tokio::test]
async fn an_endpoint_may_be_spelled_three_ways() {
    for endpoint in ["unix://DIR/csi.sock", "unix:DIR/csi.sock", "DIR/csi.sock"] {
        let plugin = Plugin::start(&["--in-memory", "--endpoint", endpoint]);
        plugin.create("a").await.unwrap();
        assert!(plugin.control.calls().unwrap().calls.is_empty());
    }
}

#[tokio::test]
async fn commands_work_whether_or_not_the_plugin_runs() {
    let mut plugin = Plugin::start(&[]);
    assert!(command(&plugin, &["seed", "2"]).status.success());
    plugin.kill();
    for args in [
        &["remove", "seed-0"][..],
        &["create-snapshot", "s", "seed-1"],
        &[
            "inject",
            "rpc='CreateVolume'",
            "before=[{fail='NOT_FOUND'}]",
            "message='no'",
        ],
    ] {
        assert!(command(&plugin, args).status.success(), "{args:?}");
    }
    let state: State = serde_json::from_slice(&command(&plugin, &["state"]).stdout).unwrap();
    assert_eq!((state.volumes.len(), state.snapshots.len()), (1, 1));
    plugin.restart();
    assert_eq!(plugin.control.state().unwrap(), state);
    assert_eq!(plugin.create("a").await.unwrap_err().message(), "no");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let plugin = Plugin::start(&[]);
    let (socket, other) = (plugin.path("csi.sock"), plugin.path("other"));
    let (socket, other) = (socket.to_str().unwrap(), other.to_str().unwrap());
    for (args, cause) in [
        (&["inject", "rpc='Create'"][..], "CreateVolume"),
        (&["inject", "befor=['hang']"], "unknown field `befor`"),
        (&["inject", "times=1"], "a fault needs"),
        (&["inject", "after=[{fail='OK'}]"], "skip-work"),
        (
            &["inject", "after=['hang']", "probability=2.0"],
            "between 0 and 1",
        ),
        (&["set", "pool=1"], "pool_bytes"),
        (&["remove", "nothing"], "no volume or snapshot nothing"),
        (&["reboot", "--node", "x"], "no node x"),
        (&["wait-held", "g", "--timeout", "0s"], "timed out"),
        (&[], "CSI_ENDPOINT"),
        (&["--endpoint", "unix://"], "expected a unix socket"),
        (&["--endpoint", socket, "--state-dir", other], "in use"),
    ] {
        let output = command(&plugin, args);
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && complaint.contains(cause),
            "{args:?}: {complaint}"
        );
    }
    assert!(plugin.control.faults().unwrap().is_empty());
}
