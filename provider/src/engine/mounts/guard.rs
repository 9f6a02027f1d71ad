//! Keeps a volume from being unstaged, detached or deleted under a mount, whatever the records say.
//!
//! A request is checked so that it can be refused at once, and each call is checked again as it
//! is about to leave, which covers work that was pending before the mount was lost.

use std::path::PathBuf;

use super::{on_disk, owners::Subject, strays::Counting};
use crate::{
    engine::{Engine, is_lost},
    host::{
        Use, Users,
        mount_dirs::{self, Note, Table},
    },
    model::{
        AssetKind, AssetRef, BackendId, Call, Code, Failure, Hold, Intent, Mounted, MoveDisk,
        Naming, Outcome, Part, PluginName, Publication, Read, Reason, Request, Result, Stray,
        Submission, Text, refuse,
    },
    rules::{self, UNRECORDED, spellings, worker::PlannedCall},
};

impl Engine {
    /// Refuses a delete under a stray mount, or a publish beside another member's. For a publish
    /// or an unpublish, finds the disk's own.
    pub(in crate::engine) async fn check_mounts(
        &self,
        submission: &Submission,
    ) -> Result<Option<Stray>> {
        let (name, deletes) = match &submission.request {
            Request::PublishDisk(request) => (&request.name, false),
            Request::UnpublishDisk { name, .. } => (name, false),
            // A mount that no record explains may have a writer, which a copy would miss.
            Request::DestroyDisk { name, .. }
            | Request::RestoreDisk { name, .. }
            | Request::MoveDisk(MoveDisk { name, .. })
            | Request::ExportDisk { name, .. } => (name, true),
            Request::DeleteUntracked(untracked) if untracked.kind == AssetKind::Disk => {
                let subject = Subject {
                    plugin: untracked.plugin.clone(),
                    id: untracked.id.clone(),
                    disk: None,
                    naming: self.naming(untracked.plugin.as_ref()),
                    is_deleted: true,
                };
                return self.refuse_if_mounted(submission, &subject).await;
            }
            _ => return Ok(None),
        };
        let name = name.clone();
        let read = self.read(move |tx| {
            let disk = rules::by_name(tx, AssetKind::Disk, &name)?;
            let naming = disk.as_ref().map(|it| spellings::naming(tx, &it.site));
            Ok(disk.zip(naming.transpose()?))
        });
        let Some((disk, naming)) = read.await? else {
            return self
                .check_directory(submission, None, &[])
                .await
                .map(|()| None);
        };
        let Some(id) = disk.backend_id.clone() else {
            return Ok(None);
        };
        let subject = Subject {
            plugin: Some(disk.site.plugin.clone()),
            id,
            disk: Some(disk.at.clone()),
            naming,
            is_deleted: deletes,
        };
        if deletes {
            return self.refuse_if_mounted(submission, &subject).await;
        }
        // A publish that cannot look fails in its own time, and an unpublish must stay possible.
        let dirs = self.dirs_of(&subject).await.unwrap_or_default();
        let mut strays = self
            .strays(dirs, Some(&subject), Counting::Unexplained)
            .await?;
        let config = self.config();
        strays.retain(|stray| subject.has(stray, &config.catalog));
        self.check_directory(submission, Some(disk.at.id), &strays)
            .await?;
        if let (Request::PublishDisk(request), true) = (&submission.request, strays.is_empty()) {
            let why = self
                .conflict_elsewhere(&subject, &disk, request.read_only)
                .await?;
            return self.refuse_unless_repeated(submission, why).await;
        }
        Ok(strays.into_iter().max_by_key(|stray| stray.targets.len()))
    }

    /// Going by a plugin that is up. `None` stands for any.
    pub(in crate::engine) fn naming(&self, plugin: Option<&PluginName>) -> Naming {
        let setup = self.setup();
        let mut named = (setup.plugins.iter()).filter(|it| plugin.is_none_or(|name| name == it.0));
        Naming(named.find_map(|(_, it)| it.plugin.facts()?.quirks().layout))
    }

    async fn refuse_if_mounted(
        &self,
        submission: &Submission,
        subject: &Subject,
    ) -> Result<Option<Stray>> {
        let dirs = self.mount_dirs().await?;
        let here = self
            .mount_in_the_way(dirs, subject, Counting::Unexplained)
            .await?;
        let why = here.or(self.mount_elsewhere(subject).await?);
        self.refuse_unless_repeated(submission, why).await
    }

    async fn refuse_unless_repeated(
        &self,
        submission: &Submission,
        why: Option<String>,
    ) -> Result<Option<Stray>> {
        let Some(why) = why else {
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
        let strays = self.strays(dirs, Some(subject), counting).await?;
        let config = self.config();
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
        let unknown = (strays.iter().map(|it| &it.at)).find(|it| it.volume.is_none());
        Ok(self.may_be(unknown, subject).await?.map(|at| {
            format!("{at}, and it may be this one; `diskward reconcile` says what to do")
        }))
    }

    /// A disk that we made is mounted under its own id, and one whose mount has been taken over
    /// is accounted for. Any other volume may be an unknown mount's.
    pub(super) async fn may_be<'a>(
        &self,
        unknown: Option<&'a Mounted>,
        subject: &Subject,
    ) -> Result<Option<&'a Mounted>> {
        let (Some(at), Some(disk)) = (unknown, subject.disk.clone()) else {
            return Ok(unknown);
        };
        let (is_its_own, me) = (mount_dirs::disk_id(&at.dir) == Some(disk.id), self.member());
        let is_accounted_for = self.read(move |tx| {
            let here = tx.get::<Publication>(&Publication::key_of(disk.id, &me))?;
            let made_for = here.and_then(|it| mount_dirs::disk_id(&it.dir));
            let is_ours = rules::asset(tx, disk.id)?.is_some_and(|it| it.csi_name.is_some());
            Ok(is_ours || made_for.is_some_and(|id| id != disk.id))
        });
        let is_accounted_for = is_accounted_for.await?;
        Ok(unknown.filter(|_| is_its_own || !is_accounted_for))
    }

    /// Makes a call unless a mount is in its way, and leaves a note where it mounts.
    pub(in crate::engine) async fn guarded(
        &self,
        planned: &PlannedCall,
        calling: impl Future<Output = Outcome>,
    ) -> Outcome {
        let PlannedCall {
            intent,
            subject,
            call,
            noted,
            ..
        } = planned;
        let obstacle = self.obstacle(intent, subject.as_ref(), call).await;
        if let Some(why) = obstacle.unwrap_or_else(|error| Some(error.to_string())) {
            return Err(Failure::NotSent(Text::new(why)));
        }
        let (Some(dir), Some(disk)) = (call.mounts_in(), subject) else {
            return calling.await;
        };
        // The inventory still tells whose the directory is.
        let left = self.leave_note(dir, disk.id, noted.as_deref()).await;
        let is_new = left.unwrap_or_else(|error| {
            let dir = dir.display();
            tracing::warn!(disk = %disk.name, "cannot write the note in {dir}: {error}");
            false
        });
        let outcome = calling.await;
        // Such a call is never undone, so what was made for it goes now.
        let is_void = matches!(
            outcome,
            Err(Failure::NotSent(_) | Failure::Plugin(Code::Unimplemented, _))
        );
        if is_new && is_void {
            let dir = dir.to_owned();
            let remove = move || {
                let _ = std::fs::remove_dir(dir.join(Part::Staging.file_name()));
                mount_dirs::remove_if_unused(&dir);
                Ok(())
            };
            let _ = on_disk(remove).await;
        }
        outcome
    }

    async fn obstacle(
        &self,
        intent: &Intent,
        disk: Option<&AssetRef>,
        call: &Call,
    ) -> Result<Option<String>> {
        let plugin = &intent.site.plugin;
        let subject = |id: &BackendId| Subject {
            plugin: Some(plugin.clone()),
            id: id.clone(),
            naming: self.naming(Some(plugin)),
            is_deleted: matches!(call, Call::Delete { .. }),
            disk: disk.filter(|_| intent.leftover().is_none()).cloned(),
        };
        match call {
            Call::Create(order) => self.why_not_replay(intent, order).await,
            Call::Unpublish { target, .. } if intent.work.is_unpublish() => {
                let (dir, path) = (target.parent().unwrap_or(target), target.clone());
                let needs = move |it: &Publication, hold: &Hold| it.target_path(hold.slot) == path;
                Ok(self.later_holder(intent, dir, needs).await?.map(|holder| {
                    format!("it was published for {holder} after the ledger's copy was taken; `diskward recover` puts that on record")
                }))
            }
            Call::Unstage { id, staging, .. } => {
                let dir = staging.parent().unwrap_or(staging).to_owned();
                // Drivers let go of the device by the volume's id, wherever it is staged.
                let subject = subject(id);
                let mut others = self.dirs_of(&subject).await?;
                others.retain(|other| *other != dir);
                let in_the_way = self.mount_in_the_way(others, &subject, Counting::Unexplained);
                if let Some(why) = in_the_way.await? {
                    return Ok(Some(why));
                }
                on_disk(move || {
                    let mounts = Table::default().mounts_in(&dir, Note::read(&dir).as_ref())?;
                    let is_used = !mounts.targets.is_empty();
                    Ok(is_used
                        .then(|| format!("a target is still mounted under {}", dir.display())))
                })
                .await
            }
            // The node's mounts rest on the attachment under its present id.
            Call::Detach { node_id, .. }
                if intent.loose_attachment().is_some()
                    && self.is_former_node_id(plugin, node_id) =>
            {
                Ok(None)
            }
            // That one is from another node, whose operator has answered for it.
            Call::Detach { id, .. } if !intent.work.is_detach() => {
                let dirs = self.dirs_of(&subject(id)).await?;
                (self.mount_in_the_way(dirs, &subject(id), Counting::All)).await
            }
            Call::Delete { kind, id, .. } => {
                let naming = self.naming(Some(plugin));
                let lost = self.inventory.lost_under(Some(plugin), *kind, id, naming);
                if let Some(lost) = lost.await? {
                    return Ok(Some(is_lost(&lost)));
                }
                if *kind != AssetKind::Disk {
                    return Ok(None);
                }
                let (dirs, subject) = (self.mount_dirs().await?, subject(id));
                let here = self.mount_in_the_way(dirs, &subject, Counting::All).await?;
                let here = here.or(self.user_in_the_way(&subject).await?);
                Ok(here.or(self.mount_elsewhere(&subject).await?))
            }
            _ => Ok(None),
        }
    }

    fn is_former_node_id(&self, plugin: &PluginName, node_id: &str) -> bool {
        let facts = self.setup().plugin(plugin).and_then(|it| it.facts());
        facts.is_some_and(|facts| facts.node.as_ref().is_some_and(|node| node.id != node_id))
    }

    /// A teardown that was forced may have left a user behind, though no mount of ours.
    async fn user_in_the_way(&self, subject: &Subject) -> Result<Option<String>> {
        let mut dirs = self.dirs_of(subject).await?;
        if dirs.is_empty() {
            return Ok(None);
        }
        let left = on_disk(move || {
            dirs.retain(|dir| Note::read(dir).is_some());
            Ok(dirs)
        });
        let dirs = left.await?;
        if dirs.is_empty() {
            return Ok(None);
        }
        let users = match Users::now(self.plugin_pids()).await {
            Ok(users) => users,
            Err(error) => return Ok(Some(error.to_string())),
        };
        on_disk(move || {
            Ok(dirs.iter().find_map(|dir| match users.of_disk(dir) {
                Use::By(user) => Some(format!("the volume is in use by {user}")),
                Use::Unused | Use::Unknown(_) => None,
            }))
        })
        .await
    }
}
