//! What a provider asks of the engine in a single step: to publish, to erase, and what there is.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::time::timeout;
use uuid::Uuid;

use super::{
    refresh::Observed,
    resource::{Amount, Resource, directory_name},
    state::Disk,
    store,
};
use crate::{
    config::mesos::Provider,
    engine::{Engine, Mode},
    host::erase::erase,
    model::{
        Asset, AssetId, AssetKind, BackendId, Caller, Difference, Finding, FrameworkName, HoldKind,
        KEY, Object, OperationId, PluginName, PublishDisk, Read, Reason, Refusal, Request, Result,
        Submission, Text,
    },
    rules::{self, sequence},
};

pub const HOLDER: &str = "mesos";

#[derive(Clone)]
pub struct Backend {
    pub engine: Arc<Engine>,
    pub plugin: PluginName,
    pub framework: FrameworkName,
    pub settings: Provider,
    pub publish_timeout: Duration,
}

impl Backend {
    /// The engine's record of a disk.
    pub async fn asset(&self, id: Option<AssetId>) -> Result<Asset, Refusal> {
        let id = id.ok_or_else(|| invalid("a preprovisioned disk needs a CREATE_DISK first"))?;
        let read = || self.engine.read(move |tx| rules::asset(tx, id));
        let found = self.engine.persist("a Mesos request", read).await?;
        found.ok_or_else(|| invalid("the disk has been destroyed or forgotten"))
    }

    /// Publishes a disk where the agent looks for it, and returns the folder of its `target`.
    pub async fn publish(&self, disk: &Disk) -> Result<Option<PathBuf>, Refusal> {
        let resource = &disk.resource;
        let folder = directory_name(volume_id(resource)?.as_str()).map_err(invalid)?;
        let dir = (resource.disk.source.mount.as_ref()).map(|mount| mount.root.join(folder));
        let id: OperationId = format!("{}/publish", Uuid::new_v4()).parse()?;
        let publish = || async {
            let request = Request::PublishDisk(PublishDisk {
                name: self.asset(disk.asset).await?.at.name,
                holder: HOLDER.parse()?,
                read_only: false,
                hold_kind: HoldKind::Lasting,
                dir: dir.clone(),
                terms: Default::default(),
            });
            let framework = self.framework.clone();
            let leader = self.engine.read(move |tx| store::leader(tx, &framework));
            let (caller, id) = (Caller::Framework(leader.await?), id.clone());
            let submission = Submission {
                caller,
                id,
                request,
                requested_by: Text::new(sequence::REQUESTED_BY),
            };
            let accepted = self.engine.submit(submission, Mode::Wait(Duration::ZERO));
            let key = accepted.await?.operation.key.clone();
            self.engine.follow(key).end(true).await
        };
        let published = self.engine.persist("a Mesos launch", publish);
        let Ok(ended) = timeout(self.publish_timeout, published).await else {
            return Err(invalid(format!(
                "{resource} was not published within publish_timeout; `diskward op list` shows why"
            )));
        };
        ended?.failure().map_or(Ok(dir), |why| Err(invalid(why)))
    }

    /// The disk is published first, even if it seems to be: that is what checks the mount.
    pub async fn erase(&self, disk: &Disk) -> Result<(), Refusal> {
        let access = self.asset(disk.asset).await?.spec.access;
        if access.mode.is_read_only() {
            return Ok(());
        }
        let dir = (self.publish(disk).await?)
            .ok_or_else(|| invalid("only a MOUNT disk can be erased"))?;
        let config = self.engine.config();
        let mounts = (config.plugins.get(&self.plugin)).is_none_or(|it| it.verify_mounts);
        let target = dir.join("target");
        let erased = tokio::task::spawn_blocking(move || erase(&dir, mounts)).await;
        (erased.unwrap_or_else(|error| Err(error.into())))
            .map_err(|error| invalid(format!("cannot erase {}: {error}", target.display())))
    }

    /// `disks` has the volume id and the record's id of each disk that the provider has made.
    pub async fn observe(&self, disks: Vec<(String, AssetId)>) -> Result<Observed> {
        let mut observed = Observed {
            vendor: self.settings.vendor.clone(),
            default_reservations: (self.settings.default_reservations.iter().map(Into::into))
                .collect(),
            ..Observed::default()
        };
        let pools = self.engine.pools(Some(&self.plugin)).await;
        for (name, profile) in &self.settings.profiles {
            let capacity = match pools.iter().find(|pool| pool.profile == *profile) {
                Some(pool) => pool.capacity.as_ref().map_err(ToString::to_string),
                None => Err("the configuration is being reloaded".into()),
            };
            let amount = capacity.map(|capacity| Amount::of(capacity.available));
            observed.capacities.insert(name.clone(), amount);
        }
        let config = self.engine.config();
        let offer = config.catalog.plugins.get(&self.plugin);
        let untracked = (offer.filter(|_| self.settings.preprovisioned))
            .map(|offer| Object::prefix(&offer.site, AssetKind::Disk));
        let read = self.engine.read(move |tx| {
            for (id, disk) in disks {
                let asset = rules::asset(tx, disk)?;
                if (asset.and_then(|it| it.backend_id)).is_none_or(|it| it.as_str() != id) {
                    observed.gone.insert(id);
                }
            }
            for prefix in untracked.iter() {
                tx.each(KEY, prefix, |finding: Finding| {
                    if let Difference::Untracked { size: Some(size) } = finding.difference {
                        let id = finding.object.id.as_str().to_owned();
                        observed.untracked.insert(id, Amount::of(size.bytes()));
                    }
                    Ok(())
                })?;
            }
            Ok(observed)
        });
        read.await
    }
}

pub fn volume_id(resource: &Resource) -> Result<BackendId, Refusal> {
    (resource.id().and_then(BackendId::new)).ok_or_else(|| invalid("the disk has no volume id"))
}

pub fn invalid(message: impl AsRef<str>) -> Refusal {
    Reason::InvalidArgument.because(message)
}
