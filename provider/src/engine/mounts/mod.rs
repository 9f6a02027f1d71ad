//! Comparing the records with what is mounted.

mod checks;
mod containers;
mod elsewhere;
mod guard;
mod notes;
mod owners;
mod strays;

use std::io;

pub use self::{owners::Owners, strays::stray_advice};
use crate::{
    host,
    model::{Reason, Result, refuse},
};

/// Runs file work under `mount_root`, and refuses the request if it fails or hangs.
async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    match host::blocking(work).await {
        Ok(result) => Ok(result),
        Err(why) => refuse!(Reason::WrongState, "cannot use mount_root: {why}"),
    }
}
