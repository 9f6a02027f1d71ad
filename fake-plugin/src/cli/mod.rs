//! The command line.

mod commands;
mod imitate;
mod serve;

use std::{path::PathBuf, process::ExitCode};

use bytesize::ByteSize;
use clap::Parser;

use crate::Error;

/// A conforming CSI plugin on directories, with scripted faults.
///
/// Without a command it serves. Commands control the plugin that uses the same
/// state directory, whether or not it is running, and print JSON.
#[derive(Parser)]
#[command(name = "fake-csi-plugin", version)]
struct Cli {
    /// Where volumes, records, the call log and the control socket live
    #[arg(long, global = true, env = "FAKE_CSI_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Serving")]
    serve: serve::Args,
    #[command(subcommand)]
    command: Option<commands::Command>,
}

fn parse_size(text: &str) -> Result<i64, String> {
    i64::try_from(text.parse::<ByteSize>()?.0).map_err(|error| error.to_string())
}

/// The whole of `fake-csi-plugin`.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let result = match (cli.command, cli.state_dir) {
        (None, dir) => serve::run(cli.serve, dir),
        (Some(command), Some(dir)) => commands::run(command, dir),
        (Some(_), None) => Err(Error::refused("name the plugin with --state-dir")),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("fake-csi-plugin: {error}");
            ExitCode::FAILURE
        }
    }
}
