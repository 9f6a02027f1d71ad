//! Group snapshots. A group has no record but its members', which all bear its name.

use std::collections::BTreeSet;

use csi_proto::{self as csi, group_controller_service_capability as capability};
use tonic::Status;

use super::{
    Context, Reply,
    checks::{self, missing, required},
    context::not_found,
    snapshots,
};
use crate::{Snapshot, backend::Change};

pub(super) fn capabilities(
    _: &mut Context<'_>,
    _: &csi::GroupControllerGetCapabilitiesRequest,
) -> Reply<csi::GroupControllerGetCapabilitiesResponse> {
    let r#type = capability::rpc::Type::CreateDeleteGetVolumeGroupSnapshot.into();
    let r#type = Some(capability::Type::Rpc(capability::Rpc { r#type }));
    Ok(csi::GroupControllerGetCapabilitiesResponse {
        capabilities: vec![csi::GroupControllerServiceCapability { r#type }],
    })
}

fn poll(cx: &mut Context<'_>, members: Vec<Snapshot>) -> Reply<csi::VolumeGroupSnapshot> {
    let polled = members.into_iter().map(|it| snapshots::poll(cx, it));
    let snapshots = polled.collect::<Reply<Vec<_>>>()?;
    let first = snapshots.first().cloned().unwrap_or_default();
    Ok(csi::VolumeGroupSnapshot {
        group_snapshot_id: first.group_snapshot_id,
        creation_time: first.creation_time,
        ready_to_use: snapshots.iter().all(|it| it.ready_to_use),
        snapshots,
    })
}

fn are_the_same<'a>(asked: &[String], held: impl Iterator<Item = &'a String>) -> bool {
    BTreeSet::from_iter(asked) == held.collect()
}

pub(super) fn create(
    cx: &mut Context<'_>,
    request: &csi::CreateVolumeGroupSnapshotRequest,
) -> Reply<csi::CreateVolumeGroupSnapshotResponse> {
    checks::name(&request.name)?;
    if request.source_volume_ids.is_empty() {
        return Err(missing("source_volume_ids"));
    }
    let mut members =
        snapshots::matching(cx, |it| it.group_id.is_some() && it.name == request.name);
    if members.is_empty() {
        members = cut(cx, request)?;
    }
    if !are_the_same(
        &request.source_volume_ids,
        members.iter().map(|it| &it.source_volume_id),
    ) || members.iter().any(|it| it.parameters != request.parameters)
    {
        let message = format!("{} exists with other sources or parameters", request.name);
        return Err(Status::already_exists(message));
    }
    let mut group = poll(cx, members)?;
    group.group_snapshot_id = cx.announce(group.group_snapshot_id);
    Ok(csi::CreateVolumeGroupSnapshotResponse {
        group_snapshot: Some(group),
    })
}

fn cut(
    cx: &mut Context<'_>,
    request: &csi::CreateVolumeGroupSnapshotRequest,
) -> Reply<Vec<Snapshot>> {
    let group_id = Some(cx.backend.new_id("group"));
    let mut members = Vec::new();
    for volume in &request.source_volume_ids {
        let single = csi::CreateSnapshotRequest {
            name: request.name.clone(),
            source_volume_id: volume.clone(),
            parameters: request.parameters.clone(),
            ..Default::default()
        };
        members.push(Snapshot {
            group_id: group_id.clone(),
            ..snapshots::plan(cx, &single)?
        });
    }
    let copy = |it: &Snapshot| -> Reply<()> {
        Ok(cx
            .data
            .copy(&cx.volume(&it.source_volume_id)?.data_path, &it.data_path)?)
    };
    (members.iter().try_for_each(copy))
        .inspect_err(|_| members.iter().for_each(|it| cx.data.remove(&it.data_path)))?;
    cx.commit(Change::Together(
        members.iter().cloned().map(Change::Snapshot).collect(),
    ))?;
    Ok(members)
}

/// None, if there is no such group. A caller has to name them all.
fn members(cx: &Context<'_>, id: &str, named: &[String]) -> Reply<Vec<Snapshot>> {
    required("group_snapshot_id", id)?;
    let members = snapshots::matching(cx, |it| it.group_id.as_deref() == Some(id));
    if !members.is_empty() && !are_the_same(named, members.iter().map(|it| &it.id)) {
        return Err(Status::invalid_argument(format!(
            "snapshot_ids are not those of {id}"
        )));
    }
    Ok(members)
}

pub(super) fn delete(
    cx: &mut Context<'_>,
    request: &csi::DeleteVolumeGroupSnapshotRequest,
) -> Reply<csi::DeleteVolumeGroupSnapshotResponse> {
    let id = &request.group_snapshot_id;
    match members(cx, id, &request.snapshot_ids)?.as_slice() {
        [] => cx.already_gone("group snapshot", id)?,
        members => snapshots::erase(cx, members)?,
    }
    Ok(csi::DeleteVolumeGroupSnapshotResponse {})
}

pub(super) fn get(
    cx: &mut Context<'_>,
    request: &csi::GetVolumeGroupSnapshotRequest,
) -> Reply<csi::GetVolumeGroupSnapshotResponse> {
    let id = &request.group_snapshot_id;
    let members = members(cx, id, &request.snapshot_ids)?;
    if members.is_empty() {
        return Err(not_found("group snapshot", id));
    }
    Ok(csi::GetVolumeGroupSnapshotResponse {
        group_snapshot: Some(poll(cx, members)?),
    })
}
