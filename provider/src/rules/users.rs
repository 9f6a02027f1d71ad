//! No step is undone while anything on the node uses the disk.

use std::time::Duration;

use super::{
    Env, bring_up,
    job::{Job, Then},
    lookup, mount, roster, unmount,
};
use crate::model::{
    Capability, Condition, Facts, Flaw, Intent, Look, Mark, MemberState, Part, Publication, Read,
    Record, Result, Schedule, Sight, Signal, Step, Text, Work, Write,
};

/// Nothing tells us when a user leaves, so we look again: soon at first, and then less often.
const LOOKS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];

/// The look that must come just before the intent's next call, if that undoes a step here.
pub fn look_due(tx: &impl Read, intent: &Intent, facts: &Facts) -> Result<Option<Look>> {
    let next = match &intent.work {
        Work::Mount(_) => bring_up::next(tx, intent, facts)?,
        Work::Unmount { .. } => unmount::next(tx, intent)?,
        Work::Evict(eviction) if !eviction.is_loose => {
            unmount::next_step(&eviction.publication).map(|it| (eviction.publication.clone(), it))
        }
        _ => None,
    };
    let undoes = |step: &Step| matches!(step, Step::Unpublish(_) | Step::Unstage | Step::Detach);
    Ok(next.and_then(|(publication, step)| undoes(&step).then(|| publication.look(Some(step)))))
}

/// `None` lets the call go.
pub fn heed(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    sight: &Sight,
) -> Result<Option<Then>> {
    let Some(step) = sight.of.before else {
        return Ok(None);
    };
    let stands = |part| sight.parts.get(&part).is_some_and(|it| it.stands());
    let publication = mount::publication(tx, &job.intent)?;
    // Whatever the plugin answered, the kernel has a staging that must go first.
    if step == Step::Detach
        && stands(Part::Staging)
        && !unmount::is_forced(job)
        && let Some(publication) = publication.clone()
    {
        let stage = Mark::Unknown;
        tx.put(&Publication {
            stage,
            ..publication
        })?;
        return Ok(Some(Then::Continue));
    }
    if let (Work::Mount(_), Some(publication)) = (&job.intent.work, &publication) {
        let has_target = (sight.parts.keys()).any(|it| *it != Part::Staging && stands(*it));
        let is_needed = step == Step::Unstage && (has_target || publication.has_live_target());
        // Only a new mount can put the access right. Anything else can be mounted over again.
        let is_altered = (sight.parts.values()).any(|it| *it == Condition::Flawed(Flaw::Altered));
        let has_recovered = matches!(step, Step::Unpublish(slot)
        if sight.parts.get(&Part::Target(slot)) == Some(&Condition::Sound)
            && publication.targets.get(&slot).and_then(|it| it.ailment).is_some_and(|it| {
                matches!(it.flaw, Flaw::Altered | Flaw::Dead)
            }));
        let is_first_try = job.intent.progress.failures == 0;
        if is_needed || (has_recovered && is_first_try) || (sight.user.is_some() && !is_altered) {
            bring_up::pass_over(tx, job, step)?;
            return Ok(Some(Then::Continue));
        }
    }
    let Some(user) = &sight.user else {
        return Ok(None);
    };
    if unmount::is_forced(job) {
        job.note(env, format!("the disk is in use by {user}"));
        return unmount::pass_over(tx, env, job, step).map(Some);
    }
    wait(tx, env, job, format!("{user} to let go of the disk")).map(Some)
}

/// Has the job look again later, and lets the disk's other holders go first meanwhile.
pub fn wait(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, what: String) -> Result<Then> {
    let what = Text::new(what);
    if job.intent.progress.waits_for.as_ref() != Some(&what) {
        job.note(env, format!("waits for {what}"));
        if matches!(job.intent.work, Work::Evict(_)) {
            tx.signal(Signal::Plugin(job.intent.site.plugin.clone()));
        }
    }
    let ([soon, seldom], progress) = (LOOKS, &mut job.intent.progress);
    let waited = env
        .now
        .since(*progress.failing_since.get_or_insert(env.now));
    progress.schedule = Schedule::At(env.now + (waited / 4).clamp(soon, seldom));
    progress.waits_for = Some(what);
    give_way(tx, env, job)?;
    Ok(Then::Continue)
}

/// Goes behind the work that follows it and does not need it done. Those that wait thus take
/// turns, and each is looked at.
fn give_way(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<()> {
    let Some(disk) = &job.intent.asset else {
        return Ok(());
    };
    let mut behind = lookup::lane(tx, disk.id)?;
    behind.retain(|other| other.id != job.intent.id);
    let facts = env.host.facts(&job.intent.site.plugin);
    let expands_online = facts.is_some_and(|it| it.has(Capability::OnlineExpansion));
    let mut position = job.intent.position;
    for mut other in behind {
        let may_pass = match other.work {
            Work::Mount(_) | Work::Unmount { .. } | Work::Modify { .. } => true,
            Work::Expand { .. } => expands_online,
            _ => false,
        };
        let member = other.pinned_to.as_ref().map(|it| roster::named(tx, it));
        if !may_pass
            || member
                .transpose()?
                .is_some_and(|it| it.state != MemberState::Active)
        {
            break;
        }
        if position == job.intent.position {
            // No two may have one position, and the job is written last.
            tx.delete::<Intent>(&job.intent.key())?;
            tx.signal(Signal::Intent(other.id));
        }
        std::mem::swap(&mut other.position, &mut position);
        tx.put(&other)?;
    }
    job.intent.position = position;
    Ok(())
}
