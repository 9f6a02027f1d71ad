//! Locking without a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Our locks guard single assignments and map entries, which a panic cannot leave half made.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
