//! Accepting what a publish asks for beyond a path. `binds` carries it out.

use crate::{
    model::{
        Asset, Bind, BindState, Form, Intent, KeyPart, MountPoint, Publication, Read, Reason,
        Result, Slot, Terms, is_default, refuse,
    },
    rules::core::{Env, lookup},
};

/// Checks a publish's terms, and gives those that its hold will have. `earlier` are those of the
/// holder's hold, if it has one. What a publish leaves out stays.
pub fn admit(
    tx: &impl Read,
    env: &Env<'_>,
    (disk, publication): (&Asset, &Publication),
    asked: &Terms,
    earlier: Option<&Terms>,
) -> Result<Terms> {
    let (at, none) = (&disk.at, Terms::default());
    let earlier = earlier.unwrap_or(&none);
    if disk.spec.access.form == Form::Block && (asked.at.is_some() || !is_default(&asked.ownership))
    {
        refuse!(
            Reason::InvalidArgument,
            "{at} is a block device, which has no directory and whose owner is the machine's to set; leave out --at, --owner and --mode"
        );
    }
    if let Some(new) = asked
        .at
        .as_ref()
        .filter(|it| !publication.binds.contains_key(it))
    {
        check_free(tx, env, new)?;
    }
    if let Some((new, old)) = asked.at.as_ref().zip(earlier.at.as_ref())
        && new != old
    {
        refuse!(
            Reason::Held,
            "that holder has {at} at {old}; unpublish it first, or publish it at {new} for another holder"
        );
    }
    let owned = if is_default(&asked.ownership) {
        earlier
    } else {
        asked
    };
    Ok(Terms {
        at: asked.at.clone().or(earlier.at.clone()),
        ownership: owned.ownership,
        owner: owned.owner.clone(),
        process: asked.process,
    })
}

/// One disk's directory within another's would tie their repairs and teardowns together.
fn check_free(tx: &impl Read, env: &Env<'_>, wanted: &MountPoint) -> Result<()> {
    let prefix = env.me.member.prefix();
    let check = |other: &Publication| match other.binds.keys().find(|it| wanted.overlaps(it.path()))
    {
        Some(taken) => refuse!(
            Reason::WrongState,
            "{} is published at {taken}; choose a directory that is not that one, in it or above it",
            lookup::name(tx, other.disk)
        ),
        None => Ok(()),
    };
    tx.each(Publication::BY_MEMBER, &prefix, |it| check(&it))?;
    tx.each(Intent::BY_EVICTION, &prefix, |intent: Intent| {
        intent
            .eviction()
            .map_or(Ok(()), |it| check(&it.publication))
    })
}

/// Puts a directory on record for a target.
pub fn want(publication: &mut Publication, at: &MountPoint, slot: Slot) -> Result<()> {
    let state = BindState::New;
    if publication
        .binds
        .entry(at.clone())
        .or_insert(Bind { slot, state })
        .slot
        != slot
    {
        refuse!(
            Reason::Held,
            "{at} shows another holder's mount of the disk; choose another directory"
        );
    }
    Ok(())
}
