//! No step is undone while anything on the node uses the disk.

use std::time::Duration;

use crate::{
    model::{
        Capability, Intent, MemberState, MountReport, NextAttempt, Publication, Record, Result,
        Signal, Step, Text, Write,
    },
    rules::core::{Decision, Env, Job, Seen, Then, lookup, queue},
};

/// Nothing tells us when a user leaves, so we look again: soon at first, and then less often.
const LOOKS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];

/// Has the kernel asked who uses the disk, if `next` undoes a step. `overrule` may decide by the
/// answer first. Otherwise the step waits for any user.
pub fn check<T: Write>(
    tx: &mut T,
    env: &Env<'_>,
    job: &mut Job,
    seen: &mut Seen<'_>,
    next: Option<(Publication, Step)>,
    overrule: impl FnOnce(&mut T, &mut Job, Publication, Step, &MountReport) -> Result<Option<Then>>,
) -> Result<Option<Decision>> {
    let Some((publication, step)) = next.filter(|(_, step)| step.is_teardown()) else {
        return Ok(None);
    };
    seen.inspect(publication.query(Some(step)), |report| {
        match (overrule(tx, job, publication, step, report)?, &report.user) {
            (None, Some(user)) => {
                wait(tx, env, job, format!("{user} to let go of the disk")).map(Some)
            }
            (then, _) => Ok(then),
        }
    })
}

/// Has the job look again later, and lets the disk's other holders go first meanwhile.
pub fn wait(tx: &mut impl Write, env: &Env<'_>, job: &mut Job, what: String) -> Result<Then> {
    let what = Text::new(what);
    if job.intent.progress.waits_for.as_ref() != Some(&what) {
        job.note(env, format!("waits for {what}"));
        if job.intent.work.is_evict() {
            tx.signal(Signal::Plugin(job.intent.site.plugin.clone()));
        }
    }
    let ([soon, seldom], progress) = (LOOKS, &mut job.intent.progress);
    let waited = env
        .now
        .since(*progress.failing_since.get_or_insert(env.now));
    progress.next_attempt = NextAttempt::At(env.now + (waited / 4).clamp(soon, seldom));
    progress.waits_for = Some(what);
    let_others_pass(tx, env, job)?;
    Ok(Then::Continue)
}

/// Goes behind the work that follows it and does not need it done. Those that wait thus take
/// turns, and each is looked at.
fn let_others_pass(tx: &mut impl Write, env: &Env<'_>, job: &mut Job) -> Result<()> {
    let Some(disk) = &job.intent.asset else {
        return Ok(());
    };
    let mut behind = queue::of(tx, disk.id)?;
    behind.retain(|other| other.id != job.intent.id);
    let facts = env.host.facts(&job.intent.site.plugin);
    let expands_online = facts.is_some_and(|it| it.has(Capability::OnlineExpansion));
    let mut position = job.intent.position;
    for mut other in behind {
        let work = &other.work;
        let may_pass = work.is_publish()
            || work.is_unpublish()
            || work.is_modify()
            || (work.is_expand() && expands_online);
        let member = other.pinned_to.as_ref().map(|it| lookup::member(tx, it));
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
