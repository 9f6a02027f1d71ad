//! Testing a plugin's idempotence. For a scratch asset, each call that succeeds is sent
//! again, as it would be had a crash lost the answer. The work goes on with the first answer.

use super::{
    Env, bring_up,
    job::{Job, Then},
    leftover,
};
use crate::model::{Class, Outcome, Replay, Reply, Result, Step, Text, Write};

/// Sees every outcome first, and returns the one to act on. While it leaves an
/// answer in the job's progress, the step is not complete.
pub fn compare(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    step: Step,
    outcome: Outcome,
) -> Result<Outcome> {
    let earlier = job.intent.progress.answer.take();
    if !job.intent.scratch || job.intent.leftover().is_some() || job.operation().is_none() {
        return Ok(outcome);
    }
    let Some(earlier) = earlier.filter(|earlier| earlier.0 == step) else {
        job.intent.progress.answer = match &outcome {
            Ok(Reply::Exists(made)) if !made.ready => None,
            Ok(reply) => Some(Box::new((step, reply.clone()))),
            Err(_) => None,
        };
        return Ok(outcome);
    };
    let problem = match (&earlier.1, &outcome) {
        (_, Err(failure)) => match Class::of(step, failure) {
            Class::NotSent | Class::Transient => {
                job.intent.progress.answer = Some(earlier);
                return Ok(outcome);
            }
            Class::Unclear | Class::Refused | Class::Invalid => Some(failure.to_string()),
        },
        (Reply::Exists(first), Ok(Reply::Exists(second))) if first.id != second.id => {
            leftover::twin(tx, env, &job.intent, second.id.clone())?;
            Some(format!(
                "the first answer was {}, and the second {}",
                first.id, second.id
            ))
        }
        (Reply::Exists(first), Ok(Reply::Exists(second))) => (first.source != second.source)
            .then(|| "the second answer does not give the same source".to_owned()),
        (Reply::Expanded { size: first, .. }, Ok(Reply::Expanded { size: second, .. })) => {
            matches!((first, second), (Some(first), Some(second)) if first != second)
                .then(|| "the second answer gives another size".to_owned())
        }
        (_, Ok(_)) => None,
    };
    if let Some(operation) = job.operation() {
        let problem = problem.map(Text::new);
        operation.replays.push(Replay { step, problem });
    }
    job.intent.progress.doubt = false;
    Ok(Ok(earlier.1))
}

/// Leaves a step that has succeeded in doubt, so that it is called again, or undone.
pub fn again(tx: &mut impl Write, job: &mut Job, step: Step) -> Result<Then> {
    job.intent.progress.doubt = true;
    bring_up::unsettle(tx, &job.intent, step)?;
    Ok(Then::Continue)
}
