use tonic::Status;

use super::{Reply, checks::required, directories};
use crate::{
    Capability, Quirk, Rpc, Settings, Volume,
    backend::{Backend, Catalog, Change, Data, Mounter, Record, Usage},
    digest,
    node::Node,
    rpc::Service,
    script::{Quirks, quirk_value},
    state::Map,
};

/// What a handler has to tell the call log.
#[derive(Default)]
pub(crate) struct Notes {
    pub made: Option<String>,
    pub out_of_order: bool,
}

/// What a handler works with.
pub(crate) struct Context<'a> {
    pub backend: &'a mut Backend,
    pub data: &'a Data,
    pub mounter: Mounter,
    pub settings: &'a Settings,
    pub quirks: Quirks<'a>,
    /// `None` for a method that carries no secrets.
    pub secrets: Option<&'a Map>,
    /// The endpoint that the call came to.
    pub node: &'a Node,
    pub nodes: &'a [Node],
    pub notes: &'a mut Notes,
}

impl Context<'_> {
    pub fn admit(&self, rpc: Rpc) -> Reply<()> {
        let (service, capability) = rpc.needs();
        let is_hollow =
            rpc == Rpc::ValidateVolumeCapabilities && self.quirks.has(&Quirk::HollowController);
        if is_hollow
            || !self.node.services.include(service)
            || !capability.is_none_or(|it| self.has(it))
        {
            return Err(Status::unimplemented(format!("{rpc:?} is not served here")));
        }
        if let Some(own) = self.settings.method_secrets.get(&rpc) {
            let message = format!("{rpc:?} needs other secrets");
            return (self.secrets == Some(own))
                .then_some(())
                .ok_or(Status::unauthenticated(message));
        }
        for (key, value) in &self.settings.secrets {
            if self
                .secrets
                .is_some_and(|sent| sent.get(key) != Some(value))
            {
                let message = format!("the secret {key} is missing or wrong");
                return Err(Status::unauthenticated(message));
            }
        }
        Ok(())
    }

    pub fn has(&self, capability: Capability) -> bool {
        use Capability as C;
        let mut nodes = self.nodes.iter();
        let is_off = self.settings.disabled.contains(&capability)
            || (self.has_directories() && directories::LACKING.contains(&capability));
        !is_off
            && match capability {
                C::ControllerService => nodes.any(|it| it.services.include(Service::Controller)),
                C::VolumeAccessibilityConstraints => nodes.any(|it| !it.topology.is_empty()),
                C::GetVolumeHealth => self.quirks.has(&Quirk::HealthCalls),
                C::VolumeMountGroup => self.quirks.has(&Quirk::MountGroup),
                C::VolumeCondition => !self.quirks.has(&Quirk::HealthCalls),
                C::OnlineExpansion
                | C::SingleNodeMultiWriter
                | C::StageUnstageVolume
                | C::GetVolumeStats
                | C::NodeExpandVolume => true,
                C::CreateDeleteVolume
                | C::PublishUnpublishVolume
                | C::ListVolumes
                | C::GetCapacity
                | C::CreateDeleteSnapshot
                | C::ListSnapshots
                | C::CloneVolume
                | C::PublishReadonly
                | C::ExpandVolume
                | C::ListVolumesPublishedNodes
                | C::GetVolume
                | C::ModifyVolume
                | C::GetSnapshot => {
                    self.has(C::ControllerService) && !self.quirks.has(&Quirk::HollowController)
                }
                C::GroupSnapshots => self.has(C::CreateDeleteSnapshot),
            }
    }

    /// Refuses a field that needs a capability which is off.
    pub(super) fn demand(&self, capability: Capability, field: &str) -> Reply<()> {
        if self.has(capability) {
            return Ok(());
        }
        let message = format!("{field} needs the capability {capability:?}, which is off");
        Err(Status::invalid_argument(message))
    }

    pub(super) fn commit(&mut self, change: Change) -> Reply<()> {
        if !self.quirks.has(&Quirk::SkipWork) {
            self.backend.commit(change)?;
        }
        Ok(())
    }

    pub(super) fn commit_usage(&mut self, volume_id: &str, usage: &Usage) -> Reply<()> {
        self.commit(Change::Usage(volume_id.into(), usage.clone()))
    }

    /// Notes that the host broke the order of calls, and refuses unless told not to.
    pub(super) fn out_of_order(&mut self, reason: String) -> Reply<()> {
        self.notes.out_of_order = true;
        if self.quirks.has(&Quirk::NoOrderChecks) {
            return Ok(());
        }
        Err(Status::failed_precondition(reason))
    }

    pub(super) fn has_directories(&self) -> bool {
        self.quirks.has(&Quirk::Directories)
    }

    /// The account that the call's secrets choose.
    pub(super) fn account(&self) -> Option<String> {
        let secret = self.secrets?.get(&quirk_value!(self.quirks, Accounts)?);
        Some(digest(secret.map_or("", String::as_str)))
    }

    /// Whether a record is not another account's.
    pub(super) fn sees(&self, record: &impl Record) -> bool {
        (record.account()).is_none_or(|owner| self.account().is_none_or(|it| it == owner))
    }

    pub(super) fn find<T: Record>(&self, catalog: &Catalog<T>, id: &str) -> Option<T> {
        catalog.get(id).filter(|it| self.sees(*it)).cloned()
    }

    pub(super) fn volume(&self, id: &str) -> Reply<Volume> {
        required("volume_id", id)?;
        let volume = if self.has_directories() {
            Some(directories::named_by(self, id)).filter(|it| self.sees(it))
        } else {
            self.find(&self.backend.volumes, id)
        };
        volume.ok_or_else(|| not_found("volume", id))
    }

    /// The answer to a look-up by id. `None` confirms a volume that was not found.
    pub(super) fn look_up(&self, id: &str) -> Reply<Option<Volume>> {
        required("volume_id", id)?;
        let forgotten =
            self.quirks.has(&Quirk::ForgetOnRestart) && !self.backend.memory.created.contains(id);
        let is_there = |it: &Volume| {
            !self.has_directories() || it.data_path.as_ref().is_some_and(|path| path.is_dir())
        };
        match self.volume(id).ok().filter(|it| !forgotten && is_there(it)) {
            Some(volume) => Ok(Some(volume)),
            None if self.quirks.has(&Quirk::ConfirmAnyId) => Ok(None),
            None if self.quirks.has(&Quirk::MissingIsInternal) => Err(Status::internal(format!(
                "cannot get {id}: volume not found"
            ))),
            None => Err(not_found("volume", id)),
        }
    }

    /// The answer to a teardown of something that is gone.
    pub(super) fn already_gone(&self, kind: &str, id: &str) -> Reply<()> {
        if self.quirks.has(&Quirk::MissingIsNotFound) {
            return Err(not_found(kind, id));
        }
        Ok(())
    }

    pub(super) fn free_bytes(&self) -> i64 {
        let free = i128::from(self.settings.pool_bytes) - self.backend.volumes.total_bytes;
        i64::try_from(free.max(0)).unwrap_or(i64::MAX)
    }

    pub(super) fn check_room(&self, bytes: i64) -> Reply<()> {
        let free = self.free_bytes();
        if bytes > free {
            let message = format!("{bytes} bytes are needed, but the pool has {free} left");
            return Err(Status::resource_exhausted(message));
        }
        Ok(())
    }

    /// The record that a create under `name` is a replay of.
    pub(super) fn replayed<T: Record>(&self, catalog: &Catalog<T>, name: &str) -> Reply<Option<T>> {
        if self.quirks.has(&Quirk::RefuseDeletedNames) && catalog.deleted_names.contains(name) {
            return Err(Status::already_exists(format!("{name} was used before")));
        }
        let existing = match catalog.named(name) {
            Some(foreign) if !self.sees(foreign) => (catalog.live.values().map(Box::as_ref))
                .find(|it| it.name() == name && self.sees(*it)),
            oldest => oldest,
        };
        Ok(existing
            .cloned()
            .filter(|_| !self.quirks.has(&Quirk::Duplicate)))
    }

    /// The id that a create is scripted to answer with instead of creating.
    pub(super) fn wrong_id<T: Record>(
        &self,
        catalog: &Catalog<T>,
        name: &str,
    ) -> Reply<Option<String>> {
        if !self.quirks.has(&Quirk::OtherId) {
            return Ok(quirk_value!(self.quirks, ReplyId));
        }
        let other = catalog.live.values().find(|it| it.name() != name);
        let other = other.ok_or_else(|| Status::internal("other-id: there is no other"))?;
        Ok(Some(other.id().into()))
    }

    /// The id for a new record: the generated one, unless another is scripted.
    pub(super) fn chosen_id<T: Record>(
        &self,
        catalog: &Catalog<T>,
        generated: String,
    ) -> Reply<String> {
        match quirk_value!(self.quirks, NewId) {
            Some(id) if catalog.get(&id).is_some() => {
                Err(Status::internal(format!("new-id: {id} is taken")))
            }
            None if self.quirks.has(&Quirk::RandomId) => Ok(format!("{:032x}", fastrand::u128(..))),
            scripted => Ok(scripted.unwrap_or(generated)),
        }
    }

    /// Notes the id that a create resulted in, and returns what to answer.
    pub(super) fn announce(&mut self, id: String) -> String {
        self.notes.made = Some(id.clone());
        if self.quirks.has(&Quirk::NoId) {
            String::new()
        } else {
            id
        }
    }
}

pub(super) fn not_found(kind: &str, id: &str) -> Status {
    Status::not_found(format!("there is no {kind} {id}"))
}
