//! The machines that the plugin pretends to run on.

use std::{path::PathBuf, str::FromStr};

use crate::{
    rpc::{Service, parse_name},
    state::Map,
};

/// The services that an endpoint offers beside Identity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Services {
    #[default]
    All,
    Controller,
    Node,
}

impl Services {
    pub fn include(self, service: Service) -> bool {
        match service {
            Service::Identity => true,
            Service::Controller => self != Self::Node,
            Service::Node => self != Self::Controller,
        }
    }
}

pub(crate) const DEFAULT_NODE_ID: &str = "fake-node";

/// One endpoint, and the node that it answers as.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub socket: PathBuf,
    pub id: String,
    pub services: Services,
    pub topology: Map,
}

impl Node {
    /// Whether the node lies within `segments`. CSI's keys ignore case.
    pub fn is_in(&self, segments: &Map) -> bool {
        segments.iter().all(|(key, value)| {
            (self.topology.iter()).any(|(k, v)| k.eq_ignore_ascii_case(key) && v == value)
        })
    }
}

pub(crate) fn parse_endpoint(endpoint: &str) -> Result<PathBuf, String> {
    let path = (endpoint.strip_prefix("unix://"))
        .or_else(|| endpoint.strip_prefix("unix:"))
        .unwrap_or(endpoint);
    if path.is_empty() || path.contains("://") {
        return Err("expected a unix socket, such as unix:///run/csi.sock".into());
    }
    Ok(path.into())
}

pub(crate) fn parse_pair(pair: &str) -> Result<(String, String), String> {
    let (key, value) = pair.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

impl FromStr for Node {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',');
        let mut node = Self {
            socket: parse_endpoint(parts.next().unwrap_or_default())?,
            id: DEFAULT_NODE_ID.into(),
            services: Services::All,
            topology: Map::new(),
        };
        for part in parts {
            let (key, value) = parse_pair(part)?;
            match (key.as_str(), key.strip_prefix("topology.")) {
                ("node", _) => node.id = value,
                ("services", _) => node.services = parse_name(&value).map_err(|e| e.to_string())?,
                (_, Some(segment)) => drop(node.topology.insert(segment.into(), value)),
                (_, None) => return Err(format!("{key} is not node, services or topology.KEY")),
            }
        }
        Ok(node)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_node_is_read_as_written(
            scheme in "(unix:|unix://)?",
            path in "/[a-z][^,:]{0,12}",
            id in "[^,]{0,8}",
            topology in prop::collection::btree_map("[^,=]{0,8}", "(=|[^,]){0,8}", 0..3),
        ) {
            let mut text = format!("{scheme}{path},node={id},services=node");
            text.extend(topology.iter().map(|(key, value)| format!(",topology.{key}={value}")));
            let node: Node = text.parse().unwrap();
            prop_assert_eq!((node.socket, node.id), (path.into(), id));
            prop_assert_eq!((node.services, node.topology), (Services::Node, topology));
        }

        #[test]
        fn an_unknown_part_is_refused_whatever_precedes_it(text in "(unix:|[,=/]|node|.){0,12}") {
            for part in ["colour=red", "node", "services=some"] {
                let text = format!("{text},{part}");
                prop_assert!(text.parse::<Node>().is_err());
            }
        }
    }
}
