//! Updating the state from what the plugin and the engine have.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    resource::{Amount, Reservation, Resource},
    state::{Operation, ProviderState, Resync},
};

/// What was seen while no CREATE_DISK or DESTROY_DISK ended.
#[derive(Debug, Default)]
pub struct Observed {
    pub vendor: String,
    pub default_reservations: Vec<Reservation>,
    /// Every profile on offer, with its free space if the plugin could say.
    pub capacities: BTreeMap<String, Result<Amount, String>>,
    /// The volumes to offer as preprovisioned disks.
    pub untracked: BTreeMap<String, Amount>,
    /// The volumes whose disks an operator has destroyed or forgotten.
    pub gone: BTreeSet<String>,
}

impl Observed {
    fn raw(&self, amount: Amount) -> Resource {
        Resource::raw(amount, &self.vendor, &self.default_reservations)
    }
}

impl ProviderState {
    pub fn refresh(&mut self, observed: &Observed) -> Resync {
        let before = self.clone();
        self.refresh_disks(observed);
        for pool in self.registration.pools.clone() {
            let offered = (pool.profile()).is_some_and(|it| observed.capacities.contains_key(it));
            let outdated = pool.disk.source.vendor.as_ref() != Some(&observed.vendor)
                || self.registration.default_reservations != observed.default_reservations;
            if !offered || outdated {
                self.shrink(&pool, pool.scalar);
            }
        }
        self.registration.default_reservations = observed.default_reservations.clone();
        for (profile, capacity) in &observed.capacities {
            if let Ok(capacity) = capacity {
                self.resize(observed, profile, *capacity);
            }
        }
        Resync::needed_if(*self != before)
    }

    fn refresh_disks(&mut self, observed: &Observed) {
        for (id, disk) in self.disks.clone() {
            let gone = match disk.asset {
                Some(_) => observed.gone.contains(&id),
                None => !observed.untracked.contains_key(&id),
            };
            if gone && self.available(&disk.resource) == disk.resource.scalar {
                self.remove(&disk.resource);
            }
        }
        for (id, amount) in &observed.untracked {
            if !self.disks.contains_key(id) && *amount > Amount::ZERO {
                let mut disk = observed.raw(*amount);
                disk.disk.source.id = Some(id.clone());
                self.add(&disk, None);
            }
        }
    }

    /// The plugin may or may not have counted what is pending, so its answer gives a
    /// range. The pools change only if they are outside it, since each change rescinds offers.
    fn resize(&mut self, observed: &Observed, profile: &str, capacity: Amount) {
        let pending = |of_pool: bool| -> Amount {
            let sources = (self.operations.values()).filter_map(Operation::pending_source);
            let sources = sources.filter(|source| source.id().is_none() == of_pool);
            sources.map(|source| source.scalar).sum()
        };
        let least = capacity.whole_mib().less(pending(false));
        let most = capacity + pending(true);
        let mut pools = self.registration.pools.clone();
        pools.retain(|pool| pool.profile() == Some(profile));
        let total: Amount = pools.iter().map(|pool| pool.scalar).sum();

        let mut more = observed.raw(least.less(total));
        more.disk.source.profile = Some(profile.to_owned());
        self.add(&more, None);
        let mut excess = total.less(most);
        for pool in pools {
            excess = excess.less(self.shrink(&pool, excess));
        }
    }

    /// Takes up to `amount`, and says how much. What a framework has reserved stays its own.
    fn shrink(&mut self, pool: &Resource, amount: Amount) -> Amount {
        let stack = &pool.reservations;
        if !stack.is_empty() && *stack != self.registration.default_reservations {
            return Amount::ZERO;
        }
        let mut part = pool.clone();
        part.scalar = amount.min(self.available(pool));
        self.remove(&part);
        part.scalar
    }
}
