//! Tells a start that has stalled from one that is slow.

use std::cell::OnceCell;
use std::time::Duration;

use procfs::process::Process;
use runyard_host::processes;

use super::worker::WORK_BYTES;

pub(super) const SHORTEST_STALL: Duration = Duration::from_secs(60);
const LOOK: Duration = Duration::from_secs(5);
/// Hundredths of a second of CPU from one look to the next, more than threads take that only poll or log.
const BUSY_TICKS: u64 = 40;

/// For how long a worker's processes have neither computed, nor read or written.
#[derive(Default)]
pub(super) struct Idleness {
    pub time: Duration,
    since_look: Duration,
    /// Their CPU time and bytes, as last seen.
    used: (u64, u64),
}

impl Idleness {
    pub fn add(&mut self, gap: Duration, pid: i32) {
        self.since_look += gap;
        let Some(main) = (self.since_look >= LOOK).then(|| processes::stat(pid)).flatten() else { return };
        let family = processes::family_of(main, &OnceCell::new());
        let io = family.iter().filter_map(|it| Process::new(it.pid).ok()?.io().ok());
        let used =
            (family.iter().map(|it| it.utime + it.stime).sum(), io.map(|io| io.rchar + io.wchar).sum());
        let (before, time) = (std::mem::replace(&mut self.used, used), std::mem::take(&mut self.since_look));
        let is_idle =
            used.0.abs_diff(before.0) < BUSY_TICKS && used.1.abs_diff(before.1) < WORK_BYTES * LOOK.as_secs();
        self.time = if is_idle { self.time + time } else { Duration::ZERO };
    }
}
