//! Turning a request into an operation, exactly once for each id.

use std::sync::Arc;

use super::{
    advance::{self, Next},
    frameworks, kinds,
};
use crate::{
    model::{
        Alias, Operation, OperationKey, Procedure, Read, Reason, Request, Result, Sequence,
        Submission, Write, refuse,
    },
    rules::core::{Admission, Env, Start, Then, check_new, formats, lookup, operations},
};

pub struct Accepted {
    pub operation: Arc<Operation>,
    /// For the new intent, whose id is the nonce.
    pub next: Option<Next>,
}

impl Accepted {
    fn without_work(operation: impl Into<Arc<Operation>>) -> Self {
        let (operation, next) = (operation.into(), None);
        Self { operation, next }
    }
}

/// `part_of` is the operation whose step it is.
pub fn accept(
    tx: &mut impl Write,
    env: &Env<'_>,
    submission: &Submission,
    part_of: Option<&OperationKey>,
) -> Result<Accepted> {
    lookup::check_live(tx, env)?;
    let (caller, request) = (&submission.caller, &submission.request);
    let framework = frameworks::admit(tx, caller)?;
    let key = submission.key();
    if let Some(earlier) = tx.get::<Operation>(&key.key())? {
        return rejoin(earlier, request);
    }
    if let Some(alias) = tx.get::<Alias>(&key.key())? {
        check_same(&key, &alias.request, request)?;
        return join(tx, &alias.joined);
    }
    if let Some(framework) = &framework {
        frameworks::check_backlog(env, framework)?;
    }
    formats::check(tx, request.needs_format_2())?;

    let mut operation = Operation::new(key, Some(request.clone()), env.now);
    operation.requested_by = Some(submission.requested_by.clone());
    operation.part_of = part_of.cloned();
    let mut cx = Admission {
        tx,
        env,
        caller,
        operation: &mut operation,
    };
    let (mut job, is_new) = match kinds::start(&mut cx, request)? {
        Start::Work(job) => {
            formats::check(tx, job.intent.needs_format_2())?;
            (*job, true)
        }
        Start::Follow(job) => (*job, false),
        Start::Done(ending) => {
            return operations::end(tx, env, operation, ending).map(Accepted::without_work);
        }
        Start::Steps(steps) => {
            let sequence = Sequence::new(caller, &submission.id, &env.me.member, steps);
            tx.put(&Sequence {
                procedure: Some(Procedure::default()),
                ..sequence
            })?;
            return without_intent(tx, env, operation);
        }
        Start::Outside => return without_intent(tx, env, operation),
        Start::Join(joined) => {
            let alias = Alias {
                key: operation.key,
                request: request.clone(),
                joined,
                at: env.now,
            };
            tx.put(&alias)?;
            return join(tx, &alias.joined);
        }
    };
    operations::report(tx, env, &mut operation)?;
    operation.intent = Some(job.intent.id);
    let accepted = Arc::new(operation.clone());
    job.attach(operation);
    if !is_new {
        job.hand_back(tx, Then::Continue)?;
        return Ok(Accepted::without_work(accepted));
    }
    check_new(kinds::of(&job.intent.work), tx, env, &job.intent)?;
    // The first attempt is recorded with the intent, so a create costs two commits.
    Ok(Accepted {
        operation: accepted,
        next: advance::advance(tx, env, job, true, None)?,
    })
}

fn without_intent(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut operation: Operation,
) -> Result<Accepted> {
    operations::report(tx, env, &mut operation)?;
    tx.put(&operation)?;
    Ok(Accepted::without_work(operation))
}

fn rejoin(earlier: Operation, request: &Request) -> Result<Accepted> {
    let key = &earlier.key;
    let Some(original) = &earlier.request else {
        refuse!(
            Reason::Dropped,
            "operation {key} was reported as dropped, so it can no longer start; submit it under a new id"
        );
    };
    check_same(key, original, request)?;
    Ok(Accepted::without_work(earlier))
}

fn join(tx: &impl Read, key: &OperationKey) -> Result<Accepted> {
    Ok(Accepted::without_work(lookup::operation(tx, key)?))
}

fn check_same(key: &OperationKey, original: &Request, request: &Request) -> Result<()> {
    if original != request {
        refuse!(
            Reason::IdTaken,
            "operation {key} is a different {} request; use a new id",
            original.kind()
        );
    }
    Ok(())
}
