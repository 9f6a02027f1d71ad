//! What a member offers the cluster, and an operator's changes to the members.

use std::collections::BTreeSet;

use super::{
    Env,
    job::{Ending, Job, Then},
    lookup,
    start::Start,
    unheard,
};
use crate::model::{
    Asset, Boot, Error, Finding, Intent, KEY, KeyPart, Lease, Member, MemberName, MemberState,
    PluginName, Publication, Read, Reason, Record, Result, Signal, Work, Write, refuse,
};

/// Records which shared plugins are up on this member.
pub fn offer(tx: &mut impl Write, env: &Env<'_>, plugins: &BTreeSet<PluginName>) -> Result<()> {
    let mut me = (tx.get::<Member>(env.me.member.as_str())?).ok_or(Error::Fenced)?;
    if me.plugins == *plugins {
        return Ok(());
    }
    me.plugins = plugins.clone();
    put(tx, &me)
}

pub(super) fn named(tx: &impl Read, name: &MemberName) -> Result<Member> {
    match tx.get::<Member>(name.as_str())? {
        Some(member) if !member.removed => Ok(member),
        _ => refuse!(
            Reason::NotFound,
            "there is no member {name}; `diskward cluster members` shows those on record"
        ),
    }
}

pub(super) fn drain(tx: &mut impl Write, name: &MemberName, draining: bool) -> Result<Start> {
    let member = named(tx, name)?;
    if member.state == MemberState::Active && tx.get::<Lease>(name.as_str())?.is_none() {
        refuse!(
            Reason::Unsupported,
            "this sidecar is in no cluster, so nobody could take its work; `diskward plugin pause` holds work instead"
        );
    }
    put(tx, &Member { draining, ..member })?;
    Ok(Start::Done(Ending::finished(match draining {
        true => format!("{name} takes no more shared work, and hands over its own as calls end"),
        false => format!("{name} takes shared work again"),
    })))
}

/// Refuses while anything on record could be reached only through the member.
pub(super) fn remove(tx: &mut impl Write, name: &MemberName) -> Result<Start> {
    // It may be known only from the inventories, and its row keeps them from naming it again.
    if unheard::strike(tx, name)? && tx.get::<Member>(name.as_str())?.is_none() {
        tx.put(&Member::new(name.clone(), Boot::default()))?;
    }
    let member = named(tx, name)?;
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
    for intent in pinned {
        match (&intent.work, &intent.operation) {
            (_, Some(key)) => refuse!(
                Reason::InUse,
                "only member {name} can finish operation {key}; start the member, or cancel the operation"
            ),
            (Work::Settle(_), None) => refuse!(
                Reason::InUse,
                "only member {name} can settle leftover {0}; start the member, or `diskward leftover dismiss {0}`",
                intent.id
            ),
            (_, None) => Job::load(tx, intent)?.hand_back(tx, Then::Close)?,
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
