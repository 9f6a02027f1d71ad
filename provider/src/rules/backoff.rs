//! How long to wait between attempts.

use std::time::Duration;

use crate::support::backoff::doubling;

/// The wait after `failures` attempts in a row. It depends only on that stored
/// count, so the schedule survives a restart.
///
/// Only the upper half is jittered: a replay right after a timeout would overlap
/// the call that timed out.
pub fn delay(initial: Duration, cap: Duration, failures: u32, jitter: f64) -> Duration {
    let doublings = failures.saturating_sub(1).min(64) as usize;
    let longest = doubling(initial, cap).nth(doublings).unwrap_or(cap);
    (longest / 2).mul_f64(1.0 + jitter.clamp(0.0, 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_the_cap_and_is_never_near_zero() {
        let wait = |failures, jitter| {
            delay(
                Duration::from_millis(200),
                Duration::from_secs(1),
                failures,
                jitter,
            )
            .as_millis()
        };
        assert_eq!(
            [1, 2, 3, 4, u32::MAX].map(|n| wait(n, 1.0)),
            [200, 400, 800, 1000, 1000]
        );
        assert_eq!([1, u32::MAX].map(|n| wait(n, 0.0)), [100, 500]);
    }
}
