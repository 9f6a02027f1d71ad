//! Runs many seeds of the simulator on every core, or one seed with its trace.

use std::{
    env,
    num::NonZero,
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Instant,
};

use diskward_tests::sim::{self, Options, Reached};

const USAGE: &str = "usage: soak run COUNT [FIRST_SEED]\n       soak replay SEED [MUTANT]";
/// A broken rule fails thousands of seeds, and a few say as much.
const MAX_FAILURES: u64 = 20;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match dispatch(&arguments) {
        Some(true) => ExitCode::SUCCESS,
        Some(false) => ExitCode::FAILURE,
        None => {
            eprintln!("{USAGE}");
            ExitCode::from(2)
        }
    }
}

fn dispatch(arguments: &[&str]) -> Option<bool> {
    Some(match arguments {
        ["run", count] => soak(0, count.parse().ok()?),
        ["run", count, first] => soak(first.parse().ok()?, count.parse().ok()?),
        ["replay", seed] => replay(seed.parse().ok()?, None),
        ["replay", seed, mutant] => replay(seed.parse().ok()?, Some(mutant.parse().ok()?)),
        _ => return None,
    })
}

fn replay(seed: u64, mutant: Option<sim::Mutant>) -> bool {
    let options = Options {
        trace: true,
        through_json: true,
        mutant,
    };
    let report = sim::run(seed, options);
    print!("{}", report.trace);
    report.violation.is_none()
}

fn soak(first: u64, count: u64) -> bool {
    let (taken, failures) = (AtomicU64::new(0), AtomicU64::new(0));
    let work = || {
        let (mut reached, mut ran) = (Reached::default(), 0_u64);
        while failures.load(Ordering::Relaxed) < MAX_FAILURES
            && let n = taken.fetch_add(1, Ordering::Relaxed)
            && n < count
        {
            let seed = first.wrapping_add(n);
            let report = sim::run(seed, Options::default());
            if let Some(violation) = report.violation {
                failures.fetch_add(1, Ordering::Relaxed);
                eprintln!("seed {seed} violates {violation}");
            } else if n > 0 && n % 100_000 == 0 {
                eprintln!("{n} of {count} seeds");
            }
            reached.merge(&report.reached);
            ran += 1;
        }
        (reached, ran)
    };

    let started = Instant::now();
    let (mut reached, mut ran) = (Reached::default(), 0);
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        for worker in workers {
            let (more, seeds) = worker.join().expect("a run catches its own panics");
            reached.merge(&more);
            ran += seeds;
        }
    });
    let failures = failures.into_inner();
    print!("{reached}");
    println!(
        "{ran} seeds in {:.1?}: {failures} failed",
        started.elapsed()
    );
    if failures > 0 {
        println!("`make soak SEED=N` replays one and prints its trace");
    }
    failures == 0
}
