//! Growing volumes, and reporting their size and health on a node.

use std::path::Path;

use csi_proto::{self as csi, volume_usage::Unit};
use tonic::Status;

use super::{
    Context, Reply,
    checks::{Sizes, missing, required},
    listing,
};
use crate::{Access, Capability, Quirk, Volume, backend::Change, script::quirk_value};

const BYTES_PER_INODE: i64 = 16 * 1024;

fn grow(cx: &mut Context<'_>, volume: &mut Volume, sizes: Sizes) -> Reply<()> {
    let bytes = sizes.pick(Some(volume.capacity_bytes))?;
    let bytes = quirk_value!(cx.quirks, Capacity).unwrap_or(bytes);
    cx.check_room(bytes.saturating_sub(volume.capacity_bytes))?;
    volume.capacity_bytes = bytes;
    Ok(cx.data.provide(volume)?)
}

pub(super) fn on_controller(
    cx: &mut Context<'_>,
    request: &csi::ControllerExpandVolumeRequest,
) -> Reply<csi::ControllerExpandVolumeResponse> {
    let range = request
        .capacity_range
        .ok_or_else(|| missing("capacity_range"))?;
    let sizes = Sizes::of(Some(range))?;
    let mut volume = cx.volume(&request.volume_id)?;
    if cx.has_directories() {
        // A directory has no size to change.
        return Ok(csi::ControllerExpandVolumeResponse {
            capacity_bytes: sizes.least,
            node_expansion_required: false,
        });
    }
    if sizes.least > volume.capacity_bytes
        && !cx.has(Capability::OnlineExpansion)
        && let Some(usage) = cx.backend.usage(&volume.id).describe()
    {
        cx.out_of_order(format!(
            "expansion is offline, but {} is {usage}",
            volume.id
        ))?;
    }
    grow(cx, &mut volume, sizes)?;
    let node_expansion_required =
        cx.has(Capability::NodeExpandVolume) && !cx.quirks.has(&Quirk::NoNodeStep);
    if !node_expansion_required {
        cx.mounter.refresh_size(&volume)?;
        volume.node_capacity_bytes = volume.capacity_bytes;
    }
    let capacity_bytes = volume.capacity_bytes;
    cx.commit(Change::Volume(volume))?;
    Ok(csi::ControllerExpandVolumeResponse {
        capacity_bytes,
        node_expansion_required,
    })
}

/// The volume, if this node has it staged or published at `path`.
fn mounted_at(cx: &Context<'_>, id: &str, path: &str) -> Reply<Option<Volume>> {
    required("volume_path", path)?;
    let (volume, usage) = (cx.volume(id)?, cx.backend.usage(id));
    let stagings = usage.stagings.iter().map(|it| (&it.node, &it.path));
    let mut places = stagings.chain(usage.publications.iter().map(|it| (&it.node, &it.path)));
    let found = places.any(|(node, place)| *node == cx.node.id && place == Path::new(path));
    Ok(found.then_some(volume))
}

pub(super) fn on_node(
    cx: &mut Context<'_>,
    request: &csi::NodeExpandVolumeRequest,
) -> Reply<csi::NodeExpandVolumeResponse> {
    let (id, path) = (&request.volume_id, &request.volume_path);
    let sizes = Sizes::of(request.capacity_range)?;
    if mounted_at(cx, id, path)?.is_none() {
        cx.out_of_order(format!("{id} is neither staged nor published at {path}"))?;
    }
    let mut volume = cx.volume(id)?;
    if sizes.least > volume.capacity_bytes {
        if cx.has(Capability::ExpandVolume) {
            cx.out_of_order(format!("the controller has not expanded {id} that far"))?;
        }
        grow(cx, &mut volume, sizes)?;
    }
    cx.mounter.refresh_size(&volume)?;
    let capacity_bytes = volume.capacity_bytes;
    if !cx.quirks.has(&Quirk::GrowsLater) {
        volume.node_capacity_bytes = capacity_bytes;
    }
    cx.commit(Change::Volume(volume))?;
    Ok(csi::NodeExpandVolumeResponse { capacity_bytes })
}

pub(super) fn stats(
    cx: &mut Context<'_>,
    request: &csi::NodeGetVolumeStatsRequest,
) -> Reply<csi::NodeGetVolumeStatsResponse> {
    let (id, path) = (&request.volume_id, &request.volume_path);
    let volume = mounted_at(cx, id, path)?
        .ok_or_else(|| Status::not_found(format!("{id} is not at {path}")))?;
    let figures = |unit: Unit, total: i64, used: i64| csi::VolumeUsage {
        available: total.saturating_sub(used).max(0),
        total,
        used,
        unit: unit.into(),
    };
    let problem =
        quirk_value!(cx.quirks, Unhealthy).filter(|_| cx.has(Capability::VolumeCondition));
    let total = volume.node_capacity_bytes;
    let usage = match volume.access {
        Access::Block => vec![csi::VolumeUsage {
            total,
            unit: Unit::Bytes.into(),
            ..Default::default()
        }],
        Access::Mount => {
            let (bytes, inodes) = cx.data.used(&volume);
            vec![
                figures(Unit::Bytes, total, bytes),
                figures(Unit::Inodes, total / BYTES_PER_INODE, inodes),
            ]
        }
    };
    Ok(csi::NodeGetVolumeStatsResponse {
        usage,
        volume_condition: listing::condition(cx, problem.as_deref()),
    })
}

pub(super) fn health(
    cx: &mut Context<'_>,
    request: &csi::NodeGetVolumeHealthRequest,
) -> Reply<csi::NodeGetVolumeHealthResponse> {
    let entry = |message| csi::volume_health::VolumeHealthEntry {
        status: csi::VolumeHealthErrorType::Degraded.into(),
        reason: "Scripted".into(),
        message,
    };
    Ok(csi::NodeGetVolumeHealthResponse {
        volume_health: Some(csi::VolumeHealth {
            volume_id: cx.volume(&request.volume_id)?.id,
            health_statuses: Vec::from_iter(quirk_value!(cx.quirks, Unhealthy).map(entry)),
        }),
    })
}
