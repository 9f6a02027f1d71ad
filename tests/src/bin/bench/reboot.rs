//! Coming back after a reboot, with real mounts.

use std::{
    fs,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use diskward::proto::{
    CreateDisk, PublishDisk, SubmitRequest, diskward_client::DiskwardClient,
    submit_request::Request,
};
use diskward_tests::harness::{PATIENCE, Plugin, Sidecar, need_root, started};

use crate::{
    RUNS,
    figures::{Figures, Target},
    keys::KEYS,
    load::{RUNTIME, connect, millis},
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
        let runs = [(); RUNS].map(|()| come_back_ms(&plugin, &mut sidecar, &files));
        let per_disk = runs.map(|took| took / f64::from(disks));
        figures.report(whole, runs);
        figures.report(each, per_disk);
        per_disk
    });
    let ratios = large.iter().zip(medium).map(|(it, medium)| it / medium);
    figures.judge("reboot_ratio", ratios, Target::AtMost(1.5));
}

/// Publishes new disks, and returns a file in each.
pub fn hold(sidecar: &Sidecar, disks: u32) -> Vec<PathBuf> {
    let mut client = DiskwardClient::new(connect(&sidecar.socket()).unwrap());
    let mut perform = |request| {
        let submission = SubmitRequest {
            wait_ms: 60_000,
            request: Some(request),
            ..Default::default()
        };
        let answer = RUNTIME.block_on(client.submit(submission));
        answer.unwrap().into_inner()
    };
    let hold_one = |_| {
        let name = KEYS.new_name();
        perform(Request::CreateDisk(CreateDisk {
            name: name.clone(),
            size_bytes: 1 << 20,
            ..Default::default()
        }));
        let published = perform(Request::PublishDisk(PublishDisk {
            name,
            holder: "bench".into(),
            ..Default::default()
        }));
        let file = PathBuf::from(published.path.unwrap()).join("file");
        fs::write(&file, "").unwrap();
        file
    };
    (0..disks).map(hold_one).collect()
}

/// From starting the process until every disk shows its file again.
fn come_back_ms(plugin: &Plugin, sidecar: &mut Sidecar, files: &[PathBuf]) -> f64 {
    sidecar.wait_for("status", |status| status["plugins"][0]["pending"] == 0);
    sidecar.kill();
    plugin.control().reboot().unwrap();
    assert!(!files.iter().any(|file| file.exists()), "a mount survived");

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
