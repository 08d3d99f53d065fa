//! Tells a start that has stalled from one that is slow.

use std::time::Duration;

use runyard_host::processes::{self, Work};

use super::worker::WORK_BYTES;

pub(super) const SHORTEST_STALL: Duration = Duration::from_secs(60);
const LOOK: Duration = Duration::from_secs(5);
/// Of CPU from one look to the next, more than threads take that only poll or log.
const BUSY: Duration = Duration::from_millis(400);

/// For how long a worker's processes have neither computed, nor read or written.
#[derive(Default)]
pub(super) struct Idleness {
    pub time: Duration,
    since_look: Duration,
    work: Work,
}

impl Idleness {
    pub fn add(&mut self, gap: Duration, pid: i32) {
        self.since_look += gap;
        if self.since_look < LOOK {
            return;
        }
        let work = processes::work_of(pid);
        let (before, time) = (std::mem::replace(&mut self.work, work), std::mem::take(&mut self.since_look));
        let is_idle = work.cpu.abs_diff(before.cpu) < BUSY
            && work.bytes.abs_diff(before.bytes) < WORK_BYTES * LOOK.as_secs();
        self.time = if is_idle { self.time + time } else { Duration::ZERO };
    }
}
