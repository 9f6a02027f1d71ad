//! Status updates and leader epochs. Each check is in the transaction of the write
//! that it guards, so a deposed leader can never slip one in.

use std::sync::Arc;

use crate::{
    model::{
        Caller, Framework, FrameworkName, KeyPart, Leader, Operation, OperationId, OperationKey,
        OperationState, Read, Reason, Result, Signal, Update, UpdateId, Write, refuse,
    },
    rules::core::{Ending, Env, Start, lookup, operations},
};

/// Refuses a leader that has been replaced, or whose framework is retired.
pub fn check_leader(tx: &impl Read, leader: &Leader) -> Result<Option<Framework>> {
    let (name, epoch) = (&leader.framework, leader.epoch);
    match tx.get::<Framework>(name.as_str())? {
        Some(known) if known.retired => refuse!(
            Reason::Retired,
            "an operator has retired framework {name}; use another name"
        ),
        Some(Framework { epoch: current, .. }) if current > epoch => refuse!(
            Reason::StaleEpoch { current },
            "framework {name} has a newer leader: its epoch is {current}, and yours is {epoch}"
        ),
        known => Ok(known),
    }
}

/// Lets a leader act if its epoch is the highest seen, which it then is durably.
pub fn lead(tx: &mut impl Write, leader: &Leader) -> Result<Framework> {
    let (name, epoch) = (&leader.framework, leader.epoch);
    let framework = match check_leader(tx, leader)? {
        Some(known) if known.epoch == epoch => return Ok(known),
        Some(known) => Framework { epoch, ..known },
        None => Framework {
            name: name.clone(),
            epoch,
            next_sequence: 0,
            unacknowledged: 0,
            retired: false,
        },
    };
    tx.put(&framework)?;
    tx.signal(Signal::Framework(name.clone()));
    Ok(framework)
}

pub fn admit(tx: &mut impl Write, caller: &Caller) -> Result<Option<Framework>> {
    match caller {
        Caller::Framework(leader) => lead(tx, leader).map(Some),
        Caller::Operator | Caller::ContainerEngine => Ok(None),
    }
}

/// A retired framework's last leader can still be acted for, since its work must be stoppable.
pub fn admit_to_cancel(tx: &mut impl Write, caller: &Caller) -> Result<()> {
    if let Caller::Framework(leader) = caller
        && let Some(known) = tx.get::<Framework>(leader.framework.as_str())?
        && known.retired
        && known.epoch <= leader.epoch
    {
        let epoch = leader.epoch;
        return tx.put(&Framework { epoch, ..known });
    }
    admit(tx, caller).map(drop)
}

/// Updates are never discarded, so what is bounded is the taking on of more.
pub fn check_backlog(env: &Env<'_>, framework: &Framework) -> Result<()> {
    let (name, unacknowledged) = (&framework.name, framework.unacknowledged);
    let limit = env.catalog.limits.unacknowledged_updates;
    if unacknowledged >= limit {
        refuse!(
            Reason::Backlog,
            "framework {name} has {unacknowledged} unacknowledged updates, and the limit is {limit}; subscribe and acknowledge them first"
        );
    }
    Ok(())
}

pub fn acknowledge(
    tx: &mut impl Write,
    env: &Env<'_>,
    leader: &Leader,
    id: UpdateId,
) -> Result<()> {
    lookup::check_live(tx, env)?;
    let mut framework = lead(tx, leader)?;
    match tx.get::<Update>(&Update::key_of(&framework.name, id))? {
        None => refuse!(
            Reason::NotFound,
            "framework {} has no status update {id}",
            framework.name
        ),
        Some(update) if update.acknowledged_at.is_some() => Ok(()),
        Some(update) => {
            close(tx, env, update)?;
            framework.unacknowledged = framework.unacknowledged.saturating_sub(1);
            tx.put(&framework)
        }
    }
}

fn close(tx: &mut impl Write, env: &Env<'_>, update: Update) -> Result<()> {
    let key = OperationKey {
        framework: Some(update.framework.clone()),
        id: update.operation.clone(),
    };
    if let Some(mut operation) = tx.get::<Operation>(&key.key())? {
        operation.unacknowledged = operation.unacknowledged.saturating_sub(1);
        operation.touched_at = env.now;
        tx.put(&operation)?;
    }
    tx.put(&Update {
        acknowledged_at: Some(env.now),
        ..update
    })
}

/// The latest state of each id. One that we never saw is written off first, so that
/// a submission still on its way cannot make a disk the framework has given up on.
pub fn reconcile(
    tx: &mut impl Write,
    env: &Env<'_>,
    leader: &Leader,
    ids: &[OperationId],
) -> Result<Vec<Operation>> {
    lookup::check_live(tx, env)?;
    let framework = lead(tx, leader)?;
    let mut operations = Vec::with_capacity(ids.len());
    for id in ids {
        let key = OperationKey {
            framework: Some(framework.name.clone()),
            id: id.clone(),
        };
        operations.push(match lookup::by_id(tx, &key)? {
            Some(operation) => operation,
            None => {
                let ending = Ending::new(
                    OperationState::Dropped,
                    "no operation with this id is on record, and none can now be submitted",
                );
                let operation = Operation::new(key, None, env.now);
                Arc::unwrap_or_clone(operations::end(tx, env, operation, ending)?)
            }
        });
    }
    Ok(operations)
}

/// The framework's disks stay, for an operator to deal with, and its pending work goes on.
pub fn retire(tx: &mut impl Write, env: &Env<'_>, name: &FrameworkName) -> Result<Start> {
    let Some(framework) = tx.get::<Framework>(name.as_str())? else {
        refuse!(
            Reason::NotFound,
            "there is no framework {name}; `diskward framework list` shows those on record"
        );
    };
    for update in tx.all::<Update>(Update::BY_QUEUE, &name.prefix())? {
        close(tx, env, update)?;
    }
    let discarded = framework.unacknowledged;
    tx.put(&Framework {
        retired: true,
        unacknowledged: 0,
        ..framework
    })?;
    tx.signal(Signal::Framework(name.clone()));
    Ok(Start::finished(format!(
        "{discarded} unacknowledged updates were discarded"
    )))
}
