//! CREATE_DISK and DESTROY_DISK as sequences of the engine, under the id of Mesos's operation.

use super::{
    backend::{Backend, HOLDER, invalid, volume_id},
    id::{Id, MesosUuid},
    operations::Outcome,
    resource::{Kind, Resource, directory_name},
    state::{Disk, Operation},
    store, wire,
};
use crate::{
    ledger::Tx,
    model::{
        Action, AdoptDisk, AssetKey, AssetKind, AssetName, Caller, Choice, CreateDisk, Form, Map,
        OperationKey, Reason, Refusal, Release, Request, Result, Sequence, SequenceStep, Text,
        Untracked, refuse,
    },
    rules::{self, Env, sequence},
};

/// A pending CREATE_DISK or DESTROY_DISK.
#[derive(Clone)]
pub struct DiskOperation {
    pub backend: Backend,
    pub uuid: MesosUuid,
    pub operation: Operation,
    /// The disk that it consumes.
    pub disk: Option<Disk>,
}

impl DiskOperation {
    /// Starts the sequence or joins it. [`store::save`] removes it once the outcome is recorded.
    pub async fn run(&self) -> Outcome {
        let outcome = async {
            let this = self.clone();
            let finished = self
                .run_sequence(move |tx, env| this.start(tx, env))
                .await?;
            match &self.operation.info.action {
                wire::Action::DestroyDisk { destroy_disk } => {
                    self.destroyed(&finished, &destroy_disk.source).await
                }
                _ => self.created(&finished).await,
            }
        };
        (outcome.await).unwrap_or_else(|refusal| Outcome::Failed(refusal.to_string()))
    }

    fn key(&self) -> OperationKey {
        store::sequence_key(&self.backend.framework, self.uuid)
    }

    async fn run_sequence(
        &self,
        rule: impl Fn(&mut Tx<'_>, &Env<'_>) -> Result<()> + Clone + Send + Sync + 'static,
    ) -> Result<Sequence, Refusal> {
        let engine = &self.backend.engine;
        let run = || engine.run_sequence(self.key(), rule.clone());
        let ended = engine.persist("a Mesos operation", run).await?;
        ended.failure().map_or(Ok(ended), |why| Err(invalid(why)))
    }

    fn start(&self, tx: &mut Tx<'_>, env: &Env<'_>) -> Result<()> {
        let caller = Caller::Framework(store::leader(tx, &self.backend.framework)?);
        sequence::start(tx, env, &caller, &self.key().id, |tx| {
            match &self.operation.info.action {
                wire::Action::CreateDisk { create_disk } => self.create_steps(tx, env, create_disk),
                wire::Action::DestroyDisk { destroy_disk } => {
                    self.destroy_steps(tx, &destroy_disk.source)
                }
                _ => Err(invalid("this operation needs no plugin").into()),
            }
        })
    }

    /// Release 0.1 submitted the same steps without a sequence, and may have left some on record.
    fn recorded(&self, tx: &Tx<'_>, step: &str) -> Result<Option<Action>> {
        let mut key = self.key();
        key.id = Sequence::step_id(&key.id, step)?;
        let request = rules::by_id(tx, &key)?.and_then(|it| it.request);
        Ok(request.map(|request| Action {
            id: key.id,
            request,
        }))
    }

    fn action(&self, tx: &Tx<'_>, step: &str, request: Result<Request>) -> Result<Action> {
        let id = Sequence::step_id(&self.key().id, step)?;
        (self.recorded(tx, step)?).map_or_else(|| request.map(|request| Action { id, request }), Ok)
    }

    fn create_steps(
        &self,
        tx: &Tx<'_>,
        env: &Env<'_>,
        create: &wire::CreateDisk,
    ) -> Result<Vec<SequenceStep>> {
        let name: AssetName = format!("mesos-{}", self.uuid).parse()?;
        let request = self.create_request(env, name.clone(), create);
        let mut first = SequenceStep::from(self.action(tx, "create", request)?);
        if create.source.id().is_none() {
            let destroy = Request::DestroyDisk {
                now: true,
                name,
                if_volume_id: None,
            };
            first.undo = Some(self.action(tx, "destroy", Ok(destroy))?);
            return Ok(vec![first]);
        }
        let forget = Request::ForgetDisk { name: name.clone() };
        first.undo = Some(self.action(tx, "forget", Ok(forget))?);
        let profile = match &first.action.request {
            Request::AdoptDisk(it) => it.choice.profile.as_ref(),
            _ => None,
        };
        if (profile.and_then(|it| env.catalog.profiles.get(it))).is_some_and(|it| it.protect) {
            return Ok(vec![first]);
        }
        // Adopted disks start protected, but this one is the framework's to destroy.
        let unprotect = self.action(tx, "unprotect", Ok(Request::UnprotectDisk { name }))?;
        Ok(vec![first, unprotect.into()])
    }

    fn create_request(
        &self,
        env: &Env<'_>,
        name: AssetName,
        create: &wire::CreateDisk,
    ) -> Result<Request> {
        let (source, plugin) = (&create.source, &self.backend.plugin);
        let wanted = (source.profile().or(create.target_profile.as_deref())).unwrap_or_default();
        let Some(profile) = self.backend.settings.profiles.get(wanted).cloned() else {
            refuse!(
                Reason::InvalidArgument,
                "plugin {plugin} has no profile {wanted:?}"
            );
        };
        let block = create.target_type == Kind::Block;
        let known = (profile.as_ref()).and_then(|name| env.catalog.profiles.get(name));
        if !block && known.is_some_and(|profile| profile.access.form == Form::Block) {
            refuse!(
                Reason::InvalidArgument,
                "profile {wanted:?} makes block devices; ask for a BLOCK disk"
            );
        }
        let plugin = Some(plugin.clone());
        let choice = Choice {
            plugin,
            profile,
            block,
        };
        if let Some(id) = source.id() {
            directory_name(id).map_err(invalid)?;
            let adopt = AdoptDisk::new(name, volume_id(source)?, choice);
            return Ok(Request::AdoptDisk(adopt));
        }
        let ids = [
            ("mesos.framework", &self.operation.framework),
            ("mesos.operation", &self.operation.info.id),
        ];
        let pair = |(key, id): (&str, &Option<Id>)| Some((key.into(), id.clone()?.value));
        Ok(Request::CreateDisk(CreateDisk {
            name,
            size: source.scalar.size(),
            choice,
            parameters: Map::new(),
            labels: Map::new(),
            source: None,
            annotations: ids.into_iter().filter_map(pair).collect(),
        }))
    }

    async fn created(&self, finished: &Sequence) -> Result<Outcome, Refusal> {
        let asset = finished.finished.first().and_then(|it| it.asset.as_ref());
        let disk = self.backend.asset(asset.map(|it| it.id)).await?;
        let volume_id = disk.backend_id.map(|id| id.as_str().to_owned());
        let volume_id = volume_id.unwrap_or_default();
        if let Err(why) = directory_name(&volume_id) {
            let (key, cause) = (self.key(), Text::new(&why));
            (self.run_sequence(move |tx, _| sequence::undo(tx, &key, cause.clone()))).await?;
            return Err(invalid(why));
        }
        let config = self.backend.engine.config();
        let mount_root = config.catalog.mount_root.join("mesos");
        Ok(Outcome::Created {
            asset: disk.at.id,
            volume_id,
            context: disk.context,
            mount_root: mount_root.join(self.backend.plugin.as_str()).into(),
        })
    }

    fn destroy_steps(&self, tx: &Tx<'_>, source: &Resource) -> Result<Vec<SequenceStep>> {
        if let Some(forget) = self.recorded(tx, "forget")? {
            return Ok(vec![forget.into()]);
        }
        let step = |name, request| self.action(tx, name, Ok(request)).map(SequenceStep::from);
        let id = volume_id(source)?;
        let Some(asset) = self.disk.as_ref().and_then(|disk| disk.asset) else {
            let (plugin, kind) = (Some(self.backend.plugin.clone()), AssetKind::Disk);
            let untracked = Untracked { plugin, kind, id };
            let mut delete = step("destroy", Request::DeleteUntracked(untracked))?;
            delete.if_unsupported = Some(Vec::new());
            return Ok(vec![delete]);
        };
        // A ledger that fails must not pass for a disk that has gone.
        if let Some(disk) = rules::asset(tx, asset)?.filter(|it| it.protected) {
            let (at, name) = (&disk.at, &disk.at.name);
            let why =
                format!("{at} is protected; `diskward disk unprotect {name}` allows destroying it");
            return Err(invalid(why).into());
        }
        let name = rules::name(tx, AssetKey::disk(asset)).name;
        let unpublish = Request::UnpublishDisk {
            name: name.clone(),
            holder: HOLDER.parse()?,
            release: Release::All,
            member: None,
        };
        let forget = step("forget", Request::ForgetDisk { name: name.clone() })?;
        let if_volume_id = Some(id);
        let mut destroy = step(
            "destroy",
            Request::DestroyDisk {
                name,
                if_volume_id,
                now: true,
            },
        )?;
        let erase_due = self.disk.as_ref().is_some_and(|disk| disk.erase_due);
        // Once forgotten it is offered again, so it must not have files that were to be erased.
        destroy.if_unsupported = Some(Vec::from_iter((!erase_due).then_some(forget)));
        Ok(vec![step("unpublish", unpublish)?, destroy])
    }

    async fn destroyed(&self, finished: &Sequence, source: &Resource) -> Result<Outcome, Refusal> {
        let (backend, profiles) = (&self.backend, &self.backend.settings.profiles);
        let last = finished.finished.last();
        match last.and_then(|step| step.id.as_str().rsplit('/').next()) {
            Some("destroy") => Ok(Outcome::Deleted {
                to_pool: (source.profile()).is_some_and(|it| profiles.contains_key(it)),
            }),
            Some("forget") => {
                // It stays on offer only once it has been seen as untracked.
                let _ = backend.engine.reconcile(Some(&backend.plugin)).await;
                Ok(Outcome::Released)
            }
            Some(_) => Err(invalid(
                "the plugin cannot delete the volume, and its files are still being erased; try again",
            )),
            None => Ok(Outcome::Released),
        }
    }
}
