//! What it costs to keep watch on mounted disks.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use diskward_tests::harness::{Sidecar, World, eventually, free_port, need_root};

use crate::{
    figures::{Figures, Target},
    load::millis,
    reboot::hold,
    rig,
};

const DISKS: u32 = 1000;
/// The default `reconcile_interval`. Each run lasts this long, and so has one round in it.
const INTERVAL: Duration = Duration::from_mins(1);
const RUNS: usize = 3;

pub fn run(figures: &mut Figures) {
    if !need_root() {
        return;
    }
    let (cpu, scrape) = watch("");
    figures.judge("checks_cpu_percent", cpu, Target::AtMost(1.0));
    figures.report("checks_scrape_ms", scrape);
    // These are probed from a helper process, as network file systems are.
    let (cpu, _) = watch("--quirk fuse");
    figures.judge("checks_fuse_cpu_percent", cpu, Target::AtMost(1.0));
}

/// The percentages of a core that an idle sidecar uses, and the times of a scrape.
fn watch(flags: &str) -> ([f64; RUNS], [f64; RUNS]) {
    let (world, port) = (World::new(), free_port());
    let mut plugin = world.plugin("fake");
    plugin.flags(flags).start();
    let mut sidecar = rig::sidecar(&world, "sidecar", &plugin);
    sidecar
        .unset("reconcile_interval")
        .configure(format!("metrics_listen = '127.0.0.1:{port}'"));
    sidecar.start();
    hold(&sidecar, DISKS);
    sidecar.restart();
    let has_all = || {
        rig::scrape(port)
            .matches("\ndiskward_disk_used_bytes{")
            .count()
            == DISKS as usize
    };
    eventually("every disk to be read", has_all);
    // So that no round falls on the edge of a run.
    thread::sleep(INTERVAL / 4);
    let cpu = [(); RUNS].map(|()| {
        let before = cpu_time(&mut sidecar);
        thread::sleep(INTERVAL);
        100.0 * (cpu_time(&mut sidecar) - before).div_duration_f64(INTERVAL)
    });
    let scrape = [(); RUNS].map(|()| {
        let began = Instant::now();
        assert!(has_all());
        millis(began.elapsed())
    });
    (cpu, scrape)
}

/// With that of its threads and helper processes that have ended.
fn cpu_time(sidecar: &mut Sidecar) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{}/stat", sidecar.process().pid())).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    let ticks: u64 = fields
        .skip(11)
        .take(4)
        .map(|it| it.parse::<u64>().unwrap())
        .sum();
    // Linux reports hundredths of a second, whatever its own tick is.
    Duration::from_millis(ticks * 10)
}
