//! No wrong data: a path holds its disk or takes no write, and nothing is pulled from a user.

mod access;
mod changes;
mod copies;
mod holders;
mod hollow;
mod members;
mod repairs;
mod users;

use std::{
    fs,
    path::{Path, PathBuf},
};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Quirk, Rpc, Step};
use rustix::mount::{UnmountFlags, unmount};

use crate::using::*;

/// A running plugin with these flags, and a sidecar with these lines of configuration.
pub fn started_as_root(flags: &str, config: &str) -> Option<(Plugin, Sidecar)> {
    if flags.contains("fuse") && !Path::new("/dev/fuse").exists() {
        not_run("it needs /dev/fuse");
        return None;
    }
    need_root().then(|| {
        let world = World::new();
        let (mut plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
        plugin.flags(flags).start();
        sidecar.attach(&plugin).configure(config).start();
        (plugin, sidecar)
    })
}

/// Makes the disk `data`, publishes it for `web` and writes to it.
fn in_service(sidecar: &Sidecar, options: &str) -> (String, PathBuf) {
    let volume = sidecar.create(format!("data {options}"));
    let path = publish(sidecar, "data", "web");
    write(&path).unwrap();
    (volume, path)
}

/// The calls that attach, mount and undo either, in order.
fn steps(plugin: &Plugin) -> Vec<Rpc> {
    let calls = plugin.control().calls().unwrap().calls;
    let rpcs = calls.into_iter().map(|call| call.rpc);
    rpcs.filter(|rpc| UP.contains(rpc) || DOWN.contains(rpc))
        .collect()
}

/// The `broken_mount` findings, after a check.
fn broken(sidecar: &Sidecar) -> Vec<Value> {
    let report = sidecar.run("reconcile").json();
    let findings = report["findings"].items().iter();
    findings
        .filter(|it| it["kind"] == "broken_mount")
        .cloned()
        .collect()
}

/// Returns what the operation waits for, once that has this in it.
#[track_caller]
pub fn wait_waiting(sidecar: &Sidecar, id: &str, part: &str) -> String {
    let has_it = |it: &Value| {
        it["waiting_on"]
            .as_str()
            .is_some_and(|on| on.contains(part))
    };
    sidecar
        .wait_for(format!("op show {id}"), has_it)
        .text("waiting_on")
}

/// A shell that has run `script` with `$0` as the path, and then only waits.
pub fn user(world: &World, namespace: bool, script: &str, path: &Path) -> Process {
    let mut command = world.command(if namespace { "unshare" } else { "env" });
    command.args(namespace.then_some("--mount"));
    let script = format!("{script} && echo ready && exec sleep 600");
    let process = world.spawn(command.args(["sh", "-c", &script]).arg(path));
    eventually("the user to start", || process.stdout().contains("ready"));
    process
}
