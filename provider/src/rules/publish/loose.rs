//! Detaching a loose attachment: one that no publication accounts for.
//!  
//! An attach that timed out can land after its detach, and a node that has a new id leaves one
//! behind under its old id. This work is in no queue, so that the disk is free meanwhile.

use super::{attachment, teardown};
use crate::{
    model::{
        AssetId, Call, Code, Facts, MemberName, NextAttempt, Publication, Result, Step, StepState,
        Time, Write,
    },
    rules::core::{Cx, Ending, FailedCall, Job, Kind, Success, Then, lookup, queue, turns},
};

pub struct LooseAttachment;

impl<T: Write> Kind<T> for LooseAttachment {
    /// Ends the watch if the disk is out of our hands, or is attached there on purpose again. That
    /// publication then takes the doubt over.
    fn without_call(&self, cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        let Some(loose) = cx.job.intent.loose_attachment().map(|it| &it.publication) else {
            return Ok(None);
        };
        let mut publications = lookup::publications(cx.tx, loose.disk.id)?.into_iter();
        let heir = publications.find(|it| {
            (it.attach != StepState::Down && it.node_id == loose.node_id)
                || loose.node_id.iter().any(|id| it.former_nodes.contains(id))
        });
        if let Some(mut heir) = heir {
            heir.attach_stalled_at = heir.attach_stalled_at.max(loose.attach_stalled_at);
            cx.tx.put(&heir)?;
        } else if lookup::asset(cx.tx, loose.disk.id)?.is_some()
            && !cx.facts().is_some_and(|it| it.has_stopped_attaching())
        {
            return Ok(None);
        }
        turns::release(cx.tx, &cx.job.intent)?;
        Ok(Some(Then::Close))
    }

    fn call(&self, cx: &mut Cx<'_, T>, facts: &Facts) -> Result<Option<(Step, Call)>> {
        teardown::next_call(cx.tx, cx.job, facts)
    }

    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then> {
        Ok(undone(cx, success.sent_at))
    }

    /// A node or a volume that does not exist has nothing attached.
    fn failed(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        Ok(match failure.code {
            Some(Code::NotFound) => undone(cx, cx.env.now),
            _ => cx.back_off(),
        })
    }

    fn withdraw(&self, cx: &mut Cx<'_, T>, _: Ending) -> Result<Then> {
        Ok(cx.back_off())
    }
}

/// A detach has succeeded. It is the last if it was sent once no attach could land any more.
fn undone(cx: &mut Cx<'_, impl Write>, sent_at: Time) -> Then {
    // The clock may have been set back since.
    if let Some(eviction) = cx.job.intent.work.as_evict_mut()
        && let Some(at) = &mut eviction.publication.attach_stalled_at
    {
        *at = cx.env.now.min(*at);
    }
    let site = &cx.job.intent.site;
    let loose = cx.job.intent.loose_attachment().map(|it| &it.publication);
    let is_early = |it: &&Publication| {
        (it.attach_stalled_at).is_some_and(|at| sent_at < cx.env.window_end(site, at))
    };
    let Some(loose) = loose.filter(is_early) else {
        return Then::Close;
    };
    let next = attachment::next_check(cx.env, site, loose);
    cx.job.next_step();
    cx.job.intent.progress.next_attempt = NextAttempt::At(next);
    Then::Continue
}

/// For a detach that the plugin will never accept.
pub fn give_up(tx: &mut impl Write, disk: AssetId, member: &MemberName) -> Result<()> {
    for intent in queue::loose_attachments(tx, disk)? {
        if intent.pinned_to.as_ref() == Some(member) && intent.progress.flight.is_none() {
            turns::release(tx, &intent)?;
            Job::load(tx, intent)?.hand_back(tx, Then::Close)?;
        }
    }
    Ok(())
}
