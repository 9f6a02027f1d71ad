//! Man pages, made from the commands' own definitions.

use std::{fs, path::PathBuf};

use clap::CommandFactory;

use super::{Cli, Exit, Failure, Outcome};

#[derive(clap::Args)]
pub struct ManPages {
    /// The directory to write them to
    dir: PathBuf,
}

impl ManPages {
    pub fn run(self) -> Outcome {
        let write = || {
            fs::create_dir_all(&self.dir)?;
            clap_mangen::generate_to(Cli::command(), &self.dir)
        };
        write().map_err(|error| {
            Failure::io(format!("cannot write to {}: {error}", self.dir.display()))
        })?;
        Ok(Exit::Done)
    }
}
