//! Finds a local run's agents again, without ever mistaking another process for one.

use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};
use jiff::{SignedDuration, Timestamp};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, Stat};
use runyard_backend::{Error, Launched, Nodes, Result};
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::log_failure;
use runyard_core::state::Outcome;
use runyard_host::processes::{self, Table, stat};
use runyard_host::scratch::scratch_folders;
use serde::{Deserialize, Serialize};

/// Holds the launch's tag in every process that the launch starts.
pub(super) const TAG_VARIABLE: &str = "RUNYARD_LAUNCH";
/// A run on another machine that shares this home counts as lost when its lease is this old.
const STALE_LEASE: SignedDuration = SignedDuration::from_mins(10);
/// How long processes that are on their way out are waited for.
const EXIT_WAIT: Duration = Duration::from_secs(3);

/// Where a process id has its meaning.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct PidNamespace {
    host: String,
    boot: String,
    pid_namespace: String,
}

impl PidNamespace {
    fn this() -> Self {
        let pid_namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default().display().to_string();
        Self {
            host: runyard_host::host_name(),
            boot: procfs::sys::kernel::random::boot_id().unwrap_or_default(),
            pid_namespace,
        }
    }

    fn is_this(&self) -> bool {
        let this = Self::this();
        (&self.boot, &self.pid_namespace) == (&this.boot, &this.pid_namespace)
    }
}

/// An id with its start time, since ids are reused.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Known {
    pid: i32,
    started: u64,
}

impl Known {
    fn is_alive(&self) -> bool {
        stat(self.pid).is_some_and(|stat| stat.starttime == self.started && !matches!(stat.state, 'Z' | 'X'))
    }
}

impl From<&Stat> for Known {
    fn from(stat: &Stat) -> Self {
        Self { pid: stat.pid, started: stat.starttime }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Agents {
    machine: PidNamespace,
    #[serde(rename = "guardians")]
    watchdogs: Vec<Known>,
}

impl Agents {
    pub fn of(pids: impl Iterator<Item = i32>) -> Self {
        Self {
            machine: PidNamespace::this(),
            watchdogs: pids.filter_map(stat).map(|stat| Known::from(&stat)).collect(),
        }
    }

    pub fn find(run: &Launched) -> Self {
        run.handle().unwrap_or_else(|| {
            let is_agent = |pid: &i32| {
                Process::new(*pid)
                    .and_then(|process| process.cmdline())
                    .is_ok_and(|words| words.iter().any(|word| word == run.tag()))
            };
            Self::of(tagged(run.tag()).iter().map(|known| known.pid).filter(is_agent))
        })
    }

    pub fn observe(&self, run: &Launched) -> Result<Nodes> {
        let lost = |message| Nodes::Gone(Some(Outcome::Lost(Cause::new(CauseKind::NodeLost, message))));
        if self.machine.is_this() {
            return Ok(if self.watchdogs.iter().any(Known::is_alive) {
                Nodes::Alive
            } else {
                Nodes::Gone(None)
            });
        }
        let (state, this) = (run.record.state()?, PidNamespace::this());
        let renewed = state.lease.map_or(run.header.launch.submitted, |lease| lease.renewed);
        Ok(if state.ended.is_some() {
            Nodes::Gone(None)
        } else if self.machine.host == this.host && self.machine.boot != this.boot {
            lost(format!("{} was restarted", this.host))
        } else if Timestamp::now().duration_since(renewed) > STALE_LEASE {
            lost(format!("nothing has been heard from {} since {renewed:.0}", self.machine.host))
        } else {
            Nodes::Alive
        })
    }

    /// On another machine, the leader finds the request in the record.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        for watchdog in self.watchdogs.iter().filter(|watchdog| self.machine.is_this() && watchdog.is_alive())
        {
            if kill(Pid::from_raw(watchdog.pid), signal) == Err(nix::Error::EPERM) {
                return Err(Error::backend_with_help(
                    "this run belongs to another user",
                    "do this as that user",
                ));
            }
        }
        Ok(())
    }

    pub fn release(&self, run: &Launched) -> Result<()> {
        if !self.machine.is_this() {
            return Ok(());
        }
        let left_in_order = match run.record.state()?.outcome() {
            Some(Outcome::Succeeded) => true,
            Some(Outcome::Failed(cause)) => cause.rank.is_some(),
            _ => false,
        };
        if wait_for_exit(&self.watchdogs)
            && left_in_order
            && scratch_folders(run.tag(), run.environment.temp_dir()).is_empty()
        {
            return Ok(());
        }
        // When both halves of an agent are killed at once, nobody is left to end a worker's children.
        for _ in 0..5 {
            let strays = tagged(run.tag());
            if strays.is_empty() {
                break;
            }
            strays
                .iter()
                .filter(|stray| stray.is_alive())
                .for_each(|stray| processes::signal(stray.pid, Signal::SIGKILL));
            if !wait_for_exit(&strays) {
                break;
            }
        }
        for folder in scratch_folders(run.tag(), run.environment.temp_dir()) {
            log_failure!(std::fs::remove_dir_all(folder), "cannot remove a scratch folder");
        }
        Ok(())
    }
}

/// The processes that this launch started: those that inherited its random tag, and their descendants.
fn tagged(tag: &str) -> Vec<Known> {
    let table = Table::read();
    let roots = table
        .all()
        .filter(|stat| processes::variable_of(stat.pid, TAG_VARIABLE).is_some_and(|theirs| theirs == tag));
    roots
        .flat_map(|root| table.family(root))
        .filter(|stat| stat.pid != Pid::this().as_raw())
        .map(Known::from)
        .collect()
}

fn wait_for_exit(processes: &[Known]) -> bool {
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_micros(100))
        .with_max_delay(Duration::from_millis(50))
        .with_total_delay(Some(EXIT_WAIT));
    let have_left = || if processes.iter().any(Known::is_alive) { Err(()) } else { Ok(()) };
    have_left.retry(pauses.without_max_times()).call().is_ok()
}
