//! Decides how long to wait for the processes that a worker has left running when it succeeded.
//!
//! One of them may be uploading the last checkpoint, so all have the whole grace. That ends early only when each is
//! plainly waiting for others.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use procfs::net::{TcpState, UnixState};
use procfs::process::{FDTarget, Process, Stat, StatFlags};
use runyard_host::processes;

/// How long servers and readers of pipes must have done nothing.
const IDLE: Duration = Duration::from_secs(1);
/// A shorter wait needs no explanation.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Leftovers {
    began: Instant,
    grace: Duration,
    /// The processes and their CPU time when all were last seen waiting, and since when those have been the same.
    idle: Option<(Vec<(i32, u64)>, Instant)>,
    has_explained: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum LeftoverAction {
    /// With a note for the user, once.
    Wait(Option<String>),
    /// With a note for the user, if it is any of their business.
    Idle(Option<String>),
    /// With a warning.
    CutShort(String),
}

impl Leftovers {
    pub fn new(now: Instant, grace: Duration) -> Self {
        Self { began: now, grace, idle: None, has_explained: false }
    }

    /// `family` is what is left of the worker of `rank`, whose session was `session`. `must_end` after a kill.
    pub fn judge(
        &mut self,
        now: Instant,
        rank: u32,
        session: i32,
        family: &[&Stat],
        must_end: bool,
    ) -> LeftoverAction {
        let theirs = users_processes(family);
        let Some(first) = theirs.first() else { return LeftoverAction::Idle(None) };
        let (readers, others): (Vec<&Stat>, Vec<&Stat>) =
            theirs.iter().partition(|process| reads_a_pipe(process));
        let name = processes::describe(others.first().unwrap_or(first));
        if others.iter().all(|process| is_unused_server(process, session)) {
            let used: Vec<_> =
                readers.iter().chain(&others).map(|it| (it.pid, it.utime + it.stime)).collect();
            self.idle.take_if(|(before, _)| *before != used);
            if now >= self.idle.get_or_insert((used, now)).1 + IDLE {
                let note = format!("{name}, a server that rank {rank} left running, is idle and is stopped");
                return LeftoverAction::Idle((!others.is_empty()).then_some(note));
            }
        } else {
            self.idle = None;
        }
        let grace = runyard_core::units::Span(self.grace);
        if must_end || now >= self.began + self.grace {
            return LeftoverAction::CutShort(format!(
                "{name}, which rank {rank} left running when it succeeded, was cut short; if its work matters, wait \
                 for it in the worker, or raise --grace from {grace}"
            ));
        }
        let explains = now >= self.began + EXPLAIN_AFTER && !std::mem::replace(&mut self.has_explained, true);
        LeftoverAction::Wait(
            explains.then(|| format!("waiting up to {grace} for {name}, which rank {rank} left running")),
        )
    }
}

/// Leaves out what a runtime has started, and what can do no work. `family` has parents before their children.
fn users_processes<'a>(family: &[&'a Stat]) -> Vec<&'a Stat> {
    let mut helpers = HashSet::new();
    let mut is_theirs = |process: &&Stat| {
        if helpers.contains(&process.ppid) || serves_a_runtime(process) {
            helpers.insert(process.pid);
            return false;
        }
        // A shell that waits for a `sleep` counts for itself. A zombie's other threads may live.
        process.comm != "sleep" && (process.state != 'Z' || process.num_threads > 1)
    };
    family.iter().copied().filter(&mut is_theirs).collect()
}

/// The bootstrap's server or daemon launcher, XGBoost's tracker, or a daemon of Open MPI.
fn serves_a_runtime(process: &Stat) -> bool {
    let words = Process::new(process.pid).and_then(|process| process.cmdline()).unwrap_or_default();
    ["prted", "orted"].contains(&process.comm.as_str())
        || words.windows(2).any(|pair| pair == ["meet", "worker"] || pair == ["-m", "_runyard_tracker"])
}

/// The kernel's function in which its main thread sleeps.
fn waits_in(process: &Stat) -> String {
    Process::new(process.pid).and_then(|process| process.wchan()).unwrap_or_default()
}

/// Like `tee`, or Python's resource tracker, which end when the others have.
fn reads_a_pipe(process: &Stat) -> bool {
    process.num_threads == 1
        && ["pipe_read", "pipe_wait"].iter().any(|name| waits_in(process).ends_with(name))
}

/// It waits for clients, and has no connection on the network.
fn is_unused_server(process: &Stat, session: i32) -> bool {
    // A fork of the worker has its listening sockets, whatever it does itself.
    let is_a_fork = process.session == session && process.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
    let place = waits_in(process);
    if is_a_fork || !["poll", "select", "accept", "more_packets"].iter().any(|name| place.contains(name)) {
        return false;
    }
    let examine = || {
        let process = Process::new(process.pid).ok()?;
        let socket = |target| if let FDTarget::Socket(inode) = target { Some(inode) } else { None };
        let own: HashSet<u64> = process.fd().ok()?.flatten().filter_map(|fd| socket(fd.target)).collect();
        if own.is_empty() {
            return None;
        }
        let tcp = process.tcp().ok()?.into_iter().chain(process.tcp6().unwrap_or_default());
        let tcp: Vec<TcpState> = tcp.filter(|it| own.contains(&it.inode)).map(|it| it.state).collect();
        let is_named =
            |it: &procfs::net::UnixNetEntry| it.path.is_some() && it.state == UnixState::UNCONNECTED;
        let listens =
            !tcp.is_empty() || process.unix().ok()?.iter().any(|it| own.contains(&it.inode) && is_named(it));
        Some(listens && tcp.iter().all(|state| *state == TcpState::Listen))
    };
    examine().unwrap_or(false)
}
