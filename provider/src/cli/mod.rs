//! The `diskward` command. Each group of commands is a module with its arguments and a `run`.

mod apply;
mod args;
mod backup;
mod check;
mod cluster;
mod completion;
mod config;
mod context;
mod disk;
mod events;
mod exit;
mod framework;
mod local_driver;
mod manual;
mod op;
mod output;
mod plugin;
mod process;
mod profile;
mod reconcile;
mod recover;
mod repair;
mod schedule;
mod serve;
mod snapshot;
mod socket;
mod status;
mod submit;
mod trash;
mod wording;

use std::{env, process::ExitCode, thread};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, parser::ValueSource};
use tokio::runtime;

use self::{
    context::Context,
    exit::{Exit, Failure, Outcome},
};
use crate::model::Text;

/// The examples at the end of a command's help.
macro_rules! example {
    ($($line:literal),+) => { concat!("Example:" $(, "\n  diskward ", $line)+) };
}
use example;

/// Hosts CSI storage plugins without Kubernetes, and never loses track of a volume.
#[derive(Parser)]
#[command(name = "diskward", version, max_term_width = 100, after_help = concat!(
    example!("serve", "disk create data --size 10GiB"),
    "\n\nExit codes: 0 done, 1 failed or refused, 2 bad arguments, 3 unfinished, 4 unreachable",
))]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    context: Context,
}

#[derive(Subcommand)]
enum Command {
    /// Run the sidecar
    #[command(after_help = example!("serve", "serve --config diskward.toml", "serve --dev"))]
    Serve(serve::Args),
    /// Serve the built-in CSI driver alone, for another host or a test suite
    #[command(after_help = example!("local-driver --directory /mnt/big --endpoint /run/csi/local.sock"))]
    LocalDriver(local_driver::Args),
    /// Show the health of the sidecar and its plugins
    #[command(after_help = example!("status", "status --check"))]
    Status(status::Args),
    /// Show the history of operations, repairs, findings and plugin restarts
    #[command(after_help = example!("events --disk data --since 1h", "events --follow"))]
    Events(events::Args),
    /// Create, publish, restore, move and destroy disks
    #[command(subcommand, after_help = example!("disk create data --size 10GiB"))]
    Disk(disk::Command),
    /// Create, inspect, protect and destroy snapshots
    #[command(subcommand, after_help = example!("snapshot create nightly --disk data"))]
    Snapshot(snapshot::Command),
    /// Show how the snapshot schedules are doing
    #[command(subcommand, after_help = example!("schedule list"))]
    Schedule(schedule::Command),
    /// Bring back destroyed disks, or free their space
    #[command(subcommand, after_help = example!("trash list", "trash restore data"))]
    Trash(trash::Command),
    /// Create or update the disks that a TOML file lists; never destroys or shrinks
    #[command(after_help = example!("apply disks.toml", "apply disks.toml --update --dry-run"))]
    Apply(apply::Args),
    /// Inspect, wait for, cancel and retry operations
    #[command(subcommand, after_help = example!("op list --state pending"))]
    Op(op::Command),
    /// Compare the plugins' volumes with the records
    #[command(after_help = example!("reconcile", "reconcile --offline --config diskward.toml"))]
    Reconcile(reconcile::Args),
    /// Bring back the records that a lost or old ledger lacks; asks first
    #[command(after_help = example!("recover --dry-run", "recover --yes", "recover --afresh"))]
    Recover(recover::Args),
    /// Deal with abandoned creates that may have made a volume
    #[command(subcommand, after_help = example!("leftover list"))]
    Leftover(repair::Leftover),
    /// Deal with volumes that a plugin has and the records do not
    #[command(subcommand, after_help = example!("untracked ignore vol-0a1b"))]
    Untracked(repair::Untracked),
    /// List, check, pause and restart plugins
    #[command(subcommand, after_help = example!("plugin list"))]
    Plugin(plugin::Command),
    /// Show remaining capacity
    #[command(subcommand, after_help = example!("pool list"))]
    Pool(plugin::Pool),
    /// List the profiles that disks can be created with
    #[command(subcommand, after_help = example!("profile list"))]
    Profile(profile::Command),
    /// Have the sidecar apply its configuration file again; fails if it keeps the old one
    #[command(after_help = example!("reload"))]
    Reload(config::Reload),
    /// Check or reload the configuration, or make profiles from a StorageClass
    #[command(subcommand, after_help = example!("config check diskward.toml"))]
    Config(config::Command),
    /// Write a consistent copy of a live SQLite ledger
    #[command(after_help = example!("backup /var/backups/diskward.db", "backup - | gzip > diskward.db.gz"))]
    Backup(backup::Args),
    /// List and retire frameworks
    #[command(subcommand, after_help = example!("framework list"))]
    Framework(framework::Command),
    /// Print a framework's status updates as they come, across sidecar restarts
    #[command(after_help = example!("watch --framework scheduler --epoch 7 --ack --json"))]
    Watch(framework::Watch),
    /// Acknowledge a status update, so that it is not sent again
    #[command(after_help = example!("ack UPDATE_ID --framework scheduler --epoch 7"))]
    Ack(framework::Ack),
    /// Print a shell's completion script
    #[command(after_help = example!("completions bash"))]
    Completions(completion::Args),
    /// Write a man page for every command
    #[command(after_help = example!("man-pages /usr/local/share/man/man1"))]
    ManPages(manual::ManPages),
    /// List, drain and remove the members of a cluster
    #[command(subcommand, after_help = example!("cluster members"))]
    Cluster(cluster::Command),
}

impl Command {
    async fn run(self, context: &Context) -> Outcome {
        match self {
            Self::Serve(command) => command.run(context).await,
            Self::LocalDriver(command) => command.run().await,
            Self::Status(command) => command.run(context).await,
            Self::Events(command) => command.run(context).await,
            Self::Profile(command) => command.run(context).await,
            Self::Reload(command) => command.run(context).await,
            Self::Disk(command) => command.run(context).await,
            Self::Snapshot(command) => command.run(context).await,
            Self::Schedule(command) => command.run(context).await,
            Self::Trash(command) => command.run(context).await,
            Self::Apply(command) => command.run(context).await,
            Self::Op(command) => command.run(context).await,
            Self::Reconcile(command) => command.run(context).await,
            Self::Recover(command) => command.run(context).await,
            Self::Leftover(command) => command.run(context).await,
            Self::Untracked(command) => command.run(context).await,
            Self::Plugin(command) => command.run(context).await,
            Self::Pool(command) => command.run(context).await,
            Self::Config(command) => command.run(context).await,
            Self::Backup(command) => command.run(context).await,
            Self::Framework(command) => command.run(context).await,
            Self::Watch(command) => command.run(context).await,
            Self::Cluster(command) => command.run(context).await,
            Self::Ack(command) => command.run(context).await,
            Self::Completions(command) => command.run(),
            Self::ManPages(command) => command.run(),
        }
    }

    fn runtime(&self) -> Result<runtime::Runtime, Failure> {
        let mut builder = match self {
            Self::Serve(_) => {
                // The ledger's thread needs a core, and it cannot keep many more busy.
                let cores = thread::available_parallelism().map_or(1, usize::from);
                let mut builder = runtime::Builder::new_multi_thread();
                builder.worker_threads((cores - 1).clamp(1, 4));
                builder
            }
            _ => runtime::Builder::new_current_thread(),
        };
        let runtime = builder.enable_all().build();
        runtime.map_err(|error| Failure::io(format!("cannot start the runtime: {error}")))
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    if let Some(exit) = crate::serve::run_as_helper() {
        return exit;
    }
    completion::serve();
    let Cli { command, context } = match parse() {
        Ok(cli) => cli,
        Err(error) => return reject(&error).into(),
    };

    let outcome = command.runtime().and_then(|runtime| {
        let outcome = runtime.block_on(command.run(&context));
        // A blocked name lookup must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    outcome
        .unwrap_or_else(|failure| output::failure(&failure, context.json))
        .into()
}

fn parse() -> Result<Cli, clap::Error> {
    let matches = Cli::command().try_get_matches()?;
    let mut cli = Cli::from_arg_matches(&matches)?;
    // An address that was typed beats one from the environment.
    let typed = |id| matches.value_source(id) == Some(ValueSource::CommandLine);
    cli.context.is_socket_typed = typed("socket");
    match (typed("socket"), typed("server")) {
        (true, true) => {
            let conflict = clap::error::ErrorKind::ArgumentConflict;
            return Err(Cli::command().error(conflict, "give --socket or --server, not both"));
        }
        (true, false) => cli.context.server = None,
        (false, _) => {}
    }
    Ok(cli)
}

/// Prints help, the version, or what is wrong with the arguments.
fn reject(error: &clap::Error) -> Exit {
    let json = env::args_os().any(|argument| argument == "--json");
    // The error quotes the argument as it was given.
    let mut arguments = env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    match arguments.find(|argument| argument.contains(Text::needs_escape)) {
        Some(argument) if error.use_stderr() => {
            let (kind, argument) = (error.kind(), Text::new(argument));
            let message = format!("{kind}; note the control characters in \"{argument}\"");
            return output::failure(&Failure::usage(message), json);
        }
        // With the terminal gone there is nobody left to tell.
        _ => drop(error.print()),
    }
    if !error.use_stderr() {
        return Exit::Done;
    }
    if json {
        let text = error.to_string();
        let lines = text.trim_start_matches("error: ").lines();
        let cause = lines.take_while(|line| !line.is_empty()).map(str::trim);
        output::failure_as_json(&Failure::usage(Vec::from_iter(cause).join(" ")));
    }
    Exit::Usage
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            let help = command
                .get_after_help()
                .map(ToString::to_string)
                .unwrap_or_default();
            let examples: Vec<_> = help
                .lines()
                .filter(|l| l.starts_with("  diskward "))
                .collect();
            assert!(
                !examples.is_empty(),
                "{} has no example",
                command.get_name()
            );
            for example in examples {
                let words = example.split_whitespace().take_while(|it| *it != "|");
                if let Err(error) = Cli::try_parse_from(words) {
                    panic!("{example}: {error}");
                }
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
