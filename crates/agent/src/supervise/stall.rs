//! How long an agent or its watchdog may stand still before it is killed.

use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use nix::poll::PollTimeout;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use runyard_gang::timing::Timing;

/// A stall is counted in steps, so that time in which the counting process was itself stopped is left out.
pub(super) const STALL_STEPS: u32 = 6;

/// In memory that forked processes share, since only the innermost learns the run's timing.
#[derive(Debug, Clone, Copy)]
pub(crate) struct StallLimit(&'static AtomicU32);

impl StallLimit {
    pub(super) fn new() -> io::Result<Self> {
        let (length, access) =
            (NonZeroUsize::MIN.saturating_add(3), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        // SAFETY: a new mapping is aligned and zeroed, and this one is never unmapped.
        let limit =
            Self(unsafe { mmap_anonymous(None, length, access, MapFlags::MAP_SHARED)?.cast().as_ref() });
        limit.set(Timing::new(Default::default()).stall);
        Ok(limit)
    }

    pub fn set(self, limit: Duration) {
        self.0.store(limit.as_millis() as u32, Ordering::Relaxed);
    }

    pub(super) fn step(self) -> PollTimeout {
        PollTimeout::from((self.0.load(Ordering::Relaxed) / STALL_STEPS) as u16)
    }
}
