//! Comparing what should be mounted with what is, and queueing the repair of the difference.
//!
//! A repair is a publish without an operation. It runs in the disk's queue and looks for itself,
//! so whoever suspects a mount need only [`record`] it.

use super::hold;
use crate::{
    model::{
        Asset, AssetId, BindState, Condition, EventKind, Flaw, HoldKind, HolderName, Intent,
        IntentId, KeyPart, MountFault, MountReport, NextAttempt, Part, Publication, Publishing,
        Read, Result, Slot, StepState, Time, Unpublishing, Work, Write,
    },
    rules::{
        core::{Env, Job, Then, events, lookup, queue},
        volume::node_expand,
    },
};
use std::collections::BTreeMap;

/// Brings the marks in line with an inspection that was taken with no call under way.
pub fn compare(publication: &mut Publication, report: &MountReport, now: Time) {
    for (&part, &condition) in &report.parts {
        let was_up = report.of.is_up(part);
        let flaw = match condition {
            Condition::Flawed(flaw) => Some(flaw),
            Condition::Sound | Condition::Bare => None,
        };
        match (part, flaw) {
            (Part::Target(slot), None) if was_up => clear_flaw(publication, slot),
            (Part::Target(slot), Some(flaw)) if was_up => note_flaw(publication, slot, flaw, now),
            _ => {}
        }
        match flaw {
            None | Some(Flaw::Hung) => {}
            // A call that is in doubt may have mounted nothing yet, and is simply replayed.
            Some(Flaw::Lost) if !was_up => {}
            Some(_) => publication.set_stale(part, true),
        }
    }
    note_flawed_binds(publication, report, now);
}

/// One that hangs does so with its target, which has the finding.
fn note_flawed_binds(publication: &mut Publication, report: &MountReport, now: Time) {
    for (at, &flaw) in report.flawed_binds.iter().filter(|it| *it.1 != Flaw::Hung) {
        if let Some(bind) = publication
            .binds
            .get_mut(at)
            .filter(|it| it.state == BindState::Up)
        {
            bind.state = BindState::Broken(MountFault { flaw, since: now });
        }
    }
}

/// Writes a publication if it has changed, with an event for each path that broke or came back.
pub fn save(
    tx: &mut impl Write,
    env: &Env<'_>,
    was: &Publication,
    now: &Publication,
) -> Result<()> {
    if was == now {
        return Ok(());
    }
    let faults = |it: &Publication| {
        BTreeMap::from_iter(now.active().filter_map(|(_, hold)| it.fault_of(hold)))
    };
    let (before, after) = (faults(was), faults(now));
    let broke = after.iter().filter(|(path, _)| !before.contains_key(*path));
    let broke = broke.map(|(path, it)| (EventKind::Finding, path, it.flaw.to_string()));
    let mended = before.keys().filter(|path| !after.contains_key(*path));
    let mended = mended.map(|path| {
        (
            EventKind::Repair,
            path,
            "is mounted and answers again".to_owned(),
        )
    });
    for (kind, path, what) in broke.chain(mended) {
        if let Some(disk) = lookup::asset(tx, now.disk.id)? {
            events::about(
                tx,
                env,
                kind,
                &disk,
                format!("the path {} of {} {what}", path.display(), disk.at),
            )?;
        }
    }
    tx.put(now)
}

fn note_flaw(publication: &mut Publication, slot: Slot, flaw: Flaw, now: Time) {
    if let Some(target) = publication.targets.get_mut(&slot) {
        let earlier = target.fault.filter(|it| it.flaw != Flaw::Hung);
        // What has been taken away from the path since shows as lost.
        let flaw = earlier
            .filter(|_| flaw == Flaw::Lost)
            .map_or(flaw, |it| it.flaw);
        let since = target.fault.map_or(now, |it| it.since);
        target.fault = Some(MountFault { flaw, since });
    }
}

pub fn clear_flaw(publication: &mut Publication, slot: Slot) {
    if let Some(target) = publication.targets.get_mut(&slot) {
        target.fault = None;
    }
}

/// Has everything taken down before it is brought up again.
pub fn mark_all_stale(publication: &mut Publication) {
    for part in publication.query(None).parts.into_keys() {
        publication.set_stale(part, true);
    }
}

/// The holders whose path is not known to be sound, with what the inspection found in it.
fn suspects<'a>(
    publication: &'a Publication,
    report: &'a MountReport,
) -> impl Iterator<Item = (&'a HolderName, Slot, Option<Flaw>)> {
    publication.active().filter_map(|(holder, hold)| {
        let part = Part::Target(hold.slot);
        let was_up = report.of.is_up(part);
        let flaw = match report.parts.get(&part) {
            Some(Condition::Flawed(flaw)) if was_up => Some(*flaw),
            _ => None,
        };
        let of_bind = hold
            .terms
            .at
            .as_ref()
            .and_then(|at| report.flawed_binds.get(at));
        let is_unbound = of_bind.is_some_and(|it| *it != Flaw::Hung);
        let is_suspect = flaw.is_some() || is_unbound || publication.path_for(holder).is_none();
        is_suspect.then_some((holder, hold.slot, flaw))
    })
}

/// Whether [`record`] may have anything to do.
pub fn is_news(publication: &Publication, report: &MountReport) -> bool {
    publication.must_grow || suspects(publication, report).next().is_some()
}

/// Withdraws the paths that an inspection found flawed, and sees that each has a repair under way.
/// The inspection may have raced a call, so it tears nothing down.
///
/// `is_cleared` if the disk's directory has gone. In a restored ledger that is the work of an
/// unpublish which it has lost, and the disk may have gone to another member since.
pub fn record(
    tx: &mut impl Write,
    env: &Env<'_>,
    disk: AssetId,
    report: &MountReport,
    is_cleared: bool,
) -> Result<()> {
    let found = tx.get::<Publication>(&Publication::key_of(disk, &env.me.member))?;
    let Some(seen) = found.filter(|it| it.dir == report.of.dir) else {
        return Ok(());
    };
    let Some(disk) = lookup::asset(tx, seen.disk.id)? else {
        return Ok(());
    };
    let (mut publication, mut slots) = (seen.clone(), Vec::new());
    let has_left = is_cleared && lookup::restored_at(tx)?.is_some();
    for (holder, slot, flaw) in suspects(&seen, report) {
        let is_up = (seen.targets.get(&slot)).is_some_and(|it| it.mark == StepState::Up);
        if let Some(flaw) = flaw.filter(|_| is_up) {
            note_flaw(&mut publication, slot, flaw, env.now);
        }
        let is_hung = is_up && flaw == Some(Flaw::Hung);
        if !is_hung && !has_left && !slots.contains(&slot) {
            slots.push(slot);
            repair(tx, env, &disk, holder)?;
        }
    }
    note_flawed_binds(&mut publication, report, env.now);
    save(tx, env, &seen, &publication)?;
    let through = node_expand::best_target(&seen).filter(|_| node_expand::is_behind(&disk, &seen));
    match seen.active().find(|(_, hold)| Some(hold.slot) == through) {
        Some((holder, _)) if queue::of(tx, disk.at.id)?.is_empty() => {
            repair(tx, env, &disk, holder)
        }
        Some(_) | None => Ok(()),
    }
}

/// One that is parked gets another attempt, since its cause may have been put right.
fn repair(tx: &mut impl Write, env: &Env<'_>, disk: &Asset, holder: &HolderName) -> Result<()> {
    let Some(under_way) = repair_of(tx, env, disk, holder)? else {
        let work = Work::Publish(Publishing::new(holder.clone(), false));
        return enqueue(tx, env, disk, holder, work);
    };
    if under_way.progress.next_attempt != NextAttempt::Parked {
        return Ok(());
    }
    Job::load(tx, under_way)?.retry_now(tx)
}

fn repair_of(
    tx: &impl Read,
    env: &Env<'_>,
    disk: &Asset,
    holder: &HolderName,
) -> Result<Option<Intent>> {
    Ok(queue::of(tx, disk.at.id)?.into_iter().rfind(|intent| {
        intent.pinned_to.as_ref() == Some(&env.me.member)
            && (intent.work.as_publish()).is_some_and(|it| it.holder == *holder)
    }))
}

fn enqueue(
    tx: &mut impl Write,
    env: &Env<'_>,
    disk: &Asset,
    holder: &HolderName,
    work: Work,
) -> Result<()> {
    let mut job = hold::on_this_node(tx, env, disk, work)?;
    job.intent.id = IntentId(env.derive_id(&format!("{}/{holder}", disk.at.id)));
    job.hand_back(tx, Then::Continue)
}

/// A reboot loses every mount. Lasting holds get theirs back, and counted ones end.
fn after_reboot(tx: &mut impl Write, env: &Env<'_>, mut publication: Publication) -> Result<()> {
    let Some(disk) = lookup::asset(tx, publication.disk.id)? else {
        return Ok(());
    };
    publication.own_all();
    publication.attach.distrust();
    let lost = MountFault {
        flaw: Flaw::Lost,
        since: env.now,
    };
    let up = (publication.targets.values_mut()).filter(|it| it.mark == StepState::Up);
    up.for_each(|target| target.fault = Some(lost));
    let up = (publication.binds.values_mut()).filter(|it| it.state == BindState::Up);
    up.for_each(|bind| bind.state = BindState::Broken(lost));
    mark_all_stale(&mut publication);
    let holds = publication.holds.iter_mut();
    for (holder, hold) in holds.filter(|(_, hold)| hold.count > 0) {
        let work = match hold.hold_kind {
            HoldKind::Lasting => Work::Publish(Publishing::new(holder.clone(), false)),
            HoldKind::Counted => {
                hold.count = 0;
                let (holder, force) = (holder.clone(), false);
                Work::Unpublish(Unpublishing { holder, force })
            }
        };
        enqueue(tx, env, &disk, holder, work)?;
    }
    tx.put(&publication)
}

/// Withdraws every path that this node published before it rebooted, and queues its return.
pub fn remount(tx: &mut impl Write, env: &Env<'_>) -> Result<()> {
    let publications = tx.all::<Publication>(Publication::BY_MEMBER, &env.me.member.prefix())?;
    (publications.into_iter()).try_for_each(|it| after_reboot(tx, env, it))
}
