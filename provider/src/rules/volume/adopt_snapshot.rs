//! Adopting a snapshot that the plugin already has. CSI has no call that every plugin answers
//! about one, so the engine asks beforehand where it can, and this only writes the record.

use super::{record, spec};
use crate::{
    model::{
        AdoptSnapshot, Asset, AssetKind, AssetState, Capability, ClaimState, Finding, Map, Object,
        Read, Reason, Result, Write, refuse,
    },
    rules::core::{Admission, Ending, Env, Start, claims, lookup},
};

pub fn start(cx: &mut Admission<'_, impl Write>, request: &AdoptSnapshot) -> Result<Start> {
    let kind = AssetKind::Snapshot;
    if let Some(earlier) = record::same_name(cx, kind, &request.name)? {
        return Ok(earlier);
    }
    let disk = (request.disk.as_ref())
        .map(|name| lookup::owned(cx.tx, cx.caller, AssetKind::Disk, name))
        .transpose()?;
    let (site, spec, _) = spec::resolve(cx.env, &request.choice, &Map::new(), disk.as_ref())?;
    let object = Object::new(&site, kind, request.snapshot_id.clone());
    check_adoptable(cx.tx, cx.env, &object)?;
    // What a plugin says is often only the bytes in use, which is too little for a restore.
    let size = request.size.or(disk.as_ref().and_then(|disk| disk.size));
    let snapshot = Asset {
        state: AssetState::Ready,
        backend_id: Some(object.id.clone()),
        size,
        disk_size: size,
        source: disk.map(|disk| disk.at.key()),
        ..record::new(cx, kind, &request.name, site, spec)
    };
    cx.operation.backend_id = snapshot.backend_id.clone();
    claims::put(cx.tx, &object, ClaimState::Held(snapshot.at.key()), true)?;
    cx.tx.put(&snapshot)?;
    let facts = cx.env.host.facts(&snapshot.site.plugin);
    let can_tell = facts
        .is_some_and(|it| it.has(Capability::GetSnapshot) || it.has(Capability::ListSnapshots));
    Ok(Start::Done(match can_tell {
        true => Ending::FINISHED,
        false => {
            Ending::finished("the plugin cannot be asked about a snapshot, so its id is unchecked")
        }
    }))
}

fn check_adoptable(tx: &impl Read, env: &Env<'_>, object: &Object) -> Result<()> {
    let claim = claims::get(tx, object)?;
    claims::check_free(tx, object)?;
    // The plugin may have been asked before the delete.
    if claim.is_some_and(|claim| matches!(claim.state, ClaimState::Deleted(_)))
        && tx.get::<Finding>(&object.key())?.is_none()
    {
        refuse!(
            Reason::NotFound,
            "{object} has been deleted; if the plugin still lists it, run `diskward reconcile` first"
        );
    }
    claims::check_not_stranded(tx, env, object)
}
