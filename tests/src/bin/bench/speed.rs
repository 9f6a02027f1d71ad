//! What a create costs beside the bare call, and what idling costs.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use diskward_tests::harness::{World, free_port};

use crate::{
    RUNS,
    figures::{Figures, Target, quantile},
    load::{Caller, millis},
    rig::{self, PLUGIN},
};

pub fn throughput(figures: &mut Figures) {
    const CREATES: u64 = 20_000;
    const COMMITS: &str = "diskward_commit_duration_seconds_count";
    let runs = [(); RUNS].map(|()| {
        let (world, port) = (World::new(), free_port());
        let plugin = rig::plugin(&world, PLUGIN, "");
        let mut sidecar = rig::sidecar(&world, "sidecar", &plugin);
        sidecar.configure(format!("metrics_listen = '127.0.0.1:{port}'"));
        let api = rig::start(&mut sidecar);
        // The bare client runs before and after, so that a drift in the machine's speed cancels out.
        let bare = Caller::bare(&plugin.socket());
        let (before, commits) = (bare.load(CREATES, 64), rig::metric(port, COMMITS));
        let ours = api.load(CREATES, 64);
        let commits = (rig::metric(port, COMMITS) - commits) / CREATES as f64;
        let bare = before
            .per_second
            .midpoint(bare.load(CREATES, 64).per_second);
        drop(sidecar);
        let unary =
            rig::fresh(|_, sidecar, _| Caller::api(&sidecar.socket(), PLUGIN).load(CREATES, 64));
        (ours, bare, unary.per_second, commits)
    });
    figures.report(
        "creates_per_second_64",
        runs.iter().map(|(ours, ..)| ours.per_second),
    );
    figures.report("bare_per_second_64", runs.iter().map(|(_, bare, ..)| *bare));
    figures.judge(
        "create_ratio",
        runs.iter().map(|(ours, bare, ..)| ours.per_second / bare),
        Target::AtLeast(0.30),
    );
    figures.report(
        "create_unary_ratio",
        runs.iter().map(|(_, bare, unary, _)| unary / bare),
    );
    figures.report(
        "create_p99_ms_64",
        runs.iter().map(|(ours, ..)| ours.p99_ms),
    );
    figures.report(
        "commits_per_create_64",
        runs.iter().map(|(.., commits)| *commits),
    );
}

pub fn latency(figures: &mut Figures) {
    const CREATES: u64 = 2000;
    let runs = [(); RUNS].map(|()| {
        let (world, port) = (World::new(), free_port());
        let plugin = rig::plugin(&world, PLUGIN, "");
        let mut sidecar = rig::sidecar(&world, "sidecar", &plugin);
        sidecar.configure(format!("metrics_listen = '127.0.0.1:{port}'"));
        let api = rig::start(&mut sidecar);
        let commits = || rig::metric(port, "diskward_commit_duration_seconds_count");
        let (bare, before) = (Caller::bare(&plugin.socket()).load(CREATES, 1), commits());
        let ours = api.load(CREATES, 1);
        (
            ours,
            bare,
            commit_ms(&world.path("floor.db"), CREATES),
            (commits() - before) / CREATES as f64,
        )
    });
    figures.report(
        "creates_per_second_1",
        runs.iter().map(|(ours, ..)| ours.per_second),
    );
    figures.report(
        "bare_per_second_1",
        runs.iter().map(|(_, bare, ..)| bare.per_second),
    );
    figures.report(
        "create_median_ms_1",
        runs.iter().map(|(ours, ..)| ours.median_ms),
    );
    figures.report("create_p99_ms_1", runs.iter().map(|(ours, ..)| ours.p99_ms));
    figures.report(
        "bare_median_ms_1",
        runs.iter().map(|(_, bare, ..)| bare.median_ms),
    );
    figures.report(
        "sqlite_commit_median_ms",
        runs.iter().map(|(_, _, commit, _)| *commit),
    );
    let ratios = runs
        .iter()
        .map(|(ours, bare, commit, _)| ours.median_ms / (2.0 * commit + 2.0 * bare.median_ms));
    figures.judge("latency_ratio", ratios, Target::AtMost(1.5));
    figures.report(
        "commits_per_create_1",
        runs.iter().map(|(.., commits)| *commits),
    );
}

/// The median commit of one 256-byte row under a random key, in WAL mode with full sync.
pub fn commit_ms(path: &Path, commits: u64) -> f64 {
    let db = rusqlite::Connection::open(path).unwrap();
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (key TEXT PRIMARY KEY, body BLOB)").unwrap();
    let mut insert = db.prepare("INSERT INTO rows VALUES ($1, $2)").unwrap();
    let commit = |_| {
        let (key, started) = (uuid::Uuid::new_v4().to_string(), Instant::now());
        insert.execute((key, [7u8; 256])).unwrap();
        millis(started.elapsed())
    };
    quantile(&mut (0..commits).map(commit).collect::<Vec<_>>(), 0.5)
}

pub fn idle(figures: &mut Figures) {
    const WATCHED: Duration = Duration::from_secs(2);
    let runs = [(); RUNS].map(|()| {
        rig::fresh(|_, sidecar, client| {
            client.load(100, 1);
            let before = rig::cpu_ms(sidecar);
            thread::sleep(WATCHED);
            let cpu = (rig::cpu_ms(sidecar) - before) / WATCHED.as_secs_f64();
            (rig::memory_mib(sidecar, "VmRSS"), cpu)
        })
    });
    figures.judge(
        "idle_rss_mib",
        runs.map(|(memory, _)| memory),
        Target::AtMost(20.0),
    );
    figures.report("idle_cpu_ms_per_second", runs.map(|(_, cpu)| cpu));
}
