//! The names of CSI's calls, gRPC's codes and the plugin's capabilities.

use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, value},
};

/// Parses a variant by the name that it has in scripts.
pub(crate) fn parse_name<T: DeserializeOwned>(name: &str) -> Result<T, value::Error> {
    T::deserialize(value::StrDeserializer::new(name))
}

/// A CSI method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Rpc {
    GetPluginInfo,
    GetPluginCapabilities,
    Probe,
    CreateVolume,
    DeleteVolume,
    ControllerPublishVolume,
    ControllerUnpublishVolume,
    ValidateVolumeCapabilities,
    ListVolumes,
    GetCapacity,
    ControllerGetCapabilities,
    CreateSnapshot,
    DeleteSnapshot,
    ListSnapshots,
    GetSnapshot,
    ControllerExpandVolume,
    ControllerGetVolume,
    ControllerModifyVolume,
    GroupControllerGetCapabilities,
    CreateVolumeGroupSnapshot,
    DeleteVolumeGroupSnapshot,
    GetVolumeGroupSnapshot,
    NodeStageVolume,
    NodeUnstageVolume,
    NodePublishVolume,
    NodeUnpublishVolume,
    NodeGetVolumeStats,
    NodeGetVolumeHealth,
    NodeExpandVolume,
    NodeGetCapabilities,
    NodeGetInfo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum Service {
    Identity,
    #[serde(alias = "GroupController")]
    Controller,
    Node,
}

impl Rpc {
    pub(crate) fn from_path(path: &str) -> Option<Self> {
        let (service, method) = path.strip_prefix("/csi.v1.")?.split_once('/')?;
        let rpc: Self = parse_name(method).ok()?;
        (rpc.needs().0 == parse_name(service).ok()?).then_some(rpc)
    }

    /// The service that has this call, and the capability that it takes.
    pub(crate) fn needs(self) -> (Service, Option<Capability>) {
        use Capability as C;
        use Service::{Controller, Identity, Node};
        match self {
            Self::GetPluginInfo | Self::GetPluginCapabilities | Self::Probe => (Identity, None),
            Self::ControllerGetCapabilities | Self::ValidateVolumeCapabilities => {
                (Controller, Some(C::ControllerService))
            }
            Self::CreateVolume | Self::DeleteVolume => (Controller, Some(C::CreateDeleteVolume)),
            Self::ControllerPublishVolume | Self::ControllerUnpublishVolume => {
                (Controller, Some(C::PublishUnpublishVolume))
            }
            Self::ListVolumes => (Controller, Some(C::ListVolumes)),
            Self::GetCapacity => (Controller, Some(C::GetCapacity)),
            Self::CreateSnapshot | Self::DeleteSnapshot => {
                (Controller, Some(C::CreateDeleteSnapshot))
            }
            Self::ListSnapshots => (Controller, Some(C::ListSnapshots)),
            Self::GetSnapshot => (Controller, Some(C::GetSnapshot)),
            Self::ControllerExpandVolume => (Controller, Some(C::ExpandVolume)),
            Self::ControllerGetVolume => (Controller, Some(C::GetVolume)),
            Self::ControllerModifyVolume => (Controller, Some(C::ModifyVolume)),
            Self::GroupControllerGetCapabilities
            | Self::CreateVolumeGroupSnapshot
            | Self::DeleteVolumeGroupSnapshot
            | Self::GetVolumeGroupSnapshot => (Controller, Some(C::GroupSnapshots)),
            Self::NodeStageVolume | Self::NodeUnstageVolume => (Node, Some(C::StageUnstageVolume)),
            Self::NodeGetVolumeStats => (Node, Some(C::GetVolumeStats)),
            Self::NodeGetVolumeHealth => (Node, Some(C::GetVolumeHealth)),
            Self::NodeExpandVolume => (Node, Some(C::NodeExpandVolume)),
            Self::NodePublishVolume
            | Self::NodeUnpublishVolume
            | Self::NodeGetCapabilities
            | Self::NodeGetInfo => (Node, None),
        }
    }

    /// Whether the call changes something, and so takes a lock.
    pub(crate) fn mutates(self) -> bool {
        Self::MUTATING.contains(&self)
    }

    /// Every call that changes a volume or a snapshot.
    pub const MUTATING: [Self; 15] = [
        Self::CreateVolume,
        Self::DeleteVolume,
        Self::ControllerPublishVolume,
        Self::ControllerUnpublishVolume,
        Self::CreateSnapshot,
        Self::DeleteSnapshot,
        Self::CreateVolumeGroupSnapshot,
        Self::DeleteVolumeGroupSnapshot,
        Self::ControllerExpandVolume,
        Self::ControllerModifyVolume,
        Self::NodeStageVolume,
        Self::NodeUnstageVolume,
        Self::NodePublishVolume,
        Self::NodeUnpublishVolume,
        Self::NodeExpandVolume,
    ];
}

/// A gRPC status code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "tonic::Code", rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum CodeName {
    Ok,
    Cancelled,
    Unknown,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Aborted,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
}

/// Something that the plugin advertises unless it is switched off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Capability {
    /// Without it, every other controller capability is off too.
    ControllerService,
    /// Advertised only when a node has a topology.
    VolumeAccessibilityConstraints,
    /// Without it, expansion is advertised as `OFFLINE`.
    OnlineExpansion,
    CreateDeleteVolume,
    PublishUnpublishVolume,
    ListVolumes,
    GetCapacity,
    CreateDeleteSnapshot,
    ListSnapshots,
    CloneVolume,
    PublishReadonly,
    /// The controller's `EXPAND_VOLUME`.
    ExpandVolume,
    ListVolumesPublishedNodes,
    VolumeCondition,
    GetVolume,
    SingleNodeMultiWriter,
    ModifyVolume,
    GetSnapshot,
    /// The GroupController service, with its one capability.
    GroupSnapshots,
    StageUnstageVolume,
    GetVolumeStats,
    /// The node's. Advertised only with the quirk `health-calls`.
    GetVolumeHealth,
    /// Advertised only with the quirk `mount-group`.
    VolumeMountGroup,
    /// The node's `EXPAND_VOLUME`.
    NodeExpandVolume,
}
