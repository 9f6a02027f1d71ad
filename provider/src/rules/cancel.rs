//! Stopping an operation short, and hurrying one along.

use super::{
    Env, create, destroy, frameworks,
    job::{Ending, Job, Then},
    lookup, members, mount, unmount,
};
use crate::model::{
    Caller, Intent, KeyPart, Operation, OperationId, OperationState, Read, Reason, Result,
    Schedule, Work, Write, refuse,
};

/// Against a success, the first commit wins. Cancelling twice is harmless.
pub fn cancel(
    tx: &mut impl Write,
    env: &Env<'_>,
    caller: &Caller,
    id: &OperationId,
) -> Result<Operation> {
    frameworks::admit_to_cancel(tx, caller)?;
    let operation = find(tx, env, caller, id)?;
    if operation.state == OperationState::Cancelled {
        return Ok(operation);
    }
    let key = &operation.key;
    let mut job = Job::load(tx, pending(tx, &operation)?)?;
    match &job.intent.work {
        Work::Delete(_) if job.may_have_taken_effect(tx)? => {
            refuse!(
                Reason::TooLate,
                "operation {key} cannot be cancelled: its delete may already have taken effect"
            )
        }
        Work::Settle(_) | Work::Detach { .. } | Work::Evict(_) => {
            refuse!(
                Reason::TooLate,
                "operation {key} cannot be cancelled: a teardown must finish once it has begun"
            )
        }
        Work::Create(_)
        | Work::Delete(_)
        | Work::Adopt { .. }
        | Work::Mount(_)
        | Work::Unmount { .. }
        | Work::Expand { .. }
        | Work::Modify { .. } => {}
    }
    job.intent.progress.schedule = Schedule::Now;
    let ending = Ending::new(OperationState::Cancelled, "cancelled on request");
    let then = match job.intent.work {
        Work::Unmount { .. } => unmount::call_off(tx, env, &mut job, ending)?,
        _ => withdraw(tx, env, &mut job, ending)?,
    };
    job.hand_back(tx, then)?;
    lookup::operation(tx, key)
}

/// Brings forward the next attempt of the operation, or of the work that it waits behind.
/// That decides nothing, so it takes no leader: a retired framework's parked work needs it too.
pub fn retry(
    tx: &mut impl Write,
    env: &Env<'_>,
    caller: &Caller,
    id: &OperationId,
) -> Result<Operation> {
    let operation = find(tx, env, caller, id)?;
    let intent = pending(tx, &operation)?;
    let mut job = Job::load(tx, lookup::lane_head(tx, &intent)?.unwrap_or(intent))?;
    job.intent.progress.schedule = Schedule::Now;
    job.note(env, "retry requested");
    job.hand_back(tx, Then::Continue)?;
    lookup::operation(tx, &operation.key)
}

fn find(tx: &impl Read, env: &Env<'_>, caller: &Caller, id: &OperationId) -> Result<Operation> {
    members::check(tx, env)?;
    lookup::operation(tx, &caller.key(id.clone()))
}

fn pending(tx: &impl Read, operation: &Operation) -> Result<Intent> {
    match operation
        .intent
        .map(|id| tx.get(&id.key()))
        .transpose()?
        .flatten()
    {
        Some(intent) => Ok(intent),
        None => refuse!(
            Reason::TooLate,
            "operation {} has already ended as {}, and that is final",
            operation.key,
            operation.state
        ),
    }
}

/// Ends an operation without success, whoever decided so, and leaves its intent to
/// undo whatever the attempts may have done. An intent with a call under way stays
/// until that call ends, which keeps to one call at a time for each volume.
pub fn withdraw(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, ending: Ending) -> Result<Then> {
    match &job.intent.work {
        Work::Create(_) => {
            let asset = lookup::asset_of(tx, &job.intent)?;
            let then = create::abandon(tx, env, job, &asset, ending)?;
            // A create that we give up on has just failed: do not replay it at once.
            let progress = &job.intent.progress;
            let just_failed =
                progress.patience_from.is_some() && progress.schedule == Schedule::Now;
            return Ok(if then == Then::Continue && just_failed {
                job.back_off(env)
            } else {
                then
            });
        }
        Work::Delete(_) => return destroy::call_off(tx, env, job, ending),
        Work::Mount(_) => return mount::roll_back(tx, env, job, ending),
        // It was cancelled while its call was under way, and its record has gone.
        Work::Adopt { .. } if job.intent.operation.is_none() => {}
        Work::Adopt { .. } => {
            let asset = lookup::asset_of(tx, &job.intent)?;
            let _ = create::discard(tx, env, job, &asset, ending)?;
        }
        Work::Expand { .. } | Work::Modify { .. } => {
            let doubt = job.may_have_taken_effect(tx)?;
            if let (true, Work::Expand { size, .. }) = (doubt, &job.intent.work) {
                let mut disk = lookup::asset_of(tx, &job.intent)?;
                disk.may_hold = disk.may_hold.max(Some(*size));
                disk.changed_at = env.now;
                tx.put(&disk)?;
            }
            job.end(
                tx,
                env,
                if doubt {
                    ending.and("an attempt may have taken effect; it is safe to ask again")
                } else {
                    ending
                },
            )?;
        }
        Work::Settle(_) | Work::Unmount { .. } | Work::Detach { .. } | Work::Evict(_) => {
            job.end(tx, env, ending)?;
            return Ok(Then::Continue);
        }
    }
    Ok(job.close_when_idle())
}
