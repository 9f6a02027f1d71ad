//! What a create asks of the plugin.

use serde::{Deserialize, Serialize};

use super::{
    Access, AssetKey, AssetKind, BackendId, CsiName, Map, Placement, Size, Time, is_default,
};

/// The request that creates a volume, a snapshot or a group, less its secrets. Every replay sends exactly this.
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
    Group {
        sources: Vec<Source>,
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
            Item::Group { .. } => AssetKind::Group,
        }
    }

    /// What it reads, if that is one thing.
    pub fn source(&self) -> Option<&Source> {
        self.sources()
            .first()
            .filter(|_| self.kind() != AssetKind::Group)
    }

    pub fn sources(&self) -> &[Source] {
        match &self.item {
            Item::Volume { source, .. } => source.as_slice(),
            Item::Snapshot { source } => std::slice::from_ref(source),
            Item::Group { sources } => sources,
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

/// An attempt to create whose end we never saw. It may yet land, even after a delete.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall {
    pub order: Order,
    pub at: Time,
}
