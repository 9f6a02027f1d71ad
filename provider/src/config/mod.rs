//! The configuration file, and the other files that people write for us.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use crate::model::{Catalog, Map, PluginName};

/// A checked configuration. Every path in it is absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    pub reconcile_interval: Duration,
    pub retention: Duration,
    pub metrics_listen: Option<SocketAddr>,
    pub plugins: BTreeMap<PluginName, PluginConfig>,
    /// Has the same plugins as `plugins`.
    pub catalog: Catalog,
}

/// How to reach a plugin, and perhaps run it.
#[derive(Clone, Debug, PartialEq)]
pub struct PluginConfig {
    pub endpoint: PathBuf,
    pub node_endpoint: Option<PathBuf>,
    pub command: Option<Command>,
    /// The driver name to expect, in place of the one that the records came from.
    pub driver: Option<String>,
    pub rpc_timeout: Duration,
    /// By CSI method name.
    pub rpc_timeouts: BTreeMap<String, Duration>,
    pub max_in_flight: usize,
    pub secrets_file: Option<PathBuf>,
    /// Whether a published target must be a mount point, a device or a link.
    pub verify_mounts: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub program: PathBuf,
    pub args: Vec<String>,
    pub env: Map,
}
