//! The present boot of this machine: its id, and how long it has lasted.

use std::{io, ops::Add, time::Duration};

use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};
use tokio::net::unix::pipe;

pub fn id() -> io::Result<String> {
    procfs::sys::kernel::random::boot_id().map_err(io::Error::other)
}

/// The time since the machine booted. Unlike an `Instant`, it counts time spent suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uptime(Duration);

impl Uptime {
    pub fn now() -> Self {
        Self(Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default())
    }

    pub fn since_boot(self) -> Duration {
        self.0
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
