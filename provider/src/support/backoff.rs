//! Pauses that grow between attempts.

use std::time::Duration;

use tokio_retry::strategy::ExponentialBackoff;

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
}
