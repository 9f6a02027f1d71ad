//! How cost grows with the number of records. Every record is made through the API.

use std::{
    thread,
    time::{Duration, Instant},
};

use diskward::proto::{self, diskward_client::DiskwardClient};
use diskward_tests::harness::{PATIENCE, Sidecar, World};

use crate::{
    RUNS,
    figures::{Figures, Target},
    load::{Caller, RUNTIME, connect, millis},
    rig::{self, PLUGIN},
};

pub fn reconcile(figures: &mut Figures) {
    let mut rigs = [10_000, 100_000].map(|disks| {
        let world = World::new();
        let plugin = rig::plugin(&world, PLUGIN, "");
        let mut sidecar = rig::sidecar(&world, "sidecar", &plugin);
        rig::start(&mut sidecar).load(disks, 64);
        (plugin, sidecar, disks)
    });
    let runs = [(); RUNS].map(|()| {
        rigs.each_ref()
            .map(|(_, sidecar, disks)| reconcile_ms(sidecar, *disks))
    });
    figures.report("reconcile_10000_ms", runs.map(|[small, _]| small));
    figures.report("reconcile_100000_ms", runs.map(|[_, large]| large));
    figures.judge(
        "reconcile_ratio",
        runs.map(|[small, large]| large / small),
        Target::AtMost(11.0),
    );

    let (_, large, _) = &mut rigs[1];
    let peaks = [(); RUNS].map(|()| {
        large.stop();
        rig::start(large);
        rig::memory_mib(large, "VmHWM")
    });
    figures.report("reconcile_100000_rss_mib", peaks);
}

fn reconcile_ms(sidecar: &Sidecar, disks: u64) -> f64 {
    let mut client = DiskwardClient::new(connect(&sidecar.socket()).unwrap());
    let started = Instant::now();
    let report = RUNTIME
        .block_on(client.reconcile(proto::ReconcileRequest::default()))
        .unwrap()
        .into_inner();
    let took = millis(started.elapsed());
    assert_eq!(
        (
            report.plugins[0].listing.as_str(),
            report.plugins[0].volumes
        ),
        ("complete", disks)
    );
    took
}

/// The plugin cannot list, so that no listing is under way, and all sidecars share it,
/// so that its own growth favours none.
pub fn large_ledger(figures: &mut Figures) {
    const CREATES: u64 = 20_000;
    let world = World::new();
    let plugin = rig::plugin(&world, PLUGIN, "--disable LIST_VOLUMES");
    let [mut small, mut large] = [("small", 1000), ("large", 1_000_000)].map(|(name, disks)| {
        let mut sidecar = rig::sidecar(&world, name, &plugin);
        rig::start(&mut sidecar).load(disks, 64);
        sidecar.stop();
        sidecar
    });

    let starts = [(); RUNS].map(|()| [start_ms(&mut small), start_ms(&mut large)]);
    figures.report("start_1000_ms", starts.map(|[small, _]| small));
    figures.report("start_1000000_ms", starts.map(|[_, large]| large));
    figures.judge(
        "start_ratio",
        starts.map(|[small, large]| large / small),
        Target::AtMost(2.0),
    );

    let runs: [_; RUNS] = std::array::from_fn(|run| {
        let mut empty = rig::sidecar(&world, &format!("empty{run}"), &plugin);
        let (fresh, full) = (rig::start(&mut empty), rig::start(&mut large));
        let rates = [fresh, full].map(|api| api.load(CREATES, 64).per_second);
        let peak = rig::memory_mib(&mut large, "VmHWM");
        large.stop();
        (rates, peak)
    });
    figures.report("large_creates_per_second", runs.map(|([_, full], _)| full));
    figures.judge(
        "large_ledger_ratio",
        runs.map(|([fresh, full], _)| full / fresh),
        Target::AtLeast(0.7),
    );
    figures.judge(
        "large_rss_mib",
        runs.map(|(_, peak)| peak),
        Target::AtMost(64.0),
    );
}

/// From starting the process until it has accepted a create.
fn start_ms(sidecar: &mut Sidecar) -> f64 {
    let started = Instant::now();
    sidecar.launch();
    let accepts = |channel| {
        RUNTIME
            .block_on(Caller::submitter(channel, PLUGIN).create())
            .is_ok()
    };
    while !connect(&sidecar.socket()).is_ok_and(accepts) {
        assert!(started.elapsed() < PATIENCE, "the sidecar did not start");
        thread::sleep(Duration::from_micros(200));
    }
    let took = millis(started.elapsed());
    sidecar.stop();
    took
}
