//! The calls that work is made of, and what is known of their effect.

use serde::{Deserialize, Serialize};

use super::{AssetKind, Method};

/// Which call an intent makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Create(AssetKind),
    Delete(AssetKind),
    Validate,
    Attach,
    Stage,
    Publish(Slot),
    Unpublish(Slot),
    Unstage,
    Detach,
    Expand,
    NodeExpand,
    Modify,
}

impl Step {
    /// Whether it undoes an attach, a stage or a publish.
    pub fn is_teardown(self) -> bool {
        matches!(self, Self::Unpublish(_) | Self::Unstage | Self::Detach)
    }

    /// Whether the same work usually makes another call straight after it.
    pub fn leads_on(self) -> bool {
        matches!(
            self,
            Self::Attach | Self::Stage | Self::Unpublish(_) | Self::Unstage
        )
    }

    pub fn method(self) -> Method {
        match self {
            Self::Create(AssetKind::Disk) => Method::CreateVolume,
            Self::Create(AssetKind::Snapshot) => Method::CreateSnapshot,
            Self::Delete(AssetKind::Disk) => Method::DeleteVolume,
            Self::Delete(AssetKind::Snapshot) => Method::DeleteSnapshot,
            Self::Create(AssetKind::Group) => Method::CreateVolumeGroupSnapshot,
            Self::Delete(AssetKind::Group) => Method::DeleteVolumeGroupSnapshot,
            Self::Validate => Method::ValidateVolumeCapabilities,
            Self::Attach => Method::ControllerPublishVolume,
            Self::Stage => Method::NodeStageVolume,
            Self::Publish(_) => Method::NodePublishVolume,
            Self::Unpublish(_) => Method::NodeUnpublishVolume,
            Self::Unstage => Method::NodeUnstageVolume,
            Self::Detach => Method::ControllerUnpublishVolume,
            Self::Expand => Method::ControllerExpandVolume,
            Self::NodeExpand => Method::NodeExpandVolume,
            Self::Modify => Method::ControllerModifyVolume,
        }
    }
}

/// What we know of one step: attach, stage or publish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    /// Never done, or seen undone.
    #[default]
    Down,
    /// Must be redone or undone before anything relies on it.
    Unknown,
    /// Seen done since the node last booted.
    Up,
}

impl StepState {
    pub fn distrust(&mut self) {
        if *self == Self::Up {
            *self = Self::Unknown;
        }
    }
}

/// Tells a publication's target paths apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Slot(pub u32);
