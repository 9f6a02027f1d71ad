//! What sharing a ledger costs, and how long work waits for a dead member.

use std::{
    thread,
    time::{Duration, Instant},
};

use diskward_tests::harness::{Cable, Cluster, World};
use fake_plugin::{Fault, Rpc, Step};

use crate::{
    RUNS,
    figures::{Figures, Target},
    keys::KEYS,
    load::Caller,
    rig::{self, PLUGIN},
};

const LEASE_SECONDS: f64 = 5.0;

/// Three members. Without a `distance` to add to each round trip, they are connected straight to the database.
fn cluster(flags: &str, lease_seconds: f64, distance: Option<Duration>) -> Option<Cluster> {
    let lease = format!("{lease_seconds}s");
    let mut cluster = Cluster::prepared(3, &lease)?;
    cluster.plugin.flags(flags).restart();
    let direct = cluster.database.port();
    cluster.cables = Vec::from_iter(distance.map(|it| Cable::long(direct, it)));
    let port = cluster.cables.first().map_or(direct, Cable::port);
    for (n, member) in cluster.members.iter_mut().enumerate() {
        member.configure(cluster.database.table(&Cluster::name(n), &lease, port));
    }
    cluster.start();
    Some(cluster)
}

/// From `kill -9` of a create's owner until another member has finished that create.
pub fn takeover(figures: &mut Figures) {
    let run = |_| {
        let mut cluster = cluster("", LEASE_SECONDS, None)?;
        let hold = Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("made"));
        cluster.plugin.inject(hold);
        let id = cluster.members[0].begin("disk create data --size 1GiB");
        cluster.plugin.wait_held("made");
        let owner = cluster.caller(&cluster.plugin.calls(Rpc::CreateVolume)[0]);
        let killed = Instant::now();
        cluster.members[owner].kill();
        cluster.plugin.release("made");
        cluster.members[(owner + 1) % 3]
            .run(format!("op wait {id}"))
            .ok();
        Some(killed.elapsed().as_secs_f64())
    };
    let Some(runs) = (0..RUNS).map(run).collect::<Option<Vec<_>>>() else {
        return;
    };
    figures.report("takeover_seconds", runs.iter().copied());
    let leases = runs.iter().map(|seconds| seconds / LEASE_SECONDS);
    figures.judge("takeover_leases", leases, Target::AtMost(1.5));
}

/// The same number of creates in flight, asked of one standalone sidecar or spread over three members.
pub fn throughput(figures: &mut Figures) {
    const EACH: u64 = 2000;
    const IN_FLIGHT: usize = 21;
    // Creates a second, and the milliseconds of a lone one.
    let together = |distance| {
        let cluster = cluster(KEYS.plugin_flags(), LEASE_SECONDS, distance)?;
        let callers = Vec::from_iter(
            (cluster.members.iter()).map(|it| Caller::pipelined(&it.socket(), PLUGIN)),
        );
        let started = Instant::now();
        thread::scope(|scope| {
            for caller in &callers {
                scope.spawn(|| caller.load(EACH, IN_FLIGHT));
            }
        });
        let rate = (3 * EACH) as f64 / started.elapsed().as_secs_f64();
        Some((rate, callers[0].load(100, 1).median_ms))
    };
    let run = |_| {
        let world = World::new();
        let plugin = rig::plugin(&world, PLUGIN, "");
        let mut sidecar = rig::sidecar(&world, "sidecar", &plugin);
        let alone = rig::start(&mut sidecar)
            .load(3 * EACH, 3 * IN_FLIGHT)
            .per_second;
        drop(sidecar);
        let (near, lone_ms) = together(None)?;
        Some((
            alone,
            near,
            lone_ms,
            together(Some(Duration::from_millis(2)))?.0,
        ))
    };
    let Some(runs) = (0..RUNS).map(run).collect::<Option<Vec<_>>>() else {
        return;
    };
    figures.report(
        "standalone_creates_per_second",
        runs.iter().map(|run| run.0),
    );
    figures.report("cluster_creates_per_second", runs.iter().map(|run| run.1));
    figures.judge(
        "cluster_ratio",
        runs.iter().map(|run| run.1 / run.0),
        Target::AtLeast(0.30),
    );
    figures.judge(
        "cluster_distance_ratio",
        runs.iter().map(|run| run.3 / run.1),
        Target::AtLeast(0.5),
    );
    figures.report("cluster_create_median_ms_1", runs.iter().map(|run| run.2));
}
