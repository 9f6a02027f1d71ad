//! Checking the mounts that this node holds: regularly, and whenever a path is to be shown.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::task::JoinSet;

use super::{on_disk, start_checks};
use crate::{
    engine::{Engine, Hosted},
    host::{self, Driver, mount_dirs::Note},
    model::{
        Asset, AssetId, AssetKind, AssetName, Condition, Hold, HolderName, Intent, KeyPart,
        MountQuery, MountReport, Part, PluginName, Publication, Read, Reason, Request, Result,
        StepState, Submission, Text, refuse,
    },
    rules::{self, mounts, worker::PlannedInspection},
};

/// So that a finding goes soon after a mount has come back by itself.
const WHILE_FLAWED: Duration = Duration::from_secs(30);

impl Engine {
    pub(in crate::engine) fn must_mount(&self, plugin: &PluginName) -> bool {
        self.setup()
            .plugin(plugin)
            .is_none_or(|it| it.config().verify_mounts)
    }

    pub(super) fn driver(&self, name: &PluginName) -> Driver {
        let setup = self.setup();
        let plugin = setup.plugin(name);
        Driver {
            must_mount: self.must_mount(name),
            pids: self.plugin_pids(),
            takes_mount_group: plugin.is_some_and(|it| it.takes_mount_group()),
        }
    }

    pub fn plugin_pids(&self) -> Vec<u32> {
        let setup = self.setup();
        let plugins = setup.plugins.values();
        plugins.flat_map(|hosted| hosted.plugin.pids()).collect()
    }

    /// Inspects the mounts of a disk for the work that is at the head of its queue.
    pub(in crate::engine) async fn inspect(&self, planned: PlannedInspection) -> MountReport {
        let PlannedInspection {
            intent,
            query,
            noted,
        } = planned;
        if let Some(disk) = &intent.asset {
            self.refresh_note(disk.id, noted.as_deref()).await;
        } else {
            // An eviction: its holders have lost the disk.
            let dir = query.dir.clone();
            let _ = on_disk(move || Note::drop_holders(&dir)).await;
        }
        let driver = self.driver(&intent.site.plugin);
        match self.in_the_way_of_unbinding(&intent, &query).await {
            None => host::inspect_and_clear(query, &driver, intent.work.is_publish()).await,
            user => MountReport {
                user,
                ..host::inspect(query, &driver).await
            },
        }
    }

    /// An unpublish takes down holders' directories ahead of its call, and so ahead of its guard.
    async fn in_the_way_of_unbinding(&self, intent: &Intent, query: &MountQuery) -> Option<Text> {
        let mut going = query.binds.clone();
        going.retain(|at, _| query.removes(at));
        if going.is_empty() || !intent.work.is_unpublish() {
            return None;
        }
        let needs = move |_: &Publication, hold: &Hold| {
            (hold.terms.at.as_ref()).is_some_and(|at| going.get(at) == Some(&hold.slot))
        };
        Some(Text::new(
            match self.later_holder(intent, &query.dir, needs).await {
                Ok(holder) => format!(
                    "{} (which came after the ledger's copy was taken; `diskward recover` puts that on record)",
                    holder?
                ),
                Err(error) => format!("a possible holder (the check for holders failed: {error})"),
            },
        ))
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

    /// What this node has of a plugin's disks.
    async fn publications_of(&self, plugin: &PluginName) -> Result<Vec<(Asset, Publication)>> {
        let (prefix, name) = (self.member().prefix(), plugin.clone());
        self.read(move |tx| {
            let mut held = Vec::new();
            for publication in tx.all::<Publication>(Publication::BY_MEMBER, &prefix)? {
                let disk = rules::asset(tx, publication.disk.id)?;
                held.extend(
                    disk.filter(|it| it.site.plugin == name)
                        .map(|it| (it, publication)),
                );
            }
            Ok(held)
        })
        .await
    }

    /// Says whether any was flawed. The ledger's faults are reported where they are met.
    pub(in crate::engine) async fn check_mounts_of(self: &Arc<Self>, plugin: &PluginName) -> bool {
        let Ok(held) = self.publications_of(plugin).await else {
            return false;
        };
        self.gauges
            .keep_only(plugin, held.iter().map(|(disk, _)| disk.at.id).collect());
        let check = |(disk, here): (Asset, Publication)| {
            let engine = self.clone();
            async move {
                let report = engine.look_at(&disk, &here).await;
                let is_flawed = engine.record_flaws(&disk, &here, &report).await;
                engine.tend(disk, &here, &report).await;
                is_flawed
            }
        };
        let (done, rest) = start_checks(held.into_iter().map(check)).await;
        rest.join_all().await.contains(&true) || done.contains(&true)
    }

    /// Looks at the paths that holders have. The others are being brought up or taken down, and a
    /// probe would keep them busy.
    pub(super) async fn look_at(&self, disk: &Asset, here: &Publication) -> MountReport {
        let mut query = here.query(None);
        let held: Vec<_> = here
            .active()
            .map(|(_, hold)| Part::Target(hold.slot))
            .collect();
        (query.parts).retain(|part, it| it.mark == StepState::Up && held.contains(part));
        let is_shown = |at: &Path| {
            here.active()
                .any(|(name, _)| here.path_for(name).as_deref() == Some(at))
        };
        query.binds.retain(|at, _| is_shown(at.path()));
        host::inspect(query, &self.driver(&disk.site.plugin)).await
    }

    /// Has a mount that is flawed withdrawn and repaired. Says whether the record may have changed.
    async fn record_flaws(
        &self,
        disk: &Asset,
        publication: &Publication,
        report: &MountReport,
    ) -> bool {
        if !mounts::is_news(publication, report) {
            return false;
        }
        let of_parts = report
            .parts
            .iter()
            .filter_map(|(part, condition)| match condition {
                Condition::Flawed(flaw) => Some((publication.dir.join(part.file_name()), *flaw)),
                Condition::Sound | Condition::Bare => None,
            });
        let of_binds = report
            .flawed_binds
            .iter()
            .map(|(at, flaw)| (at.path().to_owned(), *flaw));
        for (path, flaw) in of_parts.chain(of_binds) {
            tracing::warn!(disk = %disk.at.name, "{} {flaw}", path.display());
        }
        let report = report.clone();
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
        let report = self.look_at(&disk, &here).await;
        Ok(self.record_flaws(&disk, &here, &report).await)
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
        let names = match &submission.request {
            Request::CreateSnapshot { disk, .. }
            | Request::ExportDisk {
                name: disk,
                is_live: false,
                ..
            } => vec![disk],
            Request::CreateGroupSnapshot { disks, .. } => disks.iter().collect(),
            Request::CreateDisk(it) | Request::CreateScratchDisk(it) => match &it.source {
                Some((AssetKind::Disk, name)) => vec![name],
                Some(_) | None => return Ok(()),
            },
            _ => return Ok(()),
        };
        for name in names {
            self.flush_disk(name, submission).await?;
        }
        Ok(())
    }

    async fn flush_disk(&self, name: &AssetName, submission: &Submission) -> Result<()> {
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
        let each = self.publications_of(plugin).await.into_iter().flatten();
        let flushes = JoinSet::from_iter(each.map(|(_, it)| async move { flush(&it).await }));
        flushes.join_all().await;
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
