//! Turning a request into an operation, exactly once for each id.

use std::sync::Arc;

use super::{
    Env, Next, adopt, adopt_snapshot, create, destroy, detach, drive, frameworks, job,
    leftover_repair, lookup, members, modify, mount, needs, plugins, repair, resize, roster,
    safety,
    start::{Start, bind},
    unmount,
};
use crate::model::{
    Alias, Asset, AssetKind, Operation, OperationKey, Read, Reason, Request, Result, Submission,
    Write, refuse,
};

pub struct Accepted {
    pub operation: Arc<Operation>,
    /// For the new intent, whose id is the nonce.
    pub next: Option<Next>,
}

pub fn accept(tx: &mut impl Write, env: &Env<'_>, submission: &Submission) -> Result<Accepted> {
    members::check(tx, env)?;
    let Submission {
        caller, request, ..
    } = submission;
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
    members::check_format(tx, request)?;

    let mut operation = Operation::new(key, Some(request.clone()), env.now);
    let (mut job, is_new) = match start(tx, env, submission, &mut operation)? {
        Start::Work(job) => (*job, true),
        Start::Follow(job) => (*job, false),
        Start::Done(ending) => {
            return Ok(Accepted {
                operation: job::end(tx, env, operation, ending)?,
                next: None,
            });
        }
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
    frameworks::report(tx, env, &mut operation)?;
    operation.intent = Some(job.intent.id);
    let accepted = Arc::new(operation.clone());
    job.attach(operation);
    if !is_new {
        job.hand_back(tx, job::Then::Continue)?;
        return Ok(Accepted {
            operation: accepted,
            next: None,
        });
    }
    needs::check_known(tx, env, &job.intent)?;
    if let Some(quirks) = lookup::quirks(tx, env, &job.intent.site)? {
        safety::check(tx, env, quirks, &job.intent)?;
    }
    // The first attempt is recorded with the intent, so a create costs two commits.
    Ok(Accepted {
        operation: accepted,
        next: drive::advance(tx, env, job, true)?,
    })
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
    Ok(Accepted {
        operation: earlier.into(),
        next: None,
    })
}

fn join(tx: &impl Read, key: &OperationKey) -> Result<Accepted> {
    Ok(Accepted {
        operation: lookup::operation(tx, key)?.into(),
        next: None,
    })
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

fn start(
    tx: &mut impl Write,
    env: &Env<'_>,
    submission: &Submission,
    operation: &mut Operation,
) -> Result<Start> {
    use AssetKind::{Disk, Snapshot};
    let caller = &submission.caller;
    let mut bind = |tx: &_, kind, name| -> Result<Asset> {
        let asset = lookup::owned(tx, caller, kind, name)?;
        bind(operation, &asset);
        Ok(asset)
    };
    match &submission.request {
        Request::CreateDisk(request) | Request::CreateScratchDisk(request) => {
            create::disk(tx, env, caller, operation, request)
        }
        Request::CreateSnapshot {
            name,
            disk,
            parameters,
        } => create::snapshot(tx, env, caller, operation, name, disk, parameters),
        Request::AdoptDisk(request) => adopt::start(tx, env, operation, request),
        Request::AdoptSnapshot(request) => {
            adopt_snapshot::start(tx, env, caller, operation, request)
        }
        Request::DestroyDisk { name, if_volume_id } => {
            let disk = bind(&*tx, Disk, name)?;
            destroy::start(tx, env, operation, disk, if_volume_id.as_ref())
        }
        Request::DestroySnapshot { name } => {
            let snapshot = bind(&*tx, Snapshot, name)?;
            destroy::start(tx, env, operation, snapshot, None)
        }
        Request::PublishDisk(request) => {
            let disk = bind(&*tx, Disk, &request.name)?;
            operation.member = Some(env.me.member.clone());
            mount::start(tx, env, &disk, request)
        }
        Request::UnpublishDisk {
            name,
            holder,
            release,
            member,
        } => {
            let disk = bind(&*tx, Disk, name)?;
            unmount::start(tx, env, &disk, holder, *release, member.as_ref())
        }
        Request::ExpandDisk { name, size } => {
            resize::expand(tx, env, &bind(&*tx, Disk, name)?, *size)
        }
        Request::ModifyDisk { name, parameters } => {
            modify::start(tx, env, &bind(&*tx, Disk, name)?, parameters)
        }
        Request::ProtectDisk { name } | Request::UnprotectDisk { name } => {
            let disk = bind(&*tx, Disk, name)?;
            repair::protect(
                tx,
                disk,
                matches!(submission.request, Request::ProtectDisk { .. }),
            )
        }
        Request::ForgetDisk { name } => {
            let disk = bind(&*tx, Disk, name)?;
            repair::forget(tx, env, &disk)
        }
        Request::ForgetSnapshot { name } => {
            let snapshot = bind(&*tx, Snapshot, name)?;
            repair::forget(tx, env, &snapshot)
        }
        Request::DeleteUntracked(untracked) => {
            repair::delete_untracked(tx, env, operation, untracked)
        }
        Request::IgnoreUntracked(untracked) => {
            repair::ignore_untracked(tx, env, operation, untracked)
        }
        Request::RetryLeftover { id } => leftover_repair::retry(tx, env, operation, *id),
        Request::SettleLeftover { id, found } => {
            leftover_repair::settle(tx, env, operation, *id, found)
        }
        Request::DismissLeftover { id } => leftover_repair::dismiss(tx, env, operation, *id),
        Request::PausePlugin { name } => plugins::pause(tx, env, operation, name),
        Request::ResumePlugin { name } => plugins::resume(tx, env, operation, name),
        Request::RetireFramework { name } => frameworks::retire(tx, env, name),
        Request::DetachDisk {
            name,
            member,
            force,
        } => {
            let disk = bind(&*tx, Disk, name)?;
            detach::start(tx, env, &disk, member, *force)
        }
        Request::DrainMember { name } => roster::drain(tx, name, true),
        Request::UndrainMember { name } => roster::drain(tx, name, false),
        Request::RemoveMember { name } => roster::remove(tx, name),
    }
}
