//! A third process above an agent's two, for backends that do not replace an agent that is killed.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use nix::sys::prctl::{set_child_subreaper, set_pdeathsig};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, fork};

use crate::processes::{self, DEATH_WAIT};

/// A node on which this many agents in a row have died young is left to be lost.
const YOUNG_DEATHS: u32 = 10;
const YOUNG: Duration = Duration::from_secs(10);

/// Returns in a child, once for each agent. `signals` must be blocked.
///
/// # Safety
///
/// The process must have one thread.
pub(crate) unsafe fn keep_replacing(signals: &SigSet, pause: Duration) -> io::Result<()> {
    set_child_subreaper(true)?;
    let (mut young_deaths, mut is_stopping) = (0, false);
    loop {
        // SAFETY: the caller promises that there is one thread.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            // Each would otherwise draw the same ports and file names as the last.
            fastrand::seed(getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?);
            return Ok(set_pdeathsig(Signal::SIGKILL)?);
        };
        let born = Instant::now();
        let status = loop {
            match signals.wait()? {
                Signal::SIGCHLD => match processes::reap_for(child) {
                    Some(status) => break status,
                    None => continue,
                },
                signal => {
                    let is_ignored = signal == Signal::SIGHUP && processes::is_ignored(signal);
                    is_stopping |= signal != Signal::SIGURG && !is_ignored;
                    processes::signal(child.as_raw(), signal);
                }
            }
        };
        young_deaths = if born.elapsed() < YOUNG { young_deaths + 1 } else { 0 };
        // The next agent tells the lead that nothing of this one is left, so that must be so.
        let is_replaced = status.signal().is_some()
            && processes::kill_descendants(DEATH_WAIT).is_empty()
            && !is_stopping
            && young_deaths < YOUNG_DEATHS;
        if !is_replaced {
            std::process::exit(processes::shell_status(status));
        }
        std::thread::sleep(pause);
    }
}
