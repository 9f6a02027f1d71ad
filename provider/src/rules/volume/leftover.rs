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
        Cleanup, Cx, Ending, Env, FailedCall, Job, Kind, Success, Then, Verdict, claims, lookup,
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
    fn without_call(&self, cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        if self.found.is_some() {
            return Ok(wait_for_late_create(cx));
        }
        if !cx.job.intent.progress.doubt {
            return close(cx, "no attempt had made anything").map(Some);
        }
        let Some(quirks) = lookup::quirks(cx.tx, cx.env, &cx.job.intent.site)? else {
            return Ok(None);
        };
        let Some(object) = directories::taken_over(cx.tx, quirks, &cx.job.intent)? else {
            return Ok(None);
        };
        let why = format!("nothing was deleted, because an operator has taken over {object}");
        close(cx, &why).map(Some)
    }

    fn call(&self, cx: &mut Cx<'_, T>, facts: &Facts) -> Result<Option<(Step, Call)>> {
        if let Some(found) = &self.found {
            return deletion::call(cx.tx, &object(&cx.job.intent, found.id.clone())?).map(Some);
        }
        Ok((cx.job.intent.work.as_leftover_mut()).map(|it| order::call(&mut it.order, facts)))
    }

    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then> {
        if let Step::Create(_) = success.step {
            let made = success.description(&cx.job.intent)?;
            claims::set_members(
                cx.tx,
                &object(&cx.job.intent, made.id.clone())?,
                made.member_ids(),
            )?;
            return learned(cx, made.id);
        }
        let (order, origin) = (self.order.clone(), self.origin.clone());
        let found = self.found.clone();
        let found = found.ok_or_else(|| lookup::lacks(&cx.job.intent, "id to delete"))?;
        // A final leftover is the last, so the cycle ends even if every call misses its deadline.
        let stalled_at = cx.job.intent.progress.stalled_at.filter(|_| !self.is_final);
        let stall = stalled_at.map(|at| Stall { order, at });
        let object = object(&cx.job.intent, found.id)?;
        forget_asset(cx.tx, cx.job)?;
        after_delete(cx, &object, found.at, Some(origin), stall)
    }

    fn failed(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        let note = format!("clean-up: {}", failure.error);
        note_origin(cx, &self.origin, true, note)?;
        if failure.class == Class::Invalid && drop_size(cx.job) {
            return Ok(cx.back_off());
        }
        let then = cx.persist(failure.class);
        if cx.env.now >= cx.env.at_the_latest(self.since) + cx.policy().park_after {
            cx.job.intent.progress.next_attempt = NextAttempt::Parked;
        }
        let stuck = match (self.found.is_none(), failure.verdict) {
            (true, Verdict::Fail) => false,
            (true, Verdict::GiveUp) => true,
            _ => cx.job.intent.progress.next_attempt == NextAttempt::Parked,
        };
        if stuck {
            give_up(cx, &failure.error)?;
        }
        Ok(then)
    }

    fn cancel(&self, cx: &mut Cx<'_, T>, _: Ending) -> Result<Then> {
        cx.job
            .refuse_cancel("the clean-up must finish once it has begun")
    }

    fn refused(&self, cx: &mut Cx<'_, T>, why: Text) -> Result<Then> {
        park(cx, why)
    }

    fn inherit(&self, cx: &mut Cx<'_, T>) {
        // A final leftover waits out only a call that it is known to have made.
        if self.found.is_none() && !self.is_final {
            cx.job.intent.progress.stalled_at = Some(cx.env.now);
        }
        correct_for_clock(cx);
    }
}

/// Turns a create into a leftover and ends its operation, in one transaction.
pub fn open(cx: &mut Cx<'_, impl Write>, asset: &Asset, ending: Ending) -> Result<Then> {
    let id = cx.job.intent.id;
    let order = cx.job.intent.work.order().cloned();
    let order = order.ok_or_else(|| lookup::lacks(&cx.job.intent, "order"))?;
    let name = order.csi_name.clone();
    let origin = asset.created_by.clone();
    cx.job.intent.work = Work::Leftover(Leftover::new(order, origin, cx.env.now));

    let mut parked =
        cx.job.intent.progress.next_attempt == NextAttempt::Parked && asset.backend_id.is_none();
    if parked && drop_size(cx.job) {
        (parked, cx.job.intent.progress.next_attempt) = (false, NextAttempt::Now);
    }
    if let Some(operation) = cx.job.operation() {
        operation.leftover = Some(id);
    }
    let noun = asset.at.kind.backend_noun();
    let mut more =
        format!("a {noun} named {name} may exist, and clean-up goes on as leftover {id}");
    if parked {
        more += ", which is parked for an operator";
    }
    let ending = ending.and(more);
    cx.end(ending)?;

    let Some(object) = asset.object() else {
        return Ok(Then::Continue);
    };
    claims::set(cx.tx, &object, ClaimState::Released)?;
    learned(cx, object.id)
}

/// Adds to the history of the create. A duplicate has no asset, and no say in how long that is kept.
fn note_origin(
    cx: &mut Cx<'_, impl Write>,
    origin: &OperationKey,
    kept: bool,
    text: String,
) -> Result<()> {
    let kept = cx.job.intent.asset.is_some().then_some(kept);
    operations::annotate(cx.tx, cx.env, origin, kept, text)
}

pub fn of(intent: &Intent) -> Result<&Leftover> {
    intent
        .leftover()
        .ok_or_else(|| lookup::lacks(intent, "leftover"))
}

pub fn object(intent: &Intent, id: BackendId) -> Result<Object> {
    Ok(Object::new(&intent.site, of(intent)?.order.kind(), id))
}

/// The replay answered with an id.
fn learned(cx: &mut Cx<'_, impl Write>, id: BackendId) -> Result<Then> {
    if let Some(found) = &of(&cx.job.intent)?.found {
        if found.id != id {
            delete_duplicate(cx.tx, cx.env, &cx.job.intent, id)?;
        }
        return Ok(Then::Continue);
    }
    let object = object(&cx.job.intent, id)?;
    let again_from =
        match deletion::again_from(cx.tx, cx.env, &object, of(&cx.job.intent)?.deleted.as_ref()) {
            Err(Error::Refused(why)) => {
                let why = Text::new(format!("{why}; {}", advice(&cx.job.intent)));
                return park(cx, why);
            }
            other => other?,
        };
    match claims::for_cleanup(cx.tx, &object, cx.job.intent.id)? {
        Cleanup::Granted => Ok(found(cx, object.id, again_from)),
        Cleanup::Later => Ok(ask_again(cx, &object)),
        // Other work waits for a call only while its intent is there. The answer leads back here.
        Cleanup::Never(_) if cx.job.intent.progress.flight.is_some() => Ok(Then::Continue),
        Cleanup::Never(why) => close(cx, &format!("nothing was deleted, because {why}")),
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
    let object = Object::new(&of.site, order.kind(), id.clone());
    let leftover = Leftover {
        found: Some(Found { id, at: env.now }),
        ..Leftover::new(order.clone(), origin.clone(), env.now)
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
pub fn found(cx: &mut Cx<'_, impl Write>, id: BackendId, earliest: Option<Time>) -> Then {
    if let Some(operation) = cx.job.operation() {
        operation.backend_id = Some(id.clone());
    }
    if let Some(leftover) = cx.job.intent.work.as_leftover_mut() {
        leftover.found = Some(Found { id, at: cx.env.now });
    }
    cx.job.next_step();
    cx.job.intent.progress.not_before = earliest;
    wait_for_late_create(cx);
    Then::Continue
}

/// Where no final leftover may follow, the delete itself waits for a stalled attempt. That can
/// be one that was still under way when the id was claimed.
fn wait_for_late_create(cx: &mut Cx<'_, impl Write>) -> Option<Then> {
    let leftover = cx.job.intent.leftover()?;
    let id = &leftover.found.as_ref()?.id;
    let is_last = leftover.is_final || deletion::id_returns(&leftover.order.csi_name, id);
    let Intent { site, progress, .. } = &mut cx.job.intent;
    let stalled_at = progress.stalled_at.take_if(|_| is_last)?;
    progress.not_before = (progress.not_before).max(Some(cx.env.window_end(site, stalled_at)));
    Some(Then::Continue)
}

/// Completes a delete that was first sent no earlier than `from`. A stalled create
/// can land after it, so within the settle window a final leftover takes its place.
pub fn after_delete(
    cx: &mut Cx<'_, impl Write>,
    object: &Object,
    from: Time,
    origin: Option<OperationKey>,
    stall: Option<Stall>,
) -> Result<Then> {
    claims::change(cx.tx, object, ClaimState::Deleted(cx.env.now), |claim| {
        claim.secrets = cx.job.intent.secrets.clone();
    })?;
    cx.end(Ending::FINISHED)?;
    let Some(origin) = origin else {
        return Ok(Then::Close);
    };
    let stall = stall.map(|stall| (stall.order, cx.env.window_end(&object.site, stall.at)));
    let Some((order, due)) = stall.filter(|(_, due)| *due >= from.min(cx.env.now)) else {
        note_origin(cx, &origin, false, format!("{object} was deleted"))?;
        return Ok(Then::Close);
    };
    let text = format!(
        "{object} was deleted; an unanswered attempt could still make it again, so it will be checked at {due}"
    );
    note_origin(cx, &origin, true, text)?;
    cx.job.intent.work = Work::Leftover(Leftover {
        is_final: true,
        deleted: Some(Found {
            id: object.id.clone(),
            at: cx.env.now,
        }),
        ..Leftover::new(order, origin, due)
    });
    cx.job.intent.progress = Progress {
        next_attempt: NextAttempt::At(due),
        doubt: true,
        ..Progress::default()
    };
    Ok(Then::Continue)
}

/// Keeps a clock that was set while we were down from stretching a window or cutting it short.
pub fn correct_for_clock(cx: &mut Cx<'_, impl Write>) {
    let window = cx.policy().settle_window;
    let clamp = |due: Time| {
        due.max(cx.env.clock_steady_since + window)
            .min(cx.env.now + window)
    };
    let longest = match cx.job.intent.leftover() {
        Some(_) => deletion::memory(cx.env, &cx.job.intent.site),
        None => window,
    };
    let not_before = &mut cx.job.intent.progress.not_before;
    *not_before = not_before.map(|due| clamp(due).max(due.min(cx.env.now + longest)));
    let Some(leftover) = cx.job.intent.work.as_leftover_mut() else {
        return;
    };
    if let Some(found) = &mut leftover.found {
        found.at = found.at.min(cx.env.now);
    }
    let next_attempt = &mut cx.job.intent.progress.next_attempt;
    if leftover.is_final && *next_attempt == NextAttempt::At(leftover.since) {
        leftover.since = clamp(leftover.since);
        *next_attempt = NextAttempt::At(leftover.since);
    } else {
        leftover.since = leftover.since.min(cx.env.now);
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
fn park(cx: &mut Cx<'_, impl Write>, why: Text) -> Result<Then> {
    let origin = of(&cx.job.intent)?.origin.clone();
    note_origin(cx, &origin, true, format!("clean-up: {why}"))?;
    give_up(cx, &why)?;
    Ok(cx.park(why))
}

/// What to do about a leftover that [`park`] has stopped.
fn advice(intent: &Intent) -> String {
    format!(
        "`diskward leftover dismiss {}` ends the clean-up",
        intent.id
    )
}

/// Fails the operation that waits for the leftover, if one does.
fn give_up(cx: &mut Cx<'_, impl Write>, why: &Text) -> Result<()> {
    let id = cx.job.intent.id;
    if let Some(operation) = cx.job.operation() {
        operation.leftover = Some(id);
    }
    forget_asset(cx.tx, cx.job)?;
    let ending = Ending::failed(format!("{why}; clean-up goes on as leftover {id}"));
    cx.end(ending)
}

/// A disk destroyed while it was being created keeps its record while the destroy is pending.
fn forget_asset(tx: &mut impl Write, job: &Job) -> Result<()> {
    (job.intent.asset).map_or(Ok(()), |at| tx.delete::<Asset>(&at.id.key()))
}

pub fn close(cx: &mut Cx<'_, impl Write>, why: &str) -> Result<Then> {
    let origin = of(&cx.job.intent)?.origin.clone();
    note_origin(cx, &origin, false, format!("leftover closed: {why}"))?;
    forget_asset(cx.tx, cx.job)?;
    cx.close(Ending::finished(why))
}

/// The id may name a volume that a delete has removed since. Only a new answer can tell.
pub fn ask_again(cx: &mut Cx<'_, impl Write>, object: &Object) -> Then {
    cx.note(format!("{object} is being deleted; asking again"));
    let progress = &mut cx.job.intent.progress;
    progress.doubt = true;
    progress.failures = progress.failures.saturating_add(1);
    cx.back_off()
}
