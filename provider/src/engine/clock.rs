//! The engine's clock: the date when it started, plus monotonic time since.

use std::time::{Duration, Instant, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use crate::model::{Boot, Error, Result, Text, Time};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// Setting the machine's clock neither stalls a retry nor cuts a window short.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    date: Time,
    started: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            date: SystemTime::now().into(),
            started: Instant::now(),
        }
    }

    pub fn now(self) -> Time {
        self.date + self.started.elapsed()
    }

    pub async fn sleep_until(self, due: Time) {
        tokio::time::sleep(due.since(self.now())).await;
    }

    pub(super) fn boot(self) -> Result<Boot> {
        let id =
            super::crash::imitated_boot_id().map_or_else(|| std::fs::read_to_string(BOOT_ID), Ok);
        let id = id.map_err(|error| {
            Error::Store(Text::new(format!(
                "cannot read {BOOT_ID}, which tells us of reboots: {error}"
            )))
        })?;
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        Ok(Boot {
            id: id.trim().to_owned(),
            at: self.now() - uptime,
        })
    }
}
