//! The calls in which the plugin describes itself.

use csi_proto::{
    self as csi, controller_service_capability as controller, node_service_capability as node,
    plugin_capability::{self as plugin, service, volume_expansion},
};
use tonic::Status;

use super::{Context, Reply};
use crate::{Capability as C, Quirk};

pub(super) fn plugin(
    cx: &mut Context<'_>,
    _: &csi::GetPluginInfoRequest,
) -> Reply<csi::GetPluginInfoResponse> {
    Ok(csi::GetPluginInfoResponse {
        name: cx.settings.driver_name.clone(),
        vendor_version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    })
}

pub(super) fn probe(cx: &mut Context<'_>, _: &csi::ProbeRequest) -> Reply<csi::ProbeResponse> {
    let ready = !cx.quirks.has(&Quirk::NotReady);
    let unset = ready && cx.quirks.has(&Quirk::ReadyUnset);
    Ok(csi::ProbeResponse {
        ready: (!unset).then_some(ready),
    })
}

/// The wire values of those capabilities that are on.
fn advertised<T: Copy + Into<i32>>(cx: &Context<'_>, all: &[(C, T)]) -> Vec<i32> {
    let on = all.iter().filter(|(capability, _)| cx.has(*capability));
    let values: Vec<i32> = on.map(|(_, value)| (*value).into()).collect();
    values.repeat(1 + usize::from(cx.quirks.has(&Quirk::RepeatEntries)))
}

pub(super) fn plugin_capabilities(
    cx: &mut Context<'_>,
    _: &csi::GetPluginCapabilitiesRequest,
) -> Reply<csi::GetPluginCapabilitiesResponse> {
    use service::Type as T;
    let all = [
        (C::ControllerService, T::ControllerService),
        (C::GroupSnapshots, T::GroupControllerService),
        (
            C::VolumeAccessibilityConstraints,
            T::VolumeAccessibilityConstraints,
        ),
    ];
    let services = advertised(cx, &all).into_iter();
    let services = services.map(|r#type| plugin::Type::Service(plugin::Service { r#type }));
    let expands = cx.has(C::ExpandVolume) || cx.has(C::NodeExpandVolume);
    let expansion = (expands && !cx.quirks.has(&Quirk::NoExpansionMode)).then(|| {
        let when = if cx.has(C::OnlineExpansion) {
            volume_expansion::Type::Online
        } else {
            volume_expansion::Type::Offline
        };
        plugin::Type::VolumeExpansion(plugin::VolumeExpansion {
            r#type: when.into(),
        })
    });
    let wrap = |kind| csi::PluginCapability { r#type: Some(kind) };
    Ok(csi::GetPluginCapabilitiesResponse {
        capabilities: services.chain(expansion).map(wrap).collect(),
    })
}

pub(super) fn controller_capabilities(
    cx: &mut Context<'_>,
    _: &csi::ControllerGetCapabilitiesRequest,
) -> Reply<csi::ControllerGetCapabilitiesResponse> {
    use controller::rpc::Type as T;
    let all = [
        (C::CreateDeleteVolume, T::CreateDeleteVolume),
        (C::PublishUnpublishVolume, T::PublishUnpublishVolume),
        (C::ListVolumes, T::ListVolumes),
        (C::GetCapacity, T::GetCapacity),
        (C::CreateDeleteSnapshot, T::CreateDeleteSnapshot),
        (C::ListSnapshots, T::ListSnapshots),
        (C::CloneVolume, T::CloneVolume),
        (C::PublishReadonly, T::PublishReadonly),
        (C::ExpandVolume, T::ExpandVolume),
        (C::ListVolumesPublishedNodes, T::ListVolumesPublishedNodes),
        (C::VolumeCondition, T::VolumeCondition),
        (C::GetVolume, T::GetVolume),
        (C::SingleNodeMultiWriter, T::SingleNodeMultiWriter),
        (C::ModifyVolume, T::ModifyVolume),
        (C::GetSnapshot, T::GetSnapshot),
    ];
    let wrap = |r#type| csi::ControllerServiceCapability {
        r#type: Some(controller::Type::Rpc(controller::Rpc { r#type })),
    };
    Ok(csi::ControllerGetCapabilitiesResponse {
        capabilities: advertised(cx, &all).into_iter().map(wrap).collect(),
    })
}

pub(super) fn node_capabilities(
    cx: &mut Context<'_>,
    _: &csi::NodeGetCapabilitiesRequest,
) -> Reply<csi::NodeGetCapabilitiesResponse> {
    use node::rpc::Type as T;
    let all = [
        (C::StageUnstageVolume, T::StageUnstageVolume),
        (C::GetVolumeStats, T::GetVolumeStats),
        (C::GetVolumeHealth, T::GetVolumeHealth),
        (C::VolumeMountGroup, T::VolumeMountGroup),
        (C::NodeExpandVolume, T::ExpandVolume),
        (C::VolumeCondition, T::VolumeCondition),
        (C::SingleNodeMultiWriter, T::SingleNodeMultiWriter),
    ];
    let wrap = |r#type| csi::NodeServiceCapability {
        r#type: Some(node::Type::Rpc(node::Rpc { r#type })),
    };
    Ok(csi::NodeGetCapabilitiesResponse {
        capabilities: advertised(cx, &all).into_iter().map(wrap).collect(),
    })
}

pub(super) fn node(
    cx: &mut Context<'_>,
    _: &csi::NodeGetInfoRequest,
) -> Reply<csi::NodeGetInfoResponse> {
    if cx.quirks.has(&Quirk::NoNodeInfo) {
        return Err(Status::unimplemented("NodeGetInfo is not served here"));
    }
    Ok(csi::NodeGetInfoResponse {
        node_id: cx.node.id.clone(),
        max_volumes_per_node: cx.settings.max_volumes_per_node.into(),
        accessible_topology: super::listing::topology(cx, &cx.node.topology),
    })
}

pub(super) fn capacity(
    cx: &mut Context<'_>,
    request: &csi::GetCapacityRequest,
) -> Reply<csi::GetCapacityResponse> {
    let mut free = cx.free_bytes();
    if let Some(place) = &request.accessible_topology {
        cx.demand(C::VolumeAccessibilityConstraints, "accessible_topology")?;
        if !cx.nodes.iter().any(|node| node.is_in(&place.segments)) {
            free = 0;
        }
    }
    Ok(csi::GetCapacityResponse {
        available_capacity: free,
        maximum_volume_size: Some(free),
        minimum_volume_size: None,
    })
}
