//! What a plugin says about itself, and what we remember of it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use super::{KeyPart, Map, Quirks, Record, Site, Text, Time};

/// The CSI capabilities that we act on, under the specification's names.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    VariantArray,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Capability {
    ControllerService,
    /// Not one of CSI's: the plugin serves the Node service.
    NodeService,
    VolumeAccessibilityConstraints,
    OnlineExpansion,
    CreateDeleteVolume,
    PublishUnpublishVolume,
    PublishReadonly,
    ListVolumes,
    GetVolume,
    GetCapacity,
    CreateDeleteSnapshot,
    ListSnapshots,
    GetSnapshot,
    CloneVolume,
    ExpandVolume,
    ModifyVolume,
    SingleNodeMultiWriter,
    StageUnstageVolume,
    GetVolumeStats,
    NodeExpandVolume,
    CreateDeleteGetVolumeGroupSnapshot,
}

pub type Capabilities = BTreeSet<Capability>;

/// What a plugin told us when we last connected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    pub driver: Text,
    pub version: Text,
    pub capabilities: Capabilities,
    pub node: Option<NodeFacts>,
}

impl Facts {
    /// This node's topology, if the plugin may be told of it.
    pub fn home(&self) -> Option<&Map> {
        let topology = &self.node.as_ref()?.topology;
        (self.has(Capability::VolumeAccessibilityConstraints) && !topology.is_empty())
            .then_some(topology)
    }

    /// A socket without a Controller service says nothing of what the driver does.
    pub fn has_stopped_attaching(&self) -> bool {
        self.has(Capability::ControllerService) && !self.has(Capability::PublishUnpublishVolume)
    }

    pub fn quirks(&self) -> &'static Quirks {
        Quirks::of(self.driver.as_str())
    }

    pub fn has(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeFacts {
    /// Never empty: a detach with an empty id would mean every node.
    pub id: String,
    pub topology: Map,
}

/// The driver that a site's records came from. Another driver would answer OK to our deletes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Driver {
    pub site: Site,
    pub name: Text,
    /// Lets us refuse the impossible at once, even while the plugin is down.
    pub capabilities: Capabilities,
}

impl Record for Driver {
    const TABLE: &'static str = "drivers";

    fn key(&self) -> String {
        self.site.key()
    }
}

/// While this exists, no intent calls the site's plugin.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pause {
    pub site: Site,
    pub why: Text,
    pub since: Time,
}

impl Record for Pause {
    const TABLE: &'static str = "pauses";

    fn key(&self) -> String {
        self.site.key()
    }
}
