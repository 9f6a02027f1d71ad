//! Ends a plugin's processes.

use std::{
    collections::HashSet,
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

use super::{
    POLL, serving,
    tasks::{Task, tasks},
};

/// How long each signal is given to work.
pub(super) const GRACE: Duration = Duration::from_secs(3);

/// Ends those that no live mount depends on, and says whether any was spared.
pub(super) fn end_idle(is_doomed: impl Fn(&Task) -> bool) -> Result<bool, String> {
    let needed = serving::needed(&is_doomed);
    end(|task| is_doomed(task) && !needed.contains(&task.pid))?;
    Ok(!needed.is_empty())
}

/// SIGTERM, and SIGKILL for what that does not end.
pub(super) fn end(is_doomed: impl Fn(&Task) -> bool) -> Result<(), String> {
    let mut survivors = Vec::new();
    for signal in [Signal::TERM, Signal::KILL] {
        let deadline = Instant::now() + GRACE;
        let mut signalled = HashSet::new();
        while Instant::now() < deadline {
            survivors = tasks().filter(&is_doomed).map(|task| task.pid).collect();
            if survivors.is_empty() {
                return Ok(());
            }
            for &pid in survivors.iter().filter(|pid| signalled.insert(**pid)) {
                // A failure shows as a survivor.
                let _ = Pid::from_raw(pid.cast_signed()).map(|pid| kill_process(pid, signal));
            }
            sleep(POLL);
        }
    }
    Err(format!(
        "the plugin's processes {survivors:?} outlived SIGKILL; look for a hung device or mount"
    ))
}
