//! The configuration file, and the other files that people write for us.

mod access;
mod builtin;
mod cluster;
mod command;
mod container;
mod docker;
pub mod file;
pub mod import;
mod loose_json;
pub mod mesos;
mod parts;
mod plugins;
mod profile_matrix;
mod profiles;
mod program;
mod remote;
mod schedules;
pub mod secrets;
#[cfg(test)]
mod tests;
mod value;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use self::file::Document;
pub use self::{
    access::{GroupRole, SocketGroup},
    cluster::{Authority, Cluster, Database, Trust},
    command::{Command, Executable, Program},
    container::{Bind, BindMode, Container, Image},
    docker::DockerConfig,
    file::Error,
    parts::Parts,
    plugins::{Lifetime, PluginConfig},
    program::find_program,
    remote::Remote,
    value::{Table, Value},
};
use crate::{
    model::{Catalog, Limits, PluginName},
    support::parse,
};

pub const DEFAULT_SOCKET: &str = "/run/diskward/api.sock";
pub const DEFAULT_FILE: &str = "/etc/diskward/diskward.toml";
/// What the package puts there.
const PACKAGED: &str = include_str!("../../dist/diskward.example.toml");
const DEFAULT_STATE_DIR: &str = "/var/lib/diskward";

/// Where in the state directory the plugin of `serve --dev` keeps its volumes.
pub const DEV_PLUGIN_DIR: &str = "fake";

const KEYS: &[&str] = &[
    "state_dir",
    "socket",
    "socket_group",
    "socket_group_role",
    "publish_dirs",
    "reconcile_interval",
    "retention",
    "trash_for",
    "schedules",
    "mount_root",
    "inventory_dir",
    "metrics_listen",
    "remote",
    "limits",
    "cluster",
    "plugins",
    "profiles",
    "mesos",
    "docker",
];

/// A checked configuration. Every path in it is absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub state_dir: PathBuf,
    /// Where the inventory may be. The first that can be used is.
    pub inventory_dirs: Vec<PathBuf>,
    pub socket: PathBuf,
    pub socket_group: Option<SocketGroup>,
    /// Below these, callers other than root may choose where a disk is mounted.
    pub publish_dirs: Vec<PathBuf>,
    pub reconcile_interval: Duration,
    pub retention: Duration,
    pub metrics_listen: Option<SocketAddr>,
    pub cluster: Option<Cluster>,
    pub remote: Option<Remote>,
    pub plugins: BTreeMap<PluginName, PluginConfig>,
    /// What the rules need. Its plugins are copies of each [`PluginConfig::offer`].
    pub catalog: Catalog,
    pub mesos: Option<mesos::Mesos>,
    pub docker: Option<DockerConfig>,
}

/// Reads and checks a configuration file. The only other file that it reads is a profile mapping.
///
/// A `socket` takes the place of the file's, also in the defaults that follow from it.
pub fn load(path: &Path, socket: Option<&Path>) -> Result<Config, Error> {
    let socket = socket.map(given_socket).transpose()?;
    Config::parse(&Document::read(path)?, socket)
}

/// The socket that a file names, if it names one and can be read that far.
pub fn socket_in(path: &Path) -> Option<PathBuf> {
    // A pipe can be read only once.
    let document = Document::read(Some(path).filter(|it| it.is_file())?).ok()?;
    let toml = document.toml().ok()?;
    toml.table(KEYS).ok()?.get("socket", Value::socket).ok()?
}

/// As [`load`], for a machine that has no file.
pub fn packaged(socket: Option<&Path>) -> Result<Config, Error> {
    let document = Document::decode(Path::new(DEFAULT_FILE), PACKAGED.as_bytes())?;
    let mut config = Config::parse(&document, socket.map(given_socket).transpose()?)?;
    // Only a key that an operator can see keeps a destroy from freeing its space.
    config.catalog.trash_for = None;
    Ok(config)
}

/// A socket from the command line, which starts at the working directory.
fn given_socket(path: &Path) -> Result<PathBuf, Error> {
    let socket = absolute(path)?;
    parse::check_socket_length(&socket).map_err(|why| Error::new(&socket, None, why))?;
    Ok(socket)
}

fn absolute(path: &Path) -> Result<PathBuf, Error> {
    std::path::absolute(path)
        .map_err(|error| Error::new(path, None, format!("{error}; give an absolute path")))
}

impl Config {
    /// The configuration of `serve --dev`: one supervised fake plugin.
    pub fn dev(state_dir: PathBuf, socket: PathBuf, fake_plugin: PathBuf) -> Result<Self, Error> {
        let mut config = Self::new(absolute(&state_dir)?, given_socket(&socket)?);
        // The fake plugin's volumes go with the state directory, so their inventory does too.
        config.inventory_dirs = vec![config.state_dir.join("inventory")];
        let refuse = |problem: String| Error::new(&config.socket, None, problem);
        let name: PluginName = "fake".parse().map_err(|why| refuse(format!("{why}")))?;
        let endpoint = plugins::endpoint_beside(&config.socket, &name).map_err(refuse)?;
        let is_path = fake_plugin.components().count() > 1;
        let program = match is_path {
            true => absolute(&fake_plugin)?,
            false => fake_plugin,
        };
        let volumes = config.state_dir.join(DEV_PLUGIN_DIR);
        let command = Command::of_file(program, vec!["--state-dir".into(), volumes.into()], "/");
        let plugin = PluginConfig {
            command: Some(command),
            lifetime: Lifetime::Never,
            ..PluginConfig::new(name, endpoint)
        };
        config.add(plugin);
        Ok(config)
    }

    /// Where each schedule that has quiesced an application notes how to undo that.
    pub fn quiesce_dir(&self) -> PathBuf {
        self.state_dir.join("quiesced")
    }

    /// The first setting that differs in `new` and that a running sidecar cannot change.
    pub fn needs_restart_for(&self, new: &Self) -> Option<&'static str> {
        let docker_socket = |config: &Self| config.docker.as_ref().map(|it| it.socket.clone());
        let same_providers = match (&self.mesos, &new.mesos) {
            (Some(old), Some(new)) => old.can_become(new),
            (old, new) => old == new,
        };
        let changes = [
            ("the Mesos agent or a provider's identity", !same_providers),
            ("docker.socket", docker_socket(self) != docker_socket(new)),
            ("state_dir", self.state_dir != new.state_dir),
            ("inventory_dir", self.inventory_dirs != new.inventory_dirs),
            ("socket", self.socket != new.socket),
            (
                "socket_group or its role",
                self.socket_group != new.socket_group,
            ),
            ("metrics_listen", self.metrics_listen != new.metrics_listen),
            ("[cluster]", self.cluster != new.cluster),
            ("[remote]", self.remote != new.remote),
        ];
        changes
            .into_iter()
            .find_map(|(key, changed)| changed.then_some(key))
    }

    /// Every default, and no plugin yet.
    fn new(state_dir: PathBuf, socket: PathBuf) -> Self {
        let mut beside = state_dir.components().as_path().as_os_str().to_owned();
        beside.push("-inventory");
        Self {
            // A user who may not write beside the state directory still gets one.
            inventory_dirs: vec![beside.into(), state_dir.join("inventory")],
            catalog: Catalog {
                mount_root: state_dir.join("mounts"),
                ..Catalog::default()
            },
            state_dir,
            socket,
            reconcile_interval: Duration::from_mins(1),
            retention: Duration::from_hours(30 * 24),
            metrics_listen: None,
            socket_group: None,
            publish_dirs: Vec::new(),
            cluster: None,
            remote: None,
            plugins: BTreeMap::new(),
            mesos: None,
            docker: None,
        }
    }

    fn add(&mut self, plugin: PluginConfig) {
        let name = plugin.name().clone();
        (self.catalog.plugins).insert(name.clone(), plugin.offer.clone());
        self.plugins.insert(name, plugin);
    }

    fn parse(document: &Document, socket: Option<PathBuf>) -> Result<Self, Error> {
        let toml = document.toml()?;
        let root = toml.table(KEYS)?;
        let mut config = Self::new(
            root.get("state_dir", Value::path)?
                .unwrap_or_else(|| DEFAULT_STATE_DIR.into()),
            socket
                .or(root.get("socket", Value::socket)?)
                .unwrap_or_else(|| DEFAULT_SOCKET.into()),
        );
        root.set(
            "reconcile_interval",
            Value::duration,
            &mut config.reconcile_interval,
        )?;
        root.set("retention", Value::duration, &mut config.retention)?;
        config.catalog.trash_for = root.get("trash_for", Value::duration)?;
        root.set("mount_root", Value::path, &mut config.catalog.mount_root)?;
        let only = |value: &Value<'_>| Ok(vec![value.path()?]);
        root.set("inventory_dir", only, &mut config.inventory_dirs)?;
        config.metrics_listen = root.get("metrics_listen", Value::address)?;
        config.socket_group = access::socket_group(&root, &config)?;
        root.set(
            "publish_dirs",
            access::publish_dirs,
            &mut config.publish_dirs,
        )?;
        config.cluster = root.get("cluster", cluster::read)?;
        config.remote = root.get("remote", remote::read)?;
        root.set("limits", limits, &mut config.catalog.limits)?;

        for (name, value) in root.get_or_default("plugins", Value::entries)? {
            config.catalog.dir = value.resolve(".")?;
            config.add(plugins::read(name, &value, &config)?);
        }
        if config.plugins.is_empty() {
            config.add(plugins::by_default(&config).map_err(|why| root.error("socket", why))?);
        }
        for (name, value) in root.get_or_default("profiles", Value::entries)? {
            let profile = profiles::read(&value, &config)?;
            config.catalog.profiles.insert(name, profile);
        }
        for (name, value) in root.get_or_default("schedules", Value::entries)? {
            config
                .catalog
                .schedules
                .insert(name, schedules::read(&value)?);
        }
        config.mesos = root.get("mesos", |value| mesos::read(value, &mut config))?;
        config.docker = root.get("docker", |value| docker::read(value, &config))?;
        Ok(config)
    }
}

fn limits(value: &Value<'_>) -> Result<Limits, Error> {
    let mut limits = Limits::default();
    let settings = [
        ("pending_operations", &mut limits.pending_operations),
        ("unacknowledged_updates", &mut limits.unacknowledged_updates),
        ("streams", &mut limits.streams),
        ("calls", &mut limits.calls),
        ("disk_metrics", &mut limits.disk_metrics),
    ];
    let table = value.table(&settings.each_ref().map(|(key, _)| *key))?;
    for (key, setting) in settings {
        let least = usize::from(key != "disk_metrics");
        table.set(
            key,
            |it| Ok(it.count_in(least..=100_000_000)? as u64),
            setting,
        )?;
    }
    Ok(limits)
}
