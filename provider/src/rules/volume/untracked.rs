//! An operator's requests about volumes and snapshots that no record holds.

use super::deletion;
use crate::{
    model::{
        ClaimState, Deletion, Difference, Finding, Intent, Object, Read, Reason, Result, Untracked,
        Work, Write, refuse,
    },
    rules::core::{Admission, Job, Start, claims, lookup},
};

fn unclaimed(cx: &mut Admission<'_, impl Write>, untracked: &Untracked) -> Result<Object> {
    let site = lookup::offer(cx.env, untracked.plugin.as_ref())?
        .site
        .clone();
    cx.operation.site = Some(site.clone());
    cx.operation.backend_id = Some(untracked.id.clone());
    let object = Object::new(&site, untracked.kind, untracked.id.clone());
    claims::check_free(cx.tx, &object)?;
    claims::check_not_stranded(cx.tx, cx.env, &object)?;
    Ok(object)
}

pub fn delete(cx: &mut Admission<'_, impl Write>, untracked: &Untracked) -> Result<Start> {
    let object = unclaimed(cx, untracked)?;
    let finding = cx.tx.get::<Finding>(&object.key())?;
    if !matches!(
        finding.map(|it| it.difference),
        Some(Difference::Untracked { .. } | Difference::Undeleted)
    ) {
        check_no_create_is_pending(cx.tx, &object)?;
    }
    let (was, secrets) = claims::get(cx.tx, &object)?
        .map(|it| (it.state, it.secrets))
        .unzip();
    let work = Work::Delete(Deletion {
        object: object.clone(),
        stall: None,
        was_missing: false,
        was,
    });
    let mut job = Job::new(cx.env, object.site.clone(), work);
    job.intent.secrets = secrets.unwrap_or_default();
    // An operator who repeats a delete is not kept waiting, but must not replace an archive.
    deletion::again_from(cx.tx, cx.env, &object, None)?;
    claims::set(cx.tx, &object, ClaimState::Deleting(job.intent.id))?;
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

pub fn ignore(cx: &mut Admission<'_, impl Write>, untracked: &Untracked) -> Result<Start> {
    let object = unclaimed(cx, untracked)?;
    claims::change(cx.tx, &object, ClaimState::Ignored, |claim| {
        claim.spared = true
    })?;
    Ok(Start::finished(format!(
        "{object} will not be reported again"
    )))
}
