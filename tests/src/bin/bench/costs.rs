//! Where the time goes, by the kernel's counters.

use std::{array, fs, sync::LazyLock, time::Instant};

use diskward_tests::harness::{Plugin, Sidecar, need_root, started};
use rustix::param::clock_ticks_per_second;

use crate::{RUNS, figures::Figures, holder::Holder, load::millis, reboot, rig};

/// The kernel's share and the ledger's are both parts of the sidecar's, and overlap.
const COUNTERS: [&str; 7] = [
    "elapsed_us",
    "plugin_cpu_us",
    "client_cpu_us",
    "sidecar_cpu_us",
    "sidecar_kernel_us",
    "ledger_cpu_us",
    "written_kib",
];

type Counts = [f64; COUNTERS.len()];

pub fn run(figures: &mut Figures) {
    let mut report = |work: &str, runs: [Counts; RUNS]| {
        for (n, counter) in COUNTERS.iter().enumerate() {
            figures.report(&format!("{work}_{counter}"), runs.map(|it| it[n]));
        }
    };
    report("create", [(); RUNS].map(|()| creates(20_000, 64)));
    report("lone_create", [(); RUNS].map(|()| creates(2000, 1)));
    if need_root() {
        report("publish", [(); RUNS].map(|()| publishes(1000)));
        report("remount", remounts(1000));
    }
}

fn creates(count: u32, in_flight: usize) -> Counts {
    rig::fresh(|plugin, sidecar, client| {
        let before = read(plugin, Some(sidecar));
        client.load(count.into(), in_flight);
        each_of(count, before, read(plugin, Some(sidecar)))
    })
}

fn publishes(count: u32) -> Counts {
    let (plugin, mut sidecar) = started();
    let holder = Holder::new(&sidecar);
    let disks = Vec::from_iter((0..count).map(|_| holder.create()));
    let before = read(&plugin, Some(&mut sidecar));
    disks.iter().for_each(|it| drop(holder.publish(it)));
    each_of(count, before, read(&plugin, Some(&mut sidecar)))
}

fn remounts(count: u32) -> [Counts; RUNS] {
    let (plugin, mut sidecar) = started();
    let files = reboot::hold(&sidecar, count);
    [(); RUNS].map(|()| {
        reboot::lose_mounts(&plugin, &mut sidecar, &files);
        let before = read(&plugin, None);
        reboot::come_back_ms(&mut sidecar, &files);
        each_of(count, before, read(&plugin, Some(&mut sidecar)))
    })
}

fn each_of(count: u32, before: Counts, after: Counts) -> Counts {
    array::from_fn(|n| (after[n] - before[n]) / f64::from(count))
}

/// A sidecar that has yet to start has spent nothing.
fn read(plugin: &Plugin, sidecar: Option<&mut Sidecar>) -> Counts {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let cpu_us = |process: &str| user_and_kernel_us(process).iter().sum();
    let [cpu, kernel, ledger, written] = sidecar.map_or([0.0; 4], |sidecar| {
        let process = format!("/proc/{}", sidecar.process().pid());
        let io = fs::read_to_string(format!("{process}/io")).unwrap();
        [
            cpu_us(&process),
            user_and_kernel_us(&process)[1],
            1e3 * rig::threads_cpu_ms(&process, "ledger"),
            rig::number_after(&io, "write_bytes:") / 1024.0,
        ]
    });
    [
        1e3 * millis(START.elapsed()),
        cpu_us(&format!("/proc/{}", plugin.pids()[0])),
        cpu_us("/proc/self"),
        cpu,
        kernel,
        ledger,
        written,
    ]
}

/// Of the threads that have ended too.
fn user_and_kernel_us(process: &str) -> [f64; 2] {
    let stat = fs::read_to_string(format!("{process}/stat")).unwrap();
    let fields = Vec::from_iter(stat.rsplit_once(") ").unwrap().1.split(' '));
    let tick_us = 1e6 / clock_ticks_per_second() as f64;
    [fields[11], fields[12]].map(|ticks| ticks.parse::<f64>().unwrap() * tick_us)
}
