//! One call at a time about a disk, for the work that is not in its queue: the snapshots and
//! clones that read it, and the detach of a loose attachment.

use super::{env::Env, lookup, queue};
use crate::model::{
    AssetKey, AssetKind, Intent, KeyPart, Order, Read, Result, Signal, Time, Write,
};

/// The disk in whose queue the intent is, if that can be another's source yet.
fn own(intent: &Intent) -> Option<&AssetKey> {
    let exists = !intent.work.is_create() && !intent.work.is_leftover();
    (intent.asset.as_ref()).filter(|it| exists && it.kind == AssetKind::Disk)
}

/// The disks that the intent's calls are about.
fn disks(intent: &Intent) -> impl Iterator<Item = &AssetKey> {
    let replayed = intent.leftover().filter(|it| it.found.is_none());
    let order = (intent.work.as_create()).or(replayed.map(|it| &it.order));
    let read = order
        .into_iter()
        .flat_map(Order::sources)
        .map(|it| &it.asset);
    let loose = intent.loose_attachment().map(|it| &it.publication.disk);
    (read.filter(|it| it.kind == AssetKind::Disk)).chain(loose.or(own(intent)))
}

/// The other work whose call about one of the intent's disks is under way.
pub fn ahead(tx: &impl Read, intent: &Intent) -> Result<Option<Intent>> {
    for disk in disks(intent) {
        let reader = lookup::asset(tx, disk.id)?.and_then(|it| it.read_by);
        let reader = reader.map(|id| tx.get(&id.key())).transpose()?.flatten();
        let head = match own(intent) {
            Some(_) => None,
            None => queue::head(tx, disk.id)?,
        };
        for other in [reader, head].into_iter().flatten() {
            if let (true, Some(_), Some(owner)) =
                (other.id != intent.id, other.progress.flight, &other.owner)
                && lookup::is_live(tx, owner)?
            {
                return Ok(Some(other));
            }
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
    for disk in disks(intent).filter(|_| own(intent).is_none()) {
        if let Some(mut disk) =
            lookup::asset(tx, disk.id)?.filter(|it| it.read_by != Some(intent.id))
        {
            disk.read_by = Some(intent.id);
            tx.put(&disk)?;
        }
    }
    Ok(())
}

/// Wakes those that may have waited for the intent's call.
pub fn release(tx: &mut impl Write, intent: &Intent) -> Result<()> {
    let mut waiting = Vec::new();
    for disk in disks(intent) {
        if own(intent).is_none() {
            waiting.extend(queue::head(tx, disk.id)?.map(|it| it.id));
        }
        queue::each_reader(tx, &intent.site, disk.id, |it| {
            waiting.extend((it.id != intent.id).then_some(it.id))
        })?;
    }
    (waiting.into_iter()).for_each(|id| tx.signal(Signal::Intent(id)));
    Ok(())
}
