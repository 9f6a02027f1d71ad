//! Where each attempt begins and ends: taking an intent up, and recording how its call went.

use super::{
    advance::{self, Next},
    kinds,
};
use crate::{
    model::{
        Class, Code, Failure, Flight, Intent, IntentId, KeyPart, MountReport, Outcome, Reply,
        Result, Signal, Step, Text, Write,
    },
    rules::core::{Cx, Env, FailedCall, Job, Success, Then, lookup, turns},
};

/// Decides an intent's next move. The caller must have no call under way for it.
pub fn begin(
    tx: &mut impl Write,
    env: &Env<'_>,
    id: IntentId,
    report: Option<&MountReport>,
) -> Result<Option<Next>> {
    lookup::check_live(tx, env)?;
    let Some(intent) = tx.get::<Intent>(&id.key())? else {
        return Ok(None);
    };
    let mut job = Job::load(tx, intent)?;
    let inherited = match &job.intent.owner {
        Some(owner) if owner != env.me => {
            if !advance::is_mine(env, &job.intent) || lookup::is_live(tx, owner)? {
                return Ok(None);
            }
            if owner.member != env.me.member {
                tx.signal(Signal::TakenOver(id, owner.member.clone()));
            }
            inherit(&mut Cx::new(tx, env, &mut job));
            true
        }
        Some(_) | None => false,
    };
    let Some(flight) = job.intent.progress.flight else {
        return advance::advance(tx, env, job, inherited, report.filter(|_| !inherited));
    };
    let lost = Text::new("the sidecar stopped while the call was under way");
    let outcome = Err(Failure::Transport(Code::Unknown, lost));
    record_outcome(tx, env, job, flight.step, outcome)
}

/// Records how a call ended, and decides the next move. Safe to repeat if the commit is in doubt.
pub fn conclude(
    tx: &mut impl Write,
    env: &Env<'_>,
    id: IntentId,
    flight: Flight,
    outcome: Outcome,
) -> Result<Option<Next>> {
    lookup::check_live(tx, env)?;
    match tx.get::<Intent>(&id.key())? {
        Some(intent)
            if intent.owner.as_ref() == Some(env.me) && intent.progress.flight == Some(flight) =>
        {
            let job = Job::load(tx, intent)?;
            record_outcome(tx, env, job, flight.step, outcome)
        }
        Some(_) => begin(tx, env, id, None),
        None => Ok(None),
    }
}

/// Takes over from a process that died. Whatever it left unfinished is in doubt:
/// even with no call on record, the ledger could be a restored copy.
fn inherit(cx: &mut Cx<'_, impl Write>) {
    let previous = cx.job.intent.owner.replace(cx.env.me.clone());
    match previous.filter(|previous| previous.member != cx.env.me.member) {
        Some(previous) => cx.note(format!(
            "taken over by {} from {}",
            cx.env.me.member, previous.member
        )),
        None => cx.note("resumed after a restart"),
    }
    let progress = &mut cx.job.intent.progress;
    progress.doubt = true;

    // The clock may have been set since these were stored.
    progress.failing_since = progress.failing_since.map(|time| cx.env.now.min(time));
    progress.patience_from = progress.patience_from.map(|it| cx.env.at_the_latest(it));
    cx.job.intent.created_at = cx.env.now.min(cx.job.intent.created_at);
    kinds::of(&cx.job.intent.work.clone()).inherit(cx);
}

fn record_outcome(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut job: Job,
    step: Step,
    outcome: Outcome,
) -> Result<Option<Next>> {
    let flight = job.intent.progress.flight.take();
    let sent_at = flight.map_or(env.now, |flight| flight.since);
    let is_retry = job.intent.progress.failures > 0;
    if let Some(operation) = job.operation() {
        operation.attempts = operation.attempts_with_call(is_retry);
    }
    turns::release(tx, &job.intent)?;
    let work = job.intent.work.clone();
    let (kind, cx) = (kinds::of(&work), &mut Cx::new(tx, env, &mut job));
    let then = match outcome {
        Ok(reply) => {
            cx.note(format!("{}: OK", step.method()));
            if let (Reply::Done(Some(warning)), Some(operation)) = (&reply, cx.job.operation()) {
                operation.note(env.now, warning.as_str());
                operation.message = Some(warning.clone());
            }
            let success = Success {
                step,
                sent_at,
                reply,
            };
            kind.succeeded(cx, success)?
        }
        Err(failure) => {
            let failure = judge(cx, step, &failure);
            kind.failed(cx, &failure)?
        }
    };
    match then {
        Then::Continue => advance::advance(tx, env, job, true, None),
        Then::Close => job.write(tx, then).map(|_| None),
    }
}

/// Enters a failure in the job's progress and history.
fn judge(cx: &mut Cx<'_, impl Write>, step: Step, failure: &Failure) -> FailedCall {
    let class = Class::of(step, failure);
    let error = Text::new(format!("{}: {failure}", step.method()));
    if let Some(operation) = cx.job.operation() {
        operation.note(cx.env.now, error.as_str());
        operation.first_error.get_or_insert_with(|| error.clone());
        operation.last_error = Some(error.clone());
    }
    let patience = cx.policy().give_up_after;
    let progress = &mut cx.job.intent.progress;
    progress.failures = progress.failures.saturating_add(1);
    progress.failing_since.get_or_insert(cx.env.now);
    progress.last_error = Some(error.clone());
    if class.raises_doubt() {
        progress.doubt = true;
        if matches!(step, Step::Create(_)) {
            progress.stalled_at = Some(cx.env.now);
        }
    }
    if class.tries_patience() {
        progress.patience_from.get_or_insert(cx.env.now);
    }
    let out_of_patience = progress
        .patience_from
        .is_some_and(|from| cx.env.now >= from + patience);
    // A validation changes nothing, so doubt about an earlier one is no reason to go on.
    let doubt = progress.doubt && step != Step::Validate;
    FailedCall {
        step,
        class,
        verdict: class.verdict(doubt, out_of_patience),
        error,
        code: match failure {
            Failure::Plugin(code, _) => Some(*code),
            _ => None,
        },
    }
}
