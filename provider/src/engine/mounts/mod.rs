//! Comparing the records with what is mounted.

mod checks;
mod containers;
mod directory;
mod elsewhere;
mod findings;
mod gauges;
mod guard;
mod notes;
mod owners;
mod strays;

use std::{io, time::Duration};

use tokio::{task::JoinSet, time::timeout};

pub use self::{gauges::Gauges, owners::Owners, strays::stray_advice};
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

/// Starts checks a few at a time. One that is slow makes way for the next, so none delays another.
/// Returns the results that are in, and the checks that are not.
async fn start_checks<T: Send + 'static>(
    checks: impl IntoIterator<Item = impl Future<Output = T> + Send + 'static>,
) -> (Vec<T>, JoinSet<T>) {
    const AT_ONCE: usize = 4;
    const SLOW: Duration = Duration::from_millis(10);
    /// Each that hangs may have a helper process.
    const AT_MOST: usize = 256;
    let (mut done, mut running) = (Vec::new(), JoinSet::new());
    for check in checks {
        let ended = match running.len() {
            ..AT_ONCE => None,
            AT_ONCE..AT_MOST => timeout(SLOW, running.join_next()).await.ok().flatten(),
            _ => running.join_next().await,
        };
        done.extend(ended.and_then(Result::ok));
        running.spawn(check);
    }
    (done, running)
}
