//! Shell completion. The shell calls the program back for each word, and that asks the sidecar
//! for names.

use std::{env, time::Duration};

use clap::{Arg, Command, CommandFactory, FromArgMatches};
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, Shell, env::Shells};

use super::{Cli, Context, Exit, Failure, Outcome, output};
use crate::proto::ListRequest;

const VARIABLE: &str = "DISKWARD_COMPLETE";
const PROGRAM: &str = "diskward";
/// Somebody is waiting at the keyboard.
const PATIENCE: Duration = Duration::from_secs(2);
/// zsh runs a file in `fpath` as the completion function, and the script only defines one.
const ZSH_AUTOLOAD: &str =
    r#"if [[ $funcstack[1] == _diskward ]]; then _clap_dynamic_completer_diskward "$@"; fi"#;

#[derive(clap::Args)]
pub struct Args {
    /// The shell to complete for
    shell: Shell,
}

impl Args {
    pub fn run(self) -> Outcome {
        let (mut script, shells) = (Vec::new(), Shells::builtins());
        let shell = shells.completer(&self.shell.to_string());
        let shell = shell.ok_or_else(|| Failure::usage("that shell has no completion"))?;
        (shell.write_registration(VARIABLE, PROGRAM, PROGRAM, PROGRAM, &mut script))
            .map_err(|error| Failure::io(error.to_string()))?;
        output::print(String::from_utf8_lossy(&script).trim_end())?;
        if self.shell == Shell::Zsh {
            output::print(ZSH_AUTOLOAD)?;
        }
        Ok(Exit::Done)
    }
}

/// Answers the shell and exits, if that is who is calling.
pub fn serve() {
    let command = || with_names(Cli::command(), None);
    CompleteEnv::with_factory(command).var(VARIABLE).complete();
}

#[derive(Clone, Copy)]
enum Names {
    Disks,
    Snapshots,
    Trash,
    Profiles,
}

/// `subject` is what a command's `name` stands for.
fn with_names(command: Command, subject: Option<Names>) -> Command {
    let subject = match command.get_name() {
        "disk" => Some(Names::Disks),
        "snapshot" => Some(Names::Snapshots),
        // These take a new one.
        "create" | "adopt" | "import" => None,
        "trash" => Some(Names::Trash),
        _ => subject,
    };
    let offer = |arg: Arg| {
        let names = match arg.get_id().as_str() {
            "name" => subject,
            "disk" | "from_disk" => Some(Names::Disks),
            "from_snapshot" | "snapshot" => Some(Names::Snapshots),
            "profile" => Some(Names::Profiles),
            _ => None,
        };
        match names {
            Some(names) => arg.add(ArgValueCandidates::new(move || {
                names.candidates().unwrap_or_default()
            })),
            None => arg,
        }
    };
    command
        .mut_args(offer)
        .mut_subcommands(|it| with_names(it, subject))
}

impl Names {
    /// Nothing may be printed, so a sidecar that cannot be asked offers nothing.
    fn candidates(self) -> Option<Vec<CompletionCandidate>> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .ok()?;
        let names = runtime.block_on(async { tokio::time::timeout(PATIENCE, self.fetch()).await });
        Some(
            names
                .ok()??
                .into_iter()
                .map(CompletionCandidate::new)
                .collect(),
        )
    }

    async fn fetch(self) -> Option<Vec<String>> {
        let client = typed_context()?.client().ok()?.on_connection(|_| ());
        let all = ListRequest::default();
        Some(match self {
            Self::Disks => (client.disks(all).all().await.ok()?.into_iter())
                .map(|it| it.name)
                .collect(),
            Self::Snapshots => (client.snapshots(all).all().await.ok()?.into_iter())
                .map(|it| it.name)
                .collect(),
            Self::Trash => (client.trash(all).all().await.ok()?.into_iter())
                .map(|it| it.name)
                .collect(),
            Self::Profiles => (client.profiles().await.ok()?.into_iter())
                .map(|it| it.name)
                .collect(),
        })
    }
}

/// The sidecar that the line so far, or the environment, names.
fn typed_context() -> Option<Context> {
    let words = env::args_os().skip_while(|it| it != "--").skip(1);
    let matches = Cli::command()
        .ignore_errors(true)
        .try_get_matches_from(words);
    Context::from_arg_matches(&matches.ok()?).ok()
}
