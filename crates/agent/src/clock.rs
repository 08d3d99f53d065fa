//! Time in which this process could run. When a scheduler suspends the whole job, nobody has gone silent.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use runyard_gang::Now;

/// A change in the wall clock of more than this, beyond the time that has passed, is a step.
const DRIFT: Duration = Duration::from_secs(1);

pub(crate) struct Clock {
    /// As last read.
    pub now: Now,
    read_at: Instant,
    /// When it last found that it had been suspended, or that the wall clock had been set.
    disturbed_at: Instant,
    /// It has found a gap that nobody has been told of.
    pub has_resumed: bool,
}

impl Clock {
    pub fn new() -> Self {
        let read_at = Instant::now();
        Self {
            now: Now { clock: Duration::ZERO, wall: Timestamp::now() },
            read_at,
            disturbed_at: read_at,
            has_resumed: false,
        }
    }

    /// A gap of more than `longest` counts as that long. The loop wakes at least once a ping, which is sooner.
    pub fn now(&mut self, longest: Duration) -> Now {
        let (instant, wall) = (Instant::now(), Timestamp::now());
        let gap = instant - std::mem::replace(&mut self.read_at, instant);
        if gap > longest || wall.duration_since(self.now.wall).unsigned_abs().abs_diff(gap) > DRIFT {
            self.disturbed_at = instant;
        }
        self.has_resumed |= gap > longest;
        self.now = Now { clock: self.now.clock + gap.min(longest), wall };
        self.now
    }

    pub fn instant(&self, time: Duration, ping: Duration) -> Instant {
        self.read_at + time.saturating_sub(self.now.clock).min(ping)
    }

    /// As much of an age by the system's clocks as can be vouched for.
    pub fn discount(&self, age: Duration) -> Duration {
        age.min(self.disturbed_at.elapsed())
    }
}
