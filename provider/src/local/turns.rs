//! One call at a time for each volume or snapshot, in the order of arrival.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::{Mutex as Queue, OwnedMutexGuard};

use super::id::Stem;
use crate::support::sync::lock;

#[derive(Default)]
pub struct Turns(Mutex<BTreeMap<Stem, Weak<Queue<()>>>>);

impl Turns {
    /// In sorted order, so that two calls cannot wait for each other.
    pub async fn take(&self, stems: BTreeSet<Stem>) -> Vec<OwnedMutexGuard<()>> {
        let mut turns = Vec::new();
        for stem in stems {
            turns.push(self.queue(stem).lock_owned().await);
        }
        turns
    }

    fn queue(&self, stem: Stem) -> Arc<Queue<()>> {
        let mut queues = lock(&self.0);
        queues.retain(|_, it| it.strong_count() > 0);
        let entry = queues.entry(stem).or_default();
        let queue = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&queue);
        queue
    }
}
