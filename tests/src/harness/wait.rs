//! Waiting on a condition, never for a fixed time.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

/// How long anything may take. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `condition` holds. `what` completes "timed out waiting for ...".
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_some(what, || condition().then_some(()));
}

/// Waits until `look` finds something, and returns it.
#[track_caller]
pub fn eventually_some<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    until(|| look().ok_or_else(|| what.to_owned()))
}

/// Waits until `look` gives what is `expected`.
#[track_caller]
pub fn eventually_eq<T: PartialEq<U> + Debug, U: Debug>(mut look: impl FnMut() -> T, expected: U) {
    until(|| match look() {
        found if found == expected => Ok(()),
        found => Err(format!("{found:?} to become {expected:?}")),
    });
}

/// Waits until `look` succeeds. Its error says what is still awaited.
#[track_caller]
pub(super) fn until<T>(mut look: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match look() {
            Ok(found) => return found,
            Err(what) => assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}"),
        }
        // A short wait ends promptly, and a long one leaves the processor to others.
        let pause = start.elapsed() / 4;
        thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
}
