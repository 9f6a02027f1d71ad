use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Capability, Error, Quirk, Rpc};

/// Some settings, by their names.
pub(crate) type Patch = serde_json::Map<String, serde_json::Value>;

/// How the plugin behaves towards every call. All of it can change at run time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub driver_name: String,
    /// The most that all volumes together may take.
    pub pool_bytes: i64,
    /// Capabilities that are neither advertised nor served.
    pub disabled: BTreeSet<Capability>,
    pub quirks: Vec<Quirk>,
    /// What every call that has a `secrets` field must carry.
    pub secrets: BTreeMap<String, String>,
    /// What one method's calls must carry instead, and nothing more.
    pub method_secrets: BTreeMap<Rpc, BTreeMap<String, String>>,
    /// Returned with every volume, and demanded back.
    pub volume_context: BTreeMap<String, String>,
    /// How many answers call a new snapshot not ready to use.
    pub snapshot_polls: u32,
    /// Zero means no limit.
    pub max_volumes_per_node: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            driver_name: "fake.csi.diskward".into(),
            pool_bytes: 1 << 60,
            disabled: BTreeSet::new(),
            quirks: Vec::new(),
            secrets: BTreeMap::new(),
            method_secrets: BTreeMap::new(),
            volume_context: BTreeMap::new(),
            snapshot_polls: 0,
            max_volumes_per_node: 0,
        }
    }
}

impl Settings {
    pub(crate) fn patched(&self, patch: &Patch) -> Result<Self, Error> {
        let mut fields = self.fields()?;
        fields.extend(patch.clone());
        serde_json::from_value(fields.into()).map_err(Error::refused)
    }

    pub(crate) fn changes_since(&self, old: &Self) -> Result<Patch, Error> {
        let (mut fields, old) = (self.fields()?, old.fields()?);
        fields.retain(|key, value| old.get(key) != Some(value));
        Ok(fields)
    }

    fn fields(&self) -> Result<Patch, Error> {
        serde_json::to_value(self)
            .and_then(serde_json::from_value)
            .map_err(Error::refused)
    }
}
