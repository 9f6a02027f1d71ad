//! Mount and Unmount.
//!
//! Docker nests Mounts of one id, so each that is answered counts. One that is not answered
//! is undone, since Docker forgets its id. Podman's stays on record for its next to take over.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{
    sync::OwnedMutexGuard,
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

use super::{
    Call, Result, SHORT_WAIT,
    attempts::Attempt,
    holder, if_found,
    mount_state::MountState,
    new_id,
    root::{self, Root},
    submit, succeeded, unfinished,
    users::Use,
    waiting,
};
use crate::{
    engine::{DiskView, OperationView, shutting_down},
    model::{
        AssetName, AssetRef, HoldKind, HolderName, OperationId, PublishDisk, Reason, Release,
        Request, refuse,
    },
};

type Guard = OwnedMutexGuard<MountState>;

impl Call<'_> {
    pub(super) async fn mount(&self, name: AssetName, holder: HolderName) -> Result<PathBuf> {
        let disk = self.usable(&name).await?.at;
        let state = self.mount_states.of(disk.id).lock_owned();
        let Ok(mut state) = timeout_at(self.deadline, state).await else {
            refuse!(
                Reason::Busy,
                "an earlier mount of {disk} is still under way; `diskward op list --state pending` says why"
            );
        };
        state.mounted_at = Instant::now();
        // The holds of abandoned publishes could block this one.
        self.front.attempts.undo(&self.engine, disk.id).await?;
        let is_podman = holder::is_podman(&holder);
        let request = Request::PublishDisk(PublishDisk {
            name,
            holder,
            read_only: false,
            hold_kind: HoldKind::Counted,
            dir: None,
            terms: Default::default(),
        });
        let (mut state, path) = match is_podman {
            true => self.mount_for_podman(&disk, request, state).await?,
            false => self.mount_for_docker(&disk, request, state).await?,
        };
        state.mounted_at = Instant::now();
        Ok(path)
    }

    async fn mount_for_docker(
        &self,
        disk: &AssetRef,
        request: Request,
        state: Guard,
    ) -> Result<(Guard, PathBuf)> {
        let (engine, attempts, at) = (self.engine.clone(), self.front.attempts.clone(), disk.id);
        // In a task of its own, so that a hang-up cannot have it undone before it is on record.
        let submitting = tokio::spawn(async move {
            let attempt = Attempt::begin(attempts, at).await;
            let submitted = submit(&engine, attempt.id.clone(), request, Duration::ZERO).await;
            (attempt, state, submitted)
        });
        let (attempt, state, submitted) = submitting.await.map_err(|_| shutting_down())?;
        let mut view = submitted?;
        if view.path.is_none() {
            view = self.outcome(view.operation.key.clone()).await?;
        }
        if let Some(waiting) = waiting(&view) {
            return Err(unfinished(format!(
                "{waiting}; it is cancelled, since Docker would never unmount it, so try again"
            )));
        }
        let path = path_of(disk, view)?;
        let state = self.prepare_root(disk, &path, state).await?;
        attempt.answer().await?;
        Ok((state, path))
    }

    async fn mount_for_podman(
        &self,
        disk: &AssetRef,
        request: Request,
        mut state: Guard,
    ) -> Result<(Guard, PathBuf)> {
        let publish = |id: OperationId| self.submit(id, request.clone());
        let earlier = match state.unanswered.clone() {
            Some(id) => Some(publish(id).await?),
            None => None,
        };
        // If it has failed, or its hold has been released, a new one may do better.
        let view = match earlier.filter(|it| it.path.is_some() || it.operation.is_pending()) {
            Some(earlier) => earlier,
            None => publish(state.unanswered.insert(new_id()).clone()).await?,
        };
        if view.path.is_none() && !view.operation.is_pending() {
            state.unanswered = None;
        }
        let path = path_of(disk, view)?;
        let mut state = self.prepare_root(disk, &path, state).await?;
        state.unanswered = None;
        Ok((state, path))
    }

    /// The blocking call keeps the lock, so that even if the engine hangs up, it
    /// cannot take effect after a later Mount has let a container in.
    async fn prepare_root(&self, disk: &AssetRef, path: &Path, state: Guard) -> Result<Guard> {
        let record = self.get(&disk.name).await?.disk;
        if record.spec.access.mode.is_read_only() {
            return Ok(state);
        }
        let no_answer = || {
            unfinished(format!(
                "{disk} is mounted, but its file system does not answer"
            ))
        };
        // This one is harmless however late it runs.
        let target = path.to_owned();
        let clearing = spawn_blocking(move || root::clear_if_new(&target));
        let _ = (timeout_at(self.deadline, clearing).await).map_err(|_| no_answer())?;

        let Some(root) = Root::parse(&record.annotations)? else {
            return Ok(state);
        };
        let target = path.to_owned();
        let applying = spawn_blocking(move || (root.apply(&target), state));
        let problem = match timeout_at(self.deadline, applying).await {
            Ok(Ok((Ok(()), state))) => {
                self.engine
                    .remove_annotations(disk.clone(), &root::KEYS)
                    .await?;
                return Ok(state);
            }
            Ok(Ok((Err(error), mut state))) => {
                // A retry would fail in the same way.
                if let Some(id) = state.unanswered.take() {
                    self.front.attempts.abandon(disk.id, id);
                }
                error.to_string()
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => return Err(no_answer()),
        };
        Err(unfinished(format!(
            "cannot set the owner and mode of {disk}: {problem}; if its storage does not allow that, create it without uid, gid and mode"
        )))
    }

    /// Succeeds once the release is on disk, whatever becomes of the teardown. After an error
    /// Podman would go on using the path without another Mount, so where there is no room to
    /// wait for the teardown, it is the wait that is left out.
    pub(super) async fn unmount(
        &self,
        name: AssetName,
        holder: HolderName,
        may_wait: bool,
    ) -> Result<()> {
        let Some(view) = if_found(self.get(&name).await)? else {
            return Ok(());
        };
        // The same id on another member is another engine's.
        let Some(hold) = self.here(&view).and_then(|here| here.holds.get(&holder)) else {
            return Ok(());
        };
        let state = self.mount_states.of(view.disk.at.id);
        let mut guard = state.try_lock().ok();
        let is_podman = holder::is_podman(&holder);
        let mut release = Release::Once;
        if is_podman && let Some(guard) = &mut guard {
            guard.unanswered = None;
            // Podman unmounts only after its last container. So a count above one is of Mounts
            // that it has forgotten, unless a Podman with other storage has a container too.
            if hold.count > 1 && !self.may_be_in_use(&view).await {
                release = Release::All;
            }
        }
        let max_wait = if is_podman {
            SHORT_WAIT
        } else {
            10 * SHORT_WAIT
        };
        let released = self.release(name, holder, release).await?;
        drop(guard);
        if may_wait && released.operation.is_pending() {
            let mut teardown = self.engine.follow(released.operation.key.clone());
            let _ = timeout_at(Instant::now() + max_wait, teardown.end(true)).await;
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
        submit(&self.engine, new_id(), request, Duration::ZERO).await
    }
}

fn path_of(disk: &AssetRef, publish: OperationView) -> Result<PathBuf> {
    if let Some(path) = publish.path {
        return Ok(path);
    }
    succeeded(&publish)?;
    refuse!(
        Reason::Busy,
        "{disk} was released as soon as it was mounted; try again"
    )
}
