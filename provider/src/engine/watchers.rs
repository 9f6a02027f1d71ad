//! Who waits to hear about which record. An entry lives only while somebody does.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex},
};

use tokio::sync::watch;

use crate::sync::lock;

type Table<K, V> = Arc<Mutex<HashMap<K, watch::Sender<V>>>>;

pub struct Watchers<K, V>(Table<K, V>);

impl<K, V> Default for Watchers<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash, V: Clone + Default> Watchers<K, V> {
    /// Start watching before reading the record, or a change in between is missed.
    pub fn watch(&self, key: K) -> Watch<K, V> {
        let changes = lock(&self.0).entry(key.clone()).or_default().subscribe();
        Watch {
            table: self.0.clone(),
            key,
            changes: Some(changes),
        }
    }

    pub fn tell(&self, key: &K, value: V) {
        if let Some(sender) = lock(&self.0).get(key) {
            sender.send_replace(value);
        }
    }

    /// For when signals may have been lost.
    pub fn tell_all(&self) {
        lock(&self.0)
            .values()
            .for_each(|sender| drop(sender.send_replace(V::default())));
    }

    pub fn is_watched(&self, key: &K) -> bool {
        lock(&self.0).contains_key(key)
    }
}

pub struct Watch<K: Eq + Hash, V> {
    table: Table<K, V>,
    key: K,
    /// Taken on drop, under the table's lock.
    changes: Option<watch::Receiver<V>>,
}

impl<K: Eq + Hash, V: Clone + Default> Watch<K, V> {
    pub async fn changed(&mut self) -> V {
        if let Some(changes) = &mut self.changes
            && changes.changed().await.is_ok()
        {
            return changes.borrow_and_update().clone();
        }
        std::future::pending().await
    }
}

impl<K: Eq + Hash, V> Drop for Watch<K, V> {
    fn drop(&mut self) {
        let mut table = lock(&self.table);
        self.changes = None;
        if table.get(&self.key).is_some_and(watch::Sender::is_closed) {
            table.remove(&self.key);
        }
    }
}
