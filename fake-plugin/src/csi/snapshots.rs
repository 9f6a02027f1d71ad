//! Creating, polling and deleting snapshots.

use csi_proto as csi;
use jiff::Timestamp;
use tonic::Status;

use super::{
    Context, Reply,
    checks::{self, required},
    context::not_found,
};
use crate::{Deleter, Quirk, Snapshot, backend::Change};

pub(super) fn describe(snapshot: &Snapshot) -> csi::Snapshot {
    csi::Snapshot {
        accessible_topology: Vec::new(),
        size_bytes: snapshot.size_bytes,
        snapshot_id: snapshot.id.clone(),
        source_volume_id: snapshot.source_volume_id.clone(),
        creation_time: Some(prost_types::Timestamp {
            seconds: snapshot.created_at.as_second(),
            nanos: snapshot.created_at.subsec_nanosecond(),
        }),
        ready_to_use: snapshot.polls_until_ready == 0,
        group_snapshot_id: snapshot.group_id.clone().unwrap_or_default(),
    }
}

/// Describes a snapshot to a caller who asked for it, which counts as a poll.
pub(super) fn poll(cx: &mut Context<'_>, mut snapshot: Snapshot) -> Reply<csi::Snapshot> {
    let described = describe(&snapshot);
    if snapshot.polls_until_ready > 0 {
        snapshot.polls_until_ready -= 1;
        cx.commit(Change::Snapshot(snapshot))?;
    }
    Ok(described)
}

pub(super) fn create(
    cx: &mut Context<'_>,
    request: &csi::CreateSnapshotRequest,
) -> Reply<csi::CreateSnapshotResponse> {
    checks::name(&request.name)?;
    required("source_volume_id", &request.source_volume_id)?;
    let snapshot = if let Some(snapshot_id) = cx.wrong_id(&cx.backend.snapshots, &request.name)? {
        csi::Snapshot {
            snapshot_id,
            ..describe(&plan(cx, request)?)
        }
    } else {
        let snapshot = match cx.replayed(&cx.backend.snapshots, &request.name)? {
            Some(existing) => existing,
            None => cut(cx, request)?,
        };
        if snapshot.source_volume_id != request.source_volume_id
            || snapshot.parameters != request.parameters
        {
            let message = format!("{} exists with another source or parameters", request.name);
            return Err(Status::already_exists(message));
        }
        csi::Snapshot {
            snapshot_id: cx.announce(snapshot.id.clone()),
            ..poll(cx, snapshot)?
        }
    };
    Ok(csi::CreateSnapshotResponse {
        snapshot: Some(snapshot),
    })
}

pub(super) fn plan(cx: &mut Context<'_>, request: &csi::CreateSnapshotRequest) -> Reply<Snapshot> {
    let source = cx.volume(&request.source_volume_id)?;
    let size_bytes = if cx.quirks.has(&Quirk::SnapshotSizeUsed) {
        // Zero would mean that the size is unknown.
        cx.data.used(&source).0.max(512)
    } else {
        source.capacity_bytes
    };
    let generated = cx.backend.new_id("snap");
    Ok(Snapshot {
        data_path: cx.data.path(&generated),
        id: cx.chosen_id(&cx.backend.snapshots, generated)?,
        name: request.name.clone(),
        source_volume_id: source.id,
        access: source.access,
        size_bytes,
        parameters: request.parameters.clone(),
        created_at: Timestamp::now(),
        polls_until_ready: cx.settings.snapshot_polls,
        group_id: None,
        fs_type: source.fs_type,
        account: source.account,
    })
}

fn cut(cx: &mut Context<'_>, request: &csi::CreateSnapshotRequest) -> Reply<Snapshot> {
    let snapshot = plan(cx, request)?;
    let source = cx.volume(&request.source_volume_id)?;
    (cx.data.copy(&source.data_path, &snapshot.data_path))
        .inspect_err(|_| cx.data.remove(&snapshot.data_path))?;
    cx.commit(Change::Snapshot(snapshot.clone()))?;
    Ok(snapshot)
}

pub(super) fn delete(
    cx: &mut Context<'_>,
    request: &csi::DeleteSnapshotRequest,
) -> Reply<csi::DeleteSnapshotResponse> {
    let id = &request.snapshot_id;
    required("snapshot_id", id)?;
    match cx.find(&cx.backend.snapshots, id) {
        None => cx.already_gone("snapshot", id)?,
        Some(Snapshot {
            group_id: Some(group),
            ..
        }) => return Err(Status::invalid_argument(format!("{id} is part of {group}"))),
        Some(snapshot) => erase(cx, &[snapshot])?,
    }
    Ok(csi::DeleteSnapshotResponse {})
}

pub(super) fn erase(cx: &mut Context<'_>, all: &[Snapshot]) -> Reply<()> {
    let deleted = |it: &Snapshot| Change::SnapshotDeleted(it.id.clone(), Deleter::Host);
    cx.commit(Change::Together(all.iter().map(deleted).collect()))?;
    all.iter().for_each(|it| cx.data.remove(&it.data_path));
    Ok(())
}

pub(super) fn matching(cx: &Context<'_>, fits: impl Fn(&Snapshot) -> bool) -> Vec<Snapshot> {
    let all = cx.backend.snapshots.live.values().map(Box::as_ref);
    all.filter(|it| cx.sees(*it) && fits(it)).cloned().collect()
}

pub(super) fn get(
    cx: &mut Context<'_>,
    request: &csi::GetSnapshotRequest,
) -> Reply<csi::GetSnapshotResponse> {
    let id = &request.snapshot_id;
    required("snapshot_id", id)?;
    let snapshot = cx.find(&cx.backend.snapshots, id);
    let snapshot = snapshot.ok_or_else(|| not_found("snapshot", id))?;
    Ok(csi::GetSnapshotResponse {
        snapshot: Some(poll(cx, snapshot)?),
    })
}
