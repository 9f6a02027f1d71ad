//! A disk that nothing changes, and that a schedule takes throughout the run.

use std::{fs, path::Path};

use super::{
    Breach, Rig, StoreView,
    notes::{Asset, Files, Notes},
};
use crate::harness::{Fields, Sidecar};

const DISK: &str = "scheduled";
const KEEP: usize = 2;
/// A round after a reboot, or a snapshot that ends after the schedule, prunes nothing.
const UNPRUNED: usize = 4;

fn reload(sidecar: &Sidecar) {
    sidecar.wait_healthy();
    sidecar.run("reload").ok();
}

pub(super) fn begin(rig: &mut Rig, store: &StoreView) -> Asset {
    let sidecar = &rig.sidecars[0];
    let line = format!(
        "disk create {DISK} --size {}B --plugin {}",
        store.least_bytes, store.name
    );
    let id = sidecar.run(line).ok().text("volume_id");
    let path = sidecar
        .run(format!("disk publish {DISK} --holder h"))
        .ok()
        .text("path");
    fs::write(Path::new(&path).join("file"), DISK).unwrap();
    sidecar
        .run(format!("disk unpublish {DISK} --holder h"))
        .ok();
    for sidecar in &mut rig.sidecars {
        reload(sidecar.configure(format!(
            "schedules.often = {{ every = '1s', keep = {KEEP}, disks = ['{DISK}'] }}"
        )));
    }
    let files = Files::from([("file".into(), DISK.into())]);
    Asset {
        name: DISK.into(),
        data: store.data.of(&id),
        id,
        store: 0,
        size_bytes: store.least_bytes,
        files,
        mount: None,
    }
}

pub(super) fn stop(rig: &mut Rig) {
    rig.sidecars[0].wait_for("schedule list", |it| !it[0]["last_success_at"].is_null());
    rig.sidecars
        .iter_mut()
        .for_each(|it| reload(it.unset("schedules")));
}

/// Nobody was told the snapshots' names. The audit holds them against the plugin like any other.
pub(super) fn note(rig: &Rig, disk: Asset, notes: &mut Notes) {
    let taken = rig.sidecars[0]
        .run(format!("snapshot list --disk {DISK}"))
        .ok();
    for it in taken.items() {
        let (name, id) = (it.text("name"), it.text("snapshot_id"));
        notes.snapshots.push(Asset {
            name,
            data: disk.data.of(&id),
            id,
            ..disk.clone()
        });
    }
    if !(1..=KEEP + UNPRUNED).contains(&taken.items().len()) {
        notes
            .breaches
            .add(Breach::LostResult, format!("the schedule has left {taken}"));
    }
    notes.disks.push(disk);
}
