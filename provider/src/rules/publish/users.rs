//! No step is undone while anything on the node uses the disk.

use std::time::Duration;

use crate::{
    model::{
        Capability, Intent, MemberState, MountReport, NextAttempt, Publication, Record, Result,
        Signal, Step, Text, Write,
    },
    rules::core::{Cx, Decision, Seen, Then, lookup, queue},
};

/// Nothing tells us when a user leaves, so we look again: soon at first, and then less often.
const POLL_EVERY: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];

/// Has the kernel asked who uses the disk, if `next` undoes a step. `overrule` may decide by the
/// answer first. Otherwise the step waits for any user.
pub fn check<T: Write>(
    cx: &mut Cx<'_, T>,
    seen: &mut Seen<'_>,
    next: Option<(Publication, Step)>,
    overrule: impl FnOnce(&mut Cx<'_, T>, Publication, Step, &MountReport) -> Result<Option<Then>>,
) -> Result<Option<Decision>> {
    let Some((publication, step)) = next.filter(|(_, step)| step.is_teardown()) else {
        return Ok(None);
    };
    seen.inspect(publication.query(Some(step)), |report| {
        match (overrule(cx, publication, step, report)?, &report.user) {
            (None, Some(user)) => wait(cx, format!("{user} to let go of the disk")).map(Some),
            (then, _) => Ok(then),
        }
    })
}

/// Has the job look again later, and lets the disk's other holders go first meanwhile.
pub fn wait(cx: &mut Cx<'_, impl Write>, what: String) -> Result<Then> {
    let what = Text::new(what);
    if cx.job.intent.progress.waits_for.as_ref() != Some(&what) {
        cx.note(format!("waits for {what}"));
        if cx.job.intent.work.is_evict() {
            cx.signal_plugin();
        }
    }
    let ([soon, seldom], progress) = (POLL_EVERY, &mut cx.job.intent.progress);
    let since = *progress.failing_since.get_or_insert(cx.env.now);
    let waited = cx.env.now.since(since);
    progress.next_attempt = NextAttempt::At(cx.env.now + (waited / 4).clamp(soon, seldom));
    progress.waits_for = Some(what);
    let_others_pass(cx)?;
    Ok(Then::Continue)
}

/// Goes behind the work that follows it and does not need it done. Those that wait thus take
/// turns, and each is looked at.
fn let_others_pass(cx: &mut Cx<'_, impl Write>) -> Result<()> {
    let Some(disk) = &cx.job.intent.asset else {
        return Ok(());
    };
    let mut behind = queue::of(cx.tx, disk.id)?;
    behind.retain(|other| other.id != cx.job.intent.id);
    let facts = cx.facts();
    let expands_online = facts.is_some_and(|it| it.has(Capability::OnlineExpansion));
    let mut position = cx.job.intent.position;
    for mut other in behind {
        let work = &other.work;
        let may_pass = work.is_publish()
            || work.is_unpublish()
            || work.is_modify()
            || (work.is_expand() && expands_online);
        let member = other.pinned_to.as_ref().map(|it| lookup::member(cx.tx, it));
        if !may_pass || (member.transpose()?).is_some_and(|it| it.state != MemberState::Active) {
            break;
        }
        if position == cx.job.intent.position {
            // No two may have one position, and the job is written last.
            cx.tx.delete::<Intent>(&cx.job.intent.key())?;
            cx.tx.signal(Signal::Intent(other.id));
        }
        std::mem::swap(&mut other.position, &mut position);
        cx.tx.put(&other)?;
    }
    cx.job.intent.position = position;
    Ok(())
}
