//! Undoing the Mounts that were never answered, for which no Unmount will come.
//!
//! Each Mount from Docker has an empty marker file, named after its publish operation. It exists
//! from before the publish is recorded until just before the answer. So a marker found at start-up
//! belongs to a Mount that no container uses. None is synced: no container outlives a power cut.

use std::{
    collections::HashMap,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{fs, runtime::Handle, time::sleep};

use super::{Failure, Result, if_found, new_id, submit, unfinished};
use crate::{
    engine::{Engine, OperationView},
    front::gate::Gate,
    model::{AssetId, Caller, OperationId, OperationState, Reason, Release, Request},
    support::{backoff::doubling, sync::lock},
};

pub struct Attempts {
    dir: PathBuf,
    gate: Arc<Gate>,
    /// The publishes that have yet to be undone.
    abandoned: Mutex<HashMap<OperationId, AssetId>>,
    /// So that a publish cannot be undone a second time after a later Mount with the same id.
    undoing: tokio::sync::Mutex<()>,
}

/// One Mount's publish, which is undone if this is dropped without an answer.
pub struct Attempt {
    attempts: Arc<Attempts>,
    disk: AssetId,
    pub id: OperationId,
    is_answered: bool,
}

impl Attempt {
    pub async fn begin(attempts: Arc<Attempts>, disk: AssetId) -> Self {
        let id = new_id();
        if let Err(error) = attempts.mark(&id).await {
            tracing::warn!(
                "cannot write in {}, so a crash during this mount would leave it held: {error}",
                attempts.dir.display()
            );
        }
        Self {
            attempts,
            disk,
            id,
            is_answered: false,
        }
    }

    /// Fails if the file stays, since the next start would then release a container's mount.
    pub async fn answer(mut self) -> Result<()> {
        self.attempts.unmark(&self.id).await.map_err(|error| {
            let file = self.attempts.file(&self.id);
            let sentence = format!("cannot remove {}: {error}; check state_dir", file.display());
            unfinished(sentence)
        })?;
        self.is_answered = true;
        Ok(())
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if !self.is_answered {
            self.attempts.abandon(self.disk, self.id.clone());
        }
    }
}

impl Attempts {
    pub fn new(state_dir: &Path, gate: Arc<Gate>) -> Arc<Self> {
        Arc::new(Self {
            dir: state_dir.join("docker"),
            gate,
            abandoned: Mutex::default(),
            undoing: tokio::sync::Mutex::default(),
        })
    }

    /// Abandons what an earlier process never answered. It runs before the first Mount.
    pub async fn recover(self: &Arc<Self>, engine: &Engine) -> Result<()> {
        let Ok(mut files) = fs::read_dir(&self.dir).await else {
            return Ok(());
        };
        while let Ok(Some(file)) = files.next_entry().await {
            let Ok(id) = file.file_name().to_string_lossy().parse() else {
                continue;
            };
            let publish = find(engine, &id).await?;
            match publish.and_then(|it| Some(it.operation.asset.as_ref()?.id)) {
                Some(disk) => self.abandon(disk, id),
                None => drop(self.unmark(&id).await),
            }
        }
        Ok(())
    }

    /// Has a publish undone, as soon as the ledger allows.
    pub fn abandon(self: &Arc<Self>, disk: AssetId, id: OperationId) {
        lock(&self.abandoned).insert(id, disk);
        let attempts = self.clone();
        let undo = async move {
            for pause in doubling(Duration::from_millis(100), Duration::from_secs(5)) {
                // After a stop, the next start undoes it.
                let Ok(engine) = attempts.gate.engine() else {
                    return;
                };
                match attempts.undo(&engine, disk).await {
                    Ok(()) => return,
                    Err(failure) if failure.is_outage() => {}
                    Err(failure) => tracing::warn!("cannot undo a failed mount yet: {failure}"),
                }
                sleep(pause).await;
            }
        };
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(undo);
        }
    }

    /// Returns once a disk's abandoned publishes hold nothing. Their teardown goes on.
    pub async fn undo(&self, engine: &Arc<Engine>, disk: AssetId) -> Result<()> {
        let next = || {
            let abandoned = lock(&self.abandoned);
            let mut of_disk = abandoned.iter().filter(|(_, of)| **of == disk);
            of_disk.next().map(|(id, _)| id.clone())
        };
        if next().is_none() {
            return Ok(());
        }
        let _alone = self.undoing.lock().await;
        while let Some(id) = next() {
            undo_publish(engine, &id).await?;
            let _ = self.unmark(&id).await;
            lock(&self.abandoned).remove(&id);
        }
        Ok(())
    }

    fn file(&self, id: &OperationId) -> PathBuf {
        self.dir.join(id.as_str())
    }

    async fn mark(&self, id: &OperationId) -> io::Result<()> {
        match fs::DirBuilder::new().mode(0o700).create(&self.dir).await {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            Ok(()) | Err(_) => fs::write(self.file(id), "").await,
        }
    }

    async fn unmark(&self, id: &OperationId) -> io::Result<()> {
        let file = self.file(id);
        let removed = fs::remove_file(&file).await;
        match removed {
            Err(_) if fs::symlink_metadata(&file).await.is_err() => Ok(()),
            removed => removed,
        }
    }
}

async fn find(engine: &Engine, id: &OperationId) -> Result<Option<OperationView>> {
    let key = Caller::ContainerEngine.key(id.clone());
    if_found(engine.operation(key).await)
}

/// Takes from a hold the one count that this publish added, however often it is called.
async fn undo_publish(engine: &Arc<Engine>, id: &OperationId) -> Result<()> {
    let cancelled = engine.cancel(Caller::ContainerEngine, id.clone()).await;
    match cancelled.map_err(Failure::from) {
        Err(failure) if failure.is(Reason::TooLate) => {}
        Err(failure) if failure.is(Reason::NotFound) => return Ok(()),
        cancelled => return cancelled.map(drop),
    }
    let Some(OperationView { operation, .. }) = find(engine, id).await? else {
        return Ok(());
    };
    // One that has ended in any other way has taken its count back itself.
    let (OperationState::Finished, Some(Request::PublishDisk(publish)), Some(disk)) =
        (operation.state, &operation.request, &operation.asset)
    else {
        return Ok(());
    };
    let Some(view) = if_found(engine.disk(disk.name.clone()).await)? else {
        return Ok(());
    };
    let mut here = (view.publications.iter()).filter(|it| it.member == engine.member());
    if !here.any(|it| it.disk.id == disk.id && it.active().any(|(name, _)| *name == publish.holder))
    {
        return Ok(());
    }
    let request = Request::UnpublishDisk {
        name: disk.name.clone(),
        holder: publish.holder.clone(),
        release: Release::Once,
        member: None,
    };
    let undo_id = format!("{id}-undo").parse()?;
    submit(engine, undo_id, request, Duration::ZERO).await?;
    tracing::info!(disk = %disk.name, holder = %publish.holder, "undid a mount that was never answered");
    Ok(())
}
