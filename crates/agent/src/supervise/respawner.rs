//! A third process above an agent's two, for backends that do not replace an agent that is killed.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::prctl::{set_child_subreaper, set_pdeathsig};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, fork};

use runyard_host::processes::{self, DEATH_WAIT};
use runyard_host::scratch::Scratch;

use super::watchdog::unmap_startup_code;

/// A node on which this many agents in a row have died young is left to be lost.
const YOUNG_DEATHS: u32 = 10;
const YOUNG: Duration = Duration::from_secs(10);

/// Decides whether an agent that has ended is replaced.
#[derive(Default)]
pub(super) struct Replacements {
    young_deaths: u32,
    is_stopping: bool,
}

impl Replacements {
    pub fn note_signal(&mut self, signal: Signal) {
        let is_hangup = signal == Signal::SIGHUP && !processes::is_ignored(signal);
        self.is_stopping |= is_hangup || matches!(signal, Signal::SIGINT | Signal::SIGQUIT | Signal::SIGTERM);
    }

    pub fn is_due(&mut self, born: Instant, status: ExitStatus) -> bool {
        self.young_deaths = if born.elapsed() < YOUNG { self.young_deaths + 1 } else { 0 };
        // The next agent tells the leader that nothing of this one is left, so that must be so.
        status.signal().is_some()
            && processes::kill_descendants(DEATH_WAIT).is_empty()
            && !self.is_stopping
            && self.young_deaths < YOUNG_DEATHS
    }
}

/// Each agent would otherwise draw the same ports and file names as the last.
pub(super) fn reseed() -> io::Result<()> {
    getrandom::u64().map(fastrand::seed).map_err(|error| io::Error::other(error.to_string()))
}

/// Returns in a child, once for each agent, whether that replaces another. `signals` must be blocked.
///
/// # Safety
///
/// The process must have one thread.
pub(crate) unsafe fn keep_replacing(
    signals: &SigSet,
    pause: Duration,
    scratch: &Scratch,
) -> io::Result<bool> {
    set_child_subreaper(true)?;
    let (mut replacements, mut is_replaced) = (Replacements::default(), false);
    loop {
        // SAFETY: the caller promises that there is one thread.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            reseed()?;
            set_pdeathsig(Signal::SIGKILL)?;
            return Ok(is_replaced);
        };
        unmap_startup_code();
        let born = Instant::now();
        let status = wait_child(child, signals, &mut replacements)?;
        is_replaced = replacements.is_due(born, status);
        scratch.remove();
        if !is_replaced {
            std::process::exit(processes::shell_status(status));
        }
        tracing::debug!(%status, ?pause, "replacing the agent");
        std::thread::sleep(pause);
    }
}

/// Passes signals on to the watchdog.
fn wait_child(watchdog: Pid, signals: &SigSet, replacements: &mut Replacements) -> io::Result<ExitStatus> {
    loop {
        match signals.wait()? {
            Signal::SIGCHLD => {
                if let Some(status) = processes::reap_for(watchdog) {
                    return Ok(status);
                }
            }
            signal => {
                replacements.note_signal(signal);
                processes::signal(watchdog.as_raw(), signal);
            }
        }
    }
}
