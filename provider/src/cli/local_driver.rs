//! `diskward local-driver`.

use std::path::{self, PathBuf};

use super::{Exit, Failure, Outcome, serve::Log, socket};
use crate::{
    local::Settings,
    model::{Overcommit, Size},
    serve,
};

#[derive(clap::Args)]
pub struct Args {
    /// The socket to serve CSI on
    #[arg(long, env = "CSI_ENDPOINT", value_name = "SOCKET", value_parser = socket::parse)]
    endpoint: PathBuf,
    /// Where the disks are kept
    #[arg(long, value_name = "DIR")]
    directory: PathBuf,
    /// Make thin disks, whose sizes may add up to this many times the pool's
    #[arg(long, value_name = "RATIO")]
    overcommit: Option<Overcommit>,
    /// How much of the directory's file system to leave to the host [default: 5%, 32MiB to 4GiB]
    #[arg(long, value_name = "SIZE")]
    keep_free: Option<Size>,
    /// A file on another file system; once it exists, a missing pool is not made anew
    #[arg(long, value_name = "FILE")]
    marker: Option<PathBuf>,
    #[command(flatten)]
    log: Log,
}

impl Args {
    pub async fn run(self) -> Outcome {
        self.log.start()?;
        let absolute = |it| path::absolute(it).map_err(|error| Failure::usage(error.to_string()));
        let settings = Settings {
            directory: absolute(self.directory)?,
            overcommit: self.overcommit,
            keep_free: self.keep_free,
            marker: self.marker.map(absolute).transpose()?,
        };
        serve::local_driver(&settings, &absolute(self.endpoint)?).await?;
        Ok(Exit::Done)
    }
}
