//! Shell completions and man pages, made from the commands' own definitions.

use std::{fs, path::PathBuf};

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Exit, Failure, Outcome, output};

#[derive(clap::Args)]
pub struct Completions {
    /// The shell to complete for
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Outcome {
        // The generator panics if it cannot write, so it is not given a pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "diskward", &mut script);
        output::print(String::from_utf8_lossy(&script).trim_end())?;
        Ok(Exit::Done)
    }
}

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
