//! One worker's steps, and what it does between them.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use runyard_core::steps::{Mark, Series};
use runyard_host::processes;
use runyard_proto::control::{Monitor, Pause, WorkerSteps};

use super::probe::{Probe, Slot};
use super::start_up::{self, Idleness};
use super::uncaught::Uncaught;
use crate::output::reported_steps::ReportedSteps;

/// A stall is to show within 10 steps or 30 s, with the stacks taken.
const STALL_STEPS: f64 = 8.0;
const SHORTEST_STALL: Duration = Duration::from_secs(24);
/// For steps that are only reported now and then, a stall is also this many of the usual gaps.
const STALL_GAPS: u32 = 3;
/// As in the probe.
const WARM_UP_STEPS: f64 = 10.0;
pub(super) const WORK_BYTES: u64 = 32 << 10;
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

/// What is known of the files that the role's earlier attempts have written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Evidence {
    #[default]
    None,
    /// This attempt had read none of them by its first step.
    Unread { has_checkpoints: bool },
}

#[derive(Default)]
pub(super) struct WorkerWatch {
    pub rank: u32,
    pub attempt: u32,
    pub pid: i32,
    pub has_ended: bool,
    /// The agent holds it up, so it is neither stalled nor stopped.
    pub waits_for_a_copy: bool,
    /// How long it has been suspended, or in a debugger.
    pub held: Duration,
    pub monitor: Monitor,
    pub probe: Probe,
    pub reported: ReportedSteps,
    pub evidence: Evidence,
    pub uncaught: Option<Uncaught>,
    pub spawned: Timestamp,
    heartbeat: Option<PathBuf>,
    idleness: Idleness,
    /// The count of steps, the moves, the last report and the last heartbeat, as last seen.
    signs: (f64, f64, Option<Instant>, Option<SystemTime>),
    /// It adds up the gaps between looks, so that a job which was suspended has not been quiet.
    quiet_for: Duration,
    last_count: Option<Instant>,
    /// The bytes that its main process had written, as last seen in a pause.
    written: u64,
    was_stopped: bool,
    pause: Pause,
}

impl WorkerWatch {
    pub fn new(
        rank: u32,
        attempt: u32,
        monitor: Monitor,
        mut probe: Probe,
        heartbeat: Option<PathBuf>,
    ) -> Self {
        if let Some(earlier) = monitor.earlier.as_ref().filter(|earlier| earlier.parameters > 0) {
            probe.set(Slot::EarlierOptimizer, earlier.parameters as f64);
        }
        let (uncaught, spawned) = (probe.beside("died").map(Uncaught::new), Timestamp::now());
        Self { rank, attempt, monitor, probe, uncaught, heartbeat, spawned, ..Self::default() }
    }

    pub fn last_heartbeat(&self) -> Option<SystemTime> {
        self.heartbeat.as_ref()?.metadata().ok()?.modified().ok()
    }

    pub fn has_steps(&self) -> bool {
        self.probe.is(Slot::Count) || self.reported.first.is_some()
    }

    /// Whether it is past loading a checkpoint. A program may report its settings at step 0 before that.
    pub fn has_begun(&self) -> bool {
        let waits_for_count = self.monitor.earlier.as_ref().is_some_and(|earlier| earlier.were_counted);
        self.probe.is(Slot::Count) || (self.reported.first.is_some() && !waits_for_count)
    }

    /// Whether it is past any steps to warm up.
    pub fn is_under_way(&self) -> bool {
        self.has_begun() && (self.has_ended || !(1.0..WARM_UP_STEPS).contains(&self.probe.get(Slot::Count)))
    }

    /// `gap` is the time since the last look. Returns whether what it does between steps has changed.
    pub fn look(&mut self, gap: Duration, reported: Option<&ReportedSteps>) -> bool {
        self.probe.read();
        reported.into_iter().for_each(|reported| self.reported.clone_from(reported));
        if !self.has_steps() {
            return self.look_at_start_up(gap);
        }
        let (beat, report) = (self.last_heartbeat(), self.reported.last_change);
        let signs = (
            self.probe.get(Slot::Count) + self.probe.get(Slot::OtherSteps),
            self.probe.get(Slot::Moves),
            report,
            beat,
        );
        if signs.0 != self.signs.0 {
            // The wall clock may have been set, so it only says when in the gap that was.
            let age = Timestamp::now().duration_since(self.probe.time(Slot::LastTime)).unsigned_abs();
            self.last_count = Instant::now().checked_sub(age.min(gap));
        }
        self.quiet_for = if std::mem::replace(&mut self.signs, signs) == signs && !self.waits_for_a_copy {
            self.quiet_for + gap
        } else {
            Duration::ZERO
        };
        let pause = if self.quiet_for.is_zero() { Pause::default() } else { self.examine() };
        self.was_stopped &= !self.quiet_for.is_zero();
        if self.was_stopped || pause.is_debugged {
            self.held += gap;
        }
        std::mem::replace(&mut self.pause, pause) != pause
    }

    fn look_at_start_up(&mut self, gap: Duration) -> bool {
        let is_to_train = self.probe.is(Slot::HasOptimizer)
            || self.probe.is(Slot::IsJoining)
            || self.monitor.earlier.is_some();
        if is_to_train || self.probe.is(Slot::UsesTorch) {
            self.idleness.add(gap, self.pid);
        }
        let is_stalled = self.idleness.time >= start_up::SHORTEST_STALL
            && !self.probe.is_at_a_prompt()
            && self
                .last_heartbeat()
                .is_none_or(|time| time.elapsed().is_ok_and(|age| age >= start_up::SHORTEST_STALL));
        // The leader hears that a stall is over, and then no more until the first step.
        let pause = Pause {
            is_stalled,
            is_to_train: is_to_train && is_stalled,
            is_over: self.pause.is_stalled && !is_stalled,
            ..Pause::default()
        };
        self.quiet_for = self.idleness.time;
        std::mem::replace(&mut self.pause, pause) != pause
    }

    fn examine(&mut self) -> Pause {
        let steps =
            |count: f64, seconds: f64| Duration::try_from_secs_f64(count * seconds).unwrap_or(Duration::MAX);
        if !self.probe.is(Slot::Count) {
            // With no probe to say what it does, only a save can be told from a hang.
            let written =
                procfs::process::Process::new(self.pid).and_then(|it| it.io()).map_or(0, |io| io.wchar);
            if written.saturating_sub(std::mem::replace(&mut self.written, written)) > WORK_BYTES {
                self.quiet_for = Duration::ZERO;
            }
            self.was_stopped = processes::stat(self.pid).is_some_and(|process| process.state == 'T');
            let usual = self.reported.seconds().zip(self.reported.longest_gap());
            let limit = usual.map(|(seconds, gap)| steps(STALL_STEPS, seconds).max(gap * STALL_GAPS));
            let is_stalled = limit.is_some_and(|limit| self.quiet_for >= limit.max(SHORTEST_STALL));
            return Pause { is_stalled, is_debugged: self.probe.is_at_a_prompt(), ..Pause::default() };
        }
        let Some(owner) = self.probe.owner() else { return Pause { is_over: true, ..Pause::default() } };
        // Until there is a second step, all that is known is that the first took no longer than the start.
        let first = self.probe.time(Slot::FirstTime).duration_since(self.spawned).as_secs_f64();
        let seconds = self.probe.seconds().unwrap_or(first.max(0.0));
        let is_late = self.quiet_for >= steps(1.0, seconds).max(SHORTEST_WAIT);
        let state = (is_late || self.quiet_for * 2 >= SHORTEST_WAIT)
            .then(|| processes::stat(owner))
            .flatten()
            .map(|it| it.state);
        Pause {
            is_waiting: is_late && self.probe.is(Slot::IsDistributed),
            is_stalled: self.quiet_for >= steps(STALL_STEPS, seconds).max(SHORTEST_STALL),
            is_stopped: std::mem::replace(&mut self.was_stopped, state == Some('T')) && self.was_stopped,
            is_debugged: state == Some('t') || self.probe.is(Slot::IsDebugged) || self.probe.is_at_a_prompt(),
            ..Pause::default()
        }
    }

    /// The age of its last step, and whether its steps come often enough for the hang time-out to go by them alone.
    pub fn last_step(&self) -> Option<(Duration, bool)> {
        // What is reported at step 0 may come before a long compilation.
        let report =
            self.reported.latest().filter(|(report, _)| report.step > 0 || self.reported.interval.is_some());
        let last = self.last_count.max(report.and(self.reported.last_change))?;
        let is_frequent = self
            .reported
            .longest_gap()
            .zip(self.monitor.hang_timeout)
            .is_some_and(|(gap, limit)| gap * 2 < limit);
        Some((last.elapsed(), if self.probe.is(Slot::Count) { !self.pause.is_over } else { is_frequent }))
    }

    /// Whether the first step in its metrics is the one with which the run began.
    pub fn reports_from_the_start(&self) -> Option<bool> {
        Some(self.reported.first?.step <= self.monitor.earlier.as_ref()?.first_reported?)
    }

    /// A count of zero proves nothing by itself: a resume from weights alone has one too.
    fn counted_from(&self) -> Option<u64> {
        let base = self.probe.get(Slot::Base);
        let is_from_nothing = match self.evidence {
            _ if base < 0.0 || self.reports_from_the_start() == Some(false) => false,
            Evidence::None => false,
            Evidence::Unread { .. } if self.probe.is(Slot::HasTrainer) => true,
            Evidence::Unread { has_checkpoints } => {
                let loaded = self.probe.time(Slot::NewestLoaded);
                let are_old = self.monitor.earlier.as_ref().is_some_and(|earlier| loaded < earlier.since);
                (has_checkpoints && are_old) || !self.probe.is(Slot::HasLoadedWeights)
            }
        };
        (base > 0.0 || self.monitor.earlier.is_none() || is_from_nothing).then_some(base.max(0.0) as u64)
    }

    /// A program that first reports step 10, and then each tenth, had done 10 steps by the first report of any attempt.
    fn reported_from(&self, first: u64) -> Option<u64> {
        if self.reports_from_the_start() == Some(true) {
            return (self.evidence != Evidence::None).then_some(0);
        }
        let of_the_run =
            self.monitor.earlier.as_ref().and_then(|earlier| earlier.first_reported).unwrap_or(first);
        let done = if of_the_run <= 1 { 1 } else { of_the_run.min(self.reported.interval?) };
        Some(first.saturating_sub(done))
    }

    pub fn steps(&self) -> Option<WorkerSteps> {
        let began = |first: Timestamp, steps: u64, seconds: Option<f64>| {
            let taken =
                Duration::try_from_secs_f64(steps as f64 * seconds.unwrap_or(0.0)).unwrap_or_default();
            first.checked_sub(taken).unwrap_or(first).max(self.spawned)
        };
        let counted = self.probe.is(Slot::Count).then(|| Series {
            from: self.counted_from(),
            began: began(self.probe.time(Slot::FirstTime), 1, self.probe.seconds()),
            step: self.probe.get(Slot::Step) as u64,
            at: self.probe.time(Slot::LastTime),
            seconds: self.probe.seconds(),
            is_single: !self.probe.is(Slot::HasBegunAgain),
            parameters: self.probe.get(Slot::Optimizer) as u64,
        });
        let reported = self.reported.first.zip(self.reported.latest()).map(|(first, (last, _))| {
            let (from, seconds) = (self.reported_from(first.step), self.reported.seconds());
            let began = began(first.time, from.map_or(1, |from| (first.step - from).max(1)), seconds);
            Series {
                from,
                began,
                step: last.step,
                at: last.time,
                seconds,
                is_single: !self.reported.has_gone_back,
                parameters: 0,
            }
        });
        (self.has_steps() || self.pause != Pause::default()).then(|| WorkerSteps {
            mark: Mark {
                rank: self.rank,
                attempt: self.attempt,
                counted,
                reported,
                held: self.held.as_secs_f64(),
                finds: self.has_ended.then(|| self.probe.finds()).flatten(),
            },
            first_reported: self.reported.first.map(|first| first.step),
            folder: self.probe.folder.clone(),
            quiet_for: self.quiet_for,
            pause: self.pause,
            share: self.probe.share(),
        })
    }
}
