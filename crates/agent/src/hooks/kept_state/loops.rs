//! Whether one worker's loop turns and, if not, whether the worker does anything else.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use runyard_host::processes::{self, Work};
use runyard_proto::kept_state::Standstill;

const SAMPLE: Duration = Duration::from_millis(400);
/// More than a thread writes that only logs, between two samples.
const WORK_BYTES: u64 = 32 << 10;
/// Of one CPU. Threads that only poll take less.
const WORK_SHARE: f64 = 0.05;

/// What a worker's loop writes at each turn.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Turns {
    count: u64,
    pub step: u64,
    is_in_loop: bool,
}

#[derive(Default)]
pub(super) struct Files {
    pub turns: PathBuf,
    pub heartbeat: PathBuf,
    /// It is there while the worker waits at a debugger's prompt.
    pub prompt: PathBuf,
}

#[derive(Default)]
pub(super) struct LoopWatch {
    rank: u32,
    attempt: u32,
    pub pid: i32,
    files: Files,
    signs: Option<(Turns, Option<SystemTime>)>,
    quiet_for: Duration,
    idle_for: Duration,
    unsampled: Duration,
    was_stopped: bool,
    /// At the last look in a pause.
    work: Option<Work>,
    last_report: Option<Standstill>,
}

impl LoopWatch {
    pub fn new(rank: u32, attempt: u32, files: Files) -> Self {
        Self { rank, attempt, files, ..Self::default() }
    }

    pub fn read(&self) -> Option<Turns> {
        let bytes = std::fs::read(&self.files.turns).ok()?;
        let [count, step, depth] = *bytes.as_chunks().0 else { return None };
        let [count, step, depth] = [count, step, depth].map(u64::from_ne_bytes);
        Some(Turns { count, step, is_in_loop: depth > 0 })
    }

    /// `gap` is the time since the last look, and `limit` the shortest standstill that is reported.
    pub fn look(&mut self, gap: Duration, limit: Duration) -> Option<Standstill> {
        let turns = self.read().unwrap_or_default();
        let signs = Some((turns, self.files.heartbeat.metadata().and_then(|file| file.modified()).ok()));
        (self.quiet_for, self.unsampled) = (self.quiet_for + gap, self.unsampled + gap);
        // Reading every process costs too much to do in each long step.
        let is_due = self.quiet_for * 3 >= limit && self.unsampled >= SAMPLE;
        let has_moved = std::mem::replace(&mut self.signs, signs) != signs
            || (is_due && (self.has_transferred() || self.files.prompt.exists()));
        let is_stopped = !has_moved && processes::stat(self.pid).is_some_and(|main| main.state == 'T');
        let is_stopped = std::mem::replace(&mut self.was_stopped, is_stopped) && is_stopped;
        if has_moved {
            (self.quiet_for, self.idle_for, self.unsampled, self.work) = Default::default();
        }
        let Self { rank, attempt, quiet_for, .. } = *self;
        if quiet_for < limit && !is_stopped {
            return self.last_report.take().map(|last| Standstill { is_over: true, ..last });
        }
        let (Turns { step, is_in_loop, .. }, uses_cpu) = (turns, self.idle_for * 2 < limit && !is_stopped);
        self.last_report = Some(Standstill {
            rank,
            attempt,
            step,
            quiet_for,
            is_in_loop,
            uses_cpu,
            is_stopped,
            is_over: false,
        });
        self.last_report.filter(|_| is_due || is_stopped)
    }

    /// It also notes whether the worker has computed. One that a debugger holds counts as working.
    fn has_transferred(&mut self) -> bool {
        let (gap, work) = (std::mem::take(&mut self.unsampled), processes::work_of(self.pid));
        let Some(earlier) = self.work.replace(work) else { return work.is_held };
        let computes = work.cpu.abs_diff(earlier.cpu) > gap.mul_f64(WORK_SHARE);
        self.idle_for = if computes { Duration::ZERO } else { self.idle_for + gap };
        work.bytes.abs_diff(earlier.bytes) > WORK_BYTES || work.is_held
    }
}
