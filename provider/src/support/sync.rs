//! Locking without a panic, and by key.

use std::{
    hash::{BuildHasher, Hash},
    sync::{Mutex, MutexGuard, PoisonError},
};

use foldhash::fast::FixedState;

/// Our locks guard single assignments and map entries, which a panic cannot leave half made.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A key's lock among a fixed number, which it shares with some other keys.
pub fn stripe<L>(locks: &[L; 64], key: impl Hash) -> &L {
    &locks[FixedState::default().hash_one(key) as usize % locks.len()]
}
