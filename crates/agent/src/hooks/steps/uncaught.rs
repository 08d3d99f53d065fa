//! Ends a Python whose main thread has died of an exception, and that other threads or processes keep alive.
//!
//! `python/startup/_runyard_exit.py` has its side.

use std::cell::OnceCell;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::Signal;
use procfs::process::{FDPermissions, FDTarget, Process};
use runyard_core::cause::exit;
use runyard_host::processes;
use runyard_proto::control::AgentMessage;

use crate::folders;
use crate::hooks::hook::{Ending, Node};

/// The usual time from one look at a worker to the next.
pub(super) const LOOK: Duration = Duration::from_millis(500);
/// Hundredths of a second of CPU from one look to the next, more than a thread takes that only logs.
const BUSY_TICKS: u64 = 3;
/// Looks in a row at which it must have been idle.
const IDLE_LOOKS: u32 = 2;

#[derive(Default)]
pub(super) struct Uncaught {
    file: PathBuf,
    /// When it was first seen to have died.
    died: Option<Instant>,
    /// When it was last looked at, when the file had been touched, and the CPU time of the process's family then.
    signs: Option<(Instant, SystemTime, u64)>,
    idle_looks: u32,
    was_killed: bool,
}

impl Uncaught {
    pub fn new(file: PathBuf) -> Self {
        Self { file, ..Self::default() }
    }

    pub fn look(&mut self, node: &Node, rank: u32, worker: i32, grace: Duration) {
        let Some(pid) = self.lingering(worker, grace) else { return };
        tracing::debug!(rank, pid, "killing a Python whose main thread has died");
        let message = format!(
            "rank {rank} had died of an exception, and the threads or processes that kept it alive were ended"
        );
        node.to_leader.send(AgentMessage::Note { message });
        self.was_killed = true;
        processes::signal(pid, Signal::SIGKILL);
    }

    pub fn explain(&self, worker: i32, ending: &mut Ending) {
        if self.was_killed && processes::shell_status(ending.status) == i32::from(exit::KILLED) {
            // As Python would have exited.
            ending.status = ExitStatus::from_raw(1 << 8);
        }
        // A shell may have gone on, and failed of something else.
        let is_the_cause = |(pid, _): &(i32, String)| *pid == worker || self.was_killed;
        let read = (ending.status.code() == Some(1)).then(|| self.read()).flatten();
        ending.traceback = read.filter(is_the_cause).map(|(_, traceback)| traceback);
    }

    fn read(&self) -> Option<(i32, String)> {
        let text = std::fs::read_to_string(&self.file).ok()?;
        let (pid, traceback) = text.split_once('\n')?;
        Some((pid.parse().ok()?, traceback.to_owned()))
    }

    /// Whether it has a file open to write that is more than a log.
    fn is_writing(&self, pid: i32) -> bool {
        let is_kept = |path: &Path| {
            let is_passing = path.starts_with("/dev")
                || self.file.parent().is_some_and(|scratch| path.starts_with(scratch));
            !is_passing && !folders::is_log(path) && path.is_file()
        };
        let mut files = Process::new(pid).and_then(|process| process.fd()).into_iter().flatten().flatten();
        files.any(|file| {
            file.mode().contains(FDPermissions::WRITE)
                && matches!(&file.target, FDTarget::Path(path) if is_kept(path))
        })
    }

    /// The process, once it neither saves nor gets on with its exit, or has had the grace for that.
    fn lingering(&mut self, worker: i32, grace: Duration) -> Option<i32> {
        // Some looks follow each other closely.
        if self.signs.is_some_and(|(time, ..)| time.elapsed() < LOOK * 9 / 10) {
            return None;
        }
        let touched = self.file.metadata().ok()?.modified().ok()?;
        let pid = self.read()?.0;
        let main = Process::new(pid).and_then(|it| it.task_main_thread()?.stat());
        let Some(main) = main.ok().filter(|main| main.session == worker && main.state != 'Z') else {
            self.died = None;
            return None;
        };
        let family = processes::family_of(processes::stat(pid)?, &OnceCell::new());
        let ticks = family.iter().map(|process| process.utime + process.stime).sum();
        let before = self.signs.replace((Instant::now(), touched, ticks));
        let is_quiet =
            before.is_some_and(|before| before.1 == touched && ticks.saturating_sub(before.2) < BUSY_TICKS);
        let is_idle =
            is_quiet && main.state == 'S' && !family.iter().any(|process| self.is_writing(process.pid));
        self.idle_looks = if is_idle { self.idle_looks + 1 } else { 0 };
        let is_overdue = self.died.get_or_insert_with(Instant::now).elapsed() > grace.max(LOOK * IDLE_LOOKS);
        (self.idle_looks >= IDLE_LOOKS || (is_overdue && main.state != 't')).then_some(pid)
    }
}
