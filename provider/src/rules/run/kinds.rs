//! The register of operations: which rules start each request, and which drive each kind of work.

use super::frameworks;
use crate::{
    model::{Asset, AssetKind, Operation, Request, Result, Submission, Work, Write},
    rules::{
        cluster::members,
        core::{Env, Kind, Start, lookup, plugins, start},
        publish::{detach, hold, loose::LooseAttachment, release},
        volume::{
            adopt, adopt_snapshot, destroy, expand, leftover_repair, modify, provision, record,
            untracked,
        },
    },
};

pub fn of<'a, T: Write>(work: &'a Work) -> &'a dyn Kind<T> {
    match work {
        Work::Create(it) => it,
        Work::Leftover(it) => it,
        Work::Delete(it) => it,
        Work::Adopt(it) => it,
        Work::Expand(it) => it,
        Work::Modify(it) => it,
        Work::Publish(it) => it,
        Work::Unpublish(it) => it,
        Work::Detach(it) => it,
        Work::Evict(it) if it.is_loose => &LooseAttachment,
        Work::Evict(it) => &**it,
    }
}

pub fn start(
    tx: &mut impl Write,
    env: &Env<'_>,
    submission: &Submission,
    operation: &mut Operation,
) -> Result<Start> {
    use AssetKind::{Disk, Snapshot};
    let caller = &submission.caller;
    let mut bind = |tx: &_, kind, name| -> Result<Asset> {
        let asset = lookup::owned(tx, caller, kind, name)?;
        start::bind(operation, &asset);
        Ok(asset)
    };
    match &submission.request {
        Request::CreateDisk(request) | Request::CreateScratchDisk(request) => {
            provision::disk(tx, env, caller, operation, request)
        }
        Request::CreateSnapshot {
            name,
            disk,
            parameters,
        } => provision::snapshot(tx, env, caller, operation, name, disk, parameters),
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
            hold::start(tx, env, &disk, request)
        }
        Request::UnpublishDisk {
            name,
            holder,
            release,
            member,
        } => {
            let disk = bind(&*tx, Disk, name)?;
            release::start(tx, env, &disk, holder, *release, member.as_ref())
        }
        Request::ExpandDisk { name, size } => {
            expand::start(tx, env, &bind(&*tx, Disk, name)?, *size)
        }
        Request::ModifyDisk { name, parameters } => {
            modify::start(tx, env, &bind(&*tx, Disk, name)?, parameters)
        }
        Request::ProtectDisk { name } | Request::UnprotectDisk { name } => {
            let disk = bind(&*tx, Disk, name)?;
            record::protect(
                tx,
                disk,
                matches!(submission.request, Request::ProtectDisk { .. }),
            )
        }
        Request::ForgetDisk { name } => {
            let disk = bind(&*tx, Disk, name)?;
            record::forget(tx, env, &disk)
        }
        Request::ForgetSnapshot { name } => {
            let snapshot = bind(&*tx, Snapshot, name)?;
            record::forget(tx, env, &snapshot)
        }
        Request::DeleteUntracked(it) => untracked::delete(tx, env, operation, it),
        Request::IgnoreUntracked(it) => untracked::ignore(tx, env, operation, it),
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
        Request::DrainMember { name } => members::drain(tx, name, true),
        Request::UndrainMember { name } => members::drain(tx, name, false),
        Request::RemoveMember { name } => members::remove(tx, name),
    }
}
