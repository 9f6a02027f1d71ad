//! `diskward backup`.

use std::path::PathBuf;

use super::{Context, Failure, Outcome, output};
use crate::model::Text;

#[derive(clap::Args)]
pub struct Args {
    /// The file to create, on the sidecar's machine
    file: PathBuf,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let file = &self.file;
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
