//! `diskward config`.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use clap::Subcommand;
use serde_json::json;

use super::{Context, Outcome, example, output};
use crate::config::{self, secrets::Secrets};

#[derive(Subcommand)]
pub enum Command {
    /// Check a configuration file without starting anything
    #[command(after_help = example!("config check /etc/diskward/diskward.toml"))]
    Check {
        /// The configuration file
        file: PathBuf,
    },
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        let Self::Check { file } = self;
        let config = config::load(&file)?;
        let of_plugins = config.plugins.values().map(|it| &it.secrets_file);
        let of_profiles = config.catalog.profiles.values().map(|it| &it.secrets_file);
        for path in BTreeSet::from_iter(of_plugins.chain(of_profiles).flatten()) {
            check_secrets(path)?;
        }
        let plugins: Vec<_> = config.plugins.keys().map(|name| name.as_str()).collect();
        let profiles: Vec<_> = config
            .catalog
            .profiles
            .keys()
            .map(|name| name.as_str())
            .collect();
        context.show(&json!({"plugins": plugins, "profiles": profiles}), |_| {
            output::fields([
                ("Valid", file.display().to_string()),
                ("Plugins", plugins.join(", ")),
                ("Profiles", profiles.join(", ")),
            ])
        })
    }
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
