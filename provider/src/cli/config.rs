//! `diskward config`.

use std::path::PathBuf;

use clap::Subcommand;
use serde_json::json;

use super::{Context, Outcome, example, output};
use crate::config;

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
    pub fn run(self, context: &Context) -> Outcome {
        let Self::Check { file } = self;
        let config = config::load(&file)?;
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
