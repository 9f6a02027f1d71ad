//! Removing the stale mounts of a member that has come back after `disk detach`.
//!  
//! An eviction has its own copy of all that it needs and is in no queue, because meanwhile the disk
//! must be free to move on, or to be destroyed.

use super::{attachment, teardown, users};
use crate::{
    model::{AssetKey, AssetState, Call, Code, Eviction, Facts, Read, Result, Signal, Step, Write},
    rules::core::{Decision, Ending, Env, FailedCall, Job, Kind, Seen, Success, Then, lookup},
};

impl<T: Write> Kind<T> for Eviction {
    fn without_call(&self, tx: &mut T, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
        teardown::without_call(tx, env, job, |tx, job, publication| {
            if let Some(mut publication) = publication {
                attachment::detached(tx, env, &job.intent, &mut publication)?;
            }
            // The member's other work has waited for it.
            tx.signal(Signal::Plugin(job.intent.site.plugin.clone()));
            Ok(Then::Close)
        })
    }

    fn check_users(
        &self,
        tx: &mut T,
        env: &Env<'_>,
        job: &mut Job,
        seen: &mut Seen<'_>,
    ) -> Result<Option<Decision>> {
        let next = teardown::next(tx, &job.intent)?;
        users::check(tx, env, job, seen, next, |_, _, _, _, _| Ok(None))
    }

    fn call(
        &self,
        tx: &mut T,
        _: &Env<'_>,
        job: &mut Job,
        facts: &Facts,
    ) -> Result<Option<(Step, Call)>> {
        teardown::next_call(tx, job, facts)
    }

    fn succeeded(
        &self,
        tx: &mut T,
        env: &Env<'_>,
        job: &mut Job,
        success: Success,
    ) -> Result<Then> {
        teardown::undone(tx, env, job, success.step)
    }

    /// It has no operation by which to be retried, so it is never parked.
    fn failed(
        &self,
        tx: &mut T,
        env: &Env<'_>,
        job: &mut Job,
        failure: &FailedCall,
    ) -> Result<Then> {
        // No attempt can succeed, and a destroy may be waiting behind this.
        if failure.code == Some(Code::NotFound) && is_gone(tx, &self.publication.disk)? {
            return teardown::undone(tx, env, job, failure.step);
        }
        if job.intent.progress.failures == 1 {
            tx.signal(Signal::Plugin(job.intent.site.plugin.clone()));
        }
        Ok(job.back_off(env))
    }

    fn withdraw(&self, _: &mut T, env: &Env<'_>, job: &mut Job, _: Ending) -> Result<Then> {
        Ok(job.back_off(env))
    }
}

fn is_gone(tx: &impl Read, disk: &AssetKey) -> Result<bool> {
    let state = lookup::asset(tx, disk.id)?.map(|disk| disk.state);
    Ok(matches!(
        state,
        None | Some(AssetState::Missing | AssetState::Destroying)
    ))
}
