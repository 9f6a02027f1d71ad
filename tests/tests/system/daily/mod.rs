//! Living with disks: where their services want them, watched, and grown.

mod access;
mod cluster;
mod directories;
mod ergonomics;
mod growing;
mod history;
mod owners;
mod running;
mod systemd;
mod updating;
mod watching;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Quirk, Rpc, Step};
use rustix::mount::{UnmountFlags, unmount};

use crate::{
    observing::{scrape, value},
    paths::{started_as_root, user, wait_waiting},
    using::*,
};

const MIB: usize = 1 << 20;
const OFTEN: &str = "reconcile_interval = '200ms'\n";

/// Publishes a disk at a directory of the world. Options may follow the holder.
#[track_caller]
fn publish_at(sidecar: &Sidecar, disk: &str, holder: &str, dir: &str) -> PathBuf {
    let at = sidecar.world().path(dir);
    let path = publish(sidecar, disk, &format!("{holder} --at {}", at.display()));
    assert_eq!(path, at);
    path
}

fn is_mounted(sidecar: &Sidecar, path: &Path) -> bool {
    sidecar.world().mounts().iter().any(|it| it == path)
}

fn set_quirks(plugin: &Plugin, quirks: &[Quirk]) {
    let set = |it: &mut fake_plugin::Settings| it.quirks = quirks.to_vec();
    plugin.control().configure(set).unwrap();
}

/// The findings of one kind, after a check.
fn findings(sidecar: &Sidecar, kind: &str) -> Vec<Value> {
    let report = sidecar.run("reconcile").json();
    let of_kind = report["findings"]
        .items()
        .iter()
        .filter(|it| it["kind"] == kind);
    of_kind.cloned().collect()
}

/// The sentences of one kind of event, oldest first.
fn events(sidecar: &Sidecar, options: &str, kind: &str) -> Vec<String> {
    let all = sidecar.run(format!("events {options}")).ok();
    let of_kind = all.items().iter().filter(|it| it["kind"] == kind);
    of_kind.map(|it| it.text("message")).collect()
}
