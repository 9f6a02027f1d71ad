//! Having the engine do what the books call for.
//!
//! Each step of one of Mesos's operations is an operation of the engine, whose id starts
//! with Mesos's UUID. After a crash the errand is run again from the top, and joins the
//! steps that were taken. Only the engine calls the plugin, or retries a call.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    books::{Disk, Entry},
    id::{Id, Token},
    operations::Outcome,
    resource::{Amount, Kind, Resource, directory_name},
    stock::Stock,
    store,
    wire::{self, Action},
};
use crate::{
    config::mesos::Provider,
    engine::{Engine, Mode},
    host::erase::erase,
    model::{
        AdoptDisk, AssetId, AssetKey, AssetKind, AssetName, BackendId, Caller, Choice, CreateDisk,
        Difference, Finding, Form, FrameworkName, KEY, Map, Object, Operation, OperationKey,
        OperationState, PluginName, PublishDisk, Read, Reason, Refusal, Release, Request, Result,
        Submission, Tenure, Untracked, refuse,
    },
    rules,
};

const HOLDER: &str = "mesos";

#[derive(Clone)]
pub struct Errands {
    pub engine: Arc<Engine>,
    pub plugin: PluginName,
    pub framework: FrameworkName,
    pub settings: Provider,
    pub publish_timeout: Duration,
}

impl Errands {
    /// Carries out a CREATE_DISK, or a DESTROY_DISK of `disk`.
    pub async fn carry_out(&self, uuid: Token, entry: &Entry, disk: Option<Disk>) -> Outcome {
        let outcome = match &entry.info.action {
            Action::CreateDisk { create_disk } => self.create(uuid, entry, create_disk).await,
            Action::DestroyDisk { destroy_disk } => {
                self.destroy(uuid, &destroy_disk.source, disk).await
            }
            _ => Err(invalid("this operation needs no plugin")),
        };
        outcome.unwrap_or_else(|refusal| Outcome::Failed(refusal.to_string()))
    }

    async fn create(
        &self,
        uuid: Token,
        entry: &Entry,
        create: &wire::CreateDisk,
    ) -> Result<Outcome, Refusal> {
        let name: AssetName = format!("mesos-{uuid}").parse()?;
        // Once it is on record, it goes on even if its profile has left the configuration.
        let request = || self.creation(name.clone(), entry, create);
        self.step_with(uuid, "create", request).await?;
        let disk = patiently(|| self.engine.disk(name.clone())).await;
        let volume_id = disk.as_ref().ok().and_then(|it| it.disk.backend_id.clone());
        let volume_id = volume_id.ok_or_else(|| invalid("the new disk has been destroyed"))?;
        if create.source.id().is_some() {
            // Adopted disks start protected, but this one is the framework's to destroy.
            let name = name.clone();
            let _ = (self.step(uuid, "unprotect", Request::UnprotectDisk { name })).await;
        } else if let Err(why) = directory_name(volume_id.as_str()) {
            let if_volume_id = Some(volume_id);
            let undo = Request::DestroyDisk { name, if_volume_id };
            return Err(match self.step(uuid, "destroy", undo).await {
                Ok(()) => invalid(format!("{why}; the volume was deleted")),
                Err(refusal) => invalid(format!("{why}; destroy its disk by hand: {refusal}")),
            });
        }
        let mount_root = self.engine.config().catalog.mount_root.join("mesos");
        let disk = disk?.disk;
        Ok(Outcome::Made {
            asset: disk.at.id,
            volume_id: volume_id.as_str().to_owned(),
            context: disk.context,
            mount_root: mount_root.join(self.plugin.as_str()).into(),
        })
    }

    fn creation(
        &self,
        name: AssetName,
        entry: &Entry,
        create: &wire::CreateDisk,
    ) -> Result<Request, Refusal> {
        let source = &create.source;
        let wanted = (source.profile().or(create.target_profile.as_deref())).unwrap_or_default();
        let Some(profile) = self.settings.profiles.get(wanted).cloned() else {
            refuse!(
                Reason::InvalidArgument,
                "plugin {} has no profile {wanted:?}",
                self.plugin
            );
        };
        let (config, block) = (self.engine.config(), create.target_type == Kind::Block);
        let known = (profile.as_ref()).and_then(|name| config.catalog.profiles.get(name));
        if !block && known.is_some_and(|profile| profile.access.form == Form::Block) {
            refuse!(
                Reason::InvalidArgument,
                "profile {wanted:?} makes block devices; ask for a BLOCK disk"
            );
        }
        let choice = Choice {
            plugin: Some(self.plugin.clone()),
            profile,
            block,
        };
        if let Some(id) = source.id() {
            directory_name(id).map_err(invalid)?;
            return Ok(Request::AdoptDisk(AdoptDisk::new(
                name,
                volume_id(source)?,
                choice,
            )));
        }
        let ids = [
            ("mesos.framework", &entry.framework),
            ("mesos.operation", &entry.info.id),
        ];
        let label = |(key, id): (&str, &Option<Id>)| Some((key.into(), id.clone()?.value));
        Ok(Request::CreateDisk(CreateDisk {
            name,
            size: source.scalar.size(),
            choice,
            parameters: Map::new(),
            source: None,
            annotations: ids.into_iter().filter_map(label).collect(),
        }))
    }

    async fn destroy(
        &self,
        uuid: Token,
        source: &Resource,
        disk: Option<Disk>,
    ) -> Result<Outcome, Refusal> {
        let erase_due = disk.as_ref().is_some_and(|disk| disk.erase_due);
        let name = match disk {
            Some(disk @ Disk { asset: Some(_), .. }) => Some(self.name_of(&disk).await?),
            _ => None,
        };
        let id = volume_id(source)?;
        let delete = match name.clone() {
            Some(name) => {
                let unpublish = Request::UnpublishDisk {
                    name: name.clone(),
                    holder: HOLDER.parse()?,
                    release: Release::All,
                    member: None,
                };
                self.step(uuid, "unpublish", unpublish).await?;
                let if_volume_id = Some(id);
                Request::DestroyDisk { name, if_volume_id }
            }
            None => Request::DeleteUntracked(Untracked {
                plugin: Some(self.plugin.clone()),
                kind: AssetKind::Disk,
                id,
            }),
        };
        let Err(refusal) = self.step(uuid, "destroy", delete).await else {
            let offered = |profile| self.settings.profiles.contains_key(profile);
            let to_pool = source.profile().is_some_and(offered);
            return Ok(Outcome::Deleted { to_pool });
        };
        let cannot_delete = refusal.reason == Reason::Unsupported;
        let Some(name) = name else {
            return cannot_delete.then_some(Outcome::Released).ok_or(refusal);
        };
        let forget = || match cannot_delete {
            // It would be offered again, with the files that a DESTROY was to erase.
            true if erase_due => Err(invalid(
                "the plugin cannot delete the volume, and its files are still being erased; try again",
            )),
            true => Ok(Request::ForgetDisk { name: name.clone() }),
            false => Err(refusal.clone()),
        };
        self.step_with(uuid, "forget", forget).await?;
        // It stays on offer only once it has been seen as untracked.
        let _ = self.engine.reconcile(Some(&self.plugin)).await;
        Ok(Outcome::Released)
    }

    /// Publishes a disk where the agent looks for it, and returns the folder of its `target`.
    pub async fn publish(&self, disk: &Disk) -> Result<Option<PathBuf>, Refusal> {
        let resource = &disk.resource;
        let folder = directory_name(volume_id(resource)?.as_str()).map_err(invalid)?;
        let dir = (resource.disk.source.mount.as_ref()).map(|mount| mount.root.join(folder));
        let request = Request::PublishDisk(PublishDisk {
            name: self.name_of(disk).await?,
            holder: HOLDER.parse()?,
            read_only: false,
            tenure: Tenure::Lasting,
            dir: dir.clone(),
        });
        let published = self.step(Token::random(), "publish", request);
        match timeout(self.publish_timeout, published).await {
            Ok(published) => published.map(|()| dir),
            Err(_) => Err(invalid(format!(
                "{resource} was not published within publish_timeout; `diskward op list` shows why"
            ))),
        }
    }

    /// The disk is published first, even if it seems to be: that is what checks the mount.
    pub async fn erase(&self, disk: &Disk) -> Result<(), Refusal> {
        let name = self.name_of(disk).await?;
        let view = patiently(|| self.engine.disk(name.clone())).await?;
        if view.disk.spec.access.mode.is_read_only() {
            return Ok(());
        }
        let dir = (self.publish(disk).await?).ok_or_else(|| invalid("it is not a MOUNT disk"))?;
        let config = self.engine.config();
        let mounts = (config.plugins.get(&self.plugin)).is_none_or(|it| it.verify_mounts);
        let target = dir.join("target");
        let erased = tokio::task::spawn_blocking(move || erase(&dir, mounts)).await;
        (erased.unwrap_or_else(|error| Err(error.into())))
            .map_err(|error| invalid(format!("cannot erase {}: {error}", target.display())))
    }

    /// `disks` has the volume id and the id of each of the engine's disks in the books.
    pub async fn take_stock(&self, disks: Vec<(String, AssetId)>) -> Result<Stock> {
        let mut stock = Stock {
            vendor: self.settings.vendor.clone(),
            default_reservations: (self.settings.default_reservations.iter().map(Into::into))
                .collect(),
            ..Stock::default()
        };
        let pools = self.engine.pools(Some(&self.plugin)).await;
        for (name, profile) in &self.settings.profiles {
            let capacity = match pools.iter().find(|pool| pool.profile == *profile) {
                Some(pool) => pool.capacity.as_ref().map_err(ToString::to_string),
                None => Err("the configuration is being reloaded".into()),
            };
            let amount = capacity.map(|capacity| Amount::of(capacity.available));
            stock.capacities.insert(name.clone(), amount);
        }
        let config = self.engine.config();
        let offer = config.catalog.plugins.get(&self.plugin);
        let untracked = (offer.filter(|_| self.settings.preprovisioned))
            .map(|offer| Object::prefix(&offer.site, AssetKind::Disk));
        let read = self.engine.read(move |tx| {
            for (id, disk) in disks {
                let asset = rules::asset(tx, disk)?;
                if (asset.and_then(|it| it.backend_id)).is_none_or(|it| it.as_str() != id) {
                    stock.gone.insert(id);
                }
            }
            for prefix in untracked.iter() {
                tx.each(KEY, prefix, |finding: Finding| {
                    if let Difference::Untracked { size: Some(size) } = finding.difference {
                        let id = finding.object.id.as_str().to_owned();
                        stock.untracked.insert(id, Amount::of(size.bytes()));
                    }
                    Ok(())
                })?;
            }
            Ok(stock)
        });
        read.await
    }

    async fn name_of(&self, disk: &Disk) -> Result<AssetName, Refusal> {
        let id = disk
            .asset
            .ok_or_else(|| invalid("a preprovisioned disk needs a CREATE_DISK first"))?;
        let name = move |tx: &crate::ledger::Tx<'_>| {
            // A ledger that fails must not pass for a disk that has gone.
            rules::asset(tx, id)?;
            Ok(rules::name(tx, AssetKey::disk(id)).name)
        };
        patiently(|| self.engine.read(name)).await
    }

    async fn step(&self, uuid: Token, step: &str, request: Request) -> Result<(), Refusal> {
        self.step_with(uuid, step, || Ok(request.clone())).await
    }

    /// Joins the step if it is on record, or else submits it, and waits for its end.
    async fn step_with(
        &self,
        uuid: Token,
        step: &str,
        request: impl Fn() -> Result<Request, Refusal>,
    ) -> Result<(), Refusal> {
        let key = OperationKey {
            framework: Some(self.framework.clone()),
            id: format!("{uuid}/{step}").parse()?,
        };
        let ended = patiently(|| self.run(key.clone(), request())).await?;
        if ended.state == OperationState::Finished {
            return Ok(());
        }
        let cause = ended.message.as_ref().or(ended.last_error.as_ref());
        let cause = cause.map(|it| format!(": {it}")).unwrap_or_default();
        Err(invalid(format!("{} {}{cause}", ended.kind(), ended.state)))
    }

    async fn run(
        &self,
        mut key: OperationKey,
        request: Result<Request, Refusal>,
    ) -> Result<Arc<Operation>> {
        let (stored, framework) = (key.key(), self.framework.clone());
        let look = self.engine.read(move |tx| {
            let known = tx.get::<Operation>(&stored)?.is_some();
            Ok((known, store::leader(tx, &framework)?))
        });
        if let (false, leader) = look.await? {
            let submission = Submission {
                caller: Caller::Framework(leader),
                id: key.id,
                request: request?,
            };
            let accepted = self.engine.submit(submission, Mode::Wait(Duration::ZERO));
            key = accepted.await?.operation.key.clone();
        }
        self.engine.follow(key).end(true).await
    }
}

/// Asks again while the engine says "not now".
async fn patiently<T, F: Future<Output = Result<T>>>(ask: impl Fn() -> F) -> Result<T, Refusal> {
    loop {
        let refusal = match ask().await {
            Ok(answer) => return Ok(answer),
            Err(error) => Refusal::from(error),
        };
        sleep(refusal.reason.retry_after().ok_or(refusal)?).await;
    }
}

fn volume_id(resource: &Resource) -> Result<BackendId, Refusal> {
    (resource.id().and_then(BackendId::new)).ok_or_else(|| invalid("the disk has no volume id"))
}

fn invalid(message: impl AsRef<str>) -> Refusal {
    Reason::InvalidArgument.because(message)
}
