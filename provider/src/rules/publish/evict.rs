//! Removing the stale mounts of a member that has come back after `disk detach`.
//!  
//! An eviction has its own copy of all that it needs and is in no queue, because meanwhile the disk
//! must be free to move on, or to be destroyed.

use super::{attachment, teardown, users};
use crate::{
    model::{AssetState, Call, Code, Eviction, Facts, Read, Result, Step, Write},
    rules::core::{Cx, Decision, Ending, FailedCall, Kind, Seen, Success, Then, lookup},
};

impl<T: Write> Kind<T> for Eviction {
    fn without_call(&self, cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        teardown::without_call(cx, |cx, publication| {
            if let Some(mut publication) = publication {
                attachment::detached(cx.tx, cx.env, &cx.job.intent, &mut publication)?;
            }
            // The member's other work has waited for it.
            cx.signal_plugin();
            Ok(Then::Close)
        })
    }

    fn check_users(&self, cx: &mut Cx<'_, T>, seen: &mut Seen<'_>) -> Result<Option<Decision>> {
        let next = teardown::next(cx.tx, &cx.job.intent)?;
        users::check(cx, seen, next, |_, _, _, _| Ok(None))
    }

    fn call(&self, cx: &mut Cx<'_, T>, facts: &Facts) -> Result<Option<(Step, Call)>> {
        teardown::next_call(cx.tx, cx.job, facts)
    }

    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then> {
        teardown::undone(cx, success.step)
    }

    /// It has no operation by which to be retried, so it is never parked.
    fn failed(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        // No attempt can succeed, and a destroy may be waiting behind this.
        if failure.code == Some(Code::NotFound) && is_gone(cx.tx, self)? {
            return teardown::undone(cx, failure.step);
        }
        if cx.job.intent.progress.failures == 1 {
            cx.signal_plugin();
        }
        Ok(cx.back_off())
    }

    fn withdraw(&self, cx: &mut Cx<'_, T>, _: Ending) -> Result<Then> {
        Ok(cx.back_off())
    }
}

fn is_gone(tx: &impl Read, eviction: &Eviction) -> Result<bool> {
    let disk = lookup::asset(tx, eviction.publication.disk.id)?;
    let disk = disk.filter(|it| it.backend_id.as_ref() == Some(&eviction.volume));
    let state = disk.map(|disk| disk.state);
    Ok(matches!(
        state,
        None | Some(AssetState::Missing | AssetState::Destroying)
    ))
}
