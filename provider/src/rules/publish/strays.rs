//! Taking over mounts that no record explains, where they are.
//!
//! They go on record as *inherited* targets, just before a publish or an unpublish is accepted.
//! No teardown touches those, or the staging and attachment under them, until a publish has
//! handed one to a holder or an unpublish has named it.

use super::{
    hold::{self, UNRECORDED},
    teardown,
};
use crate::{
    model::{
        AccessMode, Asset, AssetKind, Bind, BindState, Capability, Hold, HoldKind, HolderName,
        Publication, PublishDisk, Reason, Request, Result, Slot, Step, StepState, Stray,
        Submission, Target, Terms, Write, refuse,
    },
    rules::core::{Env, lookup},
};

/// Must be followed by `accept`, in the same transaction.
pub fn prepare(
    tx: &mut impl Write,
    env: &Env<'_>,
    submission: &Submission,
    stray: Option<&Stray>,
) -> Result<()> {
    let (name, holder) = match &submission.request {
        Request::PublishDisk(PublishDisk { name, holder, .. }) if stray.is_some() => (name, holder),
        Request::UnpublishDisk {
            name,
            holder,
            member,
            ..
        } if member.as_ref().is_none_or(|it| *it == env.me.member) => (name, holder),
        _ => return Ok(()),
    };
    let Some(disk) = lookup::by_name(tx, AssetKind::Disk, name)? else {
        return Ok(());
    };
    let mut recorded = tx.get::<Publication>(&Publication::key_of(disk.at.id, &env.me.member))?;
    let has_inherited = recorded.as_ref().is_some_and(Publication::has_inherited);
    // A repeat starts nothing.
    if !(stray.is_some() || has_inherited) || lookup::by_id(tx, &submission.key())?.is_some() {
        return Ok(());
    }
    // A publish that failed in another directory may be left with its unstage or its detach, which wait.
    if let (Some(recorded), Some(stray)) = (&mut recorded, stray)
        && recorded.dir != stray.at.dir
        && matches!(
            teardown::next_step(recorded),
            Some(Step::Unstage | Step::Detach)
        )
        && (matches!(submission.request, Request::PublishDisk(_)) || holder.as_str() == UNRECORDED)
    {
        recorded.dir = stray.at.dir.clone();
        recorded.targets.clear();
        recorded.holds.clear();
    }
    let stray = stray.filter(|stray| recorded.as_ref().is_none_or(|it| it.dir == stray.at.dir));
    let mut publication = match (recorded, stray) {
        (Some(recorded), _) => recorded,
        (None, Some(stray)) => Publication::new(&disk, &env.me.member, stray.at.dir.clone()),
        (None, None) => return Ok(()),
    };
    // Any that are still mounted are found again.
    let Publication { targets, holds, .. } = &mut publication;
    targets.retain(|slot, it| !it.inherited || holds.values().any(|hold| hold.slot == *slot));
    if let Some(stray) = stray {
        let restored_at = lookup::restored_at(tx)?;
        if publication.caught_up != restored_at && holder.as_str() != UNRECORDED {
            add_later_holders(&disk, &mut publication, stray, &submission.request);
        }
        publication.caught_up = restored_at;
        inherit(env, &disk, &mut publication, stray);
        match &submission.request {
            _ if publication.holds.contains_key(holder) && holder.as_str() != UNRECORDED => {}
            Request::PublishDisk(request) => offer(env, &disk, &mut publication, stray, request)?,
            _ => give_up(env, &disk, &mut publication, stray, holder)?,
        }
    }
    let is_publish = matches!(submission.request, Request::PublishDisk(_));
    if is_publish || !publication.holds.is_empty() {
        tx.put(&publication)?;
    }
    Ok(())
}

/// Puts back the holders of a target on record that a restore has lost.
fn add_later_holders(
    disk: &Asset,
    publication: &mut Publication,
    stray: &Stray,
    request: &Request,
) {
    for (name, hold) in (stray.holds.iter()).filter(|(name, _)| stray.later.contains(*name)) {
        // It could not have come before the others had left.
        if disk.spec.access.mode == AccessMode::SingleNodeSingleWriter {
            publication.holds.clear();
        }
        // Its own publish counts it, and must unmount nothing if it fails.
        let is_counted_next = hold.hold_kind == HoldKind::Counted
            && matches!(request, Request::PublishDisk(it) if it.holder == *name);
        let count = if is_counted_next { 0 } else { hold.count };
        (publication.holds).insert(
            name.clone(),
            Hold {
                count,
                ..hold.clone()
            },
        );
        if let Some(target) = publication.targets.get_mut(&hold.slot) {
            target.inherited |= is_counted_next;
            target.read_only = *stray.targets.get(&hold.slot).unwrap_or(&target.read_only);
            if target.mark == StepState::Down {
                target.mark = StepState::Unknown;
            }
        }
    }
}

/// The steps under a stray mount may stand, so they are redone before use, and undone after it.
fn inherit(env: &Env<'_>, disk: &Asset, publication: &mut Publication, stray: &Stray) {
    for (&slot, &read_only) in &stray.targets {
        publication.targets.entry(slot).or_insert(Target {
            mark: StepState::Unknown,
            inherited: true,
            ..Target::new(read_only)
        });
    }
    for (at, &slot) in stray
        .binds
        .iter()
        .filter(|(_, it)| stray.targets.contains_key(it))
    {
        let state = BindState::New;
        publication
            .binds
            .entry(at.clone())
            .or_insert(Bind { slot, state });
    }
    let Some(facts) = env.host.facts(&disk.site.plugin) else {
        return;
    };
    if facts.has(Capability::StageUnstageVolume) && publication.stage == StepState::Down {
        publication.stage = StepState::Unknown;
    }
    if let Some(node) = &facts.node
        && facts.has(Capability::PublishUnpublishVolume)
        && publication.attach == StepState::Down
    {
        (publication.attach, publication.node_id) = (StepState::Unknown, Some(node.id.clone()));
    }
}

/// Steers a publish to the target that its holder had.
fn offer(
    env: &Env<'_>,
    disk: &Asset,
    publication: &mut Publication,
    stray: &Stray,
    request: &PublishDisk,
) -> Result<()> {
    let (at, mode) = (&disk.at, disk.spec.access.mode);
    if request.dir.as_ref().is_some_and(|dir| *dir != stray.at.dir) {
        refuse!(
            Reason::Held,
            "{}, and no record explains that; `diskward disk unpublish {} --holder {UNRECORDED}` takes it down",
            stray.at,
            at.name
        );
    }
    let read_only = request.read_only || mode.is_read_only();
    let is_shared = request.dir.is_some() || !mode.allows_several_targets();
    let is_free = |slot: &Slot| {
        stray.targets.get(slot) == Some(&read_only)
            && !stray.holds.values().any(|hold| hold.slot == *slot)
            && !publication.holds.values().any(|hold| hold.slot == *slot)
    };
    let slot = match stray.holds.get(&request.holder) {
        _ if is_shared => Some(Slot::default()),
        Some(hold) => Some(hold.slot),
        None => stray.targets.keys().copied().find(is_free),
    };
    let Some((&slot, &is_read_only)) = slot.and_then(|slot| stray.targets.get_key_value(&slot))
    else {
        return Ok(());
    };
    if is_read_only != read_only {
        refuse!(
            Reason::Held,
            "{at} is mounted {} at {}, which this publish would take over; ask for the same",
            hold::access_word(is_read_only),
            publication.target_path(slot).display()
        );
    }
    // A container that still runs on the shared path must outlast this holder.
    let containers = stray.holds.iter().filter(|(name, hold)| {
        hold.slot == slot && hold.hold_kind == HoldKind::Counted && **name != request.holder
    });
    for (name, hold) in containers {
        publication.holds.insert(name.clone(), hold.clone());
        publication.own(slot);
    }
    let terms = stray.holds.get(&request.holder).map(|it| it.terms.clone());
    let hold = Hold {
        terms: terms.unwrap_or_default(),
        ..unheld(env, slot, request.hold_kind)
    };
    publication.holds.insert(request.holder.clone(), hold);
    Ok(())
}

/// Puts on record the hold that an unpublish names, if that was one of the stray's.
fn give_up(
    env: &Env<'_>,
    disk: &Asset,
    publication: &mut Publication,
    stray: &Stray,
    holder: &HolderName,
) -> Result<()> {
    if holder.as_str() == UNRECORDED {
        stray.targets.keys().for_each(|slot| publication.own(*slot));
        let slot = stray.targets.keys().next().copied().unwrap_or_default();
        publication
            .holds
            .insert(holder.clone(), unheld(env, slot, HoldKind::Lasting));
    } else if let Some(Hold { slot, .. }) = stray.holds.get(holder) {
        let sharers = stray.holds.iter().filter(|(_, hold)| hold.slot == *slot);
        publication
            .holds
            .extend(sharers.map(|(name, hold)| (name.clone(), hold.clone())));
        publication.own(*slot);
    } else {
        return Ok(());
    }
    if env.host.facts(&disk.site.plugin).is_none() {
        refuse!(
            Reason::WrongState,
            "{}, and plugin {} is down, so its steps are not known; bring the plugin up, or unmount it by hand",
            stray.at,
            disk.site
        );
    }
    Ok(())
}

/// Says where a holder is, without yet counting as a hold.
fn unheld(env: &Env<'_>, slot: Slot, hold_kind: HoldKind) -> Hold {
    Hold {
        slot,
        hold_kind,
        count: 0,
        since: env.now,
        terms: Terms::default(),
    }
}
