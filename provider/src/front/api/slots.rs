//! Counting what callers hold open, against a key of `[limits]`.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use crate::model::{Reason, Refusal, refuse};

#[derive(Clone)]
pub struct Slots {
    key: &'static str,
    taken: Arc<AtomicU64>,
}

/// Released when dropped.
pub struct Slot(Arc<AtomicU64>);

impl Slots {
    pub fn new(key: &'static str) -> Self {
        Self {
            key,
            taken: Arc::default(),
        }
    }

    pub fn reserve(&self, limit: u64) -> Result<Slot, Refusal> {
        let slot = Slot(self.taken.clone());
        if self.taken.fetch_add(1, Ordering::Relaxed) >= limit {
            let key = self.key;
            refuse!(
                Reason::Overloaded,
                "{limit} {key} are open, which is the limit; close some, or raise limits.{key}"
            );
        }
        Ok(slot)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
