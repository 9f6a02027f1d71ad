//! Undoing publish, stage and attach, in that order. A step is undone only once the plugin says OK.
//! Unpublishes, detaches, evictions and repairs all take these steps.

use std::{iter::repeat_n, path::PathBuf};

use super::attachment;
use crate::{
    model::{
        Call, Capability, Facts, Guard, Intent, NextAttempt, Publication, Read, Result, Slot, Step,
        StepState, Unpublishing, Write,
    },
    rules::core::{Cx, Job, Then, lookup, queue},
};

/// The publication that the work takes down. An eviction has its own copy.
fn load(tx: &impl Read, intent: &Intent) -> Result<Option<Publication>> {
    match (intent.eviction(), intent.work.as_detach(), intent.asset) {
        (Some(eviction), ..) => Ok(Some(eviction.publication.clone())),
        (_, Some(from), Some(disk)) => tx.get(&Publication::key_of(disk.id, &from.member)),
        _ => lookup::publication(tx, intent),
    }
}

fn store(tx: &mut impl Write, job: &mut Job, publication: Publication) -> Result<()> {
    match job.intent.work.as_evict_mut() {
        Some(eviction) => eviction.publication = publication,
        None => tx.put(&publication)?,
    }
    Ok(())
}

/// The last step that stands and that no holder needs.
pub fn next_step(publication: &Publication) -> Option<Step> {
    next_step_but(publication, |_| false)
}

fn next_step_but(publication: &Publication, is_left: impl Fn(Slot) -> bool) -> Option<Step> {
    let needed = |slot| publication.active().any(|(_, hold)| hold.slot == slot);
    let state = || {
        (publication.targets.iter()).filter(|(_, it)| it.mark != StepState::Down || it.is_guarded)
    };
    let spare = state().find(|(slot, it)| !it.inherited && !needed(**slot) && !is_left(**slot));
    match spare {
        Some((slot, _)) => Some(Step::Unpublish(*slot)),
        None if publication.active().next().is_some() || publication.has_inherited() => None,
        None if state().next().is_some() => None,
        None if publication.stage != StepState::Down => Some(Step::Unstage),
        None if publication.attach != StepState::Down => Some(Step::Detach),
        None => None,
    }
}

/// The step that an unpublish, a detach or an eviction undoes next.
pub fn next(tx: &impl Read, intent: &Intent) -> Result<Option<(Publication, Step)>> {
    let Some(publication) = load(tx, intent)? else {
        return Ok(None);
    };
    let step = if let Some(Unpublishing { holder, .. }) = intent.work.as_unpublish() {
        // Another holder's path is left to that holder's unpublish, which may have a user to wait for.
        let slot_of = |name| publication.holds.get(name).map(|hold| hold.slot);
        let queue = queue::of(tx, publication.disk.id)?;
        let here = queue.iter().filter(|it| it.pinned_to == intent.pinned_to);
        let leaving: Vec<_> = here
            .filter_map(|it| slot_of(&it.work.as_unpublish()?.holder))
            .collect();
        next_step_but(&publication, |slot| {
            slot_of(holder) != Some(slot) && leaving.contains(&slot)
        })
    } else if intent.work.is_detach() {
        (publication.attach != StepState::Down).then_some(Step::Detach)
    } else {
        next_step(&publication)
    };
    Ok(step.map(|step| (publication, step)))
}

/// Skips a step that the plugin no longer has, and calls `finish` once no step is left.
pub fn without_call<T: Write>(
    cx: &mut Cx<'_, T>,
    finish: impl FnOnce(&mut Cx<'_, T>, Option<Publication>) -> Result<Then>,
) -> Result<Option<Then>> {
    match next(cx.tx, &cx.job.intent)? {
        Some((_, step)) if is_dropped(cx, step) => undone(cx, step).map(Some),
        Some(_) => Ok(None),
        None => {
            let publication = load(cx.tx, &cx.job.intent)?;
            finish(cx, publication).map(Some)
        }
    }
}

/// Whether the step is a detach for a plugin that no longer attaches. An unstage that the
/// plugin can no longer do is done by hand instead, and so is brought back if it was parked.
fn is_dropped(cx: &mut Cx<'_, impl Write>, step: Step) -> bool {
    let Some(facts) = cx.facts() else {
        return false;
    };
    let next_attempt = &mut cx.job.intent.progress.next_attempt;
    if step == Step::Unstage && !stages(&facts) && *next_attempt == NextAttempt::Parked {
        *next_attempt = NextAttempt::Now;
    }
    let is_dropped = step == Step::Detach && facts.has_stopped_attaching();
    if is_dropped {
        cx.note("the plugin no longer attaches, so there is nothing to detach");
    }
    is_dropped
}

/// A socket without a Node service says nothing of what the driver does.
fn stages(facts: &Facts) -> bool {
    facts.has(Capability::StageUnstageVolume) || !facts.has(Capability::NodeService)
}

pub fn next_call(
    tx: &mut impl Write,
    job: &mut Job,
    facts: &Facts,
) -> Result<Option<(Step, Call)>> {
    let next = next(tx, &job.intent)?;
    next.map(|(publication, step)| call(tx, job, facts, publication, step))
        .transpose()
}

/// The call that undoes a step, which from now on may not stand.
pub fn call(
    tx: &mut impl Write,
    job: &mut Job,
    facts: &Facts,
    mut publication: Publication,
    step: Step,
) -> Result<(Step, Call)> {
    let (intent, repair) = (&job.intent, job.intent.work.as_publish());
    let id = match intent.eviction() {
        Some(eviction) => eviction.volume.clone(),
        None => lookup::volume_of(intent, &lookup::asset_of(tx, intent)?)?.id,
    };
    let call = match step {
        Step::Unpublish(slot) => Call::Unpublish {
            id,
            target: publication.target_path(slot),
            guard: match repair {
                Some(it) if it.is_thorough => Guard::Swapped,
                Some(_) => Guard::Kept,
                None => Guard::Lifted,
            },
        },
        Step::Unstage => Call::Unstage {
            id,
            staging: publication.staging_path(),
            again: match intent.progress.failures > 0 && repair.is_none() {
                true => published(&publication),
                false => Vec::new(),
            },
            by_hand: !stages(facts),
        },
        _ => Call::Detach {
            id,
            node_id: (publication.node_id.clone())
                .ok_or_else(|| lookup::lacks(intent, "node id"))?,
        },
    };

    if let Some(mark) = publication.state_of(step) {
        *mark = StepState::Unknown;
    }
    store(tx, job, publication)?;
    Ok((step, call))
}

/// Each target, as often as it may have been published. Some drivers count every replay and
/// repair, and refuse to unstage until each has been undone.
fn published(publication: &Publication) -> Vec<PathBuf> {
    let repaired = (publication.repairs.iter()).flat_map(|(slot, n)| repeat_n(slot, (*n).into()));
    let slots = publication.targets.keys().chain(repaired);
    slots.map(|slot| publication.target_path(*slot)).collect()
}

pub fn undone(cx: &mut Cx<'_, impl Write>, step: Step) -> Result<Then> {
    if let Some(mut publication) = load(cx.tx, &cx.job.intent)? {
        publication.set_state(step, StepState::Down);
        if let (true, Step::Unpublish(slot)) = (cx.job.intent.work.is_publish(), step)
            && let Some(target) = publication.targets.get_mut(&slot)
        {
            target.is_guarded = true;
            let repairs = publication.repairs.entry(slot).or_default();
            *repairs = repairs.saturating_add(1);
        }
        if step == Step::Detach {
            attachment::detached(cx.tx, cx.env, &cx.job.intent, &mut publication)?;
        }
        store(cx.tx, cx.job, publication)?;
    }
    cx.job.next_step();
    Ok(Then::Continue)
}

/// A delete has not begun while a publication is on record, and it may never end: a new
/// teardown must not wait for it, or for the final leftover that it can become.
pub fn keep_delete_last(tx: &mut impl Write, teardown: &mut Job) -> Result<()> {
    let disk = lookup::asset_of(tx, &teardown.intent)?;
    let last = queue::of(tx, disk.at.id)?.pop();
    if let Some(mut delete) = last.filter(|last| last.work.is_delete()) {
        std::mem::swap(&mut delete.position, &mut teardown.intent.position);
        tx.put(&delete)?;
    }
    Ok(())
}
