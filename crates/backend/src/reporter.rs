//! How a backend talks to the user.

use crate::{Error, Result};

/// Tells the user how a slow step is going.
pub trait Reporter: Send + Sync {
    fn note(&self, _message: &str) {}

    fn warn(&self, _message: &str) {}

    /// `done` of `total` bytes. The step is over when they are equal.
    fn progress(&self, _step: &str, _done: u64, _total: u64) {}

    fn is_interrupted(&self) -> bool {
        false
    }

    /// Call it in every loop that may take long.
    fn check_interrupted(&self) -> Result<()> {
        if self.is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }
}

/// Tells nobody.
#[derive(Debug, Clone, Copy)]
pub struct Quiet;

impl Reporter for Quiet {}
