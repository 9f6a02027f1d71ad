//! Keeps a volume from being unstaged, detached or deleted under a mount, whatever the records say.
//!
//! A request is checked so that it can be refused at once, and each call is checked again as it
//! is about to leave, which covers work that was pending before the mount was lost.

use std::path::{Path, PathBuf};

use super::{
    Engine,
    recovery::is_lost,
    stray_mounts::{Counting, Subject, on_disk},
};
use crate::{
    model::{
        Asset, AssetKind, AssetName, AssetRef, BackendId, Call, Failure, Intent, Mounted, Outcome,
        Publication, Read, Reason, Request, Result, Stray, Submission, Text, Work, refuse,
    },
    mount_dirs::{self, Note, Table},
    rules::{self, recovery, takeover::UNRECORDED},
};

impl Engine {
    /// Refuses a delete under a stray mount. For a publish or an unpublish, finds the disk's own.
    pub(super) async fn check_mounts(&self, submission: &Submission) -> Result<Option<Stray>> {
        let (name, deletes) = match &submission.request {
            Request::PublishDisk(request) => (&request.name, false),
            Request::UnpublishDisk { name, .. } => (name, false),
            Request::DestroyDisk { name, .. } => (name, true),
            Request::DeleteUntracked(untracked) if untracked.kind == AssetKind::Disk => {
                let subject = Subject {
                    plugin: untracked.plugin.clone(),
                    id: untracked.id.clone(),
                    disk: None,
                    layout: None,
                };
                let dirs = self.mount_dirs().await?;
                return self.refuse_if_mounted(submission, dirs, &subject).await;
            }
            _ => return Ok(None),
        };
        // A publish that cannot look fails in its own time, and an unpublish must stay possible.
        let dirs = match self.mount_dirs().await {
            Err(_) if !deletes => Vec::new(),
            dirs => dirs?,
        };
        if dirs.is_empty() && !(deletes && self.config().cluster.is_some()) {
            return Ok(None);
        }
        let key = Asset::key_of(AssetKind::Disk, name);
        let disk = self.read(move |tx| tx.get::<Asset>(&key)).await?;
        let Some((disk, id)) = disk.and_then(|disk| Some((disk.clone(), disk.backend_id?))) else {
            return Ok(None);
        };
        let subject = Subject {
            plugin: Some(disk.site.plugin),
            id,
            disk: Some(disk.at),
            layout: None,
        };
        if deletes {
            return self.refuse_if_mounted(submission, dirs, &subject).await;
        }
        let mut strays = self
            .strays(dirs, Some(&subject), Counting::Unexplained)
            .await?;
        let config = self.config();
        strays.retain(|stray| subject.has(stray, &config.catalog));
        Ok(strays.into_iter().max_by_key(|stray| stray.targets.len()))
    }

    async fn refuse_if_mounted(
        &self,
        submission: &Submission,
        dirs: Vec<PathBuf>,
        subject: &Subject,
    ) -> Result<Option<Stray>> {
        let here = self
            .mount_in_the_way(dirs, subject, Counting::Unexplained)
            .await?;
        let Some(why) = here.or(self.mount_elsewhere(subject).await?) else {
            return Ok(None);
        };
        let key = submission.key();
        match self.read(move |tx| rules::by_id(tx, &key)).await? {
            Some(_repeat) => Ok(None),
            None => refuse!(Reason::Held, "{why}"),
        }
    }

    async fn mount_in_the_way(
        &self,
        dirs: Vec<PathBuf>,
        subject: &Subject,
        counting: Counting,
    ) -> Result<Option<String>> {
        let (strays, config) = (
            self.strays(dirs, Some(subject), counting).await?,
            self.config(),
        );
        if let Some(Stray { at, .. }) = strays.iter().find(|it| subject.has(it, &config.catalog)) {
            let remedy = match &subject.disk {
                Some(AssetRef { name, .. }) => format!(
                    "`diskward disk publish {name}` takes it over, and if nothing uses it, `diskward disk unpublish {name} --holder {UNRECORDED}` takes it down"
                ),
                None => "`diskward reconcile` says what to do".to_owned(),
            };
            let (id, dir) = (&subject.id, at.dir.display());
            return Ok(Some(format!(
                "volume {id} is mounted under {dir}, and no record explains that; {remedy}"
            )));
        }
        let unknown = strays
            .iter()
            .map(|it| &it.at)
            .find(|it| it.volume.is_none());
        Ok(self.may_be(unknown, subject).await?.map(|at| {
            format!("{at}, and it may be this one; `diskward reconcile` says what to do")
        }))
    }

    async fn mount_elsewhere(&self, subject: &Subject) -> Result<Option<String>> {
        let (config, me) = (self.config(), self.member());
        if config.cluster.is_none() {
            return Ok(None);
        }
        for remains in self.read(|tx| recovery::remains(tx)).await? {
            let is_it = |at: &&Mounted| {
                (at.volume.as_ref()).is_some_and(|it| subject.is(it, &config.catalog))
            };
            let unknown = remains.strays.iter().find(|at| at.volume.is_none());
            if remains.member != me
                && let Some(at) = remains
                    .strays
                    .iter()
                    .find(is_it)
                    .or(self.may_be(unknown, subject).await?)
            {
                return Ok(Some(format!(
                    "{at} on member {}, and no record explains that; `diskward reconcile` there says what to do",
                    remains.member
                )));
            }
        }
        Ok(None)
    }

    /// A disk that we made is mounted under its own id. Any other volume may be an unknown mount's.
    async fn may_be<'a>(
        &self,
        unknown: Option<&'a Mounted>,
        subject: &Subject,
    ) -> Result<Option<&'a Mounted>> {
        let (Some(at), Some(disk)) = (unknown, subject.disk.clone()) else {
            return Ok(unknown);
        };
        let is_its_own = mount_dirs::disk_id(&at.dir) == Some(disk.id);
        let disk = self.read(move |tx| rules::asset(tx, &disk)).await?;
        Ok(unknown.filter(|_| is_its_own || disk.is_none_or(|disk| disk.csi_name.is_none())))
    }

    /// Makes a call unless a mount is in its way, and leaves a note where it mounts.
    pub(super) async fn guarded(
        &self,
        intent: &Intent,
        call: &Call,
        calling: impl Future<Output = Outcome>,
    ) -> Outcome {
        let obstacle = self.obstacle(intent, call).await;
        if let Some(why) = obstacle.unwrap_or_else(|error| Some(error.to_string())) {
            return Err(Failure::NotSent(Text::new(why)));
        }
        let dir = match call {
            Call::Stage { staging: path, .. } | Call::Publish { target: path, .. } => path.parent(),
            _ => None,
        };
        let (Some(dir), Some(disk)) = (dir, &intent.asset) else {
            return calling.await;
        };
        // The inventory still tells whose the directory is.
        let is_new = self.write_note(dir, disk).await.unwrap_or_else(|error| {
            tracing::warn!(disk = %disk.name, "cannot write the note in {}: {error}", dir.display());
            false
        });
        let outcome = calling.await;
        // Such a call is never undone, so what was made for it goes now.
        if is_new && matches!(&outcome, Err(failure) if !failure.class().raises_doubt()) {
            let dir = dir.to_owned();
            let remove = move || {
                mount_dirs::remove_if_unused(&dir);
                Ok(())
            };
            let _ = on_disk(remove).await;
        }
        outcome
    }

    async fn obstacle(&self, intent: &Intent, call: &Call) -> Result<Option<String>> {
        let plugin = &intent.site.plugin;
        let facts = self
            .setup()
            .plugins
            .get(plugin)
            .and_then(|it| it.plugin.facts());
        let subject = |id: &BackendId| Subject {
            plugin: Some(plugin.clone()),
            id: id.clone(),
            layout: facts
                .filter(|_| intent.asset.is_none())
                .and_then(|it| it.quirks().layout),
            disk: match &intent.work {
                Work::Evict(eviction) => Some(eviction.publication.disk.clone()),
                Work::Settle(_) => None,
                _ => intent.asset.clone(),
            },
        };
        match call {
            Call::Unstage { staging, .. } => {
                let dir = staging.parent().unwrap_or(staging).to_owned();
                on_disk(move || {
                    let is_used = !Table::read()?.mounts_in(&dir)?.targets.is_empty();
                    Ok(is_used
                        .then(|| format!("a target is still mounted under {}", dir.display())))
                })
                .await
            }
            // That one is from another node, whose operator has answered for it.
            Call::Detach { id, .. } if !matches!(intent.work, Work::Detach { .. }) => {
                (self.mount_in_the_way(self.mount_dirs().await?, &subject(id), Counting::All)).await
            }
            Call::Delete { kind, id } => {
                if let Some(lost) = self.keeper.lost_with(Some(plugin), *kind, id).await? {
                    return Ok(Some(is_lost(&lost)));
                }
                if *kind == AssetKind::Snapshot {
                    return Ok(None);
                }
                let (dirs, subject) = (self.mount_dirs().await?, subject(id));
                let here = self.mount_in_the_way(dirs, &subject, Counting::All).await?;
                Ok(here.or(self.mount_elsewhere(&subject).await?))
            }
            _ => Ok(None),
        }
    }

    /// Says whether it had to make the directory.
    async fn write_note(&self, dir: &Path, disk: &AssetRef) -> Result<bool> {
        let (disk, me) = (disk.clone(), self.member());
        let read = self.read(move |tx| {
            let publication = tx.get::<Publication>(&Publication::key_of(disk.id, &me))?;
            let entry = rules::asset(tx, &disk)?.map(|it| recovery::entry(tx, it));
            Ok((entry.transpose()?.flatten(), publication))
        });
        let (Some(entry), publication) = read.await? else {
            return Ok(false);
        };
        self.set_owner(dir, &entry.asset);
        let dir = dir.to_owned();
        on_disk(move || Note::new(entry, publication, Note::read(&dir)).write(&dir)).await
    }

    /// Takes an operator's word for which disk an unknown mount is.
    pub async fn identify_mount(&self, dir: PathBuf, name: AssetName, dry_run: bool) -> Result<()> {
        let disk = self.asset_named(AssetKind::Disk, name).await?;
        let mut strays = self.strays_and_disks().await?.into_iter();
        let Some((Stray { at, .. }, _)) = strays.find(|(stray, _)| dir.starts_with(&stray.at.dir))
        else {
            refuse!(
                Reason::NotFound,
                "there is no stray mount under {}; `diskward reconcile` shows those that there are",
                dir.display()
            );
        };
        let id = rules::ready(&disk)?;
        if at.volume.as_ref().is_some_and(|volume| volume.id != *id) {
            refuse!(
                Reason::VolumeMismatch,
                "{at}, and {} holds volume {id}",
                disk.at
            );
        }
        match dry_run {
            true => Ok(()),
            false => self.write_note(&at.dir, &disk.at).await.map(drop),
        }
    }
}
