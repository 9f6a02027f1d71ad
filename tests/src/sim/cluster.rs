//! Leases, the ring, and what pauses and partitions do to them.

use std::{collections::BTreeSet, time::Duration};

use diskward::{
    model::{Error, Incarnation, Intent, Lease, Member, MemberState, Request, Result, Time, Write},
    rules::{self, Ring, leases, members},
};

use super::{
    Guarantee, Mutant, Store, World,
    scenario::{LEASE, POLICY, one_of},
    sidecar::plugin,
    store::Change,
    world::trace,
};

impl World {
    pub(super) fn is_cluster(&self) -> bool {
        self.machines.len() > 1
    }

    /// Renews the lease, joins again if need be, and looks at the others' leases.
    pub(super) fn beat(&mut self, node: usize) {
        let Some(me) = self.me(node) else { return };
        let now = self.now;
        let kept = match self.transact_unfenced(node, |tx, _| leases::renew(tx, &me, now)) {
            Err(Error::Fenced) => self.rejoin(node),
            renewed => renewed,
        };
        if kept.is_ok() {
            if let Some(process) = &mut self.machines[node].process {
                process.usable_until = now + leases::usable(LEASE);
            }
            self.judge_leases(node);
            self.audit_owners();
        }
        self.next_beat(node);
    }

    pub(super) fn next_beat(&mut self, node: usize) {
        let pid = self.pid(node);
        self.beats += 1;
        self.after(LEASE / leases::RENEWALS, move |world| {
            world.beats -= 1;
            world.run_in(node, pid, Box::new(move |world| world.beat(node)));
        });
    }

    fn rejoin(&mut self, node: usize) -> Result<()> {
        let (machine, now) = (&self.machines[node], self.now);
        let (name, boot, seat) = (machine.name.clone(), machine.boot(), machine.seat());
        let joined = self.transact_unfenced(node, |tx, _| {
            leases::join(tx, &name, &boot, &seat, LEASE, now)
        })?;
        trace!(self, "node-{node} joins again");
        self.reach("member", "joined again");
        if let Some(process) = &mut self.machines[node].process {
            process.joined = joined;
        }
        self.review_soon(node);
        Ok(())
    }

    fn judge_leases(&mut self, node: usize) {
        let (Some(process), now) = (&self.machines[node].process, self.now) else {
            return;
        };
        let me = process.joined.me.clone();
        let observe = |name| leases::observe(&self.store, &me, name, now).ok().flatten();
        let observed = process.ring.watched_by(&me.member).filter_map(observe);
        let is_impatient = self.is_mutant(Mutant::OutageUnnoticed);
        let due = |seen: &leases::Observed| match is_impatient {
            true => seen.lease.expires_at(),
            false => seen.due,
        };
        for seen in observed.filter(|seen| due(seen) <= now).collect::<Vec<_>>() {
            // Long enough for the member to return in between.
            let (delay, me) = (self.up_to(LEASE / 4), me.clone());
            self.in_process(node, delay, move |world| {
                let now = world.now;
                let marked = world.transact_unfenced(node, |tx, _| {
                    if is_impatient {
                        forget_outage(tx, &me)?;
                    }
                    leases::mark_unreachable(tx, &me, &seen.lease, now)
                });
                if matches!(marked, Ok(false)) {
                    world.reach("mark", "overtaken");
                }
            });
        }
    }

    /// Offers the plugin if it is up, reads the ring, and looks at all work again.
    pub(super) fn review_soon(&mut self, node: usize) {
        if !self.is_cluster() {
            return;
        }
        let delay = self.retry_pause(node);
        self.in_process(node, delay, move |world| {
            let facts = world.machines[node].process.iter().flat_map(|it| &it.facts);
            let plugins: BTreeSet<_> = facts.map(|_| plugin()).collect();
            match world.transact(node, |tx, env| members::offer(tx, env, &plugins)) {
                Ok(()) => {}
                // Joining again brings another review.
                Err(Error::Fenced) => return,
                Err(_) => return world.review_soon(node),
            }
            let ring = Ring::of(world.store.rows());
            let is_static = world.is_mutant(Mutant::RingBuiltOnce) && world.scenario.requests > 0;
            if let (Some(process), false) = (&mut world.machines[node].process, is_static) {
                process.ring = ring;
            }
            world.sweep(node);
        });
    }

    pub(super) fn may_call(&self, node: usize, sent: &Intent) -> bool {
        let process = self.machines[node].process.as_ref();
        process.is_some_and(|process| {
            sent.owner.as_ref() == Some(&process.joined.me)
                && (!self.is_cluster()
                    || self.now < process.usable_until
                    || self.is_mutant(Mutant::LeaseNeverLapses))
        })
    }

    pub(super) fn trouble_the_cluster(&mut self, node: usize) {
        match self.rng.u8(..8) {
            0 => {
                let span = self.any_outage();
                self.freeze(node, span);
            }
            1..=3 => self.machines[node].freezes_at_next_create = true,
            4 | 5 => {
                let span = self.any_outage();
                self.cut_off(node, span);
            }
            6 => {
                trace!(self, "the database goes away");
                self.reach("database", "away");
                let span = self.any_outage();
                for node in 0..self.machines.len() {
                    let noticed = self.up_to(LEASE / 2);
                    self.partition(node, span + noticed);
                }
            }
            _ => {
                let name = self.machines[node].name.clone();
                if let Some(asked) = self.any_running() {
                    self.ask(asked, Request::DrainMember { name });
                }
            }
        }
    }

    /// From well within a lease to longer than the settle window.
    pub(super) fn any_outage(&mut self) -> Duration {
        let longest = one_of(&mut self.rng, [1, 2, 6, 15]);
        self.up_to(LEASE * longest)
    }

    /// Half the time the worst follows: the disk is destroyed, and the member sleeps
    /// through the last check for a late create.
    pub(super) fn freeze_at_create(&mut self, node: usize, intent: &Intent) {
        if let Some(span) = self.scripted_freeze.take() {
            return self.freeze(node, span);
        }
        let mut span = self.any_outage();
        if let Some(disk) = intent.asset.as_ref().filter(|_| self.rng.bool()) {
            span += POLICY.settle_window + LEASE * 3;
            let name = diskward::rules::name(&self.store, *disk).name;
            self.after(LEASE * 2, move |world| {
                if let Some(asked) = world.any_running() {
                    world.ask(asked, super::workload::destroy_disk(name, true));
                }
            });
        }
        self.freeze(node, span);
    }

    fn freeze(&mut self, node: usize, span: Duration) {
        if self.machines[node].frozen.is_some() {
            return;
        }
        trace!(self, "node-{node} freezes");
        let machine = &mut self.machines[node];
        machine.frozen = Some(Vec::new());
        machine.troubled_until = machine.troubled_until.max(self.now + span);
        self.stirred_at = self.now;
        self.after(span, move |world| {
            trace!(world, "node-{node} thaws");
            world.stirred_at = world.now;
            for event in world.machines[node].frozen.take().into_iter().flatten() {
                let delay = world.a_moment();
                world.after(delay, event);
            }
        });
    }

    /// Cuts one member off alone, so that it may rightly be given up.
    pub fn cut_off(&mut self, node: usize, span: Duration) {
        self.partition(node, span);
        let machine = &mut self.machines[node];
        machine.troubled_until = machine.troubled_until.max(self.now + span);
    }

    fn partition(&mut self, node: usize, span: Duration) {
        trace!(self, "node-{node} loses the database");
        self.machines[node].cuts += 1;
        self.stirred_at = self.now;
        self.after(span, move |world| {
            trace!(world, "node-{node} reaches the database");
            world.machines[node].cuts -= 1;
            world.stirred_at = world.now;
            world.review_soon(node);
        });
    }

    /// Checks, by who really committed it, that a transaction moved only what was its own.
    pub(super) fn audit_ownership(&mut self, node: usize, changes: &[Change]) {
        let Some(me) = self.me(node) else { return };
        let is_live = |world: &Self, who: &_| rules::is_live(&world.store, who).unwrap_or(false);
        for revision in self.store.revisions::<Intent>(changes) {
            let (Some(before), Some(after)) = revision else {
                continue;
            };
            let moved =
                (&before.owner, before.progress.flight) != (&after.owner, after.progress.flight);
            let was_anothers = before
                .owner
                .as_ref()
                .is_some_and(|it| *it != me && is_live(self, it));
            let is_anothers = after.owner.as_ref().is_some_and(|it| *it != me);
            if moved && (was_anothers || is_anothers || !is_live(self, &me)) {
                let detail = format!("{me:?} moved {}, owned by {:?}", after.id, before.owner);
                self.violate(Guarantee::OneOwner, detail);
            }
        }
        for revision in self.store.revisions::<Member>(changes) {
            self.stirred_at = self.now;
            if let (Some(before), Some(after)) = revision
                && (before.state, after.state) == (MemberState::Active, MemberState::Unreachable)
            {
                self.audit_mark(&after);
            }
        }
    }

    fn audit_mark(&mut self, member: &Member) {
        trace!(self, "  {} is marked unreachable", member.name);
        self.reach("member", "marked unreachable");
        self.notice_absence();
        let machine = self.machines.iter().find(|it| it.name == member.name);
        let Some((machine, process)) = machine.and_then(|it| Some((it, it.process.as_ref()?)))
        else {
            return;
        };
        let may_call =
            process.joined.me.number == member.incarnation && self.now < process.usable_until;
        // Its own failed commits can cost a member its lease too.
        let is_blameless =
            self.now > machine.troubled_until + LEASE * 2 && !self.has_had_commit_faults;
        if may_call || is_blameless {
            let detail = format!("{} was marked unreachable, and is alive", member.name);
            self.violate(Guarantee::OneOwner, detail);
        }
    }

    /// Once the members have been left alone for a few leases, all shared work has an owner
    /// that can act, however many of the others stay dead, frozen or cut off.
    fn audit_owners(&mut self) {
        let acts = |who: &Incarnation| {
            (0..self.machines.len())
                .any(|node| self.is_in_touch(node) && self.me(node).as_ref() == Some(who))
        };
        let could_take = self.store.rows().any(|it: &Member| {
            let (member, number) = (it.name.clone(), it.incarnation);
            !it.draining && !it.plugins.is_empty() && acts(&Incarnation { member, number })
        });
        let is_ownerless =
            |it: &&Intent| it.pinned_to.is_none() && !it.owner.as_ref().is_some_and(acts);
        let since = |it: &Intent| (it.id, *self.ownerless.get(&it.id).unwrap_or(&self.now));
        self.ownerless = self.store.rows().filter(is_ownerless).map(since).collect();
        let is_overdue = |since: Time| self.now > since.max(self.stirred_at) + LEASE * 3;
        if let Some((id, _)) = self
            .ownerless
            .iter()
            .find(|(_, since)| could_take && is_overdue(**since))
        {
            self.violate(
                Guarantee::FindsOwner,
                format!("{id} has no owner that can act"),
            );
        }
    }
}

/// The mutant's false input: an observer that has always been in touch.
fn forget_outage(tx: &mut Store, me: &Incarnation) -> Result<()> {
    let Some(mine) = tx.row::<Lease>(me.member.as_str()) else {
        return Ok(());
    };
    let unbroken_since = Time(0);
    tx.put(&Lease {
        unbroken_since,
        ..Lease::clone(&mine)
    })
}
