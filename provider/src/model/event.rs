//! The history that `diskward events` shows.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    AssetKind, AssetName, AssetRef, KeyPart, MemberName, OperationKey, PluginName, Record, Text,
    Time, join_key,
};

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub at: Time,
    pub kind: EventKind,
    pub text: Text,
    /// By name, since the history outlives the record.
    pub disk: Option<AssetName>,
    pub snapshot: Option<AssetName>,
    pub plugin: Option<PluginName>,
    pub member: MemberName,
    pub operation: Option<OperationKey>,
    pub requested_by: Option<Text>,
    /// Tells apart the events of one instant.
    pub tag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EventKind {
    Operation,
    Repair,
    Finding,
    PluginRestart,
    PluginDown,
    PluginUp,
}

impl Event {
    pub const BY_DISK: &str = "disk";

    /// `unique` is whatever else may tell it from another event with the same words.
    pub fn new(at: Time, member: &MemberName, kind: EventKind, text: Text, unique: &str) -> Self {
        let identity = join_key(&[member, &unique, &text.as_str()]);
        Self {
            at,
            kind,
            text,
            disk: None,
            snapshot: None,
            plugin: None,
            member: member.clone(),
            operation: None,
            requested_by: None,
            tag: Uuid::new_v5(&Uuid::nil(), identity.as_bytes())
                .as_u64_pair()
                .0,
        }
    }

    pub fn about(self, plugin: &PluginName, asset: Option<&AssetRef>) -> Self {
        let name = |kind| asset?.name_if(kind).cloned();
        Self {
            plugin: Some(plugin.clone()),
            disk: name(AssetKind::Disk),
            snapshot: name(AssetKind::Snapshot),
            ..self
        }
    }
}

impl Record for Event {
    const TABLE: &'static str = "events";
    const INDEXES: &'static [&'static str] = &[Self::BY_DISK];

    fn key(&self) -> String {
        join_key(&[&self.at, &self.tag])
    }

    fn indexes(&self) -> Vec<Option<String>> {
        vec![self.disk.as_ref().map(|disk| disk.prefix() + &self.key())]
    }
}
