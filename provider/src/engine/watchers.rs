//! Who waits for changes to which record. An entry lives only while somebody does.

use std::{
    hash::Hash,
    sync::{Arc, Mutex},
};

use foldhash::HashMap;
use tokio::sync::Notify;

use crate::support::sync::lock;

type Table<K, V> = Arc<Mutex<HashMap<K, Vec<Arc<Mailbox<V>>>>>>;

pub struct Watchers<K, V>(Table<K, V>);

/// Holds the latest change that one watcher has not taken.
#[derive(Default)]
struct Mailbox<V> {
    change: Mutex<Option<V>>,
    arrived: Notify,
}

impl<V> Mailbox<V> {
    fn post(&self, change: V) {
        *lock(&self.change) = Some(change);
        self.arrived.notify_one();
    }
}

impl<K, V> Default for Watchers<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash, V: Clone + Default> Watchers<K, V> {
    /// Start watching before reading the record, or a change in between is missed.
    pub fn watch(&self, key: K) -> Watch<K, V> {
        let mailbox = Arc::<Mailbox<V>>::default();
        (lock(&self.0).entry(key.clone()).or_default()).push(mailbox.clone());
        Watch {
            table: self.0.clone(),
            key,
            mailbox,
        }
    }

    pub fn tell(&self, key: &K, change: V) {
        for mailbox in lock(&self.0).get(key).into_iter().flatten() {
            mailbox.post(change.clone());
        }
    }

    /// As [`Self::tell`], except that a change which has not been taken stays.
    pub fn remind(&self, key: &K, change: V) {
        for mailbox in lock(&self.0).get(key).into_iter().flatten() {
            lock(&mailbox.change).get_or_insert_with(|| change.clone());
            mailbox.arrived.notify_one();
        }
    }

    /// For when signals may have been lost.
    pub fn tell_all(&self) {
        for mailbox in lock(&self.0).values().flatten() {
            mailbox.post(V::default());
        }
    }

    pub fn is_watched(&self, key: &K) -> bool {
        lock(&self.0).contains_key(key)
    }
}

pub struct Watch<K: Eq + Hash, V> {
    table: Table<K, V>,
    key: K,
    mailbox: Arc<Mailbox<V>>,
}

impl<K: Eq + Hash, V> Watch<K, V> {
    pub async fn changed(&mut self) -> V {
        loop {
            if let Some(change) = lock(&self.mailbox.change).take() {
                return change;
            }
            self.mailbox.arrived.notified().await;
        }
    }
}

impl<K: Eq + Hash, V> Drop for Watch<K, V> {
    fn drop(&mut self) {
        let mut table = lock(&self.table);
        if let Some(mailboxes) = table.get_mut(&self.key) {
            mailboxes.retain(|mailbox| !Arc::ptr_eq(mailbox, &self.mailbox));
            if mailboxes.is_empty() {
                table.remove(&self.key);
            }
        }
    }
}
