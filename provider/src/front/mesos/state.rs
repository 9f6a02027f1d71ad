//! What one provider has told Mesos that it has, and the arithmetic on it.
//!
//! The master and the agent keep copies, and abort if an operation consumes what their
//! copy lacks. So the state changes only as theirs does, by an operation, or else it is
//! sent again in full: see [`Resync`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    id::{Id, MesosUuid},
    resource::{Amount, Reservation, Resource},
    wire::{Info, OperationState},
};
use crate::model::{AssetId, FrameworkName};

#[derive(Clone, Debug, PartialEq)]
pub struct ProviderState {
    pub registration: Registration,
    /// By volume id.
    pub disks: BTreeMap<String, Disk>,
    /// Those that are pending or unacknowledged.
    pub operations: BTreeMap<MesosUuid, Operation>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registration {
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
pub struct Operation {
    pub framework: Option<Id>,
    pub info: Info,
    #[serde(rename = "ending")]
    pub final_status: Option<FinalStatus>,
    /// It came under an earlier identity. It is carried out, but Mesos hears only of its
    /// result: the master may still know it on the old agent, and aborts on a duplicate.
    pub inherited: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FinalStatus {
    pub state: OperationState,
    pub message: Option<String>,
    pub converted: Vec<Resource>,
}

/// Whether the whole state must be sent, because Mesos cannot infer a change from a status.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resync {
    NotNeeded,
    Needed,
}

impl Resync {
    pub fn needed_if(is_needed: bool) -> Self {
        if is_needed {
            Self::Needed
        } else {
            Self::NotNeeded
        }
    }
}

impl Operation {
    pub fn is_pending(&self) -> bool {
        self.final_status.is_none()
    }

    /// What a pending CREATE_DISK or DESTROY_DISK will consume.
    pub fn pending_source(&self) -> Option<&Resource> {
        let action = &self.info.action;
        let pending = self.is_pending() && !action.is_speculative();
        action.resources().first().filter(|_| pending)
    }
}

impl ProviderState {
    pub fn new(framework: FrameworkName) -> Self {
        Self {
            registration: Registration {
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
        if self.registration.identity != identity {
            self.registration.identity = identity;
            self.operations
                .retain(|_, operation| operation.pending_source().is_some());
            (self.operations.values_mut()).for_each(|operation| operation.inherited = true);
        }
    }

    /// What a snapshot reports.
    pub fn totals(&self, provider: &Id) -> Vec<Resource> {
        let inherited = || self.operations.values().filter(|it| it.inherited);
        let disks = self.disks.values().map(|disk| &disk.resource);
        let reported = |held: &Resource| {
            let mut resource = held.clone();
            resource.scalar = held.scalar.less(consumed(inherited(), held));
            resource.provider_id = Some(provider.clone());
            resource
        };
        (self.registration.pools.iter().chain(disks).map(reported))
            .filter(|resource| resource.scalar > Amount::ZERO)
            .collect()
    }

    /// How much of one of our resources no pending operation will consume.
    pub fn available(&self, held: &Resource) -> Amount {
        held.scalar.less(consumed(self.operations.values(), held))
    }

    /// Checks that all of these are available.
    pub fn check_available(&self, wanted: &[Resource]) -> Result<(), String> {
        for resource in wanted {
            let alike = wanted.iter().filter(|other| other.is_like(resource));
            let amount: Amount = alike.map(|other| other.scalar).sum();
            let held = match resource.id() {
                Some(id) => (self.disks.get(id).map(|disk| &disk.resource))
                    .filter(|held| held.is_like(resource) && held.scalar == resource.scalar),
                None => (self.registration.pools.iter()).find(|it| it.is_like(resource)),
            };
            if held.is_none_or(|held| self.available(held) < amount) {
                return Err(format!(
                    "the provider does not have {resource} as described; use a newer offer"
                ));
            }
        }
        Ok(())
    }

    /// Changes how resources are reserved or used, wholly or not at all.
    pub fn convert(&mut self, from: &[Resource], to: &[Resource]) -> Result<(), String> {
        self.check_available(from)?;
        let amount = |all: &[Resource], of: &Resource| -> Amount {
            let same = all.iter().filter(|it| it.disk.source == of.disk.source);
            same.map(|it| it.scalar).sum()
        };
        let whole = |it: &Resource| it.id().is_none() || it.scalar == amount(from, it);
        if !(from.iter().chain(to)).all(|it| amount(from, it) == amount(to, it) && whole(it)) {
            return Err("the operation's source and result must be the same space".into());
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
        let pools = &mut self.registration.pools;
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
        self.registration.pools.retain_mut(|pool| {
            if pool.is_like(resource) {
                pool.scalar = pool.scalar.less(resource.scalar);
            }
            pool.scalar > Amount::ZERO
        });
    }
}

fn consumed<'a>(operations: impl Iterator<Item = &'a Operation>, held: &Resource) -> Amount {
    let sources = operations.filter_map(Operation::pending_source);
    let alike = sources.filter(|source| source.is_like(held));
    alike.map(|source| source.scalar).sum()
}
