//! Leftovers. A listing carries no names, so the only way to learn what an
//! abandoned create made is to replay it, and then delete the id that comes back.

use super::{deletion, directories, order};
use crate::{
    model::{
        Asset, AssetKind, BackendId, Call, ClaimState, Class, Error, Facts, Found, Intent,
        IntentId, KeyPart, Leftover, NextAttempt, Object, OperationKey, Progress, Quirks, Result,
        Stall, Step, Text, Time, Work, Write,
    },
    rules::core::{
        Cleanup, Ending, Env, FailedCall, Job, Kind, Success, Then, Verdict, claims, lookup,
        operations,
    },
};

impl<T: Write> Kind<T> for Leftover {
    fn check_safety(&self, tx: &T, env: &Env<'_>, intent: &Intent, quirks: &Quirks) -> Result<()> {
        deletion::check_account(env, intent)?;
        let check = || {
            directories::check_order(quirks, &self.order)?;
            let Some(found) = &self.found else {
                return Ok(());
            };
            let object = object(intent, found.id.clone())?;
            deletion::check_replay(quirks, intent, &object)?;
            deletion::check(tx, quirks, &object, Some(&self.order.csi_name))
        };
        check().map_err(|error| error.advise(advice(intent)))
    }

    /// Ends a leftover that needs no replay: every attempt was refused or never sent, or what it
    /// made is known to be no longer ours to delete.
    fn without_call(&self, tx: &mut T, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
        if self.found.is_some() {
            return Ok(wait_for_late_create(env, job));
        }
        if !job.intent.progress.doubt {
            return close(tx, env, job, "no attempt had made anything").map(Some);
        }
        let Some(quirks) = lookup::quirks(tx, env, &job.intent.site)? else {
            return Ok(None);
        };
        let Some(object) = directories::taken_over(tx, quirks, &job.intent)? else {
            return Ok(None);
        };
        let why = format!("nothing was deleted, because an operator has taken over {object}");
        close(tx, env, job, &why).map(Some)
    }

    fn call(
        &self,
        _: &mut T,
        _: &Env<'_>,
        job: &mut Job,
        facts: &Facts,
    ) -> Result<Option<(Step, Call)>> {
        Ok(
            (job.intent.work.as_leftover_mut()).map(|it| match &it.found {
                Some(found) => deletion::call(it.order.kind(), &found.id),
                None => order::call(&mut it.order, facts),
            }),
        )
    }

    fn succeeded(
        &self,
        tx: &mut T,
        env: &Env<'_>,
        job: &mut Job,
        success: Success,
    ) -> Result<Then> {
        if let Step::Create(_) = success.step {
            let made = success.description(&job.intent)?;
            return learned(tx, env, job, made.id);
        }
        let Leftover {
            order,
            origin,
            is_final,
            found,
            ..
        } = self.clone();
        let found = found.ok_or_else(|| lookup::lacks(&job.intent, "id to delete"))?;
        // A final leftover is the last, so the cycle ends even if every call misses its deadline.
        let stall = job
            .intent
            .progress
            .stalled_at
            .filter(|_| !is_final)
            .map(|at| Stall { order, at });
        let object = object(&job.intent, found.id)?;
        forget_asset(tx, job)?;
        after_delete(tx, env, job, &object, found.at, Some(origin), stall)
    }

    fn failed(
        &self,
        tx: &mut T,
        env: &Env<'_>,
        job: &mut Job,
        failure: &FailedCall,
    ) -> Result<Then> {
        operations::annotate(
            tx,
            env,
            &self.origin,
            keeps(job, true),
            format!("clean-up: {}", failure.error),
        )?;
        if failure.class == Class::Invalid && drop_size(job) {
            return Ok(job.back_off(env));
        }
        let then = job.persist(env, failure.class);
        if env.now >= env.at_the_latest(self.since) + env.policy(&job.intent.site).park_after {
            job.intent.progress.next_attempt = NextAttempt::Parked;
        }
        let stuck = match (self.found.is_none(), failure.verdict) {
            (true, Verdict::Fail) => false,
            (true, Verdict::GiveUp) => true,
            _ => job.intent.progress.next_attempt == NextAttempt::Parked,
        };
        if stuck {
            give_up(tx, env, job, &failure.error)?;
        }
        Ok(then)
    }

    fn cancel(&self, _: &mut T, _: &Env<'_>, job: &mut Job, _: Ending) -> Result<Then> {
        job.refuse_cancel("the clean-up must finish once it has begun")
    }

    fn refused(&self, tx: &mut T, env: &Env<'_>, job: &mut Job, why: Text) -> Result<Then> {
        park(tx, env, job, why)
    }

    fn inherit(&self, env: &Env<'_>, job: &mut Job) {
        // A final leftover waits out only a call that it is known to have made.
        if self.found.is_none() && !self.is_final {
            job.intent.progress.stalled_at = Some(env.now);
        }
        correct_for_clock(env, job);
    }
}

/// Turns a create into a leftover and ends its operation, in one transaction.
pub fn open(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    asset: &Asset,
    ending: Ending,
) -> Result<Then> {
    let id = job.intent.id;
    let order = job
        .intent
        .work
        .order()
        .cloned()
        .ok_or_else(|| lookup::lacks(&job.intent, "order"))?;
    let name = order.csi_name.clone();
    let origin = asset.created_by.clone();
    job.intent.work = Work::Leftover(Leftover {
        order,
        origin,
        since: env.now,
        is_final: false,
        found: None,
        deleted: None,
    });

    let mut parked =
        job.intent.progress.next_attempt == NextAttempt::Parked && asset.backend_id.is_none();
    if parked && drop_size(job) {
        (parked, job.intent.progress.next_attempt) = (false, NextAttempt::Now);
    }
    if let Some(operation) = job.operation() {
        operation.leftover = Some(id);
    }
    let noun = asset.at.kind.backend_noun();
    let mut more =
        format!("a {noun} named {name} may exist, and clean-up goes on as leftover {id}");
    if parked {
        more += ", which is parked for an operator";
    }
    let ending = ending.and(more);
    job.end(tx, env, ending)?;

    let Some(object) = asset.object() else {
        return Ok(Then::Continue);
    };
    claims::set(tx, &object, ClaimState::Released)?;
    learned(tx, env, job, object.id)
}

/// A twin has no asset, and no say in how long its origin is kept.
fn keeps(job: &Job, kept: bool) -> Option<bool> {
    job.intent.asset.is_some().then_some(kept)
}

pub fn of(intent: &Intent) -> Result<&Leftover> {
    intent
        .leftover()
        .ok_or_else(|| lookup::lacks(intent, "leftover"))
}

pub fn object(intent: &Intent, id: BackendId) -> Result<Object> {
    Ok(Object {
        site: intent.site.clone(),
        kind: of(intent)?.order.kind(),
        id,
    })
}

/// The replay answered with an id.
fn learned(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, id: BackendId) -> Result<Then> {
    if let Some(found) = &of(&job.intent)?.found {
        if found.id != id {
            delete_duplicate(tx, env, &job.intent, id)?;
        }
        return Ok(Then::Continue);
    }
    let object = object(&job.intent, id)?;
    let again_from = match deletion::again_from(tx, env, &object, of(&job.intent)?.deleted.as_ref())
    {
        Err(Error::Refused(why)) => {
            let why = Text::new(format!("{why}; {}", advice(&job.intent)));
            return park(tx, env, job, why);
        }
        other => other?,
    };
    match claims::for_cleanup(tx, &object, job.intent.id)? {
        Cleanup::Granted => Ok(found(env, job, object.id, again_from)),
        Cleanup::Later => Ok(ask_again(env, job, &object)),
        Cleanup::Never(why) => close(tx, env, job, &format!("nothing was deleted, because {why}")),
    }
}

/// A replay of the intent's create made a second volume or snapshot, which nobody wants.
pub fn delete_duplicate(
    tx: &mut impl Write,
    env: &Env<'_>,
    of: &Intent,
    id: BackendId,
) -> Result<()> {
    let origin = of.leftover().map(|leftover| &leftover.origin);
    let (Some(order), Some(origin)) = (of.work.order(), origin.or(of.operation.as_ref())) else {
        return Err(lookup::lacks(of, "order"));
    };
    let object = Object {
        site: of.site.clone(),
        kind: order.kind(),
        id: id.clone(),
    };
    let leftover = Leftover {
        order: order.clone(),
        origin: origin.clone(),
        since: env.now,
        is_final: false,
        found: Some(Found { id, at: env.now }),
        deleted: None,
    };
    let mut job = Job::new(env, of.site.clone(), Work::Leftover(leftover));
    job.intent.id = IntentId(env.derive_id(&object.key()));
    job.intent.profile = of.profile.clone();
    job.intent.secrets = of.secrets.clone();
    match claims::for_cleanup(tx, &object, job.intent.id)? {
        Cleanup::Granted => job.hand_back(tx, Then::Continue),
        Cleanup::Later | Cleanup::Never(_) => Ok(()),
    }
}

/// The id is claimed, and its delete comes next, though not before `earliest`.
pub fn found(env: &Env<'_>, job: &mut Job, id: BackendId, earliest: Option<Time>) -> Then {
    if let Some(operation) = job.operation() {
        operation.backend_id = Some(id.clone());
    }
    if let Some(leftover) = job.intent.work.as_leftover_mut() {
        leftover.found = Some(Found { id, at: env.now });
    }
    job.next_step();
    job.intent.progress.not_before = earliest;
    wait_for_late_create(env, job);
    Then::Continue
}

/// Where no final leftover may follow, the delete itself waits for a stalled attempt. That can
/// be one that was still under way when the id was claimed.
fn wait_for_late_create(env: &Env<'_>, job: &mut Job) -> Option<Then> {
    let leftover = job.intent.leftover()?;
    let id = &leftover.found.as_ref()?.id;
    let is_last = leftover.is_final || deletion::id_returns(&leftover.order.csi_name, id);
    let Intent { site, progress, .. } = &mut job.intent;
    let stalled_at = progress.stalled_at.take_if(|_| is_last)?;
    progress.not_before = (progress.not_before).max(Some(env.window_end(site, stalled_at)));
    Some(Then::Continue)
}

/// Completes a delete that was first sent no earlier than `from`. A stalled create
/// can land after it, so within the settle window a final leftover takes its place.
pub fn after_delete(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    object: &Object,
    from: Time,
    origin: Option<OperationKey>,
    stall: Option<Stall>,
) -> Result<Then> {
    claims::change(tx, object, ClaimState::Deleted(env.now), |claim| {
        claim.secrets = job.intent.secrets.clone();
    })?;
    job.end(tx, env, Ending::FINISHED)?;
    let Some(origin) = origin else {
        return Ok(Then::Close);
    };
    let stall = stall.map(|stall| (stall.order, env.window_end(&object.site, stall.at)));
    let Some((order, due)) = stall.filter(|(_, due)| *due >= from.min(env.now)) else {
        operations::annotate(
            tx,
            env,
            &origin,
            keeps(job, false),
            format!("{object} was deleted"),
        )?;
        return Ok(Then::Close);
    };
    let text = format!(
        "{object} was deleted; an unanswered attempt could still make it again, so it will be checked at {due}"
    );
    operations::annotate(tx, env, &origin, keeps(job, true), text)?;
    job.intent.work = Work::Leftover(Leftover {
        order,
        origin,
        since: due,
        is_final: true,
        found: None,
        deleted: Some(Found {
            id: object.id.clone(),
            at: env.now,
        }),
    });
    job.intent.progress = Progress {
        next_attempt: NextAttempt::At(due),
        doubt: true,
        ..Progress::default()
    };
    Ok(Then::Continue)
}

/// Keeps a clock that was set while we were down from stretching a window or cutting it short.
pub fn correct_for_clock(env: &Env<'_>, job: &mut Job) {
    let window = env.policy(&job.intent.site).settle_window;
    let clamp = |due: Time| {
        due.max(env.clock_steady_since + window)
            .min(env.now + window)
    };
    let longest = match job.intent.leftover() {
        Some(_) => deletion::memory(env, &job.intent.site),
        None => window,
    };
    let not_before = &mut job.intent.progress.not_before;
    *not_before = not_before.map(|due| clamp(due).max(due.min(env.now + longest)));
    let Some(leftover) = job.intent.work.as_leftover_mut() else {
        return;
    };
    let schedule = &mut job.intent.progress.next_attempt;
    if leftover.is_final && *schedule == NextAttempt::At(leftover.since) {
        leftover.since = clamp(leftover.since);
        *schedule = NextAttempt::At(leftover.since);
    } else {
        leftover.since = leftover.since.min(env.now);
    }
}

/// A plugin refuses a copy that is smaller than its source has since become, even one that it
/// has made. Most answer with an id when given no size, which is all that we want. Says whether
/// that is to be tried next; if it was refused too, an operator's retry starts with the size.
fn drop_size(job: &mut Job) -> bool {
    match &mut job.intent.work {
        Work::Leftover(Leftover {
            order, found: None, ..
        }) if order.kind() == AssetKind::Disk && order.source().is_some() => {
            order.any_size = !order.any_size;
            order.any_size
        }
        _ => false,
    }
}

/// Stops short of a call that could do harm.
fn park(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, why: Text) -> Result<Then> {
    let origin = of(&job.intent)?.origin.clone();
    operations::annotate(
        tx,
        env,
        &origin,
        keeps(job, true),
        format!("clean-up: {why}"),
    )?;
    give_up(tx, env, job, &why)?;
    Ok(job.park(env, why))
}

/// What to do about a leftover that [`park`] has stopped.
fn advice(intent: &Intent) -> String {
    format!(
        "`diskward leftover dismiss {}` ends the clean-up",
        intent.id
    )
}

/// Fails the operation that waits for the leftover, if one does.
fn give_up(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, why: &Text) -> Result<()> {
    let id = job.intent.id;
    if let Some(operation) = job.operation() {
        operation.leftover = Some(id);
    }
    forget_asset(tx, job)?;
    let ending = Ending::failed(format!("{why}; clean-up goes on as leftover {id}"));
    job.end(tx, env, ending)
}

/// A disk destroyed while it was being created keeps its record while the destroy is pending.
fn forget_asset(tx: &mut impl Write, job: &Job) -> Result<()> {
    (job.intent.asset).map_or(Ok(()), |at| tx.delete::<Asset>(&at.id.key()))
}

pub fn close(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, why: &str) -> Result<Then> {
    let origin = of(&job.intent)?.origin.clone();
    operations::annotate(
        tx,
        env,
        &origin,
        keeps(job, false),
        format!("leftover closed: {why}"),
    )?;
    forget_asset(tx, job)?;
    job.end(tx, env, Ending::finished(why))?;
    Ok(Then::Close)
}

/// The id may name a volume that a delete has removed since. Only a new answer can tell.
pub fn ask_again(env: &Env<'_>, job: &mut Job, object: &Object) -> Then {
    job.note(env, format!("{object} is being deleted; asking again"));
    let progress = &mut job.intent.progress;
    progress.doubt = true;
    progress.failures = progress.failures.saturating_add(1);
    job.back_off(env)
}
