//! Taking a disk off a member that cannot be asked to release it.
//!
//! That splits its teardown in two. Any member detaches it, and until that succeeds the publication
//! stays on record and keeps the disk off other nodes. The mounts are left to `evict`.

use super::{attachment, teardown};
use crate::{
    model::{
        Asset, AssetName, Call, Detachment, Eviction, Facts, MemberName, MemberState, OperationKey,
        Publication, Reason, Record, Result, Side, Step, StepState, Text, Work, Write, refuse,
    },
    rules::core::{
        Admission, Cx, Ending, Env, FailedCall, Job, Kind, Start, Success, Then, lookup, queue,
    },
};

pub fn start(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    member: &MemberName,
    force: bool,
) -> Result<Start> {
    let disk = &cx.disk(name)?;
    let (tx, env) = (&mut *cx.tx, cx.env);
    let at = &disk.at;
    let found = tx.get::<Publication>(&Publication::key_of(at.id, member))?;
    let state = lookup::member(tx, member)?.state;
    let (Some(mut publication), Some(volume)) = (found, disk.backend_id.clone()) else {
        let nothing = format!("{at} is not on member {member}");
        return Ok(Start::finished(nothing));
    };
    if state == MemberState::Active {
        if force && let Some(key) = force_unfinished(tx, disk, member)? {
            return Ok(Start::Join(key));
        }
        refuse!(
            Reason::WrongState,
            "member {member} is active, and may be using {at}; unpublish it instead"
        );
    }
    if call_off(tx, env, &mut publication)? {
        publication.attach_stalled_at = Some(env.now);
    }
    let was_attaching = attachment::may_land(env, &disk.site, &publication);
    publication.holds.clear();
    publication.own_all();

    // An attach that was under way could land after our detach, so the member repeats that.
    let only_there = disk.site.member.is_some();
    let mut stale = publication.clone();
    publication.former_nodes.clear();
    if !only_there && !was_attaching && stale.former_nodes.is_empty() {
        stale.attach = StepState::Down;
    }
    if stale.stands() {
        let publication = stale;
        let work = Work::Evict(Box::new(Eviction {
            volume,
            name: at.name.clone(),
            publication,
            is_loose: false,
        }));
        Job::unqueued(env, disk, member, "eviction", work).hand_back(tx, Then::Continue)?;
    }
    publication.targets.clear();
    publication.binds.clear();
    publication.troubles.clear();
    publication.attach_stalled_at = None;
    publication.stage_stale = false;
    publication.stage = StepState::Down;
    if only_there || publication.attach == StepState::Down {
        tx.delete::<Publication>(&publication.key())?;
        return Ok(Start::finished(format!(
            "no call could take {at} off member {member}, which lets go of it when it returns"
        )));
    }
    publication.attach = StepState::Unknown;
    tx.put(&publication)?;
    let member = member.clone();
    let mut job = Job::queued(tx, env, disk, Work::Detach(Detachment { member, force }))?;
    teardown::keep_delete_last(tx, &mut job)?;
    Ok(job.into())
}

impl<T: Write> Kind<T> for Detachment {
    fn without_call(&self, cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        teardown::without_call(cx, |cx, _| finish(cx, &self.member))
    }

    fn call(&self, cx: &mut Cx<'_, T>, facts: &Facts) -> Result<Option<(Step, Call)>> {
        teardown::next_call(cx.tx, cx.job, facts)
    }

    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then> {
        let _ = teardown::undone(cx, success.step)?;
        finish(cx, &self.member)
    }

    fn failed(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        if !self.force {
            // Without an operation it could not be retried, so it is never parked.
            return Ok(match cx.job.intent.operation {
                Some(_) => cx.persist(failure.class),
                None => cx.back_off(),
            });
        }
        if let Some(operation) = cx.job.operation() {
            let warning = "the detach was skipped by force, so the volume may still be attached";
            operation.message = Some(Text::new(warning));
        }
        let _ = teardown::undone(cx, failure.step)?;
        finish(cx, &self.member)
    }

    fn withdraw(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        cx.end(ending)?;
        Ok(Then::Continue)
    }

    fn cancel(&self, cx: &mut Cx<'_, T>, _: Ending) -> Result<Then> {
        cx.job
            .refuse_cancel("a detach must finish once it has begun")
    }
}

/// The publication stays if the member is back, and a publish there waits behind this.
fn finish(cx: &mut Cx<'_, impl Write>, member: &MemberName) -> Result<Then> {
    if let Some(key) = (cx.job.intent.asset).map(|disk| Publication::key_of(disk.id, member))
        && let Some(publication) = cx.tx.get::<Publication>(&key)?
        && publication.holds.is_empty()
    {
        cx.tx.delete::<Publication>(&key)?;
    }
    cx.finish()
}

/// A detach that is stuck can be overridden even after its member has returned.
fn force_unfinished(
    tx: &mut impl Write,
    disk: &Asset,
    from: &MemberName,
) -> Result<Option<OperationKey>> {
    for mut intent in queue::of(tx, disk.at.id)? {
        if let Some(Detachment { member, force }) = intent.work.as_detach_mut()
            && member == from
        {
            *force = true;
            let key = intent.operation.clone();
            Job::load(tx, intent)?.retry_now(tx)?;
            return Ok(key);
        }
    }
    Ok(None)
}

/// Ends the work on the publication, and says whether an attach was left in doubt.
fn call_off(tx: &mut impl Write, env: &Env<'_>, publication: &mut Publication) -> Result<bool> {
    let (member, mut was_attaching) = (publication.member.clone(), false);
    for intent in queue::of(tx, publication.disk.id)? {
        let work = &intent.work;
        let is_on_node = work.is_publish()
            || work.is_unpublish()
            || work.as_expand().is_some_and(|it| it.on == Side::Node);
        let about = (work.as_detach().map(|it| &it.member))
            .or(intent.pinned_to.as_ref().filter(|_| is_on_node));
        if about != Some(&member) {
            continue;
        }
        let mut job = Job::load(tx, intent)?;
        job.check_idle(tx)?;
        if let Some(flight) = job.intent.progress.flight {
            was_attaching |= flight.step == Step::Attach;
            if let Some(mark) = publication.state_of(flight.step) {
                *mark = StepState::Unknown;
            }
        }
        let why = format!("an operator detached the disk from member {member}");
        job.end(tx, env, Ending::failed(why))?;
        job.hand_back(tx, Then::Close)?;
    }
    Ok(was_attaching)
}
