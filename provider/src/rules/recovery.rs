//! Bringing back records that the ledger has lost, and waiting until that is done.

use super::{Env, claims, lookup, start::bind};
use crate::model::{
    Asset, AssetRef, AssetState, BackendId, Catalog, Difference, Finding, Form, InventoryEntry,
    KEY, KeyPart, Member, MemberName, Object, Operation, OperationId, OperationState, Range, Read,
    Reason, Record, Remains, Result, Signal, Signs, Site, Standing, Text, Time, Write, refuse,
};

/// What the ledger says of something that the inventory has.
pub enum Fate {
    /// With its entry as it should now be, unless the ledger has yet to learn its id.
    Recorded(Option<Box<InventoryEntry>>),
    /// It was destroyed or forgotten, or another record has its volume.
    Ended,
    Lost,
}

/// The inventory's entry for a record.
pub fn entry(tx: &impl Read, asset: Asset) -> Result<Option<InventoryEntry>> {
    let origin = tx.get::<Operation>(&asset.created_by.key())?;
    Ok(InventoryEntry::new(asset, origin.and_then(|it| it.request)))
}

/// A record that is absent has ended only if the ledger shows that it once knew of it.
pub fn fate(tx: &impl Read, catalog: &Catalog, me: &MemberName, was: &Asset) -> Result<Fate> {
    if let Some(asset) = lookup::asset(tx, &was.at)? {
        return Ok(Fate::Recorded(entry(tx, asset)?.map(Box::new)));
    }
    let origin = tx.get::<Operation>(&was.created_by.key())?;
    if origin.is_some_and(|it| it.asset.as_ref() == Some(&was.at)) {
        return Ok(Fate::Ended);
    }
    let Some(object) = object_now(catalog, me, was) else {
        return Ok(Fate::Lost);
    };
    Ok(
        match claims::get(tx, &object)?.map(|claim| claim.standing) {
            Some(Standing::Held(_)) => Fate::Ended,
            Some(Standing::Deleted(at)) if at >= was.created_at => Fate::Ended,
            _ => Fate::Lost,
        },
    )
}

/// Its volume or snapshot, at the site that its plugin has now. `None` if that is not configured.
pub fn object_now(catalog: &Catalog, me: &MemberName, was: &Asset) -> Option<Object> {
    let site = match &was.site.member {
        Some(home) if home != me && *me != MemberName::standalone() => &was.site,
        _ => &catalog.plugins.get(&was.site.plugin)?.site,
    };
    Some(Object {
        site: site.clone(),
        ..was.object()?
    })
}

/// Puts a lost record back, as `missing` if its plugin denies having it. It calls no plugin, and
/// refuses before it writes anything.
pub fn restore(
    tx: &mut impl Write,
    env: &Env<'_>,
    entry: &InventoryEntry,
    is_missing: bool,
) -> Result<()> {
    let Some((mut asset, object)) = placed(tx, env, entry)? else {
        return Ok(());
    };
    // A framework that asked about the id meanwhile has been told that it was dropped.
    if lookup::by_id(tx, &asset.created_by)?.is_some() {
        asset.created_by.id = OperationId::generated(env.derive_id(&asset.key()));
    }
    let state = if is_missing {
        AssetState::Missing
    } else {
        AssetState::Ready
    };
    asset.set_state(state, env.now);
    let mut origin = Operation {
        state: OperationState::Finished,
        ended_at: Some(asset.created_at),
        csi_name: asset.csi_name.clone(),
        kept: true,
        ..Operation::new(
            asset.created_by.clone(),
            entry.request.clone(),
            asset.created_at,
        )
    };
    bind(&mut origin, &asset);
    origin.note(env.now, "its record was lost, and has been recovered");
    tx.put(&origin)?;
    tx.put(&asset)?;
    // No clean-up that an old ledger still has on its books may delete it.
    claims::put(tx, &object, Standing::Held(asset.at.clone()), true)?;
    if is_missing {
        tx.put(&Finding {
            object,
            difference: Difference::Missing {
                asset: asset.at,
                proven: true,
            },
            since: env.now,
        })?;
    }
    tx.signal(Signal::Operation(origin.key));
    Ok(())
}

/// The record as it would be restored, or `None` if it is back already.
fn placed(
    tx: &impl Read,
    env: &Env<'_>,
    entry: &InventoryEntry,
) -> Result<Option<(Asset, Object)>> {
    let asset = &entry.asset;
    let AssetRef { kind, name, id } = &asset.at;
    let Some(object) = object_now(env.catalog, &env.me.member, asset) else {
        refuse!(
            Reason::NotFound,
            "plugin {} is not configured; put it back into the configuration",
            asset.site.plugin
        );
    };
    match tx.get::<Asset>(&asset.key())? {
        Some(other) if other.at.id == *id => return Ok(None),
        Some(other) if other.state == AssetState::Missing => refuse!(
            Reason::NameTaken,
            "an earlier {kind} of that name is on record, and is missing; `diskward {kind} forget {name}` frees the name"
        ),
        Some(_) => refuse!(
            Reason::NameTaken,
            "another {kind} has that name; forget that one, or adopt this one under another name"
        ),
        None => {}
    }
    claims::check_free(&object, claims::get(tx, &object)?.as_ref())?;
    Ok(Some((
        as_restored(env.catalog, entry, object.clone())?,
        object,
    )))
}

/// The entry's record, at its present site and with its mount flags.
pub fn as_restored(catalog: &Catalog, entry: &InventoryEntry, object: Object) -> Result<Asset> {
    let mut asset = entry.asset.clone();
    if let (true, Form::Mount { flags, .. }) = (entry.had_mount_flags, &mut asset.spec.access.form)
    {
        let profile = (asset.spec.profile.as_ref()).and_then(|name| catalog.profiles.get(name));
        match profile.map(|profile| &profile.access.form) {
            Some(Form::Mount { flags: given, .. }) => *flags = given.clone(),
            Some(Form::Block) | None => refuse!(
                Reason::NotFound,
                "its mount flags are only in profile {}; put that back into the configuration",
                lookup::listed(&asset.spec.profile)
            ),
        }
    }
    asset.site = object.site;
    Ok(asset)
}

/// Every member's, but for those that have been removed.
pub fn remains(tx: &impl Read) -> Result<Vec<Remains>> {
    let mut all = tx.all::<Remains>(KEY, Remains::PREFIX)?;
    for remains in all.iter_mut().filter(|it| !it.strays.is_empty()) {
        if (tx.get::<Member>(remains.member.as_str())?).is_some_and(|member| member.removed) {
            remains.strays.clear();
        }
    }
    Ok(all)
}

/// Changes one member's, and tells the others.
pub fn change_remains(
    tx: &mut impl Write,
    member: &MemberName,
    change: impl FnOnce(&mut Remains),
) -> Result<()> {
    let none = Remains::of(member.clone());
    let before = tx.get(&none.key())?.unwrap_or_else(|| none.clone());
    let mut after = before.clone();
    change(&mut after);
    if after == before {
        return Ok(());
    }
    tx.signal(Signal::Members);
    match after == none {
        true => tx.delete::<Remains>(&none.key()),
        false => tx.put(&after),
    }
}

/// Ends the wait for the signs that are `answered`.
pub fn stop_waiting(
    tx: &mut impl Write,
    answered: impl Fn(&MemberName, &Signs) -> bool,
) -> Result<()> {
    for Remains { member, signs, .. } in remains(tx)? {
        if signs.is_some_and(|signs| answered(&member, &signs)) {
            change_remains(tx, &member, |it| it.signs = None)?;
        }
    }
    Ok(())
}

/// Whether nothing has ever been asked of this ledger, as far as it remembers.
pub fn is_unused(tx: &impl Read) -> Result<bool> {
    Ok(tx.first::<Operation>(KEY, "")?.is_none()
        && tx.first::<Remains>(KEY, Remains::PREFIX)?.is_none())
}

/// A volume of the site that no record holds, and whose id has a name such as we give.
pub fn sign_in_listing(tx: &impl Read, site: &Site, now: Time) -> Result<Option<Signs>> {
    for finding in tx.page::<Finding>(Range::of(KEY, &site.prefix()))?.items {
        if has_our_name(&finding.object.id) && claims::get(tx, &finding.object)?.is_none() {
            return Ok(Some(Signs {
                what: Text::new(format!(
                    "plugin {site} has {}, which a diskward made",
                    finding.object
                )),
                since: now,
                is_itemised: false,
            }));
        }
    }
    Ok(None)
}

/// See [`crate::model::CsiName::generated`].
fn has_our_name(id: &BackendId) -> bool {
    let is_digit = |c: &char| c.is_ascii_digit() || c.is_ascii_lowercase();
    let mut rests = id.as_str().split("dw-").skip(1);
    rests.any(|rest| rest.chars().take_while(is_digit).count() == 25)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::CsiName;

    proptest::proptest! {
        #[test]
        fn only_an_id_with_a_whole_name_of_ours_is_a_sign(nonce: u128) {
            let name = CsiName::generated(uuid::Uuid::from_u128(nonce));
            let has = |id: String| has_our_name(&BackendId::new(&id).unwrap());
            assert!(has(name.to_string()) && has(format!("nas#export#{name}#")));
            assert!(!has(format!("{name}0")) && !has("dw-warehouse".into()));
        }
    }
}
