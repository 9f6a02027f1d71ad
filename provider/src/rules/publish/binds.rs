//! Showing a target at the directory that its holder has chosen, and giving a new disk its owner.
//!
//! Neither takes a call. The directory is on record from the moment that the publish is accepted,
//! and a [`Task`] brings the machine in line with that: after the target is sound, and again
//! whenever the directory is found to have lost it. A teardown unmounts it just before its target.

use super::{hold, mounts, users};
use crate::{
    model::{
        Bind, BindState, Condition, HolderName, Intent, MountPoint, MountQuery, MountReport, Part,
        Publication, Result, Slot, Task, Text, Write, is_default,
    },
    rules::core::{Cx, Decision, Ending, Seen, Then, lookup},
};

/// What a publish has to do once its target is sound, if anything.
fn to_place(intent: &Intent, publication: &Publication, slot: Slot) -> Result<Option<Task>> {
    let publish = hold::of(intent)?;
    let (mut at, mut ownership) = (Vec::new(), Default::default());
    for (holder, hold) in publication.active().filter(|(_, it)| it.slot == slot) {
        let is_own = *holder == publish.holder;
        // A repair must not undo what somebody has set since.
        if is_own && intent.operation.is_some() {
            ownership = hold.terms.ownership;
        }
        // The others share the target, so its repair may have taken theirs away.

        at.extend(
            hold.terms
                .at
                .iter()
                .filter(|it| is_own || publication.was_placed(it))
                .cloned(),
        );
    }
    at.sort();
    at.dedup();
    let is_due = !publish.placed && (!at.is_empty() || !is_default(&ownership));
    Ok(is_due.then_some(Task::Place {
        slot,
        ownership,
        at,
    }))
}

pub fn is_due(intent: &Intent, publication: &Publication, slot: Slot) -> Result<bool> {
    Ok(to_place(intent, publication, slot)?.is_some())
}

fn with_task(publication: &Publication, task: Task) -> MountQuery {
    MountQuery {
        task: Some(task),
        ..publication.query(None)
    }
}

/// For a publish whose target is sound. `None` if there is nothing to do.
pub fn place(cx: &mut Cx<'_, impl Write>, seen: &mut Seen<'_>) -> Result<Option<Decision>> {
    let Some((publication, slot)) = hold::wanted(cx.tx, &cx.job.intent)? else {
        return Ok(None);
    };
    let Some(task) = to_place(&cx.job.intent, &publication, slot)? else {
        return Ok(None);
    };
    seen.inspect(with_task(&publication, task), |report| {
        placed(cx, publication, slot, report).map(Some)
    })
}

fn placed(
    cx: &mut Cx<'_, impl Write>,
    was: Publication,
    slot: Slot,
    report: &MountReport,
) -> Result<Then> {
    if let Some(Condition::Flawed(_)) = report.parts.get(&Part::Target(slot)) {
        hold::look_again(cx.job);
        return Ok(Then::Continue);
    }
    let (mut publication, outcome) = (was.clone(), &report.placed);
    if let (Some(Task::Place { at, .. }), None) = (&report.of.task, &outcome.error) {
        let shown = at.iter().filter(|it| !outcome.refused.contains_key(it));
        let state = BindState::Up;
        publication
            .binds
            .extend(shown.map(|it| (it.clone(), Bind { slot, state })));
    }
    mounts::save(cx.tx, cx.env, &was, &publication)?;

    let hold = was.holds.get(&hold::of(&cx.job.intent)?.holder);
    let own = hold.and_then(|it| outcome.refused.get(it.terms.at.as_ref()?));
    // Another holder's directory is no reason to fail an operation, and its check has it repaired.
    let any = outcome
        .refused
        .values()
        .next()
        .filter(|_| cx.job.intent.operation.is_none());
    match (outcome.error.as_ref().or(own).or(any), cx.job.operation()) {
        (Some(why), Some(_)) => return hold::roll_back(cx, Ending::failed(why.as_str())),
        (Some(why), None) => return Ok(try_later(cx, why)),
        (None, Some(operation)) if outcome.warning.is_some() => {
            operation.message.clone_from(&outcome.warning);
        }
        (None, _) => {}
    }
    hold::change(cx.job, |it| it.placed = true);
    Ok(Then::Continue)
}

fn try_later(cx: &mut Cx<'_, impl Write>, why: &Text) -> Then {
    let progress = &mut cx.job.intent.progress;
    progress.failures = progress.failures.saturating_add(1);
    progress.failing_since.get_or_insert(cx.env.now);
    progress.last_error = Some(why.clone());
    cx.back_off()
}

/// The directories that go when a holder has left: those that no other hold names.
pub fn spare(publication: &Publication, leaving: &HolderName) -> Vec<MountPoint> {
    let staying = (publication.holds.iter()).filter(|(name, it)| *name != leaving || it.count > 0);
    let named = Vec::from_iter(staying.filter_map(|(_, it)| it.terms.at.as_ref()));
    let is_inherited = |slot| publication.targets.get(slot).is_some_and(|it| it.inherited);
    let binds = publication.binds.iter();
    let spare = binds.filter(|(at, it)| !named.contains(at) && !is_inherited(&it.slot));
    spare.map(|(at, _)| at.clone()).collect()
}

/// For an unpublish that has no step left to undo. `None` if there is nothing to do.
pub fn remove<T: Write>(
    cx: &mut Cx<'_, T>,
    seen: &mut Seen<'_>,
    leaving: &HolderName,
    force: bool,
    finish: impl FnOnce(&mut Cx<'_, T>) -> Result<Option<Then>>,
) -> Result<Option<Decision>> {
    let Some(mut publication) = cx.publication()? else {
        return Ok(None);
    };
    let spare = spare(&publication, leaving);
    if spare.is_empty() {
        return Ok(None);
    }
    seen.inspect(
        with_task(&publication, Task::Remove(spare.clone())),
        |report| {
            match (&report.user, force) {
                (Some(user), false) => {
                    users::wait(cx, format!("{user} to let go of the disk")).map(Some)
                }
                // They stay on record, for the next teardown.
                (Some(user), true) => {
                    cx.note(format!(
                        "{} stays mounted for {user}",
                        lookup::listed(&spare)
                    ));
                    finish(cx)
                }
                (None, _) => {
                    publication.binds.retain(|at, _| !spare.contains(at));
                    cx.tx.put(&publication).map(|()| Some(Then::Continue))
                }
            }
        },
    )
}
