//! Publishing: attach, stage and publish, each only where it is advertised.

use super::{
    Env,
    drive::Setback,
    job::{Ending, Job, Then},
    lookup, resize,
    start::Start,
    verdict::Verdict,
};
use crate::model::{
    AccessMode, Asset, Call, Capability, Facts, Hold, Intent, Mark, Mount, Publication,
    PublishDisk, Read, Reason, Reply, Result, Schedule, Slot, Step, Target, Tenure, Work, Write,
    refuse,
};

/// Bounds a publication's record.
const MAX_HOLDERS: usize = 1024;

pub fn start(
    tx: &mut impl Write,
    env: &Env<'_>,
    disk: &Asset,
    request: &PublishDisk,
) -> Result<Start> {
    lookup::ready(disk)?;
    let (at, holder, me) = (&disk.at, &request.holder, &env.me.member);
    let read_only = request.read_only || disk.spec.access.mode.is_read_only();
    if let Some(home) = disk.site.member.as_ref().filter(|home| *home != me) {
        refuse!(
            Reason::WrongState,
            "{at} lives on member {home}; publish it there"
        );
    }
    let (mut here, elsewhere): (Vec<_>, Vec<_>) = lookup::publications(tx, at.id)?
        .into_iter()
        .partition(|p| p.member == *me);
    check_other_nodes(disk, read_only, &elsewhere)?;

    let mut publication = here.pop().unwrap_or_else(|| {
        let usual = || env.catalog.mount_root.join(at.id.to_string());
        Publication::new(disk, me, request.dir.clone().unwrap_or_else(usual))
    });
    if let Some(dir) = request.dir.as_ref().filter(|dir| **dir != publication.dir) {
        refuse!(
            Reason::Held,
            "{at} is published under {}, not {}; unpublish it first",
            publication.dir.display(),
            dir.display()
        );
    }
    if disk.spec.access.mode == AccessMode::SingleNodeSingleWriter
        && let Some((other, _)) = publication.active().find(|(name, _)| *name != holder)
    {
        refuse!(
            Reason::Held,
            "{at} is {} and is held by {other}; unpublish it first",
            disk.spec.access.mode
        );
    }
    let slot = match publication.holds.get(holder) {
        Some(hold) => hold.slot,
        None if publication.holds.len() >= MAX_HOLDERS => refuse!(
            Reason::Held,
            "{at} already has {MAX_HOLDERS} holders on this node, which is the limit"
        ),
        // A caller that dictates the directory looks for `target` in it.
        None if request.dir.is_none() && disk.spec.access.mode.allows_several_targets() => (0..)
            .map(Slot)
            .find(|slot| !publication.targets.contains_key(slot))
            .unwrap_or_default(),
        None => Slot::default(),
    };
    let target = publication.targets.entry(slot).or_insert(Target {
        read_only,
        mark: Mark::Down,
        inherited: false,
    });
    if target.read_only != read_only {
        let how = if target.read_only {
            "read-only"
        } else {
            "read-write"
        };
        let sharers = publication
            .holds
            .iter()
            .filter(|(_, hold)| hold.slot == slot)
            .map(|(name, _)| name);
        refuse!(
            Reason::Held,
            "{at} is published {how} for {}, at the path that {holder} would get; ask for the same, or unpublish it first",
            lookup::listed(sharers)
        );
    }
    let new = Hold {
        slot,
        tenure: request.tenure,
        count: 0,
        since: env.now,
    };
    let hold = publication.holds.entry(holder.clone()).or_insert(new);
    let counted = hold.count == 0 || request.tenure == Tenure::Counted;
    if hold.count == 0 {
        hold.since = env.now;
    }
    if counted {
        hold.count = hold.count.saturating_add(1);
        hold.tenure = request.tenure;
    }
    tx.put(&publication)?;
    hurry_lane(tx, disk)?;
    Ok(on_this_node(
        tx,
        env,
        disk,
        Work::Mount(Mount {
            holder: holder.clone(),
            counted,
            published: false,
        }),
    )?
    .into())
}

/// A publish must not sit out the back-off, or the parking, of a teardown that it has
/// made needless or of a remount that nobody else can ask for.
fn hurry_lane(tx: &mut impl Write, disk: &Asset) -> Result<()> {
    let head = tx.first::<Intent>(Intent::BY_LANE, &Intent::prefix(disk.at.id))?;
    let Some(mut head) = head.filter(|head| {
        head.progress.schedule != Schedule::Now
            && (head.operation.is_none() || matches!(head.work, Work::Unmount { .. }))
    }) else {
        return Ok(());
    };
    head.progress.schedule = Schedule::Now;
    Job::load(tx, head)?.hand_back(tx, Then::Continue)
}

/// A publication counts until its teardown has finished, whether or not its node answers.
fn check_other_nodes(disk: &Asset, read_only: bool, elsewhere: &[Publication]) -> Result<()> {
    let mode = disk.spec.access.mode;
    let writes = |other: &Publication| other.targets.values().any(|target| !target.read_only);
    let conflicts = |other: &&Publication| {
        // What a detach has yet to cut off may be a writer.
        !mode.spans_nodes()
            || (mode == AccessMode::MultiNodeSingleWriter && !read_only && other.holds.is_empty())
            || (mode == AccessMode::MultiNodeSingleWriter && !read_only && writes(other))
    };
    match elsewhere.iter().find(conflicts) {
        Some(other) if other.holds.is_empty() => refuse!(
            Reason::Held,
            "{} is still being detached from member {}; `diskward op list --state pending` shows how that goes",
            disk.at,
            other.member
        ),
        Some(other) => refuse!(
            Reason::Held,
            "{} is {mode} and is held on member {} by {}; unpublish it first or, if that member is down, see `diskward disk detach`",
            disk.at,
            other.member,
            lookup::listed(other.holds.keys())
        ),
        None => Ok(()),
    }
}

pub fn on_this_node(tx: &impl Read, env: &Env<'_>, disk: &Asset, work: Work) -> Result<Job> {
    let mut job = Job::queued(tx, env, disk, work)?;
    job.intent.pinned_to = Some(env.me.member.clone());
    Ok(job)
}

/// The publication on the intent's node.
pub fn publication(tx: &impl Read, intent: &Intent) -> Result<Option<Publication>> {
    match (&intent.asset, &intent.pinned_to) {
        (Some(disk), Some(member)) => tx.get(&Publication::key_of(disk.id, member)),
        _ => Ok(None),
    }
}

fn of(intent: &Intent) -> Result<&Mount> {
    match &intent.work {
        Work::Mount(mount) => Ok(mount),
        _ => Err(lookup::lacks(intent, "mount")),
    }
}

/// The intent's publication and target, unless its hold has been released.
fn wanted(tx: &impl Read, intent: &Intent) -> Result<Option<(Publication, Slot)>> {
    let holder = &of(intent)?.holder;
    Ok(publication(tx, intent)?.and_then(|publication| {
        let slot = publication
            .holds
            .get(holder)
            .filter(|hold| hold.count > 0)?
            .slot;
        Some((publication, slot))
    }))
}

pub fn finish_if_up(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
    let Some((publication, slot)) = wanted(tx, &job.intent)? else {
        return roll_back(tx, env, job, Ending::failed("its hold was released")).map(Some);
    };
    let mount = of(&job.intent)?;
    let up = mount.published && publication.path_for(&mount.holder).is_some();
    // A read-only file system cannot grow, so that waits for a writer.
    let must_grow =
        !publication.is_read_only(slot) && lookup::asset_of(tx, &job.intent)?.node_expansion_due;
    if !up || must_grow {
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

/// Every publish calls NodePublishVolume itself, so that no path is handed out unchecked.
pub fn call(tx: &mut impl Write, intent: &Intent, facts: &Facts) -> Result<Option<(Step, Call)>> {
    let Some((mut publication, slot)) = wanted(tx, intent)? else {
        return Ok(None);
    };
    let disk = lookup::asset_of(tx, intent)?;
    let volume = lookup::volume_of(intent, &disk)?;
    let publish_context = publication.publish_context.clone();
    let mount = of(intent)?;

    if facts.has(Capability::PublishUnpublishVolume) && publication.attach != Mark::Up {
        // Once an attach may stand, only the id that it was made with can undo it.
        let earlier = publication
            .node_id
            .clone()
            .filter(|_| publication.attach != Mark::Down);
        let node_id = match earlier.or_else(|| Some(facts.node.as_ref()?.id.clone())) {
            Some(id) => id,
            None if intent.operation.is_none() => return Ok(None),
            None => refuse!(
                Reason::Unsupported,
                "plugin {} gives no id for this node, and attaching needs one; check its options",
                intent.site
            ),
        };
        publication.node_id = Some(node_id.clone());
        tx.put(&publication)?;
        let read_only = volume.access.mode.is_read_only() && facts.has(Capability::PublishReadonly);
        return Ok(Some((
            Step::Attach,
            Call::Attach {
                volume,
                node_id,
                read_only,
            },
        )));
    }
    if facts.has(Capability::StageUnstageVolume) && publication.stage != Mark::Up {
        return Ok(Some((
            Step::Stage,
            Call::Stage {
                volume,
                publish_context,
                staging: publication.staging_path(),
            },
        )));
    }
    if let Some(size) = disk
        .size
        .filter(|_| mount.published && publication.path_for(&mount.holder).is_some())
    {
        return Ok(Some(resize::node_call(&publication, slot, volume, size)));
    }
    let mut targets = publication.targets.values();
    let staged_earlier = targets.any(|target| target.mark == Mark::Up);
    let (staging, target) = (publication.staged_at(), publication.target_path(slot));
    Ok(Some((
        Step::Publish(slot),
        Call::Publish {
            volume,
            publish_context,
            staging,
            target,
            read_only: publication.is_read_only(slot),
            staged_earlier,
        },
    )))
}

/// A step succeeded. The job may meanwhile have become a teardown, which must then undo it.
pub fn raised(tx: &mut impl Write, job: &mut Job, step: Step, reply: Reply) -> Result<Then> {
    if let Some(mut publication) = publication(tx, &job.intent)? {
        if let Some(mark) = publication.mark_of(step) {
            *mark = Mark::Up;
        }
        if let Reply::Attached { publish_context } = reply {
            publication.publish_context = publish_context;
        }
        tx.put(&publication)?;
    }
    if let (Step::Publish(_), Work::Mount(mount)) = (step, &mut job.intent.work) {
        mount.published = true;
    }
    job.next_step();
    Ok(Then::Continue)
}

/// A step that may have taken effect must be redone or undone before anything relies on it.
pub fn unsettle(tx: &mut impl Write, job: &Job, step: Step) -> Result<()> {
    if matches!(step, Step::Attach | Step::Stage | Step::Publish(_))
        && let Some(mut publication) = publication(tx, &job.intent)?
        && let Some(mark @ Mark::Down) = publication.mark_of(step)
    {
        *mark = Mark::Unknown;
        tx.put(&publication)?;
    }
    Ok(())
}

/// A disk that is mounted but not yet grown is still usable, so this does not fail the publish.
pub fn expansion_failed(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    setback: &Setback,
) -> Result<Then> {
    if setback.verdict == Verdict::Retry {
        return Ok(job.back_off(env));
    }
    let message = format!(
        "the disk is published, but has not grown to its new size: {}",
        setback.error
    );
    hand_over(tx, &job.intent)?;
    job.end(tx, env, Ending::finished(message))?;
    Ok(Then::Close)
}

/// Takes back what the publish added to the hold, and undoes whatever nobody then needs.
pub fn roll_back(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    ending: Ending,
) -> Result<Then> {
    let Mount {
        holder, counted, ..
    } = of(&job.intent)?.clone();
    if counted
        && let Some(mut publication) = publication(tx, &job.intent)?
        && let Some(hold) = publication.holds.get_mut(&holder)
    {
        hold.count = hold.count.saturating_sub(1);
        tx.put(&publication)?;
    }
    let ending = match wanted(tx, &job.intent)? {
        Some(_) => ending.and(format!("{holder} still holds the disk")),
        None => ending,
    };
    job.end(tx, env, ending)?;
    // An override that waits behind this covers the teardown that it now becomes.
    let lane = lookup::lane(tx, lookup::asset_of(tx, &job.intent)?.at.id)?;
    let force = lane.iter().any(|other| {
        matches!(other.work, Work::Unmount { force: true, .. })
            && other.pinned_to == job.intent.pinned_to
            && other.position > job.intent.position
    });
    job.intent.work = Work::Unmount { holder, force };
    job.next_step();
    Ok(Then::Continue)
}
