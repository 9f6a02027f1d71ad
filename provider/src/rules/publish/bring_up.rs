//! Bringing a holder's path up, whether for the first time or as a repair.
//!
//! It asks the kernel first. A path that is sound takes no call. What is broken is torn down, and
//! then attach, stage and publish are called, each only where it is advertised.

use super::{
    attachment, binds,
    hold::{self, change},
    mounts, steps, teardown, topology, users,
};
use crate::{
    model::{
        Asset, Call, Capability, Class, Code, Condition, Facts, Flaw, Intent, MountFlags,
        MountReport, Part, Publication, Publishing, Read, Reason, Result, Slot, Step, StepState,
        Text, Write, refuse,
    },
    rules::{
        core::{
            Abilities, Cx, Decision, Ending, Env, FailedCall, Job, Kind, Seen, Success, Then,
            Verdict, lookup,
        },
        volume::node_expand,
    },
};

impl<T: Write> Kind<T> for Publishing {
    fn check_plugin(&self, tx: &T, intent: &Intent, plugin: &Abilities<'_>) -> Result<()> {
        if !plugin.has(Capability::NodeService) {
            refuse!(
                Reason::Unsupported,
                "plugin {} has no Node service, so it cannot mount; run the driver's node plugin, and name its socket in node_endpoint",
                plugin.site
            );
        }
        let disk = lookup::asset_of(tx, intent)?;
        match plugin.node {
            Some(node) if !topology::reaches(&node.topology, &disk.topology) => refuse!(
                Reason::WrongState,
                "{} can be reached from {}, but this node is in {}; publish it on a node there",
                disk.at,
                lookup::listed(disk.topology.iter().map(topology::spelled)),
                topology::spelled(&node.topology)
            ),
            Some(_) | None => Ok(()),
        }
    }

    fn without_call(&self, cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        let Some((publication, slot)) = hold::wanted(cx.tx, &cx.job.intent)? else {
            let ending = Ending::failed("its hold was released");
            return hold::roll_back(cx, ending).map(Some);
        };

        if !self.published {
            return Ok(None);
        }
        if publication.target_for(&self.holder).is_none() {
            hold::look_again(cx.job);
            return Ok(Some(Then::Continue));
        }
        if binds::is_due(&cx.job.intent, &publication, slot)? {
            return Ok(None);
        }
        let can_grow = (cx.facts()).is_none_or(|it| it.has(Capability::NodeExpandVolume));
        let disk = cx.asset()?;
        if can_grow && disk.size.is_some() && node_expand::is_due(&disk, &publication, slot) {
            return Ok(None);
        }
        hand_over(cx.tx, &cx.job.intent)?;
        cx.finish().map(Some)
    }

    /// Nothing on record is relied on until the kernel has been asked. A sound path needs no plugin.
    fn prepare(&self, cx: &mut Cx<'_, T>, seen: &mut Seen<'_>) -> Result<Option<Decision>> {
        if !self.inspected
            && let Some(publication) = cx.publication()?.filter(Publication::stands)
        {
            return seen.inspect(publication.query(None), |report| {
                inspected(cx, report).map(Some)
            });
        }
        if self.published {
            return binds::place(cx, seen);
        }
        Ok(match seen.facts {
            Some(facts) if follow_plugin(cx, facts)? => Some(Decision::Moved(Then::Continue)),
            _ => None,
        })
    }

    fn check_users(&self, cx: &mut Cx<'_, T>, seen: &mut Seen<'_>) -> Result<Option<Decision>> {
        let next = (seen.facts).map_or(Ok(None), |it| next(cx.tx, &cx.job.intent, it))?;
        let next = next.map(|(publication, _, step)| (publication, step));
        users::check(cx, seen, next, |cx, publication, step, report| {
            if !can_skip(cx.job, &publication, step, report) {
                return Ok(None);
            }
            skip(cx.tx, cx.job, step).map(|()| Some(Then::Continue))
        })
    }

    fn call(&self, cx: &mut Cx<'_, T>, facts: &Facts) -> Result<Option<(Step, Call)>> {
        let intent = &cx.job.intent;
        let Some((publication, slot, step)) = next(cx.tx, intent, facts)? else {
            return Ok(None);
        };
        let disk = lookup::asset_of(cx.tx, intent)?;
        let mut volume = lookup::mounted_volume(intent, &disk, &publication)?;
        if let (Some(key), Some(size)) = (facts.quirks().size_in_context, disk.size) {
            volume.context.insert(key.into(), size.bytes().to_string());
        }
        let publish_context = publication.publish_context.clone();
        let call = match step {
            Step::Unpublish(_) | Step::Unstage => {
                return teardown::call(cx.tx, cx.job, facts, publication, step).map(Some);
            }
            Step::NodeExpand => {
                let call = |size| node_expand::call(&publication, slot, volume, size);
                return Ok(disk.size.map(call));
            }
            Step::Attach => attachment::call(cx.tx, intent, facts, publication, volume)?,
            Step::Stage => Call::Stage {
                volume,
                publish_context,
                staging: publication.staging_path(),
                group: publication.mount_group,
            },
            _ => Call::Publish {
                volume,
                publish_context,
                staging: (publication.staged_at())
                    .filter(|_| facts.has(Capability::StageUnstageVolume)),
                target: publication.target_path(slot),
                read_only: publication.is_read_only(slot),
                group: publication.mount_group,
            },
        };
        Ok(Some((step, call)))
    }

    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then> {
        steps::succeeded(cx, success)
    }

    fn failed(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        steps::failed(cx, failure)?;
        if let Some(then) = node_expand::failed(cx, failure)? {
            return Ok(then);
        }
        let is_answer = !matches!(failure.class, Class::NotSent | Class::Transient);
        let mut is_owed_another = false;
        match failure.step {
            Step::NodeExpand if failure.verdict == Verdict::Retry => return Ok(cx.back_off()),
            // A disk that is mounted but not yet grown is still usable.
            Step::NodeExpand => {
                let publication = cx.publication()?;
                if publication.is_none_or(|it| it.target_for(&self.holder).is_none()) {
                    cx.job.next_step();
                    return Ok(Then::Continue);
                }
                let message = format!(
                    "the disk is published, but has not grown to its new size: {}",
                    failure.error
                );
                hand_over(cx.tx, &cx.job.intent)?;
                return cx.close(Ending::finished(message));
            }
            // Drivers fail to undo what is no longer there. The publish will show if it matters.
            step if step.is_teardown() && is_answer => {
                skip(cx.tx, cx.job, step)?;
                cx.job.next_step();
                return Ok(Then::Continue);
            }
            _ if is_answer => is_owed_another = start_over(cx.tx, cx.job, failure)?,
            _ => {}
        }
        match (&cx.job.intent.operation, failure.verdict) {
            _ if is_owed_another => Ok(cx.back_off()),
            (None, _) => Ok(cx.persist(failure.class)),
            (Some(_), Verdict::Retry) => Ok(cx.back_off()),
            (Some(_), _) => self.withdraw(cx, Ending::failed(failure.error.as_str())),
        }
    }

    fn withdraw(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        hold::roll_back(cx, ending)
    }

    fn refused(&self, cx: &mut Cx<'_, T>, why: Text) -> Result<Then> {
        match cx.job.intent.operation {
            // A repair has no operation to fail, and its holder still needs the disk.
            None => Ok(cx.park(why)),
            Some(_) => self.withdraw(cx, Ending::failed(why.as_str())),
        }
    }

    fn inherit(&self, cx: &mut Cx<'_, T>) {
        hold::look_again(cx.job);
    }
}

/// A target that was taken over is its holder's once the publish has succeeded, and no sooner.
fn hand_over(tx: &mut impl Write, intent: &Intent) -> Result<()> {
    match hold::wanted(tx, intent)? {
        Some((mut publication, slot)) if publication.has_inherited() => {
            publication.own(slot);
            tx.put(&publication)
        }
        Some(_) | None => Ok(()),
    }
}

fn inspected(cx: &mut Cx<'_, impl Write>, report: &MountReport) -> Result<Then> {
    let Some((mut publication, slot)) = hold::wanted(cx.tx, &cx.job.intent)? else {
        return Ok(Then::Continue);
    };
    let was = publication.clone();
    mounts::compare(&mut publication, report, cx.env.now);
    let seen = |part| report.parts.get(&part).copied();
    let (own, staging) = (seen(Part::Target(slot)), seen(Part::Staging));
    let is_up = publication
        .target_for(&hold::of(&cx.job.intent)?.holder)
        .is_some();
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
    mounts::save(cx.tx, cx.env, &was, &publication)?;
    if let Some(part) = hung {
        return wait_for_answer(cx, &publication, slot, part);
    }
    cx.job.intent.progress.waits_for = None;
    change(cx.job, |it| (it.inspected, it.published) = (true, is_sound));
    Ok(Then::Continue)
}

fn wait_for_answer(
    cx: &mut Cx<'_, impl Write>,
    publication: &Publication,
    slot: Slot,
    part: Part,
) -> Result<Then> {
    let path = publication.dir.join(part.file_name());
    let is_up = (publication.targets.get(&slot)).is_some_and(|it| it.mark == StepState::Up);
    let patience = cx.policy().give_up_after;
    let progress = &mut cx.job.intent.progress;
    let since = *progress.patience_from.get_or_insert(cx.env.now);
    match cx.job.intent.operation {
        // The finding stays, and the next check looks again.
        None if is_up => Ok(Then::Close),
        Some(_) if cx.env.now >= since + patience => {
            let why = format!("the mount at {} does not answer", path.display());
            hold::roll_back(cx, Ending::failed(why))
        }
        Some(_) | None => {
            let what = format!("the mount at {}, which does not answer", path.display());
            users::wait(cx, what)
        }
    }
}

/// Fits the record to the plugin and the profile as they are now, as far as no live mount rests
/// on what it was. Says whether it changed anything.
fn follow_plugin(cx: &mut Cx<'_, impl Write>, facts: &Facts) -> Result<bool> {
    let Some(mut publication) = cx.publication()? else {
        return Ok(false);
    };
    // Anything that stands from here on is this job's own doing.
    let was_uninspected = !hold::of(&cx.job.intent)?.inspected;
    change(cx.job, |it| it.inspected = true);
    let (before, disk) = (publication.clone(), cx.asset()?);
    let flags = flags_now(cx.env, &disk);
    let is_free = !publication.has_live_target();
    let mut is_outdated = attachment::follow(cx.env, &disk, &mut publication, facts);
    // An attempt in doubt is replayed as it was.
    if is_free && publication.flags != flags && !cx.job.intent.progress.doubt {
        (publication.flags, is_outdated) = (flags, true);
    }
    if is_outdated {
        mounts::mark_all_stale(&mut publication);
    }
    attachment::leave_former_nodes(cx.tx, cx.env, &mut publication)?;
    let is_changed = publication != before;
    if is_changed {
        cx.tx.put(&publication)?;
    }
    Ok(is_changed || was_uninspected)
}

/// As [`Publication::flags`] has them.
fn flags_now(env: &Env<'_>, disk: &Asset) -> Option<MountFlags> {
    let now = env.catalog.flags_now(&disk.site.plugin, &disk.spec);
    now.filter(|_| now != disk.spec.access.flags()).cloned()
}

fn next(
    tx: &impl Read,
    intent: &Intent,
    facts: &Facts,
) -> Result<Option<(Publication, Slot, Step)>> {
    let Some((publication, slot)) = hold::wanted(tx, intent)? else {
        return Ok(None);
    };
    let mut stale = publication.targets.iter().filter(|(_, it)| it.stale);
    // Other holders' targets are left to their own repairs, unless what is under them must go.
    let must_all_go = publication.stage_stale || !publication.former_nodes.is_empty();
    let stale = stale.find(|(other, _)| **other == slot || must_all_go);
    let step = if hold::of(intent)?.published {
        Step::NodeExpand
    } else if let Some((slot, _)) = stale {
        Step::Unpublish(*slot)
    } else if publication.stage_stale {
        Step::Unstage
    } else if facts.has(Capability::PublishUnpublishVolume) && publication.attach != StepState::Up {
        Step::Attach
    } else if facts.has(Capability::StageUnstageVolume) && publication.stage != StepState::Up {
        Step::Stage
    } else {
        Step::Publish(slot)
    };
    Ok(Some((publication, slot, step)))
}

/// Whether a repair can do without a teardown step, given what the kernel shows.
fn can_skip(job: &Job, publication: &Publication, step: Step, report: &MountReport) -> bool {
    let has_target = (report.parts.keys()).any(|it| *it != Part::Staging && report.stands(*it));
    let is_needed = step == Step::Unstage && (has_target || publication.has_live_target());
    // Only a new mount can put the access right. Anything else can be mounted over again.
    let is_altered = (report.parts.values()).any(|it| *it == Condition::Flawed(Flaw::Altered));
    let has_recovered = matches!(step, Step::Unpublish(slot)
    if report.parts.get(&Part::Target(slot)) == Some(&Condition::Sound)
        && publication.targets.get(&slot).and_then(|it| it.fault).is_some_and(|it| {
            matches!(it.flaw, Flaw::Altered | Flaw::Dead)
        }));
    let is_first_try = job.intent.progress.failures == 0;
    is_needed || (has_recovered && is_first_try) || (report.user.is_some() && !is_altered)
}

/// Has a repair go on without undoing a step, which is then replayed instead.
fn skip(tx: &mut impl Write, job: &Job, step: Step) -> Result<()> {
    let Some(mut publication) = lookup::publication(tx, &job.intent)? else {
        return Ok(());
    };
    publication.set_state(step, StepState::Unknown);
    tx.put(&publication)
}

/// The next attempt looks again, undoes what failed, and trusts no earlier step. Says whether
/// this was a repair's first failure, which may only mean that its teardown was not thorough.
fn start_over(tx: &mut impl Write, job: &mut Job, failure: &FailedCall) -> Result<bool> {
    let (step, Some((mut publication, slot))) = (failure.step, hold::wanted(tx, &job.intent)?)
    else {
        return Ok(false);
    };
    let own = publication.targets.get_mut(&slot);
    let mut is_repair = false;
    if let Some(own) = own.filter(|it| !it.is_live() && step != Step::Attach) {
        is_repair = own.fault.is_some();
        if is_repair {
            own.mark = StepState::Unknown;
        }
        publication.set_stale(Part::Target(slot), true);
    }
    // A former attachment may be what refuses the new one, and it waits for the staging.
    let is_blocked = step == Step::Attach && !publication.former_nodes.is_empty();
    if (step == Step::Stage || is_blocked) && !publication.has_live_target() {
        mounts::mark_all_stale(&mut publication);
    }
    let is_first = !hold::of(&job.intent)?.started_over;
    let is_believed = matches!(
        failure.code,
        None | Some(Code::AlreadyExists | Code::FailedPrecondition)
    );
    change(job, |it| {
        (it.inspected, it.started_over) = (false, true);
        it.is_thorough = is_first || is_believed;
    });
    tx.put(&publication)?;
    Ok(is_repair && is_first)
}
