//! How a schedule is doing, for people and for alerts.

use std::time::Duration;

use super::attempts;
use crate::{
    model::{
        Asset, AssetKind, AssetName, KEY, PluginName, Read, Result, Round, Schedule, ScheduleName,
        Selection, Setback, Standing, Time,
    },
    rules::core::lookup,
};

/// So many failures in a row are no passing fault.
const FAILURES: u32 = 3;
/// Nor is a snapshot that has not been cut by this time.
const PATIENCE: Duration = Duration::from_hours(1);

pub struct ScheduleState {
    pub next_round: Option<Time>,
    pub disks: u64,
    /// Every disk that has been taken has a snapshot from then, or a later one.
    pub taken_at: Option<Time>,
    pub failing: Vec<Failing>,
    /// For the other disks whose last attempt failed.
    pub retrying: Vec<(AssetName, Setback)>,
}

pub struct Failing {
    pub disk: AssetName,
    pub plugin: Option<PluginName>,
    pub since: Time,
    pub why: String,
}

pub fn state(
    tx: &impl Read,
    now: Time,
    name: &ScheduleName,
    schedule: &Schedule,
) -> Result<ScheduleState> {
    let mut state = ScheduleState {
        next_round: None,
        disks: 0,
        taken_at: None,
        failing: Vec::new(),
        retrying: Vec::new(),
    };
    let Some(round) = tx.get::<Round>(&Round::key_of(name, &schedule.timing))? else {
        return Ok(state);
    };
    state.next_round = schedule.timing.next_after(round.at);
    tx.each(KEY, &Standing::prefix(name), |standing: Standing| {
        let Some(disk) =
            lookup::asset(tx, standing.disk)?.filter(|it| it.is_among(&schedule.selection))
        else {
            return Ok(());
        };
        state.disks += 1;
        state.taken_at = state.taken_at.into_iter().chain(standing.taken_at).min();
        let name = disk.at.name.clone();
        match failing(tx, now, &round, &standing, disk)? {
            Some(it) => state.failing.push(it),
            None => state.retrying.extend(Some(name).zip(standing.setback)),
        }
        Ok(())
    })?;
    if let Selection::Disks(names) = &schedule.selection {
        for name in names {
            if lookup::by_name(tx, AssetKind::Disk, name)?.is_none() {
                let why = "there is no such disk; correct the schedule's disks, and reload".into();
                state.failing.push(Failing {
                    disk: name.clone(),
                    plugin: None,
                    since: round.at,
                    why,
                });
            }
        }
    }
    Ok(state)
}

fn failing(
    tx: &impl Read,
    now: Time,
    round: &Round,
    standing: &Standing,
    disk: Asset,
) -> Result<Option<Failing>> {
    let attempt = standing.attempt.as_ref();
    let operation = attempt
        .map(|it| attempts::operation_of(tx, it))
        .transpose()?
        .flatten();
    let is_cut = operation.as_ref().is_some_and(|it| it.backend_id.is_some());
    let owed = round.count_since(standing.round);
    let is_overdue = owed > Round::REMEMBERED
        || (owed > 0 && !is_cut && now.since(attempt.map_or(round.at, |it| it.since)) > PATIENCE);
    let (since, why) = match (&standing.after_error, &standing.setback, operation) {
        (Some(why), ..) => (
            round.at,
            format!("{why}, so its application may still be quiesced"),
        ),
        (_, Some(it), _) if it.count >= FAILURES || is_overdue => {
            (it.since, format!("attempt {} failed: {}", it.count, it.why))
        }
        (_, _, Some(it)) if is_overdue => (
            it.submitted_at,
            format!(
                "its snapshot is still pending; `diskward op show {}` says why",
                it.key
            ),
        ),
        _ if is_overdue => (
            round.at,
            "no member has taken it; the one that holds the disk must be up, and have the schedule"
                .into(),
        ),
        _ => return Ok(None),
    };
    Ok(Some(Failing {
        disk: disk.at.name,
        plugin: Some(disk.site.plugin),
        since,
        why,
    }))
}
