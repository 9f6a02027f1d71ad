//! The checks that stand between a piece of work and a call that could lose data. They run when
//! it is accepted, and again before each call, since work can be older than they are.

use super::{Env, deletion, directories, leftover, lookup};
use crate::model::{Error, Intent, Object, Quirks, Read, Result, Work};

pub fn check(tx: &impl Read, env: &Env<'_>, quirks: &Quirks, intent: &Intent) -> Result<()> {
    match &intent.work {
        Work::Create(order) => directories::check_order(quirks, order),
        Work::Settle(settling) => {
            deletion::check_account(env, intent)?;
            let checked = match &settling.found {
                None => directories::check_order(quirks, &settling.order),
                Some(found) => {
                    let object = leftover::object(intent, found.id.clone())?;
                    deletion::check(tx, quirks, &object, Some(&settling.order.csi_name))
                }
            };
            checked.map_err(|error| advise(error, leftover::advice(intent)))
        }
        Work::Delete(delete) => {
            deletion::check_account(env, intent)?;
            let Some(at) = &intent.asset else {
                return deletion::check(tx, quirks, &delete.object, None);
            };
            let made_as = lookup::asset_of(tx, intent)?.csi_name;
            let advice = format!(
                "`diskward {} forget {}` drops the record, and leaves the data for you to remove",
                at.kind, at.name
            );
            deletion::check(tx, quirks, &delete.object, made_as.as_ref())
                .map_err(|error| advise(error, advice))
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

fn advise(error: Error, advice: String) -> Error {
    match error {
        Error::Refused(refusal) => refusal
            .reason
            .because(format!("{refusal}; {advice}"))
            .into(),
        other => other,
    }
}
