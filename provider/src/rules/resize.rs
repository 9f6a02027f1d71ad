//! Expanding disks.

use super::{
    Env,
    job::{Ending, Job, Then},
    lookup, mount, sources,
    start::Start,
};
use crate::model::{
    Asset, Call, Capability, Facts, Finding, HolderName, Intent, Mark, Publication, Read, Reason,
    Result, Side, Size, Slot, Step, Volume, Work, Write, refuse,
};

pub fn expand(tx: &impl Read, env: &Env<'_>, disk: &Asset, size: Size) -> Result<Start> {
    lookup::ready(disk)?;
    match disk.size {
        Some(now) if size < now => refuse!(
            Reason::InvalidArgument,
            "{} holds {now}, and cannot shrink to {size}",
            disk.at
        ),
        Some(now) if size == now && !disk.node_expansion_due => {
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
    let mut job = Job::queued(tx, env, disk, Work::Expand { size, on })?;
    // The node's part must run where the disk is mounted; this node is preferred.
    let publications = lookup::publications(tx, disk.at.id)?;
    if let Some(publication) = publications
        .into_iter()
        .max_by_key(|p| p.member == env.me.member)
    {
        job.intent.pinned_to = Some(publication.member);
    }
    Ok(job.into())
}

/// A writable target that is mounted on the intent's node.
fn mounted(tx: &impl Read, intent: &Intent) -> Result<Option<(Publication, Slot)>> {
    Ok(mount::publication(tx, intent)?.and_then(|publication| {
        let mut targets = publication.targets.iter();
        let (&slot, _) = targets.find(|(_, it)| it.mark == Mark::Up && !it.read_only)?;
        Some((publication, slot))
    }))
}

/// With nothing mounted, the node's part is left to the next publish.
pub fn deferred(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
    if !matches!(job.intent.work, Work::Expand { on: Side::Node, .. })
        || mounted(tx, &job.intent)?.is_some()
    {
        return Ok(None);
    }
    job.end(
        tx,
        env,
        Ending::finished(
            "the volume has grown, and the node will follow when the disk is next published read-write",
        ),
    )?;
    Ok(Some(Then::Close))
}

pub fn expand_call(
    tx: &impl Read,
    intent: &Intent,
    facts: &Facts,
    size: Size,
    on: Side,
) -> Result<(Step, Call)> {
    let disk = lookup::asset_of(tx, intent)?;
    let volume = lookup::volume_of(intent, &disk)?;
    // An expansion ahead in the lane may have gone further.
    let size = disk.size.map_or(size, |now| now.max(size));
    if on == Side::Controller && facts.has(Capability::ExpandVolume) {
        // A teardown ahead in the lane stops short if somebody has since asked to publish.
        if !facts.has(Capability::OnlineExpansion) {
            let mut publications = lookup::publications(tx, disk.at.id)?;
            publications.retain(Publication::stands);
            check_offline(&disk, publications.iter().flat_map(|p| p.holds.keys()))?;
        }
        return Ok((Step::Expand, Call::Expand { volume, size }));
    }
    match mounted(tx, intent)? {
        Some((publication, slot)) => Ok(node_call(&publication, slot, volume, size)),
        None => refuse!(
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
    let node_can = env
        .host
        .facts(&disk.site.plugin)
        .is_none_or(|facts| facts.has(Capability::NodeExpandVolume));
    // A replay finds the volume grown already, and may then say that the node has nothing to do.
    let node_too = node_too || job.intent.progress.doubt;
    disk.node_expansion_due =
        step == Step::Expand && node_can && (node_too || disk.node_expansion_due);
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
    if disk.node_expansion_due {
        *on = Side::Node;
        return Ok(Then::Continue);
    }
    job.finish(tx, env)
}
