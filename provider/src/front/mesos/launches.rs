//! The agent's requests to publish, which wait for the engine and for any erase of their disks.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::{
    id::MesosUuid,
    resource::{Kind, Resource},
    state::{Disk, ProviderState, Resync},
};
use crate::model::Refusal;

#[derive(Default)]
pub struct Launches {
    unanswered: BTreeMap<MesosUuid, Launch>,
    /// By volume id.
    erasing: BTreeSet<String>,
    /// A failed erase is tried again when a task wants the disk.
    erase_errors: BTreeMap<String, String>,
}

struct Launch {
    volumes: Vec<String>,
    /// How many of them the engine has yet to publish.
    unpublished: usize,
    failure: Option<String>,
}

impl Launches {
    /// Returns the disks to publish. Each result goes to [`Self::published`].
    pub fn add(
        &mut self,
        state: &ProviderState,
        uuid: MesosUuid,
        resources: &[Value],
    ) -> Vec<Disk> {
        let disks: Result<BTreeMap<_, _>, _> =
            resources.iter().map(|it| find_disk(state, it)).collect();
        let failure = disks.as_ref().err().cloned();
        let disks = disks.unwrap_or_default();
        self.erase_errors.retain(|id, _| !disks.contains_key(id));
        let launch = Launch {
            volumes: disks.keys().cloned().collect(),
            unpublished: disks.len(),
            failure,
        };
        self.unanswered.insert(uuid, launch);
        disks.into_values().collect()
    }

    pub fn published(&mut self, uuid: MesosUuid, result: Result<(), Refusal>) {
        if let Some(launch) = self.unanswered.get_mut(&uuid) {
            launch.unpublished = launch.unpublished.saturating_sub(1);
            if let Err(refusal) = result {
                launch.failure = Some(refusal.to_string());
            }
        }
    }

    /// Returns the disks to erase now. Each result goes to [`Self::erased`].
    pub fn start_erases(&mut self, state: &ProviderState) -> Vec<(String, Disk)> {
        let starts = |(id, disk): &(&String, &Disk)| {
            let is_being_destroyed = || state.available(&disk.resource) < disk.resource.scalar;
            disk.erase_due
                && !is_being_destroyed()
                && !self.erase_errors.contains_key(*id)
                && self.erasing.insert((*id).clone())
        };
        let disks = state.disks.iter().filter(starts);
        disks.map(|(id, disk)| (id.clone(), disk.clone())).collect()
    }

    pub fn erased(
        &mut self,
        state: &mut ProviderState,
        id: String,
        result: Result<(), Refusal>,
    ) -> Resync {
        self.erasing.remove(&id);
        let Err(why) = result.map_err(|refusal| refusal.to_string()) else {
            state.erased(&id);
            return Resync::NotNeeded;
        };
        tracing::warn!("a destroyed persistent volume still has its files: {why}");
        let resync = state.not_erased(&id, &why);
        if state.disks.get(&id).is_some_and(|disk| disk.erase_due) {
            self.erase_errors.insert(id, why);
        }
        resync
    }

    pub fn is_erasing(&self, id: &str) -> bool {
        self.erasing.contains(id)
    }

    /// The requests that can be answered, each with its failure. No task gets a disk that has
    /// yet to be erased.
    pub fn answers(&mut self, state: &ProviderState) -> Vec<(MesosUuid, Option<String>)> {
        let dirty = |id: &String| {
            self.erasing.contains(id) || state.disks.get(id).is_some_and(|disk| disk.erase_due)
        };
        let mut answers = Vec::new();
        self.unanswered.retain(|uuid, launch| {
            let erase_error = launch
                .volumes
                .iter()
                .find_map(|id| self.erase_errors.get(id));
            let failure = launch.failure.as_ref().or(erase_error);
            let waits = launch.unpublished > 0 || launch.volumes.iter().any(dirty);
            if failure.is_some() || !waits {
                answers.push((*uuid, failure.cloned()));
            }
            failure.is_none() && waits
        });
        answers
    }

    pub fn are_answered(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// For when the stream has closed, and the agent has failed these launches itself.
    pub fn forget(&mut self) {
        self.unanswered.clear();
    }
}

/// A task may ask for a persistent volume that we refused, which would abort the agent if it
/// were let through.
fn find_disk(state: &ProviderState, resource: &Value) -> Result<(String, Disk), String> {
    let wanted = Resource::deserialize(resource)
        .map_err(|error| format!("a resource is not one of the provider's disks: {error}"))?;
    let matches = |held: &Resource| {
        held.kind() != Kind::Raw
            && held.disk.source == wanted.disk.source
            && held.persistence_id() == wanted.persistence_id()
    };
    let found = wanted.id().and_then(|id| state.disks.get_key_value(id));
    match found.filter(|(_, disk)| matches(&disk.resource)) {
        Some((id, disk)) => Ok((id.clone(), disk.clone())),
        None => Err(format!(
            "{wanted} is not a MOUNT or BLOCK disk that the provider has"
        )),
    }
}
