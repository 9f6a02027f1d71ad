//! An operator's repairs to disks and to volumes that no disk holds.

use super::{
    Env, claims, deletion,
    job::{self, Ending, Job, Then},
    lookup,
    start::Start,
};
use crate::model::{
    Asset, AssetState, Deletion, Difference, Finding, Intent, Object, Operation, Read, Reason,
    Record, Result, Standing, Untracked, Work, Write, refuse,
};

pub fn protect(tx: &mut impl Write, mut disk: Asset, protected: bool) -> Result<Start> {
    if disk.state != AssetState::Missing {
        lookup::ready(&disk)?;
    }
    disk.protected = protected;
    tx.put(&disk)?;
    Ok(Start::Done(Ending::FINISHED))
}

/// Drops the record and leaves the volume. It is also the way out of a destroy
/// that cannot finish, or that a restored backup has brought back.
pub fn forget(tx: &mut impl Write, env: &Env<'_>, asset: &Asset) -> Result<Start> {
    let at = &asset.at;
    if asset.state == AssetState::Creating {
        refuse!(
            Reason::WrongState,
            "{at} is still being created; `diskward op cancel {}` stops that",
            asset.created_by.arguments(true)
        );
    }
    let publications = lookup::publications(tx, at.id)?;
    if !publications.is_empty() {
        let holders = lookup::listed(
            publications
                .iter()
                .flat_map(|publication| publication.holds.keys()),
        );
        refuse!(
            Reason::Held,
            "{at} is held by {holders}; unpublish it first, with --force if need be"
        );
    }
    for intent in lookup::lane(tx, at.id)? {
        if intent.leftover().is_some() {
            refuse!(
                Reason::WrongState,
                "{at} was never finished; `diskward leftover dismiss {}` drops it",
                intent.id
            );
        }
        let mut job = Job::load(tx, intent)?;
        job.check_idle(tx)?;
        if let Work::Delete(Deletion { object, .. }) = &job.intent.work {
            claims::drop_delete(tx, &job, object, Standing::Released)?;
        }
        job.end(tx, env, Ending::failed(format!("an operator forgot {at}")))?;
        job.hand_back(tx, Then::Close)?;
    }
    if let Some(object) = asset.object() {
        claims::change(tx, &object, Standing::Released, |claim| {
            (claim.spared, claim.secrets) = (true, asset.spec.secrets.clone());
        })?;
    }
    tx.delete::<Asset>(&asset.key())?;
    job::annotate(
        tx,
        env,
        &asset.created_by,
        false,
        format!("{at} was forgotten"),
    )?;
    Ok(Start::Done(Ending::finished(format!(
        "the record was dropped, and no {} was deleted",
        at.kind.backend_noun()
    ))))
}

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

pub fn delete_untracked(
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
        .map(|it| (it.standing, it.secrets))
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
    claims::set(tx, &object, Standing::Deleting(job.intent.id))?;
    Ok(job.into())
}

fn check_no_create_is_pending(tx: &impl Read, object: &Object) -> Result<()> {
    let prefix = Object::prefix(&object.site, object.kind);
    tx.each(Intent::BY_UNSETTLED, &prefix, |intent: Intent| {
        let (Work::Create(_), Some(key)) = (&intent.work, &intent.operation) else {
            return Ok(());
        };
        refuse!(
            Reason::InUse,
            "{object} may be what operation {key} is creating; let that settle, and run `diskward reconcile` again"
        )
    })
}

pub fn ignore_untracked(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    untracked: &Untracked,
) -> Result<Start> {
    let object = unclaimed(tx, env, operation, untracked)?;
    claims::change(tx, &object, Standing::Ignored, |claim| claim.spared = true)?;
    Ok(Start::Done(Ending::finished(format!(
        "{object} will not be reported again"
    ))))
}
