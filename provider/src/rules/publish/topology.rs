//! Where a volume can be reached from.

use crate::model::Map;

/// Whether a node lies within one of a volume's topologies. Keys ignore case.
pub fn reaches(node: &Map, volume: &[Map]) -> bool {
    let has = |(key, value): (&String, &String)| {
        node.iter()
            .any(|(k, v)| k.eq_ignore_ascii_case(key) && v == value)
    };
    volume.is_empty() || node.is_empty() || volume.iter().any(|topology| topology.iter().all(has))
}

pub fn spelled(topology: &Map) -> String {
    let segments: Vec<_> = (topology.iter().map(|(key, value)| format!("{key}={value}"))).collect();
    segments.join(" ")
}
