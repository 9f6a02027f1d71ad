//! The members of a ledger: joining, what each offers, and an operator's changes to them.

use std::{collections::BTreeSet, time::Duration};

use super::unreported;
use crate::{
    model::{
        Asset, Boot, FORMAT, Finding, Incarnation, Intent, KEY, KeyPart, Lease, Member, MemberName,
        MemberState, PluginName, Publication, Reason, Record, Result, Signal, Time, Write, refuse,
    },
    rules::core::{Ending, Env, Job, Start, Then, lookup},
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
/// machine has rebooted, `mounts::remount` must follow in the same transaction.
pub fn join(tx: &mut impl Write, name: &MemberName, boot: &Boot, now: Time) -> Result<Joined> {
    let earlier = (tx.get::<Member>(name.as_str())?).filter(|it| !it.is_only_a_name());
    let rebooted = earlier
        .as_ref()
        .is_some_and(|member| member.boot.id != boot.id);
    let clock_steady_since = earlier.as_ref().map_or(Time::default(), |member| {
        let moved = (member.boot.at.since(boot.at)).max(boot.at.since(member.boot.at));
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

/// A write with no other purpose, to learn whether the ledger takes writes.
pub fn touch(tx: &mut impl Write, env: &Env<'_>) -> Result<()> {
    lookup::check_live(tx, env)?;
    let mut me = lookup::me(tx, env)?;
    me.seen_at = env.now;
    tx.put(&me)
}

/// Records which shared plugins are up on this member.
pub fn offer(tx: &mut impl Write, env: &Env<'_>, plugins: &BTreeSet<PluginName>) -> Result<()> {
    let mut me = lookup::me(tx, env)?;
    if me.plugins == *plugins {
        return Ok(());
    }
    me.plugins = plugins.clone();
    put(tx, &me)
}

pub fn drain(tx: &mut impl Write, name: &MemberName, draining: bool) -> Result<Start> {
    let member = lookup::member(tx, name)?;
    if member.state == MemberState::Active && tx.get::<Lease>(name.as_str())?.is_none() {
        refuse!(
            Reason::Unsupported,
            "this sidecar is in no cluster, so nobody could take its work; `diskward plugin pause` holds work instead"
        );
    }
    put(tx, &Member { draining, ..member })?;
    Ok(Start::finished(match draining {
        true => format!("{name} takes no more shared work, and hands over its own as calls end"),
        false => format!("{name} takes shared work again"),
    }))
}

/// Refuses while anything on record could be reached only through the member.
pub fn remove(tx: &mut impl Write, env: &Env<'_>, name: &MemberName) -> Result<Start> {
    // It may be known only from the inventories, and its row keeps them from naming it again.
    if unreported::stop_awaiting(tx, name)? && tx.get::<Member>(name.as_str())?.is_none() {
        tx.put(&Member::new(name.clone(), Boot::default()))?;
    }
    let member = lookup::member(tx, name)?;
    if member.state == MemberState::Active {
        refuse!(
            Reason::WrongState,
            "member {name} is active; stop its sidecar first"
        );
    }
    if let Some(Publication { disk, holds, .. }) =
        tx.first(Publication::BY_MEMBER, &name.prefix())?
    {
        let disk = lookup::name(tx, disk);
        refuse!(
            Reason::Held,
            "{disk} is on member {name} (holders: {}); `diskward disk detach {} --member {name}` takes it off",
            lookup::listed(holds.keys()),
            disk.name
        );
    }
    tx.each(KEY, "", |Asset { at, site, .. }| match site.member {
        Some(home) if home == *name => refuse!(
            Reason::InUse,
            "{at} lives on member {name}; start the member and destroy it, or `diskward {} forget {}`",
            at.kind,
            at.name
        ),
        _ => Ok(()),
    })?;
    let mut pinned = tx.all::<Intent>(KEY, "")?;
    pinned.retain(|intent| intent.pinned_to.as_ref() == Some(name));
    for mut intent in pinned {
        let is_hosted = (env.catalog.plugins.values()).any(|it| it.site == intent.site);
        match &intent.operation {
            Some(key) => refuse!(
                Reason::InUse,
                "only member {name} can finish operation {key}; start the member, or cancel the operation"
            ),
            None if intent.work.is_leftover() => refuse!(
                Reason::InUse,
                "only member {name} can clean up leftover {0}; start the member, or `diskward leftover dismiss {0}`",
                intent.id
            ),
            // Only the controller is needed for that, and the attachment could block the disk.
            None if intent.loose_attachment().is_some() && is_hosted => {
                intent.pinned_to = Some(env.me.member.clone());
                Job::load(tx, intent)?.hand_back(tx, Then::Continue)?;
            }
            None => Job::load(tx, intent)?.hand_back(tx, Then::Close)?,
        }
    }
    for finding in tx.all::<Finding>(KEY, "")? {
        if finding.object.site.member.as_ref() == Some(name) {
            tx.delete::<Finding>(&finding.key())?;
        }
    }
    let removed = Member {
        removed: true,
        draining: false,
        ..member
    };
    put(tx, &removed)?;
    Ok(Start::Done(Ending::FINISHED))
}

fn put(tx: &mut impl Write, member: &Member) -> Result<()> {
    tx.signal(Signal::Members);
    tx.put(member)
}
