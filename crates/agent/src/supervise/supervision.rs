//! What an agent and the processes above it tell each other, such as how long it may stand still.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use runyard_gang::timing::Timing;

#[derive(Debug, Default)]
struct Shared {
    stall_millis: AtomicU32,
    is_worth_replacing: AtomicBool,
    has_paused: AtomicBool,
}

/// In memory that forked processes share, since only the innermost learns of the run.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Supervision(&'static Shared);

impl Supervision {
    pub(super) fn new() -> io::Result<Self> {
        let shared = Self(runyard_host::memory::share_with_forks(Shared::default())?);
        shared.set_stall_limit(Timing::new(Default::default()).stall);
        Ok(shared)
    }

    pub fn set_stall_limit(self, limit: Duration) {
        self.0.stall_millis.store(limit.as_millis() as u32, Ordering::Relaxed);
    }

    pub(super) fn stall_limit(self) -> Duration {
        Duration::from_millis(self.0.stall_millis.load(Ordering::Relaxed).into())
    }

    /// Call after stopping a process below the agent.
    pub(super) fn note_pause(self) {
        self.0.has_paused.store(true, Ordering::SeqCst);
    }

    /// Whether the watchdog has stopped any since the last call.
    pub fn take_pause(self) -> bool {
        self.0.has_paused.swap(false, Ordering::SeqCst)
    }

    /// The processes above hold kept state, which only an agent on this node can hand on.
    pub fn ask_for_replacement(self) {
        self.0.is_worth_replacing.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_worth_replacing(self) -> bool {
        self.0.is_worth_replacing.load(Ordering::Relaxed)
    }
}
