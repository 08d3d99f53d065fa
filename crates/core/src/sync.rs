//! Locks that outlive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// One thread's panic must not spread to the others that share the value.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
