//! Checking the mounts that this node holds: regularly, and whenever a path is to be shown.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::task::JoinSet;

use super::on_disk;
use crate::{
    engine::{Engine, Hosted, Notice},
    host::{self, Driver, mount_dirs::Note},
    model::{
        Asset, AssetId, AssetKind, Condition, Flaw, HolderName, Intent, KeyPart, MountQuery,
        MountReport, Part, PluginName, Publication, Read, Reason, Request, Result, Slot, StepState,
        Submission, refuse,
    },
    rules::{self, mounts},
};

/// A mount that hangs keeps its place for five seconds.
const CHECKS_AT_ONCE: usize = 64;
/// So that a finding goes soon after a mount has come back by itself.
const WHILE_FLAWED: Duration = Duration::from_secs(30);

impl Engine {
    fn driver(&self, plugin: &PluginName) -> Driver {
        let setup = self.setup();
        let plugin = setup.plugin(plugin);
        Driver {
            must_mount: plugin.is_none_or(|it| it.config().verify_mounts),
            pids: self.plugin_pids(),
        }
    }

    pub fn plugin_pids(&self) -> Vec<u32> {
        let setup = self.setup();
        let plugins = setup.plugins.values();
        plugins.flat_map(|hosted| hosted.plugin.pids()).collect()
    }

    /// Inspects the mounts of a disk for the work that is at the head of its queue.
    pub(in crate::engine) async fn inspect(
        &self,
        intent: &Intent,
        query: MountQuery,
    ) -> MountReport {
        if let Some(disk) = &intent.asset {
            self.refresh_note(disk.id).await;
        } else {
            // An eviction: its holders have lost the disk.
            let dir = query.dir.clone();
            let _ = on_disk(move || Note::drop_holders(&dir)).await;
        }
        let is_repair = intent.work.is_publish();
        host::inspect_and_clear(query, &self.driver(&intent.site.plugin), is_repair).await
    }

    /// A round follows every connection, since a plugin that has restarted may have taken its
    /// mounts with it, and every interval. No listing delays it.
    pub(in crate::engine) async fn check_mounts_regularly(self: &Arc<Self>, hosted: &Hosted) {
        let mut health = hosted.plugin.health();
        loop {
            self.guard.held().await;
            let was_up = health.borrow_and_update().facts.is_ok();
            let reloaded = self.reloaded.notified();
            let interval = match self.check_mounts_of(&hosted.site.plugin).await {
                true => self.config().reconcile_interval.min(WHILE_FLAWED),
                false => self.config().reconcile_interval,
            };
            let changed = health.wait_for(|it| it.facts.is_ok() != was_up);
            let changed = async { drop(changed.await) };
            tokio::select! {
                () = tokio::time::sleep(interval) => {}
                () = changed => {}
                () = reloaded => {}
            }
        }
    }

    /// What this node has of a plugin's disks. The ledger's faults are reported where they are met.
    async fn publications_of(&self, plugin: &PluginName) -> Vec<Publication> {
        let (prefix, name) = (self.member().prefix(), plugin.clone());
        let held = self.read(move |tx| {
            let mut held = Vec::new();
            for publication in tx.all::<Publication>(Publication::BY_MEMBER, &prefix)? {
                let disk = rules::asset(tx, publication.disk.id)?;
                if disk.is_some_and(|it| it.site.plugin == name) {
                    held.push(publication);
                }
            }
            Ok(held)
        });
        held.await.unwrap_or_default()
    }

    /// Says whether any was flawed.
    pub(in crate::engine) async fn check_mounts_of(self: &Arc<Self>, plugin: &PluginName) -> bool {
        let (mut checks, mut is_flawed) = (JoinSet::new(), false);
        for publication in self.publications_of(plugin).await {
            if checks.len() >= CHECKS_AT_ONCE {
                is_flawed |= matches!(checks.join_next().await, Some(Ok(true)));
            }
            let (engine, plugin) = (self.clone(), plugin.clone());
            checks.spawn(async move { engine.check_mount(&plugin, &publication).await });
        }
        checks.join_all().await.contains(&true) || is_flawed
    }

    /// Has a mount that is flawed withdrawn and repaired. Says whether the record may have changed.
    async fn check_mount(&self, plugin: &PluginName, publication: &Publication) -> bool {
        // The others are being brought up or taken down, and a probe would keep them busy.
        let mut query = publication.query(None);
        let held = publication.active().map(|(_, hold)| hold.slot);
        let held: Vec<_> = held.map(Part::Target).collect();
        (query.parts).retain(|part, it| it.mark == StepState::Up && held.contains(part));
        let report = host::inspect(query, &self.driver(plugin)).await;
        if !mounts::is_news(publication, &report) {
            return false;
        }
        for (part, condition) in &report.parts {
            if let Condition::Flawed(flaw) = condition {
                let path = publication.dir.join(part.file_name());
                let disk = self.name_of(publication.disk).await;
                tracing::warn!(%disk, "{} {flaw}", path.display());
            }
        }
        let (disk, dir) = (publication.disk.id, publication.dir.clone());
        let is_cleared = on_disk(move || dir.try_exists()).await.is_ok_and(|it| !it);
        let reported =
            self.transact(move |tx, env| mounts::record(tx, env, disk, &report, is_cleared));
        reported.await.is_ok()
    }

    /// Checks a disk's paths on this node before they are shown.
    pub async fn check_paths(&self, disk: AssetId) -> Result<bool> {
        let Some((disk, here)) = self.here(disk).await? else {
            return Ok(false);
        };
        Ok(self.check_mount(&disk.site.plugin, &here).await)
    }

    pub(super) async fn here(&self, disk: AssetId) -> Result<Option<(Asset, Publication)>> {
        let me = self.member();
        self.read(move |tx| {
            let here = tx.get::<Publication>(&Publication::key_of(disk, &me))?;
            Ok(rules::asset(tx, disk)?.zip(here))
        })
        .await
    }

    /// The unpublish that a holder has called off may have lifted the seal for its call.
    pub(in crate::engine) async fn seal_again(&self, disk: AssetId, holder: &HolderName) {
        if let Ok(Some((disk, here))) = self.here(disk).await
            && let Some((_, hold)) = here.active().find(|(name, _)| *name == holder)
            && self.driver(&disk.site.plugin).must_mount
        {
            host::seal::apply(&here.target_path(hold.slot)).await;
        }
    }

    /// A snapshot or a clone must hold what was written on this node before it was asked for.
    pub(in crate::engine) async fn flush_source(&self, submission: &Submission) -> Result<()> {
        let name = match &submission.request {
            Request::CreateSnapshot { disk, .. } => disk,
            Request::CreateDisk(it) | Request::CreateScratchDisk(it) => match &it.source {
                Some((AssetKind::Disk, name)) => name,
                Some(_) | None => return Ok(()),
            },
            _ => return Ok(()),
        };
        let (source, id, me) = (name.clone(), submission.key(), self.member());
        let here = self.read(
            move |tx| match rules::by_name(tx, AssetKind::Disk, &source)? {
                Some(disk) if rules::by_id(tx, &id)?.is_none() => {
                    tx.get::<Publication>(&Publication::key_of(disk.at.id, &me))
                }
                Some(_) | None => Ok(None),
            },
        );
        let Some(here) = here.await? else {
            return Ok(());
        };
        if let Some((path, error)) = flush(&here).await? {
            refuse!(
                Reason::WrongState,
                "disk {name} cannot be flushed at {} ({error}), so a copy could lack what was written; try again, or unpublish it first",
                path.display()
            );
        }
        Ok(())
    }

    /// Before their server is ended. One that fails may be the reason for that, so it is no obstacle.
    pub(in crate::engine) async fn flush_mounts_of(&self, plugin: &PluginName) {
        let each = self.publications_of(plugin).await.into_iter();
        let flushes = JoinSet::from_iter(each.map(|it| async move { flush(&it).await }));
        flushes.join_all().await;
    }

    /// A finding for each held path that is not sound.
    pub(in crate::engine) async fn broken_mounts(&self) -> Result<Vec<Notice>> {
        let prefix = self.member().prefix();
        self.read(move |tx| {
            let mut notices = Vec::new();
            for here in tx.all::<Publication>(Publication::BY_MEMBER, &prefix)? {
                let is_held = |slot: Slot| here.active().any(|(_, hold)| hold.slot == slot);
                for (&slot, target) in &here.targets {
                    if let Some(fault) = target.fault.filter(|_| is_held(slot))
                        && let Some(disk) = rules::asset(tx, here.disk.id)?
                    {
                        let (detail, repair) = advice(tx, &here, slot, fault.flaw)?;
                        notices.push(Notice {
                            kind: Notice::BROKEN_MOUNT,
                            plugin: disk.site.plugin,
                            disk: Some(disk.at.name),
                            volume_id: disk.backend_id,
                            since: fault.since,
                            detail,
                            repair,
                        });
                    }
                }
            }
            Ok(notices)
        })
        .await
    }
}

/// Returns the first path that could not be flushed, and why.
async fn flush(here: &Publication) -> Result<Option<(PathBuf, String)>> {
    let writable = here.targets.iter().filter(|(_, it)| !it.read_only);
    let targets = writable.map(|(slot, _)| here.target_path(*slot));
    for path in targets.chain([here.staging_path()]) {
        if let Some(path) = on_disk(move || host::mount_in(&path)).await?
            && let Err(error) = host::flush(&path).await
        {
            return Ok(Some((path, error.to_string())));
        }
    }
    Ok(None)
}

fn advice(tx: &impl Read, here: &Publication, slot: Slot, flaw: Flaw) -> Result<(String, String)> {
    let what = format!("the path {} {flaw}", here.target_path(slot).display());
    let head = rules::queue::head(tx, here.disk.id)?;
    let is_under_way = head.is_some();
    let progress = head.map(|it| it.progress).unwrap_or_default();
    let detail = match (flaw, progress.waits_for, progress.last_error) {
        (Flaw::Hung, ..) => {
            format!("{what}; it may come back, so it is left alone: see to its server")
        }
        _ if !is_under_way => {
            format!("{what}; publish it again, or unpublish a holder that has left")
        }
        (_, Some(user), _) => format!("{what}, and its repair waits for {user}"),
        (_, _, Some(error)) => format!("{what}, and its repair is failing: {error}"),
        (_, None, None) => format!("{what}, and is mounted again as soon as its plugin allows"),
    };
    let holder = here.active().find(|(_, hold)| hold.slot == slot);
    let holder = holder.map_or("HOLDER", |(name, _)| name.as_str());
    let is_read_only = here.is_read_only(slot);
    let flag = if is_read_only { " --read-only" } else { "" };
    let name = rules::name(tx, here.disk).name;
    let repair = format!("diskward disk publish {name} --holder {holder}{flag}");
    Ok((detail, repair))
}
