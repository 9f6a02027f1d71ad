//! Bringing a holder's path up, whether for the first time or as a repair.
//!
//! It looks first. A path that is sound takes no call. What is spoilt is torn down, and then
//! attach, stage and publish are called, each only where it is advertised.

use super::{
    Env, attachment, cancel,
    drive::Setback,
    job::{Ending, Job, Then},
    lookup,
    mount::{self, of, wanted},
    mounts, resize, unmount, users,
    verdict::Verdict,
};
use crate::model::{
    Asset, Call, Capability, Class, Code, Condition, Facts, Flaw, Intent, Look, Mark, Mount,
    MountFlags, Part, Publication, Read, Reply, Result, Sight, Slot, Step, Work, Write,
};

fn change(job: &mut Job, change: impl FnOnce(&mut Mount)) {
    if let Work::Mount(mount) = &mut job.intent.work {
        change(mount);
    }
}

pub fn finish_if_up(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
    let Some((publication, slot)) = wanted(tx, &job.intent)? else {
        let ending = Ending::failed("its hold was released");
        return mount::roll_back(tx, env, job, ending).map(Some);
    };
    let mount = of(&job.intent)?;
    if !mount.published {
        return Ok(None);
    }
    if publication.path_for(&mount.holder).is_none() {
        change(job, |it| (it.published, it.looked) = (false, false));
        return Ok(Some(Then::Continue));
    }
    let can_grow = (env.host.facts(&job.intent.site.plugin))
        .is_none_or(|facts| facts.has(Capability::NodeExpandVolume));
    let disk = lookup::asset_of(tx, &job.intent)?;
    if can_grow && disk.size.is_some() && resize::is_due(&disk, &publication, slot) {
        return Ok(None);
    }
    hand_over(tx, &job.intent)?;
    job.finish(tx, env).map(Some)
}

/// A target that was taken over is its holder's once the publish has succeeded, and no sooner.
fn hand_over(tx: &mut impl Write, intent: &Intent) -> Result<()> {
    match wanted(tx, intent)? {
        Some((mut publication, slot)) if publication.has_inherited() => {
            publication.own(slot);
            tx.put(&publication)
        }
        Some(_) | None => Ok(()),
    }
}

/// Nothing that is on record is relied on until the kernel has been asked.
pub fn look_due(tx: &impl Read, intent: &Intent) -> Result<Option<Look>> {
    if !matches!(&intent.work, Work::Mount(mount) if !mount.looked) {
        return Ok(None);
    }
    let publication = mount::publication(tx, intent)?;
    Ok(publication
        .filter(Publication::stands)
        .map(|it| it.look(None)))
}

pub fn looked(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, sight: &Sight) -> Result<Then> {
    let Some((mut publication, slot)) = wanted(tx, &job.intent)? else {
        return Ok(Then::Continue);
    };
    mounts::compare(&mut publication, sight, env.now);
    let seen = |part| sight.parts.get(&part).copied();
    let (own, staging) = (seen(Part::Target(slot)), seen(Part::Staging));
    let is_up = publication.path_for(&of(&job.intent)?.holder).is_some();
    let is_sound = is_up && own == Some(Condition::Sound);
    let hung = [Part::Target(slot), Part::Staging]
        .into_iter()
        .find(|part| !is_sound && seen(*part) == Some(Condition::Flawed(Flaw::Hung)));
    if !is_up && hung.is_none() {
        publication.attach.distrust();
        // A staging that serves other paths is the one thing that has just been seen to work.
        if staging != Some(Condition::Sound) || !publication.has_live_target() {
            publication.stage.distrust();
        }
    }
    tx.put(&publication)?;
    if let Some(part) = hung {
        return wait_for_answer(tx, env, job, &publication, slot, part);
    }
    job.intent.progress.waits_for = None;
    change(job, |it| (it.looked, it.published) = (true, is_sound));
    Ok(Then::Continue)
}

fn wait_for_answer(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    publication: &Publication,
    slot: Slot,
    part: Part,
) -> Result<Then> {
    let path = publication.dir.join(part.file_name());
    let is_up = (publication.targets.get(&slot)).is_some_and(|it| it.mark == Mark::Up);
    let patience = env.policy(&job.intent.site).give_up_after;
    let since = *job.intent.progress.patience_from.get_or_insert(env.now);
    match job.intent.operation {
        // The finding stays, and the next check looks again.
        None if is_up => Ok(Then::Close),
        Some(_) if env.now >= since + patience => {
            let why = format!("the mount at {} does not answer", path.display());
            cancel::withdraw(tx, env, job, Ending::failed(why))
        }
        Some(_) | None => {
            let what = format!("the mount at {}, which does not answer", path.display());
            users::wait(tx, env, job, what)
        }
    }
}

/// Fits the record to the plugin and the profile as they are now, as far as no live mount rests
/// on what it was. Says whether it changed anything.
pub fn follow_plugin(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    facts: &Facts,
) -> Result<bool> {
    if !matches!(&job.intent.work, Work::Mount(mount) if !mount.published) {
        return Ok(false);
    }
    let Some(mut publication) = mount::publication(tx, &job.intent)? else {
        return Ok(false);
    };
    // Anything that stands from here on is this job's own doing.
    let was_unlooked = !of(&job.intent)?.looked;
    change(job, |it| it.looked = true);
    let (before, disk) = (publication.clone(), lookup::asset_of(tx, &job.intent)?);
    let flags = flags_now(env, &disk);
    let is_free = !publication.has_live_target();
    let mut is_outdated = attachment::follow(env, &disk, &mut publication, facts);
    // An attempt in doubt is replayed as it was.
    if is_free && publication.flags != flags && !job.intent.progress.doubt {
        (publication.flags, is_outdated) = (flags, true);
    }
    if is_outdated {
        mounts::spoil_all(&mut publication);
    }
    attachment::leave_former_nodes(tx, env, &mut publication)?;
    let is_changed = publication != before;
    if is_changed {
        tx.put(&publication)?;
    }
    Ok(is_changed || was_unlooked)
}

/// As [`Publication::flags`] has them.
fn flags_now(env: &Env<'_>, disk: &Asset) -> Option<MountFlags> {
    let now = env.catalog.flags_now(&disk.site.plugin, &disk.spec);
    now.filter(|_| now != disk.spec.access.flags()).cloned()
}

pub fn next(tx: &impl Read, intent: &Intent, facts: &Facts) -> Result<Option<(Publication, Step)>> {
    let Some((publication, slot)) = wanted(tx, intent)? else {
        return Ok(None);
    };
    let mut spoilt = publication.targets.iter().filter(|(_, it)| it.spoilt);
    // Other holders' targets are left to their own repairs, unless what is under them must go.
    let must_all_go = publication.stage_spoilt || !publication.former_nodes.is_empty();
    let spoilt = spoilt.find(|(other, _)| **other == slot || must_all_go);
    let step = if of(intent)?.published {
        Step::NodeExpand
    } else if let Some((slot, _)) = spoilt {
        Step::Unpublish(*slot)
    } else if publication.stage_spoilt {
        Step::Unstage
    } else if facts.has(Capability::PublishUnpublishVolume) && publication.attach != Mark::Up {
        Step::Attach
    } else if facts.has(Capability::StageUnstageVolume) && publication.stage != Mark::Up {
        Step::Stage
    } else {
        Step::Publish(slot)
    };
    Ok(Some((publication, step)))
}

pub fn call(tx: &mut impl Write, intent: &Intent, facts: &Facts) -> Result<Option<(Step, Call)>> {
    let (Some((publication, step)), Some((_, slot))) =
        (next(tx, intent, facts)?, wanted(tx, intent)?)
    else {
        return Ok(None);
    };
    let disk = lookup::asset_of(tx, intent)?;
    let volume = mount::volume(intent, &disk, &publication)?;
    let publish_context = publication.publish_context.clone();
    let call = match step {
        Step::Unpublish(_) | Step::Unstage => {
            return unmount::lower(tx, intent, facts, publication, step).map(Some);
        }
        Step::NodeExpand => {
            let call = |size| resize::node_call(&publication, slot, volume, size);
            return Ok(disk.size.map(call));
        }
        Step::Attach => attachment::call(tx, intent, facts, publication, volume)?,
        Step::Stage => Call::Stage {
            volume,
            publish_context,
            staging: publication.staging_path(),
        },
        _ => Call::Publish {
            volume,
            publish_context,
            staging: (publication.staged_at())
                .filter(|_| facts.has(Capability::StageUnstageVolume)),
            target: publication.target_path(slot),
            read_only: publication.is_read_only(slot),
        },
    };
    Ok(Some((step, call)))
}

/// A step succeeded. The job may meanwhile have become a teardown, which must then undo it.
pub fn raised(tx: &mut impl Write, job: &mut Job, step: Step, reply: Reply) -> Result<Then> {
    if let Some(mut publication) = mount::publication(tx, &job.intent)? {
        publication.settle(step, Mark::Up);
        match (step, reply) {
            (_, Reply::Attached { publish_context }) => {
                publication.publish_context = publish_context;
            }
            (Step::Publish(slot), _) => mounts::cure(&mut publication, slot),
            _ => {}
        }
        tx.put(&publication)?;
    }
    change(job, |it| it.published |= matches!(step, Step::Publish(_)));
    job.next_step();
    Ok(Then::Continue)
}

/// A step that may have taken effect must be redone or undone before anything relies on it.
pub fn unsettle(tx: &mut impl Write, intent: &Intent, step: Step) -> Result<()> {
    if matches!(step, Step::Attach | Step::Stage | Step::Publish(_))
        && let Some(mut publication) = mount::publication(tx, intent)?
        && let Some(mark @ Mark::Down) = publication.mark_of(step)
    {
        *mark = Mark::Unknown;
        tx.put(&publication)?;
    }
    Ok(())
}

/// What a failed call says of the marks, whatever the job has meanwhile become. Drivers mount
/// and then refuse, so no code clears a stage or a publish but one that says there is no such call.
pub fn note_failure(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &Job,
    setback: &Setback,
) -> Result<()> {
    let (step, class) = (setback.step, setback.class);
    let has_run = class != Class::NotSent && setback.code != Some(Code::Unimplemented);
    match step {
        Step::Stage | Step::Publish(_) if has_run => unsettle(tx, &job.intent, step),
        Step::Attach if class.raises_doubt() => {
            unsettle(tx, &job.intent, step)?;
            attachment::stalled(tx, env, &job.intent, setback)
        }
        _ => Ok(()),
    }
}

pub fn set_back(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    setback: &Setback,
) -> Result<Then> {
    let is_answer = !matches!(setback.class, Class::NotSent | Class::Transient);
    let mut is_owed_another = false;
    match setback.step {
        Step::NodeExpand if setback.verdict == Verdict::Retry => return Ok(job.back_off(env)),
        // A disk that is mounted but not yet grown is still usable.
        Step::NodeExpand => {
            let (publication, mount) = (mount::publication(tx, &job.intent)?, of(&job.intent)?);
            if publication.is_none_or(|it| it.path_for(&mount.holder).is_none()) {
                job.next_step();
                return Ok(Then::Continue);
            }
            let message = format!(
                "the disk is published, but has not grown to its new size: {}",
                setback.error
            );
            hand_over(tx, &job.intent)?;
            job.end(tx, env, Ending::finished(message))?;
            return Ok(Then::Close);
        }
        // Drivers fail to undo what is no longer there. The publish will show if it matters.
        step @ (Step::Unpublish(_) | Step::Unstage | Step::Detach) if is_answer => {
            pass_over(tx, job, step)?;
            job.next_step();
            return Ok(Then::Continue);
        }
        _ if is_answer => is_owed_another = start_over(tx, job, setback)?,
        _ => {}
    }
    match (&job.intent.operation, setback.verdict) {
        _ if is_owed_another => Ok(job.back_off(env)),
        (None, _) => Ok(job.persist(env, setback.class)),
        (Some(_), Verdict::Retry) => Ok(job.back_off(env)),
        (Some(_), _) => cancel::withdraw(tx, env, job, Ending::failed(setback.error.as_str())),
    }
}

/// Has a repair go on without undoing a step, which is then replayed instead.
pub fn pass_over(tx: &mut impl Write, job: &Job, step: Step) -> Result<()> {
    let Some(mut publication) = mount::publication(tx, &job.intent)? else {
        return Ok(());
    };
    publication.settle(step, Mark::Unknown);
    tx.put(&publication)
}

/// The next attempt looks again, undoes what failed, and trusts no earlier step. Says whether
/// this was a repair's first failure, which may only mean that its teardown was not thorough.
fn start_over(tx: &mut impl Write, job: &mut Job, setback: &Setback) -> Result<bool> {
    let (step, Some((mut publication, slot))) = (setback.step, wanted(tx, &job.intent)?) else {
        return Ok(false);
    };
    let own = publication.targets.get_mut(&slot);
    let mut is_repair = false;
    if let Some(own) = own.filter(|it| !it.is_live() && step != Step::Attach) {
        is_repair = own.ailment.is_some();
        if is_repair {
            own.mark = Mark::Unknown;
        }
        publication.set_spoilt(Part::Target(slot), true);
    }
    // A former attachment may be what refuses the new one, and it waits for the staging.
    let is_blocked = step == Step::Attach && !publication.former_nodes.is_empty();
    if (step == Step::Stage || is_blocked) && !publication.has_live_target() {
        mounts::spoil_all(&mut publication);
    }
    let is_first = !of(&job.intent)?.started_over;
    let is_believed = matches!(
        setback.code,
        None | Some(Code::AlreadyExists | Code::FailedPrecondition)
    );
    change(job, |it| {
        (it.looked, it.started_over) = (false, true);
        it.is_thorough = is_first || is_believed;
    });
    tx.put(&publication)?;
    Ok(is_repair && is_first)
}
