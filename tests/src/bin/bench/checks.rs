//! What it costs to keep watch on mounted disks.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use diskward_tests::harness::{Pool, Sidecar, World, eventually, free_port, need_root};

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
    let (cpu, scrape) = on_fake("");
    figures.judge("checks_cpu_percent", cpu, Target::AtMost(1.0));
    figures.report("checks_scrape_ms", scrape);
    // These are probed from a helper process, as network file systems are.
    let (cpu, _) = on_fake("--quirk fuse");
    figures.judge("checks_fuse_cpu_percent", cpu, Target::AtMost(1.0));
    if Pool::is_possible() {
        let mut sidecar = World::new().sidecar("sidecar");
        let pool = Pool::configure(&mut sidecar, "local");
        let (cpu, _) = watch(sidecar, Some(&pool));
        figures.judge("checks_local_cpu_percent", cpu, Target::AtMost(1.0));
    }
}

fn on_fake(flags: &str) -> ([f64; RUNS], [f64; RUNS]) {
    let world = World::new();
    let mut plugin = world.plugin("fake");
    plugin.flags(flags).start();
    watch(rig::sidecar(&world, "sidecar", &plugin), None)
}

/// The percentages of a core that an idle sidecar and its own driver use, and the times of a scrape.
fn watch(mut sidecar: Sidecar, pool: Option<&Pool>) -> ([f64; RUNS], [f64; RUNS]) {
    let port = free_port();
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
    let pids = [Some(sidecar.process().pid()), pool.map(Pool::driver)];
    let used = || pids.into_iter().flatten().map(cpu_time).sum::<Duration>();
    let cpu = [(); RUNS].map(|()| {
        let before = used();
        thread::sleep(INTERVAL);
        100.0 * (used() - before).div_duration_f64(INTERVAL)
    });
    let scrape = [(); RUNS].map(|()| {
        let began = Instant::now();
        assert!(has_all());
        millis(began.elapsed())
    });
    (cpu, scrape)
}

/// With that of its threads and helper processes that have ended.
fn cpu_time(pid: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    let ticks: u64 = fields
        .skip(11)
        .take(4)
        .map(|it| it.parse::<u64>().unwrap())
        .sum();
    // Linux reports hundredths of a second, whatever its own tick is.
    Duration::from_millis(ticks * 10)
}
