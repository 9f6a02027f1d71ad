//! `diskward serve`, and its log.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use clap::ValueEnum;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use super::{Context, Exit, Failure, Outcome, output, socket};
use crate::serve::{self, Source};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file, if not /etc/diskward/diskward.toml; none is needed. --socket
    /// overrides the socket that it names
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Try diskward without root: a ledger in this directory, and the fake plugin
    #[arg(long, conflicts_with = "config")]
    dev: bool,
    #[command(flatten)]
    log: Log,
}

#[derive(clap::Args)]
pub struct Log {
    /// How log lines are written to standard error
    #[arg(long, env = "DISKWARD_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(default_value = "text", ignore_case = true)]
    log_format: Format,
    /// error, warn, info, debug or trace; or by module, like warn,diskward=debug
    #[arg(
        long,
        env = "DISKWARD_LOG",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        self.log.start()?;
        let source = match (self.config, context.socket.clone()) {
            (Some(path), _) => Source::File {
                socket: context.socket_for(&path),
                path,
            },
            (None, socket) if !self.dev => Source::usual(socket),
            (None, Some(socket)) => Source::Dev { socket },
            (None, None) => Source::Dev {
                socket: socket::prepare_personal()?,
            },
        };
        serve::run(source).await?;
        Ok(Exit::Done)
    }
}

impl Log {
    pub fn start(&self) -> Result<(), Failure> {
        let log = tracing_subscriber::fmt()
            .with_env_filter(filter(&self.log_level)?)
            .with_writer(io::stderr)
            // Its report of a closed standard error would go there too, and panic.
            .log_internal_errors(false)
            .with_target(false)
            .with_ansi(io::stderr().is_terminal() && output::colour_allowed());
        match self.log_format {
            Format::Text => log.try_init(),
            Format::Json => log.json().flatten_event(true).try_init(),
        }
        .map_err(|error| Failure::io(format!("cannot start the log: {error}")))
    }
}

fn filter(text: &str) -> Result<EnvFilter, Failure> {
    let refuse = || {
        Failure::usage(format!(
            "the log level {text:?} is unknown; use error, warn, info, debug or trace"
        ))
    };
    // A mistyped level would be taken for a module's name, and silence everything else.
    let is_level = |part: &str| !part.is_empty() && part.parse::<LevelFilter>().is_ok();
    if !text
        .split(',')
        .all(|part| part.contains('=') || is_level(part))
    {
        return Err(refuse());
    }
    // Below `info`, the HTTP/2 libraries drown our own lines.
    let directives = match text.parse::<LevelFilter>() {
        Ok(level) if level > LevelFilter::INFO => format!("info,diskward={level}"),
        _ => text.to_owned(),
    };
    EnvFilter::try_new(directives).map_err(|_| refuse())
}

impl From<serve::Error> for Failure {
    fn from(error: serve::Error) -> Self {
        if error.is_usage() {
            Self::usage(error.to_string())
        } else {
            Self::new(Exit::Failed, "failed", error.to_string())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_bare_word_is_a_level_or_is_refused(
            word in "[a-z]{0,6}|error|warn|info|debug|trace|off",
            junk in ".{0,20}",
        ) {
            let known = ["off", "error", "warn", "info", "debug", "trace"].contains(&word.as_str());
            assert_eq!(filter(&word).is_ok(), known);
            assert!(filter(&format!("{junk},loud")).is_err());
        }
    }
}
