//! When a schedule falls due, and which member takes each snapshot.

use std::{collections::BTreeSet, time::Duration};

use super::attempts::{self, Shot};
use crate::{
    model::{
        Asset, AssetId, AssetKind, AssetName, AssetRef, Caller, Capability, Error, KEY, KeyPart,
        Map, Member, MemberState, Moment, OperationId, Pause, Read, Record, Request, Result, Round,
        Schedule, ScheduleName, Selection, SnapshotAttempt, Standing, Submission, Text, Time,
        Timing, Write,
    },
    rules::core::{Env, calendar, formats, lookup},
};

/// How often a snapshot that is under way is looked at: soon at first, and then less often.
const POLL_EVERY: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(30)];
/// Room for the date, a number and the dashes between.
const STEM_BYTES: usize = 96;

pub struct Plan {
    /// To submit now, and then to [`report`](super::report) on.
    pub shots: Vec<Shot>,
    /// The snapshots that have just become the schedule's.
    pub taken: Vec<AssetRef>,
    pub next_round: Option<Time>,
    /// When there may be more to do before that.
    pub look_again: Option<Time>,
}

/// For labels this reads every disk, so it is kept out of the transaction that writes.
pub fn select(tx: &impl Read, schedule: &Schedule) -> Result<BTreeSet<AssetId>> {
    let mut ids = BTreeSet::new();
    let mut add = |disk: Asset| {
        ids.extend(disk.is_among(&schedule.selection).then_some(disk.at.id));
        Ok(())
    };
    match &schedule.selection {
        Selection::Disks(names) => {
            for name in names {
                lookup::by_name(tx, AssetKind::Disk, name)?.map_or(Ok(()), &mut add)?;
            }
        }
        Selection::Labels(_) => tx.each(Asset::BY_NAME, &AssetKind::Disk.prefix(), add)?,
    }
    Ok(ids)
}

/// Concludes the attempts that have ended, and claims the snapshots that this member owes.
pub fn plan(
    tx: &mut impl Write,
    env: &Env<'_>,
    name: &ScheduleName,
    schedule: &Schedule,
    selected: &BTreeSet<AssetId>,
) -> Result<Plan> {
    let round = advance(tx, env, name, &schedule.timing)?;
    let mut standings = tx.all::<Standing>(KEY, &Standing::prefix(name))?;
    // Other disks are left alone: another member's schedule of this name may have them.
    let is_own = |it: &Standing| selected.contains(&it.disk);
    let taken = attempts::conclude(
        tx,
        env,
        schedule,
        &round,
        standings.iter_mut().filter(|it| is_own(it)),
    )?;
    let known = BTreeSet::from_iter(standings.iter().map(|it| it.disk));
    for id in selected.difference(&known) {
        let Some(disk) = lookup::asset(tx, *id)? else {
            continue;
        };
        let is_newer = (round.at..=env.now).contains(&disk.created_at);
        let standing = Standing {
            schedule: name.clone(),
            disk: *id,
            round: round.number.saturating_sub((!is_newer).into()),
            taken_at: None,
            attempt: None,
            setback: None,
            after_error: None,
        };
        tx.put(&standing)?;
        standings.push(standing);
    }
    let (mut shots, mut wakes) = (Vec::new(), Vec::new());
    for mut standing in standings {
        if !is_own(&standing) {
            if lookup::asset(tx, standing.disk)?.is_none() {
                tx.delete::<Standing>(&standing.key())?;
            }
            continue;
        }
        if standing.attempt.is_none() {
            let disk = lookup::asset(tx, standing.disk)?;
            if let Some(disk) = disk.filter(|it| it.is_among(&schedule.selection)) {
                shots.extend(claim(tx, env, schedule, &round, &mut standing, disk)?);
            }
        }
        let [soon, seldom] = POLL_EVERY;
        wakes.extend(
            standing
                .attempt
                .map(|it| env.now + (env.now.since(it.since) / 4).clamp(soon, seldom)),
        );
        wakes.extend(
            standing
                .setback
                .map(|it| it.retry_at)
                .filter(|at| *at > env.now),
        );
    }
    Ok(Plan {
        shots,
        taken,
        next_round: schedule.timing.next_after(round.at),
        look_again: wakes.into_iter().min(),
    })
}

fn advance(
    tx: &mut impl Write,
    env: &Env<'_>,
    name: &ScheduleName,
    timing: &Timing,
) -> Result<Round> {
    let (stored, now) = (
        tx.get::<Round>(&Round::key_of(name, timing))?,
        calendar::moment(tx, env),
    );
    let all = tx.all::<Round>(KEY, &Round::prefix(name))?;
    let next_number = all.iter().map(|it| it.number).max().unwrap_or(0) + 1;
    let mut round = stored.clone().unwrap_or(Round {
        schedule: name.clone(),
        timing: timing.to_string(),
        earlier: Vec::new(),
        number: if matches!(timing, Timing::Every(_)) {
            next_number
        } else {
            0
        },
        at: env.now,
        trusted: now,
        is_trusted: false,
    });
    // The clock has been set back. Members' clocks also differ a little, which is left alone.
    if round.at > env.now + Duration::from_secs(1) {
        (round.at, round.trusted) = (env.now, now);
    }
    if let Some(due) = timing.next_after(round.at).filter(|it| *it <= env.now) {
        // A short delay does not shift the rounds that follow. After a long one they start afresh.
        let is_prompt = env.now.since(due) < due.since(round.at) / 10;
        round.at = if is_prompt { due } else { env.now };
        round
            .earlier
            .insert(0, std::mem::replace(&mut round.number, next_number));
        round.earlier.truncate(Round::REMEMBERED);
        let gap = timing
            .next_after(round.trusted.at)
            .unwrap_or(due)
            .since(round.trusted.at);
        round.is_trusted = calendar::end_of(tx, env, round.trusted, gap) <= env.now;
        if round.is_trusted {
            round.trusted = Moment {
                at: round.at,
                ..now
            };
        }
    }
    if stored.as_ref() != Some(&round) {
        tx.put(&round)?;
    }
    Ok(round)
}

fn claim(
    tx: &mut impl Write,
    env: &Env<'_>,
    schedule: &Schedule,
    round: &Round,
    standing: &mut Standing,
    disk: Asset,
) -> Result<Option<Shot>> {
    let is_resting = standing
        .setback
        .as_ref()
        .is_some_and(|it| !it.is_over(env.now));
    if standing.round >= round.number || is_resting || !is_mine(tx, env, &disk)? {
        return Ok(None);
    }
    if let Some(why) = obstacle(tx, env, schedule, &disk)? {
        attempts::fail(tx, env, standing, Text::new(why))?;
        return tx.put(standing).map(|()| None);
    }
    let id = OperationId::generated(env.derive_id(&standing.key()));
    standing.attempt = Some(SnapshotAttempt {
        operation: id.clone(),
        round: round.number,
        since: env.now,
        by: Some(env.me.clone()),
        is_quiesced: schedule.hooks.is_some(),
    });
    tx.put(standing)?;
    let (name, disk_name) = (free_name(tx, env, &round.schedule, &disk)?, disk.at.name);
    let submission = Submission {
        caller: Caller::Operator,
        id,
        request: Request::CreateSnapshot {
            name,
            disk: disk_name.clone(),
            parameters: Map::new(),
        },
        requested_by: Text::new(format!("schedule {}", round.schedule)),
    };
    Ok(Some(Shot {
        disk: disk.at.id,
        disk_name,
        submission,
    }))
}

/// The member that has the disk mounted can flush it and reach its application. If none has, any
/// member with the plugin will do.
fn is_mine(tx: &impl Read, env: &Env<'_>, disk: &Asset) -> Result<bool> {
    let mut publications = lookup::publications(tx, disk.at.id)?;
    publications.sort_by_key(|it| it.targets.values().all(|it| it.read_only));
    for it in publications {
        if tx
            .get::<Member>(it.member.as_str())?
            .is_some_and(|it| it.state == MemberState::Active)
        {
            return Ok(it.member == env.me.member);
        }
    }
    Ok(env.catalog.plugins.values().any(|it| it.site == disk.site))
}

/// No application is held up for a snapshot that cannot be taken.
fn obstacle(
    tx: &impl Read,
    env: &Env<'_>,
    schedule: &Schedule,
    disk: &Asset,
) -> Result<Option<String>> {
    let site = &disk.site;
    match formats::check(tx, Some("a schedule")).and_then(|()| lookup::ready(disk)) {
        Err(Error::Refused(why)) => return Ok(Some(why.to_string())),
        checked => drop(checked?),
    }
    let (facts, is_paused) = (
        env.host.facts(&site.plugin),
        tx.get::<Pause>(&site.key())?.is_some(),
    );
    Ok(match facts.filter(|_| !is_paused) {
        Some(it) if !it.capabilities.contains(&Capability::CreateDeleteSnapshot) => {
            Some(format!("plugin {site} takes no snapshots"))
        }
        None if schedule.hooks.is_some() => Some(format!("plugin {site} is down or paused")),
        Some(_) | None => None,
    })
}

/// As `db-nightly-20270131-023000`, in UTC.
fn free_name(
    tx: &impl Read,
    env: &Env<'_>,
    schedule: &ScheduleName,
    disk: &Asset,
) -> Result<AssetName> {
    let (mut stem, date) = (
        format!("{}-{schedule}", disk.at.name),
        env.now.timestamp().strftime("%Y%m%d-%H%M%S").to_string(),
    );
    // Two long names may start alike.
    if stem.len() > STEM_BYTES {
        stem = disk.at.id.to_string();
    }
    let mut name = format!("{stem}-{date}").parse()?;
    for nth in 2.. {
        if lookup::by_name(tx, AssetKind::Snapshot, &name)?.is_none() {
            break;
        }
        name = format!("{stem}-{date}-{nth}").parse()?;
    }
    Ok(name)
}
