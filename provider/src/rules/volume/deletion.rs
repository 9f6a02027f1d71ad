//! Whether a delete is safe to send, and when. A driver answers OK to almost any delete, so
//! whatever can be known to go wrong must be caught before it.

use std::time::Duration;

use super::directories;
use crate::{
    model::{
        AssetKind, BackendId, Call, ClaimState, CsiName, Form, Found, Intent, NameFormat, Object,
        OnDelete, Quirks, Read, Reason, Result, SecretsRef, Site, Step, Time, refuse,
    },
    rules::core::{Env, claims, lookup},
};

/// Longer than the minute for which some drivers answer a delete from their memory of the last.
const DRIVERS_MEMORY: Duration = Duration::from_secs(75);

/// Refuses a delete that would erase too much, or that would be answered OK and do nothing.
pub fn check(
    tx: &impl Read,
    quirks: &Quirks,
    object: &Object,
    made_as: Option<&CsiName>,
) -> Result<()> {
    if let (Some(format), AssetKind::Disk) = (quirks.name_format, object.kind)
        && !format.parse::<NameFormat>()?.occurs_in(object.id.as_str())
    {
        refuse!(
            Reason::Unsupported,
            "the driver deletes only volumes named like {format}, and would answer OK and keep {object}"
        );
    }
    match quirks.layout {
        Some(layout) => directories::check_delete(tx, layout, object, made_as),
        None => Ok(()),
    }
}

/// Refuses a mount flag that puts the data where a delete does not look.
pub fn check_flags(quirks: &Quirks, form: &Form) -> Result<()> {
    if let (Some(refused), Form::Mount { flags, .. }) = (quirks.refused_flag, form)
        && (flags.0.iter().flat_map(|it| it.split(','))).any(|it| it.trim().starts_with(refused))
    {
        refuse!(
            Reason::InvalidArgument,
            "with the mount flag {refused}, this driver would answer OK to a delete and keep the data"
        );
    }
    Ok(())
}

/// Refuses to repeat a delete that may have archived the volume, where that removes the archive.
pub fn check_replay(quirks: &Quirks, intent: &Intent, object: &Object) -> Result<()> {
    if intent.progress.may_be_remade && intent.progress.doubt && archives(quirks, object) {
        refuse!(
            Reason::WrongState,
            "{object} may have been archived once and then made again by a late create, so another delete could replace the archive; if its directory is there, move it by hand"
        );
    }
    match intent.progress.doubt && !intent.scratch {
        true => check_repeat(quirks, object),
        false => Ok(()),
    }
}

fn check_repeat(quirks: &Quirks, object: &Object) -> Result<()> {
    if quirks.replay_removes_archive && archives(quirks, object) {
        refuse!(
            Reason::WrongState,
            "an earlier attempt may have archived {object}, and another would remove the archive; if its directory is still there, archive it by hand"
        );
    }
    Ok(())
}

fn archives(quirks: &Quirks, object: &Object) -> bool {
    (quirks.layout).is_some_and(|layout| layout.on_delete(&object.id) == OnDelete::Archive)
}

/// Refuses to guess the account of a record that does not say which secrets it was made with.
pub fn check_account(env: &Env<'_>, intent: &Intent) -> Result<()> {
    let (catalog, plugin) = (env.catalog, &intent.site.plugin);
    if let (SecretsRef::Unknown, Some(profile)) = (&intent.secrets, &intent.profile)
        && !catalog.profiles.contains_key(profile)
    {
        refuse!(
            Reason::WrongState,
            "profile {profile} has left the configuration, so a delete could go to another account of plugin {plugin}; put the profile back, with any secrets_file that it had"
        );
    }
    Ok(())
}

/// Whether a create that lands after the delete would make the same id again. Deleting one id
/// twice is what drivers get wrong, so such a volume is deleted once, when nothing can land.
pub fn id_returns(name: &CsiName, id: &BackendId) -> bool {
    name.occurs_in(id.as_str())
}

/// How long after a delete the plugin may still answer another from memory.
pub fn memory(env: &Env<'_>, site: &Site) -> Duration {
    env.policy(site).settle_window.max(DRIVERS_MEMORY)
}

/// For an id that we have deleted before: from when it can be deleted again.
pub fn again_from(
    tx: &impl Read,
    env: &Env<'_>,
    object: &Object,
    deleted: Option<&Found>,
) -> Result<Option<Time>> {
    let claim = claims::get(tx, object)?;
    let quirks = lookup::quirks(tx, env, &object.site)?;
    if let Some(quirks) = quirks
        && claim.as_ref().is_some_and(|it| it.may_be_deleted)
    {
        check_repeat(quirks, object)?;
    }
    let at = match (claim.map(|claim| claim.state), deleted) {
        (Some(ClaimState::Deleted(at)), _) => at,
        (None, Some(deleted)) if deleted.id == object.id => deleted.at,
        _ => return Ok(None),
    };
    if quirks.is_some_and(|quirks| archives(quirks, object)) {
        refuse!(
            Reason::WrongState,
            "{object} has been archived once, and a second delete could replace that archive; if its directory is there again, remove it by hand"
        );
    }
    Ok(Some(env.at_the_latest(at) + memory(env, &object.site)))
}

pub fn call(tx: &impl Read, object: &Object) -> Result<(Step, Call)> {
    let Object { kind, id, .. } = object.clone();
    let members = match kind {
        AssetKind::Group => claims::get(tx, object)?
            .map(|it| it.members)
            .unwrap_or_default(),
        AssetKind::Disk | AssetKind::Snapshot => Vec::new(),
    };
    Ok((Step::Delete(kind), Call::Delete { kind, id, members }))
}
