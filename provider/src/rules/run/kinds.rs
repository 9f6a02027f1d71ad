//! The register of operations: which rules start each request, and which drive each kind of work.

use super::frameworks;
use crate::{
    model::{AssetKind, Request, Result, Work, Write},
    rules::{
        cluster::members,
        core::{Admission, Kind, Start, plugins},
        publish::{detach, hold, loose::LooseAttachment, release},
        volume::{
            adopt, adopt_snapshot, destroy, expand, leftover_repair, modify, provision, record,
            untracked,
        },
    },
};

pub fn of<T: Write>(work: &Work) -> &dyn Kind<T> {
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

pub fn start(cx: &mut Admission<'_, impl Write>, request: &Request) -> Result<Start> {
    use AssetKind::{Disk, Snapshot};
    use Request::*;
    match request {
        CreateDisk(it) | CreateScratchDisk(it) => provision::disk(cx, it),
        CreateSnapshot {
            name,
            disk,
            parameters,
        } => provision::snapshot(cx, name, disk, parameters),
        AdoptDisk(it) => adopt::start(cx, it),
        AdoptSnapshot(it) => adopt_snapshot::start(cx, it),
        DestroyDisk { name, if_volume_id } => destroy::start(cx, Disk, name, if_volume_id.as_ref()),
        DestroySnapshot { name } => destroy::start(cx, Snapshot, name, None),
        PublishDisk(it) => hold::start(cx, it),
        UnpublishDisk {
            name,
            holder,
            release,
            member,
        } => release::start(cx, name, holder, *release, member.as_ref()),
        ExpandDisk {
            name,
            size,
            is_relative,
        } => expand::start(cx, name, *size, *is_relative),
        LabelDisk { name, set, remove } => record::label(cx, name, set, remove),
        ModifyDisk { name, parameters } => modify::start(cx, name, parameters),
        ProtectDisk { name } => record::protect(cx, Disk, name, true),
        UnprotectDisk { name } => record::protect(cx, Disk, name, false),
        ProtectSnapshot { name } => record::protect(cx, Snapshot, name, true),
        UnprotectSnapshot { name } => record::protect(cx, Snapshot, name, false),
        ForgetDisk { name } => record::forget(cx, Disk, name),
        ForgetSnapshot { name } => record::forget(cx, Snapshot, name),
        DeleteUntracked(it) => untracked::delete(cx, it),
        IgnoreUntracked(it) => untracked::ignore(cx, it),
        RetryLeftover { id } => leftover_repair::retry(cx, *id),
        SettleLeftover { id, found } => leftover_repair::settle(cx, *id, found),
        DismissLeftover { id } => leftover_repair::dismiss(cx, *id),
        PausePlugin { name } => plugins::pause(cx, name),
        ResumePlugin { name } => plugins::resume(cx, name),
        RetireFramework { name } => frameworks::retire(cx.tx, cx.env, name),
        DetachDisk {
            name,
            member,
            force,
        } => detach::start(cx, name, member, *force),
        DrainMember { name } => members::drain(cx.tx, name, true),
        UndrainMember { name } => members::drain(cx.tx, name, false),
        RemoveMember { name } => members::remove(cx.tx, cx.env, name),
    }
}
