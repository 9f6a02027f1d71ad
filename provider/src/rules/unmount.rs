//! Unpublishing: the steps of a publish in reverse, each complete only on OK.

use std::{iter::repeat_n, path::PathBuf};

use super::{
    Env, attachment,
    drive::Setback,
    job::{Ending, Job, Then},
    lookup, mount, roster,
    start::Start,
    takeover::UNRECORDED,
};
use crate::model::{
    AccessMode, Asset, AssetState, BackendId, Call, Capability, Facts, Guard, HolderName, Intent,
    Mark, MemberName, MemberState, Mount, OperationState, Publication, Read, Reason, Record,
    Release, Result, Schedule, Slot, Step, Text, Work, Write, refuse,
};

pub fn start(
    tx: &mut impl Write,
    env: &Env<'_>,
    disk: &Asset,
    holder: &HolderName,
    release: Release,
    member: Option<&MemberName>,
) -> Result<Start> {
    let (at, force) = (&disk.at, release == Release::Force);
    let Some(mut publication) = holding(tx, env, disk, holder, member)? else {
        hurry_what_outlived_its_hold(tx, env, disk, holder, force)?;
        if force {
            attachment::give_up(tx, at.id, member.unwrap_or(&env.me.member))?;
        }
        return Ok(Start::Done(not_held(tx, env, disk, holder, member)?));
    };
    let mut left = 0;
    if let Some(hold) = publication.holds.get_mut(holder) {
        hold.count = if release == Release::Once {
            hold.count.saturating_sub(1)
        } else {
            0
        };
        left = hold.count;
    }
    tx.put(&publication)?;
    if left > 0 {
        return Ok(Start::Done(Ending::finished(format!(
            "{holder} still holds {at} {left} more times"
        ))));
    }

    clear_the_way(tx, env, &publication, holder, force)?;
    // Leaving a shared path takes no call, so it need not wait for work that may be stuck.
    if stays_for_another(tx, &publication, holder)? {
        publication.holds.remove(holder);
        tx.put(&publication)?;
        return Ok(Start::Done(stays_mounted(&publication)));
    }
    let mut job = Job::queued(
        tx,
        env,
        disk,
        Work::Unmount {
            holder: holder.clone(),
            force,
        },
    )?;
    job.intent.pinned_to = Some(publication.member);
    keep_delete_last(tx, &mut job)?;
    Ok(job.into())
}

/// The publication whose hold is meant. The same name on a live member is another process,
/// which only `member` can mean.
fn holding(
    tx: &impl Read,
    env: &Env<'_>,
    disk: &Asset,
    holder: &HolderName,
    member: Option<&MemberName>,
) -> Result<Option<Publication>> {
    let at = &disk.at;
    let mut holding = lookup::publications(tx, at.id)?;
    holding.retain(|publication| publication.holds.contains_key(holder));
    let meant = member.unwrap_or(&env.me.member);
    if let Some(found) = holding.iter().position(|it| it.member == *meant) {
        return Ok(Some(holding.swap_remove(found)));
    }
    match (member, holding.as_slice()) {
        (Some(member), _) => roster::named(tx, member).map(|_| None),
        (None, []) => Ok(None),
        (None, [only]) if roster::named(tx, &only.member)?.state != MemberState::Active => {
            Ok(holding.pop())
        }
        (None, [first, ..]) => refuse!(
            Reason::Held,
            "{holder} does not hold {at} on this member, but on {}; if that is the one you mean, add `--member {}`",
            lookup::listed(holding.iter().map(|it| &it.member)),
            first.member
        ),
    }
}

/// Unpublishing twice is harmless, but a mistyped name must show.
fn not_held(
    tx: &impl Read,
    env: &Env<'_>,
    disk: &Asset,
    holder: &HolderName,
    member: Option<&MemberName>,
) -> Result<Ending> {
    let mut holders = Vec::new();
    for publication in lookup::publications(tx, disk.at.id)? {
        holders.extend(publication.holds.keys().map(|name| {
            match publication.member == env.me.member {
                true => name.to_string(),
                false => format!("{name} on member {}", publication.member),
            }
        }));
    }
    let there = member.map_or_else(String::new, |member| format!(" on member {member}"));
    let ending = Ending::finished(format!("{holder} does not hold {}{there}", disk.at));
    Ok(match holders.is_empty() {
        true => ending,
        false => ending.and(format!("it is held by {}", lookup::listed(holders))),
    })
}

/// A teardown goes by its holder's name even once the hold has gone, and can still be stuck.
fn hurry_what_outlived_its_hold(
    tx: &mut impl Write,
    env: &Env<'_>,
    disk: &Asset,
    holder: &HolderName,
    force: bool,
) -> Result<()> {
    for intent in lookup::lane(tx, disk.at.id)? {
        if matches!(&intent.work, Work::Unmount { holder: of, .. } if of == holder)
            && let Some(publication) = mount::publication(tx, &intent)?
        {
            clear_the_way(tx, env, &publication, holder, force)?;
        }
    }
    Ok(())
}

/// A delete has not begun while a publication is on record, and it may never end: a new
/// teardown must not wait for it, or for the final leftover that it can become.
pub fn keep_delete_last(tx: &mut impl Write, teardown: &mut Job) -> Result<()> {
    let disk = lookup::asset_of(tx, &teardown.intent)?;
    let last = lookup::lane(tx, disk.at.id)?.pop();
    if let Some(mut delete) = last.filter(|last| matches!(last.work, Work::Delete(_))) {
        std::mem::swap(&mut delete.position, &mut teardown.intent.position);
        tx.put(&delete)?;
    }
    Ok(())
}

/// Whether the holder's path has another holder, whom no failing publish can take away.
fn stays_for_another(
    tx: &impl Read,
    publication: &Publication,
    holder: &HolderName,
) -> Result<bool> {
    let slot = publication.holds.get(holder).map(|hold| hold.slot);
    let lane = lookup::lane(tx, publication.disk.id)?;
    let is_tentative = |name: &HolderName| {
        let mut work = lane.iter().map(|intent| &intent.work);
        work.any(|it| matches!(it, Work::Mount(mount) if mount.counted && mount.holder == *name))
    };
    Ok((publication.active()).any(|(name, hold)| Some(hold.slot) == slot && !is_tentative(name)))
}

fn stays_mounted(publication: &Publication) -> Ending {
    let others = lookup::listed(publication.active().map(|(name, _)| name));
    Ending::finished(format!("it stays mounted for {others}"))
}

/// Calls off the holder's unfinished publishes, and hurries the teardowns ahead in the lane.
fn clear_the_way(
    tx: &mut impl Write,
    env: &Env<'_>,
    publication: &Publication,
    holder: &HolderName,
    force: bool,
) -> Result<()> {
    for intent in lookup::lane(tx, publication.disk.id)? {
        if intent.pinned_to.as_ref() != Some(&publication.member) {
            continue;
        }
        let mut job = Job::load(tx, intent)?;
        if matches!(&job.intent.work, Work::Mount(mount) if mount.holder == *holder) {
            let _ = mount::roll_back(
                tx,
                env,
                &mut job,
                Ending::new(
                    OperationState::Cancelled,
                    format!("{holder} was unpublished"),
                ),
            )?;
        }
        if let Work::Unmount { force: forced, .. } = &mut job.intent.work {
            *forced |= force;
            job.intent.progress.schedule = Schedule::Now;
            job.hand_back(tx, Then::Continue)?;
        }
    }
    Ok(())
}

/// The last step that stands and that no holder needs.
pub fn next_step(publication: &Publication) -> Option<Step> {
    next_step_but(publication, |_| false)
}

fn next_step_but(publication: &Publication, is_left: impl Fn(Slot) -> bool) -> Option<Step> {
    let needed = |slot| publication.active().any(|(_, hold)| hold.slot == slot);
    let standing =
        || (publication.targets.iter()).filter(|(_, it)| it.mark != Mark::Down || it.is_guarded);
    let spare = standing().find(|(slot, it)| !it.inherited && !needed(**slot) && !is_left(**slot));
    match spare {
        Some((slot, _)) => Some(Step::Unpublish(*slot)),
        None if publication.active().next().is_some() || publication.has_inherited() => None,
        None if standing().next().is_some() => None,
        None if publication.stage != Mark::Down => Some(Step::Unstage),
        None if publication.attach != Mark::Down => Some(Step::Detach),
        None => None,
    }
}

/// A teardown's next step. Another holder's path is left to that holder's teardown, which may
/// have a user to wait for.
pub fn next(tx: &impl Read, intent: &Intent) -> Result<Option<(Publication, Step)>> {
    let (Some(publication), Work::Unmount { holder, .. }) =
        (mount::publication(tx, intent)?, &intent.work)
    else {
        return Ok(None);
    };
    let slot_of = |name| publication.holds.get(name).map(|hold| hold.slot);
    let lane = lookup::lane(tx, publication.disk.id)?;
    let is_anothers = |slot| {
        slot_of(holder) != Some(slot)
            && lane.iter().any(|other| {
                other.pinned_to == intent.pinned_to
                    && matches!(&other.work, Work::Unmount { holder, .. } if slot_of(holder) == Some(slot))
            })
    };
    let step = next_step_but(&publication, is_anothers);
    Ok(step.map(|step| (publication, step)))
}

/// The holder stays on record until nothing of its publish stands.
pub fn finish_if_down(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
    if let Some((_, step)) = next(tx, &job.intent)? {
        return match is_dropped(env, job, step) {
            true => lowered(tx, env, job, step).map(Some),
            false => Ok(None),
        };
    }
    let mut ending = Ending::FINISHED;
    if let (Some(mut publication), Work::Unmount { holder, .. }) =
        (mount::publication(tx, &job.intent)?, &job.intent.work)
    {
        let slot = publication.holds.get(holder).map(|hold| hold.slot);
        if publication.active().any(|(name, _)| name == holder) {
            let why = format!("{holder} has published the disk again, so it stays mounted");
            ending = Ending::new(OperationState::Cancelled, why);
        } else if publication
            .active()
            .any(|(_, hold)| Some(hold.slot) == slot)
        {
            ending = stays_mounted(&publication);
        }
        attachment::leave_former_nodes(tx, env, &mut publication)?;
        let Publication { holds, targets, .. } = &mut publication;
        holds.retain(|name, hold| name != holder || hold.count > 0);
        targets.retain(|slot, it| it.inherited || holds.values().any(|hold| hold.slot == *slot));
        if holds.is_empty() {
            if publication.has_inherited() {
                ending = Ending::finished(
                    "it stays mounted for a user that no record knows; see `diskward reconcile`",
                );
            }
            tx.delete::<Publication>(&publication.key())?;
        } else {
            tx.put(&publication)?;
        }
    }
    job.end(tx, env, ending)?;
    Ok(Some(Then::Close))
}

/// Whether the step is a detach for a plugin that no longer attaches. An unstage that the
/// plugin can no longer do is done by hand instead, and so is brought back if it was parked.
pub fn is_dropped(env: &Env<'_>, job: &mut Job, step: Step) -> bool {
    let Some(facts) = env.host.facts(&job.intent.site.plugin) else {
        return false;
    };
    let schedule = &mut job.intent.progress.schedule;
    if step == Step::Unstage && !stages(&facts) && *schedule == Schedule::Parked {
        *schedule = Schedule::Now;
    }
    let is_dropped = step == Step::Detach && facts.has_stopped_attaching();
    if is_dropped {
        job.note(
            env,
            "the plugin no longer attaches, so there is nothing to detach",
        );
    }
    is_dropped
}

/// A socket without a Node service says nothing of what the driver does.
fn stages(facts: &Facts) -> bool {
    facts.has(Capability::StageUnstageVolume) || !facts.has(Capability::NodeService)
}

pub fn call(tx: &mut impl Write, intent: &Intent, facts: &Facts) -> Result<Option<(Step, Call)>> {
    let next = next(tx, intent)?;
    next.map(|(publication, step)| lower(tx, intent, facts, publication, step))
        .transpose()
}

/// The call that undoes a step, which from now on may not stand.
pub fn lower(
    tx: &mut impl Write,
    intent: &Intent,
    facts: &Facts,
    mut publication: Publication,
    step: Step,
) -> Result<(Step, Call)> {
    if let Some(mark) = publication.mark_of(step) {
        *mark = Mark::Unknown;
    }
    tx.put(&publication)?;
    let id = lookup::volume_of(intent, &lookup::asset_of(tx, intent)?)?.id;
    Ok((step, undo(intent, facts, publication, step, id)?))
}

pub fn undo(
    intent: &Intent,
    facts: &Facts,
    publication: Publication,
    step: Step,
    id: BackendId,
) -> Result<Call> {
    let is_repair = matches!(intent.work, Work::Mount(_));
    Ok(match step {
        Step::Unpublish(slot) => Call::Unpublish {
            id,
            target: publication.target_path(slot),
            guard: match &intent.work {
                Work::Mount(mount) if mount.is_thorough => Guard::Swapped,
                Work::Mount(_) => Guard::Kept,
                _ => Guard::Lifted,
            },
        },
        Step::Unstage => Call::Unstage {
            id,
            staging: publication.staging_path(),
            again: match intent.progress.failures > 0 && !is_repair {
                true => published(&publication),
                false => Vec::new(),
            },
            by_hand: !stages(facts),
        },
        _ => Call::Detach {
            id,
            node_id: publication
                .node_id
                .ok_or_else(|| lookup::lacks(intent, "node id"))?,
        },
    })
}

/// Each target, as often as it may have been published. Some drivers count every replay and
/// repair, and refuse to unstage until each has been undone.
fn published(publication: &Publication) -> Vec<PathBuf> {
    let repaired = (publication.repairs.iter()).flat_map(|(slot, n)| repeat_n(slot, (*n).into()));
    let slots = publication.targets.keys().chain(repaired);
    slots.map(|slot| publication.target_path(*slot)).collect()
}

/// A step has been undone. The job may be a repair, or a teardown that has been cancelled.
pub fn lowered(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, step: Step) -> Result<Then> {
    if let Some(mut publication) = mount::publication(tx, &job.intent)? {
        publication.settle(step, Mark::Down);
        if let (Work::Mount(_), Step::Unpublish(slot)) = (&job.intent.work, step)
            && let Some(target) = publication.targets.get_mut(&slot)
        {
            target.is_guarded = true;
            let repairs = publication.repairs.entry(slot).or_default();
            *repairs = repairs.saturating_add(1);
        }
        if step == Step::Detach {
            attachment::detached(tx, env, &job.intent, &mut publication)?;
        }
        tx.put(&publication)?;
    }
    job.next_step();
    Ok(Then::Continue)
}

/// Gives the holder its hold back, and brings up again whatever has come down.
pub fn call_off(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, ending: Ending) -> Result<Then> {
    let disk = lookup::asset_of(tx, &job.intent)?;
    let Work::Unmount { holder, force } = job.intent.work.clone() else {
        return Err(lookup::lacks(&job.intent, "teardown"));
    };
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
    let Some(mut publication) = mount::publication(tx, &job.intent)? else {
        return too_late("the disk has been taken down");
    };
    let is_taken = disk.spec.access.mode == AccessMode::SingleNodeSingleWriter
        && publication.active().any(|(name, _)| *name != holder);
    match publication.holds.get_mut(&holder) {
        Some(hold) if !is_taken => hold.count = hold.count.max(1),
        Some(_) | None => return too_late("the hold has gone"),
    }
    tx.put(&publication)?;
    job.end(
        tx,
        env,
        ending.and(format!("{holder} still holds the disk")),
    )?;
    job.intent.work = Work::Mount(Mount::new(holder, false));
    job.next_step();
    Ok(Then::Continue)
}

pub fn is_forced(job: &Job) -> bool {
    matches!(job.intent.work, Work::Unmount { force: true, .. })
}

pub fn set_back(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    setback: &Setback,
) -> Result<Then> {
    if !matches!(
        setback.step,
        Step::Unpublish(_) | Step::Unstage | Step::Detach
    ) {
        // This was the last call of the publish that the teardown replaced.
        job.next_step();
        return Ok(Then::Continue);
    }
    if is_forced(job) {
        pass_over(tx, env, job, setback.step)
    } else {
        Ok(job.persist(env, setback.class))
    }
}

/// An override must work when the plugin never will again.
pub fn skip_if_forced(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
    if !is_forced(job) {
        return Ok(None);
    }
    let next = next(tx, &job.intent)?;
    next.map(|(_, step)| pass_over(tx, env, job, step))
        .transpose()
}

/// The override goes on the record of every unpublish that waits for this step.
pub fn pass_over(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, step: Step) -> Result<Then> {
    let record = |job: &mut Job| {
        if let (Work::Unmount { force: true, .. }, Some(operation)) =
            (job.intent.work.clone(), job.operation())
        {
            operation.note(
                env.now,
                format!("{} was passed over by force", step.method()),
            );
            operation.message = Some(Text::new(
                "a step was passed over by force, so the volume may still be mounted or attached",
            ));
        }
    };
    record(job);
    for intent in lookup::lane(tx, lookup::asset_of(tx, &job.intent)?.at.id)? {
        if intent.id != job.intent.id && intent.pinned_to == job.intent.pinned_to {
            let mut waiting = Job::load(tx, intent)?;
            record(&mut waiting);
            waiting.write(tx, Then::Continue)?;
        }
    }
    if step == Step::Detach
        && let Some(mut publication) = mount::publication(tx, &job.intent)?
    {
        publication.attach_stalled_at = None;
        publication.former_nodes.clear();
        tx.put(&publication)?;
    }
    lowered(tx, env, job, step)
}
