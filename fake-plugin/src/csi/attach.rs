//! Attaching volumes to nodes.

use csi_proto as csi;
use tonic::Status;

use super::{
    Context, Reply,
    checks::{Use, passed_back, required},
    context::not_found,
};
use crate::{Attachment, Capability, rpc::Service, state::Map};

pub(super) fn publish_context(volume_id: &str, node: &str) -> Map {
    [("attachment".into(), format!("{volume_id}@{node}"))].into()
}

pub(super) fn attach(
    cx: &mut Context<'_>,
    request: &csi::ControllerPublishVolumeRequest,
) -> Reply<csi::ControllerPublishVolumeResponse> {
    let (id, node) = (&request.volume_id, &request.node_id);
    required("node_id", node)?;
    let usage_wanted = Use::of(cx, request.volume_capability.as_ref())?;
    let volume = cx.volume(id)?;
    usage_wanted.suits(&volume)?;
    passed_back(
        "volume_context",
        &request.volume_context,
        &cx.settings.volume_context,
    )?;
    if request.readonly {
        cx.demand(Capability::PublishReadonly, "readonly")?;
    }
    match check_node(cx, node, &volume.topology) {
        Err(_) if !volume.replica.is_empty() => check_node(cx, node, &volume.replica)?,
        checked => checked?,
    }

    let wanted = Attachment {
        volume_id: id.clone(),
        node: node.clone(),
        read_only: request.readonly,
        multi_node: usage_wanted.is_multi_node(),
    };
    let mut usage = cx.backend.usage(id);
    match usage.attachments.iter().find(|it| it.node == *node) {
        Some(existing) if *existing == wanted => {}
        Some(_) => {
            let message = format!("{id} is attached to {node} in another mode");
            return Err(Status::already_exists(message));
        }
        None => {
            let exclusive = |other: &&Attachment| !(other.multi_node && wanted.multi_node);
            if let Some(other) = usage.attachments.iter().find(exclusive) {
                cx.out_of_order(format!("{id} is still attached to {}", other.node))?;
            }
            check_slots(cx, node)?;
            usage.attachments.push(wanted);
            cx.commit_usage(id, &usage)?;
        }
    }
    Ok(csi::ControllerPublishVolumeResponse {
        publish_context: publish_context(id, node),
    })
}

fn check_node(cx: &Context<'_>, id: &str, topology: &Map) -> Reply<()> {
    let nodes = || (cx.nodes.iter()).filter(|it| it.services.include(Service::Node));
    match nodes().find(|node| node.id == id) {
        Some(node) if node.is_in(topology) => Ok(()),
        Some(_) => Err(Status::failed_precondition(format!(
            "{id} is outside the volume's topology"
        ))),
        // A controller on its own cannot know which nodes there are.
        None if nodes().next().is_none() => Ok(()),
        None => Err(not_found("node", id)),
    }
}

fn check_slots(cx: &Context<'_>, node: &str) -> Reply<()> {
    let slots = cx.settings.max_volumes_per_node as usize;
    let attachments = cx.backend.usages.values().flat_map(|it| &it.attachments);
    if slots > 0 && attachments.filter(|it| it.node == node).count() >= slots {
        let message = format!("{node} already has {slots} volumes attached");
        return Err(Status::resource_exhausted(message));
    }
    Ok(())
}

pub(super) fn detach(
    cx: &mut Context<'_>,
    request: &csi::ControllerUnpublishVolumeRequest,
) -> Reply<csi::ControllerUnpublishVolumeResponse> {
    let id = &request.volume_id;
    required("volume_id", id)?;
    match cx.backend.volumes.get(id) {
        None => cx.already_gone("volume", id)?,
        Some(volume) if !cx.sees(volume) => {
            cx.already_gone("volume", id)?;
            return Ok(csi::ControllerUnpublishVolumeResponse {});
        }
        Some(_) => {}
    }
    let meant = |node: &str| request.node_id.is_empty() || request.node_id == node;
    let mut usage = cx.backend.usage(id);
    if usage.attachments.iter().any(|it| meant(&it.node)) {
        // A mount from before its node got a new id still rests on the old id's attachment.
        let renamed = cx.backend.present_id(&request.node_id);
        let has_own = usage.attachments.iter().any(|it| it.node == renamed);
        let loses_it = |node: &str| meant(node) || (node == renamed && !has_own);
        if let Some(mounted) = usage.describe_mounts(loses_it) {
            cx.out_of_order(format!("{id} is still {mounted}"))?;
        }
        usage.attachments.retain(|it| !meant(&it.node));
        usage.lost_stagings.retain(|it| !meant(&it.node));
        cx.commit_usage(id, &usage)?;
    }
    Ok(csi::ControllerUnpublishVolumeResponse {})
}
