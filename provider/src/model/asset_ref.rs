//! How records refer to a disk or a snapshot.

use serde::{Deserialize, Serialize};
use strum::Display;

use super::{AssetId, AssetName, KeyPart};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AssetKind {
    Disk,
    Snapshot,
    /// Snapshots of several disks at one instant. Each of them has a record of its own too.
    #[strum(to_string = "snapshot")]
    Group,
}

impl AssetKind {
    /// A group is listed, named and destroyed as a snapshot is.
    pub fn for_users(self) -> Self {
        match self {
            Self::Disk => Self::Disk,
            Self::Snapshot | Self::Group => Self::Snapshot,
        }
    }

    /// What the plugin calls the thing that we record.
    pub fn backend_noun(self) -> &'static str {
        match self {
            Self::Disk => "volume",
            Self::Group => "group snapshot",
            Self::Snapshot => "snapshot",
        }
    }
}

/// How one record refers to a disk or a snapshot. It has no name, so a rename is one write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AssetKey {
    pub kind: AssetKind,
    pub id: AssetId,
}

impl AssetKey {
    pub fn disk(id: AssetId) -> Self {
        let kind = AssetKind::Disk;
        Self { kind, id }
    }
}

/// A disk or a snapshot with the name that it had when this was made, for messages and history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("{kind} {name}")]
pub struct AssetRef {
    pub kind: AssetKind,
    pub name: AssetName,
    pub id: AssetId,
}

impl AssetRef {
    pub fn key(&self) -> AssetKey {
        AssetKey {
            kind: self.kind,
            id: self.id,
        }
    }

    pub fn name_if(&self, kind: AssetKind) -> Option<&AssetName> {
        (self.kind.for_users() == kind).then_some(&self.name)
    }
}

impl KeyPart for AssetKind {
    fn spell(&self, key: &mut String) {
        key.push_str(match self {
            Self::Disk => "disk",
            Self::Group => "group",
            Self::Snapshot => "snapshot",
        });
    }
}
