//! Keeping the schedules: one task for each.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    engine::{Engine, Mode, Notice, crash},
    host::quiesce::{Duty, Quiesced},
    model::{AssetId, Hooks, OperationKey, Result, Schedule, ScheduleName, Selection, Text, Time},
    rules::schedule::{self, Report, ScheduleState, Shot},
};

/// A disk that has gained a label, or that another member has let go of, is noticed by then.
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The disks that a schedule's labels chose, and until when that will do.
type Selected = Option<(Arc<BTreeSet<AssetId>>, Time)>;

impl Engine {
    pub(in crate::engine) async fn keep_schedules(self: Arc<Self>) {
        let mut kept = BTreeSet::new();
        loop {
            let reloaded = self.reloaded.notified();
            for name in self.config().catalog.schedules.keys() {
                if kept.insert(name.clone()) {
                    self.spawn(self.clone().keep_schedule(name.clone()));
                }
            }
            reloaded.await;
        }
    }

    /// It outlives a reload that removes its schedule, since the next may bring that back.
    async fn keep_schedule(self: Arc<Self>, name: ScheduleName) {
        let mut selected = None;
        loop {
            let reloaded = self.reloaded.notified();
            let pause = match self.config().catalog.schedules.get(&name) {
                Some(schedule) => self
                    .run_schedule(&name, schedule, &mut selected)
                    .await
                    .unwrap_or(AFTER_FAILURE),
                None => Duration::MAX,
            };
            tokio::select! {
                () = reloaded => selected = None,
                () = sleep(pause) => {}
            }
        }
    }

    /// Returns how long it is until there may be more to do. Others report a ledger that is away.
    async fn run_schedule(
        self: &Arc<Self>,
        name: &ScheduleName,
        schedule: &Schedule,
        selected: &mut Selected,
    ) -> Result<Duration> {
        let now = self.clock.now();
        let is_costly = matches!(schedule.selection, Selection::Labels(_));
        let (disks, until) = match selected.take().filter(|it| is_costly && now < it.1) {
            Some(still_good) => still_good,
            None => {
                let schedule = schedule.clone();
                (
                    self.read(move |tx| schedule::select(tx, &schedule))
                        .await?
                        .into(),
                    now + LONGEST_PAUSE,
                )
            }
        };
        let (of, how, ids) = (name.clone(), schedule.clone(), disks.clone());
        let plan = self
            .transact(move |tx, env| schedule::plan(tx, env, &of, &how, &ids))
            .await?;
        self.purge_due.notify_one();
        plan.taken
            .into_iter()
            .for_each(|it| self.inventory.changed(it));
        let until = plan.next_round.map_or(until, |at| at.min(until));
        *selected = Some((disks, until));
        if plan.shots.is_empty() {
            return Ok(plan
                .look_again
                .map_or(until, |at| at.min(until))
                .since(self.clock.now()));
        }
        crash::point("claimed");
        let reports = Arc::new(match &schedule.hooks {
            Some(hooks) => self.shoot_quiesced(name, hooks, plan.shots).await,
            None => self.shoot(plan.shots, None).await,
        });
        let record = || {
            let (name, reports) = (name.clone(), reports.clone());
            self.transact(move |tx, env| {
                reports
                    .iter()
                    .try_for_each(|it| schedule::report(tx, env, &name, it))
            })
        };
        self.persist(&format!("schedule {name}"), record).await?;
        Ok(Duration::ZERO)
    }

    /// Submits them all at once and, given a deadline, waits for each to be cut.
    async fn shoot(self: &Arc<Self>, shots: Vec<Shot>, deadline: Option<Instant>) -> Vec<Report> {
        let each = shots.into_iter().map(|shot| {
            let engine = self.clone();
            async move {
                let (key, mut report) = (shot.submission.key(), Report::on(&shot, None));
                let submit = engine.submit(shot.submission, Mode::Wait(Duration::ZERO));
                let taken = match deadline {
                    None => Ok(submit.await.map(drop)),
                    Some(at) => {
                        timeout_at(at, async {
                            submit.await?;
                            engine.wait_until_cut(key).await
                        })
                        .await
                    }
                };
                report.error = match taken {
                    Ok(taken) => taken.err().map(|it| Text::new(it.to_string())),
                    Err(_) => Some(Text::new(
                        "the snapshot had not been cut within the schedule's timeout",
                    )),
                };
                report
            }
        });
        JoinSet::from_iter(each).join_all().await
    }

    /// Or until it has failed. Its upload may take hours more.
    async fn wait_until_cut(self: &Arc<Self>, key: OperationKey) -> Result<()> {
        let mut follower = self.follow(key);
        let mut operation = follower.first().await?.operation;
        while operation.is_pending() && operation.backend_id.is_none() {
            operation = follower.next().await?.operation;
        }
        Ok(())
    }

    async fn shoot_quiesced(
        self: &Arc<Self>,
        name: &ScheduleName,
        hooks: &Hooks,
        shots: Vec<Shot>,
    ) -> Vec<Report> {
        let config = self.config();
        let disks = Vec::from_iter(shots.iter().map(|it| it.disk_name.as_str())).join(" ");
        let env = [
            ("SCHEDULE", name.to_string()),
            ("DISKS", disks),
            ("SOCKET", config.socket.display().to_string()),
        ];
        let duty = Duty {
            hooks: hooks.clone(),
            env: env
                .map(|(key, value)| (format!("DISKWARD_{key}"), value))
                .into(),
        };
        let fail_all = |why: String| {
            Vec::from_iter(shots.iter().map(|it| Report::on(it, Some(Text::new(&why)))))
        };
        let (quiesced, mut reports) = match Quiesced::begin(
            config.quiesce_dir().join(format!("{}.json", name.as_str())),
            duty,
        )
        .await
        {
            Err(error) => return fail_all(error.to_string()),
            Ok((quiesced, Some(why))) => (quiesced, fail_all(why)),
            Ok((quiesced, None)) => {
                let deadline = Instant::now()
                    .checked_add(hooks.timeout)
                    .unwrap_or_else(Instant::now);
                (quiesced, self.shoot(shots, Some(deadline)).await)
            }
        };
        let ran = quiesced.end().await;
        let too_early = ran
            .was_early
            .then(|| Text::new("`after` may have run before the snapshot was cut"));
        for report in &mut reports {
            report.error = report.error.take().or(too_early.clone());
            report.after_error = ran.error.as_ref().map(Text::new);
        }
        reports
    }

    pub async fn schedules(&self) -> Result<Vec<(ScheduleName, Schedule, ScheduleState)>> {
        let (config, now) = (self.config(), self.clock.now());
        if config.catalog.schedules.is_empty() {
            return Ok(Vec::new());
        }
        self.read(move |tx| {
            let each = config.catalog.schedules.iter();
            each.map(|(name, it)| {
                Ok((
                    name.clone(),
                    it.clone(),
                    schedule::state(tx, now, name, it)?,
                ))
            })
            .collect()
        })
        .await
    }

    pub(in crate::engine) async fn failing_schedules(&self) -> Result<Vec<Notice>> {
        let (config, mut notices) = (self.config(), Vec::new());
        for (name, _, state) in self.schedules().await? {
            for it in state.failing {
                // A disk that does not exist has no plugin, and every finding is shown under one.
                let Some(plugin) = it.plugin.as_ref().or(config.plugins.keys().next()) else {
                    continue;
                };
                let detail = format!(
                    "schedule {name} is failing for disk {}: {}",
                    it.disk, it.why
                );
                let repair = format!("diskward events --disk {}", it.disk);
                notices.push(Notice {
                    disk: Some(it.disk),
                    ..Notice::new("schedule_failing", plugin, it.since, detail, &repair)
                });
            }
        }
        Ok(notices)
    }
}
