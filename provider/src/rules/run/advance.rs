//! Deciding an intent's next move, and recording a call before it is made.

use super::kinds;
use crate::{
    model::{
        AssetRef, Error, Flight, Intent, KeyPart, MountReport, NextAttempt, Noted, Pause, Read,
        Result, Signal, Write,
    },
    rules::core::{
        Abilities, Cx, Decision, Env, Job, Kind, Plan, Seen, Then, lookup, queue, turns,
    },
};

/// What the loop does next for an intent. Without one, it rests until a signal.
#[derive(Debug)]
pub struct Next {
    /// What the intent works on, for the log.
    pub subject: Option<AssetRef>,
    /// If the plan mounts or inspects. It spares the engine a read while the note is current.
    pub noted: Option<Box<Noted>>,
    pub intent: Box<Intent>,
    pub plan: Plan,
}

/// Takes the job as far as it can go without the plugin, and writes it if it has changed.
/// `report` counts only in this transaction, and only if the same question is still open.
pub fn advance(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut job: Job,
    mut changed: bool,
    report: Option<&MountReport>,
) -> Result<Option<Next>> {
    let site = &job.intent.site;
    let is_paused = tx.get::<Pause>(&site.key())?.is_some();
    let facts = env.host.facts(&site.plugin).filter(|_| !is_paused);
    let mut seen = Seen {
        facts: facts.as_deref(),
        report,
    };
    let plan = loop {
        // Asked each time, since an expansion goes from node to node.
        let owner = is_mine(env, &job.intent).then(|| env.me.clone());
        changed |= job.intent.owner != owner;
        job.intent.owner = owner;
        if job.intent.owner.is_none() {
            return if changed { offer(tx, job) } else { Ok(None) };
        }
        match decide(&mut Cx::new(tx, env, &mut job), &mut seen)? {
            Decision::Moved(Then::Continue) => changed = true,
            Decision::Moved(Then::Close) => return job.write(tx, Then::Close).map(|_| None),
            Decision::Rest => break None,
            Decision::Plan(plan) => break Some(plan),
        }
    };
    let intent = if changed || matches!(plan, Some(Plan::Call(..))) {
        job.write(tx, Then::Continue)?
    } else {
        Some(job.intent)
    };
    Ok(intent.zip(plan).map(|(intent, plan)| Next {
        subject: lookup::subject(tx, &intent),
        noted: noted(tx, env, &intent, &plan),
        intent: Box::new(intent),
        plan,
    }))
}

/// A damaged record is reported when the engine reads it for itself.
fn noted(tx: &impl Read, env: &Env<'_>, intent: &Intent, plan: &Plan) -> Option<Box<Noted>> {
    let is_needed = match plan {
        Plan::Call(_, call) => call.mounts_in().is_some(),
        Plan::Inspect(_) => true,
        Plan::Sleep(_) | Plan::AwaitPermit => false,
    };
    let disk = intent.asset.filter(|_| is_needed)?;
    lookup::noted(tx, disk.id, &env.me.member)
        .ok()?
        .map(Box::new)
}

pub fn is_mine(env: &Env<'_>, intent: &Intent) -> bool {
    match &intent.pinned_to {
        Some(member) => *member == env.me.member,
        None => env.host.proposes_me(intent),
    }
}

/// Leaves the job to another member.
fn offer(tx: &mut impl Write, job: Job) -> Result<Option<Next>> {
    let intent = &job.intent;
    tx.signal(match intent.pinned_to {
        Some(_) => Signal::Intent(intent.id),
        None => Signal::Offered(intent.site.plugin.clone(), intent.id),
    });
    job.write(tx, Then::Continue).map(|_| None)
}

fn decide(cx: &mut Cx<'_, impl Write>, seen: &mut Seen<'_>) -> Result<Decision> {
    if queue::ahead(cx.tx, &cx.job.intent)?.is_some()
        || queue::eviction_ahead(cx.tx, &cx.env.me.member, &cx.job.intent)?.is_some()
    {
        return Ok(Decision::Rest);
    }
    let work = cx.job.intent.work.clone();
    let kind = kinds::of(&work);
    if let Some(then) = kind.without_call(cx)? {
        return Ok(Decision::Moved(then));
    }
    match cx.job.intent.progress.not_before {
        Some(until) if until > cx.env.now => return Ok(Decision::Plan(Plan::Sleep(until))),
        Some(_) => {
            cx.job.intent.progress.not_before = None;
            return Ok(Decision::Moved(Then::Continue));
        }
        None => {}
    }
    let latest = cx.env.now + cx.job.longest_wait(cx.env);
    match cx.job.intent.progress.next_attempt {
        NextAttempt::Parked => return Ok(Decision::Rest),
        NextAttempt::At(due) if due > latest => {
            cx.job.intent.progress.next_attempt = NextAttempt::At(latest);
            return Ok(Decision::Moved(Then::Continue));
        }
        NextAttempt::At(due) if due > cx.env.now => return Ok(Decision::Plan(Plan::Sleep(due))),
        NextAttempt::At(_) | NextAttempt::Now => {}
    }

    match attempt(kind, cx, seen) {
        Err(Error::Refused(why)) => kind.refused(cx, why.message).map(Decision::Moved),
        decided => decided,
    }
}

/// An attempt is due. If nothing stands in its way, this records its call as in flight.
fn attempt<T: Write>(
    kind: &dyn Kind<T>,
    cx: &mut Cx<'_, T>,
    seen: &mut Seen<'_>,
) -> Result<Decision> {
    if let Some(decision) = kind.prepare(cx, seen)? {
        return Ok(decision);
    }
    let Some(facts) = seen.facts else {
        return Ok(Decision::Rest);
    };
    if let Some(again) = turns::wait(cx.tx, cx.env, &cx.job.intent)? {
        return Ok(Decision::Plan(Plan::Sleep(again)));
    }
    if let Some(decision) = kind.check_users(cx, seen)? {
        return Ok(decision);
    }
    if !cx.env.host.admit(&cx.job.intent.site.plugin) {
        return Ok(Decision::Plan(Plan::AwaitPermit));
    }
    // A request accepted before the plugin was ever seen has not been checked against it.
    if cx.job.operation().is_some_and(|it| it.attempts == 0) && !cx.job.intent.progress.doubt {
        let intent = &cx.job.intent;
        kind.check_plugin(cx.tx, intent, &Abilities::of(&intent.site, facts))?;
    }
    kind.check_safety(cx.tx, cx.env, &cx.job.intent, facts.quirks())?;
    let Some((step, call)) = kind.call(cx, facts)? else {
        return Ok(Decision::Rest);
    };
    turns::take(cx.tx, &cx.job.intent)?;
    let (progress, since) = (&mut cx.job.intent.progress, cx.env.now);
    let flight = Flight { step, since };
    (progress.flight, progress.waits_for) = (Some(flight), None);
    progress.next_attempt = NextAttempt::Now;
    Ok(Decision::Plan(Plan::Call(flight, Box::new(call))))
}
