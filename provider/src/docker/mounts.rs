//! Mount and Unmount.
//!
//! Docker nests Mounts of one id, so each that is answered counts. One that is not
//! answered stays on record, and the next Mount of that id takes it over.

use std::{path::PathBuf, time::Duration};

use tokio::{
    sync::OwnedMutexGuard,
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

use super::{
    BRIEFLY, Call, Failure, Result, holder, new_id,
    recent::Recent,
    root::{self, Root},
    succeeded,
    users::Use,
};
use crate::{
    engine::{DiskView, Mode, OperationView},
    model::{
        AssetName, AssetRef, HolderName, OperationId, PublishDisk, Reason, Release, Request,
        Tenure, Text, refuse,
    },
};

impl Call<'_> {
    pub(super) async fn mount(&self, name: AssetName, holder: HolderName) -> Result<PathBuf> {
        let disk = self.usable(&name).await?.at;
        let turn = self.recents.of(disk.id).lock_owned();
        let Ok(mut recent) = timeout_at(self.deadline, turn).await else {
            refuse!(
                Reason::Busy,
                "an earlier mount of {disk} is still under way; `diskward op list --state pending` says why"
            );
        };
        recent.mounted_at = Instant::now();
        let path = self.publish(&name, &holder, &mut recent).await?;
        let mut recent = self
            .prepare_root(disk, &holder, path.clone(), recent)
            .await?;
        recent.unanswered.remove(&holder);
        recent.mounted_at = Instant::now();
        Ok(path)
    }

    async fn publish(
        &self,
        name: &AssetName,
        holder: &HolderName,
        recent: &mut Recent,
    ) -> Result<PathBuf> {
        if let Some(id) = recent.unanswered.get(holder) {
            let earlier = self.submit_publish(id.clone(), name, holder).await?;
            if let Some(path) = earlier.path {
                return Ok(path);
            }
            // If it has failed, or its hold has been released, a new one may do better.
            if earlier.operation.is_pending() {
                succeeded(&earlier)?;
            }
        }
        let id = new_id();
        recent.unanswered.insert(holder.clone(), id.clone());
        let view = self.submit_publish(id, name, holder).await?;
        if let Some(path) = view.path {
            return Ok(path);
        }
        succeeded(&view).inspect_err(|_| {
            if !view.operation.is_pending() {
                recent.unanswered.remove(holder);
            }
        })?;
        refuse!(
            Reason::Busy,
            "disk {name} was released as soon as it was mounted; try again"
        )
    }

    async fn submit_publish(
        &self,
        id: OperationId,
        name: &AssetName,
        holder: &HolderName,
    ) -> Result<OperationView> {
        let request = Request::PublishDisk(PublishDisk {
            name: name.clone(),
            holder: holder.clone(),
            read_only: false,
            tenure: Tenure::Counted,
            dir: None,
        });
        self.submit(id, request, self.until_deadline()).await
    }

    /// The blocking call keeps the turn, so that even if the engine hangs up, it
    /// cannot land after a later Mount has let a container in.
    async fn prepare_root(
        &self,
        disk: AssetRef,
        holder: &HolderName,
        path: PathBuf,
        turn: OwnedMutexGuard<Recent>,
    ) -> Result<OwnedMutexGuard<Recent>> {
        let Some(root) = Root::parse(&self.get(&disk.name).await?.disk.labels)? else {
            return Ok(turn);
        };
        let applying = spawn_blocking(move || (root.apply(&path), turn));
        let problem = match timeout_at(self.deadline, applying).await {
            Ok(Ok((Ok(()), turn))) => {
                self.engine.unlabel(disk, &root::KEYS).await?;
                return Ok(turn);
            }
            Ok(Ok((Err(error), mut turn))) => {
                turn.unanswered.remove(holder);
                let name = disk.name.clone();
                self.release(name, holder.clone(), Release::Once).await?;
                error.to_string()
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => "its file system does not answer".to_owned(),
        };
        Err(Failure::Unfinished(Text::new(format!(
            "cannot set the owner and mode of {disk}: {problem}; if its storage does not allow that, create it without uid, gid and mode"
        ))))
    }

    /// Succeeds once the release is on disk, however the teardown fares. After an error
    /// Podman would go on using the path without another Mount, so where there is no room to
    /// wait for the teardown, it is the wait that is left out.
    pub(super) async fn unmount(
        &self,
        name: AssetName,
        holder: HolderName,
        may_wait: bool,
    ) -> Result<()> {
        let view = match self.get(&name).await {
            Err(failure) if failure.is_not_found() => return Ok(()),
            found => found?,
        };
        // The same id on another member is another engine's.
        let Some(hold) = self.here(&view).and_then(|here| here.holds.get(&holder)) else {
            return Ok(());
        };
        let turn = self.recents.of(view.disk.at.id);
        let mut recent = turn.try_lock().ok();
        let is_podman = holder::is_podman(&holder);
        let mut release = Release::Once;
        if let Some(recent) = &mut recent {
            recent.unanswered.remove(&holder);
            // Podman unmounts only after its last container. So a count above one is of Mounts
            // that it has forgotten, unless a Podman with other storage has a container too.
            if is_podman && hold.count > 1 && !self.may_be_in_use(&view).await {
                release = Release::All;
            }
        }
        let patience = if is_podman { BRIEFLY } else { 10 * BRIEFLY };
        let released = self.release(name, holder, release).await?;
        drop(recent);
        if may_wait && released.operation.is_pending() {
            let mut teardown = self.engine.follow(released.operation.key.clone());
            let _ = timeout_at(Instant::now() + patience, teardown.end(true)).await;
        }
        Ok(())
    }

    pub(super) async fn may_be_in_use(&self, view: &DiskView) -> bool {
        match self.here(view) {
            Some(here) => self.use_of(here).await.is_some_and(|it| it != Use::Unused),
            None => false,
        }
    }

    pub(super) async fn release(
        &self,
        name: AssetName,
        holder: HolderName,
        release: Release,
    ) -> Result<OperationView> {
        let request = Request::UnpublishDisk {
            name,
            holder,
            release,
            member: Some(self.engine.member()),
        };
        self.submit(new_id(), request, Mode::Wait(Duration::ZERO))
            .await
    }
}
