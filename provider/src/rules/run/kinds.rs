//! The register of operations: which rules start each request, and which drive each kind of work.

use super::frameworks;
use crate::{
    model::{AssetKind, Intent, NextAttempt, Request, Result, Work, Write},
    rules::{
        cluster::members,
        core::{Admission, Cx, Ending, Env, Job, Kind, Start, plugins},
        data::{copying, drafts, plans},
        publish::{detach, hold, loose::LooseAttachment, release},
        volume::{
            adopt, adopt_snapshot, destroy, expand, leftover_repair, modify, names, provision,
            record, trash, untracked,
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
        DestroyDisk {
            name,
            if_volume_id,
            now,
        } => destroy::start(cx, Disk, name, if_volume_id.as_ref(), *now),
        CreateGroupSnapshot {
            name,
            disks,
            parameters,
        } => provision::group(cx, name, disks, parameters),
        RenameDisk { name, new_name } => names::rename(cx, Disk, name, new_name),
        RenameSnapshot { name, new_name } => names::rename(cx, Snapshot, name, new_name),
        RestoreTrash { name, new_name } => trash::restore(cx, name, new_name.as_ref()),
        PurgeTrash { name, if_due } => destroy::purge(cx, name, *if_due),
        RestoreDisk { name, snapshot } => plans::restore(cx, name, snapshot),
        MoveDisk(it) => plans::move_disk(cx, it),
        ExportDisk {
            name,
            is_live,
            process,
        } => plans::export(cx, name, *is_live, *process),
        ImportDisk { disk, process } => plans::import(cx, disk, *process),
        CopyData(it) => copying::start(cx, it),
        CommitDraft { draft, onto } => drafts::commit(cx, draft, onto.as_ref()),
        DestroySnapshot { name } => destroy::start(cx, Snapshot, name, None, true),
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

/// Has the intent's kind call it off, from outside its own loop. That may refuse.
pub fn cancel(tx: &mut impl Write, env: &Env<'_>, intent: Intent, ending: Ending) -> Result<()> {
    let mut job = Job::load(tx, intent)?;
    job.intent.progress.next_attempt = NextAttempt::Now;
    let work = job.intent.work.clone();
    let then = of(&work).cancel(&mut Cx::new(tx, env, &mut job), ending)?;
    job.hand_back(tx, then)
}
