//! The `[plugins.NAME]` tables.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use strum::VariantNames;

use super::{Command, Config, Error, Table, Value, builtin, command};
use crate::{
    model::{Method, Offer, PluginName, Policy, Site},
    support::parse::check_socket_length,
};

const MAX_PLUGINS: usize = 256;
const MAX_DRIVER_BYTES: usize = 63;
const MAX_IN_FLIGHT: usize = 65_536;

pub(super) const KEYS: &[&str] = &[
    "endpoint",
    "node_endpoint",
    "command",
    "image",
    "args",
    "host_paths",
    "runtime",
    "builtin",
    "directory",
    "overcommit",
    "keep_free",
    "env",
    "outlives_sidecar",
    "driver",
    "scope",
    "rpc_timeout",
    "rpc_timeouts",
    "retry_initial",
    "retry_max",
    "give_up_after",
    "settle_window",
    "park_after",
    "max_in_flight",
    "secrets_file",
    "verify_mounts",
    "name_format",
    "snapshots_outlive_volumes",
];

/// How to reach a plugin, and perhaps run it.
#[derive(Clone, Debug, PartialEq)]
pub struct PluginConfig {
    /// The part that the rules see.
    pub offer: Offer,
    pub endpoint: PathBuf,
    pub node_endpoint: Option<PathBuf>,
    pub command: Option<Command>,
    pub lifetime: Lifetime,
    /// The driver name to expect, in place of the one that the records came from.
    pub driver: Option<String>,
    /// As written in the file. The default is `node`.
    pub scope: Option<Scope>,
    pub rpc_timeout: Duration,
    /// By CSI method name.
    pub rpc_timeouts: BTreeMap<String, Duration>,
    pub max_in_flight: usize,
    /// Whether a published target must be a mount point, a device or a link.
    pub verify_mounts: bool,
}

impl PluginConfig {
    /// Every default.
    pub fn new(plugin: PluginName, endpoint: PathBuf) -> Self {
        Self {
            offer: Offer {
                site: Site {
                    plugin,
                    member: None,
                },
                policy: Policy::default(),
                secrets_file: None,
                name_format: None,
                snapshots_outlive_volumes: None,
            },
            endpoint,
            node_endpoint: None,
            command: None,
            lifetime: Lifetime::WhileServing,
            driver: None,
            scope: None,
            rpc_timeout: Duration::from_mins(1),
            rpc_timeouts: BTreeMap::new(),
            max_in_flight: 64,
            verify_mounts: true,
        }
    }

    pub fn name(&self) -> &PluginName {
        &self.offer.site.plugin
    }

    pub fn timeout(&self, method: Method) -> Duration {
        *self
            .rpc_timeouts
            .get(method.name())
            .unwrap_or(&self.rpc_timeout)
    }

    fn uses(&self, socket: &Path) -> bool {
        self.endpoint == socket || self.node_endpoint.as_deref() == Some(socket)
    }
}

/// When a supervised plugin is left running without us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// When ending it would kill a mount.
    WhileServing,
    Always,
    /// Only for `serve --dev`, which leaves nothing behind.
    Never,
}

/// Who may drive a plugin's volumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Scope {
    /// Only the member that made them.
    Node,
    /// Any member of the cluster.
    Shared,
}

/// The plugin of a configuration that names none.
pub(super) fn by_default(config: &Config) -> Result<PluginConfig, String> {
    let name: PluginName = (builtin::DEFAULT_NAME.parse()).map_err(|why| format!("{why}"))?;
    let mut plugin = PluginConfig {
        command: Some(builtin::command(&name, None, config)),
        ..PluginConfig::new(name.clone(), endpoint_beside(&config.socket, &name)?)
    };
    plugin.offer.site.member = config.cluster.as_ref().map(|it| it.member.clone());
    Ok(plugin)
}

/// Reads one table. `config` has the plugins that precede it.
pub(super) fn read(
    name: PluginName,
    value: &Value<'_>,
    config: &Config,
) -> Result<PluginConfig, Error> {
    if config.plugins.len() == MAX_PLUGINS {
        return Err(value.error(format!(
            "one sidecar hosts at most {MAX_PLUGINS} plugins; use profiles, or a second sidecar"
        )));
    }
    let table = value.table(KEYS)?;
    let builtin = builtin::read(&table, &name, config)?;
    let endpoint = endpoint(&table, &name, config)?;
    let command = command::read(&table, builtin, &endpoint, config)?;
    let mut plugin = PluginConfig {
        node_endpoint: table
            .get("node_endpoint", Value::socket)?
            .filter(|node| *node != endpoint),
        command,
        driver: table.get("driver", |it| it.word_within(MAX_DRIVER_BYTES))?,
        scope: table.get("scope", Value::choice)?,
        ..PluginConfig::new(name, endpoint)
    };
    if plugin.scope != Some(Scope::Shared) {
        plugin.offer.site.member = config.cluster.as_ref().map(|it| it.member.clone());
    } else if plugin.command.as_ref().is_some_and(Command::is_builtin) {
        let problem = "the built-in driver's disks are on one machine; remove scope";
        return Err(table.error("scope", problem));
    }
    plugin.offer.secrets_file = table.get("secrets_file", Value::path)?;
    plugin.offer.name_format = table.get("name_format", Value::parse)?;
    plugin.offer.snapshots_outlive_volumes =
        table.get("snapshots_outlive_volumes", Value::boolean)?;
    plugin.offer.policy = policy(&table)?;
    table.set("rpc_timeout", Value::duration, &mut plugin.rpc_timeout)?;
    table.set("rpc_timeouts", timeouts, &mut plugin.rpc_timeouts)?;
    let count = |value: &Value<'_>| value.count(MAX_IN_FLIGHT);
    table.set("max_in_flight", count, &mut plugin.max_in_flight)?;
    table.set("verify_mounts", Value::boolean, &mut plugin.verify_mounts)?;
    if (table.get("outlives_sidecar", Value::boolean)?).unwrap_or(table.has("image")) {
        if plugin.command.is_none() {
            let problem = "it has no effect without a command; add one, or remove outlives_sidecar";
            return Err(table.error("outlives_sidecar", problem));
        }
        plugin.lifetime = Lifetime::Always;
    }

    check_unshared(&table, "endpoint", &plugin.endpoint, config)?;
    if let Some(socket) = &plugin.node_endpoint {
        check_unshared(&table, "node_endpoint", socket, config)?;
    }
    Ok(plugin)
}

fn endpoint(table: &Table<'_>, name: &PluginName, config: &Config) -> Result<PathBuf, Error> {
    let is_socket_name = |it: &Path| it.extension().is_some_and(|it| it == "sock");
    let endpoint = match (table.get("endpoint", Value::socket)?, table.has("image")) {
        (Some(given), true) if !is_socket_name(&given) => {
            Err("CSI requires that a socket's name ends in .sock; rename it".into())
        }
        (Some(given), true) if given.parent().and_then(Path::parent).is_none() => {
            Err("the container gets the socket's directory; give one other than /".into())
        }
        (Some(given), _) => Ok(given),
        // In a directory of its own, since the container gets all of that.
        (None, true) => {
            let dir = config.socket.with_extension(format!("{name}.d"));
            let endpoint = dir.join("csi.sock");
            check_socket_length(&endpoint).map(|()| endpoint)
        }
        (None, false) if table.has("command") || table.has("builtin") => {
            endpoint_beside(&config.socket, name)
        }
        (None, false) => Err(
            "there is no endpoint; add endpoint = \"unix:///path/to/csi.sock\", an image, or builtin = \"local\"".into(),
        ),
    };
    endpoint.map_err(|why: String| table.error("endpoint", why))
}

/// A supervised plugin's default socket. The state directory may be too deep for one.
pub(super) fn endpoint_beside(api: &Path, name: &PluginName) -> Result<PathBuf, String> {
    let endpoint = api.with_extension(format!("{name}.csi"));
    check_socket_length(&endpoint).map(|()| endpoint)
}

/// Under two names, one plugin's volumes would each look untracked to the other name.
fn check_unshared(
    table: &Table<'_>,
    key: &str,
    socket: &Path,
    config: &Config,
) -> Result<(), Error> {
    if socket == config.socket {
        return Err(table.error(key, "this is diskward's own socket; give the plugin's"));
    }
    match config.plugins.iter().find(|(_, other)| other.uses(socket)) {
        Some((other, _)) => Err(table.error(
            key,
            format!(
                "the plugin {other} has the same socket; \
                 keep one plugin, and give it several profiles"
            ),
        )),
        None => Ok(()),
    }
}

fn timeouts(value: &Value<'_>) -> Result<BTreeMap<String, Duration>, Error> {
    let mut timeouts = BTreeMap::new();
    for (key, value) in value.entries::<String>()? {
        let method: Method = key.replace(['_', '-'], "").parse().map_err(|_| {
            value.error(format!(
                "unknown CSI method; use one of {}",
                Method::VARIANTS.join(", ")
            ))
        })?;
        if timeouts
            .insert(method.name().to_owned(), value.duration()?)
            .is_some()
        {
            return Err(value.error("this method already has a timeout; keep one of the two"));
        }
    }
    Ok(timeouts)
}

fn policy(table: &Table<'_>) -> Result<Policy, Error> {
    let mut policy = Policy::default();
    let initial = table.get("retry_initial", Value::duration)?;
    let max = table.get("retry_max", Value::duration)?;
    // A default gives way to what was written.
    policy.retry_max = max.unwrap_or(policy.retry_max.max(initial.unwrap_or_default()));
    policy.retry_initial = initial.unwrap_or(policy.retry_initial.min(policy.retry_max));
    if policy.retry_initial > policy.retry_max {
        return Err(table.error(
            "retry_initial",
            "it is longer than retry_max; shorten it, or raise retry_max",
        ));
    }
    table.set("give_up_after", Value::duration, &mut policy.give_up_after)?;
    table.set("settle_window", Value::duration, &mut policy.settle_window)?;
    table.set("park_after", Value::duration, &mut policy.park_after)?;
    Ok(policy)
}
