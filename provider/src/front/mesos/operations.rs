//! What Mesos's six operations do to the state.

use std::path::Path;

use super::{
    id::MesosUuid,
    resource::{Kind, Labels, Mount, Resource},
    state::{FinalStatus, Operation, ProviderState, Resync},
    wire::{Action, CreateDisk, OperationState},
};
use crate::model::{AssetId, Map};

/// What became of a CREATE_DISK or DESTROY_DISK.
#[derive(Debug)]
pub enum Outcome {
    Created {
        asset: AssetId,
        volume_id: String,
        context: Map,
        mount_root: Box<Path>,
    },
    Deleted {
        /// Whether the space is still offered under the disk's profile.
        to_pool: bool,
    },
    /// The plugin cannot delete, so the volume is a preprovisioned one again.
    Released,
    Failed(String),
}

impl FinalStatus {
    fn finished(converted: Vec<Resource>) -> Self {
        Self {
            state: OperationState::Finished,
            message: None,
            converted,
        }
    }

    fn failed(message: impl Into<String>) -> Self {
        Self {
            state: OperationState::Failed,
            message: Some(message.into()),
            converted: Vec::new(),
        }
    }
}

impl ProviderState {
    /// Records an operation whose resource version is not the present one. It takes a
    /// snapshot, since the last may have made the agent forget it, and so its acknowledgement.
    pub fn drop_stale(&mut self, uuid: MesosUuid, mut operation: Operation) -> Resync {
        let message = "the provider's resources have changed since the offer; use a newer one";
        operation.final_status = Some(FinalStatus {
            state: OperationState::Dropped,
            ..FinalStatus::failed(message)
        });
        self.operations.insert(uuid, operation);
        Resync::Needed
    }

    pub fn accept(&mut self, uuid: MesosUuid, mut operation: Operation) -> Resync {
        let action = &operation.info.action;
        let named = || action.resources().iter();
        // The volume that an unfinished DESTROY would restore is about to be built upon.
        self.finish_destroys(|_, volumes| {
            named().any(|it| it.id().is_some() && volumes.iter().any(|v| v.id() == it.id()))
        });
        let mut resync = Resync::NotNeeded;
        operation.final_status = self.begin(&operation).unwrap_or_else(|message| {
            resync = Resync::needed_if(action.is_speculative());
            Some(FinalStatus::failed(message))
        });
        self.operations.insert(uuid, operation);
        resync
    }

    /// `None` leaves it pending.
    fn begin(&mut self, operation: &Operation) -> Result<Option<FinalStatus>, String> {
        let named = operation.info.action.resources();
        let each = |change: fn(&Resource) -> Resource| named.iter().map(change).collect();
        let (from, to): (Vec<_>, Vec<_>) = match &operation.info.action {
            Action::CreateDisk { create_disk } => {
                check_create(create_disk)?;
                self.check_source(operation, &create_disk.source)?;
                return Ok(None);
            }
            Action::DestroyDisk { destroy_disk } => {
                let source = &destroy_disk.source;
                if source.id().is_none() || source.persistence_id().is_some() {
                    return Err("only a disk without a persistent volume can be destroyed".into());
                }
                return self.check_source(operation, source).map(|()| None);
            }
            Action::Destroy { .. } => return self.destroy(named),
            Action::Reserve { reserve } if reserve.source.is_empty() => {
                (each(Resource::without_last_reservation), named.to_vec())
            }
            Action::Reserve { reserve } => (reserve.source.clone(), named.to_vec()),
            Action::Unreserve { .. } => (named.to_vec(), each(Resource::without_last_reservation)),
            // On any other disk, the first task to use the volume would abort the agent.
            Action::Create { .. } if named.iter().any(|it| it.kind() != Kind::Mount) => {
                return Err("a persistent volume needs a MOUNT disk".into());
            }
            Action::Create { .. } => (each(Resource::without_volume), named.to_vec()),
        };
        self.convert(&from, &to)?;
        Ok(Some(FinalStatus::finished(to)))
    }

    /// Listing a pending operation that lacks either of these would abort the master.
    fn check_source(&self, operation: &Operation, source: &Resource) -> Result<(), String> {
        if operation.framework.is_none() || source.allocation_info.is_none() {
            return Err("only a framework can create or destroy a disk".into());
        }
        self.check_available(std::slice::from_ref(source))
    }

    /// The volumes go at once, as they have in Mesos. The status waits for their files to go.
    fn destroy(&mut self, volumes: &[Resource]) -> Result<Option<FinalStatus>, String> {
        if volumes.iter().any(|it| it.persistence_id().is_none()) {
            return Err("only a persistent volume can be destroyed".into());
        }
        let disks: Vec<_> = volumes.iter().map(Resource::without_volume).collect();
        self.convert(volumes, &disks)?;
        // A failure would cancel the erasing, which an earlier DESTROY has promised.
        let promised = volumes.iter().any(|volume| self.is_erase_due(volume));
        self.set_erase_due(volumes, true);
        Ok(promised.then(|| FinalStatus::finished(disks)))
    }

    fn is_erase_due(&self, resource: &Resource) -> bool {
        let disk = resource.id().and_then(|id| self.disks.get(id));
        disk.is_some_and(|disk| disk.erase_due)
    }

    fn set_erase_due(&mut self, resources: &[Resource], due: bool) {
        for id in resources.iter().filter_map(Resource::id) {
            if let Some(disk) = self.disks.get_mut(id) {
                disk.erase_due = due;
            }
        }
    }

    fn pending_destroys(&self) -> Vec<(MesosUuid, Vec<Resource>)> {
        let pending = self.operations.iter().filter(|(_, it)| it.is_pending());
        let volumes = pending.filter_map(|(uuid, operation)| match &operation.info.action {
            Action::Destroy { destroy } => Some((*uuid, destroy.volumes.clone())),
            _ => None,
        });
        volumes.collect()
    }

    /// Reports some DESTROYs as done. Files that are left still go before any task gets the disk.
    pub fn finish_destroys(&mut self, which: impl Fn(&Self, &[Resource]) -> bool) {
        for (uuid, volumes) in self.pending_destroys() {
            if which(self, &volumes) {
                let disks = volumes.iter().map(Resource::without_volume).collect();
                self.end(uuid, FinalStatus::finished(disks));
            }
        }
    }

    pub fn erased(&mut self, volume_id: &str) {
        if let Some(disk) = self.disks.get_mut(volume_id) {
            disk.erase_due = false;
        }
        self.finish_destroys(|state, volumes| !volumes.iter().any(|it| state.is_erase_due(it)));
    }

    /// A DESTROY that has not been reported yet fails, and its volumes come back.
    pub fn not_erased(&mut self, volume_id: &str, why: &str) -> Resync {
        for (uuid, volumes) in self.pending_destroys() {
            let disks: Vec<_> = volumes.iter().map(Resource::without_volume).collect();
            if volumes.iter().any(|it| it.id() == Some(volume_id))
                && self.convert(&disks, &volumes).is_ok()
            {
                self.set_erase_due(&volumes, false);
                self.end(uuid, FinalStatus::failed(why));
                return Resync::Needed;
            }
        }
        Resync::NotNeeded
    }

    /// A result keeps its source's size and allocation, whatever the plugin made.
    pub fn conclude(&mut self, uuid: MesosUuid, outcome: Outcome) -> Resync {
        let Some(operation) = self.operations.get(&uuid).cloned() else {
            return Resync::NotNeeded;
        };
        let Some(source) = operation.pending_source() else {
            return Resync::NotNeeded;
        };
        let mut result = source.clone();
        let disk = &mut result.disk.source;
        (disk.r#type, disk.mount, disk.metadata) = (Kind::Raw, None, None);
        let (mut owner, mut displaces) = (None, false);
        let remains = match outcome {
            Outcome::Failed(why) => {
                return self.close(uuid, FinalStatus::failed(why), false);
            }
            Outcome::Created {
                asset,
                volume_id,
                context,
                mount_root,
            } => {
                if let Action::CreateDisk { create_disk } = &operation.info.action {
                    disk.r#type = create_disk.target_type;
                    disk.profile = disk.profile.take().or(create_disk.target_profile.clone());
                }
                let root = mount_root.into();
                disk.mount = (disk.r#type == Kind::Mount).then_some(Mount { root });
                disk.metadata = Labels::of(&context);
                displaces = disk.id.is_none() && self.disks.contains_key(&volume_id);
                (disk.id, owner) = (Some(volume_id), Some(asset));
                true
            }
            Outcome::Deleted { to_pool } => {
                disk.id = None;
                to_pool
            }
            Outcome::Released => {
                disk.profile = None;
                true
            }
        };
        self.remove(source);
        if remains {
            self.add(&result, owner);
        }
        let converted = remains.then_some(result).into_iter().collect();
        self.close(uuid, FinalStatus::finished(converted), displaces)
    }

    fn close(&mut self, uuid: MesosUuid, final_status: FinalStatus, changed_more: bool) -> Resync {
        let inherited = self.operations.get(&uuid).is_some_and(|it| it.inherited);
        if inherited {
            self.operations.remove(&uuid);
        }
        self.end(uuid, final_status);
        Resync::needed_if(inherited || changed_more)
    }

    fn end(&mut self, uuid: MesosUuid, final_status: FinalStatus) {
        if let Some(operation) = self.operations.get_mut(&uuid) {
            operation.final_status = Some(final_status);
        }
    }
}

fn check_create(create: &CreateDisk) -> Result<(), String> {
    let source = &create.source;
    if source.kind() != Kind::Raw || !matches!(create.target_type, Kind::Mount | Kind::Block) {
        return Err("CREATE_DISK needs a RAW source, and a target_type of MOUNT or BLOCK".into());
    }
    if source.profile().is_some() == create.target_profile.is_some() {
        return Err(
            "target_profile must be set if the source has no profile, and unset if it has one"
                .into(),
        );
    }
    Ok(())
}
