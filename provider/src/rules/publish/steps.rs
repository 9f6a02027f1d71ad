//! Recording how a call about a publication ended. A publish can become an unpublish, and the
//! reverse, while its call is under way, so either may get the other's answer.

use super::{attachment, mounts, teardown};
use crate::{
    model::{Class, Code, Intent, Reply, Result, Step, StepState, Write},
    rules::{
        core::{Cx, FailedCall, Success, Then, lookup},
        volume::node_expand,
    },
};

pub fn succeeded(cx: &mut Cx<'_, impl Write>, success: Success) -> Result<Then> {
    let Success { step, reply, .. } = success;
    if step.is_teardown() {
        return teardown::undone(cx, step);
    }
    if step == Step::NodeExpand {
        let mut disk = cx.asset()?;
        node_expand::succeeded(cx.tx, &cx.job.intent, &mut disk)?;
        cx.tx.put(&disk)?;
    } else if let Some(mut publication) = cx.publication()? {
        let was = publication.clone();
        publication.set_state(step, StepState::Up);
        match (step, reply) {
            (_, Reply::Attached { publish_context }) => {
                publication.publish_context = publish_context;
            }
            (Step::Publish(slot), _) => mounts::clear_flaw(&mut publication, slot),
            _ => {}
        }
        mounts::save(cx.tx, cx.env, &was, &publication)?;
    }
    if let Some(publish) = cx.job.intent.work.as_publish_mut() {
        publish.published |= matches!(step, Step::Publish(_));
    }
    cx.job.next_step();
    Ok(Then::Continue)
}

/// What a failed call says of the marks. Drivers mount and then refuse, so no code clears a
/// stage or a publish but one that says there is no such call.
pub fn failed(cx: &mut Cx<'_, impl Write>, failure: &FailedCall) -> Result<()> {
    let (step, class) = (failure.step, failure.class);
    let has_run = class != Class::NotSent && failure.code != Some(Code::Unimplemented);
    match step {
        Step::Stage | Step::Publish(_) if has_run => mark_unknown(cx.tx, &cx.job.intent, step),
        Step::Attach if class.raises_doubt() => {
            mark_unknown(cx.tx, &cx.job.intent, step)?;
            attachment::stalled(cx.tx, cx.env, &cx.job.intent, failure)
        }
        _ => Ok(()),
    }
}

/// A step that may have taken effect must be redone or undone before anything relies on it.
fn mark_unknown(tx: &mut impl Write, intent: &Intent, step: Step) -> Result<()> {
    if let Some(mut publication) = lookup::publication(tx, intent)?
        && let Some(mark @ StepState::Down) = publication.state_of(step)
    {
        *mark = StepState::Unknown;
        tx.put(&publication)?;
    }
    Ok(())
}
