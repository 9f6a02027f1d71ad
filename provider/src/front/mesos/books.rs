//! What one provider has told Mesos that it has, and the arithmetic on it.
//!
//! The master and the agent keep copies, and abort if an operation consumes what their
//! copy lacks. So the books change only as theirs do, by an operation, or else ask for
//! a new snapshot with [`Agreement::Lost`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    id::{Id, Token},
    resource::{Amount, Reservation, Resource},
    wire::{Info, State},
};
use crate::model::{AssetId, FrameworkName};

#[derive(Clone, Debug, PartialEq)]
pub struct Books {
    pub account: Account,
    /// By volume id.
    pub disks: BTreeMap<String, Disk>,
    /// Those that are pending or unacknowledged.
    pub operations: BTreeMap<Token, Entry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// The framework of the engine that owns this provider's disks.
    pub framework: FrameworkName,
    pub identity: Option<Identity>,
    /// What was last given to new space.
    pub default_reservations: Vec<Reservation>,
    /// They include what pending creates will consume.
    pub pools: Vec<Resource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub agent: Id,
    pub provider: Id,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub resource: Resource,
    /// The engine's disk. A preprovisioned volume has none.
    pub asset: Option<AssetId>,
    /// It holds the files of a destroyed persistent volume, so no task may have it.
    pub erase_due: bool,
}

/// One of Mesos's operations.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub framework: Option<Id>,
    pub info: Info,
    pub ending: Option<Ending>,
    /// It came under an earlier identity. It is carried out, but Mesos hears only of its
    /// result: the master may still know it on the old agent, and aborts on a duplicate.
    pub inherited: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub state: State,
    pub message: Option<String>,
    pub converted: Vec<Resource>,
}

/// Whether Mesos's copies still follow from what it has been, or will be, told of operations.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agreement {
    Kept,
    Lost,
}

impl Entry {
    /// What a pending CREATE_DISK or DESTROY_DISK will consume.
    pub fn claim(&self) -> Option<&Resource> {
        let action = &self.info.action;
        let pending = self.ending.is_none() && !action.is_speculative();
        action.resources().first().filter(|_| pending)
    }
}

impl Books {
    pub fn new(framework: FrameworkName) -> Self {
        Self {
            account: Account {
                framework,
                identity: None,
                default_reservations: Vec::new(),
                pools: Vec::new(),
            },
            disks: BTreeMap::new(),
            operations: BTreeMap::new(),
        }
    }

    /// Every disk and all pending work outlive a change of identity.
    pub fn identify(&mut self, identity: Option<Identity>) {
        if self.account.identity != identity {
            self.account.identity = identity;
            self.operations.retain(|_, entry| entry.claim().is_some());
            (self.operations.values_mut()).for_each(|entry| entry.inherited = true);
        }
    }

    /// What a snapshot reports.
    pub fn totals(&self, provider: &Id) -> Vec<Resource> {
        let inherited = || self.operations.values().filter(|entry| entry.inherited);
        let disks = self.disks.values().map(|disk| &disk.resource);
        let reported = |held: &Resource| {
            let mut resource = held.clone();
            resource.scalar = held.scalar.less(claimed(inherited(), held));
            resource.provider_id = Some(provider.clone());
            resource
        };
        (self.account.pools.iter().chain(disks).map(reported))
            .filter(|resource| resource.scalar > Amount::ZERO)
            .collect()
    }

    /// How much of one of our resources no pending operation will consume.
    pub fn spare(&self, held: &Resource) -> Amount {
        held.scalar.less(claimed(self.operations.values(), held))
    }

    /// Checks that all of these are there for the taking.
    pub fn check_spare(&self, wanted: &[Resource]) -> Result<(), String> {
        for resource in wanted {
            let alike = wanted.iter().filter(|other| other.is_like(resource));
            let amount: Amount = alike.map(|other| other.scalar).sum();
            let held = match resource.id() {
                Some(id) => (self.disks.get(id).map(|disk| &disk.resource))
                    .filter(|held| held.is_like(resource) && held.scalar == resource.scalar),
                None => self.account.pools.iter().find(|it| it.is_like(resource)),
            };
            if held.is_none_or(|held| self.spare(held) < amount) {
                return Err(format!(
                    "the provider does not have {resource} as described; use a newer offer"
                ));
            }
        }
        Ok(())
    }

    /// Changes how resources are reserved or used, wholly or not at all.
    pub fn relabel(&mut self, from: &[Resource], to: &[Resource]) -> Result<(), String> {
        self.check_spare(from)?;
        let amount = |all: &[Resource], of: &Resource| -> Amount {
            let same = all.iter().filter(|it| it.disk.source == of.disk.source);
            same.map(|it| it.scalar).sum()
        };
        let whole = |it: &Resource| it.id().is_none() || it.scalar == amount(from, it);
        if !(from.iter().chain(to)).all(|it| amount(from, it) == amount(to, it) && whole(it)) {
            return Err("its source and its result are not the same space".into());
        }
        for pool in from.iter().filter(|it| it.id().is_none()) {
            self.remove(pool);
        }
        for resource in to {
            match resource.id().and_then(|id| self.disks.get_mut(id)) {
                Some(disk) => disk.resource = resource.bare(),
                None => self.add(resource, None),
            }
        }
        Ok(())
    }

    pub fn add(&mut self, resource: &Resource, asset: Option<AssetId>) {
        let pools = &mut self.account.pools;
        if let Some(id) = resource.id() {
            let disk = Disk {
                resource: resource.bare(),
                asset,
                erase_due: false,
            };
            self.disks.insert(id.to_owned(), disk);
        } else if let Some(pool) = pools.iter_mut().find(|pool| pool.is_like(resource)) {
            pool.scalar = pool.scalar + resource.scalar;
        } else if resource.scalar > Amount::ZERO {
            pools.push(resource.bare());
        }
    }

    pub fn remove(&mut self, resource: &Resource) {
        if let Some(id) = resource.id() {
            self.disks.remove(id);
        }
        self.account.pools.retain_mut(|pool| {
            if pool.is_like(resource) {
                pool.scalar = pool.scalar.less(resource.scalar);
            }
            pool.scalar > Amount::ZERO
        });
    }
}

fn claimed<'a>(entries: impl Iterator<Item = &'a Entry>, held: &Resource) -> Amount {
    let claims = entries.filter_map(Entry::claim);
    let alike = claims.filter(|claim| claim.is_like(held));
    alike.map(|claim| claim.scalar).sum()
}
