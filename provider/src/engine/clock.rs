//! The engine's clock: the store's date when this process joined, plus the time since.

use std::{
    ops::Add,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};
use tokio::net::unix::pipe;

use crate::{
    ledger::Tx,
    model::{Boot, Error, Result, Text, Time},
};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// The most that one correction moves the clock.
const SLEW: Duration = Duration::from_millis(10);
const READINGS: usize = 4;

/// The time since the machine booted. Unlike an `Instant`, it counts time spent suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uptime(Duration);

impl Uptime {
    pub fn now() -> Self {
        Self(Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default())
    }

    pub fn elapsed(self) -> Duration {
        Self::now().0.saturating_sub(self.0)
    }

    /// Waits until then, or until the machine wakes after it.
    pub async fn reached(self) {
        if self.alarm().await.is_none() {
            // Out of descriptors, the runtime's timer is only late after a suspension.
            tokio::time::sleep(self.0.saturating_sub(Self::now().0)).await;
        }
    }

    async fn alarm(self) -> Option<()> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Boottime, flags).ok()?;
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: self.0.try_into().ok()?,
        };
        timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &once).ok()?;
        // It is waited for as a pipe is.
        let timer = pipe::Receiver::from_owned_fd_unchecked(timer).ok()?;
        timer.readable().await.ok()
    }
}

impl Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span))
    }
}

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
        let id =
            super::crash::imitated_boot_id().map_or_else(|| std::fs::read_to_string(BOOT_ID), Ok);
        let id = id.map_err(|error| {
            Error::Store(Text::new(format!(
                "cannot read {BOOT_ID}, which tells us of reboots: {error}"
            )))
        })?;
        Ok(Boot {
            id: id.trim().to_owned(),
            at: self.now() - Uptime::now().0,
        })
    }
}
