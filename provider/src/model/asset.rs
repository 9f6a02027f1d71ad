//! Disks and snapshots. Both are made, tracked and destroyed alike, so both are *assets*.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    Access, AssetId, AssetName, BackendId, CsiName, FrameworkName, IntentId, KeyPart, Map, Object,
    OperationKey, ProfileName, Record, SecretsRef, Site, Size, Time, Volume, is_default, join_key,
};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AssetKind {
    Disk,
    Snapshot,
}

impl AssetKind {
    /// What the plugin calls the thing that we record.
    pub fn backend_noun(self) -> &'static str {
        match self {
            Self::Disk => "volume",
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
        (self.kind == kind).then_some(&self.name)
    }
}

impl fmt::Display for AssetRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AssetState {
    Creating,
    Ready,
    Destroying,
    Missing,
}

/// How a volume was asked for. A snapshot keeps its disk's, as the default for a restore.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spec {
    #[serde(skip_serializing_if = "is_default")]
    pub profile: Option<ProfileName>,
    #[serde(skip_serializing_if = "is_default")]
    pub access: Access,
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: Map,
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: SecretsRef,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Asset {
    pub at: AssetRef,
    pub site: Site,
    pub state: AssetState,
    pub created_by: OperationKey,
    pub created_at: Time,
    /// When the state or size last changed. What was seen earlier says nothing about it.
    pub changed_at: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    pub backend_id: Option<BackendId>,
    /// An adopted disk has none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub csi_name: Option<CsiName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: Option<Size>,
    /// A larger size that the plugin lists or, until it has said, that of an expansion which was
    /// given up in doubt. A plugin refuses a copy that is smaller than its source.
    #[serde(default, skip_serializing_if = "is_default")]
    pub may_hold: Option<Size>,
    /// For a snapshot, its disk's size when it was taken. Its own may be only the bytes used.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disk_size: Option<Size>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub spec: Spec,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<AssetKey>,
    /// The plugin's volume context, passed back unchanged.
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: Map,
    /// Where the volume can be reached from; empty means anywhere.
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology: Vec<Map>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mutable_parameters: Map,
    /// See [`super::CreateDisk::annotations`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub protected: bool,
    /// Made to test the plugin: each call that succeeds for it is replayed once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scratch: bool,
    /// The volume has grown, and a node has yet to follow.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_expansion_due: bool,
    /// The plugin last said that nodes need not follow, but an answer that was lost may have
    /// said otherwise. So they try, and a refusal is no failure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_expansion_guessed: bool,
    /// The work outside its lane, such as a snapshot, that last had the turn to call about it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_by: Option<IntentId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stall: Option<Box<Stall>>,
}

impl Asset {
    /// By kind and name.
    pub const BY_NAME: &str = "name";

    /// A value of [`Self::BY_NAME`].
    pub fn name_key(kind: AssetKind, name: &AssetName) -> String {
        join_key(&[&kind, name])
    }

    /// Its volume or snapshot, once the id is known.
    pub fn object(&self) -> Option<Object> {
        let id = self.backend_id.clone()?;
        Some(Object {
            site: self.site.clone(),
            kind: self.at.kind,
            id,
        })
    }

    /// What calls about its volume must repeat.
    pub fn volume(&self, id: BackendId) -> Volume {
        Volume {
            id,
            access: self.spec.access.clone(),
            context: self.context.clone(),
        }
    }

    pub fn set_state(&mut self, state: AssetState, now: Time) {
        self.state = state;
        self.changed_at = now;
    }

    pub fn framework(&self) -> Option<&FrameworkName> {
        self.created_by.framework.as_ref()
    }
}

impl Record for Asset {
    const TABLE: &'static str = "assets";
    const INDEXES: &'static [&'static str] = &[Self::BY_NAME];

    fn key(&self) -> String {
        self.at.id.key()
    }

    fn indexes(&self) -> Vec<Option<String>> {
        vec![Some(Self::name_key(self.at.kind, &self.at.name))]
    }
}

/// A CreateVolume or CreateSnapshot request, less its secrets. Every replay sends exactly this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub csi_name: CsiName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: Map,
    pub item: Item,
    /// Accepted before the driver's name was known, so still to be fitted to it. Never sent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub provisional: bool,
    /// The size is left out. Only a leftover does that, once its size has been refused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub any_size: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    Volume {
        size: Size,
        access: Access,
        placement: Placement,
        source: Option<Source>,
    },
    Snapshot {
        source: Source,
    },
}

impl Order {
    pub fn new(csi_name: CsiName, parameters: Map, item: Item) -> Self {
        Self {
            csi_name,
            parameters,
            item,
            provisional: false,
            any_size: false,
        }
    }

    pub fn kind(&self) -> AssetKind {
        match self.item {
            Item::Volume { .. } => AssetKind::Disk,
            Item::Snapshot { .. } => AssetKind::Snapshot,
        }
    }

    pub fn source(&self) -> Option<&Source> {
        match &self.item {
            Item::Volume { source, .. } => source.as_ref(),
            Item::Snapshot { source } => Some(source),
        }
    }

    /// A plugin refuses a clone that is smaller than its source, even one that it has made.
    pub fn is_outgrown_at(&self, source_size: Size) -> bool {
        matches!(self.item, Item::Volume { size, .. } if size < source_size)
    }
}

/// What a snapshot, restore or clone reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub asset: AssetKey,
    pub id: BackendId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// To be fixed before the first send, when the plugin has said where this node is.
    ThisNode,
    Anywhere,
    Within(Map),
}

/// An attempt to create whose end we never saw. It may yet land, even after a delete.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    pub order: Order,
    pub at: Time,
}
