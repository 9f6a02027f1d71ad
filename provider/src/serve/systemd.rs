//! Reporting the sidecar's state to systemd. Without `NOTIFY_SOCKET` these do nothing.

use sd_notify::NotifyState;

/// The ledger is open and work is accepted. Plugins may still be down.
pub fn ready() {
    notify(&[NotifyState::Ready, NotifyState::Status("")]);
}

/// Gives start-up long enough for its next step, which may be the copy of a large ledger.
pub fn still_starting(status: &str) {
    const TEN_MINUTES: u32 = 600_000_000;
    notify(&[
        NotifyState::Status(status),
        NotifyState::ExtendTimeoutUsec(TEN_MINUTES),
    ]);
}

pub fn reloading() {
    let mut states = vec![NotifyState::Reloading];
    states.extend(NotifyState::monotonic_usec_now());
    notify(&states);
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
