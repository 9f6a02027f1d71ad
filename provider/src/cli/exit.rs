//! How a command ends: its exit code, and the error it reports.

use std::process::ExitCode;

use crate::{client, config};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done,
    Failed,
    Usage,
    /// Still pending, or in need of attention.
    Unfinished,
    Unreachable,
    /// That of the command which `disk run` ran.
    Command(u8),
}

impl Exit {
    pub fn done_if(is_finished: bool) -> Self {
        if is_finished {
            Self::Done
        } else {
            Self::Unfinished
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        // Scripts rely on these numbers.
        Self::from(match exit {
            Exit::Done => 0,
            Exit::Failed => 1,
            Exit::Usage => 2,
            Exit::Unfinished => 3,
            Exit::Unreachable => 4,
            Exit::Command(code) => code,
        })
    }
}

/// `Ok` once a command has printed its result, whatever that says.
pub type Outcome = Result<Exit, Failure>;

/// Why a command has no result to print.
#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub code: String,
    pub message: String,
}

impl Failure {
    pub fn new(exit: Exit, code: &str, message: impl Into<String>) -> Self {
        Self {
            exit,
            code: code.to_owned(),
            message: message.into(),
        }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Exit::Usage, "invalid_argument", message)
    }

    pub fn io(message: impl Into<String>) -> Self {
        Self::new(Exit::Failed, "io", message)
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::io(format!("cannot write JSON: {error}"))
    }
}

impl From<config::Error> for Failure {
    fn from(error: config::Error) -> Self {
        Self::usage(error.to_string())
    }
}

impl From<client::Error> for Failure {
    fn from(error: client::Error) -> Self {
        use client::Error;
        let (exit, remedy) = match &error {
            _ if error.code() == "invalid_argument" => (Exit::Usage, String::new()),
            Error::Refused { .. } | Error::Protocol(_) | Error::Setup(_) => {
                (Exit::Failed, String::new())
            }
            Error::NotNow { .. } => (Exit::Unfinished, String::new()),
            Error::Unreachable { .. } => (
                Exit::Unreachable,
                "; check that `diskward serve` runs there and that you may connect to it".into(),
            ),
            Error::Unconfirmed { id, last } => (
                Self::from((**last).clone()).exit,
                format!("; run the same command with `--id {id}` to join it or start it"),
            ),
        };
        Self::new(exit, error.code(), format!("{error}{remedy}"))
    }
}
