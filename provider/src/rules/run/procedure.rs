//! An operation that is carried out by a [`Sequence`] with its own id: its history, its cancelling
//! and its end.

use super::kinds;
use crate::{
    model::{
        AssetRef, AssetState, Caller, Halt, Intent, KeyPart, Member, MemberState, Operation,
        OperationKey, OperationState, Read, Reason, Record, Request, Result, Sequence,
        SequenceState, Signal, Text, TrashCause, Write, refuse,
    },
    rules::{
        core::{Ending, Env, lookup, operations, start},
        data::drafts,
        volume::trash,
    },
};

pub fn of(tx: &impl Read, operation: &Operation) -> Result<Option<Sequence>> {
    match operation.is_pending() && operation.request.as_ref().is_some_and(Request::has_steps) {
        true => tx.get(&operation.key.key()),
        false => Ok(None),
    }
}

/// The step or undo that is under way.
pub fn step(tx: &impl Read, sequence: &Sequence) -> Result<Option<Operation>> {
    let awaited = sequence
        .awaited
        .as_ref()
        .map(|key| lookup::operation(tx, key));
    Ok(awaited.transpose()?.filter(Operation::is_pending))
}

/// Its own member drives it. While that one is away, any other does, as far as it can.
pub fn is_mine(tx: &impl Read, env: &Env<'_>, sequence: &Sequence) -> Result<bool> {
    let member = tx.get::<Member>(sequence.member.as_str())?;
    Ok(sequence.procedure.is_some()
        && (sequence.member == env.me.member
            || member.is_none_or(|it| {
                it.removed || (it.state != MemberState::Active && !sequence.needs_its_member())
            })))
}

/// Whether the step that decides it is yet to finish. Those after it only tidy up.
fn is_open(tx: &impl Read, sequence: &Sequence) -> Result<bool> {
    let last = sequence.remaining.iter().rfind(|it| !it.is_optional);
    let Some(last) = last.filter(|_| sequence.state == SequenceState::Running) else {
        return Ok(false);
    };
    let known = lookup::by_id(tx, &Caller::Operator.key(last.action.id.clone()))?;
    Ok(known.is_none_or(|it| it.state != OperationState::Finished))
}

pub fn cancel(tx: &mut impl Write, env: &Env<'_>, mut sequence: Sequence) -> Result<()> {
    if sequence.state != SequenceState::Running {
        return Ok(());
    }
    if !is_open(tx, &sequence)? {
        refuse!(
            Reason::TooLate,
            "operation {} has done its work, and is only tidying up",
            sequence.operation_key()
        );
    }
    if let Some(procedure) = &mut sequence.procedure {
        procedure.halt.get_or_insert(Halt::Cancelled);
    }
    review(tx, env, &mut sequence)?;
    tx.put(&sequence)
}

/// Acts on a halt: calls off the step under way, and frees the disk without waiting for the undo.
pub fn review(tx: &mut impl Write, env: &Env<'_>, sequence: &mut Sequence) -> Result<()> {
    let is_stranded = sequence.needs_its_member()
        && sequence.member != env.me.member
        && tx
            .get::<Member>(sequence.member.as_str())?
            .is_none_or(|it| it.removed);
    let is_open = is_open(tx, sequence)?;
    let is_running = sequence.state == SequenceState::Running;
    let Some(procedure) = sequence.procedure.as_mut().filter(|_| is_running) else {
        return Ok(());
    };
    procedure.halt = (procedure.halt)
        .or(is_stranded.then_some(Halt::Stranded))
        .filter(|_| is_open);
    let Some(halt) = procedure.halt else {
        return Ok(());
    };
    drafts::release(tx, &lookup::operation(tx, &sequence.operation_key())?)?;
    let ending = Ending::new(OperationState::Cancelled, halt.to_string());
    match step(tx, sequence)? {
        Some(step) => match step
            .intent
            .map(|id| tx.get::<Intent>(&id.key()))
            .transpose()?
            .flatten()
        {
            None => operations::end(tx, env, step, ending).map(drop),
            // To call off an unpublish is to mount again, and a stale create may have finished.
            Some(it) if it.work.is_unpublish() || (halt == Halt::Stale && it.work.is_create()) => {
                Ok(())
            }
            Some(intent) => kinds::cancel(tx, env, intent, ending),
        },
        None => Ok(()),
    }
}

/// Adds a step that has just been accepted to the operation's history, with any draft that it makes.
pub fn began(
    tx: &mut impl Write,
    env: &Env<'_>,
    sequence: &mut Sequence,
    step: &Operation,
) -> Result<()> {
    let Some(procedure) = &mut sequence.procedure else {
        return Ok(());
    };
    procedure.waits_for = None;
    let mut whole = lookup::operation(tx, &sequence.operation_key())?;
    if whole.asset.is_none() {
        (whole.asset, whole.site) = (step.asset.clone(), step.site.clone());
    }
    let is_new = |at: &&AssetRef| whole.records().all(|it| it.id != at.id);
    let new = step.asset.as_ref().filter(is_new).cloned();
    whole.others.extend(new);
    let what = lookup::listed(&step.request);
    match sequence.state {
        SequenceState::Running => whole.note(env.now, what),
        _ => {
            whole.note(env.now, format!("to undo it: {what}"));
            drafts::release(tx, &whole)?;
        }
    }
    tx.signal(Signal::Operation(whole.key.clone()));
    tx.put(&whole)
}

/// Records why the next step is refused for now.
pub fn put_off(tx: &mut impl Write, key: &OperationKey, why: &Text) -> Result<()> {
    if let Some(mut sequence) = tx.get::<Sequence>(&key.key())?
        && let Some(procedure) = sequence
            .procedure
            .as_mut()
            .filter(|it| it.waits_for.as_ref() != Some(why))
    {
        procedure.waits_for = Some(why.clone());
        tx.signal(Signal::Operation(key.clone()));
        tx.put(&sequence)?;
    }
    Ok(())
}

/// Ends the operation of a sequence that has ended, and drops that.
pub fn end(tx: &mut impl Write, env: &Env<'_>, sequence: &Sequence) -> Result<()> {
    let mut whole = lookup::operation(tx, &sequence.operation_key())?;
    drafts::release(tx, &whole)?;
    drafts::discard(tx, env, &whole, sequence.halt() != Some(Halt::Stale))?;
    let disk = whole
        .asset
        .as_ref()
        .map(|it| lookup::asset(tx, it.id))
        .transpose()?
        .flatten();
    if let Some(disk) = disk {
        start::bind(&mut whole, &disk);
    }
    let mut ending = match (sequence.failure(), sequence.halt()) {
        (None, _) => Ending {
            message: whole.message.clone(),
            ..Ending::FINISHED
        },
        (Some(why), Some(Halt::Cancelled)) => Ending::new(OperationState::Cancelled, why),
        (Some(why), _) => Ending::failed(why),
    };
    for at in whole.records() {
        if let Some(words) = left_in_trash(tx, env, at)? {
            ending = ending.and(words);
        }
    }
    tx.delete::<Sequence>(&sequence.key())?;
    operations::end(tx, env, whole, ending).map(drop)
}

fn left_in_trash(tx: &impl Read, env: &Env<'_>, at: &AssetRef) -> Result<Option<String>> {
    let Some(asset) = lookup::asset(tx, at.id)?.filter(|it| it.state != AssetState::Destroying)
    else {
        return Ok(None);
    };
    let (Some(entry), Some(object)) = (&asset.trash, asset.object()) else {
        return Ok(None);
    };
    let what = match entry.cause {
        TrashCause::Replaced => "its earlier",
        TrashCause::Unfinished => "its temporary",
        TrashCause::Destroyed | TrashCause::Pruned => return Ok(None),
    };
    let how_long = match (
        trash::Dependents::default().of(tx, env, &asset)?,
        trash::purge_at(tx, env, entry),
    ) {
        (Some(why), _) => format!(", and waits for {why}"),
        (None, Some(at)) if entry.setback.is_none() && at > env.now => format!(" until {at}"),
        (None, Some(_)) => ", until it can be deleted".to_owned(),
        (None, None) => ", until it is purged".to_owned(),
    };
    Ok(Some(format!("{what} {object} is in the trash{how_long}")))
}
