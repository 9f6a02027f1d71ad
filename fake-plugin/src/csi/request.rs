//! Requests of every method as one type.

use std::mem;

use csi_proto as csi;
use prost::{Message, bytes::Bytes};
use tonic::Status;

use super::{Context, Reply, attach, expand, groups, info, listing, publish, snapshots, volumes};
use crate::{Rpc, backend::Backend, node::Node, state::Map};

macro_rules! requests {
    ($($rpc:ident($message:ident $(, $secrets:ident)?) => $handler:path,)*) => {
        pub(crate) enum Request {
            $($rpc(csi::$message),)*
        }

        impl Request {
            pub fn decode(rpc: Rpc, message: Bytes) -> Reply<Self> {
                match rpc {
                    $(Rpc::$rpc => Message::decode(message).map(Self::$rpc),)*
                }
                .map_err(|error| Status::invalid_argument(error.to_string()))
            }

            fn rpc(&self) -> Rpc {
                match self {
                    $(Self::$rpc(_) => Rpc::$rpc,)*
                }
            }

            pub fn encode(&self) -> Vec<u8> {
                match self {
                    $(Self::$rpc(request) => request.encode_to_vec(),)*
                }
            }

            pub fn describe(&self) -> String {
                match self {
                    $(Self::$rpc(request) => format!("{request:?}"),)*
                }
            }

            /// `None` for a method that carries no secrets.
            pub fn take_secrets(&mut self) -> Option<Map> {
                match self {
                    $(Self::$rpc(_request) => {
                        None$(.or(Some(mem::take(&mut _request.$secrets))))?
                    })*
                }
            }

            pub fn execute(&self, cx: &mut Context<'_>) -> Reply<Vec<u8>> {
                match self {
                    $(Self::$rpc(request) => Ok($handler(cx, request)?.encode_to_vec()),)*
                }
            }
        }
    };
}

requests! {
    GetPluginInfo(GetPluginInfoRequest) => info::plugin,
    GetPluginCapabilities(GetPluginCapabilitiesRequest) => info::plugin_capabilities,
    Probe(ProbeRequest) => info::probe,
    CreateVolume(CreateVolumeRequest, secrets) => volumes::create,
    DeleteVolume(DeleteVolumeRequest, secrets) => volumes::delete,
    ControllerPublishVolume(ControllerPublishVolumeRequest, secrets) => attach::attach,
    ControllerUnpublishVolume(ControllerUnpublishVolumeRequest, secrets) => attach::detach,
    ValidateVolumeCapabilities(ValidateVolumeCapabilitiesRequest, secrets) => volumes::validate,
    ListVolumes(ListVolumesRequest) => listing::volumes,
    GetCapacity(GetCapacityRequest) => info::capacity,
    ControllerGetCapabilities(ControllerGetCapabilitiesRequest) => info::controller_capabilities,
    CreateSnapshot(CreateSnapshotRequest, secrets) => snapshots::create,
    DeleteSnapshot(DeleteSnapshotRequest, secrets) => snapshots::delete,
    ListSnapshots(ListSnapshotsRequest, secrets) => listing::snapshots,
    GetSnapshot(GetSnapshotRequest, secrets) => snapshots::get,
    ControllerExpandVolume(ControllerExpandVolumeRequest, secrets) => expand::on_controller,
    ControllerGetVolume(ControllerGetVolumeRequest) => listing::volume,
    ControllerModifyVolume(ControllerModifyVolumeRequest, secrets) => volumes::modify,
    GroupControllerGetCapabilities(GroupControllerGetCapabilitiesRequest) => groups::capabilities,
    CreateVolumeGroupSnapshot(CreateVolumeGroupSnapshotRequest, secrets) => groups::create,
    DeleteVolumeGroupSnapshot(DeleteVolumeGroupSnapshotRequest, secrets) => groups::delete,
    GetVolumeGroupSnapshot(GetVolumeGroupSnapshotRequest, secrets) => groups::get,
    NodeStageVolume(NodeStageVolumeRequest, secrets) => publish::stage,
    NodeUnstageVolume(NodeUnstageVolumeRequest) => publish::unstage,
    NodePublishVolume(NodePublishVolumeRequest, secrets) => publish::publish,
    NodeUnpublishVolume(NodeUnpublishVolumeRequest) => publish::unpublish,
    NodeGetVolumeStats(NodeGetVolumeStatsRequest) => expand::stats,
    NodeGetVolumeHealth(NodeGetVolumeHealthRequest) => expand::health,
    NodeExpandVolume(NodeExpandVolumeRequest, secrets) => expand::on_node,
    NodeGetCapabilities(NodeGetCapabilitiesRequest) => info::node_capabilities,
    NodeGetInfo(NodeGetInfoRequest) => info::node,
}

/// What a call is about, for locks, faults and the call log.
pub(crate) struct Subject {
    pub rpc: Rpc,
    /// What the call locks: the name or id that the request itself gives.
    pub key: String,
    pub name: Option<String>,
    pub id: Option<String>,
    pub node: String,
    pub parameters: Map,
}

impl Request {
    pub fn subject(&self, endpoint: &Node) -> Subject {
        let (mut create, mut id, mut node) = (None, None, &endpoint.id);
        match self {
            Self::CreateVolume(r) => create = Some(("volume", &r.name, &r.parameters)),
            Self::CreateSnapshot(r) => create = Some(("snapshot", &r.name, &r.parameters)),
            Self::CreateVolumeGroupSnapshot(r) => create = Some(("group", &r.name, &r.parameters)),
            Self::DeleteVolumeGroupSnapshot(r) => id = Some(&r.group_snapshot_id),
            Self::GetVolumeGroupSnapshot(r) => id = Some(&r.group_snapshot_id),
            Self::ControllerPublishVolume(r) => (id, node) = (Some(&r.volume_id), &r.node_id),
            Self::ControllerUnpublishVolume(r) => (id, node) = (Some(&r.volume_id), &r.node_id),
            Self::DeleteVolume(r) => id = Some(&r.volume_id),
            Self::ValidateVolumeCapabilities(r) => id = Some(&r.volume_id),
            Self::ControllerExpandVolume(r) => id = Some(&r.volume_id),
            Self::ControllerGetVolume(r) => id = Some(&r.volume_id),
            Self::ControllerModifyVolume(r) => id = Some(&r.volume_id),
            Self::NodeStageVolume(r) => id = Some(&r.volume_id),
            Self::NodeUnstageVolume(r) => id = Some(&r.volume_id),
            Self::NodePublishVolume(r) => id = Some(&r.volume_id),
            Self::NodeUnpublishVolume(r) => id = Some(&r.volume_id),
            Self::NodeGetVolumeStats(r) => id = Some(&r.volume_id),
            Self::NodeGetVolumeHealth(r) => id = Some(&r.volume_id),
            Self::NodeExpandVolume(r) => id = Some(&r.volume_id),
            Self::DeleteSnapshot(r) => id = Some(&r.snapshot_id),
            Self::GetSnapshot(r) => id = Some(&r.snapshot_id),
            Self::ListSnapshots(r) => id = Some(&r.snapshot_id).filter(|id| !id.is_empty()),
            Self::GetPluginInfo(_)
            | Self::GetPluginCapabilities(_)
            | Self::Probe(_)
            | Self::ListVolumes(_)
            | Self::GetCapacity(_)
            | Self::ControllerGetCapabilities(_)
            | Self::GroupControllerGetCapabilities(_)
            | Self::NodeGetCapabilities(_)
            | Self::NodeGetInfo(_) => {}
        }
        Subject {
            rpc: self.rpc(),
            key: match create {
                Some((kind, name, _)) => format!("{kind} name {name}"),
                None => id.cloned().unwrap_or_default(),
            },
            name: create.map(|(_, name, _)| name.clone()),
            id: id.cloned(),
            node: node.clone(),
            parameters: create.map(|(.., it)| it.clone()).unwrap_or_default(),
        }
    }
}

impl Subject {
    /// Adds the name and parameters that belong to the id.
    pub fn complete(&mut self, backend: &Backend) {
        let Some(id) = &self.id else { return };
        let volume = (backend.volumes.get_even_deleted(id)).map(|it| (&it.name, &it.parameters));
        let snapshot = backend.snapshots.get_even_deleted(id);
        if let Some((name, parameters)) = volume.or(snapshot.map(|it| (&it.name, &it.parameters))) {
            self.name = Some(name.clone());
            self.parameters = parameters.clone();
        }
    }

    pub fn is_new_name(&self, backend: &Backend) -> bool {
        match (self.rpc, &self.name) {
            (Rpc::CreateVolume, Some(name)) => backend.volumes.named(name).is_none(),
            (Rpc::CreateSnapshot, Some(name)) => backend.snapshots.named(name).is_none(),
            _ => false,
        }
    }
}
