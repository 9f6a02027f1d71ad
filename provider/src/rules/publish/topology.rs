//! Where a volume can be reached from.

use crate::model::{Map, lies_in};

/// Whether a node lies within one of a volume's topologies.
pub fn reaches(node: &Map, volume: &[Map]) -> bool {
    volume.is_empty() || node.is_empty() || volume.iter().any(|it| lies_in(node, it))
}

pub fn spelled(topology: &Map) -> String {
    let segments: Vec<_> = (topology.iter().map(|(key, value)| format!("{key}={value}"))).collect();
    segments.join(" ")
}
