//! Unpublishing: the steps of a publish in reverse, each complete only on OK.

use super::{
    Env,
    drive::Setback,
    job::{Ending, Job, Then},
    lookup, mount,
    start::Start,
};
use crate::model::{
    Asset, BackendId, Call, HolderName, Intent, IntentId, Mark, Mount, OperationState, Publication,
    Read, Reason, Record, Release, Result, Schedule, Step, Tenure, Text, Work, Write, refuse,
};

pub fn start(
    tx: &mut impl Write,
    env: &Env<'_>,
    disk: &Asset,
    holder: &HolderName,
    release: Release,
) -> Result<Start> {
    let at = &disk.at;
    let mut holding = lookup::publications(tx, at.id)?;
    holding.retain(|publication| publication.holds.contains_key(holder));
    // Asked on another member, the hold is released where it is, if that is clear.
    let here = holding
        .iter()
        .position(|publication| publication.member == env.me.member);
    let mut publication = match (here, holding.len()) {
        (Some(here), _) => holding.swap_remove(here),
        (None, 0) => {
            hurry_what_outlived_its_hold(tx, env, disk, holder, release == Release::Force)?;
            return Ok(Start::Done(Ending::finished(format!(
                "{holder} does not hold {at}"
            ))));
        }
        (None, 1) => holding.swap_remove(0),
        (None, _) => {
            let nodes = lookup::listed(holding.iter().map(|publication| &publication.member));
            refuse!(
                Reason::InvalidArgument,
                "{holder} holds {at} on members {nodes}; unpublish it on each"
            );
        }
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

    let force = release == Release::Force;
    clear_the_way(tx, env, &publication, holder, force)?;
    // Leaving a shared path takes no call, so it need not wait for work that may be stuck.
    if stays_for_another(tx, &publication, holder)? {
        publication.holds.remove(holder);
        tx.put(&publication)?;
        return Ok(Start::Done(Ending::FINISHED));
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
    let needed = |slot| publication.active().any(|(_, hold)| hold.slot == slot);
    let spare = publication
        .targets
        .iter()
        .find(|(slot, target)| target.mark != Mark::Down && !target.inherited && !needed(**slot));
    match spare {
        Some((slot, _)) => Some(Step::Unpublish(*slot)),
        None if publication.active().next().is_some() || publication.has_inherited() => None,
        None if publication.stage != Mark::Down => Some(Step::Unstage),
        None if publication.attach != Mark::Down => Some(Step::Detach),
        None => None,
    }
}

/// The holder stays on record until nothing of its publish stands.
pub fn finish_if_down(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
    if let (Some(mut publication), Work::Unmount { holder, .. }) =
        (mount::publication(tx, &job.intent)?, &job.intent.work)
    {
        if next_step(&publication).is_some() {
            return Ok(None);
        }
        let Publication { holds, targets, .. } = &mut publication;
        holds.retain(|name, hold| name != holder || hold.count > 0);
        targets.retain(|slot, it| it.inherited || holds.values().any(|hold| hold.slot == *slot));
        if holds.is_empty() {
            if let (true, Some(operation)) = (publication.has_inherited(), job.operation()) {
                operation.message = Some(Text::new(
                    "it stays mounted for a user that no record knows; see `diskward reconcile`",
                ));
            }
            tx.delete::<Publication>(&publication.key())?;
        } else {
            tx.put(&publication)?;
        }
    }
    job.finish(tx, env).map(Some)
}

pub fn call(tx: &mut impl Write, intent: &Intent) -> Result<Option<(Step, Call)>> {
    let Some(mut publication) = mount::publication(tx, intent)? else {
        return Ok(None);
    };
    let Some(step) = next_step(&publication) else {
        return Ok(None);
    };
    if let Some(mark) = publication.mark_of(step) {
        *mark = Mark::Unknown;
    }
    tx.put(&publication)?;
    let id = lookup::volume_of(intent, &lookup::asset_of(tx, intent)?)?.id;
    Ok(Some((step, undo(intent, publication, step, id)?)))
}

pub fn undo(intent: &Intent, publication: Publication, step: Step, id: BackendId) -> Result<Call> {
    Ok(match step {
        Step::Unpublish(slot) => Call::Unpublish {
            id,
            target: publication.target_path(slot),
        },
        Step::Unstage => Call::Unstage {
            id,
            staging: publication.staging_path(),
            // Some drivers count the publish after a reboot as a second one, and
            // refuse to unstage until each has been undone.
            again: (publication.targets.keys())
                .filter(|_| intent.progress.failures > 0)
                .map(|slot| publication.target_path(*slot))
                .collect(),
        },
        _ => Call::Detach {
            id,
            node_id: publication
                .node_id
                .ok_or_else(|| lookup::lacks(intent, "node id"))?,
        },
    })
}

pub fn lowered(tx: &mut impl Write, job: &mut Job, step: Step) -> Result<Then> {
    if let Some(mut publication) = mount::publication(tx, &job.intent)? {
        if let Some(mark) = publication.mark_of(step) {
            *mark = Mark::Down;
        }
        tx.put(&publication)?;
    }
    job.next_step();
    Ok(Then::Continue)
}

fn is_forced(job: &Job) -> bool {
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
    let step = mount::publication(tx, &job.intent)?
        .as_ref()
        .and_then(next_step);
    step.map(|step| pass_over(tx, env, job, step)).transpose()
}

/// The override goes on the record of every unpublish that waits for this step.
fn pass_over(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, step: Step) -> Result<Then> {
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
    lowered(tx, job, step)
}

/// A reboot undoes every mount. Lasting holds get theirs back, and counted ones end.
pub fn after_reboot(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut publication: Publication,
) -> Result<()> {
    let Some(disk) = lookup::asset(tx, &publication.disk)? else {
        return Ok(());
    };
    publication.own_all();
    let Publication {
        attach,
        stage,
        targets,
        holds,
        ..
    } = &mut publication;
    for mark in targets
        .values_mut()
        .map(|target| &mut target.mark)
        .chain([attach, stage])
    {
        if *mark == Mark::Up {
            *mark = Mark::Unknown;
        }
    }
    for (holder, hold) in holds.iter_mut().filter(|(_, hold)| hold.count > 0) {
        let work = match hold.tenure {
            Tenure::Lasting => Work::Mount(Mount {
                holder: holder.clone(),
                counted: false,
                published: false,
            }),
            Tenure::Counted => {
                hold.count = 0;
                Work::Unmount {
                    holder: holder.clone(),
                    force: false,
                }
            }
        };
        let mut job = mount::on_this_node(tx, env, &disk, work)?;
        job.intent.id = IntentId(env.derive_id(&format!("{}/{holder}", disk.at.id)));
        job.hand_back(tx, Then::Continue)?;
    }
    tx.put(&publication)
}
