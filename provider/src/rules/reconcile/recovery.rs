//! Bringing back records that the ledger has lost, and waiting until that is done.

use super::{restoration, spellings::Holders};
use crate::{
    model::{
        Asset, AssetRef, AssetState, Catalog, ClaimState, CsiName, Finding, Form, InventoryEntry,
        KEY, KeyPart, Member, MemberName, Object, Operation, OperationId, OperationState, Range,
        Read, Reason, Record, Result, Signal, Signs, Site, Text, Time, TrashCause, Unexplained,
        Write, refuse,
    },
    rules::{
        core::{Env, claims, lookup, start},
        volume::trash,
    },
};

/// What the ledger says of something that the inventory has.
pub enum RecordState {
    /// With its entry as it should now be, unless the ledger has yet to learn its id.
    Recorded(Option<Box<InventoryEntry>>),
    /// The ledger has it as it was earlier. See [`InventoryEntry::is_ahead_of`].
    Behind,
    /// It was destroyed or forgotten, or a newer record has its volume.
    Ended,
    Lost,
}

/// A record that is absent has ended only if the ledger shows that it once knew of it.
pub fn record_state(
    tx: &impl Read,
    catalog: &Catalog,
    me: &MemberName,
    holders: &mut Holders,
    kept: &InventoryEntry,
) -> Result<RecordState> {
    let was = &kept.asset;
    if let Some(asset) = lookup::asset(tx, was.at.id)? {
        return Ok(match kept.is_ahead_of(&asset, lookup::restored_at(tx)?) {
            true => RecordState::Behind,
            false => RecordState::Recorded(lookup::entry(tx, asset)?.map(Box::new)),
        });
    }
    let origin = tx.get::<Operation>(&was.created_by.key())?;
    if origin.is_some_and(|it| it.records().any(|it| it.id == was.at.id)) {
        return Ok(RecordState::Ended);
    }
    let Some(object) = object_now(catalog, me, was) else {
        return Ok(RecordState::Lost);
    };
    if let Some(holder) = holders.of(tx, &object)?
        && lookup::asset(tx, holder.id)?.is_some_and(|it| it.created_at >= was.created_at)
    {
        return Ok(RecordState::Ended);
    }
    Ok(match claims::get(tx, &object)?.map(|claim| claim.state) {
        Some(ClaimState::Deleted(at)) if at >= was.created_at => RecordState::Ended,
        _ => RecordState::Lost,
    })
}

/// Its volume or snapshot, at the site that its plugin has now. `None` if that is not configured.
pub fn object_now(catalog: &Catalog, me: &MemberName, was: &Asset) -> Option<Object> {
    let site = match &was.site.member {
        Some(home) if home != me && *me != MemberName::standalone() => &was.site,
        _ => &catalog.plugins.get(&was.site.plugin)?.site,
    };
    Some(Object::new(site, was.at.kind, was.backend_id.clone()?))
}

/// Puts a lost record back, as `missing` if its plugin denies having it. It calls no plugin, and
/// refuses before it writes anything. For a record that was only behind, it says what it did.
pub fn restore(
    tx: &mut impl Write,
    env: &Env<'_>,
    holders: &mut Holders,
    entry: &InventoryEntry,
    is_missing: bool,
) -> Result<Option<&'static str>> {
    if let Some(record) = lookup::asset(tx, entry.asset.at.id)? {
        let is_behind = entry.is_ahead_of(&record, lookup::restored_at(tx)?);
        if is_behind
            && record.state != AssetState::Creating
            && let Some(done) = restoration::follow(tx, env, &record, entry, |it| {
                as_restored(env.catalog, entry, it)
            })?
        {
            return Ok(Some(done));
        }
        return is_behind
            .then(|| restoration::catch_up(tx, env, record, entry))
            .transpose();
    }
    let (mut asset, object) = placed(tx, env, holders, entry)?;
    // A framework that asked about the id meanwhile has been told that it was dropped.
    if lookup::by_id(tx, &asset.created_by)?.is_some() {
        asset.created_by.id = OperationId::generated(env.derive_id(&asset.key()));
    }
    let state = match is_missing {
        true => AssetState::Missing,
        false => AssetState::Ready,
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
    start::bind(&mut origin, &asset);
    origin.note(env.now, "its record was lost, and has been recovered");
    tx.put(&origin)?;
    // The operation that had it is lost, and with it the knowledge of how far a draft had got.
    match asset.reservation.take() {
        Some(it) if it.is_draft => {
            trash::put(tx, env, asset.clone(), TrashCause::Unfinished, None)?
        }
        Some(_) | None => tx.put(&asset)?,
    }
    // No clean-up that an old ledger still has on record may delete it.
    claims::put(tx, &object, ClaimState::Held(asset.at.key()), true)?;
    if is_missing {
        tx.put(&Finding::missing(&object, &asset, env.now))?;
    }
    tx.signal(Signal::Operation(origin.key));
    Ok(None)
}

/// The record as it would be restored.
fn placed(
    tx: &impl Read,
    env: &Env<'_>,
    holders: &mut Holders,
    entry: &InventoryEntry,
) -> Result<(Asset, Object)> {
    let asset = &entry.asset;
    let AssetRef { kind, name, .. } = &asset.at;
    let Some(object) = object_now(env.catalog, &env.me.member, asset) else {
        refuse!(
            Reason::NotFound,
            "plugin {} is not configured; put it back into the configuration",
            asset.site.plugin
        );
    };
    match lookup::by_name(tx, *kind, name)? {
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
    if let Some(holder) = holders.of(tx, &object)? {
        if asset.trash.is_some() {
            refuse!(
                Reason::VolumeTaken,
                "{holder} is yet to be given the volume that replaced {object}; recover again"
            );
        }
        refuse!(
            Reason::VolumeTaken,
            "{object} is on record as {holder}, which it was earlier; `diskward {kind} forget {}` frees it",
            holder.name
        );
    }
    claims::check_free(tx, &object)?;
    Ok((as_restored(env.catalog, entry, object.clone())?, object))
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
pub fn unexplained(tx: &impl Read) -> Result<Vec<Unexplained>> {
    let mut all = tx.all::<Unexplained>(KEY, Unexplained::PREFIX)?;
    for report in all.iter_mut().filter(|it| !it.strays.is_empty()) {
        if (tx.get::<Member>(report.member.as_str())?).is_some_and(|member| member.removed) {
            report.strays.clear();
        }
    }
    Ok(all)
}

/// When an operator last gave up on whatever had been lost.
pub fn afresh_at(tx: &impl Read) -> Result<Option<Time>> {
    Ok(unexplained(tx)?.iter().filter_map(|it| it.afresh_at).max())
}

/// Changes one member's, and tells the others.
pub fn change_unexplained(
    tx: &mut impl Write,
    member: &MemberName,
    change: impl FnOnce(&mut Unexplained),
) -> Result<()> {
    let none = Unexplained::of(member.clone());
    let before = tx.get(&none.key())?.unwrap_or_else(|| none.clone());
    let mut after = before.clone();
    change(&mut after);
    if after == before {
        return Ok(());
    }
    tx.signal(Signal::Members);
    match after == none {
        true => tx.delete::<Unexplained>(&none.key()),
        false => tx.put(&after),
    }
}

/// Ends the wait for the signs that are `answered`.
pub fn stop_waiting(
    tx: &mut impl Write,
    answered: impl Fn(&MemberName, &Signs) -> bool,
) -> Result<()> {
    for Unexplained { member, signs, .. } in unexplained(tx)? {
        if signs.is_some_and(|signs| answered(&member, &signs)) {
            change_unexplained(tx, &member, |it| it.signs = None)?;
        }
    }
    Ok(())
}

/// Whether nothing has ever been asked of this ledger, as far as it remembers.
pub fn is_unused(tx: &impl Read) -> Result<bool> {
    Ok(tx.first::<Operation>(KEY, "")?.is_none()
        && tx.first::<Unexplained>(KEY, Unexplained::PREFIX)?.is_none())
}

/// A volume of the site that no record holds, and whose id has a name such as we give.
pub fn sign_in_listing(tx: &impl Read, site: &Site, now: Time) -> Result<Option<Signs>> {
    for finding in tx.page::<Finding>(Range::of(KEY, &site.prefix()))?.items {
        if CsiName::generated_in(finding.object.id.as_str()).is_some()
            && claims::get(tx, &finding.object)?.is_none()
        {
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

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn only_an_id_with_a_whole_name_of_ours_is_a_sign(nonce: u128) {
            let name = CsiName::generated(uuid::Uuid::from_u128(nonce));
            let has = |id: String| CsiName::generated_in(&id).is_some();
            assert!(has(name.to_string()) && has(format!("nas#export#{name}#")));
            assert!(!has(format!("{name}0")) && !has("dw-warehouse".into()));
        }
    }
}
