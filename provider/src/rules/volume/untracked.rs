//! An operator's requests about volumes and snapshots that no record holds.

use super::deletion;
use crate::{
    model::{
        ClaimState, Deletion, Difference, Finding, Intent, Object, Operation, Read, Reason, Result,
        Untracked, Work, Write, refuse,
    },
    rules::core::{Env, Job, Start, claims, lookup},
};

fn unclaimed(
    tx: &impl Read,
    env: &Env<'_>,
    operation: &mut Operation,
    untracked: &Untracked,
) -> Result<Object> {
    let site = lookup::offer(env, untracked.plugin.as_ref())?.site.clone();
    operation.site = Some(site.clone());
    operation.backend_id = Some(untracked.id.clone());
    let object = Object {
        site,
        kind: untracked.kind,
        id: untracked.id.clone(),
    };
    claims::check_free(tx, &object)?;
    claims::check_not_stranded(tx, env, &object)?;
    Ok(object)
}

pub fn delete(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    untracked: &Untracked,
) -> Result<Start> {
    let object = unclaimed(tx, env, operation, untracked)?;
    let difference = tx
        .get::<Finding>(&object.key())?
        .map(|finding| finding.difference);
    if !matches!(
        difference,
        Some(Difference::Untracked { .. } | Difference::Undeleted)
    ) {
        check_no_create_is_pending(tx, &object)?;
    }
    let (was, secrets) = claims::get(tx, &object)?
        .map(|it| (it.state, it.secrets))
        .unzip();
    let mut job = Job::new(
        env,
        object.site.clone(),
        Work::Delete(Deletion {
            object: object.clone(),
            stall: None,
            was_missing: false,
            was,
        }),
    );
    job.intent.secrets = secrets.unwrap_or_default();
    // An operator who repeats a delete is not kept waiting, but must not replace an archive.
    deletion::again_from(tx, env, &object, None)?;
    claims::set(tx, &object, ClaimState::Deleting(job.intent.id))?;
    Ok(job.into())
}

fn check_no_create_is_pending(tx: &impl Read, object: &Object) -> Result<()> {
    let prefix = Object::prefix(&object.site, object.kind);
    tx.each(Intent::BY_OPEN_CREATE, &prefix, |intent: Intent| {
        let (true, Some(key)) = (intent.work.is_create(), &intent.operation) else {
            return Ok(());
        };
        refuse!(
            Reason::InUse,
            "{object} may be what operation {key} is creating; wait for that to end, and run `diskward reconcile` again"
        )
    })
}

pub fn ignore(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    untracked: &Untracked,
) -> Result<Start> {
    let object = unclaimed(tx, env, operation, untracked)?;
    claims::change(tx, &object, ClaimState::Ignored, |claim| {
        claim.spared = true
    })?;
    Ok(Start::finished(format!(
        "{object} will not be reported again"
    )))
}
