//! The clock, the queue of what happens next, and everything that it happens to.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::{self, Write as _},
    time::Duration,
};

use diskward::model::{IntentId, Time};
use fastrand::Rng;

use super::{
    Backend, Fate, Guarantee, Mutant, Report, Scenario, Store, Violation, audit::Oracle,
    calls::Exchange, holders::Holders, scenario::one_of, scheduler::Scheduler,
    sequences::Sequences, sidecar::Machine,
};

const START: Time = Time(1_800_000_000_000_000);
/// Far more than any run needs. Work that spins without the clock moving ends here.
const MAX_EVENTS: u64 = 200_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub trace: bool,
    /// Slower, and shows that nothing depends on what JSON leaves out.
    pub through_json: bool,
    pub mutant: Option<Mutant>,
}

pub(super) type Event = Box<dyn FnOnce(&mut World)>;

pub struct World {
    pub store: Store,
    pub backend: Backend,
    pub report: Report,
    /// The fates of the next calls, ahead of chance.
    pub script: VecDeque<Fate>,
    /// Whoever next sends a create first freezes for this long, having checked its lease.
    pub scripted_freeze: Option<Duration>,
    pub(super) options: Options,
    pub(super) scenario: Scenario,
    pub(super) rng: Rng,
    /// True time. A machine's clock may differ.
    pub(super) now: Time,
    pub(super) machines: Vec<Machine>,
    /// The events that only renew a lease, and so never end.
    pub(super) beats: usize,
    /// When a member last changed, failed or recovered.
    pub(super) stirred_at: Time,
    pub(super) has_had_commit_faults: bool,
    /// Since when each intent has been seen with no owner that can act.
    pub(super) ownerless: BTreeMap<IntentId, Time>,
    pub(super) exchanges: BTreeMap<u64, Exchange>,
    pub(super) scheduler: Scheduler,
    pub(super) sequences: Sequences,
    pub(super) oracle: Oracle,
    pub(super) holders: Holders,
    pub(super) data: super::data::Expected,
    pub(super) binds: super::binds::Binds,
    /// The size that each disk first grew to by itself.
    pub(super) grown_to:
        std::collections::BTreeMap<diskward::model::AssetId, diskward::model::Size>,
    events: BTreeMap<(Time, u64), Event>,
    serial: u64,
}

/// Adds a line to the trace, at no cost unless one is kept.
macro_rules! trace {
    ($world:expr, $($line:tt)+) => {
        if $world.options.trace {
            let line = format!($($line)+);
            $world.record(line);
        }
    };
}
pub(super) use trace;

impl World {
    pub fn new(seed: u64, scenario: Scenario, options: Options) -> Self {
        let mut world = Self {
            store: Store::default(),
            backend: Backend::new(&scenario),
            report: Report::default(),
            script: VecDeque::new(),
            scripted_freeze: None,
            options,
            rng: Rng::with_seed(seed),
            now: START,
            machines: (0..scenario.members)
                .map(|n| Machine::new(n, START, &scenario, options.mutant))
                .collect(),
            beats: 0,
            stirred_at: START,
            has_had_commit_faults: false,
            ownerless: BTreeMap::new(),
            exchanges: BTreeMap::new(),
            scheduler: Scheduler::default(),
            sequences: Sequences::default(),
            oracle: Oracle::default(),
            holders: Holders::default(),
            data: Default::default(),
            binds: Default::default(),
            grown_to: Default::default(),
            events: BTreeMap::new(),
            serial: 0,
            scenario: Scenario::still(),
        };
        world.store.through_json = options.through_json;
        trace!(world, "{scenario:?}");
        for node in 0..scenario.members {
            world.start(node);
        }
        world.run_for(Duration::from_secs(1));
        world.scenario = scenario;
        world
    }

    /// The first phase: requests, listings and faults, all at once.
    pub(super) fn storm(&mut self) {
        let mut moments = Vec::new();
        let mut end = Duration::ZERO;
        for _ in 0..self.scenario.requests {
            end += self.any_pause();
            moments.push(end);
            self.after(end, Self::make_a_request);
        }
        // Just after a request is when there is most to disturb.
        let mut scatter = |world: &mut Self, count: u32, event: fn(&mut Self)| {
            for _ in 0..count {
                let near = world.rng.choice(&moments).copied().unwrap_or_default();
                let delay = near + world.any_pause();
                end = end.max(delay);
                world.after(delay, event);
            }
        };
        let Scenario {
            troubles,
            listings,
            interferences,
            ..
        } = self.scenario;
        scatter(self, troubles, Self::make_trouble);
        scatter(self, listings, Self::list);
        scatter(self, interferences, Self::interfere);
        let aftermath = self.any_pause();
        self.run_for(end + aftermath * 4);
    }

    pub fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        while self.report.violation.is_none()
            && let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end)
        {
            let ((at, _), event) = next.remove_entry();
            self.now = at;
            event(self);
            if self.serial > MAX_EVENTS {
                self.violate(Guarantee::WorkEnds, "the work never comes to rest");
            }
        }
        if self.report.violation.is_none() {
            self.now = end;
        }
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.events.len() == self.beats
    }

    pub(super) fn after(&mut self, delay: Duration, event: impl FnOnce(&mut Self) + 'static) {
        let serial = self.next_serial();
        self.events
            .insert((self.now + delay, serial), Box::new(event));
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    pub(super) fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.rng.f64()) + Duration::from_micros(1)
    }

    /// About as long as a commit or a prompt call takes.
    pub(super) fn a_moment(&mut self) -> Duration {
        self.up_to(Duration::from_millis(10))
    }

    /// On the scale of a commit, a call, a back-off or a window.
    pub(super) fn any_pause(&mut self) -> Duration {
        let millis = one_of(&mut self.rng, [15, 15, 300, 1500, 1500, 6000]);
        self.up_to(Duration::from_millis(millis))
    }

    pub(super) fn is_mutant(&self, mutant: Mutant) -> bool {
        self.options.mutant == Some(mutant)
    }

    pub(super) fn reach(&mut self, subject: &'static str, event: &'static str) {
        self.report.reached.note(subject, event);
    }

    pub(super) fn violate(&mut self, guarantee: Guarantee, detail: impl fmt::Display) {
        if self.report.violation.is_none() {
            let detail = detail.to_string();
            trace!(self, "VIOLATION of {guarantee:?}: {detail}");
            self.report.violation = Some(Violation { guarantee, detail });
        }
    }

    pub(super) fn record(&mut self, line: String) {
        let seconds = self.now.since(START).as_secs_f64();
        // Writing to a string cannot fail.
        let _ = writeln!(self.report.trace, "{seconds:>9.3}  {line}");
    }
}
