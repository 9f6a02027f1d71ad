//! Leases: who counts as alive in a cluster. Every `now` here is the database's own time.
//!
//! A lease that has run out fences nobody by itself. Only [`mark_unreachable`] does, and
//! only for the very lease that was observed. So when a return races it, either the
//! return commits first and the mark does nothing, or the mark does and the member
//! finds itself fenced and joins again.

use std::time::Duration;

use super::members::{self, Joined};
use crate::model::{
    Boot, Error, Incarnation, Lease, Member, MemberName, MemberState, Read, Reason, Result, Signal,
    Text, Time, Write, refuse,
};

/// How often a lease is renewed within its length.
pub const RENEWALS: u32 = 5;

/// How long after asking for a renewal a member may call plugins. The margin covers a
/// clock that runs slower than the database's.
pub fn usable(length: Duration) -> Duration {
    length * 9 / 10
}

/// Joins, unless another process holds the name. See [`Lease::seat`].
pub fn join(
    tx: &mut impl Write,
    name: &MemberName,
    boot: &Boot,
    seat: &Text,
    length: Duration,
    now: Time,
) -> Result<Joined> {
    if let Some(lease) = tx.get::<Lease>(name.as_str())?
        && lease.seat != *seat
        && lease.expires_at() > now
    {
        refuse!(
            Reason::NameTaken,
            "another live process is member {name}; stop it, or give this one another name in [cluster]"
        );
    }
    let joined = members::join(tx, name, boot, now)?;
    tx.put(&Lease {
        holder: joined.me.clone(),
        seat: seat.clone(),
        length,
        renewed_at: now,
        unbroken_since: now,
    })?;
    tx.signal(Signal::Members);
    Ok(joined)
}

pub fn renew(tx: &mut impl Write, me: &Incarnation, now: Time) -> Result<()> {
    let mut lease = held(tx, me)?.ok_or(Error::Fenced)?;
    if !is_fresh(&lease, now) {
        lease.unbroken_since = now;
    }
    lease.renewed_at = now;
    tx.put(&lease)
}

/// Another member's lease as it was seen, and when the observer may give up on it.
#[derive(Clone, Debug)]
pub struct Observed {
    pub lease: Lease,
    pub due: Time,
}

/// An observer that has itself been out of touch cannot tell a dead member from a database
/// that was away. It first stays in touch for a whole lease, in which the living renew.
pub fn observe(
    tx: &impl Read,
    me: &Incarnation,
    other: &MemberName,
    now: Time,
) -> Result<Option<Observed>> {
    let (Some(mine), Some(lease)) = (held(tx, me)?, tx.get::<Lease>(other.as_str())?) else {
        return Ok(None);
    };
    let in_touch_since = match is_fresh(&mine, now) {
        true => mine.unbroken_since,
        false => now,
    };
    let due = lease.expires_at().max(in_touch_since + lease.length);
    Ok(Some(Observed { lease, due }))
}

/// Whether the member was marked. It is not if it has renewed or joined since it was seen.
pub fn mark_unreachable(
    tx: &mut impl Write,
    me: &Incarnation,
    seen: &Lease,
    now: Time,
) -> Result<bool> {
    let observed = observe(tx, me, &seen.holder.member, now)?;
    if !observed.is_some_and(|observed| observed.lease == *seen && observed.due <= now) {
        return Ok(false);
    }
    end(tx, &seen.holder, MemberState::Unreachable, seen.renewed_at)?;
    Ok(true)
}

/// Hands over at once. The caller has stopped calling plugins.
pub fn leave(tx: &mut impl Write, me: &Incarnation, now: Time) -> Result<()> {
    held(tx, me)?.ok_or(Error::Fenced)?;
    end(tx, me, MemberState::Left, now)
}

fn end(tx: &mut impl Write, who: &Incarnation, state: MemberState, seen_at: Time) -> Result<()> {
    let name = who.member.as_str();
    let member = tx.get::<Member>(name)?.ok_or(Error::Fenced)?;
    tx.delete::<Lease>(name)?;
    tx.signal(Signal::Members);
    tx.put(&Member {
        state,
        seen_at,
        ..member
    })
}

fn held(tx: &impl Read, me: &Incarnation) -> Result<Option<Lease>> {
    let lease = tx.get::<Lease>(me.member.as_str())?;
    Ok(lease.filter(|lease| lease.holder == *me))
}

/// Any outage long enough to cost a living member its lease leaves a longer gap than this.
fn is_fresh(lease: &Lease, now: Time) -> bool {
    now.since(lease.renewed_at) <= lease.length / 2
}
