//! One call at a time about a disk, for the work that is not in its lane: the snapshots and
//! clones that read it, and the detach of a loose attachment.

use super::{Env, lookup, members};
use crate::model::{AssetKey, AssetKind, Intent, KeyPart, Read, Result, Signal, Time, Work, Write};

/// The disk that the intent's calls read.
fn source(intent: &Intent) -> Option<&AssetKey> {
    let source = match &intent.work {
        Work::Create(order) => order.source(),
        Work::Settle(leftover) if leftover.found.is_none() => leftover.order.source(),
        _ => None,
    };
    (source.map(|it| &it.asset)).filter(|it| it.kind == AssetKind::Disk)
}

/// The disk in whose lane the intent is, if that can be another's source yet.
fn own(intent: &Intent) -> Option<&AssetKey> {
    let exists = !matches!(intent.work, Work::Create(_) | Work::Settle(_));
    (intent.asset.as_ref()).filter(|it| exists && it.kind == AssetKind::Disk)
}

fn disk(intent: &Intent) -> Option<&AssetKey> {
    let loose = intent.loose_attachment().map(|it| &it.publication.disk);
    source(intent).or(loose).or(own(intent))
}

fn head(tx: &impl Read, disk: &AssetKey) -> Result<Option<Intent>> {
    tx.first(Intent::BY_LANE, &Intent::prefix(disk.id))
}

/// The other work whose call about the intent's disk is under way.
pub fn ahead(tx: &impl Read, intent: &Intent) -> Result<Option<Intent>> {
    let Some(disk) = disk(intent) else {
        return Ok(None);
    };
    let reader = lookup::asset(tx, disk.id)?.and_then(|it| it.read_by);
    let reader = reader.map(|id| tx.get(&id.key())).transpose()?.flatten();
    let head = match own(intent) {
        Some(_) => None,
        None => head(tx, disk)?,
    };
    for other in [reader, head].into_iter().flatten() {
        if let (true, Some(_), Some(owner)) =
            (other.id != intent.id, other.progress.flight, &other.owner)
            && members::is_live(tx, owner)?
        {
            return Ok(Some(other));
        }
    }
    Ok(None)
}

/// When to ask again, if it must wait. The end of the call wakes it sooner, unless the caller dies.
pub fn wait(tx: &impl Read, env: &Env<'_>, intent: &Intent) -> Result<Option<Time>> {
    let policy = env.policy(&intent.site);
    let pause = match intent.loose_attachment() {
        Some(_) => policy.retry_initial,
        None => policy.retry_max,
    };
    Ok(ahead(tx, intent)?.map(|_| env.now + pause))
}

/// The intent is about to call.
pub fn take(tx: &mut impl Write, intent: &Intent) -> Result<()> {
    let Some(disk) = disk(intent).filter(|_| own(intent).is_none()) else {
        return Ok(());
    };
    match lookup::asset(tx, disk.id)? {
        Some(mut disk) if disk.read_by != Some(intent.id) => {
            disk.read_by = Some(intent.id);
            tx.put(&disk)
        }
        Some(_) | None => Ok(()),
    }
}

/// Wakes those that may have waited for the intent's call.
pub fn release(tx: &mut impl Write, intent: &Intent) -> Result<()> {
    let Some(disk) = disk(intent) else {
        return Ok(());
    };
    let mut waiting = Vec::new();
    if own(intent).is_none() {
        waiting.extend(head(tx, disk)?.map(|it| it.id));
    }
    tx.each(Intent::BY_SOURCE, &Intent::prefix(disk.id), |it: Intent| {
        waiting.extend((it.id != intent.id).then_some(it.id));
        Ok(())
    })?;
    (waiting.into_iter()).for_each(|id| tx.signal(Signal::Intent(id)));
    Ok(())
}
