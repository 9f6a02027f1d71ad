//! What becomes of a scheduled snapshot once it has been claimed.

use std::time::Duration;

use super::pruning::{self, Kept};
use crate::{
    model::{
        AssetId, AssetName, AssetRef, AssetState, Caller, EventKind, Intent, KeyPart, Operation,
        OperationId, OperationState, Policy, Read, Result, Round, Schedule, ScheduleName, Setback,
        SnapshotAttempt, Standing, Submission, Text, TrashCause, Write,
    },
    rules::{
        core::{Ending, Env, events, lookup},
        run::kinds,
        volume::trash,
    },
};

/// A snapshot that this member has claimed.
#[derive(Clone)]
pub struct Shot {
    pub disk: AssetId,
    pub disk_name: AssetName,
    pub submission: Submission,
}

/// What the member that claimed a snapshot has seen of it.
#[derive(Clone)]
pub struct Report {
    pub disk: AssetId,
    pub operation: OperationId,
    /// Why it was not submitted, or not cut while its application was quiesced.
    pub error: Option<Text>,
    pub after_error: Option<Text>,
}

impl Report {
    pub fn on(shot: &Shot, error: Option<Text>) -> Self {
        Self {
            disk: shot.disk,
            operation: shot.submission.id.clone(),
            error,
            after_error: None,
        }
    }
}

pub fn report(
    tx: &mut impl Write,
    env: &Env<'_>,
    schedule: &ScheduleName,
    report: &Report,
) -> Result<()> {
    let Some(mut standing) = tx.get::<Standing>(&Standing::key_of(schedule, report.disk))? else {
        return Ok(());
    };
    let Some(attempt) = standing
        .attempt
        .take()
        .filter(|it| it.operation == report.operation && it.by.is_some())
    else {
        return Ok(());
    };
    standing.after_error.clone_from(&report.after_error);
    if let Some(why) = &report.after_error {
        announce(tx, env, &standing, why)?;
    }
    match &report.error {
        None => {
            standing.attempt = Some(SnapshotAttempt {
                by: None,
                ..attempt
            })
        }
        Some(why) => {
            call_off(tx, env, &attempt, why)?;
            fail(tx, env, &mut standing, why.clone())?;
        }
    }
    tx.put(&standing)
}

/// Ends the attempts whose operations have ended, or whose processes have. Returns what they took.
pub fn conclude<'a>(
    tx: &mut impl Write,
    env: &Env<'_>,
    schedule: &Schedule,
    round: &Round,
    standings: impl Iterator<Item = &'a mut Standing>,
) -> Result<Vec<AssetRef>> {
    let (mut kept, mut taken) = (Kept::new(&round.schedule), Vec::new());
    for standing in standings {
        let Some(attempt) = standing.attempt.clone() else {
            continue;
        };
        // This process reports before it plans again, so a claim of its own was never heard of.
        let other = attempt.by.as_ref().filter(|by| *by != env.me);
        if other.map(|by| lookup::is_live(tx, by)).transpose()? == Some(true) {
            continue;
        }
        match operation_of(tx, &attempt)? {
            // It is still owed, and is claimed anew.
            None => {}
            Some(_) if attempt.is_quiesced && attempt.by.is_some() => {
                let why = Text::new(
                    "the sidecar stopped, so the application may not have stayed quiesced",
                );
                call_off(tx, env, &attempt, &why)?;
            }
            Some(operation) if operation.is_pending() => continue,
            Some(operation) => match operation.failure() {
                Some(why) => fail(tx, env, standing, Text::new(why))?,
                None => {
                    (standing.round, standing.taken_at, standing.setback) =
                        (attempt.round, operation.ended_at, None);
                    taken.extend(operation.asset.clone());
                    kept.add(
                        tx,
                        env,
                        &operation,
                        Some(schedule.keep).filter(|_| round.is_trusted),
                    )?;
                }
            },
        }
        standing.attempt = None;
        tx.put(standing)?;
    }
    Ok(taken)
}

pub fn operation_of(tx: &impl Read, attempt: &SnapshotAttempt) -> Result<Option<Operation>> {
    lookup::by_id(tx, &Caller::Operator.key(attempt.operation.clone()))
}

/// One that may have been cut too late must not pass for a quiesced one.
fn call_off(
    tx: &mut impl Write,
    env: &Env<'_>,
    attempt: &SnapshotAttempt,
    why: &Text,
) -> Result<()> {
    let Some(operation) = operation_of(tx, attempt)? else {
        return Ok(());
    };
    if let Some(intent) = operation
        .intent
        .map(|id| tx.get::<Intent>(&id.key()))
        .transpose()?
        .flatten()
    {
        return kinds::cancel(
            tx,
            env,
            intent,
            Ending::new(OperationState::Cancelled, why.as_str()),
        );
    }
    match pruning::untouched(tx, &operation)? {
        Some(it) if it.state == AssetState::Ready && !it.protected => {
            trash::put(tx, env, it, TrashCause::Pruned, Some(Duration::ZERO))
        }
        Some(_) | None => Ok(()),
    }
}

/// The caller writes the standing.
pub fn fail(tx: &mut impl Write, env: &Env<'_>, standing: &mut Standing, why: Text) -> Result<()> {
    let disk = lookup::asset(tx, standing.disk)?;
    let policy = disk.map_or_else(Policy::default, |it| env.policy(&it.site));
    if standing.setback.as_ref().is_none_or(|it| it.why != why) {
        announce(tx, env, standing, &why)?;
    }
    standing.setback = Some(Setback::after(
        standing.setback.as_ref(),
        why,
        env.now,
        policy.retry_max,
    ));
    Ok(())
}

fn announce(tx: &mut impl Write, env: &Env<'_>, standing: &Standing, why: &Text) -> Result<()> {
    let Some(disk) = lookup::asset(tx, standing.disk)? else {
        return Ok(());
    };
    let text = format!(
        "schedule {} failed for {}: {why}",
        standing.schedule, disk.at
    );
    events::about(tx, env, EventKind::Finding, &disk, text)
}
