//! Coming back after a reboot, with real mounts.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use diskward_tests::harness::{PATIENCE, Plugin, Sidecar, need_root, started};

use tokio::task::JoinSet;

use crate::{
    RUNS,
    bare_node::BareVolume,
    figures::{Figures, Target},
    holder::Holder,
    load::{RUNTIME, millis},
};

/// Disks, and the keys of the whole time and of the time for each.
const SIZES: [(u32, &str, &str); 3] = [
    (20, "reboot_20_ms", "reboot_20_ms_per_disk"),
    (200, "reboot_200_ms", "reboot_200_ms_per_disk"),
    (2000, "reboot_2000_ms", "reboot_2000_ms_per_disk"),
];

pub fn come_back(figures: &mut Figures) {
    if !need_root() {
        return;
    }
    // One size at a time, since they would share the kernel's mount table.
    let [_, medium, large] = SIZES.map(|(disks, whole, each)| {
        let (plugin, mut sidecar) = started();
        let files = hold(&sidecar, disks);
        let runs = [(); RUNS].map(|()| {
            lose_mounts(&plugin, &mut sidecar, &files);
            come_back_ms(&mut sidecar, &files)
        });
        let per_disk = runs.map(|took| took / f64::from(disks));
        figures.report(whole, runs);
        figures.report(each, per_disk);
        per_disk
    });
    let ratios = large.iter().zip(medium).map(|(it, medium)| it / medium);
    figures.judge("reboot_ratio", ratios, Target::AtMost(1.5));
}

/// Beside a bare client that makes the same five calls for each disk, as many at once.
pub fn remount(figures: &mut Figures) {
    const DISKS: u32 = 1000;
    const MAX_IN_FLIGHT: usize = 64;
    if !need_root() {
        return;
    }
    let (plugin, mut sidecar) = started();
    let files = hold(&sidecar, DISKS);
    let volumes = BareVolume::many(sidecar.world(), &plugin, files.len());
    let bare_ms = || {
        let (started, left) = (Instant::now(), Arc::new(Mutex::new(volumes.clone())));
        let lane = |_| {
            let left = left.clone();
            async move {
                let next = || left.lock().unwrap().pop();
                while let Some(mut volume) = next() {
                    volume.unmount().await;
                    volume.publish().await;
                }
            }
        };
        RUNTIME.block_on(async {
            JoinSet::from_iter((0..MAX_IN_FLIGHT).map(lane))
                .join_all()
                .await
        });
        millis(started.elapsed())
    };
    // So that they too have been mounted before.
    bare_ms();
    let runs = [(); RUNS].map(|()| {
        lose_mounts(&plugin, &mut sidecar, &files);
        let bare = bare_ms();
        plugin.control().reboot().unwrap();
        (come_back_ms(&mut sidecar, &files), bare)
    });
    figures.report("remount_ms", runs.map(|(ours, _)| ours));
    figures.report("remount_bare_ms", runs.map(|(_, bare)| bare));
    let ratios = runs.map(|(ours, bare)| ours / bare);
    figures.judge("remount_ratio", ratios, Target::AtMost(1.5));
}

/// Publishes new disks, and returns a file in each.
pub fn hold(sidecar: &Sidecar, disks: u32) -> Vec<PathBuf> {
    let holder = Holder::new(sidecar);
    let hold_one = |_| {
        let file = holder.publish(&holder.create()).join("file");
        fs::write(&file, "").unwrap();
        file
    };
    (0..disks).map(hold_one).collect()
}

pub fn lose_mounts(plugin: &Plugin, sidecar: &mut Sidecar, files: &[PathBuf]) {
    sidecar.wait_for("status", |status| status["plugins"][0]["pending"] == 0);
    sidecar.kill();
    plugin.control().reboot().unwrap();
    assert!(!files.iter().any(|file| file.exists()), "a mount survived");
}

/// From starting the process until every disk shows its file again.
pub fn come_back_ms(sidecar: &mut Sidecar, files: &[PathBuf]) -> f64 {
    let started = Instant::now();
    sidecar.launch();
    for file in files {
        let waiting = Instant::now();
        while !file.exists() {
            assert!(waiting.elapsed() < PATIENCE, "{file:?} did not come back");
            thread::sleep(Duration::from_millis(1));
        }
    }
    millis(started.elapsed())
}
