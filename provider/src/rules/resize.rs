//! Expanding disks.

use super::{
    Env,
    drive::Setback,
    job::{Ending, Job, Then},
    lookup, mount, roster, sources,
    start::Start,
    verdict::Verdict,
};
use crate::model::{
    Asset, Call, Capability, Class, Facts, Finding, HolderName, Intent, Mark, MemberState,
    Publication, Read, Reason, Result, Side, Size, Slot, Step, Volume, Work, Write, refuse,
};

pub fn expand(tx: &mut impl Write, env: &Env<'_>, disk: &Asset, size: Size) -> Result<Start> {
    lookup::ready(disk)?;
    let publications = lookup::publications(tx, disk.at.id)?;
    let is_behind = disk.node_expansion_due || publications.iter().any(|it| it.must_grow);
    match disk.size {
        Some(now) if size < now => refuse!(
            Reason::InvalidArgument,
            "{} holds {now}, and cannot shrink to {size}",
            disk.at
        ),
        Some(now) if size == now && !is_behind => {
            return Ok(Start::Done(Ending::finished(format!(
                "{} already holds {size}",
                disk.at
            ))));
        }
        Some(_) | None => {}
    }
    sources::check_may_grow(tx, disk, size)?;
    let on = if disk.size == Some(size) {
        Side::Node
    } else {
        Side::Controller
    };
    if on == Side::Node && disk.node_expansion_due {
        tell_nodes(tx, disk)?;
    }
    let mut job = Job::queued(tx, env, disk, Work::Expand { size, on })?;
    // The node's part must run where the disk is mounted; this node is preferred.
    if let Some(publication) = publications
        .into_iter()
        .max_by_key(|p| p.member == env.me.member)
    {
        job.intent.pinned_to = Some(publication.member);
    }
    Ok(job.into())
}

/// Has every node that has the disk follow its volume.
fn tell_nodes(tx: &mut impl Write, disk: &Asset) -> Result<()> {
    let mut publications = lookup::publications(tx, disk.at.id)?;
    publications.retain(|it| !it.is_unmounted());
    publications.into_iter().try_for_each(|publication| {
        tx.put(&Publication {
            must_grow: true,
            ..publication
        })
    })
}

/// Whether the node must be asked to follow, through this target. A read-only file system
/// cannot grow, but a reader beside other nodes may have a device to look at again.
pub fn is_due(disk: &Asset, publication: &Publication, slot: Slot) -> bool {
    match publication.is_read_only(slot) {
        true => publication.must_grow && disk.spec.access.mode.spans_nodes(),
        false => publication.must_grow || disk.node_expansion_due,
    }
}

/// The mounted target to grow the disk through: a writable one if there is any.
pub fn best_target(publication: &Publication) -> Option<Slot> {
    let up = (publication.targets.iter()).filter(|(_, it)| it.mark == Mark::Up);
    up.min_by_key(|(_, it)| it.read_only).map(|(slot, _)| *slot)
}

/// Whether the node is behind, and has a target to follow through.
pub fn is_behind(disk: &Asset, publication: &Publication) -> bool {
    publication.must_grow
        && best_target(publication).is_some_and(|it| is_due(disk, publication, it))
}

fn mounted(tx: &impl Read, intent: &Intent) -> Result<Option<(Publication, Slot)>> {
    let publication = mount::publication(tx, intent)?;
    Ok(publication.and_then(|it| best_target(&it).map(|slot| (it, slot))))
}

/// Takes the node's part to each live member in turn. The others follow when they return, or at
/// their next publish.
pub fn deferred(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
    if !matches!(job.intent.work, Work::Expand { on: Side::Node, .. }) {
        return Ok(None);
    }
    let disk = lookup::asset_of(tx, &job.intent)?;
    if mounted(tx, &job.intent)?.is_some_and(|(here, slot)| is_due(&disk, &here, slot)) {
        return Ok(None);
    }
    let mut absent = Vec::new();
    for publication in lookup::publications(tx, disk.at.id)? {
        if !is_behind(&disk, &publication) {
            continue;
        }
        if roster::named(tx, &publication.member)?.state == MemberState::Active {
            job.intent.pinned_to = Some(publication.member);
            return Ok(Some(Then::Continue));
        }
        absent.push(publication.member);
    }
    let ending = if !absent.is_empty() {
        let absent = lookup::listed(absent);
        Ending::finished(format!(
            "the volume has grown, and {absent} will follow on return"
        ))
    } else if disk.node_expansion_due {
        Ending::finished(
            "the volume has grown, and the node will follow when the disk is next published read-write",
        )
    } else {
        Ending::FINISHED
    };
    job.end(tx, env, ending)?;
    Ok(Some(Then::Close))
}

pub fn expand_call(
    tx: &impl Read,
    env: &Env<'_>,
    intent: &Intent,
    facts: &Facts,
    size: Size,
    on: Side,
) -> Result<(Step, Call)> {
    let disk = lookup::asset_of(tx, intent)?;
    // An expansion ahead in the lane may have gone further.
    let size = disk.size.map_or(size, |now| now.max(size));
    if on == Side::Controller && facts.has(Capability::ExpandVolume) {
        // A teardown ahead in the lane stops short if somebody has since asked to publish.
        if !facts.has(Capability::OnlineExpansion) {
            let mut publications = lookup::publications(tx, disk.at.id)?;
            publications.retain(Publication::stands);
            check_offline(&disk, publications.iter().flat_map(|p| p.holds.keys()))?;
        }
        let mut volume = lookup::volume_of(intent, &disk)?;
        (volume.access).set_flags(env.catalog.flags_now(&disk.site.plugin, &disk.spec));
        return Ok((Step::Expand, Call::Expand { volume, size }));
    }
    match mounted(tx, intent)? {
        Some((publication, slot)) if on == Side::Node || !publication.is_read_only(slot) => {
            let volume = mount::volume(intent, &disk, &publication)?;
            Ok(node_call(&publication, slot, volume, size))
        }
        Some(_) | None => refuse!(
            Reason::WrongState,
            "plugin {} expands only a published disk; publish {} read-write first",
            intent.site,
            disk.at
        ),
    }
}

/// For a plugin that expands only a volume that is on no node.
pub fn check_offline<'a>(
    disk: &Asset,
    holders: impl Iterator<Item = &'a HolderName>,
) -> Result<()> {
    let mut holders = holders.peekable();
    if holders.peek().is_some() {
        refuse!(
            Reason::Held,
            "plugin {} does not advertise ONLINE expansion, and {} is held by {}; unpublish it first",
            disk.site,
            disk.at,
            lookup::listed(holders)
        );
    }
    Ok(())
}

pub fn node_call(
    publication: &Publication,
    slot: Slot,
    volume: Volume,
    size: Size,
) -> (Step, Call) {
    let (staging, target) = (publication.staged_at(), publication.target_path(slot));
    (
        Step::NodeExpand,
        Call::NodeExpand {
            volume,
            size,
            staging,
            target,
        },
    )
}

/// The size is recorded even if the operation has meanwhile been cancelled.
pub fn expanded(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    step: Step,
    reported: Option<Size>,
    node_too: bool,
) -> Result<Then> {
    let mut disk = lookup::asset_of(tx, &job.intent)?;
    if step == Step::Expand {
        let facts = env.host.facts(&disk.site.plugin);
        let node_can = facts.is_none_or(|facts| facts.has(Capability::NodeExpandVolume));
        // A replay finds the volume grown already, and may then say that nodes have nothing to do.
        let may_be_due = job.intent.progress.doubt || disk.node_expansion_due;
        disk.node_expansion_due = node_can && (node_too || may_be_due);
        disk.node_expansion_guessed = disk.node_expansion_due && !node_too;
        if disk.node_expansion_due {
            tell_nodes(tx, &disk)?;
        }
    } else {
        // Where the first node's step is the expansion itself, the others follow that.
        if let Work::Expand {
            on: Side::Controller,
            ..
        } = job.intent.work
        {
            tell_nodes(tx, &disk)?;
        }
        let is_writer = stop_asking(tx, &job.intent)?;
        disk.node_expansion_due &= !is_writer;
    }
    job.next_step();
    let Work::Expand { size: asked, on } = &mut job.intent.work else {
        // This was the last step of a publish.
        tx.put(&disk)?;
        return Ok(Then::Continue);
    };
    // A node reports its file system, which is a little smaller than the volume.
    let size = reported.filter(|_| step == Step::Expand).unwrap_or(*asked);
    disk.size = disk.size.max(Some(size));
    if step == Step::Expand && reported.is_some() {
        disk.may_hold = None;
    }
    disk.changed_at = env.now;
    tx.put(&disk)?;
    if let Some(object) = disk.object() {
        tx.delete::<Finding>(&object.key())?;
    }
    if size < *asked {
        let ending = Ending::failed(format!(
            "the plugin answered OK, but the volume holds {size} and not {asked}"
        ));
        job.end(tx, env, ending)?;
        return Ok(Then::Close);
    }
    *on = Side::Node;
    if job.intent.operation.is_none() {
        return Ok(Then::Close);
    }
    Ok(Then::Continue)
}

/// Ends the step on the intent's node, and says whether that was through a writable target.
fn stop_asking(tx: &mut impl Write, intent: &Intent) -> Result<bool> {
    let Some(mut publication) = mount::publication(tx, intent)? else {
        return Ok(false);
    };
    publication.must_grow = false;
    tx.put(&publication)?;
    Ok(best_target(&publication).is_some_and(|slot| !publication.is_read_only(slot)))
}

/// Goes on, if the node's step was only worth a try. Otherwise the work fails as any other does,
/// and the step stays due for the next publish or expansion.
pub fn node_failed(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    setback: &Setback,
) -> Result<Option<Then>> {
    let is_node_step = matches!(
        job.intent.work,
        Work::Mount(_) | Work::Expand { on: Side::Node, .. }
    );
    if !is_node_step || matches!(setback.class, Class::NotSent | Class::Transient) {
        return Ok(None);
    }
    let mut disk = lookup::asset_of(tx, &job.intent)?;
    let is_reader = mounted(tx, &job.intent)?.is_some_and(|(it, slot)| it.is_read_only(slot));
    let is_optional = is_reader || disk.node_expansion_guessed;
    if !is_optional && setback.verdict == Verdict::Retry {
        return Ok(None);
    }
    if stop_asking(tx, &job.intent)? {
        disk.node_expansion_due = !is_optional;
        tx.put(&disk)?;
    }
    if !is_optional {
        return Ok(None);
    }
    job.note(
        env,
        "this node may have had nothing to do, so that is no failure",
    );
    job.next_step();
    Ok(Some(Then::Continue))
}
