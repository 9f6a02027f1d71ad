//! Accepting an unpublish, which releases a hold. Its calls are in `unpublish`.

use super::{binds, hold, loose, teardown};
use crate::{
    model::{
        Asset, AssetName, HolderName, MemberName, MemberState, OperationState, Publication, Read,
        Reason, Release, Result, Unpublishing, Work, Write, refuse,
    },
    rules::core::{Admission, Cx, Ending, Env, Job, Start, lookup, queue},
};

pub fn start(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    holder: &HolderName,
    release: Release,
    member: Option<&MemberName>,
) -> Result<Start> {
    let disk = &cx.disk(name)?;
    let (tx, env) = (&mut *cx.tx, cx.env);
    let (at, force) = (&disk.at, release == Release::Force);
    let Some(mut publication) = holding(tx, env, disk, holder, member)? else {
        // An earlier unpublish can still be stuck once its hold has gone.
        for intent in queue::of(tx, at.id)? {
            if (intent.work.as_unpublish()).is_some_and(|it| it.holder == *holder)
                && let Some(publication) = lookup::publication(tx, &intent)?
            {
                clear_the_way(tx, env, &publication, holder, force)?;
            }
        }
        if force {
            loose::give_up(tx, at.id, member.unwrap_or(&env.me.member))?;
        }
        return Ok(Start::Done(not_held(tx, env, disk, holder, member)?));
    };
    let mut left = 0;
    if let Some(hold) = publication.holds.get_mut(holder) {
        hold.count = match release {
            Release::Once => hold.count.saturating_sub(1),
            Release::All | Release::Force => 0,
        };
        left = hold.count;
    }
    tx.put(&publication)?;
    if left > 0 {
        return Ok(Start::finished(format!(
            "{holder} still holds {at} {left} more times"
        )));
    }

    clear_the_way(tx, env, &publication, holder, force)?;
    // Leaving a shared path takes no call, so it need not wait for work that may be stuck.
    if stays_for_another(tx, &publication, holder)? && binds::spare(&publication, holder).is_empty()
    {
        publication.holds.remove(holder);
        tx.put(&publication)?;
        return Ok(Start::Done(stays_mounted(&publication)));
    }
    let holder = holder.clone();
    let work = Work::Unpublish(Unpublishing { holder, force });
    let mut job = Job::queued(tx, env, disk, work)?;
    job.intent.pinned_to = Some(publication.member);
    teardown::keep_delete_last(tx, &mut job)?;
    Ok(job.into())
}

/// The publication whose hold is meant. The same name on a live member is another process,
/// which only `member` can mean.
fn holding(
    tx: &impl Read,
    env: &Env<'_>,
    disk: &Asset,
    holder: &HolderName,
    member: Option<&MemberName>,
) -> Result<Option<Publication>> {
    let at = &disk.at;
    let mut holding = lookup::publications(tx, at.id)?;
    holding.retain(|publication| publication.holds.contains_key(holder));
    let meant = member.unwrap_or(&env.me.member);
    if let Some(found) = holding.iter().position(|it| it.member == *meant) {
        return Ok(Some(holding.swap_remove(found)));
    }
    match (member, holding.as_slice()) {
        (Some(member), _) => lookup::member(tx, member).map(|_| None),
        (None, []) => Ok(None),
        (None, [only]) if lookup::member(tx, &only.member)?.state != MemberState::Active => {
            Ok(holding.pop())
        }
        (None, [first, ..]) => refuse!(
            Reason::Held,
            "{holder} does not hold {at} on this member, but on {}; if that is the one you mean, add `--member {}`",
            lookup::listed(holding.iter().map(|it| &it.member)),
            first.member
        ),
    }
}

/// Unpublishing twice is harmless, but a mistyped name must show.
fn not_held(
    tx: &impl Read,
    env: &Env<'_>,
    disk: &Asset,
    holder: &HolderName,
    member: Option<&MemberName>,
) -> Result<Ending> {
    let mut holders = Vec::new();
    for publication in lookup::publications(tx, disk.at.id)? {
        holders.extend(publication.holds.keys().map(|name| {
            match publication.member == env.me.member {
                true => name.to_string(),
                false => format!("{name} on member {}", publication.member),
            }
        }));
    }
    let there = member.map_or_else(String::new, |member| format!(" on member {member}"));
    let ending = Ending::finished(format!("{holder} does not hold {}{there}", disk.at));
    Ok(match holders.is_empty() {
        true => ending,
        false => ending.and(format!("it is held by {}", lookup::listed(holders))),
    })
}

/// Whether the holder's path has another holder, whom no failing publish can take away.
fn stays_for_another(
    tx: &impl Read,
    publication: &Publication,
    holder: &HolderName,
) -> Result<bool> {
    let slot = publication.holds.get(holder).map(|hold| hold.slot);
    let queue = queue::of(tx, publication.disk.id)?;
    let is_tentative = |name: &HolderName| {
        let mut publishes = queue.iter().filter_map(|it| it.work.as_publish());
        publishes.any(|it| it.counted && it.holder == *name)
    };
    Ok((publication.active()).any(|(name, hold)| Some(hold.slot) == slot && !is_tentative(name)))
}

pub fn stays_mounted(publication: &Publication) -> Ending {
    let others = lookup::listed(publication.active().map(|(name, _)| name));
    Ending::finished(format!("it stays mounted for {others}"))
}

/// Calls off the holder's unfinished publishes, and retries the unpublishes ahead in the queue.
fn clear_the_way(
    tx: &mut impl Write,
    env: &Env<'_>,
    publication: &Publication,
    holder: &HolderName,
    force: bool,
) -> Result<()> {
    for intent in queue::of(tx, publication.disk.id)? {
        if intent.pinned_to.as_ref() != Some(&publication.member) {
            continue;
        }
        let mut job = Job::load(tx, intent)?;
        if (job.intent.work.as_publish()).is_some_and(|it| it.holder == *holder) {
            let why = format!("{holder} was unpublished");
            let ending = Ending::new(OperationState::Cancelled, why);
            let _ = hold::roll_back(&mut Cx::new(tx, env, &mut job), ending)?;
        }
        if let Some(unpublish) = job.intent.work.as_unpublish_mut() {
            unpublish.force |= force;
            job.retry_now(tx)?;
        }
    }
    Ok(())
}
