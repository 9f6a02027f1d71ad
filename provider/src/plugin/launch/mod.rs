//! The processes of supervised plugins: starting them, leaving them running where they serve
//! mounts, taking them back, and ending them.

mod keeper;
mod output;
mod pid_file;
mod process;
mod reaper;
mod serving;
mod strays;
mod tasks;

use std::time::Duration;

pub use self::{
    keeper::{KEEPER, keep_output},
    strays::{settle_strays, sweep_strays},
};
pub(super) use self::{output::Output, pid_file::Files, process::Process};

/// Longer than ending a run takes, unless the file system hangs.
const LIMIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);
