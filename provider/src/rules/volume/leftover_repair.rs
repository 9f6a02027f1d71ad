//! An operator's repairs to a leftover.

use super::{deletion, leftover};
use crate::{
    model::{
        BackendId, ClaimState, Intent, IntentId, KeyPart, NextAttempt, Operation, Read, Reason,
        Result, Write, refuse,
    },
    rules::core::{Cleanup, Cx, Ending, Env, Job, Start, Then, claims, lookup},
};

/// The leftover that a repair names.
fn subject(tx: &impl Read, operation: &mut Operation, id: IntentId) -> Result<Job> {
    let Some(intent) = tx
        .get::<Intent>(&id.key())?
        .filter(|intent| intent.leftover().is_some())
    else {
        refuse!(
            Reason::NotFound,
            "there is no leftover {id}; it may have settled, and `diskward leftover list` shows the rest"
        );
    };
    let leftover = leftover::of(&intent)?;
    operation.site = Some(intent.site.clone());
    operation.asset = lookup::subject(tx, &intent);
    operation.leftover = Some(id);
    operation.csi_name = Some(leftover.order.csi_name.clone());
    operation.backend_id = leftover.found.as_ref().map(|found| found.id.clone());
    Job::load(tx, intent)
}

pub fn retry(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    id: IntentId,
) -> Result<Start> {
    let mut job = subject(tx, operation, id)?;
    leftover::correct_for_clock(&mut Cx::new(tx, env, &mut job));
    let since = (job.intent.progress.not_before).unwrap_or(leftover::of(&job.intent)?.since);
    if since > env.now {
        refuse!(
            Reason::WrongState,
            "leftover {id} waits until {since} for a stalled create to land, and an earlier check could miss it"
        );
    }
    job.intent.progress.next_attempt = NextAttempt::Now;
    job.hand_back(tx, Then::Continue)?;
    Ok(Start::finished("the leftover will be tried again now"))
}

/// An operator has found what the create made.
pub fn settle(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    id: IntentId,
    made: &BackendId,
) -> Result<Start> {
    let mut job = subject(tx, operation, id)?;
    job.check_idle(tx)?;
    let object = leftover::object(&job.intent, made.clone())?;
    let leftover = leftover::of(&job.intent)?;
    match &leftover.found {
        Some(known) if known.id != *made => {
            refuse!(
                Reason::VolumeMismatch,
                "the plugin says that leftover {id} made {}, not {made}",
                known.id
            )
        }
        Some(_) => {
            job.intent.progress.next_attempt = NextAttempt::Now;
            job.intent.progress.not_before = None;
        }
        None => {
            if let Some(quirks) = lookup::quirks(tx, env, &object.site)? {
                deletion::check(tx, quirks, &object, Some(&leftover.order.csi_name))?;
            }
            let earliest = deletion::again_from(tx, env, &object, leftover.deleted.as_ref())?;
            match claims::for_cleanup(tx, &object, id)? {
                Cleanup::Granted => {
                    _ = leftover::found(&mut Cx::new(tx, env, &mut job), made.clone(), earliest)
                }
                Cleanup::Later => refuse!(Reason::VolumeTaken, "{object} is being deleted"),
                Cleanup::Never(why) => refuse!(
                    Reason::VolumeTaken,
                    "{why}, so it is not deleted as clean-up; `diskward leftover dismiss {id}` closes the leftover"
                ),
            }
        }
    }
    operation.backend_id = Some(made.clone());
    if job.operation().is_none() {
        return Ok(Start::Follow(Box::new(job)));
    }
    job.hand_back(tx, Then::Continue)?;
    Ok(Start::finished(format!("{object} is being deleted")))
}

/// An operator accepts a possible leak.
pub fn dismiss(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    id: IntentId,
) -> Result<Start> {
    let mut job = subject(tx, operation, id)?;
    job.check_idle(tx)?;
    if let Some(found) = leftover::of(&job.intent)?.found.clone() {
        let object = leftover::object(&job.intent, found.id)?;
        claims::drop_delete(tx, &job, &object, ClaimState::Released)?;
    }
    let why = format!("dismissed by operation {}", operation.key);
    job.end(tx, env, Ending::failed(format!("its clean-up was {why}")))?;
    let then = leftover::close(&mut Cx::new(tx, env, &mut job), &why)?;
    job.hand_back(tx, then)?;
    Ok(Start::finished(
        "whatever the create made is left in the plugin",
    ))
}
