//! The order of work. The intents of one disk run one at a time, in the order accepted.

use crate::model::{
    AssetId, AssetKind, Intent, KeyPart, MemberName, NextAttempt, Object, Read, Result, Site,
};

/// An asset's intents, in the order that they run.
pub fn of(tx: &impl Read, asset: AssetId) -> Result<Vec<Intent>> {
    tx.all(Intent::BY_QUEUE, &Intent::prefix(asset))
}

pub fn head(tx: &impl Read, asset: AssetId) -> Result<Option<Intent>> {
    tx.first(Intent::BY_QUEUE, &Intent::prefix(asset))
}

/// The earlier intent of its asset that this one waits for, if any.
pub fn ahead(tx: &impl Read, intent: &Intent) -> Result<Option<Intent>> {
    let Some(asset) = intent.asset.filter(|_| intent.position > 0) else {
        return Ok(None);
    };
    Ok(head(tx, asset.id)?.filter(|head| head.position < intent.position))
}

/// The site's unfinished groups. No index has them by each of the disks that they read.
fn groups(tx: &impl Read, site: &Site) -> Result<Vec<Intent>> {
    tx.all(
        Intent::BY_OPEN_CREATE,
        &Object::prefix(site, AssetKind::Group),
    )
}

/// Visits the work that reads an asset, or may have to again.
pub fn each_reader(
    tx: &impl Read,
    site: &Site,
    asset: AssetId,
    mut visit: impl FnMut(Intent),
) -> Result<()> {
    let reads = |it: &Intent| {
        it.work
            .order()
            .is_some_and(|it| it.sources().iter().any(|it| it.asset.id == asset))
    };
    groups(tx, site)?
        .into_iter()
        .filter(reads)
        .for_each(&mut visit);
    tx.each(Intent::BY_SOURCE, &Intent::prefix(asset), |it| {
        visit(it);
        Ok(())
    })
}

pub fn loose_attachments(tx: &impl Read, disk: AssetId) -> Result<Vec<Intent>> {
    tx.all(Intent::BY_EVICTION, &Intent::loose_prefix(disk))
}

/// The eviction that a member must finish before it runs an intent. One that is failing or
/// waiting holds up only its own disk, and a loose attachment only for its next attempt.
pub fn eviction_ahead(tx: &impl Read, member: &MemberName, of: &Intent) -> Result<Option<Intent>> {
    let evictions = || tx.all::<Intent>(Intent::BY_EVICTION, &member.prefix());
    let disk_of = |intent: &Intent| intent.eviction().map(|it| it.publication.disk);
    match of.eviction() {
        Some(own) if own.is_loose => {
            return Ok(evictions()?
                .into_iter()
                .find(|it| disk_of(it) == disk_of(of)));
        }
        Some(_) => return Ok(None),
        None => {}
    }
    if let Some(disk) = of.asset.filter(|_| !of.work.is_create()) {
        let is_due = |it: &Intent| {
            it.pinned_to.as_ref() == Some(member) && it.progress.next_attempt == NextAttempt::Now
        };
        if let due @ Some(_) = loose_attachments(tx, disk.id)?.into_iter().find(is_due) {
            return Ok(due);
        }
    }
    Ok(evictions()?.into_iter().find(|it| {
        let is_going_well = it.progress.failures == 0 && it.progress.waits_for.is_none();
        disk_of(it) == of.asset || (it.site == of.site && is_going_well)
    }))
}
