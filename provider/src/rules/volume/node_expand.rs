//! A node's part of an expansion. It is the last step of an expand, or else of the next publish.

use crate::{
    model::{
        Asset, Call, Class, Intent, Publication, Read, Result, Size, Slot, Step, StepState, Volume,
        Write,
    },
    rules::core::{Cx, FailedCall, Then, Verdict, lookup},
};

/// Has every node that has the disk follow its volume.
pub fn tell_nodes(tx: &mut impl Write, disk: &Asset) -> Result<()> {
    let mut publications = lookup::publications(tx, disk.at.id)?;
    publications.retain(|it| !it.is_unmounted());
    publications.iter_mut().try_for_each(|publication| {
        publication.must_grow = true;
        tx.put(publication)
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
    let up = (publication.targets.iter()).filter(|(_, it)| it.mark == StepState::Up);
    up.min_by_key(|(_, it)| it.read_only).map(|(slot, _)| *slot)
}

/// Whether the node is behind, and has a target to follow through.
pub fn is_behind(disk: &Asset, publication: &Publication) -> bool {
    publication.must_grow
        && best_target(publication).is_some_and(|it| is_due(disk, publication, it))
}

pub fn mounted(tx: &impl Read, intent: &Intent) -> Result<Option<(Publication, Slot)>> {
    let publication = lookup::publication(tx, intent)?;
    Ok(publication.and_then(|it| best_target(&it).map(|slot| (it, slot))))
}

pub fn call(publication: &Publication, slot: Slot, volume: Volume, size: Size) -> (Step, Call) {
    let (staging, target) = (publication.staged_at(), publication.target_path(slot));
    let call = Call::NodeExpand {
        volume,
        size,
        staging,
        target,
    };
    (Step::NodeExpand, call)
}

/// The node has followed. Only a writer's doing so grows the file system.
pub fn succeeded(tx: &mut impl Write, intent: &Intent, disk: &mut Asset) -> Result<()> {
    disk.node_expansion_due &= !stop_asking(tx, intent)?;
    Ok(())
}

/// Ends the step on the intent's node, and says whether that was through a writable target.
fn stop_asking(tx: &mut impl Write, intent: &Intent) -> Result<bool> {
    let Some(mut publication) = lookup::publication(tx, intent)? else {
        return Ok(false);
    };
    publication.must_grow = false;
    tx.put(&publication)?;
    Ok(best_target(&publication).is_some_and(|slot| !publication.is_read_only(slot)))
}

/// Goes on, if the node's step was only worth a try. Otherwise the work fails as any other does,
/// and the step stays due for the next publish or expansion.
pub fn failed(cx: &mut Cx<'_, impl Write>, failure: &FailedCall) -> Result<Option<Then>> {
    if failure.step != Step::NodeExpand
        || matches!(failure.class, Class::NotSent | Class::Transient)
    {
        return Ok(None);
    }
    let mut disk = cx.asset()?;
    let is_reader = mounted(cx.tx, &cx.job.intent)?.is_some_and(|(it, slot)| it.is_read_only(slot));
    let is_optional = is_reader || disk.node_expansion_guessed;
    if !is_optional && failure.verdict == Verdict::Retry {
        return Ok(None);
    }
    if stop_asking(cx.tx, &cx.job.intent)? {
        disk.node_expansion_due = !is_optional;
        cx.tx.put(&disk)?;
    }
    if !is_optional {
        return Ok(None);
    }
    cx.note("this node may have had nothing to do, so that is no failure");
    cx.job.next_step();
    Ok(Some(Then::Continue))
}
