//! `diskward backup`.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use super::{Context, Exit, Failure, Outcome, output};
use crate::model::Text;

#[derive(clap::Args)]
pub struct Args {
    /// The file to create, on the sidecar's machine; - writes to standard output
    file: PathBuf,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let file = &self.file;
        if file.as_os_str() == "-" {
            return send(context).await;
        }
        // The sidecar has a working directory of its own.
        let path = std::path::absolute(file)
            .map_err(|error| Failure::usage(format!("cannot resolve {file:?}: {error}")))?;
        let path = path.to_str().ok_or_else(|| {
            Failure::usage(format!("the path {path:?} is not UTF-8; choose another"))
        })?;
        context.show(&context.client()?.backup(path).await?, |backup| {
            format!(
                "wrote {} ({})",
                Text::new(&backup.path),
                output::bytes(backup.size_bytes)
            )
        })
    }
}

/// A reader that leaves early has no backup, so here a closed pipe is an error.
async fn send(context: &Context) -> Outcome {
    let mut stdout = io::stdout().lock();
    if stdout.is_terminal() || context.json {
        return Err(Failure::usage(
            "a backup is not text; redirect it to a file or a pipe, and leave out --json",
        ));
    }
    let failed = |error| Failure::io(format!("the backup is incomplete: {error}"));
    let mut backup = context.client()?.read_backup().await?;
    while let Some(bytes) = backup.next().await? {
        stdout.write_all(&bytes).map_err(failed)?;
    }
    stdout.flush().map_err(failed)?;
    Ok(Exit::Done)
}
