//! Exponential back-off.

use std::time::Duration;

use tokio_retry::strategy::{self, ExponentialBackoff};

/// `first`, twice that, and so on up to `cap`, without end. `first` counts in whole milliseconds.
pub fn doubling(first: Duration, cap: Duration) -> Doubling {
    let millis = u64::try_from(first.as_millis()).unwrap_or(u64::MAX).max(1);
    // The library begins at its base times the factor, which is twice what is wanted.
    let doubled = ExponentialBackoff::from_millis(2)
        .factor(millis)
        .max_delay(cap.saturating_mul(2));
    Doubling {
        first,
        cap,
        doubled,
    }
}

/// The pause after `failures` attempts in a row. It depends only on its arguments, so a
/// schedule survives a restart and can be simulated.
pub fn delay(first: Duration, cap: Duration, failures: u32, jitter: f64) -> Duration {
    let doublings = failures.saturating_sub(1).min(64) as usize;
    spread(doubling(first, cap).nth(doublings).unwrap_or(cap), jitter)
}

/// Between half of `pause` and all of it, as `jitter` goes from 0 to 1. A retry right after a
/// timeout would overlap the call that timed out.
pub fn spread(pause: Duration, jitter: f64) -> Duration {
    (pause / 2).mul_f64(1.0 + jitter.clamp(0.0, 1.0))
}

/// A random number from 0 to 1.
pub fn jitter() -> f64 {
    strategy::jitter(Duration::from_secs(1)).as_secs_f64()
}

#[derive(Clone, Debug)]
pub struct Doubling {
    first: Duration,
    cap: Duration,
    doubled: ExponentialBackoff,
}

impl Doubling {
    pub fn pause(&mut self) -> Duration {
        self.doubled.next().map_or(self.cap, |doubled| doubled / 2)
    }

    /// As [`Self::pause`], but starts over if what has just ended outlasted the cap.
    pub fn pause_after(&mut self, run: Duration) -> Duration {
        if run > self.cap {
            *self = doubling(self.first, self.cap);
        }
        self.pause()
    }
}

impl Iterator for Doubling {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        Some(self.pause())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_cap_and_start_over_after_a_long_run() {
        let ms = Duration::from_millis;
        let mut pauses = doubling(ms(25), ms(150));
        assert!(pauses.by_ref().take(4).eq([25, 50, 100, 150].map(ms)));
        assert_eq!(pauses.nth(1000), Some(ms(150)));
        assert_eq!(pauses.pause_after(ms(150)), ms(150));
        assert_eq!(pauses.pause_after(ms(151)), ms(25));
    }

    #[test]
    fn a_delay_follows_the_count_of_failures_and_is_never_near_zero() {
        let ms = Duration::from_millis;
        let wait = |failures, jitter| delay(ms(200), ms(1000), failures, jitter).as_millis();
        let longest = [1, 2, 3, 4, u32::MAX].map(|n| wait(n, 1.0));
        assert_eq!(longest, [200, 400, 800, 1000, 1000]);
        assert_eq!([1, u32::MAX].map(|n| wait(n, 0.0)), [100, 500]);
    }
}
