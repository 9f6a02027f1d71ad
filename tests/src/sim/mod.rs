//! A seeded simulator for the real rules. `docs/simulation.md` states its fault model.
//!
//! A [`World`] is one ledger, one plugin and a few sidecars on a simulated clock. A seed
//! decides everything that happens in it, so a seed is all it takes to repeat a failure.
//! Safety is checked at every commit and every call; then the faults stop, and
//! all work must end.

mod audit;
mod backend;
mod binds;
mod calls;
mod calm;
mod chores;
mod cluster;
mod copies;
mod data;
mod filling;
mod holders;
mod kernel;
mod listing;
mod mutant;
mod report;
mod scenario;
mod scheduler;
mod sequences;
mod sidecar;
mod store;
mod trouble;
mod workers;
mod workload;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use self::{
    backend::Backend,
    calls::Fate,
    kernel::Interference,
    mutant::Mutant,
    report::{Guarantee, Reached, Report, Violation},
    scenario::{Ids, POLICY, Scenario},
    store::Store,
    workload::{create_disk, gibibytes, name, publish, unpublish},
    world::{Options, World},
};

/// Runs the schedule that a seed stands for.
pub fn run(seed: u64, options: Options) -> Report {
    let mut world = World::new(seed, Scenario::of(seed), options);
    let ran = catch_unwind(AssertUnwindSafe(|| {
        world.storm();
        world.calm_down();
    }));
    if ran.is_err() {
        world.violate(Guarantee::NoPanic, "the run panicked");
    }
    world.report
}
