//! Reservations, and the end of a draft: it becomes a disk, gives a disk its volume, or is dropped.
//!
//! A restore or a move exchanges the volumes of two records. The disk thus keeps its id, and with
//! that its name, labels, snapshots and mount path. The draft takes the old volume to the trash.

use std::time::Duration;

use crate::{
    model::{
        Asset, AssetKind, AssetName, AssetState, ClaimState, Error, Finding, KeyPart, Operation,
        Read, Reason, Reservation, Result, TrashCause, Write, refuse,
    },
    rules::{
        core::{Admission, Ending, Env, Start, claims, lookup, operations, queue},
        volume::{record, sources, trash},
    },
};

pub fn reserve(cx: &mut Admission<'_, impl Write>, mut disk: Asset) -> Result<()> {
    let by = cx.operation.key.clone();
    disk.reservation = Some(
        Reservation {
            by,
            is_draft: false,
        }
        .into(),
    );
    cx.tx.put(&disk)
}

/// Even a holder that is leaving may still be writing.
pub fn check_unused(tx: &impl Read, disk: &Asset) -> Result<()> {
    let (at, publications) = (&disk.at, lookup::publications(tx, disk.at.id)?);
    if !publications.is_empty() {
        let holders = lookup::listed(publications.iter().flat_map(|it| it.holds.keys()));
        refuse!(
            Reason::Held,
            "{at} is held by {holders}; unpublish it first"
        );
    }
    if queue::head(tx, at.id)?.is_some() {
        refuse!(
            Reason::InUse,
            "{at} has unfinished work; `diskward op list --state pending --disk {}` shows it",
            at.name
        );
    }
    Ok(())
}

pub fn commit(
    cx: &mut Admission<'_, impl Write>,
    draft: &AssetName,
    onto: Option<&AssetName>,
) -> Result<Start> {
    let mut draft = reserved(cx, draft)?;
    lookup::ready(&draft)?;
    let profile = draft
        .spec
        .profile
        .as_ref()
        .and_then(|it| cx.env.catalog.profiles.get(it));
    let protected = profile.is_some_and(|it| it.protect);
    let Some(name) = onto else {
        cx.tx.put(&Asset {
            reservation: None,
            protected,
            ..draft
        })?;
        return Ok(Start::Done(Ending::FINISHED));
    };
    let mut disk = reserved(cx, name)?;
    record::check_settled(&disk)?;
    for it in [&disk, &draft] {
        check_at_rest(cx.tx, it)?;
    }
    let (tx, env) = (&mut *cx.tx, cx.env);
    // An operator has just unprotected it, and only another profile's word counts against that.
    disk.protected = protected && draft.spec.profile != disk.spec.profile;
    disk.exchange_volumes(&mut draft);
    // The operation that replaced the volume says whose it is, which a step does not.
    if let Some(whole) = disk.reservation.take() {
        let step = std::mem::replace(&mut draft.created_by, whole.by);
        operations::annotate(
            tx,
            env,
            &step,
            false,
            format!("its volume went to {}", disk.at),
        )?;
        operations::annotate(
            tx,
            env,
            &draft.created_by,
            true,
            "switched to the new volume",
        )?;
    }
    draft.at.name = name.clone();
    draft.labels = disk.labels.clone();
    for it in [&mut disk, &mut draft] {
        it.changed_at = env.now;
        if let Some(object) = it.object() {
            claims::set(tx, &object, ClaimState::Held(it.at.key()))?;
            if it.state == AssetState::Missing {
                tx.put(&Finding::missing(&object, it, env.now))?;
            }
        }
        record::rebind_origin(tx, it)?;
    }
    let mut snapshots = Vec::new();
    tx.each(
        Asset::BY_NAME,
        &AssetKind::Snapshot.prefix(),
        |it: Asset| {
            snapshots.extend(Some(it).filter(|it| it.volume_record() == Some(disk.at.id)));
            Ok(())
        },
    )?;
    for snapshot in snapshots {
        cx.operation.others.push(snapshot.at.clone());
        tx.put(&Asset {
            cut_from: Some(draft.at.id),
            ..snapshot
        })?;
    }
    cx.operation.others.push(draft.at.clone());
    tx.put(&disk)?;
    let keep_for = env.catalog.trash_for.unwrap_or_default();
    trash::put(tx, env, draft, TrashCause::Replaced, Some(keep_for))?;
    Ok(Start::Done(Ending::FINISHED))
}

fn reserved(cx: &mut Admission<'_, impl Read>, name: &AssetName) -> Result<Asset> {
    let disk = cx.disk(name)?;
    if disk.reservation.is_none() {
        refuse!(
            Reason::WrongState,
            "{} is not the disk that the operation began with",
            disk.at
        );
    }
    Ok(disk)
}

/// Work finds its volume through the record, so there must be none. Whatever there is will end.
fn check_at_rest(tx: &impl Read, disk: &Asset) -> Result<()> {
    if !queue::loose_attachments(tx, disk.at.id)?.is_empty() {
        refuse!(
            Reason::Busy,
            "an attach of {} that went unanswered could still land",
            disk.at
        );
    }
    let checked = check_unused(tx, disk).and_then(|()| sources::check_unread(tx, disk));
    checked.map_err(|error| match error {
        Error::Refused(why) => Reason::Busy.because(why.message.as_str()).into(),
        other => other,
    })
}

/// What the operation still has reserved.
fn held_by(tx: &impl Read, operation: &Operation) -> Result<Vec<Asset>> {
    let mut held = Vec::new();
    for at in operation.records() {
        let is_its = |it: &Asset| {
            it.reservation
                .as_ref()
                .is_some_and(|it| it.by == operation.key)
        };
        held.extend(lookup::asset(tx, at.id)?.filter(is_its));
    }
    Ok(held)
}

/// Frees the disk of an operation that has no more use for it.
pub fn release(tx: &mut impl Write, operation: &Operation) -> Result<()> {
    let mut disks = held_by(tx, operation)?
        .into_iter()
        .filter(|it| !it.is_draft());
    disks.try_for_each(|it| {
        tx.put(&Asset {
            reservation: None,
            ..it
        })
    })
}

/// Leaves the drafts of an operation that has ended to the trash.
pub fn discard(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &Operation,
    may_purge: bool,
) -> Result<()> {
    let keep_for = may_purge.then_some(Duration::ZERO);
    let mut drafts = held_by(tx, operation)?.into_iter().filter(Asset::is_draft);
    drafts.try_for_each(|it| trash::put(tx, env, it, TrashCause::Unfinished, keep_for))
}
