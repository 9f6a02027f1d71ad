//! Reconciliation, against listings that are no snapshot: pages are read at different
//! times, omit and repeat volumes, and are applied long after they were read.

use std::collections::BTreeMap;

use diskward::{
    model::{Asset, AssetKind, BackendId, Capability, Finding, Object, Site, Time},
    rules::findings::{self, Evidence, Observation},
};

use super::{Mutant, World, world::trace};

const PAGES: u8 = 2;

struct Round {
    node: usize,
    from: Time,
    until: Time,
    /// The plugin can deny an id, so absence from the listing is not relied on.
    by_id: bool,
    seen: Vec<(Object, Evidence)>,
}

fn object(site: &Site, kind: AssetKind, id: &BackendId) -> Object {
    Object {
        site: site.clone(),
        kind,
        id: id.clone(),
    }
}

impl World {
    /// Starts a round for each plugin, unless one is under way.
    pub(super) fn list(&mut self) {
        if self.backend.is_node_scoped {
            (0..self.machines.len()).for_each(|node| self.list_from(node));
        } else if let Some(node) = self.any_running() {
            self.list_from(node);
        }
    }

    fn list_from(&mut self, node: usize) {
        let site = &self.machines[node].site;
        let alike = self.machines.iter().filter(|machine| machine.site == *site);
        let is_listing = alike.flat_map(|it| &it.process).any(|it| it.listing);
        if is_listing || !self.backend.is_up || !self.is_in_touch(node) {
            return;
        }
        trace!(self, "node-{node} starts a listing");
        self.set_listing(node, true);
        let from = self.clock(node);
        let round = Round {
            node,
            from,
            until: from,
            by_id: self.backend.has(Capability::GetVolume) || !self.can_list(),
            seen: Vec::new(),
        };
        self.next(round, |world, round| world.read_page(round, 0));
    }

    pub(super) fn can_list(&self) -> bool {
        self.backend.has(Capability::ListVolumes)
    }

    fn clock(&self, node: usize) -> Time {
        self.machines[node].clock(self.now)
    }

    fn set_listing(&mut self, node: usize, listing: bool) {
        if let Some(process) = &mut self.machines[node].process {
            process.listing = listing;
        }
    }

    fn next(&mut self, round: Round, step: impl FnOnce(&mut Self, Round) + 'static) {
        let delay = self.any_pause() / 4;
        self.in_process(round.node, delay, move |world| step(world, round));
    }

    fn evidence(&self, id: &BackendId) -> Evidence {
        let made = self.backend.objects.get(id);
        made.map_or(Evidence::Absent, |made| Evidence::Present(made.size))
    }

    fn read_page(&mut self, mut round: Round, page: u8) {
        let flaws = self.scenario.call_faults / 2;
        let listed = self
            .backend
            .seen_from(round.node)
            .filter(|(_, made)| self.can_list() && made.kind != AssetKind::Group);
        let site = &self.machines[round.node].site;
        for object in listed
            .map(|(id, made)| object(site, made.kind, id))
            .collect::<Vec<_>>()
        {
            let belongs = object.id.as_str().bytes().fold(0, |a, b| a ^ b) % PAGES == page;
            let omitted = round.by_id && self.chance(flaws);
            if (belongs && !omitted) || self.chance(flaws) {
                let evidence = self.evidence(&object.id);
                round.seen.push((object, evidence));
            }
        }
        if page + 1 < PAGES {
            self.next(round, move |world, round| world.read_page(round, page + 1));
        } else {
            self.next(round, Self::look_for_the_rest);
        }
    }

    /// Whatever is on record and was not listed.
    fn look_for_the_rest(&mut self, mut round: Round) {
        let held = self.store.rows::<Asset>().filter_map(Asset::object);
        let reported = self.store.rows::<Finding>().map(|f| f.object.clone());
        let mut rest: BTreeMap<_, _> = held.chain(reported).map(|o| (o.id.clone(), o)).collect();
        rest.retain(|_, object| {
            object.site == self.machines[round.node].site && object.kind != AssetKind::Group
        });
        for (object, _) in &round.seen {
            rest.remove(&object.id);
        }
        for (id, object) in rest {
            let evidence = if round.by_id {
                self.evidence(&id)
            } else {
                Evidence::Absent
            };
            round.seen.push((object, evidence));
        }
        round.until = self.clock(round.node);
        self.next(round, Self::apply_round);
    }

    fn apply_round(&mut self, round: Round) {
        trace!(self, "node-{} applies its listing", round.node);
        let from = match self.is_mutant(Mutant::ListingIsAtomic) {
            true => self.clock(round.node),
            false => round.from,
        };
        if round
            .seen
            .iter()
            .any(|(object, seen)| self.evidence(&object.id) != *seen)
        {
            self.reach("listing", "overtaken by a change");
        }
        let (node, until) = (round.node, round.until);
        // A round that fails is made good by the next.
        drop(self.transact(node, |tx, env| {
            round.seen.into_iter().try_for_each(|(object, evidence)| {
                let seen = Observation {
                    object,
                    evidence,
                    from,
                    until,
                };
                findings::apply(tx, env, &seen).map(drop)
            })
        }));
        self.set_listing(node, false);
    }
}
