//! The program behind `make chaos`.

use std::{env, process::ExitCode, time::Instant};

use diskward_tests::{
    chaos::{Plan, Rig},
    harness::Pool,
};

const USAGE: &str = "usage: chaos [ledger=sqlite|local|cluster] [operations=N] [kills=N] [seed=N]";

type Ledger = (&'static str, fn() -> Option<Rig>);

const LEDGERS: [Ledger; 3] = [
    ("sqlite", || Some(Rig::standalone())),
    ("local", Rig::local),
    ("cluster", Rig::cluster),
];

fn main() -> ExitCode {
    let Some((plan, ledgers)) = arguments() else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let mut exit = ExitCode::SUCCESS;
    for (name, rig) in ledgers {
        println!("{name}, seed {}", plan.seed);
        let began = Instant::now();
        let Some(rig) = rig() else {
            // It has said what it lacks, and the others may still run.
            exit = ExitCode::FAILURE;
            continue;
        };
        let run = plan.run(rig);
        let breaches = run.audit();
        println!("{}\n{breaches}in {:.0?}\n", run.summary(), began.elapsed());
        if !breaches.is_empty() {
            eprintln!("FAILED; with KEEP_WORLDS=1 a run keeps its logs and its ledger");
            exit = ExitCode::FAILURE;
        }
    }
    exit
}

/// An argument with no value is as good as absent.
fn arguments() -> Option<(Plan, Vec<Ledger>)> {
    let mut ledgers = LEDGERS.to_vec();
    let mut plan = Plan {
        seed: fastrand::u32(..).into(),
        operations: 10_000,
        kills: 200,
    };
    if !Pool::is_at_hand() && !env::args().any(|it| it == "ledger=local") {
        println!("LEFT OUT: the built-in driver, which needs root and loop devices");
        ledgers.retain(|(name, _)| *name != "local");
    }
    for argument in env::args().skip(1) {
        match argument.split_once('=')? {
            (_, "") => {}
            ("ledger", wanted) => ledgers.retain(|(name, _)| *name == wanted),
            ("operations", count) => plan.operations = count.parse().ok()?,
            ("kills", count) => plan.kills = count.parse().ok()?,
            ("seed", seed) => plan.seed = seed.parse().ok()?,
            _ => return None,
        }
    }
    (!ledgers.is_empty()).then_some((plan, ledgers))
}
