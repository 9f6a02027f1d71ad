//! Each plugin's health and backlog.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::timeout};

use crate::{
    config::PluginConfig,
    engine::{Engine, Notice, Report},
    metrics::{Backlog, Census, ScheduleGauge},
    model::{
        Error, Finding, Intent, KEY, Member, NextAttempt, Pause, PluginName, Read, Result, Site,
        Text, Time,
    },
    plugin::{Down, Health},
    rules,
    support::sync::lock,
};

/// How many failing intents without an operation are named.
const STUCK_SHOWN: usize = 5;
/// A writer that is busy for longer looks at its files when it commits.
const FILE_CHECK: Duration = Duration::from_secs(1);

pub struct PluginStatus {
    pub name: PluginName,
    /// Absent for a plugin that has unfinished work but has left the configuration.
    pub hosting: Option<Hosting>,
    /// `None` if the ledger cannot be read.
    pub load: Option<Load>,
}

pub struct Hosting {
    pub config: Arc<PluginConfig>,
    pub health: Health,
    pub probe: Result<(), Down>,
    pub restarts: u64,
    pub is_stopped: bool,
    pub outdated: Option<Text>,
    pub last_round: Option<Report>,
}

/// What the ledger holds for a plugin.
#[derive(Default)]
pub struct Load {
    pub backlog: Backlog,
    pub oldest_pending_at: Option<Time>,
    pub paused: Option<Text>,
    /// Failing work that no operation shows.
    pub stuck: Vec<String>,
}

impl Engine {
    /// Probes every plugin, and says whether the ledger is sound.
    pub async fn status(&self) -> (Vec<PluginStatus>, Result<()>) {
        let mut probes = JoinSet::new();
        for hosted in self.setup().plugins.values().cloned() {
            probes.spawn(async move {
                let plugin = &hosted.plugin;
                let probe = plugin.probe().await;
                let health = plugin.health().borrow().clone();
                let last_round = lock(&hosted.last_round).clone();
                let hosting = Hosting {
                    config: plugin.config(),
                    health,
                    probe,
                    restarts: plugin.restarts(),
                    is_stopped: plugin.is_halted(),
                    outdated: plugin.outdated(),
                    last_round,
                };
                (hosted.site.plugin.clone(), hosting)
            });
        }
        let (loads, sound, probed) =
            tokio::join!(self.loads(), self.check_ledger(), probes.join_all());
        let readable = (loads.as_ref().map(drop).map_err(Clone::clone)).and(sound);
        let is_known = loads.is_ok();
        let mut loads = loads.unwrap_or_default();
        let mut plugins = Vec::new();
        for (name, hosting) in probed {
            plugins.push(PluginStatus {
                load: is_known.then(|| loads.remove(&name).unwrap_or_default()),
                name,
                hosting: Some(hosting),
            });
        }
        loads.retain(|_, load| load.backlog.pending + load.backlog.leftovers > 0);
        plugins.extend(loads.into_iter().map(|(name, load)| PluginStatus {
            name,
            hosting: None,
            load: Some(load),
        }));
        plugins.sort_by(|a, b| a.name.cmp(&b.name));
        (plugins, readable)
    }

    /// Finds what would make a write fail, though none has been tried. A member's lease shows it.
    async fn check_ledger(&self) -> Result<()> {
        if self.config().cluster.is_some() {
            return Ok(());
        }
        let _ = timeout(FILE_CHECK, self.ledger.check_files()).await;
        if let Some(damage) = self.ledger.store().damage() {
            return Err(Error::Store(damage));
        }
        let me = self.me();
        match self.read(move |tx| rules::is_live(tx, &me)).await? {
            true => Ok(()),
            false => Err(Error::Store(Text::new(
                "it no longer names this process as its user, so another has taken it over or replaced it; make sure that only one sidecar runs, and restart it",
            ))),
        }
    }

    /// Gauges are read from the ledger at each scrape, so they cost nothing in between.
    pub async fn refresh_metrics(&self) -> Census {
        let setup = self.setup();
        let refresh = async {
            let mut loads = self.loads().await?;
            for name in setup.plugins.keys() {
                self.metrics
                    .set_backlog(name, loads.remove(name).unwrap_or_default().backlog);
            }
            self.roster().await
        };
        let members = refresh
            .await
            .inspect_err(|error| tracing::warn!("the backlog metrics are stale: {error}"));
        let mut disks = self.gauges.all();
        disks.retain(|it| setup.plugins.contains_key(&it.plugin));
        let schedules = self.schedules().await.unwrap_or_default().into_iter();
        let schedules = schedules.map(|(name, _, it)| ScheduleGauge {
            name,
            failing: it.failing.len() as u64,
            taken_at: it.taken_at,
        });
        Census {
            schedules: schedules.collect(),
            is_ledger_usable: members.is_ok() && self.ledger_fault().is_none(),
            members: members.unwrap_or_default(),
            disks,
            most_disks: setup
                .config
                .catalog
                .limits
                .disk_metrics
                .try_into()
                .unwrap_or(usize::MAX),
        }
    }

    /// The members that have not been removed.
    pub async fn roster(&self) -> Result<Vec<Member>> {
        let mut members = self.read(|tx| tx.all::<Member>(KEY, "")).await?;
        members.retain(|it| !it.removed);
        Ok(members)
    }

    async fn loads(&self) -> Result<BTreeMap<PluginName, Load>> {
        let (now, me) = (self.clock.now(), self.member());
        let notices = self.notices().await?;
        self.read(move |tx| {
            let mut loads = BTreeMap::<PluginName, Load>::new();
            for notice in notices {
                let load = loads.entry(notice.plugin).or_default();
                *load.backlog.findings.entry(notice.kind).or_default() += 1;
                if let (Notice::BROKEN_MOUNT | Notice::STUCK, Some(disk)) =
                    (notice.kind, notice.disk)
                    && load.stuck.len() < STUCK_SHOWN
                {
                    load.stuck.push(format!("disk {disk}: {}", notice.detail));
                }
            }
            // Another member's node-scoped plugin is not the one of that name here.
            let here = |site: &Site| site.member.as_ref().is_none_or(|member| *member == me);
            tx.each(KEY, "", |intent: Intent| {
                if here(&intent.site) {
                    let load = loads.entry(intent.site.plugin.clone()).or_default();
                    load.count(tx, &intent, now);
                }
                Ok(())
            })?;
            tx.each(KEY, "", |finding: Finding| {
                if here(&finding.object.site) {
                    let load = loads.entry(finding.object.site.plugin).or_default();
                    let kind = (&finding.difference).into();
                    *load.backlog.findings.entry(kind).or_default() += 1;
                }
                Ok(())
            })?;
            for pause in tx.all::<Pause>(KEY, "")? {
                if here(&pause.site) {
                    let load = loads.entry(pause.site.plugin).or_default();
                    (load.paused, load.backlog.is_paused) = (Some(pause.why), true);
                }
            }
            Ok(loads)
        })
        .await
    }
}

impl Load {
    fn count(&mut self, tx: &impl Read, intent: &Intent, now: Time) {
        if intent.reported_leftover(now).is_some() {
            self.backlog.leftovers += 1;
            self.backlog.parked += u64::from(intent.progress.next_attempt == NextAttempt::Parked);
        }
        if !intent.is_pending() {
            return;
        }
        self.backlog.pending += 1;
        let oldest = (intent.created_at).min(self.oldest_pending_at.unwrap_or(intent.created_at));
        self.oldest_pending_at = Some(oldest);
        self.backlog.oldest_pending = now.since(oldest);
        let progress = &intent.progress;
        let waiting = (progress.waits_for.as_ref()).map(|what| format!("waits for {what}"));
        let trouble = waiting.or(progress.last_error.as_ref().map(Text::to_string));
        if let (None, Some(trouble)) = (&intent.operation, trouble)
            && let Some(asset) = rules::subject(tx, intent)
            && self.stuck.len() < STUCK_SHOWN
        {
            let prefix = format!("{asset}: ");
            if !self.stuck.iter().any(|it| it.starts_with(&prefix)) {
                self.stuck.push(format!("{prefix}{trouble}"));
            }
        }
    }
}
