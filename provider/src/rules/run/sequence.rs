//! Running a [`Sequence`]. Each step is an ordinary operation with a fixed id.
//!
//! The owner calls [`start`], and [`remove`] in the transaction that records the result. In
//! between, a driver calls [`advance`] and does what it says. Every rule may be repeated, so a
//! restart needs no recovery, and two drivers of one sequence do no harm.
//!
//! A sequence that carries out an operation of its own has no other owner: see [`procedure`].
//!
//! The end of an operation does not advance its sequence in the same transaction, because a
//! member of an older release may be the one that ends it.

use super::{
    accept::{self, Accepted},
    frameworks, procedure,
};
use crate::{
    model::{
        Action, AssetRef, Caller, Error, FinishedStep, Framework, Halt, Operation, OperationId,
        OperationKey, Read, Reason, Refusal, Request, Result, Sequence, SequenceState,
        SequenceStep, Submission, Text, Write, refuse,
    },
    rules::core::{Env, lookup, queue},
};

/// What a driver does next.
pub enum Progress {
    /// Pass it to [`accept()`], and a refusal to [`refused`].
    Submit(Box<Submission>),
    /// Advance again when this operation has ended.
    Wait(OperationKey),
    /// Likewise, but it is for the driver to see that it does.
    Copy(Box<Operation>),
    Ended(Box<Sequence>),
}

/// Does nothing, and does not ask for the steps, if a sequence with this id is on record.
pub fn start<T: Write>(
    tx: &mut T,
    env: &Env<'_>,
    caller: &Caller,
    id: &OperationId,
    steps: impl FnOnce(&T) -> Result<Vec<SequenceStep>>,
) -> Result<()> {
    if tx.get::<Sequence>(&caller.key(id.clone()).key())?.is_some() {
        return Ok(());
    }
    let remaining = steps(tx)?;
    frameworks::admit(tx, caller)?;
    tx.put(&Sequence::new(caller, id, &env.me.member, remaining))
}

/// Has a finished sequence undone, for an owner that cannot use its result.
pub fn undo(tx: &mut impl Write, key: &OperationKey, cause: Text) -> Result<()> {
    let mut sequence = load(tx, key)?;
    if sequence.state == SequenceState::Finished {
        sequence.state = SequenceState::Undoing { cause };
    }
    tx.put(&sequence)
}

/// Drops the record of a sequence that has ended.
pub fn remove(tx: &mut impl Write, key: &OperationKey) -> Result<()> {
    match tx.get::<Sequence>(&key.key())? {
        Some(sequence) if sequence.has_ended() => tx.delete::<Sequence>(&key.key()),
        Some(_) | None => Ok(()),
    }
}

pub fn advance(tx: &mut impl Write, env: &Env<'_>, key: &OperationKey) -> Result<Progress> {
    let before = load(tx, key)?;
    let mut sequence = before.clone();
    procedure::review(tx, env, &mut sequence)?;
    let progress = loop {
        if let Some(awaited) = &sequence.awaited {
            let mut operation = lookup::operation(tx, awaited)?;
            match operation.is_pending() {
                true if matches!(operation.request, Some(Request::CopyData(_))) => {
                    break Progress::Copy(operation.into());
                }
                true => break Progress::Wait(operation.key),
                false => {}
            }
            operation.unacknowledged = operation.unacknowledged.saturating_sub(1);
            tx.put(&operation)?;
            record_end(&mut sequence, operation);
        }
        let Some(submission) = next_submission(tx, &mut sequence)? else {
            break Progress::Ended(sequence.clone().into());
        };
        // What has been accepted once must not be refused now.
        match lookup::by_id(tx, &submission.key())? {
            Some(known) if known.request.as_ref() == Some(&submission.request) => {
                wait_for(tx, &mut sequence, &known.key)?;
            }
            Some(_) | None => break Progress::Submit(submission.into()),
        }
    };
    if sequence.procedure.is_some() && sequence.has_ended() {
        procedure::end(tx, env, &sequence)?;
    } else if sequence != before {
        tx.put(&sequence)?;
    }
    Ok(progress)
}

/// Accepts the submission that [`advance`] asked for.
pub fn accept(
    tx: &mut impl Write,
    env: &Env<'_>,
    key: &OperationKey,
    submission: &Submission,
) -> Result<Accepted> {
    let Some((mut sequence, submission)) = load_at(tx, key, submission)? else {
        refuse!(Reason::Busy, "sequence {key} has moved on");
    };
    let is_undo = sequence.state != SequenceState::Running;
    let has_work = match sequence.finished.last().and_then(|it| it.asset.as_ref()) {
        Some(asset) if is_undo => !queue::of(tx, asset.id)?.is_empty(),
        Some(_) | None => false,
    };
    let part_of = sequence.procedure.as_ref().map(|_| key);
    let accepted = accept::accept(tx, env, &submission, part_of).map_err(|error| match error {
        // What it cannot undo at once, it leaves to the trash.
        error if part_of.is_some() => error,
        // The step that failed may still be cleaning up after itself.
        Error::Refused(it) if has_work || (is_undo && it.reason == Reason::InUse) => {
            Reason::Busy.because(it.message.as_str()).into()
        }
        error => error,
    })?;
    // Reservations do the same for a procedure.
    if let (Some(asset), None) = (
        (accepted.operation.asset.as_ref()).filter(|it| it.id.0 != env.nonce),
        part_of,
    ) {
        check_same_asset(&sequence, asset)?;
    }
    procedure::began(tx, env, &mut sequence, &accepted.operation)?;
    wait_for(tx, &mut sequence, &accepted.operation.key)?;
    tx.put(&sequence)?;
    Ok(accepted)
}

/// Records that a submission was refused for good.
pub fn refused(
    tx: &mut impl Write,
    key: &OperationKey,
    submission: &Submission,
    refusal: &Refusal,
) -> Result<()> {
    let Some((mut sequence, _)) = load_at(tx, key, submission)? else {
        return Ok(());
    };
    let step = (sequence.remaining.first()).filter(|it| it.action.id == submission.id);
    match step.and_then(|it| it.if_unsupported.clone()) {
        Some(others) if refusal.reason == Reason::Unsupported => {
            sequence.remaining.splice(..1, others);
        }
        Some(_) | None => fail(&mut sequence, refusal.message.clone()),
    }
    tx.put(&sequence)
}

fn load(tx: &impl Read, key: &OperationKey) -> Result<Sequence> {
    match tx.get(&key.key())? {
        Some(sequence) => Ok(sequence),
        None => refuse!(Reason::NotFound, "there is no sequence {key}"),
    }
}

/// The sequence and its next submission, if that is still the one that a driver was given.
fn load_at(
    tx: &impl Read,
    key: &OperationKey,
    given: &Submission,
) -> Result<Option<(Sequence, Submission)>> {
    let mut sequence = load(tx, key)?;
    let next = next_submission(tx, &mut sequence)?;
    let next = next.filter(|next| next.id == given.id && sequence.awaited.is_none());
    Ok(next.map(|next| (sequence, next)))
}

/// Ends the sequence if there is nothing more to submit.
fn next_submission(tx: &impl Read, sequence: &mut Sequence) -> Result<Option<Submission>> {
    if let (SequenceState::Running, Some(halt), None) =
        (&sequence.state, sequence.halt(), &sequence.awaited)
    {
        sequence.state = SequenceState::Undoing {
            cause: Text::new(halt.to_string()),
        };
    }
    let action = match sequence.state.clone() {
        SequenceState::Running => match sequence.remaining.first() {
            Some(step) => Some(step.action.clone()),
            None => {
                sequence.state = SequenceState::Finished;
                None
            }
        },
        SequenceState::Undoing { cause } => {
            let undo = next_undo(tx, sequence)?;
            if undo.is_none() {
                sequence.state = SequenceState::Undone { cause };
            }
            undo
        }
        SequenceState::Finished
        | SequenceState::Undone { .. }
        | SequenceState::UndoFailed { .. } => None,
    };
    let mut caller = sequence.caller.clone();
    // Accepted work outlasts a change of leader.
    if let Caller::Framework(leader) = &mut caller
        && let Some(framework) = tx.get::<Framework>(leader.framework.as_str())?
    {
        leader.epoch = framework.epoch;
    }
    let Some(Action { id, mut request }) = action else {
        return Ok(None);
    };
    let mut requested_by = Text::new(REQUESTED_BY);
    if sequence.procedure.is_some() {
        // Its caller was checked when it was accepted, and hears only of the whole.
        (caller, requested_by) = (
            Caller::Operator,
            Text::new(format!("operation {}", sequence.operation_key())),
        );
        // Another member may be driving it.
        if let Request::UnpublishDisk { member, .. } = &mut request {
            *member = Some(sequence.member.clone());
        }
    }
    Ok(Some(Submission {
        caller,
        id,
        request,
        requested_by,
    }))
}

/// The one front end that has sequences of its own.
pub const REQUESTED_BY: &str = "mesos";

/// Skips the steps that have no undo, and those whose disk or snapshot is gone.
fn next_undo(tx: &impl Read, sequence: &mut Sequence) -> Result<Option<Action>> {
    let may_delete = sequence.halt() != Some(Halt::Stale);
    let is_allowed =
        |it: &&Action| may_delete || matches!(it.request, Request::UnpublishDisk { .. });
    while let Some(step) = sequence.finished.last() {
        let is_gone = match &step.asset {
            Some(at) => lookup::asset(tx, at.id)?.is_none(),
            None => false,
        };
        if let Some(undo) = step.undo.as_ref().filter(is_allowed).filter(|_| !is_gone) {
            return Ok(Some(undo.clone()));
        }
        sequence.finished.pop();
    }
    Ok(None)
}

/// Counts the sequence among those who must hear of the operation's end, which keeps members
/// of every release from pruning it.
fn wait_for(tx: &mut impl Write, sequence: &mut Sequence, key: &OperationKey) -> Result<()> {
    let mut operation = lookup::operation(tx, key)?;
    operation.unacknowledged += 1;
    sequence.awaited = Some(key.clone());
    tx.put(&operation)
}

fn record_end(sequence: &mut Sequence, operation: Operation) {
    sequence.awaited = None;
    if let Some(why) = operation.failure() {
        // Its caller knows nothing of the steps.
        let alone = operation.message.filter(|_| sequence.procedure.is_some());
        fail(sequence, alone.unwrap_or(Text::new(why)));
    } else if sequence.state != SequenceState::Running {
        sequence.finished.pop();
    } else if !sequence.remaining.is_empty() {
        let SequenceStep { action, undo, .. } = sequence.remaining.remove(0);
        sequence.finished.push(FinishedStep {
            // If it joined somebody else's operation, the result is not ours to undo.
            undo: undo.filter(|_| operation.key.id == action.id),
            id: action.id,
            asset: operation.asset,
        });
    }
}

fn fail(sequence: &mut Sequence, error: Text) {
    let is_optional = sequence.remaining.first().is_some_and(|it| it.is_optional);
    sequence.state = match sequence.state.clone() {
        SequenceState::Running if is_optional => return drop(sequence.remaining.remove(0)),
        // The other undos must still be tried, and the trash takes what is left.
        SequenceState::Undoing { .. } if sequence.procedure.is_some() => {
            return drop(sequence.finished.pop());
        }
        SequenceState::Undoing { cause } => SequenceState::UndoFailed {
            cause,
            undo_error: error,
        },
        _ => SequenceState::Undoing { cause: error },
    };
}

/// Requests name their disk, and a name can pass to another disk between two steps.
fn check_same_asset(sequence: &Sequence, asset: &AssetRef) -> Result<()> {
    let mut earlier = sequence.finished.iter().filter_map(|it| it.asset.as_ref());
    let earlier = earlier.rfind(|it| it.kind == asset.kind && it.name == asset.name);
    if earlier.is_some_and(|it| it.id != asset.id) {
        refuse!(
            Reason::WrongState,
            "{asset} has been replaced by another with the same name"
        );
    }
    Ok(())
}
