//! A sidecar's process: its start, its crashes, its transactions and the signals that it hears.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use diskward::{
    model::{
        Access, AccessMode, Boot, Catalog, Error, Facts, Incarnation, Intent, IntentId, Map,
        MemberName, Offer, OperationKey, PluginName, Profile, Result, Signal, Site, Text, Time,
    },
    rules::{self, Env, Host, Ring, leases, members, members::Joined, plugins},
};
use uuid::Uuid;

use super::{
    Guarantee, Mutant, Scenario, Store, World,
    filling::AUTO_EXPAND,
    name,
    scenario::{LEASE, POLICY},
    workers::Task,
    world::{Event, trace},
};

/// The profiles are named after their access modes.
pub const MODES: [AccessMode; 3] = [
    AccessMode::SingleNodeMultiWriter,
    AccessMode::MultiNodeMultiWriter,
    AccessMode::MultiNodeSingleWriter,
];

pub fn plugin() -> PluginName {
    name("model")
}

fn catalog(site: Site, scenario: &Scenario, mutant: Option<Mutant>) -> Catalog {
    let mut policy = POLICY;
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
        secrets: Default::default(),
        protect: false,
        auto_expand: Some(AUTO_EXPAND),
    };
    Catalog {
        profiles: MODES.map(|mode| (name(mode), profile(mode))).into(),
        plugins: [(
            site.plugin.clone(),
            Offer {
                site,
                policy,
                secrets_file: None,
                name_format: None,
                snapshots_outlive_volumes: (!scenario.ties_snapshots
                    || mutant == Some(Mutant::SnapshotsAlwaysOutlive))
                .then_some(true),
            },
        )]
        .into(),
        mount_root: "/mounts".into(),
        trash_for: scenario.trash_for,
        ..Catalog::default()
    }
}

pub struct Machine {
    pub name: MemberName,
    pub site: Site,
    catalog: Catalog,
    pub boots: u32,
    pub booted_at: Time,
    /// How far its clock is ahead of true time, in microseconds.
    pub skew: i64,
    pub process: Option<Process>,
    /// While it is frozen, what waits for it to thaw.
    pub frozen: Option<Vec<Event>>,
    /// It will freeze between checking its lease and sending a create.
    pub freezes_at_next_create: bool,
    /// How many partitions keep it from the database.
    pub cuts: u32,
    /// When the last fault that was its own ends.
    pub troubled_until: Time,
}

impl Machine {
    pub fn new(node: usize, booted_at: Time, scenario: &Scenario, mutant: Option<Mutant>) -> Self {
        let name: MemberName = name(format!("node-{node}"));
        let site = Site {
            plugin: plugin(),
            member: (scenario.is_node_scoped && scenario.members > 1).then(|| name.clone()),
        };
        Self {
            catalog: catalog(site.clone(), scenario, mutant),
            name,
            site,
            boots: 0,
            booted_at,
            skew: 0,
            process: None,
            frozen: None,
            freezes_at_next_create: false,
            cuts: 0,
            troubled_until: Time(0),
        }
    }

    pub fn boot(&self) -> Boot {
        Boot {
            id: self.boots.to_string(),
            at: self.clock(self.booted_at),
        }
    }

    pub fn seat(&self) -> Text {
        Text::new(self.boots.to_string())
    }

    pub fn clock(&self, true_time: Time) -> Time {
        Time(true_time.0.saturating_add_signed(self.skew))
    }
}

/// Everything that a crash forgets.
pub struct Process {
    pid: u64,
    pub joined: Joined,
    pub ring: Ring,
    pub usable_until: Time,
    pub facts: Option<Arc<Facts>>,
    pub listing: bool,
    pub tasks: BTreeMap<IntentId, Task>,
    pub copying: BTreeSet<OperationKey>,
}

struct View<'a> {
    process: &'a Process,
    has_permit: bool,
    is_alone: bool,
}

impl Host for View<'_> {
    fn facts(&self, _: &PluginName) -> Option<Arc<Facts>> {
        self.process.facts.clone()
    }

    fn admit(&self, _: &PluginName) -> bool {
        self.has_permit
    }

    fn proposes_me(&self, intent: &Intent) -> bool {
        self.is_alone || self.process.is_proposed(intent.id)
    }
}

impl Process {
    fn is_proposed(&self, id: IntentId) -> bool {
        self.ring.proposes(&plugin(), id) == Some(&self.joined.me.member)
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
        let (name, boot, now) = (&machine.name, machine.boot(), machine.clock(self.now));
        let joined = match self.is_cluster() {
            true => leases::join(&mut self.store, name, &boot, &machine.seat(), LEASE, now),
            false => members::join(&mut self.store, name, &boot, now),
        };
        let joined = match joined {
            Ok(joined) => joined,
            // After a reboot it waits out the lease that it held before.
            Err(Error::Refused(_)) => return self.after(LEASE / 4, move |world| world.start(node)),
            Err(error) => return self.violate(Guarantee::SoundLedger, error),
        };
        trace!(self, "node-{node} starts");
        let remount = joined.rebooted && !self.is_mutant(Mutant::RebootUnnoticed);
        self.machines[node].process = Some(Process {
            pid: self.next_serial(),
            ring: Ring::default(),
            usable_until: now + leases::usable(LEASE),
            joined,
            facts: None,
            listing: false,
            tasks: BTreeMap::new(),
            copying: BTreeSet::new(),
        });
        let started = self.transact(node, |tx, env| {
            if remount {
                rules::mounts::remount(tx, env)?;
            }
            Ok(())
        });
        if started.is_err() {
            return self.crash(node);
        }
        self.connect(node);
        self.sweep(node);
        self.in_process(node, Duration::from_secs(1), move |world| {
            world.keep_schedule(node)
        });
        if self.is_cluster() {
            self.next_beat(node);
        }
    }

    pub fn crash(&mut self, node: usize) {
        if self.machines[node].process.take().is_none() {
            return;
        }
        trace!(self, "node-{node} crashes");
        self.hang_up(node);
        self.oracle.lose_stale_creates(node);
        let downtime = match self.is_cluster() && self.chance(40) {
            true => self.any_outage(),
            false => self.any_pause(),
        };
        let machine = &mut self.machines[node];
        machine.troubled_until = machine.troubled_until.max(self.now + downtime + LEASE);
        self.stirred_at = self.now;
        self.after(downtime, move |world| world.start(node));
    }

    pub(super) fn connect(&mut self, node: usize) {
        let delay = self.retry_pause(node);
        self.in_process(node, delay, move |world| {
            if !world.backend.is_up {
                return;
            }
            let facts = Arc::new(world.backend.facts(node));
            let site = world.machines[node].site.clone();
            let greeted = world.transact(node, |tx, _| {
                plugins::record_driver(tx, &site, &facts, false)
            });
            match (greeted, &mut world.machines[node].process) {
                (Ok(()), Some(process)) => {
                    process.facts = Some(facts);
                    world.sweep(node);
                    world.review_soon(node);
                    world.check_mounts(node);
                }
                _ => world.connect(node),
            }
        });
    }

    /// Any member whose sidecar is running, and can reach the ledger.
    pub(super) fn any_running(&mut self) -> Option<usize> {
        let nodes = 0..self.machines.len();
        let running: Vec<_> = nodes.filter(|node| self.is_in_touch(*node)).collect();
        self.rng.choice(running)
    }

    /// Schedules something that dies with the node's present process.
    pub(super) fn in_process(
        &mut self,
        node: usize,
        delay: Duration,
        event: impl FnOnce(&mut Self) + 'static,
    ) {
        if let pid @ Some(_) = self.pid(node) {
            self.after(delay, move |world| world.run_in(node, pid, Box::new(event)));
        }
    }

    pub(super) fn run_in(&mut self, node: usize, pid: Option<u64>, event: Event) {
        if pid.is_none() || self.pid(node) != pid {
            return;
        }
        match &mut self.machines[node].frozen {
            Some(waiting) => waiting.push(Box::new(move |world| world.run_in(node, pid, event))),
            None => event(self),
        }
    }

    pub(super) fn pid(&self, node: usize) -> Option<u64> {
        Some(self.machines[node].process.as_ref()?.pid)
    }

    pub(super) fn me(&self, node: usize) -> Option<Incarnation> {
        Some(self.machines[node].process.as_ref()?.joined.me.clone())
    }

    pub(super) fn is_in_touch(&self, node: usize) -> bool {
        let machine = &self.machines[node];
        machine.process.is_some() && machine.frozen.is_none() && machine.cuts == 0
    }

    pub(super) fn retry_pause(&mut self, node: usize) -> Duration {
        match self.machines[node].cuts {
            0 => self.a_moment(),
            _ => self.up_to(LEASE / 2),
        }
    }

    /// Runs a rule in one transaction, whose commit may fail, or succeed unseen.
    pub(super) fn transact<T>(
        &mut self,
        node: usize,
        rule: impl FnOnce(&mut Store, &Env<'_>) -> Result<T>,
    ) -> Result<T> {
        self.transact_unfenced(node, |tx, env| {
            rules::check_live(tx, env)?;
            rule(tx, env)
        })
    }

    pub(super) fn transact_unfenced<T>(
        &mut self,
        node: usize,
        rule: impl FnOnce(&mut Store, &Env<'_>) -> Result<T>,
    ) -> Result<T> {
        let machine = &self.machines[node];
        let (Some(process), true) = (&machine.process, self.is_in_touch(node)) else {
            self.store.roll_back();
            return unavailable();
        };
        let calling = process.tasks.values().filter(|task| task.has_permit);
        let env = Env {
            now: machine.clock(self.now),
            clock_steady_since: match self.is_mutant(Mutant::ClockTrusted) {
                true => Time(0),
                false => process.joined.clock_steady_since,
            },
            me: &process.joined.me,
            catalog: &machine.catalog,
            host: &View {
                process,
                has_permit: calling.count() < self.scenario.max_in_flight,
                is_alone: !self.is_cluster(),
            },
            nonce: Uuid::from_u128(self.rng.u128(..)),
            jitter: self.rng.f64(),
        };
        match rule(&mut self.store, &env) {
            Ok(value) => self.commit(node).map(|()| value),
            Err(error) => {
                self.store.roll_back();
                match error {
                    Error::Refused(_) => {}
                    Error::Fenced if self.is_cluster() => self.reach("write", "fenced"),
                    Error::Fenced | Error::Store(_) => self.violate(Guarantee::SoundLedger, &error),
                }
                Err(error)
            }
        }
    }

    fn commit(&mut self, node: usize) -> Result<()> {
        let faulty = self.store.has_changes() && self.chance(self.scenario.commit_faults);
        if faulty {
            (self.has_had_commit_faults, self.stirred_at) = (true, self.now);
        }
        if faulty && self.chance(33) {
            trace!(self, "node-{node} fails to commit");
            self.reach("commit", "failed");
            self.store.roll_back();
            return unavailable();
        }
        let (changes, signals) = self.store.commit();
        self.audit(&changes);
        self.audit_ownership(node, &changes);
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
            self.review_soon(node);
        }
        unavailable()
    }

    fn deliver(&mut self, node: usize, signal: &Signal) {
        let process = self.machines[node].process.as_ref();
        match signal {
            _ if self.machines[node].cuts > 0 => {}
            Signal::Offered(_, id) if !process.is_some_and(|it| it.is_proposed(*id)) => {}
            Signal::Intent(_) | Signal::Offered(..) if self.is_mutant(Mutant::NoWakeUps) => {}
            Signal::Intent(id) | Signal::Offered(_, id) => self.wake_soon(node, *id),
            Signal::Plugin(_) => self.sweep(node),
            Signal::Members => self.review_soon(node),
            Signal::Framework(_) => self.feed_soon(),
            Signal::Ended(operation) => {
                self.wake_sequences(node, Some(&operation.key));
                self.purge_soon(node);
            }
            Signal::Operation(_) | Signal::TakenOver(..) => {}
        }
    }

    pub(super) fn sweep(&mut self, node: usize) {
        let ids: Vec<_> = self
            .store
            .rows::<Intent>()
            .map(|intent| intent.id)
            .collect();
        ids.into_iter().for_each(|id| self.wake_soon(node, id));
        self.wake_sequences(node, None);
        self.purge_soon(node);
        self.feed_soon();
    }
}
