//! What every command shares: how to reach the sidecar, and how to print.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use serde::Serialize;

use super::{Exit, Failure, Outcome, output, socket};
use crate::{
    client::{Client, Connection},
    config,
    support::sync::lock,
};

/// How long a sidecar that is starting, or restarting, is waited for.
pub const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Context {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// The sidecar's socket [default: /run/diskward/api.sock, or that of `serve --dev`]
    #[arg(long, global = true, env = "DISKWARD_SOCKET", value_name = "PATH")]
    #[arg(value_parser = socket::parse)]
    pub socket: Option<PathBuf>,
    #[arg(skip)]
    pub is_socket_typed: bool,
    /// A remote sidecar, as https://HOST:PORT; needs the three TLS files
    #[allow(rustdoc::bare_urls, reason = "this is help text")]
    #[arg(long, global = true, env = "DISKWARD_SERVER", value_name = "URL")]
    pub server: Option<String>,
    /// The authority that signed the server's certificate (PEM)
    #[arg(long, global = true, env = "DISKWARD_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Your certificate (PEM)
    #[arg(long, global = true, env = "DISKWARD_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Your certificate's key (PEM)
    #[arg(long, global = true, env = "DISKWARD_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
}

impl Context {
    /// A client that says on standard error why it waits.
    pub fn client(&self) -> Result<Client, Failure> {
        let client = match (&self.server, &self.socket) {
            (Some(url), _) => Client::tls(
                url,
                &read_pem("--tls-ca", &self.tls_ca)?,
                &read_pem("--tls-cert", &self.tls_cert)?,
                &read_pem("--tls-key", &self.tls_key)?,
            ),
            (None, Some(socket)) => Client::unix_within(socket, socket::GRACE),
            (None, None) => Client::unix(socket::discover()?),
        };
        Ok(client?
            .patience(PATIENCE)
            .on_connection(connection_reporter()))
    }

    /// What replaces the socket of a file that `--config` names. A variable may have been set
    /// for another sidecar, so it only stands in where the file names none.
    pub fn socket_for(&self, file: &Path) -> Option<PathBuf> {
        let socket = self.socket.clone()?;
        match config::socket_in(file).filter(|_| !self.is_socket_typed) {
            Some(named) if named != socket => {
                output::note(format!(
                    "warning: DISKWARD_SOCKET is ignored, since {file:?} names the socket {named:?}; --socket overrides that"
                ));
                None
            }
            Some(_) => None,
            None => Some(socket),
        }
    }

    /// Prints a result: as JSON if that was asked for, and otherwise as `text` renders it.
    pub fn show<T: Serialize>(&self, value: &T, text: impl FnOnce(&T) -> String) -> Outcome {
        if self.json {
            output::print_json(value)?;
        } else {
            output::print(text(value))?;
        }
        Ok(Exit::Done)
    }

    /// Prints a list: as a JSON array, or as a table with one `row` for each item.
    pub fn list<T: Serialize, const N: usize>(
        &self,
        items: &[T],
        header: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Outcome {
        self.show(&items, |items| output::table(header, items.iter().map(row)))
    }
}

fn read_pem(flag: &str, path: &Option<PathBuf>) -> Result<Vec<u8>, Failure> {
    let Some(path) = path else {
        return Err(Failure::usage(format!(
            "{flag} is missing; --server needs --tls-ca, --tls-cert and --tls-key"
        )));
    };
    fs::read(path).map_err(|error| Failure::usage(format!("cannot read {flag} {path:?}: {error}")))
}

/// Reports each new reason for waiting once, and the recovery.
fn connection_reporter() -> impl Fn(&Connection) + Send + Sync {
    let told = Mutex::new(None);
    move |change| {
        let mut told = lock(&told);
        match change {
            Connection::Up => {
                if told.take().is_some() {
                    output::note("connected to the sidecar");
                }
            }
            Connection::Retrying { cause, .. } => {
                if told.replace(cause.clone()).as_ref() != Some(cause) {
                    output::note(format!("{cause}; trying again"));
                }
            }
        }
    }
}
