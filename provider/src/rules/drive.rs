//! Drives every intent: each call is recorded before it is made, and its verdict after.
//! This file is the order of events; each kind of work supplies the decisions.

use super::{
    Env, adopt, attachment, bring_up, cancel, create, destroy, detach,
    job::{Ending, Job, Then},
    leftover, lookup, members, modify, needs, resize, safety, turns, unmount, users,
    verdict::Verdict,
};
use crate::model::{
    AssetRef, Call, Class, Code, Error, Facts, Failure, Flight, Intent, IntentId, KeyPart, Look,
    Outcome, Pause, Reply, Result, Schedule, Sight, Signal, Step, Text, Time, Work, Write,
};

/// What the loop does next for an intent. Without one, it rests until a signal.
#[derive(Debug)]
pub struct Next {
    /// What the intent works on, for the log.
    pub subject: Option<AssetRef>,
    pub intent: Box<Intent>,
    pub plan: Plan,
}

#[derive(Debug)]
pub enum Plan {
    /// Make this call once the transaction is durable, then [`conclude`] it.
    Call(Flight, Box<Call>),
    /// Ask the kernel, and tell [`looked`]. Looking needs no record.
    Look(Look),
    /// [`begin`] again at this time.
    Sleep(Time),
    /// [`begin`] again when the plugin has room for a call.
    AwaitRoom,
}

/// A failed attempt, judged.
pub struct Setback {
    pub step: Step,
    pub class: Class,
    pub verdict: Verdict,
    pub error: Text,
    /// If the plugin itself gave one.
    pub code: Option<Code>,
}

/// Decides an intent's next move. The caller must have no call under way for it.
pub fn begin(tx: &mut impl Write, env: &Env<'_>, id: IntentId) -> Result<Option<Next>> {
    resume(tx, env, id, None)
}

/// As [`begin`], with the answer to a [`Plan::Look`]. It counts only in this transaction, and
/// only if the same question is still open.
pub fn looked(
    tx: &mut impl Write,
    env: &Env<'_>,
    id: IntentId,
    sight: &Sight,
) -> Result<Option<Next>> {
    resume(tx, env, id, Some(sight))
}

fn resume(
    tx: &mut impl Write,
    env: &Env<'_>,
    id: IntentId,
    sight: Option<&Sight>,
) -> Result<Option<Next>> {
    members::check(tx, env)?;
    let Some(intent) = tx.get::<Intent>(&id.key())? else {
        return Ok(None);
    };
    let mut job = Job::load(tx, intent)?;
    let inherited = match &job.intent.owner {
        Some(owner) if owner != env.me => {
            if !is_mine(env, &job.intent) || members::is_live(tx, owner)? {
                return Ok(None);
            }
            if owner.member != env.me.member {
                tx.signal(Signal::TakenOver(id, owner.member.clone()));
            }
            inherit(env, &mut job);
            true
        }
        Some(_) | None => false,
    };
    let Some(flight) = job.intent.progress.flight else {
        return advance_seeing(tx, env, job, inherited, sight.filter(|_| !inherited));
    };
    let lost = Text::new("the sidecar stopped while the call was under way");
    land(
        tx,
        env,
        job,
        flight.step,
        Err(Failure::Transport(Code::Unknown, lost)),
    )
}

/// Records how a call ended, and decides the next move. Safe to repeat if the commit is in doubt.
pub fn conclude(
    tx: &mut impl Write,
    env: &Env<'_>,
    id: IntentId,
    flight: Flight,
    outcome: Outcome,
) -> Result<Option<Next>> {
    members::check(tx, env)?;
    match tx.get::<Intent>(&id.key())? {
        Some(intent)
            if intent.owner.as_ref() == Some(env.me) && intent.progress.flight == Some(flight) =>
        {
            let job = Job::load(tx, intent)?;
            land(tx, env, job, flight.step, outcome)
        }
        Some(_) => begin(tx, env, id),
        None => Ok(None),
    }
}

fn is_mine(env: &Env<'_>, intent: &Intent) -> bool {
    match &intent.pinned_to {
        Some(member) => *member == env.me.member,
        None => env.host.proposes_me(intent),
    }
}

/// Takes over from a process that died. Whatever it left unfinished is in doubt:
/// even with no call on record, the ledger could be a restored copy.
fn inherit(env: &Env<'_>, job: &mut Job) {
    let previous = job.intent.owner.replace(env.me.clone());
    match previous.filter(|previous| previous.member != env.me.member) {
        Some(previous) => job.note(
            env,
            format!("taken over by {} from {}", env.me.member, previous.member),
        ),
        None => job.note(env, "resumed after a restart"),
    }
    let creating = match &job.intent.work {
        Work::Create(_) => true,
        // A final leftover waits out only a call that it is known to have made.
        Work::Settle(leftover) => leftover.found.is_none() && !leftover.is_final,
        _ => false,
    };
    if let Work::Mount(mount) = &mut job.intent.work {
        (mount.looked, mount.published) = (false, false);
    }
    let progress = &mut job.intent.progress;
    progress.doubt = true;
    if creating {
        progress.stalled_at = Some(env.now);
    }
    // The clock may have been set since these were stored.
    progress.failing_since = progress.failing_since.map(|time| env.now.min(time));
    progress.patience_from = progress.patience_from.map(|time| env.at_the_latest(time));
    job.intent.created_at = env.now.min(job.intent.created_at);
    leftover::redate(env, job);
}

fn land(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut job: Job,
    step: Step,
    outcome: Outcome,
) -> Result<Option<Next>> {
    let sent_at = job
        .intent
        .progress
        .flight
        .take()
        .map_or(env.now, |flight| flight.since);
    let is_retry = job.intent.progress.failures > 0;
    if let Some(operation) = job.operation() {
        operation.attempts = operation.attempts_with_call(is_retry);
    }
    turns::release(tx, &job.intent)?;
    let then = match outcome {
        Ok(reply) => succeeded(tx, env, &mut job, step, sent_at, reply)?,
        Err(failure) => failed(tx, env, &mut job, step, &failure)?,
    };
    match then {
        Then::Continue => advance(tx, env, job, true),
        Then::Close => job.write(tx, then).map(|_| None),
    }
}

fn succeeded(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    step: Step,
    sent_at: Time,
    reply: Reply,
) -> Result<Then> {
    job.note(env, format!("{}: OK", step.method()));
    if let (Reply::Done(Some(warning)), Some(operation)) = (&reply, job.operation()) {
        operation.note(env.now, warning.as_str());
        operation.message = Some(warning.clone());
    }
    match (step, reply) {
        (Step::Create(_), Reply::Exists(made)) if job.intent.leftover().is_some() => {
            leftover::learned(tx, env, job, made.id)
        }
        (Step::Create(_), Reply::Exists(made)) => create::made(tx, env, job, sent_at, made),
        (Step::Validate, Reply::Exists(found)) => adopt::confirmed(tx, env, job, found),
        (Step::Delete(_), _) if job.intent.leftover().is_some() => leftover::deleted(tx, env, job),
        (Step::Delete(_), _) => destroy::deleted(tx, env, job),
        (Step::Attach | Step::Stage | Step::Publish(_), reply) => {
            bring_up::raised(tx, job, step, reply)
        }
        (Step::Unpublish(_) | Step::Unstage | Step::Detach, _) => match job.intent.work {
            _ if job.intent.loose_attachment().is_some() => {
                Ok(attachment::undone(env, job, sent_at))
            }
            Work::Detach { .. } | Work::Evict(_) => detach::lowered(tx, env, job, step),
            _ => unmount::lowered(tx, env, job, step),
        },
        (
            Step::Expand | Step::NodeExpand,
            Reply::Expanded {
                size,
                node_expansion_required,
            },
        ) => resize::expanded(tx, env, job, step, size, node_expansion_required),
        (Step::Modify, _) => modify::modified(tx, env, job),
        (Step::Create(_) | Step::Validate | Step::Expand | Step::NodeExpand, _) => failed(
            tx,
            env,
            job,
            step,
            &Failure::Unusable(Text::new("the reply does not fit the call")),
        ),
    }
}

fn failed(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    step: Step,
    failure: &Failure,
) -> Result<Then> {
    let setback = judge(env, job, step, failure);
    bring_up::note_failure(tx, env, job, &setback)?;
    if step == Step::NodeExpand
        && let Some(then) = resize::node_failed(tx, env, job, &setback)?
    {
        return Ok(then);
    }
    match &job.intent.work {
        _ if job.intent.loose_attachment().is_some() => {
            Ok(attachment::set_back(env, job, &setback))
        }
        Work::Settle(_) => leftover::set_back(tx, env, job, &setback),
        Work::Unmount { .. } => unmount::set_back(tx, env, job, &setback),
        Work::Detach { .. } | Work::Evict(_) => detach::set_back(tx, env, job, &setback),
        Work::Mount(_) => bring_up::set_back(tx, env, job, &setback),
        // A delete in doubt cannot be called off: the volume may be gone.
        Work::Delete(_) if setback.verdict != Verdict::Fail => Ok(job.persist(env, setback.class)),
        Work::Create(_)
        | Work::Delete(_)
        | Work::Adopt { .. }
        | Work::Expand { .. }
        | Work::Modify { .. } => {
            if setback.verdict == Verdict::Retry {
                return Ok(job.back_off(env));
            }
            if setback.verdict == Verdict::Park {
                job.intent.progress.schedule = Schedule::Parked;
            }
            cancel::withdraw(tx, env, job, Ending::failed(setback.error.as_str()))
        }
    }
}

/// Enters a failure in the job's progress and history.
fn judge(env: &Env<'_>, job: &mut Job, step: Step, failure: &Failure) -> Setback {
    let class = Class::of(step, failure);
    let error = Text::new(format!("{}: {failure}", step.method()));
    if let Some(operation) = job.operation() {
        operation.note(env.now, error.as_str());
        operation.first_error.get_or_insert_with(|| error.clone());
        operation.last_error = Some(error.clone());
    }
    let patience = env.policy(&job.intent.site).give_up_after;
    let progress = &mut job.intent.progress;
    progress.failures = progress.failures.saturating_add(1);
    progress.failing_since.get_or_insert(env.now);
    progress.last_error = Some(error.clone());
    if class.raises_doubt() {
        progress.doubt = true;
        if matches!(step, Step::Create(_)) {
            progress.stalled_at = Some(env.now);
        }
    }
    if class.tries_patience() {
        progress.patience_from.get_or_insert(env.now);
    }
    let out_of_patience = progress
        .patience_from
        .is_some_and(|from| env.now >= from + patience);
    // A validation changes nothing, so doubt about an earlier one is no reason to go on.
    let doubt = progress.doubt && step != Step::Validate;
    Setback {
        step,
        class,
        verdict: class.verdict(doubt, out_of_patience),
        error,
        code: match failure {
            Failure::Plugin(code, _) => Some(*code),
            _ => None,
        },
    }
}

/// Takes the job as far as it can go without the plugin, and writes it if it has changed.
pub fn advance(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: Job,
    changed: bool,
) -> Result<Option<Next>> {
    advance_seeing(tx, env, job, changed, None)
}

fn advance_seeing(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut job: Job,
    mut changed: bool,
    mut sight: Option<&Sight>,
) -> Result<Option<Next>> {
    let plan = loop {
        // Asked each time, since an expansion goes from node to node.
        let owner = is_mine(env, &job.intent).then(|| env.me.clone());
        changed |= job.intent.owner != owner;
        job.intent.owner = owner;
        if job.intent.owner.is_none() {
            return if changed { offer(tx, job) } else { Ok(None) };
        }
        match decide(tx, env, &mut job, &mut sight)? {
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
        intent: Box::new(intent),
        plan,
    }))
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

enum Decision {
    /// The job changed without a call; decide again.
    Moved(Then),
    /// It waits for its lane, its plugin or an operator, and will be signalled.
    Rest,
    Plan(Plan),
}

fn decide(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    sight: &mut Option<&Sight>,
) -> Result<Decision> {
    if lookup::lane_head(tx, &job.intent)?.is_some()
        || detach::eviction_ahead(tx, &env.me.member, &job.intent)?.is_some()
    {
        return Ok(Decision::Rest);
    }
    if let Some(then) = without_call(tx, env, job)? {
        return Ok(Decision::Moved(then));
    }
    match job.intent.progress.not_before {
        Some(until) if until > env.now => return Ok(Decision::Plan(Plan::Sleep(until))),
        Some(_) => {
            job.intent.progress.not_before = None;
            return Ok(Decision::Moved(Then::Continue));
        }
        None => {}
    }
    let latest = env.now + job.longest_wait(env);
    match job.intent.progress.schedule {
        Schedule::Parked => return Ok(Decision::Rest),
        Schedule::At(due) if due > latest => {
            job.intent.progress.schedule = Schedule::At(latest);
            return Ok(Decision::Moved(Then::Continue));
        }
        Schedule::At(due) if due > env.now => return Ok(Decision::Plan(Plan::Sleep(due))),
        Schedule::At(_) | Schedule::Now => {}
    }

    // A path that is sound needs no plugin.
    if let Some(look) = bring_up::look_due(tx, &job.intent)? {
        return Ok(match sight.take_if(|sight| sight.of == look) {
            Some(sight) => Decision::Moved(bring_up::looked(tx, env, job, sight)?),
            None => Decision::Plan(Plan::Look(look)),
        });
    }

    let plugin = job.intent.site.plugin.clone();
    let paused = tx.get::<Pause>(&job.intent.site.key())?.is_some();
    let Some(facts) = env.host.facts(&plugin).filter(|_| !paused) else {
        return Ok(unmount::skip_if_forced(tx, env, job)?.map_or(Decision::Rest, Decision::Moved));
    };
    if bring_up::follow_plugin(tx, env, job, &facts)? {
        return Ok(Decision::Moved(Then::Continue));
    }
    if let Some(again) = turns::wait(tx, env, &job.intent)? {
        return Ok(Decision::Plan(Plan::Sleep(again)));
    }
    if let Some(look) = users::look_due(tx, &job.intent, &facts)? {
        let Some(sight) = sight.take_if(|sight| sight.of == look) else {
            return Ok(Decision::Plan(Plan::Look(look)));
        };
        if let Some(then) = users::heed(tx, env, job, sight)? {
            return Ok(Decision::Moved(then));
        }
    }
    if !env.host.admit(&plugin) {
        return Ok(Decision::Plan(Plan::AwaitRoom));
    }
    match next_call(tx, env, job, &facts) {
        Ok(Some((step, call))) => {
            let flight = Flight {
                step,
                since: env.now,
            };
            turns::take(tx, &job.intent)?;
            job.intent.progress.flight = Some(flight);
            job.intent.progress.waits_for = None;
            job.intent.progress.schedule = Schedule::Now;
            Ok(Decision::Plan(Plan::Call(flight, Box::new(call))))
        }
        Ok(None) => Ok(Decision::Rest),
        Err(Error::Refused(refusal)) => refused(tx, env, job, refusal.message).map(Decision::Moved),
        Err(error) => Err(error),
    }
}

/// We will not make the next call. Work that cannot be called off waits for an operator.
fn refused(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, why: Text) -> Result<Then> {
    match &job.intent.work {
        Work::Settle(_) => leftover::park(tx, env, job, why),
        // Its record stays until the operator forgets it, since the volume may be gone.
        Work::Delete(_) if job.intent.asset.is_some() && job.may_have_taken_effect(tx)? => {
            Ok(job.park(env, why))
        }
        // A repair has no operation to fail, and its holder still needs the disk.
        Work::Mount(_) if job.intent.operation.is_none() => Ok(job.park(env, why)),
        _ => cancel::withdraw(tx, env, job, Ending::failed(why.as_str())),
    }
}

/// Ends or changes work that turns out to need no further call.
fn without_call(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<Option<Then>> {
    match &job.intent.work {
        Work::Create(_) | Work::Delete(_) => Ok(None),
        Work::Evict(eviction) if eviction.is_loose => attachment::close_if_moot(tx, env, job),
        Work::Detach { .. } | Work::Evict(_) => detach::without_call(tx, env, job),
        Work::Adopt { .. } | Work::Modify { .. } | Work::Expand { .. }
            if job.intent.operation.is_none() =>
        {
            Ok(Some(Then::Close))
        }
        Work::Adopt { .. } | Work::Modify { .. } => Ok(None),
        Work::Expand { .. } => resize::deferred(tx, env, job),
        Work::Settle(leftover) if leftover.found.is_some() => Ok(leftover::outwait_stall(env, job)),
        Work::Settle(_) => leftover::close_if_certain(tx, env, job),
        Work::Mount(_) => bring_up::finish_if_up(tx, env, job),
        Work::Unmount { .. } => unmount::finish_if_down(tx, env, job),
    }
}

/// `None` waits for the plugin to change; a refusal fails the operation.
fn next_call(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    facts: &Facts,
) -> Result<Option<(Step, Call)>> {
    // A request accepted before the plugin was ever seen has not been checked against it.
    if job
        .operation()
        .is_some_and(|operation| operation.attempts == 0)
        && !job.intent.progress.doubt
    {
        needs::check(tx, &job.intent, &facts.capabilities, facts.node.as_ref())?;
    }
    create::prepare(tx, env, job, facts)?;
    safety::check(tx, env, facts.quirks(), &job.intent)?;
    Ok(Some(match &mut job.intent.work {
        Work::Create(order) => create::call(order, facts),
        Work::Settle(leftover) => leftover::call(leftover, facts),
        Work::Delete(deletion) => destroy::call(deletion.object.kind, &deletion.object.id),
        Work::Adopt { volume_id } => {
            let id = volume_id.clone();
            adopt::call(env, &lookup::asset_of(tx, &job.intent)?, id)
        }
        Work::Mount(_) => return bring_up::call(tx, &job.intent, facts),
        Work::Unmount { .. } => return unmount::call(tx, &job.intent, facts),
        Work::Detach { .. } | Work::Evict(_) => return detach::call(tx, &job.intent, facts),
        Work::Expand { size, on } => {
            let (size, on) = (*size, *on);
            resize::expand_call(tx, env, &job.intent, facts, size, on)?
        }
        Work::Modify { parameters } => {
            let parameters = parameters.clone();
            let id = lookup::volume_of(&job.intent, &lookup::asset_of(tx, &job.intent)?)?.id;
            (Step::Modify, Call::Modify { id, parameters })
        }
    }))
}
