//! The `[plugins.NAME]` tables.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use strum::VariantNames;

use super::{Command, Config, Error, Table, Value, builtin};
use crate::{
    model::{Map, Method, Offer, PluginName, Policy, Site},
    support::parse::check_socket_length,
};

const MAX_PLUGINS: usize = 256;
const MAX_DRIVER_BYTES: usize = 63;
const MAX_IN_FLIGHT: usize = 65_536;

pub(super) const KEYS: &[&str] = &[
    "endpoint",
    "node_endpoint",
    "command",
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
    let command = command(&table, &name, config)?;
    let endpoint = match (table.get("endpoint", Value::socket)?, &command) {
        (Some(endpoint), _) => endpoint,
        (None, Some(_)) => {
            endpoint_beside(&config.socket, &name).map_err(|why| value.error(why))?
        }
        (None, None) => {
            return Err(
                value.error("there is no endpoint; add endpoint = \"unix:///path/to/csi.sock\", or builtin = \"local\"")
            );
        }
    };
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
    plugin.offer.policy = policy(&table)?;
    table.set("rpc_timeout", Value::duration, &mut plugin.rpc_timeout)?;
    table.set("rpc_timeouts", timeouts, &mut plugin.rpc_timeouts)?;
    let count = |value: &Value<'_>| value.count(MAX_IN_FLIGHT);
    table.set("max_in_flight", count, &mut plugin.max_in_flight)?;
    table.set("verify_mounts", Value::boolean, &mut plugin.verify_mounts)?;
    if table.get("outlives_sidecar", Value::boolean)? == Some(true) {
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

fn command(
    table: &Table<'_>,
    name: &PluginName,
    config: &Config,
) -> Result<Option<Command>, Error> {
    let mut command = builtin::read(table, name, config)?.or(table.get("command", program)?);
    if let Some(env) = table.get("env", environment)? {
        let problem = "it has no effect without a command; add one, or remove env";
        let command = command
            .as_mut()
            .ok_or_else(|| table.error("env", problem))?;
        command.env = env;
    }
    Ok(command)
}

fn program(value: &Value<'_>) -> Result<Command, Error> {
    let words = value.strings()?;
    let is_shell_line = value.word().is_ok_and(|line| line.contains(' '));
    match words.split_first() {
        Some((program, args)) if !program.is_empty() && !is_shell_line => Ok(Command {
            program: if program.contains('/') {
                value.resolve(program)?
            } else {
                program.into()
            },
            args: args.iter().map(OsString::from).collect(),
            env: Map::new(),
            dir: value.resolve(".")?,
        }),
        _ => Err(value
            .error("give the program and its arguments as a list, such as [\"/opt/csi\", \"-v\"]")),
    }
}

fn environment(value: &Value<'_>) -> Result<Map, Error> {
    let env = value.map()?;
    if env.contains_key("CSI_ENDPOINT") {
        return Err(value.error("CSI_ENDPOINT is set from endpoint; remove it here"));
    }
    if env.keys().any(|key| key.contains('=')) {
        return Err(value.error("a variable's name cannot contain `=`; write NAME = \"value\""));
    }
    Ok(env)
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
