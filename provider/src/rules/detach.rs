//! Taking a disk off a member that cannot be asked to let go of it.
//!
//! That splits its teardown in two. Any member *detaches* it, and until that succeeds the
//! publication stays on record and keeps the disk off other nodes. The *eviction* of the
//! stale mounts waits for the member to return. It has its own copy of all that it needs and
//! is in no lane, because meanwhile the disk must be free to move on, or to be destroyed.

use super::{
    Env, attachment,
    drive::Setback,
    job::{Ending, Job, Then},
    lookup, roster,
    start::Start,
    unmount,
};
use crate::model::{
    Asset, AssetKey, AssetState, Call, Code, Eviction, Facts, Intent, IntentId, KeyPart, Mark,
    MemberName, MemberState, OperationKey, Publication, Read, Reason, Record, Result, Schedule,
    Side, Signal, Step, Text, Work, Write, refuse,
};

pub fn start(
    tx: &mut impl Write,
    env: &Env<'_>,
    disk: &Asset,
    member: &MemberName,
    force: bool,
) -> Result<Start> {
    let at = &disk.at;
    let found = tx.get::<Publication>(&Publication::key_of(at.id, member))?;
    let state = roster::named(tx, member)?.state;
    let (Some(mut publication), Some(volume)) = (found, disk.backend_id.clone()) else {
        let nothing = format!("{at} is not on member {member}");
        return Ok(Start::Done(Ending::finished(nothing)));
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
        stale.attach = Mark::Down;
    }
    if stale.stands() {
        let publication = stale;
        let work = Work::Evict(Box::new(Eviction {
            volume,
            name: at.name.clone(),
            publication,
            is_loose: false,
        }));
        apart(env, disk, member, "eviction", work).hand_back(tx, Then::Continue)?;
    }
    publication.targets.clear();
    publication.attach_stalled_at = None;
    publication.stage_spoilt = false;
    publication.stage = Mark::Down;
    if only_there || publication.attach == Mark::Down {
        tx.delete::<Publication>(&publication.key())?;
        return Ok(Start::Done(Ending::finished(format!(
            "no call could take {at} off member {member}, which lets go of it when it returns"
        ))));
    }
    publication.attach = Mark::Unknown;
    tx.put(&publication)?;
    let member = member.clone();
    let mut job = Job::queued(tx, env, disk, Work::Detach { member, force })?;
    unmount::keep_delete_last(tx, &mut job)?;
    Ok(job.into())
}

/// Work for one member that is in no lane.
pub fn apart(env: &Env<'_>, disk: &Asset, member: &MemberName, purpose: &str, work: Work) -> Job {
    let mut job = Job::new(env, disk.site.clone(), work);
    job.intent.id = IntentId(env.derive_id(purpose));
    job.intent.pinned_to = Some(member.clone());
    job.intent.profile = disk.spec.profile.clone();
    job.intent.secrets = disk.spec.secrets.clone();
    job
}

/// A detach that is stuck can be overridden even after its member has returned.
fn force_unfinished(
    tx: &mut impl Write,
    disk: &Asset,
    from: &MemberName,
) -> Result<Option<OperationKey>> {
    for mut intent in lookup::lane(tx, disk.at.id)? {
        if let Work::Detach { member, force } = &mut intent.work
            && member == from
        {
            (*force, intent.progress.schedule) = (true, Schedule::Now);
            let key = intent.operation.clone();
            Job::load(tx, intent)?.hand_back(tx, Then::Continue)?;
            return Ok(key);
        }
    }
    Ok(None)
}

/// Ends the work on the publication, and says whether an attach was left in doubt.
fn call_off(tx: &mut impl Write, env: &Env<'_>, publication: &mut Publication) -> Result<bool> {
    let (member, mut was_attaching) = (publication.member.clone(), false);
    for intent in lookup::lane(tx, publication.disk.id)? {
        let is_about_it = match &intent.work {
            Work::Detach { member: from, .. } => *from == member,
            Work::Mount(_) | Work::Unmount { .. } | Work::Expand { on: Side::Node, .. } => {
                intent.pinned_to.as_ref() == Some(&member)
            }
            _ => false,
        };
        if !is_about_it {
            continue;
        }
        let mut job = Job::load(tx, intent)?;
        job.check_idle(tx)?;
        if let Some(flight) = job.intent.progress.flight {
            was_attaching |= flight.step == Step::Attach;
            if let Some(mark) = publication.mark_of(flight.step) {
                *mark = Mark::Unknown;
            }
        }
        let why = format!("an operator detached the disk from member {member}");
        job.end(tx, env, Ending::failed(why))?;
        job.hand_back(tx, Then::Close)?;
    }
    Ok(was_attaching)
}

/// The publication that a detach is for.
fn publication(tx: &impl Read, intent: &Intent) -> Result<Option<Publication>> {
    match (&intent.asset, &intent.work) {
        (Some(disk), Work::Detach { member, .. }) => tx.get(&Publication::key_of(disk.id, member)),
        _ => Ok(None),
    }
}

/// Ends a detach that the plugin no longer has.
pub fn without_call(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
    let step = match &job.intent.work {
        Work::Evict(eviction) => unmount::next_step(&eviction.publication),
        _ => Some(Step::Detach),
    };
    let dropped = step.filter(|step| unmount::is_dropped(env, job, *step));
    dropped.map(|step| lowered(tx, env, job, step)).transpose()
}

pub fn call(tx: &impl Read, intent: &Intent, facts: &Facts) -> Result<Option<(Step, Call)>> {
    let (publication, step, volume) = match &intent.work {
        Work::Evict(eviction) => {
            let Eviction {
                volume,
                publication,
                ..
            } = Eviction::clone(eviction);
            let step = unmount::next_step(&publication);
            (Some(publication), step, volume)
        }
        _ => {
            let volume = lookup::volume_of(intent, &lookup::asset_of(tx, intent)?)?;
            (publication(tx, intent)?, Some(Step::Detach), volume.id)
        }
    };
    let call = |(publication, step)| {
        Ok((
            step,
            unmount::undo(intent, facts, publication, step, volume)?,
        ))
    };
    publication.zip(step).map(call).transpose()
}

/// A step succeeded.
pub fn lowered(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, step: Step) -> Result<Then> {
    if let Work::Evict(eviction) = &mut job.intent.work {
        eviction.publication.settle(step, Mark::Down);
        if eviction.publication.stands() {
            job.next_step();
            return Ok(Then::Continue);
        }
        let mut publication = eviction.publication.clone();
        attachment::detached(tx, env, &job.intent, &mut publication)?;
        tx.signal(Signal::Plugin(job.intent.site.plugin.clone()));
    }
    match publication(tx, &job.intent)? {
        // The member is back, and a publish there waits behind this.
        Some(publication) if !publication.holds.is_empty() => tx.put(&Publication {
            attach: Mark::Down,
            attached_read_only: false,
            ..publication
        })?,
        Some(publication) => tx.delete::<Publication>(&publication.key())?,
        None => {}
    }
    job.finish(tx, env)
}

pub fn set_back(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    setback: &Setback,
) -> Result<Then> {
    match &job.intent.work {
        Work::Detach { force: true, .. } => {
            if let Some(operation) = job.operation() {
                let warning =
                    "the detach was passed over by force, so the volume may still be attached";
                operation.message = Some(Text::new(warning));
            }
            return lowered(tx, env, job, setback.step);
        }
        // No attempt can succeed, and a destroy may be waiting behind this.
        Work::Evict(eviction)
            if setback.code == Some(Code::NotFound) && is_gone(tx, &eviction.publication.disk)? =>
        {
            return lowered(tx, env, job, setback.step);
        }
        Work::Evict(_) if job.intent.progress.failures == 1 => {
            tx.signal(Signal::Plugin(job.intent.site.plugin.clone()));
        }
        _ => {}
    }
    // An eviction has no operation by which to be retried, so it is never parked.
    Ok(match job.intent.operation {
        Some(_) => job.persist(env, setback.class),
        None => job.back_off(env),
    })
}

fn is_gone(tx: &impl Read, disk: &AssetKey) -> Result<bool> {
    let state = lookup::asset(tx, disk.id)?.map(|disk| disk.state);
    Ok(matches!(
        state,
        None | Some(AssetState::Missing | AssetState::Destroying)
    ))
}

/// The eviction that a member must finish before it runs an intent. One that is failing or
/// waiting holds up only its own disk, and a loose attachment only for its next attempt.
pub fn eviction_ahead(tx: &impl Read, member: &MemberName, of: &Intent) -> Result<Option<Intent>> {
    if let Work::Evict(own) = &of.work {
        let is_of_disk = |it: &Intent| matches!(&it.work, Work::Evict(other) if other.publication.disk == own.publication.disk);
        return Ok(match own.is_loose {
            true => (tx.all(Intent::BY_EVICTION, &member.prefix())?.into_iter()).find(is_of_disk),
            false => None,
        });
    }
    if let Some(disk) = of
        .asset
        .as_ref()
        .filter(|_| !matches!(of.work, Work::Create(_)))
    {
        let is_due = |it: &Intent| {
            it.pinned_to.as_ref() == Some(member) && it.progress.schedule == Schedule::Now
        };
        if let due @ Some(_) = attachment::loose_of(tx, disk.id)?.into_iter().find(is_due) {
            return Ok(due);
        }
    }
    let evictions = tx.all::<Intent>(Intent::BY_EVICTION, &member.prefix())?;
    Ok(evictions.into_iter().find(|intent| {
        let is_same_disk = matches!(&intent.work, Work::Evict(eviction)
            if Some(&eviction.publication.disk) == of.asset.as_ref());
        let progress = &intent.progress;
        is_same_disk
            || (intent.site == of.site && progress.failures == 0 && progress.waits_for.is_none())
    }))
}
