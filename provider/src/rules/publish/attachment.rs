//! Attaching, and noticing the attachments that no publication accounts for. `loose` detaches those.

use crate::{
    model::{
        AccessMode, Asset, Call, Capability, Code, Eviction, Facts, Intent, Map, NextAttempt,
        Publication, Reason, Result, Site, StepState, Time, Volume, Work, Write, refuse,
    },
    rules::core::{Env, FailedCall, Job, Then, lookup},
};

/// How often a late attach is looked for within the settle window.
const CHECKS: u32 = 8;

pub fn call(
    tx: &mut impl Write,
    intent: &Intent,
    facts: &Facts,
    mut publication: Publication,
    volume: Volume,
) -> Result<Call> {
    let (mode, can_protect) = (volume.access.mode, facts.has(Capability::PublishReadonly));
    // Once an attach may stand, only the id that it was made with can undo it.
    if publication.attach == StepState::Down {
        publication.node_id = facts.node.as_ref().map(|node| node.id.clone());
        publication.attached_read_only = can_protect && has_only_readers(&publication, mode);
        tx.put(&publication)?;
    }
    let Some(node_id) = publication.node_id else {
        refuse!(
            Reason::Unsupported,
            "plugin {} gives no id for this node, and attaching needs one; check its options",
            intent.site
        );
    };
    Ok(Call::Attach {
        volume,
        node_id,
        read_only: can_protect && (publication.attached_read_only || mode.is_read_only()),
    })
}

/// A multi-writer mode promises that a writer can join the readers on a node, and it could not
/// if they shared a read-only attachment.
fn has_only_readers(publication: &Publication, mode: AccessMode) -> bool {
    use AccessMode::{MultiNodeMultiWriter, SingleNodeMultiWriter};
    !matches!(mode, SingleNodeMultiWriter | MultiNodeMultiWriter)
        && publication.targets.values().all(|target| target.read_only)
}

/// An attach has ended in doubt.
pub fn stalled(
    tx: &mut impl Write,
    env: &Env<'_>,
    intent: &Intent,
    failure: &FailedCall,
) -> Result<()> {
    let Some(mut publication) = lookup::publication(tx, intent)? else {
        return Ok(());
    };
    publication.attach_stalled_at = Some(env.now);
    // Readers whose record was lost may have been attached either way.
    let mode = lookup::asset_of(tx, intent)?.spec.access.mode;
    if failure.code == Some(Code::AlreadyExists) && has_only_readers(&publication, mode) {
        publication.attached_read_only ^= true;
    }
    tx.put(&publication)
}

pub fn may_land(env: &Env<'_>, site: &Site, publication: &Publication) -> bool {
    (publication.attach_stalled_at).is_some_and(|at| env.now < env.window_end(site, at))
}

/// Follows a plugin that no longer attaches, or whose node has a new id. Says whether the mounts
/// were made on another attachment than the next.
pub fn follow(env: &Env<'_>, disk: &Asset, publication: &mut Publication, facts: &Facts) -> bool {
    if publication.attach == StepState::Down {
        return false;
    }
    if facts.has_stopped_attaching() {
        forget(publication);
        return false;
    }
    let now = facts.node.as_ref().map(|node| &node.id);
    let Some((old, new)) = (publication.node_id.clone().zip(now)).filter(|(old, new)| old != *new)
    else {
        return false;
    };
    // Their attachment evidently works, and a second might be refused beside it.
    if publication.has_live_target() {
        publication.attach = StepState::Up;
        return false;
    }
    let stalled_at =
        (publication.attach_stalled_at).filter(|_| may_land(env, &disk.site, publication));
    forget(publication);
    publication.attach_stalled_at = stalled_at;
    publication.former_nodes.insert(old);
    publication.former_nodes.remove(new);
    true
}

fn forget(publication: &mut Publication) {
    publication.attach = StepState::Down;
    publication.publish_context = Map::new();
    publication.attached_read_only = false;
    publication.attach_stalled_at = None;
}

/// The publication's own attachment has been undone.
pub fn detached(
    tx: &mut impl Write,
    env: &Env<'_>,
    intent: &Intent,
    publication: &mut Publication,
) -> Result<()> {
    leave_former_nodes(tx, env, publication)?;
    // Even if the window has closed by now, since the detach may have been sent long before.
    if let (Some(node_id), Some(_)) = (&publication.node_id, publication.attach_stalled_at) {
        let first = next_check(env, &intent.site, publication);
        queue_detach(tx, env, publication, node_id, NextAttempt::At(first))?;
    }
    forget(publication);
    Ok(())
}

/// Detaches from the node's former ids, once nothing can rest on them.
pub fn leave_former_nodes(
    tx: &mut impl Write,
    env: &Env<'_>,
    publication: &mut Publication,
) -> Result<()> {
    if publication.is_unmounted() {
        for node_id in std::mem::take(&mut publication.former_nodes) {
            queue_detach(tx, env, publication, &node_id, NextAttempt::Now)?;
        }
    }
    Ok(())
}

fn queue_detach(
    tx: &mut impl Write,
    env: &Env<'_>,
    of: &Publication,
    node_id: &str,
    next_attempt: NextAttempt,
) -> Result<()> {
    let Some(disk) = lookup::asset(tx, of.disk.id)? else {
        return Ok(());
    };
    let Some(volume) = disk.backend_id.clone() else {
        return Ok(());
    };
    let publication = Publication {
        node_id: Some(node_id.to_owned()),
        attach: StepState::Unknown,
        attach_stalled_at: of.attach_stalled_at.map(|at| at.min(env.now)),
        ..Publication::new(&disk, &of.member, of.dir.clone())
    };
    let work = Work::Evict(Box::new(Eviction {
        volume,
        name: disk.at.name.clone(),
        publication,
        is_loose: true,
    }));
    let mut job = Job::unqueued(env, &disk, &of.member, &format!("detach/{node_id}"), work);
    job.intent.progress.next_attempt = next_attempt;
    job.hand_back(tx, Then::Continue)
}

pub fn next_check(env: &Env<'_>, site: &Site, publication: &Publication) -> Time {
    let next = env.now + env.policy(site).settle_window / CHECKS;
    let end = publication
        .attach_stalled_at
        .map(|at| env.window_end(site, at));
    end.map_or(next, |end| next.min(end))
}
