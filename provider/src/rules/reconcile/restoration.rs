//! Bringing the records of a restored ledger up to what the inventory and the notes know.

use std::collections::BTreeSet;

use crate::{
    model::{
        Asset, AssetId, AssetState, ClaimState, HolderName, Intent, InventoryEntry, Object,
        Operation, OperationState, Publication, Read, Restoration, Result, Stray, Time, Write,
    },
    rules::{
        core::{Cx, Ending, Env, Job, Then, claims, lookup, queue},
        data::drafts,
        run::kinds,
        volume::{names, record},
    },
};

/// Comes first in the transaction that finds the ledger to be an old copy.
pub fn record(tx: &mut impl Write, now: Time) -> Result<()> {
    let newest = tx
        .first::<Operation>(Operation::BY_RECENCY, "")
        .ok()
        .flatten();
    let knew_until = newest.map(|it| it.submitted_at).unwrap_or_default();
    keep_tentative_holds(tx)?;
    tx.put(&Restoration::new(now, knew_until))
}

/// A publish that is pending in the copy may have finished since, and its holder be at work.
/// So it no longer takes its hold back if it fails.
fn keep_tentative_holds(tx: &mut impl Write) -> Result<()> {
    let mut publishes = Vec::new();
    tx.each_intact(|mut intent: Intent| {
        if let Some(publish) = intent.work.as_publish_mut()
            && std::mem::take(&mut publish.counted)
        {
            publishes.push(intent);
        }
    })?;
    publishes.iter().try_for_each(|intent| tx.put(intent))
}

/// For a record that its entry [is ahead of](InventoryEntry::is_ahead_of). Says what it did.
pub fn catch_up(
    tx: &mut impl Write,
    env: &Env<'_>,
    record: Asset,
    entry: &InventoryEntry,
) -> Result<&'static str> {
    if record.state == AssetState::Creating {
        finish_create(tx, env, record, entry)?;
        return Ok("its create had finished, and is not sent again");
    }
    let id = record.at.id;
    tx.put(&Asset {
        protected: true,
        ..record
    })?;
    Ok(
        match call_off_delete(tx, env, id, "the disk has been protected since")? {
            true => "it is protected again, and its pending destroy is cancelled",
            false => "it is protected again",
        },
    )
}

/// Gives a record the name and the volume that its entry has, if either differs. `restored` is
/// the entry's record, given its object.
pub fn follow(
    tx: &mut impl Write,
    env: &Env<'_>,
    record: &Asset,
    entry: &InventoryEntry,
    restored: impl FnOnce(Object) -> Result<Asset>,
) -> Result<Option<&'static str>> {
    let (kept, id) = (&entry.asset, record.at.id);
    let has_moved = kept.backend_id != record.backend_id;
    let is_the_same = kept.at == record.at && kept.cut_from == record.cut_from && !has_moved;
    if kept.trash.is_some() || kept.is_draft() || is_the_same {
        return Ok(None);
    }
    if kept.at != record.at {
        names::check_free(tx, kept.at.kind, &kept.at.name)?;
    }
    let newer = kept.object().filter(|_| has_moved);
    let newer = newer.map(|it| {
        claims::check_free(tx, &it)
            .map_err(|it| it.advise("`diskward disk forget` that one, and recover again"))?;
        drafts::check_unused(tx, record)?;
        restored(it)
    });
    let newer = newer.transpose()?;
    call_off_delete(tx, env, id, "the disk has been put to use since")?;
    let mut asset = lookup::asset(tx, id)?.unwrap_or_else(|| record.clone());
    if let Some(mut newer) = newer {
        asset.exchange_volumes(&mut newer);
        asset.set_state(AssetState::Ready, env.now);
        for (it, state) in [
            (&newer, ClaimState::Released),
            (&asset, ClaimState::Held(asset.at.key())),
        ] {
            it.object()
                .map_or(Ok(()), |it| claims::put(tx, &it, state, true))?;
        }
    }
    (asset.at, asset.trash) = (kept.at.clone(), None);
    asset.protected |= kept.protected;
    (asset.cut_from, asset.scheduled) = (kept.cut_from, kept.scheduled.clone());
    tx.put(&asset)?;
    record::rebind_origin(tx, &asset)?;
    Ok(Some(
        "it has the name and the volume again that it had last",
    ))
}

/// Says whether there was one.
fn call_off_delete(tx: &mut impl Write, env: &Env<'_>, asset: AssetId, why: &str) -> Result<bool> {
    let Some(delete) = queue::of(tx, asset)?
        .into_iter()
        .find(|it| it.work.is_delete())
    else {
        return Ok(false);
    };
    let (work, mut job) = (delete.work.clone(), Job::load(tx, delete)?);
    let ending = Ending::new(OperationState::Cancelled, why);
    let then = kinds::of(&work).withdraw(&mut Cx::new(tx, env, &mut job), ending)?;
    job.hand_back(tx, then).map(|()| true)
}

/// A replay could copy the source over what has been written since.
fn finish_create(
    tx: &mut impl Write,
    env: &Env<'_>,
    record: Asset,
    entry: &InventoryEntry,
) -> Result<()> {
    let mut asset = Asset {
        site: record.site,
        spec: record.spec,
        ..entry.asset.clone()
    };
    asset.set_state(AssetState::Ready, env.now);
    if let Some(object) = asset.object() {
        if record.backend_id != asset.backend_id {
            claims::check_free(tx, &object)?;
        }
        claims::put(tx, &object, ClaimState::Held(asset.at.key()), true)?;
    }
    tx.put(&asset)?;
    let Some(create) = queue::head(tx, asset.at.id)? else {
        return Ok(());
    };
    let mut job = Job::load(tx, create)?;
    job.note(env, "its end was lost, and has been recovered");
    if let Some(operation) = job.operation() {
        (operation.backend_id, operation.csi_name) = (asset.backend_id, asset.csi_name);
    }
    job.end(tx, env, Ending::FINISHED)?;
    job.hand_back(tx, Then::Close)
}

/// The holders in a note who came to one of the publication's targets after the ledger's copy
/// was taken. A note lags an unpublish, so only one from before the restore can know better.
pub fn later_holders(
    tx: &impl Read,
    publication: &Publication,
    noted: &Stray,
) -> Result<BTreeSet<HolderName>> {
    let is_news =
        |it: &Restoration| ![noted.restored_at, publication.caught_up].contains(&Some(it.at));
    let Some(restored) = tx.get(Restoration::KEY)?.filter(is_news) else {
        return Ok(BTreeSet::new());
    };
    let later = noted.holds.iter().filter(|(_, hold)| {
        hold.since > restored.knew_until
            && noted.targets.contains_key(&hold.slot)
            && (publication.targets.get(&hold.slot)).is_some_and(|it| !it.inherited)
    });
    Ok(later.map(|(name, _)| name.clone()).collect())
}
