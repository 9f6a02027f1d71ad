//! Bringing the books into line with what the plugin and the engine have.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    books::{Agreement, Books, Entry},
    resource::{Amount, Reservation, Resource},
};

/// What was seen while no CREATE_DISK or DESTROY_DISK ended.
#[derive(Debug, Default)]
pub struct Stock {
    pub vendor: String,
    pub default_reservations: Vec<Reservation>,
    /// Every profile on offer, with its free space if the plugin could say.
    pub capacities: BTreeMap<String, Result<Amount, String>>,
    /// The volumes to offer as preprovisioned disks.
    pub untracked: BTreeMap<String, Amount>,
    /// The volumes whose disks an operator has destroyed or forgotten.
    pub gone: BTreeSet<String>,
}

impl Books {
    pub fn restock(&mut self, stock: &Stock) -> Agreement {
        let before = self.clone();
        self.restock_disks(stock);
        for pool in self.account.pools.clone() {
            let offered = (pool.profile()).is_some_and(|it| stock.capacities.contains_key(it));
            let outdated = pool.disk.source.vendor.as_ref() != Some(&stock.vendor)
                || self.account.default_reservations != stock.default_reservations;
            if !offered || outdated {
                self.shrink(&pool, pool.scalar);
            }
        }
        self.account.default_reservations = stock.default_reservations.clone();
        for (profile, capacity) in &stock.capacities {
            if let Ok(capacity) = capacity {
                self.resize(stock, profile, *capacity);
            }
        }
        if *self == before {
            Agreement::Kept
        } else {
            Agreement::Lost
        }
    }

    fn restock_disks(&mut self, stock: &Stock) {
        for (id, disk) in self.disks.clone() {
            let gone = match disk.asset {
                Some(_) => stock.gone.contains(&id),
                None => !stock.untracked.contains_key(&id),
            };
            if gone && self.spare(&disk.resource) == disk.resource.scalar {
                self.remove(&disk.resource);
            }
        }
        for (id, amount) in &stock.untracked {
            if !self.disks.contains_key(id) && *amount > Amount::ZERO {
                let mut disk = Resource::raw(*amount, &stock.vendor, &stock.default_reservations);
                disk.disk.source.id = Some(id.clone());
                self.add(&disk, None);
            }
        }
    }

    /// The plugin may or may not have counted what is pending, so its answer gives a
    /// range. The pools change only if they are outside it, since each change rescinds offers.
    fn resize(&mut self, stock: &Stock, profile: &str, capacity: Amount) {
        let pending = |of_pool: bool| -> Amount {
            let claims = self.operations.values().filter_map(Entry::claim);
            let claims = claims.filter(|claim| claim.id().is_none() == of_pool);
            claims.map(|claim| claim.scalar).sum()
        };
        let least = capacity.whole_mib().less(pending(false));
        let most = capacity + pending(true);
        let mut pools = self.account.pools.clone();
        pools.retain(|pool| pool.profile() == Some(profile));
        let total: Amount = pools.iter().map(|pool| pool.scalar).sum();

        let mut more = Resource::raw(
            least.less(total),
            &stock.vendor,
            &stock.default_reservations,
        );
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
        if !stack.is_empty() && *stack != self.account.default_reservations {
            return Amount::ZERO;
        }
        let mut part = pool.clone();
        part.scalar = amount.min(self.spare(pool));
        self.remove(&part);
        part.scalar
    }
}
