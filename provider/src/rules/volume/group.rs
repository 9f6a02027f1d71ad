//! Snapshots of several disks at one instant. The plugin makes and deletes the group as a whole, so
//! its snapshots get their records once it is ready, and follow it from then on.

use crate::{
    model::{
        Asset, AssetId, AssetKind, AssetName, AssetRef, AssetState, ClaimState, Description,
        Object, Order, Read, Reason, Record, Result, Write, refuse,
    },
    rules::core::{Cx, Env, claims, lookup},
};

/// What a group's snapshot of a disk is called.
pub fn member_name(group: &AssetName, disk: &AssetName) -> Result<AssetName> {
    Ok(format!("{group}.{disk}").parse()?)
}

/// Why what the plugin made is not a snapshot of each disk, and ours alone.
pub fn defect(
    tx: &impl Read,
    group: &Object,
    order: &Order,
    made: &Description,
) -> Result<Option<String>> {
    if group.kind != AssetKind::Group {
        return Ok(None);
    }
    let mut ids = made.member_ids();
    ids.sort();
    ids.dedup();
    let has = |id| made.members.iter().any(|it| it.source.as_ref() == Some(id));
    if ids.len() != order.sources().len() || !order.sources().iter().all(|it| has(&it.id)) {
        return Ok(Some("it does not have one snapshot of each disk".into()));
    }
    for id in ids {
        let object = Object::new(&group.site, AssetKind::Snapshot, id);
        if let Some(ClaimState::Held(_) | ClaimState::Deleting(_)) =
            claims::get(tx, &object)?.map(|it| it.state)
        {
            return Ok(Some(format!("its {object} is already on record")));
        }
    }
    Ok(None)
}

/// For a group that has just become ready. The caller writes the group.
pub fn record_members(
    cx: &mut Cx<'_, impl Write>,
    group: &mut Asset,
    order: &Order,
    made: &Description,
) -> Result<()> {
    let kind = AssetKind::Snapshot;
    for cut in &made.members {
        let Some(source) = order
            .sources()
            .iter()
            .find(|it| Some(&it.id) == cut.source.as_ref())
        else {
            continue;
        };
        let id = AssetId(cx.env.derive_id(cut.id.as_str()));
        // A disk can be forgotten, and a name taken, while the plugin works.
        let disk = lookup::asset(cx.tx, source.asset.id)?;
        let name = member_name(&group.at.name, &lookup::name(cx.tx, source.asset).name);
        let name = match name {
            Ok(name) if lookup::by_name(cx.tx, kind, &name)?.is_none() => name,
            Ok(_) | Err(_) => id.into(),
        };
        let mut member = Asset {
            at: AssetRef { kind, name, id },
            backend_id: Some(cut.id.clone()),
            source: Some(source.asset),
            group: Some(group.at.id),
            members: Vec::new(),
            ..group.clone()
        };
        if let Some(disk) = &disk {
            member.describe_as_snapshot_of(disk);
        }
        member.size = cut.size.or(member.size);
        let object = Object::new(&member.site, kind, cut.id.clone());
        claims::set(cx.tx, &object, ClaimState::Held(member.at.key()))?;
        cx.tx.put(&member)?;
        group.members.push(id);
        if let Some(operation) = cx.job.operation() {
            operation.others.push(member.at);
        }
    }
    Ok(())
}

/// Those that are on record. Anything but a group has none.
pub fn members(tx: &impl Read, group: &Asset) -> Result<Vec<Asset>> {
    let found = group.members.iter().map(|id| lookup::asset(tx, *id));
    found.filter_map(Result::transpose).collect()
}

/// Refuses to part a snapshot from its group.
pub fn check_alone(tx: &impl Read, snapshot: &Asset) -> Result<()> {
    match snapshot
        .group
        .map(|id| lookup::asset(tx, id))
        .transpose()?
        .flatten()
    {
        Some(group) => refuse!(
            Reason::InUse,
            "{} is part of the group {}, which the plugin keeps or deletes as a whole; name that instead",
            snapshot.at,
            group.at.name
        ),
        None => Ok(()),
    }
}

/// Has a group's snapshots follow it into a delete, or out of one that is called off.
pub fn set_members_state(
    tx: &mut impl Write,
    env: &Env<'_>,
    group: &Asset,
    deleting: Option<ClaimState>,
) -> Result<()> {
    for mut member in members(tx, group)? {
        let (state, claim) = match deleting.clone() {
            Some(claim) => (AssetState::Destroying, claim),
            None => (AssetState::Ready, ClaimState::Held(member.at.key())),
        };
        member.set_state(state, env.now);
        tx.put(&member)?;
        member
            .object()
            .map_or(Ok(()), |it| claims::set(tx, &it, claim))?;
    }
    Ok(())
}

/// Drops the records of a group's snapshots. Their claims then follow the group's.
pub fn drop_members(tx: &mut impl Write, group: &Asset) -> Result<()> {
    for member in members(tx, group)? {
        tx.delete::<Asset>(&member.key())?;
        member
            .object()
            .map_or(Ok(()), |it| claims::set(tx, &it, ClaimState::Released))?;
    }
    Ok(())
}

/// Says which snapshots the group's delete or release is about. A recovered claim lacks them.
pub fn note_members(tx: &mut impl Write, group: &Object, members: &[Asset]) -> Result<()> {
    let known = claims::get(tx, group)?.is_some_and(|it| !it.members.is_empty());
    let ids = members.iter().filter_map(|it| it.backend_id.clone());
    match known {
        true => Ok(()),
        false => claims::set_members(tx, group, ids.collect()),
    }
}
