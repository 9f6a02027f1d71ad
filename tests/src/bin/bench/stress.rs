//! Speed while things go wrong.

use std::time::Instant;

use diskward_tests::harness::World;
use fake_plugin::{Fault, Rpc, Step};

use crate::{
    RUNS,
    figures::Figures,
    keys::KEYS,
    load::{Caller, connect},
    rig::{self, PLUGIN},
};

/// Creates a second while 1,000 creates hang in another plugin, beside the same with none.
pub fn hung_neighbour(figures: &mut Figures) {
    const HUNG: usize = 1000;
    let runs = [(); RUNS].map(|()| {
        let world = World::new();
        let plugin = rig::plugin(&world, PLUGIN, "");
        let mut stuck = world.plugin("stuck");
        stuck.start();
        stuck.inject(Fault::on(Rpc::CreateVolume).before(Step::hold("for ever")));
        let mut sidecar = rig::sidecar(&world, "sidecar", &plugin);
        sidecar
            .attach(&stuck)
            .configure(format!("plugins.stuck.max_in_flight = {HUNG}"));
        let api = rig::start(&mut sidecar);
        let calm = api.load(20_000, 64).per_second;
        Caller::submitter(connect(&sidecar.socket()).unwrap(), "stuck").load(HUNG as u64, 64);
        stuck.control().wait_held("for ever", HUNG).unwrap();
        (api.load(20_000, 64).per_second, calm)
    });
    figures.report("hung_creates_per_second", runs.map(|(hung, _)| hung));
    figures.report("hung_ratio", runs.map(|(hung, calm)| hung / calm));
}

/// From the start after a kill -9 until 10,000 pending creates have all finished.
pub fn recovery(figures: &mut Figures) {
    const PENDING: u64 = 10_000;
    let runs = [(); RUNS].map(|()| {
        let world = World::new();
        let mut plugin = world.plugin(PLUGIN);
        let mut sidecar = rig::sidecar(&world, "sidecar", &plugin);
        sidecar.start_unhealthy();
        Caller::submitter(connect(&sidecar.socket()).unwrap(), PLUGIN).load(PENDING, 64);
        sidecar.kill();
        plugin.flags(KEYS.plugin_flags()).start();

        let started = Instant::now();
        sidecar.launch();
        sidecar.wait_for("status", |status| {
            status["healthy"] == true && status["plugins"][0]["pending"] == 0
        });
        let took = started.elapsed().as_secs_f64();
        assert_eq!(plugin.volumes().len() as u64, PENDING);
        took
    });
    figures.report("recover_10000_seconds", runs);
}
