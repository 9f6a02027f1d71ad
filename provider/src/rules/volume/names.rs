//! Giving a disk or a snapshot another name. No plugin knows of ours, and no other record has it.

use super::record;
use crate::{
    model::{
        Asset, AssetKind, AssetName, HoldKind, HolderName, Read, Reason, Result, Write, refuse,
    },
    rules::core::{Admission, Ending, Start, lookup},
};

/// How the holders start that our own operations publish for.
pub const OWN_HOLDERS: &str = "diskward:";

pub fn check_free(tx: &impl Read, kind: AssetKind, name: &AssetName) -> Result<()> {
    match lookup::by_name(tx, kind, name)? {
        Some(other) => refuse!(
            Reason::NameTaken,
            "{} exists; choose another name, or see `diskward {kind} show {name}`",
            other.at
        ),
        None => Ok(()),
    }
}

pub fn rename(
    cx: &mut Admission<'_, impl Write>,
    kind: AssetKind,
    name: &AssetName,
    new_name: &AssetName,
) -> Result<Start> {
    let asset = cx.own_subject(kind, name)?;
    record::check_settled(&asset)?;
    let holders = holders_to_tell(cx.tx, &asset)?;
    // Whoever names a schedule's snapshot means to keep it.
    give(
        cx,
        Asset {
            scheduled: None,
            ..asset
        },
        new_name,
    )?;
    Ok(match holders.is_empty() {
        true => Start::Done(Ending::FINISHED),
        false => Start::finished(format!(
            "it stays mounted for {}, who must unpublish it as {new_name}",
            lookup::listed(holders)
        )),
    })
}

pub fn give(cx: &mut Admission<'_, impl Write>, mut asset: Asset, name: &AssetName) -> Result<()> {
    check_free(cx.tx, asset.at.kind, name)?;
    asset.at.name = name.clone();
    cx.operation.asset = Some(asset.at.clone());
    cx.tx.put(&asset)?;
    record::rebind_origin(cx.tx, &asset)
}

/// Refuses if a holder could not be told: it would let go of the disk by the name that it knows.
fn holders_to_tell(tx: &impl Read, disk: &Asset) -> Result<Vec<HolderName>> {
    let mut holders = Vec::new();
    for (holder, hold) in lookup::publications(tx, disk.at.id)?
        .iter()
        .flat_map(|it| it.active())
    {
        if hold.hold_kind == HoldKind::Counted || holder.as_str().starts_with(OWN_HOLDERS) {
            refuse!(
                Reason::Held,
                "{} is held by {holder}, which knows it by that name; let its container or command end first",
                disk.at
            );
        }
        holders.push(holder.clone());
    }
    Ok(holders)
}
