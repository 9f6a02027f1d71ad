//! Waiting for each member to say what it has mounted, after the ledger was restored or lost.

use std::collections::BTreeSet;

use crate::model::{Lease, Member, MemberName, MemberState, Read, Result, Time, Unreported, Write};

pub fn expect(
    tx: &mut impl Write,
    members: impl IntoIterator<Item = MemberName>,
    now: Time,
) -> Result<()> {
    let mut all = on_record(tx)?;
    all.extend(members);
    tx.put(&Unreported::new(now, all))
}

pub fn on_record(tx: &impl Read) -> Result<BTreeSet<MemberName>> {
    let unreported = tx.get::<Unreported>(Unreported::KEY)?;
    Ok(unreported.map(|it| it.members).unwrap_or_default())
}

/// One of an earlier release will never say, so it only has to be seen running.
pub fn awaited(tx: &impl Read) -> Result<BTreeSet<MemberName>> {
    let mut awaited = BTreeSet::new();
    let Some(Unreported { since, members, .. }) = tx.get(Unreported::KEY)? else {
        return Ok(awaited);
    };
    for name in members {
        let lease = tx.get::<Lease>(name.as_str())?;
        let has_run = lease.is_some_and(|it| it.renewed_at >= since);
        let is_excused = tx.get::<Member>(name.as_str())?.is_some_and(|it| {
            it.removed || (!it.reports_mounts && it.state == MemberState::Active && has_run)
        });
        if !is_excused {
            awaited.insert(name);
        }
    }
    Ok(awaited)
}

/// Stops waiting for this member, and for those that are excused. Says whether it was awaited.
pub fn stop_awaiting(tx: &mut impl Write, member: &MemberName) -> Result<bool> {
    let Some(mut unreported) = tx.get::<Unreported>(Unreported::KEY)? else {
        return Ok(false);
    };
    unreported.members = awaited(tx)?;
    let was_awaited = unreported.members.remove(member);
    match unreported.members.is_empty() {
        true => tx.delete::<Unreported>(Unreported::KEY)?,
        false => tx.put(&unreported)?,
    }
    Ok(was_awaited)
}
