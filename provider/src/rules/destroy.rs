//! Destroying disks and snapshots.

use super::{
    Env, attachment, claims, create, deletion,
    job::{Ending, Job, Then},
    leftover, lookup,
    sources::{self, Prospect},
    start::Start,
};
use crate::model::{
    Asset, AssetKind, AssetState, BackendId, Call, Deletion, Difference, Finding, Intent,
    Operation, OperationState, Read, Reason, Record, Result, Schedule, Standing, Step, Work, Write,
    refuse,
};

pub fn start(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &Operation,
    mut asset: Asset,
    expected: Option<&BackendId>,
) -> Result<Start> {
    let at = asset.at.clone();
    if let Some(expected) = expected.filter(|id| asset.backend_id.as_ref() != Some(id)) {
        let actual = asset
            .backend_id
            .as_ref()
            .map_or("no volume yet".to_owned(), |id| format!("volume {id}"));
        refuse!(
            Reason::VolumeMismatch,
            "{at} holds {actual}, not {expected}"
        );
    }
    if asset.state == AssetState::Creating {
        return interrupt(tx, env, operation, asset);
    }
    if asset.state == AssetState::Destroying {
        return match lookup::lane(tx, at.id)?
            .into_iter()
            .rfind(is_destroy)
            .and_then(|intent| intent.operation)
        {
            Some(key) if key.framework == operation.key.framework => Ok(Start::Join(key)),
            Some(key) => refuse!(
                Reason::WrongState,
                "{at} is being destroyed by operation {key}"
            ),
            None => refuse!(Reason::WrongState, "{at} is being destroyed"),
        };
    }
    if asset.protected {
        refuse!(
            Reason::Protected,
            "{at} is protected; `diskward disk unprotect {}` allows destroying it",
            at.name
        );
    }
    check_unheld(tx, &asset)?;
    sources::check_unread(tx, &asset)?;

    let Some(object) = asset.object() else {
        refuse!(
            Reason::WrongState,
            "{at} has no id on record; forget it instead"
        );
    };
    let (stall, not_before) = match asset.stall.clone() {
        None => (None, None),
        Some(stall) => match sources::prospect(tx, &asset.site, &stall.order)? {
            Prospect::Replayable if !deletion::id_returns(&stall.order.csi_name, &object.id) => {
                (Some(stall), None)
            }
            Prospect::Replayable | Prospect::MayLand => {
                (None, Some(env.window_end(&asset.site, stall.at)))
            }
            Prospect::CannotLand => (None, None),
        },
    };
    let deletion = Deletion {
        object: object.clone(),
        stall,
        was_missing: asset.state == AssetState::Missing,
        was: None,
    };
    let mut job = Job::queued(tx, env, &asset, Work::Delete(deletion))?;
    job.intent.progress.not_before = not_before;
    if at.kind == AssetKind::Disk {
        attachment::hurry(tx, at.id)?;
    }
    claims::set(tx, &object, Standing::Deleting(job.intent.id))?;
    asset.set_state(AssetState::Destroying, env.now);
    tx.put(&asset)?;
    Ok(job.into())
}

fn is_destroy(intent: &Intent) -> bool {
    matches!(intent.work, Work::Delete(_) | Work::Settle(_))
}

/// Destroys an asset still being created: replay, learn the id, delete.
fn interrupt(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &Operation,
    mut asset: Asset,
) -> Result<Start> {
    let Some(intent) = tx.first::<Intent>(Intent::BY_LANE, &Intent::prefix(asset.at.id))? else {
        refuse!(
            Reason::WrongState,
            "{} has no create under way; forget it instead",
            asset.at
        );
    };
    if !matches!(intent.work, Work::Create(_)) {
        refuse!(
            Reason::WrongState,
            "{} is being adopted; `diskward op cancel {}` stops that",
            asset.at,
            asset.created_by.arguments(true)
        );
    }
    let mut job = Job::load(tx, intent)?;
    let ending = Ending::new(
        OperationState::Cancelled,
        format!("destroyed by operation {}", operation.key),
    );
    if create::abandon(tx, env, &mut job, &asset, ending)? == Then::Close {
        job.hand_back(tx, Then::Close)?;
        return Ok(Start::Done(Ending::finished("nothing had been made")));
    }
    job.intent.progress.schedule = Schedule::Now;
    asset.set_state(AssetState::Destroying, env.now);
    tx.put(&asset)?;
    Ok(Start::Follow(Box::new(job)))
}

/// A teardown that is going well only delays the delete, which queues behind it.
fn check_unheld(tx: &impl Read, asset: &Asset) -> Result<()> {
    let at = &asset.at;
    let publications = lookup::publications(tx, at.id)?;
    let holders: Vec<_> = publications
        .iter()
        .flat_map(|p| p.active())
        .map(|(holder, _)| holder)
        .collect();
    if !holders.is_empty() {
        refuse!(
            Reason::Held,
            "{at} is held by {}; unpublish it first",
            lookup::listed(holders)
        );
    }
    for intent in lookup::lane(tx, at.id)? {
        if let (
            Work::Unmount {
                holder,
                force: false,
            },
            Some(error),
        ) = (&intent.work, &intent.progress.last_error)
        {
            refuse!(
                Reason::Held,
                "{at} is still held by {holder}, whose teardown is failing ({error}); `diskward disk unpublish {} --holder {holder} --force` overrides it",
                at.name
            );
        }
    }
    Ok(())
}

pub fn call(kind: AssetKind, id: &BackendId) -> (Step, Call) {
    (
        Step::Delete(kind),
        Call::Delete {
            kind,
            id: id.clone(),
        },
    )
}

fn of(intent: &Intent) -> Result<&Deletion> {
    match &intent.work {
        Work::Delete(deletion) => Ok(deletion),
        _ => Err(lookup::lacks(intent, "deletion")),
    }
}

pub fn deleted(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Then> {
    let Deletion { object, stall, .. } = of(&job.intent)?.clone();
    let mut origin = None;
    if job.intent.asset.is_some() {
        let asset = lookup::asset_of(tx, &job.intent)?;
        tx.delete::<Asset>(&asset.key())?;
        origin = Some(asset.created_by);
    }
    let from = job.intent.created_at;
    leftover::after_delete(tx, env, job, &object, from, origin, stall.map(|it| *it))
}

/// Calls off a delete. If it has a record, no attempt can have carried it out.
pub fn call_off(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, ending: Ending) -> Result<Then> {
    let Deletion {
        object,
        was_missing,
        was,
        ..
    } = of(&job.intent)?.clone();
    if job.intent.asset.is_some() {
        let mut asset = lookup::asset_of(tx, &job.intent)?;
        asset.set_state(
            if was_missing {
                AssetState::Missing
            } else {
                AssetState::Ready
            },
            env.now,
        );
        tx.put(&asset)?;
        claims::set(tx, &object, Standing::Held(asset.at.key()))?;
        if was_missing {
            tx.put(&Finding {
                object: object.clone(),
                difference: Difference::Missing {
                    asset: asset.at.key(),
                    proven: true,
                },
                since: env.now,
            })?;
        }
    } else {
        claims::drop_delete(tx, job, &object, was.unwrap_or(Standing::Released))?;
    }
    let outcome = match job.may_have_taken_effect(tx)? {
        true => format!("an earlier attempt may have deleted {object}"),
        false => format!("{object} was not deleted"),
    };
    job.end(tx, env, ending.and(outcome))?;
    Ok(Then::Close)
}
