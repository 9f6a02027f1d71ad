//! Accepting a publish, which takes a hold on the disk, and giving the hold back if it fails.
//! The calls are in `bring_up`.

use super::terms;
use crate::{
    model::{
        AccessMode, Asset, Hold, HoldKind, Intent, NextAttempt, Publication, PublishDisk,
        Publishing, Read, Reason, Result, Slot, Target, Terms, Unpublishing, Work, Write, refuse,
    },
    rules::core::{Admission, Cx, Ending, Env, Job, Start, Then, lookup, queue},
};

/// Unpublishing this holder takes down all of a disk's stray mounts.
pub const UNRECORDED: &str = "unrecorded";

/// Bounds a publication's record.
const MAX_HOLDERS: usize = 1024;

pub fn start(cx: &mut Admission<'_, impl Write>, request: &PublishDisk) -> Result<Start> {
    let disk = &cx.disk(&request.name)?;
    let (tx, env) = (&mut *cx.tx, cx.env);
    cx.operation.member = Some(env.me.member.clone());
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
    // A hold whose publish has failed is over. One that is being taken over goes on, and so does
    // one whose unpublish this calls off, if it had a directory.
    let is_inherited = |slot: &Slot| publication.targets.get(slot).is_some_and(|it| it.inherited);
    let goes_on = |it: &&Hold| {
        it.count > 0
            || is_inherited(&it.slot)
            || (it.terms.at.as_ref()).is_some_and(|at| publication.was_placed(at))
    };
    let held = publication.holds.get(holder).filter(goes_on);
    let earlier_terms = held.map(|it| it.terms.clone());
    let terms = terms::admit(
        tx,
        env,
        (disk, &publication),
        &request.terms,
        earlier_terms.as_ref(),
    )?;
    let shown_there = terms.at.as_ref().and_then(|at| publication.binds.get(at));
    let slot = match (publication.holds.get(holder), shown_there) {
        (Some(hold), _) => hold.slot,
        _ if publication.holds.len() >= MAX_HOLDERS => refuse!(
            Reason::Held,
            "{at} already has {MAX_HOLDERS} holders on this node, which is the limit"
        ),
        (None, Some(bind)) => bind.slot,
        // A caller that dictates the directory looks for `target` in it.
        _ if request.dir.is_none() && disk.spec.access.mode.allows_several_targets() => (0..)
            .map(Slot)
            .find(|slot| !publication.targets.contains_key(slot))
            .unwrap_or_default(),
        _ => Slot::default(),
    };
    if let Some(at) = &terms.at {
        terms::want(&mut publication, at, slot)?;
    }
    if publication.is_unmounted() && publication.holds.is_empty() {
        publication.mount_group = terms.ownership.group;
    }
    let target = (publication.targets.entry(slot)).or_insert(Target::new(read_only));
    if target.read_only != read_only {
        let how = access_word(target.read_only);
        let holds = publication.holds.iter();
        let sharers = holds.filter_map(|(name, hold)| (hold.slot == slot).then_some(name));
        refuse!(
            Reason::Held,
            "{at} is published {how} for {}, at the path that {holder} would get; ask for the same, or unpublish it first",
            lookup::listed(sharers)
        );
    }
    if publication.attached_read_only && !read_only {
        refuse!(
            Reason::Held,
            "{at} is attached to this node read-only, for {}; unpublish it first, and publish its writer before its readers",
            lookup::listed(publication.holds.keys())
        );
    }
    let new = Hold {
        slot,
        hold_kind: request.hold_kind,
        count: 0,
        since: env.now,
        terms: Terms::default(),
    };
    let hold = publication.holds.entry(holder.clone()).or_insert(new);
    let counted = hold.count == 0 || request.hold_kind == HoldKind::Counted;
    if hold.count == 0 {
        hold.since = env.now;
    }
    let earlier_terms = earlier_terms.filter(|it| *it != terms).map(Box::new);
    hold.terms = terms;
    if counted {
        hold.count = hold.count.saturating_add(1);
        hold.hold_kind = request.hold_kind;
    }
    tx.put(&publication)?;
    // A publish must not sit out the back-off, or the parking, of an unpublish that it has made
    // needless, or of a repair that nobody else can ask for.
    if let Some(head) = queue::head(tx, at.id)?
        && (head.work.is_unpublish()
            || (head.operation.is_none() && head.progress.next_attempt != NextAttempt::Now))
    {
        Job::load(tx, head)?.retry_now(tx)?;
    }
    let work = Work::Publish(Publishing {
        earlier_terms,
        ..Publishing::new(holder.clone(), counted)
    });
    Ok(on_this_node(tx, env, disk, work)?.into())
}

/// A publication counts until its teardown has finished, whether or not its node answers.
fn check_other_nodes(disk: &Asset, read_only: bool, elsewhere: &[Publication]) -> Result<()> {
    let mode = disk.spec.access.mode;
    let is_only_writer = mode == AccessMode::MultiNodeSingleWriter && !read_only;
    let writes = |other: &Publication| other.targets.values().any(|target| !target.read_only);
    let conflicts = |other: &&Publication| {
        // What a detach has yet to cut off may be a writer.
        !mode.spans_nodes() || (is_only_writer && (other.holds.is_empty() || writes(other)))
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

pub fn access_word(read_only: bool) -> &'static str {
    if read_only { "read-only" } else { "read-write" }
}

pub fn on_this_node(tx: &impl Read, env: &Env<'_>, disk: &Asset, work: Work) -> Result<Job> {
    let mut job = Job::queued(tx, env, disk, work)?;
    job.intent.pinned_to = Some(env.me.member.clone());
    Ok(job)
}

pub fn of(intent: &Intent) -> Result<&Publishing> {
    (intent.work.as_publish()).ok_or_else(|| lookup::lacks(intent, "publish"))
}

pub fn change(job: &mut Job, change: impl FnOnce(&mut Publishing)) {
    if let Some(publish) = job.intent.work.as_publish_mut() {
        change(publish);
    }
}

/// Has a publish rely on nothing that it has seen.
pub fn look_again(job: &mut Job) {
    change(job, |it| {
        (it.inspected, it.published, it.placed) = (false, false, false)
    });
}

/// The intent's publication and target, unless its hold has been released.
pub fn wanted(tx: &impl Read, intent: &Intent) -> Result<Option<(Publication, Slot)>> {
    let holder = &of(intent)?.holder;
    Ok(lookup::publication(tx, intent)?.and_then(|publication| {
        let Hold { slot, count, .. } = *publication.holds.get(holder)?;
        (count > 0).then_some((publication, slot))
    }))
}

/// Leaves the hold to a later publish of the same holder that relies on it, if there is one.
fn pass_hold_on(tx: &mut impl Write, intent: &Intent) -> Result<bool> {
    let holder = &of(intent)?.holder;
    for mut later in queue::of(tx, lookup::asset_of(tx, intent)?.at.id)? {
        if let Some(publish) = later.work.as_publish_mut()
            && publish.holder == *holder
            && !publish.counted
            && later.operation.is_some()
            && later.pinned_to == intent.pinned_to
            && later.id != intent.id
        {
            publish.counted = true;
            tx.put(&later)?;
            return Ok(true);
        }
    }
    Ok(false)
}

/// Takes back what the publish added to the hold, and undoes whatever nobody then needs.
pub fn roll_back(cx: &mut Cx<'_, impl Write>, ending: Ending) -> Result<Then> {
    let Publishing {
        holder,
        counted,
        earlier_terms,
        ..
    } = of(&cx.job.intent)?.clone();
    if let Some(terms) = earlier_terms
        && let Some(mut publication) = cx.publication()?
        && let Some(hold) = publication.holds.get_mut(&holder)
    {
        hold.terms = *terms;
        cx.tx.put(&publication)?;
    }
    if counted
        && wanted(cx.tx, &cx.job.intent)?.is_some()
        && !pass_hold_on(cx.tx, &cx.job.intent)?
        && let Some(mut publication) = cx.publication()?
        && let Some(hold) = publication.holds.get_mut(&holder)
    {
        hold.count = hold.count.saturating_sub(1);
        cx.tx.put(&publication)?;
    }
    let ending = match wanted(cx.tx, &cx.job.intent)? {
        Some(_) => ending.and(format!("{holder} still holds the disk")),
        None => ending,
    };
    cx.end(ending)?;
    // An override that waits behind this covers the teardown that it now becomes.
    let queue = queue::of(cx.tx, cx.asset()?.at.id)?;
    let force = queue.iter().any(|other| {
        other.work.as_unpublish().is_some_and(|it| it.force)
            && other.pinned_to == cx.job.intent.pinned_to
            && other.position > cx.job.intent.position
    });
    cx.job.intent.work = Work::Unpublish(Unpublishing { holder, force });
    cx.job.next_step();
    Ok(Then::Continue)
}
