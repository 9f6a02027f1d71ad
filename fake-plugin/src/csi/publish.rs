//! Staging and publishing volumes on a node.

use std::path::Path;

use csi_proto::{self as csi, volume_capability::AccessType};
use tonic::Status;

use super::{
    Context, Reply, attach,
    checks::{self, Use, passed_back, required},
    context::not_found,
    directories,
    volumes::SIZE_KEY,
};
use crate::{
    Capability, Layout, Publication, Quirk, Staging, Volume,
    backend::{Change, Usage},
    script::quirk_value,
    state::Map,
};

/// The checks that staging and publishing share.
fn usable(
    cx: &mut Context<'_>,
    id: &str,
    wanted: Use,
    (volume_context, publish_context): (&Map, &Map),
) -> Reply<(Volume, Usage)> {
    let volume = if cx.has_directories() {
        directories::to_publish(cx, id, volume_context)?
    } else {
        cx.volume(id)?
    };
    let (usage, node) = (cx.backend.usage(id), cx.node.id.clone());
    wanted.suits(&volume)?;
    passed_back(
        "volume_context",
        volume_context,
        &cx.settings.volume_context,
    )?;
    if !cx.has(Capability::PublishUnpublishVolume) {
        let elsewhere = usage.describe_mounts(|other| other != node);
        if let Some(mounted) = elsewhere.filter(|_| !wanted.is_multi_node()) {
            cx.out_of_order(format!("{id} is still {mounted} on another node"))?;
        }
    } else if usage.attachments.iter().any(|it| it.node == node) {
        let given = attach::publish_context(id, &node);
        passed_back("publish_context", publish_context, &given)?;
    } else {
        cx.out_of_order(format!("{id} is not attached to {node}"))?;
    }
    cx.data.provide(&volume)?;
    Ok((volume, usage))
}

/// Notes the file system that a blank volume gets at its first use.
fn format(cx: &mut Context<'_>, id: &str, capability: &Option<csi::VolumeCapability>) -> Reply<()> {
    if let Some(default) = quirk_value!(cx.quirks, DefaultFsType)
        && let Some(AccessType::Mount(mount)) =
            capability.as_ref().and_then(|it| it.access_type.as_ref())
        && let Some(volume) = cx.backend.volumes.get(id).filter(|it| it.fs_type.is_none())
    {
        let named = Some(mount.fs_type.clone()).filter(|it| !it.is_empty());
        let fs_type = named.or(Some(default));
        cx.commit(Change::Volume(Volume {
            fs_type,
            ..volume.clone()
        }))?;
    }
    Ok(())
}

/// Refuses a path that another volume or node has. The nodes share one kernel.
fn check_unshared(cx: &Context<'_>, id: &str, path: &Path) -> Reply<()> {
    match cx.backend.owner(path) {
        Some((other, node)) if other != id || node != cx.node.id => {
            let message = format!("{} is in use for {other}", path.display());
            Err(Status::already_exists(message))
        }
        Some(_) | None => Ok(()),
    }
}

fn check_flags(cx: &Context<'_>, capability: &Option<csi::VolumeCapability>) -> Reply<()> {
    if let Some(AccessType::Mount(mount)) =
        capability.as_ref().and_then(|it| it.access_type.as_ref())
        && let Some(flag) = (mount.mount_flags.iter())
            .find(|flag| cx.quirks.has(&Quirk::RefuseFlag((*flag).clone())))
    {
        return Err(Status::invalid_argument(format!(
            "unknown mount flag {flag}"
        )));
    }
    Ok(())
}

/// For a path that is on record already.
fn check_repeat(cx: &Context<'_>, id: &str, path: &Path) -> Reply<()> {
    if cx.quirks.has(&Quirk::RefuseRepublish) {
        let message = format!("{id} is already at {}", path.display());
        return Err(Status::failed_precondition(message));
    }
    Ok(())
}

fn check_directory(cx: &Context<'_>, directory: &Path) -> Reply<()> {
    if cx.mounter.is_directory(directory) {
        return Ok(());
    }
    let message = format!("the host must create {}", directory.display());
    Err(Status::failed_precondition(message))
}

/// Teardown works for a volume that has been removed under its mounts.
fn volume_to_release(cx: &Context<'_>, id: &str) -> Reply<Volume> {
    if cx.has_directories() {
        return cx.volume(id);
    }
    if cx.backend.volumes.get(id).is_none() {
        cx.already_gone("volume", id)?;
    }
    let volume = cx.backend.volumes.get_even_deleted(id);
    volume.cloned().ok_or_else(|| not_found("volume", id))
}

fn staging(cx: &Context<'_>, id: &str, path: &Path) -> Staging {
    let layout = if cx.quirks.has(&Quirk::StageBelow) {
        Layout::Below
    } else if cx.quirks.has(&Quirk::StageScratch) {
        Layout::Scratch
    } else {
        Layout::Direct
    };
    Staging {
        volume_id: id.into(),
        node: cx.node.id.clone(),
        path: path.into(),
        layout,
    }
}

pub(super) fn stage(
    cx: &mut Context<'_>,
    request: &csi::NodeStageVolumeRequest,
) -> Reply<csi::NodeStageVolumeResponse> {
    let id = &request.volume_id;
    let path = checks::path("staging_target_path", &request.staging_target_path)?;
    let wanted = Use::of(cx, request.volume_capability.as_ref())?;
    let contexts = (&request.volume_context, &request.publish_context);
    let (volume, before) = usable(cx, id, wanted, contexts)?;
    check_flags(cx, &request.volume_capability)?;
    check_directory(cx, path)?;
    check_unshared(cx, id, path)?;
    format(cx, id, &request.volume_capability)?;
    if cx.quirks.has(&Quirk::SizeFromContext)
        && let Some(Ok(node_capacity_bytes)) =
            request.volume_context.get(SIZE_KEY).map(|it| it.parse())
    {
        cx.commit(Change::Volume(Volume {
            node_capacity_bytes,
            ..cx.volume(id)?
        }))?;
    }

    let staging = staging(cx, id, path);
    let mut usage = before.clone();
    if usage.stagings.contains(&staging) {
        check_repeat(cx, id, path)?;
    } else {
        if let Some(other) = usage.stagings.iter().find(|it| it.node == staging.node) {
            cx.out_of_order(format!(
                "{id} is already staged at {}",
                other.path.display()
            ))?;
        }
        usage.lost_stagings.retain(|it| it.node != staging.node);
        usage.stagings.push(staging.clone());
        cx.commit_usage(id, &usage)?;
    }
    if let Err(error) = cx.mounter.stage(&volume, &staging) {
        cx.commit_usage(id, &before)?;
        return Err(error.into());
    }
    Ok(csi::NodeStageVolumeResponse {})
}

pub(super) fn unstage(
    cx: &mut Context<'_>,
    request: &csi::NodeUnstageVolumeRequest,
) -> Reply<csi::NodeUnstageVolumeResponse> {
    let (id, node) = (&request.volume_id, cx.node.id.clone());
    required("volume_id", id)?;
    let path = checks::path("staging_target_path", &request.staging_target_path)?;
    let (volume, staging) = (volume_to_release(cx, id)?, staging(cx, id, path));

    let mut usage = cx.backend.usage(id);
    let meant = |it: &Staging| it.node == node && it.path == path;
    if usage.stagings.iter().any(meant) {
        if let Some(left) = usage.publications.iter().find(|it| it.node == node) {
            cx.out_of_order(format!(
                "{id} is still published at {}",
                left.path.display()
            ))?;
        }
        cx.mounter.unstage(&staging, cx.quirks)?;
    }
    cx.mounter.clear(&staging)?;
    usage.stagings.retain(|it| !meant(it));
    usage.lost_stagings.retain(|it| !meant(it));
    if staging.layout == Layout::Below {
        cx.mounter.free_devices(&volume, &usage)?;
    }
    cx.commit_usage(id, &usage)?;
    Ok(csi::NodeUnstageVolumeResponse {})
}

/// Whether the staging directory has lost its mount. Like most real
/// drivers, this one then publishes whatever is there, and answers OK.
fn is_bare(cx: &mut Context<'_>, volume: &Volume, usage: &Usage, staging: &Staging) -> Reply<bool> {
    if !cx.has(Capability::StageUnstageVolume) {
        return Ok(false);
    }
    let path = &staging.path;
    let meant = |it: &Staging| it.node == staging.node && it.path == *path;
    let recorded = usage.stagings.iter().any(meant);
    if recorded && cx.mounter.is_staged(volume, staging) {
        return Ok(false);
    }
    if staging.mounts(volume.access) && (recorded || usage.lost_stagings.iter().any(meant)) {
        cx.notes.out_of_order = true;
        return Ok(true);
    }
    cx.out_of_order(format!("{} is not staged at {path:?}", volume.id))?;
    Ok(false)
}

pub(super) fn publish(
    cx: &mut Context<'_>,
    request: &csi::NodePublishVolumeRequest,
) -> Reply<csi::NodePublishVolumeResponse> {
    let (id, node) = (&request.volume_id, cx.node.id.clone());
    let target = checks::path("target_path", &request.target_path)?;
    let wanted = Use::of(cx, request.volume_capability.as_ref())?;
    let contexts = (&request.volume_context, &request.publish_context);
    let (volume, before) = usable(cx, id, wanted, contexts)?;
    check_flags(cx, &request.volume_capability)?;
    if before
        .publications
        .iter()
        .any(|it| it.node == node && it.path == target)
    {
        check_repeat(cx, id, target)?;
    }
    let staging = &staging(cx, id, Path::new(&request.staging_target_path));
    let hollow = is_bare(cx, &volume, &before, staging)?;
    check_directory(cx, target.parent().unwrap_or(target))?;
    check_unshared(cx, id, target)?;
    format(cx, id, &request.volume_capability)?;

    let attached_read_only = (before.attachments.iter()).any(|it| it.node == node && it.read_only);
    let publication = Publication {
        volume_id: id.clone(),
        node: node.clone(),
        path: target.into(),
        read_only: request.readonly || wanted.is_read_only() || attached_read_only,
        hollow,
    };
    let mut usage = before.clone();
    match before.publications.iter().find(|it| it.path == target) {
        Some(existing) if existing.read_only != publication.read_only => {
            let message = format!("{id} is published there with another readonly flag");
            return Err(Status::already_exists(message));
        }
        Some(existing) if existing.hollow != publication.hollow => {
            // That something is mounted there is all that a real driver looks for.
            if cx.mounter.occupies(target) {
                return Ok(csi::NodePublishVolumeResponse {});
            }
            usage.publications.retain(|it| it.path != target);
            usage.publications.push(publication.clone());
            cx.commit_usage(id, &usage)?;
        }
        Some(_) => {}
        None => {
            let other = before.publications.iter().find(|it| it.node == node);
            if let Some(other) = other.filter(|_| !wanted.allows_several_targets()) {
                cx.out_of_order(format!(
                    "{id} is already published at {}",
                    other.path.display()
                ))?;
            }
            usage.publications.push(publication.clone());
            cx.commit_usage(id, &usage)?;
        }
    }
    let staging = cx.has(Capability::StageUnstageVolume).then_some(staging);
    if let Err(error) = cx
        .mounter
        .publish(&volume, &publication, staging, cx.quirks)
    {
        if usage != before {
            cx.mounter.unpublish(target, cx.quirks)?;
            cx.mounter.free_devices(&volume, &before)?;
            cx.commit_usage(id, &before)?;
        }
        return Err(error.into());
    }
    Ok(csi::NodePublishVolumeResponse {})
}

pub(super) fn unpublish(
    cx: &mut Context<'_>,
    request: &csi::NodeUnpublishVolumeRequest,
) -> Reply<csi::NodeUnpublishVolumeResponse> {
    let id = &request.volume_id;
    required("volume_id", id)?;
    let target = checks::path("target_path", &request.target_path)?;
    let volume = volume_to_release(cx, id)?;

    let mut usage = cx.backend.usage(id);
    let meant = |it: &Publication| it.node == cx.node.id && it.path == target;
    let Some(index) = usage.publications.iter().position(meant) else {
        cx.mounter.remove_placeholder(target);
        return Ok(csi::NodeUnpublishVolumeResponse {});
    };
    usage.publications.remove(index);
    cx.mounter.unpublish(target, cx.quirks)?;
    cx.mounter.free_devices(&volume, &usage)?;
    if cx.quirks.has(&Quirk::MustRemoveTarget) && target.exists() {
        std::fs::remove_dir(target).map_err(crate::Error::at(target))?;
    }
    if cx.quirks.has(&Quirk::LeaveFiles) {
        cx.mounter.litter(target)?;
    }
    cx.commit_usage(id, &usage)?;
    Ok(csi::NodeUnpublishVolumeResponse {})
}
