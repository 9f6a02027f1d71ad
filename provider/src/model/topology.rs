//! Where a new volume is to be reachable from.

use serde::{Deserialize, Serialize};

use super::Map;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// To be fixed before the first send, when the plugin has said where this node is.
    ThisNode,
    Anywhere,
    Within(Map),
    /// As `ThisNode`, for several required topologies: this node's is to be preferred.
    OneOf(Vec<Map>),
    Among(Box<Zones>),
}

/// CSI's topology requirement. A driver may use several, as for a regional disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Zones {
    pub required: Vec<Map>,
    /// The best first.
    pub preferred: Vec<Map>,
}

impl Zones {
    pub fn placement(&self) -> Placement {
        match (&self.required[..], &self.preferred[..]) {
            ([only], _) => Placement::Within(only.clone()),
            (_, []) => Placement::OneOf(self.required.clone()),
            _ => Placement::Among(self.clone().into()),
        }
    }
}

/// Whether a node has every segment of a topology. CSI ignores the case of keys.
pub fn lies_in(node: &Map, topology: &Map) -> bool {
    let has = |(key, value): (&String, &String)| {
        (node.iter()).any(|(its, its_value)| its.eq_ignore_ascii_case(key) && its_value == value)
    };
    topology.iter().all(has)
}
