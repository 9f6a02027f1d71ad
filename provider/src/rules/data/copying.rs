//! The step that copies data. The rules only record it: the engine or the caller does the work.

use std::path::PathBuf;

use crate::{
    model::{
        Asset, AssetKind, AssetName, CopyProgress, Error, MemberName, Operation, OperationKey,
        Publication, Read, Reason, Request, Result, Signal, Text, Transfer, Write, refuse,
    },
    rules::core::{Admission, Ending, Env, Start, lookup, operations},
};

pub fn start(cx: &mut Admission<'_, impl Write>, transfer: &Transfer) -> Result<Start> {
    cx.disk(&transfer.disk)?;
    cx.operation.member = Some(cx.env.me.member.clone());
    Ok(Start::Outside)
}

/// One end of a copy.
pub struct End {
    pub disk: Asset,
    /// `None` while its mount is being repaired.
    pub path: Option<PathBuf>,
}

/// Refuses if the disk has been taken from the copy.
pub fn end(
    tx: &impl Read,
    member: &MemberName,
    transfer: &Transfer,
    name: &AssetName,
) -> Result<End> {
    let (disk, holder) = (lookup::named(tx, AssetKind::Disk, name)?, &transfer.holder);
    match tx.get::<Publication>(&Publication::key_of(disk.at.id, member))? {
        Some(it) if it.active().any(|(name, _)| name == holder) => Ok(End {
            path: it.path_for(holder),
            disk,
        }),
        Some(_) | None => refuse!(
            Reason::WrongState,
            "{} was unpublished under the copy",
            disk.at
        ),
    }
}

pub fn transfer_of(step: &Operation) -> Option<&Transfer> {
    match &step.request {
        Some(Request::CopyData(transfer)) => Some(transfer),
        _ => None,
    }
}

fn pending(tx: &impl Read, key: &OperationKey) -> Result<Operation> {
    let step = lookup::operation(tx, key)?;
    if !step.is_pending() {
        refuse!(Reason::TooLate, "the copy has ended as {}", step.state);
    }
    Ok(step)
}

/// Comes before the first byte is written, so that a later attempt knows whose the bytes are.
pub fn begin_attempt(tx: &mut impl Write, env: &Env<'_>, key: &OperationKey) -> Result<()> {
    let mut step = pending(tx, key)?;
    step.attempts = step.attempts.saturating_add(1);
    step.note(env.now, "began");
    tx.put(&step)
}

/// It is shown on the operation that the caller knows of.
pub fn report(tx: &mut impl Write, key: &OperationKey, progress: CopyProgress) -> Result<()> {
    let mut whole = lookup::operation(tx, pending(tx, key)?.part_of.as_ref().unwrap_or(key))?;
    whole.progress = Some(progress);
    tx.signal(Signal::Operation(whole.key.clone()));
    tx.put(&whole)
}

/// Does nothing to a step that has ended.
pub fn conclude(
    tx: &mut impl Write,
    env: &Env<'_>,
    key: &OperationKey,
    error: Option<&Text>,
) -> Result<()> {
    let step = lookup::operation(tx, key)?;
    let (Some(transfer), Some(member), true) =
        (transfer_of(&step), &step.member, step.is_pending())
    else {
        return Ok(());
    };
    let kept = transfer
        .disks()
        .try_for_each(|it| end(tx, member, transfer, it).map(drop));
    let ending = match (error, kept) {
        (_, Err(Error::Refused(why))) => Ending::failed(why.message.as_str()),
        (_, Err(other)) => return Err(other),
        (Some(error), _) => Ending::failed(error.as_str()),
        (None, Ok(())) => Ending::FINISHED,
    };
    operations::end(tx, env, step, ending).map(drop)
}
