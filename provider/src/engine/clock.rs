//! The engine's clock: the store's date when this process joined, plus the time since.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use crate::{
    host::boot::{self, Uptime},
    ledger::Tx,
    model::{Boot, Error, Result, Text, Time},
};

/// The most that one correction moves the clock.
const SLEW: Duration = Duration::from_millis(10);
const READINGS: usize = 4;

/// Setting the machine's clock, or the database's, neither stalls a retry nor cuts a window short.
#[derive(Clone, Debug)]
pub struct Clock {
    /// The date at `started`.
    date: Arc<AtomicU64>,
    started: Uptime,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            date: Arc::new(Time::from(SystemTime::now()).0.into()),
            started: Uptime::now(),
        }
    }

    pub fn now(&self) -> Time {
        Time(self.date.load(Ordering::Relaxed)) + self.started.elapsed()
    }

    /// Takes the store's time, and returns it. Each reading is old by the time that it
    /// arrives, so the one that gives the latest date is the best.
    pub fn set(&self, tx: &Tx<'_>) -> Result<Time> {
        let (mut theirs, mut date) = (Time::default(), Time::default());
        for _ in 0..READINGS {
            theirs = tx.clock()?;
            date = date.max(theirs - self.started.elapsed());
        }
        self.date.store(date.0, Ordering::Relaxed);
        Ok(theirs)
    }

    /// Returns the store's time, and drifts towards it as far as this clock is surely wrong.
    /// Members compare each other's times, so their clocks must not part.
    pub(super) fn follow(&self, tx: &Tx<'_>) -> Result<Time> {
        let (before, theirs, after) = (self.now(), tx.clock()?, self.now());
        let (behind, ahead) = (
            theirs.since(after).min(SLEW),
            before.since(theirs).min(SLEW),
        );
        let date = Time(self.date.load(Ordering::Relaxed)) + behind - ahead;
        self.date.store(date.0, Ordering::Relaxed);
        Ok(theirs)
    }

    pub async fn sleep_until(&self, due: Time) {
        tokio::time::sleep(due.since(self.now())).await;
    }

    pub(super) fn boot(&self) -> Result<Boot> {
        let id = super::crash::imitated_boot_id().map_or_else(boot::id, Ok);
        let id = id.map_err(|error| {
            Error::Store(Text::new(format!(
                "cannot read the kernel's boot id, which is needed to notice reboots: {error}"
            )))
        })?;
        Ok(Boot {
            id,
            at: self.now() - Uptime::now().since_boot(),
        })
    }
}
