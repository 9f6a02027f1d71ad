//! The checks that stand between a piece of work and a call that could lose data. They run when
//! it is accepted, and again before each call, since work can be older than they are.

use std::fmt::Display;

use super::{Env, deletion, directories, leftover, lookup};
use crate::model::{
    AssetKind, Deletion, Error, Intent, Object, Quirks, Read, Reason, Result, Work, refuse,
};

pub fn check(tx: &impl Read, env: &Env<'_>, quirks: &Quirks, intent: &Intent) -> Result<()> {
    match &intent.work {
        Work::Create(order) if intent.progress.doubt => {
            if let Some(object) = directories::taken_over(tx, quirks, intent)? {
                refuse!(
                    Reason::VolumeTaken,
                    "an operator has taken over {object}, and another attempt would overwrite it"
                );
            }
            directories::check_order(quirks, order)
        }
        Work::Create(order) => {
            directories::check_order(quirks, order)?;
            directories::check_not_nested(tx, quirks, &intent.site, order)
        }
        Work::Settle(settling) => {
            deletion::check_account(env, intent)?;
            let check = || {
                directories::check_order(quirks, &settling.order)?;
                let Some(found) = &settling.found else {
                    return Ok(());
                };
                let object = leftover::object(intent, found.id.clone())?;
                deletion::check_replay(quirks, intent, &object)?;
                deletion::check(tx, quirks, &object, Some(&settling.order.csi_name))
            };
            check().map_err(|error| advise(error, leftover::advice(intent)))
        }
        Work::Delete(Deletion { object, .. }) => {
            deletion::check_account(env, intent)?;
            if intent.asset.is_none() {
                deletion::check_replay(quirks, intent, object)?;
                return deletion::check(tx, quirks, object, None);
            }
            let asset = lookup::asset_of(tx, intent)?;
            let at = &asset.at;
            let check = || {
                deletion::check_replay(quirks, intent, object)?;
                deletion::check(tx, quirks, object, asset.csi_name.as_ref())?;
                if at.kind == AssetKind::Disk {
                    deletion::check_flags(quirks, &asset.spec.access.form)?;
                }
                directories::check_parameters(quirks, &asset, object)
            };
            let advice = format!(
                "`diskward {} forget {}` drops the record, and leaves the data for you to remove",
                at.kind, at.name
            );
            check().map_err(|error| advise(error, advice))
        }
        Work::Adopt { volume_id } => {
            let (Some(layout), asset) = (quirks.layout, lookup::asset_of(tx, intent)?) else {
                return Ok(());
            };
            let object = Object {
                site: asset.site,
                kind: asset.at.kind,
                id: volume_id.clone(),
            };
            directories::check_adoption(tx, layout, &object, &asset.context)
        }
        Work::Mount(_)
        | Work::Unmount { .. }
        | Work::Expand { .. }
        | Work::Modify { .. }
        | Work::Detach { .. }
        | Work::Evict(_) => Ok(()),
    }
}

pub fn advise(error: Error, advice: impl Display) -> Error {
    match error {
        Error::Refused(refusal) => refusal
            .reason
            .because(format!("{refusal}; {advice}"))
            .into(),
        other => other,
    }
}
