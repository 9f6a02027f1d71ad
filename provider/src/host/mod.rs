//! This machine's side of a mount: what is at a path, whether it answers, and who uses it.
//!
//! Any mount may hang, so only [`probe`] touches one. Everything else asks the kernel in ways
//! that do not reach the file system.

mod census;
pub mod erase;
pub mod held_path;
mod look;
pub mod mount_dirs;
mod mount_table;
mod path;
mod prints;
mod probe;
mod seal;
mod steps;
mod users;

use std::{io, time::Duration};

use tokio::{task::spawn_blocking, time::timeout};

pub use self::{
    look::{Driver, guard_staging, look, peek},
    path::{At, at, mount_in},
    prints::{FILES as PRINT_FILES, was_mounted},
    probe::{flush, serve_as_helper},
    steps::{Unmounting, keep, mounted, prepare, reseal, tidy, unmount, unseal},
    users::{Use, Users},
};

const PATIENCE: Duration = Duration::from_secs(10);

/// Runs file work off the async threads. A hung file system costs a thread, and not the caller.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    match timeout(PATIENCE, spawn_blocking(work)).await {
        Ok(result) => result?,
        Err(_) => Err(io::Error::other("its file system does not answer")),
    }
}
