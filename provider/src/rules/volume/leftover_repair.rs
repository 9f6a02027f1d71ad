//! An operator's repairs to a leftover.

use super::{deletion, leftover};
use crate::{
    model::{
        BackendId, ClaimState, Intent, IntentId, KeyPart, NextAttempt, Reason, Result, Write,
        refuse,
    },
    rules::core::{Admission, Cleanup, Cx, Ending, Job, Start, Then, claims, lookup},
};

/// The leftover that a repair names.
fn subject(cx: &mut Admission<'_, impl Write>, id: IntentId) -> Result<Job> {
    let found = cx.tx.get::<Intent>(&id.key())?;
    let Some(intent) = found.filter(|it| it.work.is_leftover()) else {
        refuse!(
            Reason::NotFound,
            "there is no leftover {id}; it may have settled, and `diskward leftover list` shows the rest"
        );
    };
    let leftover = leftover::of(&intent)?;
    cx.operation.site = Some(intent.site.clone());
    cx.operation.asset = lookup::subject(cx.tx, &intent);
    cx.operation.leftover = Some(id);
    cx.operation.csi_name = Some(leftover.order.csi_name.clone());
    cx.operation.backend_id = leftover.found.as_ref().map(|found| found.id.clone());
    Job::load(cx.tx, intent)
}

pub fn retry(cx: &mut Admission<'_, impl Write>, id: IntentId) -> Result<Start> {
    let mut job = subject(cx, id)?;
    leftover::correct_for_clock(&mut Cx::new(cx.tx, cx.env, &mut job));
    let since = (job.intent.progress.not_before).unwrap_or(leftover::of(&job.intent)?.since);
    if since > cx.env.now {
        refuse!(
            Reason::WrongState,
            "leftover {id} waits until {since} for a stalled create to land, and an earlier check could miss it"
        );
    }
    job.intent.progress.next_attempt = NextAttempt::Now;
    job.hand_back(cx.tx, Then::Continue)?;
    Ok(Start::finished("the leftover will be tried again now"))
}

/// An operator has found what the create made.
pub fn settle(cx: &mut Admission<'_, impl Write>, id: IntentId, made: &BackendId) -> Result<Start> {
    let mut job = subject(cx, id)?;
    job.check_idle(cx.tx)?;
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
            if let Some(quirks) = lookup::quirks(cx.tx, cx.env, &object.site)? {
                deletion::check(cx.tx, quirks, &object, Some(&leftover.order.csi_name))?;
            }
            let earliest = deletion::again_from(cx.tx, cx.env, &object, leftover.deleted.as_ref())?;
            match claims::for_cleanup(cx.tx, &object, id)? {
                Cleanup::Granted => {
                    _ = leftover::found(
                        &mut Cx::new(cx.tx, cx.env, &mut job),
                        made.clone(),
                        earliest,
                    )
                }
                Cleanup::Later => refuse!(Reason::VolumeTaken, "{object} is being deleted"),
                Cleanup::Never(why) => refuse!(
                    Reason::VolumeTaken,
                    "{why}, so it is not deleted as clean-up; `diskward leftover dismiss {id}` closes the leftover"
                ),
            }
        }
    }
    cx.operation.backend_id = Some(made.clone());
    if job.operation().is_none() {
        return Ok(Start::Follow(Box::new(job)));
    }
    job.hand_back(cx.tx, Then::Continue)?;
    Ok(Start::finished(format!("{object} is being deleted")))
}

/// An operator accepts a possible leak.
pub fn dismiss(cx: &mut Admission<'_, impl Write>, id: IntentId) -> Result<Start> {
    let mut job = subject(cx, id)?;
    job.check_idle(cx.tx)?;
    if let Some(found) = leftover::of(&job.intent)?.found.clone() {
        let object = leftover::object(&job.intent, found.id)?;
        claims::drop_delete(cx.tx, &job, &object, ClaimState::Released)?;
    }
    let why = format!("dismissed by operation {}", cx.operation.key);
    job.end(
        cx.tx,
        cx.env,
        Ending::failed(format!("its clean-up was {why}")),
    )?;
    let then = leftover::close(&mut Cx::new(cx.tx, cx.env, &mut job), &why)?;
    job.hand_back(cx.tx, then)?;
    Ok(Start::finished(
        "whatever the create made is left in the plugin",
    ))
}
