//! Ends a Python whose main thread has died of an exception, and that other threads or processes keep alive.
//!
//! `python/startup/_runyard_exit.py` has its side.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::Signal;
use procfs::process::{FDPermissions, FDTarget, Process};
use runyard_core::cause::exit;
use runyard_host::processes;
use runyard_proto::control::AgentMessage;

use super::hook::{Ending, Hook, NewWorker, Node, StartOrder};
use crate::folders;
use crate::worker::spawn::ProcessSpec;

const LOOK: Duration = Duration::from_millis(500);
const LOOK_PER_WORKER: Duration = Duration::from_millis(5);
/// Hundredths of a second of CPU from one look to the next, more than a thread takes that only logs.
const BUSY_TICKS: u64 = 3;
/// Looks in a row at which it must have been idle.
const IDLE_LOOKS: u32 = 2;

#[derive(Default)]
struct Worker {
    file: PathBuf,
    pid: i32,
    /// When it was first seen to have died.
    died: Option<Instant>,
    /// When the file was last touched, and the CPU time of the process's family then.
    signs: Option<(SystemTime, u64)>,
    idle_looks: u32,
    was_killed: bool,
}

#[derive(Default)]
pub(super) struct Uncaught {
    workers: BTreeMap<u32, Worker>,
    /// None if hangs are left alone.
    grace: Option<Duration>,
    due: Option<Instant>,
}

impl Hook for Uncaught {
    fn prepare(&mut self, _: &Node, StartOrder { start, .. }: &StartOrder, _: &mut ProcessSpec) {
        let is_wanted =
            !start.monitor.ignores_hangs && !start.monitor.no_probe && start.runner_config.is_none();
        self.grace = is_wanted.then_some(start.monitor.grace);
    }

    fn before_spawn(&mut self, node: &Node, _: &ProcessSpec, NewWorker { assignment, .. }: &mut NewWorker) {
        if let Some(file) =
            node.spawner.scratch_file(assignment.rank, assignment.attempt, "runyard_probe.died")
        {
            // A health command, or a start that clashed over a port, had the same path.
            let _ = std::fs::remove_file(&file);
            self.workers.insert(assignment.rank, Worker { file, ..Worker::default() });
        }
    }

    fn on_spawn(&mut self, _: &Node, rank: u32, pid: i32) {
        self.workers.entry(rank).and_modify(|worker| worker.pid = pid);
        self.due = self.grace.and(self.due.or(Some(Instant::now() + LOOK)));
    }

    fn on_worker_exit(&mut self, _: &Node, rank: u32, ending: &mut Ending) {
        let Some(worker) = self.workers.remove(&rank) else { return };
        self.due.take_if(|_| self.workers.is_empty());
        if worker.was_killed && processes::shell_status(ending.status) == i32::from(exit::KILLED) {
            // As Python would have exited.
            ending.status = ExitStatus::from_raw(1 << 8);
        }
        // A shell may have gone on, and failed of something else.
        let is_the_cause = |(pid, _): &(i32, String)| *pid == worker.pid || worker.was_killed;
        let read = (ending.status.code() == Some(1)).then(|| worker.read()).flatten();
        ending.traceback = read.filter(is_the_cause).map(|(_, traceback)| traceback);
    }

    fn deadline(&self) -> Option<Instant> {
        self.due
    }

    fn on_deadline(&mut self, node: &Node) {
        self.due = Some(Instant::now() + LOOK.max(LOOK_PER_WORKER * self.workers.len() as u32));
        for (rank, worker) in &mut self.workers {
            if let Some(pid) = self.grace.and_then(|grace| worker.lingering(grace)) {
                tracing::debug!(rank, pid, "killing a Python whose main thread has died");
                let message = format!(
                    "rank {rank} had died of an exception, and the threads or processes that kept it alive were ended"
                );
                node.to_leader.send(AgentMessage::Note { message });
                worker.was_killed = true;
                processes::signal(pid, Signal::SIGKILL);
            }
        }
    }
}

impl Worker {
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
    fn lingering(&mut self, grace: Duration) -> Option<i32> {
        let touched = self.file.metadata().ok()?.modified().ok()?;
        let pid = self.read()?.0;
        let main = Process::new(pid).and_then(|it| it.task_main_thread()?.stat());
        let Some(main) = main.ok().filter(|main| main.session == self.pid && main.state != 'Z') else {
            self.died = None;
            return None;
        };
        let family = processes::family_of(processes::stat(pid)?, &OnceCell::new());
        let ticks = family.iter().map(|process| process.utime + process.stime).sum();
        let before = self.signs.replace((touched, ticks));
        let is_quiet =
            before.is_some_and(|before| before.0 == touched && ticks.saturating_sub(before.1) < BUSY_TICKS);
        let is_idle =
            is_quiet && main.state == 'S' && !family.iter().any(|process| self.is_writing(process.pid));
        self.idle_looks = if is_idle { self.idle_looks + 1 } else { 0 };
        let is_overdue = self.died.get_or_insert_with(Instant::now).elapsed() > grace.max(LOOK * IDLE_LOOKS);
        (self.idle_looks >= IDLE_LOOKS || (is_overdue && main.state != 't')).then_some(pid)
    }
}
