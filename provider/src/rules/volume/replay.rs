//! Judges a call that `plugin check` has sent twice. The work goes on with the first answer, and
//! never learns of the second.

use super::{create, leftover};
use crate::{
    model::{
        AssetState, Class, Code, Error, Failure, Intent, Object, Operation, Outcome, Replay, Reply,
        Result, Step, Text, Work, Write,
    },
    rules::core::{Env, claims, lookup},
};

/// Whether a call that succeeded is to be sent again.
pub fn is_due(intent: &Intent, first: &Reply) -> bool {
    let is_unready = matches!(first, Reply::Exists(made) if !made.ready);
    intent.scratch && intent.operation.is_some() && intent.leftover().is_none() && !is_unready
}

/// Records how the replay went, and returns the outcome to go on with. A replay without an
/// answer may yet take effect, so the whole attempt is then one that lost its answer.
pub fn judge(
    tx: &mut impl Write,
    env: &Env<'_>,
    intent: &Intent,
    step: Step,
    first: &Reply,
    second: &Outcome,
) -> Result<Outcome> {
    if intent.owner.as_ref() != Some(env.me) || !lookup::is_live(tx, env.me)? {
        return Err(Error::Fenced);
    }
    let problem = match (first, second) {
        (_, Err(failure)) => match Class::of(step, failure) {
            Class::NotSent | Class::Transient => {
                return keep_id(tx, env, intent, first).map(|()| Err(unanswered(failure)));
            }
            Class::Unclear | Class::Refused | Class::Invalid => Some(failure.to_string()),
        },
        (Reply::Exists(first), Ok(Reply::Exists(second))) if first.id != second.id => {
            leftover::delete_duplicate(tx, env, intent, second.id.clone())?;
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
    if let Some(key) = &intent.operation
        && let Some(mut operation) = tx.get::<Operation>(&key.key())?
    {
        let problem = problem.map(Text::new);
        operation.replays.push(Replay { step, problem });
        tx.put(&operation)?;
    }
    Ok(Ok(first.clone()))
}

/// A driver that is not idempotent will never name this volume again.
fn keep_id(tx: &mut impl Write, env: &Env<'_>, intent: &Intent, first: &Reply) -> Result<()> {
    if let (Reply::Exists(made), Work::Create(_), Some(at)) = (first, &intent.work, intent.asset)
        && let Some(mut asset) =
            lookup::asset(tx, at.id)?.filter(|it| it.state == AssetState::Creating)
        && let object = Object::new(&asset.site, at.kind, made.id.clone())
        && claims::get(tx, &object)?.is_none()
    {
        create::take_id(tx, env, intent, &mut asset, &object, false)?;
        tx.put(&asset)?;
    }
    Ok(())
}

/// The outcome of an attempt whose first call took effect, but whose replay was cut short.
pub fn unanswered(why: impl std::fmt::Display) -> Failure {
    Failure::Transport(
        Code::Unavailable,
        Text::new(format!("its replay failed: {why}")),
    )
}
