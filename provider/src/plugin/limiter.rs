//! The `max_in_flight` limit, which can change while calls are in flight.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Room for one call, until dropped.
pub type Permit = OwnedSemaphorePermit;

pub(super) struct Limiter {
    permits: Arc<Semaphore>,
    /// Permits to destroy as they come back, because the limit was lowered.
    surplus: AtomicUsize,
}

impl Limiter {
    pub fn new(limit: usize) -> Self {
        Self {
            permits: Arc::new(Semaphore::new(limit)),
            surplus: AtomicUsize::new(0),
        }
    }

    pub async fn enter(&self) -> Permit {
        loop {
            let permits = Arc::clone(&self.permits).acquire_owned().await;
            let permits = permits.expect("the semaphore is never closed");
            if let Some(permit) = self.unless_surplus(permits) {
                return permit;
            }
        }
    }

    pub fn try_enter(&self) -> Option<Permit> {
        loop {
            let permits = Arc::clone(&self.permits).try_acquire_owned().ok()?;
            if let Some(permit) = self.unless_surplus(permits) {
                return Some(permit);
            }
        }
    }

    fn unless_surplus(&self, permit: Permit) -> Option<Permit> {
        let one_less = |surplus: usize| surplus.checked_sub(1);
        if self.surplus.fetch_update(SeqCst, SeqCst, one_less).is_err() {
            return Some(permit);
        }
        permit.forget();
        None
    }

    pub fn resize(&self, old: usize, new: usize) {
        self.surplus.fetch_add(old.saturating_sub(new), SeqCst);
        self.permits.add_permits(new.saturating_sub(old));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_changed_limit_counts_the_calls_already_in_flight() {
        let limiter = Limiter::new(2);
        let (first, second) = (limiter.enter().await, limiter.enter().await);
        limiter.resize(2, 1);
        drop(first);
        assert!(limiter.try_enter().is_none());
        drop(second);
        assert!(limiter.try_enter().is_some());
        let _only = limiter.enter().await;
        assert!(limiter.try_enter().is_none());
        limiter.resize(1, 2);
        let _another = limiter.enter().await;
        assert!(limiter.try_enter().is_none());
    }
}
