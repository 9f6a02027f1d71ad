//! The calls of an unpublish. With `force`, a step that cannot be undone is skipped.

use super::{attachment, binds, hold::UNRECORDED, release, steps, teardown, users};
use crate::{
    model::{
        AccessMode, AssetState, Call, Facts, HolderName, OperationState, Part, Publication,
        Publishing, Reason, Record, Result, Step, StepState, Text, Unpublishing, Work, Write,
        refuse,
    },
    rules::core::{
        Cx, Decision, Ending, FailedCall, Job, Kind, Seen, Success, Then, lookup, queue,
    },
};

impl<T: Write> Kind<T> for Unpublishing {
    fn without_call(&self, cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        if teardown::next(cx.tx, &cx.job.intent)?.is_none()
            && cx
                .publication()?
                .is_some_and(|it| !binds::spare(&it, &self.holder).is_empty())
        {
            return Ok(None);
        }
        teardown::without_call(cx, |cx, publication| finish(cx, &self.holder, publication))
    }

    fn prepare(&self, cx: &mut Cx<'_, T>, seen: &mut Seen<'_>) -> Result<Option<Decision>> {
        match teardown::next(cx.tx, &cx.job.intent)? {
            None => binds::remove(cx, seen, &self.holder, self.force, |cx| {
                teardown::without_call(cx, |cx, it| finish(cx, &self.holder, it))
            }),
            // `force` must work when the plugin never will again.
            Some((_, step)) if self.force && seen.facts.is_none() => {
                Ok(Some(Decision::Moved(skip(cx, step)?)))
            }
            Some(_) => Ok(None),
        }
    }

    fn check_users(&self, cx: &mut Cx<'_, T>, seen: &mut Seen<'_>) -> Result<Option<Decision>> {
        let next = teardown::next(cx.tx, &cx.job.intent)?;
        users::check(cx, seen, next, |cx, publication, step, report| {
            match &report.user {
                Some(user) if self.force => {
                    cx.note(format!("the disk is in use by {user}"));
                    skip(cx, step).map(Some)
                }
                // Whatever the plugin answered, the kernel has a staging that must go first.
                _ if !self.force && step == Step::Detach && report.stands(Part::Staging) => {
                    let stage = StepState::Unknown;
                    cx.tx.put(&Publication {
                        stage,
                        ..publication
                    })?;
                    Ok(Some(Then::Continue))
                }
                _ => Ok(None),
            }
        })
    }

    fn call(&self, cx: &mut Cx<'_, T>, facts: &Facts) -> Result<Option<(Step, Call)>> {
        teardown::next_call(cx.tx, cx.job, facts)
    }

    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then> {
        steps::succeeded(cx, success)
    }

    fn failed(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        steps::failed(cx, failure)?;
        if !failure.step.is_teardown() {
            // This was the last call of the publish that the teardown replaced.
            cx.job.next_step();
            return Ok(Then::Continue);
        }
        if self.force {
            skip(cx, failure.step)
        } else {
            Ok(cx.persist(failure.class))
        }
    }

    fn withdraw(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        cx.end(ending)?;
        Ok(Then::Continue)
    }

    /// Gives the holder its hold back, and brings up again whatever has come down.
    fn cancel(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        let disk = cx.asset()?;
        let Self { holder, force } = self.clone();
        let too_late = |why: &str| {
            refuse!(
                Reason::TooLate,
                "the unpublish of {} cannot be cancelled: {why}",
                disk.at
            )
        };
        if force || holder.as_str() == UNRECORDED {
            return too_late("an override must finish once it has begun");
        }
        if disk.state == AssetState::Destroying {
            return too_late("a destroy waits behind it; cancel that first");
        }
        if disk.trash.is_some() {
            return too_late("the disk is in the trash");
        }
        let Some(mut publication) = cx.publication()? else {
            return too_late("the disk has been taken down");
        };
        let is_taken = disk.spec.access.mode == AccessMode::SingleNodeSingleWriter
            && publication.active().any(|(name, _)| *name != holder);
        match publication.holds.get_mut(&holder) {
            Some(hold) if !is_taken => hold.count = hold.count.max(1),
            Some(_) | None => return too_late("the hold has gone"),
        }
        cx.tx.put(&publication)?;
        cx.end(ending.and(format!("{holder} still holds the disk")))?;
        cx.job.intent.work = Work::Publish(Publishing::new(holder, false));
        cx.job.next_step();
        Ok(Then::Continue)
    }
}

/// The holder stays on record until nothing of its publish stands.
fn finish(
    cx: &mut Cx<'_, impl Write>,
    holder: &HolderName,
    publication: Option<Publication>,
) -> Result<Then> {
    let mut ending = Ending::FINISHED;
    if let Some(mut publication) = publication {
        let slot = publication.holds.get(holder).map(|hold| hold.slot);
        if publication.active().any(|(name, _)| name == holder) {
            let why = format!("{holder} has published the disk again, so it stays mounted");
            ending = Ending::new(OperationState::Cancelled, why);
        } else if publication.active().any(|(_, it)| Some(it.slot) == slot) {
            ending = release::stays_mounted(&publication);
        }
        let left = binds::spare(&publication, holder);
        if !left.is_empty() && publication.holds.len() > 1 {
            ending = ending.and(format!(
                "{} is in use, and stays mounted until the next unpublish",
                lookup::listed(&left)
            ));
        }
        attachment::leave_former_nodes(cx.tx, cx.env, &mut publication)?;
        let Publication { holds, targets, .. } = &mut publication;
        holds.retain(|name, hold| name != holder || hold.count > 0);
        targets.retain(|slot, it| it.inherited || holds.values().any(|hold| hold.slot == *slot));
        if holds.is_empty() {
            if publication.has_inherited() {
                ending = Ending::finished(
                    "it stays mounted for a user that no record knows; see `diskward reconcile`",
                );
            }
            cx.tx.delete::<Publication>(&publication.key())?;
        } else {
            cx.tx.put(&publication)?;
        }
    }
    cx.close(ending)
}

/// The override goes on the record of every unpublish that waits for this step.
fn skip(cx: &mut Cx<'_, impl Write>, step: Step) -> Result<Then> {
    let record = |job: &mut Job| {
        if job.intent.work.as_unpublish().is_some_and(|it| it.force)
            && let Some(operation) = job.operation()
        {
            let note = format!("{} was skipped by force", step.method());
            operation.note(cx.env.now, note);
            operation.message = Some(Text::new(
                "a step was skipped by force, so the volume may still be mounted or attached",
            ));
        }
    };
    record(cx.job);
    for intent in queue::of(cx.tx, cx.asset()?.at.id)? {
        if intent.id != cx.job.intent.id && intent.pinned_to == cx.job.intent.pinned_to {
            let mut waiting = Job::load(cx.tx, intent)?;
            record(&mut waiting);
            waiting.write(cx.tx, Then::Continue)?;
        }
    }
    if step == Step::Detach
        && let Some(mut publication) = cx.publication()?
    {
        publication.attach_stalled_at = None;
        publication.former_nodes.clear();
        cx.tx.put(&publication)?;
    }
    teardown::undone(cx, step)
}
