//! The processes of supervised plugins: starting them, leaving them running where they serve
//! mounts, taking them back, and ending them.

mod bundle;
mod container;
mod log_keeper;
mod output;
mod pid_file;

mod strays;
mod supervised;

use std::{io, time::Duration};

pub use self::{
    log_keeper::{KEEPER, keep_output},
    strays::{reclaim_strays, sweep_strays},
};
pub(super) use self::{output::Output, pid_file::Files, supervised::Supervised};
use crate::host;

/// With more time than ending a run takes, unless a file system hangs.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    host::blocking_for(Duration::from_secs(30), work).await?
}
