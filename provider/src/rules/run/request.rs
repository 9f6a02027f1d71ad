//! Accepting a caller's request.

use super::{
    accept::{self, Accepted},
    sequence::{self, Progress},
};
use crate::{
    model::{Result, Submission, Write},
    rules::core::{Env, lookup},
};

/// One of several steps is accepted together with its first, so that it is refused for whatever
/// that would be.
pub fn accept(tx: &mut impl Write, env: &Env<'_>, submission: &Submission) -> Result<Accepted> {
    let is_new = submission.request.has_steps() && lookup::by_id(tx, &submission.key())?.is_none();
    let accepted = accept::accept(tx, env, submission, None)?;
    let key = &accepted.operation.key;
    match is_new
        .then(|| sequence::advance(tx, env, key))
        .transpose()?
    {
        Some(Progress::Submit(first)) => Ok(Accepted {
            next: sequence::accept(tx, env, key, &first)?.next,
            operation: lookup::operation(tx, key)?.into(),
        }),
        Some(_) | None => Ok(accepted),
    }
}
