//! `diskward config`.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use clap::Subcommand;
use serde_json::json;

use super::{Context, Exit, Failure, Outcome, args, context::PATIENCE, example, output};
use crate::{
    client::Client,
    config::{self, Config, secrets::Secrets},
    model::{PluginName, Text},
};

#[derive(Subcommand)]
pub enum Command {
    /// Check a configuration file without starting anything
    #[command(after_help = example!("config check /etc/diskward/diskward.toml"))]
    Check {
        /// The configuration file
        file: PathBuf,
    },
    /// Print profiles for the StorageClasses in a YAML file, or for a Nomad volume
    #[command(after_help = example!(
        "config import storageclass.yaml",
        "config import volume.hcl --plugin ceph"
    ))]
    Import {
        /// Kubernetes manifests or a Nomad volume specification; - reads standard input
        file: PathBuf,
        /// The plugin that the profiles are for [default: a name taken from the driver's]
        #[arg(long, value_name = "NAME")]
        plugin: Option<PluginName>,
    },
    /// Have the sidecar apply its configuration file again; fails if it keeps the old one
    #[command(after_help = example!("config reload --config /etc/diskward/diskward.toml"))]
    Reload(Reload),
}

#[derive(clap::Args)]
pub struct Reload {
    /// The sidecar's file, to check first and to find its socket in
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Reload {
    pub async fn run(self, context: &Context) -> Outcome {
        reload(context, self.config.as_deref()).await
    }
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        match self {
            Self::Check { file } => check(context, &file),
            Self::Import { file, plugin } => import(context, &file, plugin.as_ref()),
            Self::Reload(command) => command.run(context).await,
        }
    }
}

fn check(context: &Context, file: &Path) -> Outcome {
    let config = with_secrets(config::load(file, None)?)?;
    let commands = config
        .plugins
        .iter()
        .filter_map(|(name, it)| Some((name, it.command.as_ref()?)));
    for (name, command) in commands {
        if let Err(why) = config::find_program(command) {
            output::note(Text::new(format!("warning: plugin {name}: {why}")));
        }
    }
    let plugins: Vec<_> = config.plugins.keys().map(|name| name.as_str()).collect();
    let profiles = Vec::from_iter(config.catalog.profiles.keys().map(|name| name.as_str()));
    context.show(&json!({"plugins": plugins, "profiles": profiles}), |_| {
        output::fields([
            ("Valid", file.display().to_string()),
            ("Plugins", plugins.join(", ")),
            ("Profiles", profiles.join(", ")),
        ])
    })
}

fn import(context: &Context, file: &Path, plugin: Option<&PluginName>) -> Outcome {
    let import = config::import::read(args::or_stdin(file), plugin)?;
    let toml =
        (import.to_toml()).map_err(|why| Failure::io(format!("cannot write TOML: {why}")))?;
    let omissions = import.omissions();
    for what in &omissions {
        output::note(Text::new(format!("not carried over: {what}")));
    }
    let profiles = Vec::from_iter(import.profiles.iter().map(|it| &it.name));
    let shown = json!({"toml": toml, "profiles": profiles, "not_carried_over": omissions});
    // TOML has JSON's escapes, so this changes no value.
    context.show(&shown, |_| output::safe_json(&toml))
}

async fn reload(context: &Context, file: Option<&Path>) -> Outcome {
    let load = |file| with_secrets(config::load(file, context.socket_for(file).as_deref())?);
    let config = file.map(load).transpose()?;
    match config.filter(|_| context.server.is_none()) {
        Some(Config { socket, .. }) => {
            let client = Client::unix(&socket)?.patience(PATIENCE);
            client.reload().await.map_err(|error| {
                let mut failure = Failure::from(error);
                if failure.exit == Exit::Unreachable {
                    failure.message += "; a change of socket takes a restart";
                }
                failure
            })?;
        }
        None => context.client()?.reload().await?,
    }
    context.show(&json!({"reloaded": true}), |_| {
        "Reloaded the configuration.".to_owned()
    })
}

/// The configuration, if the secrets files that it names are sound too.
fn with_secrets(config: Config) -> Result<Config, config::Error> {
    let of_plugins = config
        .plugins
        .values()
        .flat_map(|it| &it.offer.secrets_file);
    let of_profiles = config
        .catalog
        .profiles
        .values()
        .flat_map(|it| it.secrets.all());
    for path in BTreeSet::from_iter(of_plugins.chain(of_profiles)) {
        check_secrets(path)?;
    }
    Ok(config)
}

/// The sidecar may run as another user, or get the file later, so only its contents can be wrong.
fn check_secrets(path: &Path) -> Result<(), config::Error> {
    // Reading a pipe would wait for a writer, and take what was meant for the sidecar.
    if path.exists() && !path.is_file() {
        output::note(format!(
            "warning: {path:?} is not a regular file, so it was not checked"
        ));
        return Ok(());
    }
    match Secrets::read(path) {
        Err(error) if error.is_unreadable() => {
            output::note(format!("warning: {error}"));
            Ok(())
        }
        read => read.map(drop),
    }
}
