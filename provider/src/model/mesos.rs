//! What the Mesos front end keeps in the ledger. Only it reads the bodies.

use serde::{Deserialize, Serialize};

use super::{MemberName, PluginName, Record, join_key};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MesosRecord {
    /// Each member has an agent of its own, even for a plugin that they share.
    pub member: MemberName,
    pub plugin: PluginName,
    pub name: String,
    pub body: serde_json::Value,
}

impl MesosRecord {
    pub fn key_of(member: &MemberName, plugin: &PluginName, name: &str) -> String {
        join_key(&[member, plugin, &name])
    }
}

impl Record for MesosRecord {
    const TABLE: &'static str = "mesos";

    fn key(&self) -> String {
        Self::key_of(&self.member, &self.plugin, &self.name)
    }
}
