//! A stand-in for the engine: one worker for each intent, and nothing that polls.
//! A worker wakes only for a signal, its timer, room for a call, or a sweep, so a
//! rule that forgets a signal leaves work that never settles.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use diskward::{
    model::{
        Access, AccessMode, Boot, Catalog, Claim, Error, Facts, Flight, Framework, Intent,
        IntentId, Map, MemberName, Offer, Outcome, PluginName, Profile, Record, Result, Signal,
        Site, Text, Time,
    },
    rules::{self, Env, Host, Next, Plan, members, members::Joined, plugins},
};
use uuid::Uuid;

use super::{Guarantee, Mutant, Store, World, climate::POLICY, name, world::trace};

/// The profiles are named after their access modes.
pub const MODES: [AccessMode; 3] = [
    AccessMode::SingleNodeMultiWriter,
    AccessMode::MultiNodeMultiWriter,
    AccessMode::MultiNodeSingleWriter,
];

pub fn site() -> Site {
    Site {
        plugin: name("model"),
        member: None,
    }
}

pub fn catalog(mutant: Option<Mutant>) -> Catalog {
    let (site, mut policy) = (site(), POLICY);
    if mutant == Some(Mutant::NoSettleWindow) {
        policy.settle_window = Duration::from_millis(100);
    }
    let profile = |mode| Profile {
        plugin: site.plugin.clone(),
        access: Access {
            mode,
            ..Access::default()
        },
        parameters: Map::new(),
        snapshot_parameters: Map::new(),
        topology: None,
        secrets_file: None,
    };
    Catalog {
        profiles: MODES.map(|mode| (name(mode), profile(mode))).into(),
        plugins: [(site.plugin.clone(), Offer { site, policy })].into(),
        mount_root: "/mounts".into(),
        ..Catalog::default()
    }
}

pub struct Machine {
    pub name: MemberName,
    pub boots: u32,
    pub booted_at: Time,
    /// How far its clock is ahead of true time, in microseconds.
    pub skew: i64,
    pub process: Option<Process>,
}

impl Machine {
    pub fn new(node: usize, booted_at: Time) -> Self {
        Self {
            name: name(format!("node-{node}")),
            boots: 0,
            booted_at,
            skew: 0,
            process: None,
        }
    }

    pub fn clock(&self, true_time: Time) -> Time {
        Time(true_time.0.saturating_add_signed(self.skew))
    }
}

/// Everything that a crash forgets.
pub struct Process {
    pub joined: Joined,
    pub facts: Option<Arc<Facts>>,
    pub listing: bool,
    workers: BTreeMap<IntentId, Worker>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Worker {
    /// From a call's checkpoint to its conclusion, which sees whatever was signalled meanwhile.
    Calling,
    Sleeping {
        timer: u64,
    },
    AwaitingRoom,
}

struct View {
    facts: Option<Arc<Facts>>,
    has_room: bool,
    ring: u64,
    members: u64,
    node: u64,
}

impl Host for View {
    fn facts(&self, _: &PluginName) -> Option<Arc<Facts>> {
        self.facts.clone()
    }

    fn admit(&self, _: &PluginName) -> bool {
        self.has_room
    }

    fn proposes_me(&self, intent: &Intent) -> bool {
        (intent.id.0.as_u64_pair().0 ^ self.ring) % self.members == self.node
    }
}

fn unavailable<T>() -> Result<T> {
    Err(Error::Store(Text::new("the commit did not report success")))
}

impl World {
    pub fn start(&mut self, node: usize) {
        if self.machines[node].process.is_some() {
            return;
        }
        let machine = &self.machines[node];
        let boot = Boot {
            id: machine.boots.to_string(),
            at: machine.clock(machine.booted_at),
        };
        let joined = members::join(
            &mut self.store,
            &machine.name,
            &boot,
            machine.clock(self.now),
        );
        let joined = match joined {
            Ok(joined) => joined,
            Err(error) => return self.violate(Guarantee::SoundLedger, error),
        };
        trace!(self, "node-{node} starts");
        let remount = joined.rebooted && !self.is_mutant(Mutant::RebootUnnoticed);
        self.machines[node].process = Some(Process {
            joined,
            facts: None,
            listing: false,
            workers: BTreeMap::new(),
        });
        let started = self.transact(node, |tx, env| {
            if remount {
                members::remount(tx, env)?;
            }
            Ok(())
        });
        if started.is_err() {
            return self.crash(node);
        }
        self.connect(node);
        // The earlier incarnation's work may now fall to any member.
        self.sweep_all();
    }

    pub fn crash(&mut self, node: usize) {
        if self.machines[node].process.take().is_none() {
            return;
        }
        trace!(self, "node-{node} crashes");
        self.hang_up(node);
        let downtime = self.any_pause();
        self.after(downtime, move |world| world.start(node));
    }

    pub(super) fn connect(&mut self, node: usize) {
        let delay = self.a_moment();
        self.in_process(node, delay, move |world| {
            if !world.backend.is_up {
                return;
            }
            let facts = Arc::new(world.backend.facts(node));
            let greeted = world.transact(node, |tx, _| plugins::greet(tx, &site(), &facts, false));
            match (greeted, &mut world.machines[node].process) {
                (Ok(()), Some(process)) => {
                    process.facts = Some(facts);
                    world.sweep(node);
                }
                _ => world.connect(node),
            }
        });
    }

    /// Any member whose sidecar is running.
    pub(super) fn any_running(&mut self) -> Option<usize> {
        let nodes = 0..self.machines.len();
        let running: Vec<_> = nodes
            .filter(|node| self.machines[*node].process.is_some())
            .collect();
        self.rng.choice(running)
    }

    /// Schedules something that dies with the node's present process.
    pub(super) fn in_process(
        &mut self,
        node: usize,
        delay: Duration,
        event: impl FnOnce(&mut Self) + 'static,
    ) {
        let incarnation = move |world: &Self| {
            let process = world.machines[node].process.as_ref();
            process.map(|process| process.joined.me.number)
        };
        if let Some(then) = incarnation(self) {
            self.after(delay, move |world| {
                if incarnation(world) == Some(then) {
                    event(world);
                }
            });
        }
    }

    /// Runs a rule in one transaction, whose commit may fail, or succeed unseen.
    pub(super) fn transact<T>(
        &mut self,
        node: usize,
        rule: impl FnOnce(&mut Store, &Env<'_>) -> Result<T>,
    ) -> Result<T> {
        let machine = &self.machines[node];
        let Some(process) = &machine.process else {
            self.store.roll_back();
            return unavailable();
        };
        let calling = process.workers.values().filter(|w| **w == Worker::Calling);
        let env = Env {
            now: machine.clock(self.now),
            clock_steady_since: process.joined.clock_steady_since,
            me: &process.joined.me,
            catalog: &self.catalog,
            host: &View {
                facts: process.facts.clone(),
                has_room: calling.count() < self.climate.max_in_flight,
                ring: self.ring,
                members: self.machines.len() as u64,
                node: node as u64,
            },
            nonce: Uuid::from_u128(self.rng.u128(..)),
            jitter: self.rng.f64(),
        };
        match rule(&mut self.store, &env) {
            Ok(value) => self.commit(node).map(|()| value),
            Err(error) => {
                self.store.roll_back();
                if !matches!(error, Error::Refused(_)) {
                    self.violate(Guarantee::SoundLedger, &error);
                }
                Err(error)
            }
        }
    }

    fn commit(&mut self, node: usize) -> Result<()> {
        let faulty = self.store.has_changes() && self.chance(self.climate.commit_faults);
        if faulty && self.chance(33) {
            trace!(self, "node-{node} fails to commit");
            self.reach("commit", "failed");
            self.store.roll_back();
            return unavailable();
        }
        let (changes, signals) = self.store.commit();
        self.audit(&changes);
        for listener in (0..self.machines.len()).filter(|other| !faulty || *other != node) {
            signals.iter().for_each(|s| self.deliver(listener, s));
        }
        if !faulty {
            return Ok(());
        }
        if self.rng.bool() {
            self.reach("commit", "followed by a crash");
            self.crash(node);
        } else {
            // Its signals are lost with the answer, so the engine has to sweep.
            trace!(self, "node-{node} is not told that its commit succeeded");
            self.reach("commit", "succeeded unseen");
            self.sweep(node);
        }
        unavailable()
    }

    fn deliver(&mut self, node: usize, signal: &Signal) {
        match signal {
            Signal::Intent(_) | Signal::Offered(..) if self.is_mutant(Mutant::NoWakeUps) => {}
            Signal::Intent(id) | Signal::Offered(_, id) => self.wake_soon(node, *id),
            Signal::Plugin(_) | Signal::Members => self.sweep(node),
            Signal::Framework(_) => self.feed_soon(),
            Signal::Operation(_) | Signal::Ended(_) | Signal::TakenOver(..) => {}
        }
    }

    pub(super) fn sweep_all(&mut self) {
        (0..self.machines.len()).for_each(|node| self.sweep(node));
    }

    fn sweep(&mut self, node: usize) {
        let ids: Vec<_> = self
            .store
            .rows::<Intent>()
            .map(|intent| intent.id)
            .collect();
        ids.into_iter().for_each(|id| self.wake_soon(node, id));
        self.feed_soon();
    }

    fn wake_soon(&mut self, node: usize, id: IntentId) {
        let delay = self.a_moment();
        self.in_process(node, delay, move |world| world.wake(node, id));
    }

    fn worker(&self, node: usize, id: IntentId) -> Option<Worker> {
        let process = self.machines[node].process.as_ref()?;
        process.workers.get(&id).copied()
    }

    fn set_worker(&mut self, node: usize, id: IntentId, worker: Option<Worker>) {
        if let Some(process) = &mut self.machines[node].process {
            match worker {
                Some(worker) => process.workers.insert(id, worker),
                None => process.workers.remove(&id),
            };
        }
    }

    fn wake(&mut self, node: usize, id: IntentId) {
        if self.worker(node, id) == Some(Worker::Calling) {
            return;
        }
        match self.transact(node, |tx, env| rules::begin(tx, env, id)) {
            Ok(next) => self.follow(node, id, next),
            Err(_) => self.wake_soon(node, id),
        }
    }

    pub(super) fn follow(&mut self, node: usize, id: IntentId, next: Option<Next>) {
        let worker = next.map(|next| match next.plan {
            Plan::Call(flight, call) => {
                let delay = self.a_moment();
                self.in_process(node, delay, move |world| {
                    world.send(node, id, flight, *call)
                });
                Worker::Calling
            }
            Plan::Sleep(until) => {
                let sleeping = Worker::Sleeping {
                    timer: self.next_serial(),
                };
                let delay = until.since(self.machines[node].clock(self.now));
                self.in_process(node, delay, move |world| {
                    if world.worker(node, id) == Some(sleeping) {
                        world.wake(node, id);
                    }
                });
                sleeping
            }
            Plan::AwaitRoom => {
                self.reach("intent", "waited for room");
                Worker::AwaitingRoom
            }
        });
        self.set_worker(node, id, worker);
    }

    pub(super) fn conclude(&mut self, node: usize, id: IntentId, flight: Flight, outcome: Outcome) {
        let is_leftover = |intent: &Intent| intent.id == id && intent.leftover().is_some();
        self.store.hidden = match self.options.mutant {
            Some(Mutant::CleanUpIgnoresClaims) if self.store.rows().any(is_leftover) => {
                Some(Claim::TABLE)
            }
            Some(Mutant::ResultWithoutUpdate) => Some(Framework::TABLE),
            _ => None,
        };
        self.set_worker(node, id, None);
        let concluded = self.transact(node, |tx, env| {
            rules::conclude(tx, env, id, flight, outcome.clone())
        });
        let Ok(next) = concluded else {
            self.set_worker(node, id, Some(Worker::Calling));
            let delay = self.a_moment();
            return self.in_process(node, delay, move |world| {
                world.conclude(node, id, flight, outcome);
            });
        };
        self.follow(node, id, next);
        let workers = self.machines[node].process.iter().flat_map(|p| &p.workers);
        let waiting: Vec<_> = workers
            .filter_map(|(id, worker)| (*worker == Worker::AwaitingRoom).then_some(*id))
            .collect();
        waiting.into_iter().for_each(|id| self.wake_soon(node, id));
    }
}
