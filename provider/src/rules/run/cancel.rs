//! Cancelling an operation, and retrying one at once.

use super::{frameworks, kinds, procedure};
use crate::{
    model::{
        Caller, Intent, KeyPart, Operation, OperationId, OperationKey, OperationState, Read,
        Reason, Result, Write, refuse,
    },
    rules::core::{Ending, Env, Job, lookup, queue},
};

/// Against a success, the first commit wins. Cancelling twice is harmless.
pub fn cancel(
    tx: &mut impl Write,
    env: &Env<'_>,
    caller: &Caller,
    id: &OperationId,
) -> Result<Operation> {
    frameworks::admit_to_cancel(tx, caller)?;
    if background(tx, &caller.key(id.clone()))?.is_some() {
        refuse!(
            Reason::TooLate,
            "{id} is diskward's own work, and cannot be cancelled; to end a repair, unpublish the disk"
        );
    }
    let operation = find(tx, env, caller, id)?;
    if operation.state == OperationState::Cancelled {
        return Ok(operation);
    }
    let key = &operation.key;
    if let Some(whole) = operation
        .part_of
        .as_ref()
        .filter(|_| operation.is_pending())
    {
        refuse!(
            Reason::TooLate,
            "{id} is a step of operation {whole}; `diskward op cancel {}` stops the whole",
            whole.arguments(true)
        );
    }
    match procedure::of(tx, &operation)? {
        Some(sequence) => procedure::cancel(tx, env, sequence)?,
        None => {
            let ending = Ending::new(OperationState::Cancelled, "cancelled on request");
            kinds::cancel(tx, env, pending(tx, &operation)?, ending)?;
        }
    }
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
    let step = procedure::of(tx, &operation)?
        .map(|it| procedure::step(tx, &it))
        .transpose()?;
    let intent = match step.flatten().as_ref().unwrap_or(&operation) {
        it if it.is_pending() && it.intent.is_none() => return Ok(operation),
        it => pending(tx, it)?,
    };
    let mut job = Job::load(tx, queue::ahead(tx, &intent)?.unwrap_or(intent))?;
    job.note(env, "retry requested");
    job.retry_now(tx)?;
    lookup::operation(tx, &operation.key)
}

/// The work that nobody asked for, such as a repair, that an id names.
pub fn background(tx: &impl Read, key: &OperationKey) -> Result<Option<Intent>> {
    if key.framework.is_some() || lookup::by_id(tx, key)?.is_some() {
        return Ok(None);
    }
    let intent = tx.get::<Intent>(key.id.as_str())?;
    Ok(intent.filter(|it| it.operation.is_none() && it.is_pending()))
}

/// As [`retry`], if the id is that of [`background`] work. Says whether it is.
pub fn retry_background(tx: &mut impl Write, key: &OperationKey) -> Result<bool> {
    let Some(intent) = background(tx, key)? else {
        return Ok(false);
    };
    let first = queue::ahead(tx, &intent)?.unwrap_or(intent);
    Job::load(tx, first)?.retry_now(tx).map(|()| true)
}

fn find(tx: &impl Read, env: &Env<'_>, caller: &Caller, id: &OperationId) -> Result<Operation> {
    lookup::check_live(tx, env)?;
    lookup::operation(tx, &caller.key(id.clone()))
}

fn pending(tx: &impl Read, operation: &Operation) -> Result<Intent> {
    match operation.intent.map_or(Ok(None), |id| tx.get(&id.key()))? {
        Some(intent) => Ok(intent),
        None => refuse!(
            Reason::TooLate,
            "operation {} has already ended as {}, and that is final",
            operation.key,
            operation.state
        ),
    }
}
