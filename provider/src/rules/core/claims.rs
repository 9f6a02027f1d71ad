//! Claims on backend ids. Every delete and every record takes one first.

use super::{env::Env, job::Job, lookup};
use crate::model::{
    AssetKind, AssetRef, BackendId, Catalog, Claim, ClaimState, Driver, Finding, IntentId, KEY,
    KeyPart, Object, Range, Read, Reason, Result, SecretsRef, Site, Write, refuse,
};

pub fn get(tx: &impl Read, object: &Object) -> Result<Option<Claim>> {
    tx.get(&object.key())
}

/// Any finding about its object described the old claim.
fn write(tx: &mut impl Write, claim: &Claim) -> Result<()> {
    drop_finding(tx, &claim.object)?;
    tx.put(claim)?;
    // A group's snapshots share its fate, unless a record holds them.
    for object in members(claim).filter(|_| !matches!(claim.state, ClaimState::Held(_))) {
        let own = get(tx, &object)?;
        if !own
            .as_ref()
            .is_some_and(|it| matches!(it.state, ClaimState::Held(_)))
        {
            let spared = claim.spared || own.is_some_and(|it| it.spared);
            drop_finding(tx, &object)?;
            tx.put(&new(&object, claim.state.clone(), spared))?;
        }
    }
    Ok(())
}

/// Most sites have none, which one look shows for a whole batch.
fn drop_finding(tx: &mut impl Write, object: &Object) -> Result<()> {
    let site = object.site.prefix();
    match tx
        .scan_each::<Finding>(Range::of(KEY, &site).limit(1))?
        .is_empty()
    {
        true => Ok(()),
        false => tx.delete::<Finding>(&object.key()),
    }
}

fn members(group: &Claim) -> impl Iterator<Item = Object> {
    (group.members.iter())
        .map(|id| Object::new(&group.object.site, AssetKind::Snapshot, id.clone()))
}

/// Records which snapshots a group has. It changes the state of none.
pub fn set_members(tx: &mut impl Write, group: &Object, members: Vec<BackendId>) -> Result<()> {
    if members.is_empty() {
        return Ok(());
    }
    let claim = get(tx, group)?.unwrap_or_else(|| new(group, ClaimState::Released, false));
    tx.put(&Claim { members, ..claim })
}

fn new(object: &Object, state: ClaimState, spared: bool) -> Claim {
    let (object, secrets) = (object.clone(), SecretsRef::Unknown);
    Claim {
        object,
        state,
        spared,
        secrets,
        may_be_deleted: false,
        members: Vec::new(),
    }
}

/// Writes a claim afresh.
pub fn put(tx: &mut impl Write, object: &Object, state: ClaimState, spared: bool) -> Result<()> {
    write(tx, &new(object, state, spared))
}

/// Changes the state alone.
pub fn set(tx: &mut impl Write, object: &Object, state: ClaimState) -> Result<()> {
    change(tx, object, state, |_| ())
}

/// Changes the state, and whatever `more` does.
pub fn change(
    tx: &mut impl Write,
    object: &Object,
    state: ClaimState,
    more: impl FnOnce(&mut Claim),
) -> Result<()> {
    let mut claim = match get(tx, object)? {
        Some(earlier) => Claim { state, ..earlier },
        None => new(object, state, false),
    };
    more(&mut claim);
    write(tx, &claim)
}

/// Drops a job's delete, and keeps what a later one must know of it.
pub fn drop_delete(
    tx: &mut impl Write,
    job: &Job,
    object: &Object,
    state: ClaimState,
) -> Result<()> {
    let is_in_doubt = job.may_have_taken_effect(tx)?;
    change(tx, object, state, |claim| {
        claim.secrets = job.intent.secrets.clone();
        claim.may_be_deleted |= is_in_doubt;
    })
}

/// Refuses if a record holds the object or a delete is under way.
pub fn check_free(tx: &impl Read, object: &Object) -> Result<()> {
    match get(tx, object)?.map(|claim| claim.state) {
        Some(ClaimState::Held(asset)) => refuse!(
            Reason::VolumeTaken,
            "{object} belongs to {}",
            lookup::name(tx, asset)
        ),
        Some(ClaimState::Deleting(_)) => refuse!(Reason::VolumeTaken, "{object} is being deleted"),
        Some(ClaimState::Deleted(_) | ClaimState::Released | ClaimState::Ignored) | None => Ok(()),
    }
}

/// Whether clean-up may delete an object.
pub enum Cleanup {
    /// The claim is now the intent's.
    Granted,
    /// Another delete is under way, and may yet be refused.
    Later,
    Never(String),
}

pub fn for_cleanup(tx: &mut impl Write, object: &Object, intent: IntentId) -> Result<Cleanup> {
    let own = get(tx, object)?;
    let parts = own.iter().flat_map(members).map(|it| get(tx, &it));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    for Claim {
        object,
        state,
        spared,
        ..
    } in own.iter().chain(parts.iter().flatten())
    {
        match (state, spared) {
            (ClaimState::Held(asset), _) => {
                let holder = lookup::name(tx, *asset);
                return Ok(Cleanup::Never(format!("{object} belongs to {holder}")));
            }
            (_, true) => {
                return Ok(Cleanup::Never(format!(
                    "an operator once adopted, forgot or ignored {object}"
                )));
            }
            (ClaimState::Deleting(_), _) => return Ok(Cleanup::Later),
            _ => {}
        }
    }
    let members = own.map(|it| it.members).unwrap_or_default();
    write(
        tx,
        &Claim {
            members,
            ..new(object, ClaimState::Deleting(intent), false)
        },
    )?;
    Ok(Cleanup::Granted)
}

/// The record that holds an object under a name or scope that its plugin has since lost.
/// It looks untracked, but the same driver has the same volume.
pub fn stranded(
    tx: &impl Read,
    catalog: &Catalog,
    object: &Object,
) -> Result<Option<(Site, AssetRef)>> {
    let drivers = tx.all::<Driver>(KEY, "")?;
    let Some(ours) = drivers.iter().find(|it| it.site == object.site) else {
        return Ok(None);
    };
    for Driver { site, name, .. } in &drivers {
        let is_configured = catalog.plugins.values().any(|offer| offer.site == *site);
        let is_another_node =
            matches!((&site.member, &ours.site.member), (Some(a), Some(b)) if a != b);
        if *name != ours.name || is_configured || is_another_node {
            continue;
        }
        let twin = Object::new(site, object.kind, object.id.clone());
        if let Some(ClaimState::Held(asset)) = get(tx, &twin)?.map(|claim| claim.state) {
            return Ok(Some((twin.site, lookup::name(tx, asset))));
        }
    }
    Ok(None)
}

pub fn check_not_stranded(tx: &impl Read, env: &Env<'_>, object: &Object) -> Result<()> {
    match stranded(tx, env.catalog, object)? {
        Some((site, asset)) => refuse!(
            Reason::VolumeTaken,
            "{object} belongs to {asset}, recorded under plugin {site}; `diskward reconcile` shows how to move such records"
        ),
        None => Ok(()),
    }
}
