//! What Mesos's six operations do to the books.

use std::path::Path;

use super::{
    books::{Agreement, Books, Ending, Entry},
    id::Token,
    resource::{Kind, Labels, Mount, Resource},
    wire::{Action, CreateDisk, State},
};
use crate::model::{AssetId, Map};

/// What became of a CREATE_DISK or DESTROY_DISK.
#[derive(Debug)]
pub enum Outcome {
    Made {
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

impl Ending {
    fn finished(converted: Vec<Resource>) -> Self {
        Self {
            state: State::Finished,
            message: None,
            converted,
        }
    }

    fn without_effect(state: State, message: impl Into<String>) -> Self {
        Self {
            state,
            message: Some(message.into()),
            converted: Vec::new(),
        }
    }
}

impl Books {
    /// Records an operation whose resource version is not the present one. It takes a
    /// snapshot, since the last may have made the agent forget it, and so its acknowledgement.
    pub fn drop_stale(&mut self, uuid: Token, entry: Entry) -> Agreement {
        let message = "the provider's resources have changed since the offer; use a newer one";
        let ending = Some(Ending::without_effect(State::Dropped, message));
        self.operations.insert(uuid, Entry { ending, ..entry });
        Agreement::Lost
    }

    pub fn accept(&mut self, uuid: Token, mut entry: Entry) -> Agreement {
        let action = &entry.info.action;
        let named = || action.resources().iter();
        // The volume that an unfinished DESTROY would restore is about to be built upon.
        self.finish_destroys(|_, volumes| {
            named().any(|it| it.id().is_some() && volumes.iter().any(|v| v.id() == it.id()))
        });
        let mut agreement = Agreement::Kept;
        entry.ending = self.begin(&entry).unwrap_or_else(|message| {
            if action.is_speculative() {
                agreement = Agreement::Lost;
            }
            Some(Ending::without_effect(State::Failed, message))
        });
        self.operations.insert(uuid, entry);
        agreement
    }

    /// `None` leaves it pending.
    fn begin(&mut self, entry: &Entry) -> Result<Option<Ending>, String> {
        let named = entry.info.action.resources();
        let each = |change: fn(&Resource) -> Resource| named.iter().map(change).collect();
        let (from, to): (Vec<_>, Vec<_>) = match &entry.info.action {
            Action::CreateDisk { create_disk } => {
                check_create(create_disk)?;
                return self.check_claim(entry, &create_disk.source).map(|()| None);
            }
            Action::DestroyDisk { destroy_disk } => {
                let source = &destroy_disk.source;
                if source.id().is_none() || source.persistence_id().is_some() {
                    return Err("only a disk without a persistent volume can be destroyed".into());
                }
                return self.check_claim(entry, source).map(|()| None);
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
        self.relabel(&from, &to)?;
        Ok(Some(Ending::finished(to)))
    }

    /// Listing a pending operation that lacks either of these would abort the master.
    fn check_claim(&self, entry: &Entry, source: &Resource) -> Result<(), String> {
        if entry.framework.is_none() || source.allocation_info.is_none() {
            return Err("only a framework can create or destroy a disk".into());
        }
        self.check_spare(std::slice::from_ref(source))
    }

    /// The volumes go at once, as they have in Mesos. The status waits for their files to go.
    fn destroy(&mut self, volumes: &[Resource]) -> Result<Option<Ending>, String> {
        if volumes.iter().any(|it| it.persistence_id().is_none()) {
            return Err("only a persistent volume can be destroyed".into());
        }
        let disks: Vec<_> = volumes.iter().map(Resource::without_volume).collect();
        self.relabel(volumes, &disks)?;
        // A failure would call off the erasing, which an earlier DESTROY has promised.
        let promised = volumes.iter().any(|volume| self.is_erase_due(volume));
        self.set_erase_due(volumes, true);
        Ok(promised.then(|| Ending::finished(disks)))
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

    fn pending_destroys(&self) -> Vec<(Token, Vec<Resource>)> {
        let pending = self.operations.iter().filter(|(_, it)| it.ending.is_none());
        let volumes = pending.filter_map(|(uuid, entry)| match &entry.info.action {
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
                self.end(uuid, Ending::finished(disks));
            }
        }
    }

    pub fn erased(&mut self, volume_id: &str) {
        if let Some(disk) = self.disks.get_mut(volume_id) {
            disk.erase_due = false;
        }
        self.finish_destroys(|books, volumes| !volumes.iter().any(|it| books.is_erase_due(it)));
    }

    /// A DESTROY that has not been reported yet fails, and its volumes come back.
    pub fn not_erased(&mut self, volume_id: &str, why: &str) -> Agreement {
        for (uuid, volumes) in self.pending_destroys() {
            let disks: Vec<_> = volumes.iter().map(Resource::without_volume).collect();
            if volumes.iter().any(|it| it.id() == Some(volume_id))
                && self.relabel(&disks, &volumes).is_ok()
            {
                self.set_erase_due(&volumes, false);
                self.end(uuid, Ending::without_effect(State::Failed, why));
                return Agreement::Lost;
            }
        }
        Agreement::Kept
    }

    /// A result keeps its source's size and allocation, whatever the plugin made.
    pub fn conclude(&mut self, uuid: Token, outcome: Outcome) -> Agreement {
        let Some(entry) = self.operations.get(&uuid).cloned() else {
            return Agreement::Kept;
        };
        let Some(source) = entry.claim() else {
            return Agreement::Kept;
        };
        let mut result = source.clone();
        let disk = &mut result.disk.source;
        (disk.r#type, disk.mount, disk.metadata) = (Kind::Raw, None, None);
        let (mut owner, mut displaces) = (None, false);
        let remains = match outcome {
            Outcome::Failed(why) => {
                return self.close(uuid, Ending::without_effect(State::Failed, why), false);
            }
            Outcome::Made {
                asset,
                volume_id,
                context,
                mount_root,
            } => {
                if let Action::CreateDisk { create_disk } = &entry.info.action {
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
        self.close(uuid, Ending::finished(converted), displaces)
    }

    fn close(&mut self, uuid: Token, ending: Ending, changed_more: bool) -> Agreement {
        let inherited = self.operations.get(&uuid).is_some_and(|it| it.inherited);
        if inherited {
            self.operations.remove(&uuid);
        }
        self.end(uuid, ending);
        if inherited || changed_more {
            Agreement::Lost
        } else {
            Agreement::Kept
        }
    }

    fn end(&mut self, uuid: Token, ending: Ending) {
        if let Some(entry) = self.operations.get_mut(&uuid) {
            entry.ending = Some(ending);
        }
    }
}

fn check_create(create: &CreateDisk) -> Result<(), String> {
    let source = &create.source;
    if source.kind() != Kind::Raw || !matches!(create.target_type, Kind::Mount | Kind::Block) {
        return Err("CREATE_DISK turns a RAW disk into a MOUNT or BLOCK disk".into());
    }
    if source.profile().is_some() == create.target_profile.is_some() {
        return Err("give a target_profile exactly when the source has no profile".into());
    }
    Ok(())
}
