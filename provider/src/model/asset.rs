//! Disks and snapshots. Both are made, tracked and destroyed alike, so both are *assets*.

use serde::{Deserialize, Serialize};

use super::{
    AssetKey, AssetKind, AssetName, AssetRef, BackendId, CsiName, FrameworkName, Growth, IntentId,
    KeyPart, Map, Object, OperationKey, Record, Site, Size, Spec, Stall, Time, Volume, is_default,
    join_key,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AssetState {
    Creating,
    Ready,
    Destroying,
    Missing,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Asset {
    pub at: AssetRef,
    pub site: Site,
    pub state: AssetState,
    pub created_by: OperationKey,
    pub created_at: Time,
    /// When the state or size last changed. What was seen earlier says nothing about it.
    pub changed_at: Time,
    pub backend_id: Option<BackendId>,
    /// An adopted disk has none.
    pub csi_name: Option<CsiName>,
    pub size: Option<Size>,
    /// A larger size that the plugin lists or, until it has said, that of an expansion which was
    /// given up in doubt. A plugin refuses a copy that is smaller than its source.
    pub may_hold: Option<Size>,
    /// For a snapshot, its disk's size when it was taken. Its own may be only the bytes used.
    pub disk_size: Option<Size>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub spec: Spec,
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
    pub labels: Map,
    /// What its latest expansion asked for, if the plugin gave more.
    pub asked_size: Option<Size>,
    pub growth: Option<Box<Growth>>,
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
    /// The work outside its queue, such as a snapshot, that last had the turn to call about it.
    pub read_by: Option<IntentId>,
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
        Some(Object::new(&self.site, self.at.kind, id))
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
