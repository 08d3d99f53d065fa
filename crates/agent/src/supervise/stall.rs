//! How the watchdog keeps workers from outlasting an agent that stands still.

use std::io;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use procfs::process::Stat;
use runyard_host::processes;

use super::supervision::Supervision;

/// A stall is counted in steps, so that time in which the whole machine was frozen is left out.
const STEPS: u32 = 6;
/// How often it looks whether a suspended node's workers have been continued without their agent.
const LOOK: Duration = Duration::from_millis(50);
/// The alarm rings only for a watchdog that is this late.
const LATE: Duration = Duration::from_millis(100);

pub(super) struct StallWatch {
    agent: i32,
    supervision: Supervision,
    alarm: Option<Alarm>,
    /// The steps since the agent's last pulse, while it has workers that must not outlast it.
    steps: Option<u32>,
    /// Something below the agent has been stopped with it, as when a scheduler suspends a job.
    is_suspended: bool,
    held: Vec<i32>,
    /// When the present step ends.
    due: Option<Instant>,
}

impl StallWatch {
    pub fn new(agent: i32, supervision: Supervision) -> Self {
        let alarm = Alarm::new().inspect_err(|error| tracing::debug!(%error, "cannot make a timer")).ok();
        Self { agent, supervision, alarm, steps: None, is_suspended: false, held: Vec::new(), due: None }
    }

    /// How long to wait for a pulse. If this process is stopped meanwhile, the kernel continues it just after that.
    pub fn begin_wait(&self) -> Option<Duration> {
        let wait = self.due.map(|due| due.saturating_duration_since(Instant::now()));
        self.alarm.iter().for_each(|alarm| alarm.set(wait.map_or(Duration::ZERO, |wait| wait + LATE)));
        wait
    }

    pub fn on_pulse(&mut self, needs_fencing: bool) {
        // A pulse that came while this process was stopped may be a whole step old.
        let is_late = self.due.is_some_and(|due| Instant::now() > due);
        (self.steps, self.is_suspended) = (needs_fencing.then_some(is_late.into()), false);
        self.held.clear();
        self.due = self.steps.map(|_| Instant::now() + self.step());
    }

    fn step(&self) -> Duration {
        if self.steps == Some(STEPS) { LOOK } else { self.supervision.stall_limit() / STEPS }
    }

    pub fn on_silence(&mut self) {
        let Some(steps) = self.steps.map(|steps| STEPS.min(steps + 1)) else { return };
        let is_stopped = processes::stat(self.agent).is_some_and(|agent| is_stopped(&agent));
        if self.is_suspended && !is_stopped {
            return self.on_pulse(true);
        }
        self.steps = Some(steps);
        // On a busy node each step ends late, and the next makes up for that.
        self.due = self.due.map(|due| (due + self.step()).max(Instant::now() + self.step() / 2));
        self.is_suspended = self.is_suspended
            || (is_stopped && processes::descendants(self.agent).iter().any(self::is_stopped));
        if steps == STEPS && self.is_suspended {
            self.hold_workers();
        } else if steps == STEPS {
            let host = runyard_host::host_name();
            tracing::warn!(
                "the agent on {host} has stalled, and is killed so that its ranks do not run twice"
            );
            processes::signal(self.agent, Signal::SIGKILL);
            (self.steps, self.due) = (None, None);
        }
    }

    /// Another node may have their ranks by now, or none may. Only the agent can find out, so it continues them.
    fn hold_workers(&mut self) {
        let runs = |process: &Stat| !is_stopped(process) && process.state != 'Z';
        if !self.held.is_empty()
            && !self.held.iter().filter_map(|pid| processes::stat(*pid)).any(|it| runs(&it))
        {
            return;
        }
        let all = processes::descendants(self.agent);
        self.held = all.iter().map(|process| process.pid).collect();
        for process in all.iter().filter(|process| runs(process)) {
            processes::signal(process.pid, Signal::SIGSTOP);
            self.supervision.note_pause();
        }
    }
}

fn is_stopped(process: &Stat) -> bool {
    matches!(process.state, 'T' | 't')
}

/// A timer that sends this process SIGCONT. Children do not inherit it.
struct Alarm(libc::timer_t);

impl Alarm {
    fn new() -> io::Result<Self> {
        let mut timer = std::ptr::null_mut();
        // SAFETY: a zeroed `sigevent` is valid, and both pointers outlive the call.
        let result = unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
            libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer)
        };
        if result == 0 { Ok(Self(timer)) } else { Err(io::Error::last_os_error()) }
    }

    /// Zero turns it off.
    fn set(&self, after: Duration) {
        // SAFETY: a zeroed `itimerspec` is valid, and the timer exists.
        unsafe {
            let mut times: libc::itimerspec = std::mem::zeroed();
            (times.it_value.tv_sec, times.it_value.tv_nsec) =
                (after.as_secs() as _, after.subsec_nanos() as _);
            libc::timer_settime(self.0, 0, &times, std::ptr::null_mut());
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the timer exists, and is not used again.
        unsafe { libc::timer_delete(self.0) };
    }
}
