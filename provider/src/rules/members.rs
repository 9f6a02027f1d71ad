//! Joining the ledger, and the check that keeps a superseded process from writing.

use std::time::Duration;

use super::{Env, lookup, mounts};
use crate::model::{
    Boot, Error, FORMAT, Format, Incarnation, KEY, KeyPart, Member, MemberName, MemberState,
    Publication, Read, Reason, Request, Result, Time, Write, refuse,
};

/// The boot time moves by more than this only when somebody sets the clock.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

/// A process that has joined.
#[derive(Clone, Debug)]
pub struct Joined {
    pub me: Incarnation,
    pub clock_steady_since: Time,
    pub rebooted: bool,
}

/// Starts a new incarnation, which orphans the work of every earlier one. If the
/// machine has rebooted, [`remount`] must follow in the same transaction.
pub fn join(tx: &mut impl Write, name: &MemberName, boot: &Boot, now: Time) -> Result<Joined> {
    let earlier = (tx.get::<Member>(name.as_str())?).filter(|it| !it.is_only_a_name());
    let rebooted = earlier
        .as_ref()
        .is_some_and(|member| member.boot.id != boot.id);
    let clock_steady_since = earlier.as_ref().map_or(Time::default(), |member| {
        let moved = member
            .boot
            .at
            .since(boot.at)
            .max(boot.at.since(member.boot.at));
        // Across a reboot, a clock that was set cannot be told from time that passed.
        if rebooted || moved > CLOCK_TOLERANCE {
            now
        } else {
            member.clock_steady_since.min(now)
        }
    });
    let earlier = earlier.unwrap_or_else(|| Member::new(name.clone(), boot.clone()));
    let number = earlier.incarnation + 1;
    tx.put(&Member {
        incarnation: number,
        state: MemberState::Active,
        boot: boot.clone(),
        seen_at: now,
        clock_steady_since,
        format: FORMAT,
        plugins: Default::default(),
        reports_mounts: true,
        removed: false,
        ..earlier
    })?;
    Ok(Joined {
        me: Incarnation {
            member: name.clone(),
            number,
        },
        clock_steady_since,
        rebooted,
    })
}

/// Withdraws every path that this node published before it rebooted, and queues its return.
pub fn remount(tx: &mut impl Write, env: &Env<'_>) -> Result<()> {
    let publications = tx.all::<Publication>(Publication::BY_MEMBER, &env.me.member.prefix())?;
    publications
        .into_iter()
        .try_for_each(|publication| mounts::after_reboot(tx, env, publication))
}

/// A write with no other purpose, to learn whether the ledger takes writes.
pub fn touch(tx: &mut impl Write, env: &Env<'_>) -> Result<()> {
    check(tx, env)?;
    let me = tx
        .get::<Member>(env.me.member.as_str())?
        .ok_or(Error::Fenced)?;
    tx.put(&Member {
        seen_at: env.now,
        ..me
    })
}

/// The format that the ledger is in. Only a cluster's can be older than this program's.
pub fn format(tx: &impl Read) -> Result<u32> {
    Ok(tx
        .get::<Format>(Format::KEY)?
        .map_or(FORMAT, |it| it.version))
}

/// The members that cannot read this format, and so keep the ledger from rising to it.
pub fn older_than(tx: &impl Read, format: u32) -> Result<Vec<MemberName>> {
    let members = tx.all::<Member>(KEY, "")?.into_iter();
    let older = members.filter(|it| !it.removed && it.format < format);
    Ok(older.map(|it| it.name).collect())
}

/// Refuses a request that some member could not read.
pub fn check_format(tx: &impl Read, request: &Request) -> Result<()> {
    let needed = request.needs_format();
    if needed == 1 || format(tx)? >= needed {
        return Ok(());
    }
    let (kind, older) = (request.kind(), older_than(tx, needed)?);
    if older.is_empty() {
        refuse!(
            Reason::Busy,
            "{kind} needs ledger format {needed}, and the ledger is about to be migrated to it; try again shortly"
        );
    }
    refuse!(
        Reason::Unsupported,
        "{kind} needs ledger format {needed}, which these members cannot read: {}; upgrade them, or use `diskward cluster remove` for any that is gone",
        lookup::listed(older)
    )
}

pub fn is_live(tx: &impl Read, incarnation: &Incarnation) -> Result<bool> {
    let member = tx.get::<Member>(incarnation.member.as_str())?;
    Ok(member.is_some_and(|member| {
        member.incarnation == incarnation.number && member.state == MemberState::Active
    }))
}

pub fn check(tx: &impl Read, env: &Env<'_>) -> Result<()> {
    if is_live(tx, env.me)? {
        Ok(())
    } else {
        Err(Error::Fenced)
    }
}
