//! How full and how well the disks on this node are, and what is done about it.
//!
//! Every check of a mount takes a reading. Disks that cannot wait for the next check are *watched*
//! in between: those that grow by themselves, that a command holds, or that are unwell.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::start_checks;
use crate::{
    engine::{DiskView, Engine, Mode},
    host::{self, process},
    metrics::DiskGauge,
    model::{
        Asset, AssetId, AssetState, Caller, Condition, Error, Flaw, Form, MountReport, Operation,
        OperationId, Part, PluginName, Publication, Reading, Release, Request, Submission, Text,
        TroubleKind, VolumeHealth,
    },
    rules::health::{self, Checkup},
    support::sync::lock,
};

const WATCH_EVERY: Duration = Duration::from_secs(5);
/// Added to that, so that watching many disks takes a bounded share of the time.
const FOR_EACH_WATCHED: Duration = Duration::from_millis(200);
/// After this, a list shows the last reading of a disk that has not answered.
const LIST_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Gauges {
    latest: Mutex<BTreeMap<AssetId, (DiskGauge, Reading)>>,
    watched: Mutex<BTreeSet<AssetId>>,
}

impl Gauges {
    pub(super) fn keep_only(&self, plugin: &PluginName, disks: BTreeSet<AssetId>) {
        lock(&self.latest).retain(|id, (it, _)| it.plugin != *plugin || disks.contains(id));
    }

    pub fn all(&self) -> Vec<DiskGauge> {
        lock(&self.latest).values().map(|it| it.0.clone()).collect()
    }

    /// Has a disk read soon, if an operation has changed how it is mounted.
    pub fn notice(&self, ended: &Operation) {
        use Request::{ExpandDisk, PublishDisk, UnpublishDisk};
        if let (Some(PublishDisk(_) | UnpublishDisk { .. } | ExpandDisk { .. }), Some(disk)) =
            (&ended.request, &ended.asset)
        {
            lock(&self.watched).insert(disk.id);
        }
    }
}

impl Engine {
    pub(in crate::engine) async fn watch_disks(self: Arc<Self>) {
        loop {
            let count = u32::try_from(lock(&self.gauges.watched).len()).unwrap_or(u32::MAX);
            let pause = WATCH_EVERY + FOR_EACH_WATCHED * count;
            sleep(pause.min(self.config().reconcile_interval.max(WATCH_EVERY))).await;
            let watched = std::mem::take(&mut *lock(&self.gauges.watched));
            let looks = watched.into_iter().map(|id| self.clone().watch(id));
            start_checks(looks).await.1.detach_all();
        }
    }

    async fn watch(self: Arc<Self>, id: AssetId) {
        match self.here(id).await {
            Ok(Some((disk, here))) => {
                let report = self.look_at(&disk, &here).await;
                self.tend(disk, &here, &report).await;
            }
            Ok(None) => drop(lock(&self.gauges.latest).remove(&id)),
            Err(_) => drop(lock(&self.gauges.watched).insert(id)),
        }
    }

    /// Takes a reading, unless the report shows that there is no mount to take it from.
    async fn measure(
        &self,
        disk: &Asset,
        here: &Publication,
        report: &MountReport,
    ) -> Option<Reading> {
        let mut answering = report.parts.iter().filter_map(|it| match it {
            (
                Part::Target(slot),
                Condition::Sound | Condition::Bare | Condition::Flawed(Flaw::Altered),
            ) => Some(*slot),
            _ => None,
        });
        let plugin = self.setup().plugin(&disk.site.plugin).cloned();
        let mut reading = None;
        if let (Some(slot), Some(plugin), Some(id)) = (answering.next(), plugin, &disk.backend_id) {
            let (target, staging) = (here.target_path(slot), here.staged_at());
            let reading = reading.insert(plugin.reading(id, &target, staging.as_deref()).await);
            // Only the driver knows a volume's share of a file system, so its figures come first.
            reading.space = match (&disk.spec.access.form, reading.space) {
                (Form::Block, _) => None,
                (Form::Mount { .. }, None) => host::space(&here.dir, slot).await,
                (Form::Mount { .. }, space) => space,
            };
        }

        let is_abnormal = match reading.as_ref().map(|it| &it.health) {
            Some(VolumeHealth::Normal) => false,
            Some(VolumeHealth::Abnormal(_)) => true,
            Some(VolumeHealth::Unknown(_)) | None => {
                here.troubles.contains_key(&TroubleKind::Abnormal)
            }
        };
        let is_broken = here.active().any(|(_, hold)| here.fault_of(hold).is_some())
            || report
                .parts
                .values()
                .any(|it| matches!(it, Condition::Flawed(_)))
            || !report.flawed_binds.is_empty();
        let kept = reading.clone().unwrap_or_default();
        let gauge = DiskGauge {
            name: disk.at.name.clone(),
            plugin: disk.site.plugin.clone(),
            space: kept.space,
            is_healthy: !is_abnormal && !is_broken && disk.state != AssetState::Missing,
        };
        if !gauge.is_healthy || reading.is_none() {
            lock(&self.gauges.watched).insert(disk.at.id);
        }
        lock(&self.gauges.latest).insert(disk.at.id, (gauge, kept));
        reading
    }

    /// Takes a reading, and acts on it.
    pub(super) async fn tend(
        self: &Arc<Self>,
        disk: Asset,
        here: &Publication,
        report: &MountReport,
    ) {
        let (config, id) = (self.config(), disk.at.id);
        let has_command = here.active().any(|(_, it)| it.terms.process.is_some());
        if has_command || config.catalog.auto_expand(&disk.site, &disk.spec).is_some() {
            lock(&self.gauges.watched).insert(id);
        }
        self.release_ended_commands(&disk, here).await;
        let Some(reading) = self.measure(&disk, here, report).await else {
            return;
        };
        let is_shared = config.cluster.is_some();
        let seen = Checkup {
            disk,
            reading,
            is_shared,
        };
        if !seen.is_news(&config.catalog, here) {
            return;
        }
        let due = self.transact(move |tx, env| health::record(tx, env, &seen));
        if let Ok(Some(expansion)) = due.await
            && let Err(Error::Refused(why)) = self.submit_own(expansion).await
            && why.reason.retry_after().is_none()
        {
            let _ = self
                .transact(move |tx, env| health::refused(tx, env, id, &why.message))
                .await;
        }
    }

    /// `disk run` does this itself, unless it was killed.
    async fn release_ended_commands(self: &Arc<Self>, disk: &Asset, here: &Publication) {
        for (holder, hold) in here.active() {
            if hold.terms.process.is_some_and(process::has_exited) {
                let request = Request::UnpublishDisk {
                    name: disk.at.name.clone(),
                    holder: holder.clone(),
                    release: Release::All,
                    member: None,
                };
                let submission = Submission {
                    caller: Caller::Operator,
                    id: OperationId::generated(Uuid::new_v4()),
                    request,
                    requested_by: Text::new("diskward"),
                };
                if let Err(error) = self.submit_own(submission).await {
                    tracing::warn!(disk = %disk.at.name, "cannot release {holder}, whose command has ended: {error}");
                }
            }
        }
    }

    async fn submit_own(self: &Arc<Self>, submission: Submission) -> Result<(), Error> {
        let accepted = Box::pin(self.submit(submission, Mode::Wait(Duration::ZERO)));
        accepted.await.map(drop)
    }

    /// A reading of each disk that is published: a new one if it is here, or else its member's last.
    /// `is_patient` waits for mounts and plugins that are slow.
    pub async fn readings(
        self: &Arc<Self>,
        disks: &[DiskView],
        is_patient: bool,
    ) -> Vec<Option<Reading>> {
        let me = self.member();
        let here = |view: &DiskView| view.publications.iter().find(|it| it.member == me).cloned();
        let look = |view: &DiskView| {
            let (engine, disk, here) = (self.clone(), view.disk.clone(), here(view)?);
            Some(async move {
                let report = engine.look_at(&disk, &here).await;
                engine.measure(&disk, &here, &report).await;
            })
        };
        let looks = Vec::from_iter(disks.iter().filter_map(look));
        // A task, so that a reading which comes late is there for the next list.
        let all = tokio::spawn(async { start_checks(looks).await.1.join_all().await });
        let _ = timeout(
            if is_patient {
                Duration::MAX
            } else {
                LIST_PATIENCE
            },
            all,
        )
        .await;

        let latest = lock(&self.gauges.latest);
        let reading = |view: &DiskView| match here(view) {
            Some(_) => latest.get(&view.disk.at.id).map(|it| it.1.clone()),
            None => view.publications.first().map(Publication::last_reading),
        };
        let readings = disks.iter().map(reading);
        readings
            .map(|it| it.filter(|it| *it != Reading::default()))
            .collect()
    }
}
