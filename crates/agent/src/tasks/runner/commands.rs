//! Tasks that are commands, from their start until nothing is left of them.

mod calls;
mod lingering;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::Signal;
use runyard_core::cause::CauseKind;
use runyard_core::units::{Memory, Span};
use runyard_gang::timing::SIGNAL_RACE;
use runyard_host::gpus::Gpus;
use runyard_host::processes;
use runyard_proto::control::RunnerConfig;
use runyard_tasks::protocol::{AttemptResult, Ended, TaskAssignment};
use runyard_tasks::{Grant, StageId, TaskId, items};
use tokio::time::Instant;

use super::exec::Exec;
use super::memory::{self, MemoryUser};
use super::output::Output;
use super::process_spec::{StageProcessSpec, TaskAttempt};
use super::pythons::Pythons;
use crate::nfs;
use crate::tasks::FailurePayload;
use crate::worker::leftovers::Leftovers;
use crate::worker::postmortem::{self, Death};

/// How often time-outs and memory are looked at, unless looking takes more than a fiftieth of that.
const WATCH: Duration = Duration::from_millis(100);
const PAUSE_FACTOR: u32 = 50;
/// For what may come before each task.
const SHORT_WALK: Duration = Duration::from_millis(20);

struct TaskProcess {
    task: TaskId,
    /// What [`Output`] calls its pipes.
    pipes: TaskId,
    name: String,
    attempt: u32,
    first_item: Vec<u8>,
    started: Instant,
    timeout: Option<Duration>,
    memory: u64,
    asked_for_memory: bool,
    /// Why the runner is ending it, and when its grace is over.
    termination: Option<(AttemptResult, Instant)>,
    /// How and when its main process ended, while that is not yet acted on.
    exit: Option<(ExitStatus, Instant)>,
    /// Set while what it left running when it succeeded is waited for.
    leftovers: Option<Leftovers>,
}

pub(super) struct Commands {
    pub output: Output,
    config: RunnerConfig,
    gpus: Gpus,
    node_memory: u64,
    exec: Exec,
    /// Made for a stage's first task, by when the stages before it may have built its program.
    specs: HashMap<StageId, StageProcessSpec>,
    /// By the id of the main process, which is also that of the group.
    processes: HashMap<i32, TaskProcess>,
    ended: VecDeque<Ended>,
    next_watch: Option<Instant>,
    /// The kernel's kills for memory that have been put down to a task, or came before any.
    oom_kills: Option<u64>,
    stop: Option<Signal>,
    /// Those of the output folder and the working folder that are.
    on_nfs: Vec<PathBuf>,
    /// Where tasks are calls.
    pythons: Option<Pythons>,
}

impl Commands {
    pub fn new(config: RunnerConfig, gpus: Gpus, node_memory: u64) -> io::Result<Self> {
        let (specs, processes, ended, next_watch, stop) = Default::default();
        let (output, exec, oom_kills) = (Output::new()?, Exec::new(), runyard_host::memory::oom_kills());
        let own = std::env::var_os("RUNYARD_OUTPUT_DIR")
            .map(PathBuf::from)
            .into_iter()
            .chain(std::env::current_dir());
        Ok(Self {
            on_nfs: own.filter(|folder| nfs::holds(folder)).collect(),
            output,
            config,
            gpus,
            node_memory,
            exec,
            specs,
            processes,
            ended,
            next_watch,
            oom_kills,
            stop,
            pythons: None,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_watch
    }

    pub fn next_ended(&mut self) -> Option<Ended> {
        self.ended.pop_front()
    }

    /// One that cannot start has ended at once.
    pub fn start(&mut self, assignment: &TaskAssignment, grant: &Grant) {
        let started = Instant::now();
        let (first_item, (name, spawned)) = match self.pythons {
            Some(_) => (Vec::new(), self.start_call(assignment, grant)),
            None => {
                let mut parts = items::split(&assignment.payload);
                let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
                let task =
                    TaskAttempt { name: &name, attempt: assignment.attempt, items: parts.collect(), grant };
                let spawned = self.spawn(assignment.task, assignment.stage, &task, None);
                (
                    task.items.first().copied().unwrap_or_default().to_vec(),
                    (name, spawned.map(|pid| (pid, assignment.task))),
                )
            }
        };
        let process = TaskProcess {
            task: assignment.task,
            pipes: spawned.as_ref().map_or(assignment.task, |(_, pipes)| *pipes),
            first_item,
            name,
            attempt: assignment.attempt,
            started,
            timeout: assignment.timeout,
            memory: grant.memory,
            asked_for_memory: assignment.need.memory.is_some(),
            termination: None,
            exit: None,
            leftovers: None,
        };
        match spawned {
            Ok((pid, _)) => {
                self.next_watch.get_or_insert(started + WATCH);
                self.processes.insert(pid, process);
            }
            Err(message) => {
                self.output.remark(&process.name, process.attempt, &message);
                self.fail(&process, AttemptResult::Failed, Duration::ZERO, message, Vec::new());
            }
        }
    }

    fn spawn(
        &mut self,
        id: TaskId,
        stage: StageId,
        task: &TaskAttempt<'_>,
        stdin: Option<BorrowedFd<'_>>,
    ) -> Result<i32, String> {
        let plan = self.config.tasks.stages.get(stage.0 as usize).ok_or("the job has no such stage")?;
        let is_new = !self.specs.contains_key(&stage);
        // What it has waited for may have been written on another node.
        if !self.on_nfs.is_empty() && !plan.is_first() && (is_new || !plan.after_each.is_empty()) {
            nfs::forget_absences(self.on_nfs.clone(), if is_new { nfs::LONGEST_WALK } else { SHORT_WALK });
        }
        if is_new {
            self.specs.insert(stage, StageProcessSpec::new(plan, &self.config.declared, &self.gpus)?);
        }
        let spec = &self.specs[&stage];
        let invocation = spec.invocation(task, &self.gpus)?;
        let spawned = self.output.open(id, task.name, task.attempt).and_then(|[stdout, stderr]| {
            let env = spec.inherited().iter().chain(&invocation.env);
            self.exec.spawn(
                &invocation.path,
                &invocation.arguments,
                env,
                stdin,
                [stdout.as_fd(), stderr.as_fd()],
            )
        });
        spawned
            .inspect_err(|_| drop(self.output.close(id)))
            .map_err(|error| postmortem::cannot_run(invocation.path.to_string_lossy(), &error).message)
    }

    /// Another copy has won.
    pub fn kill(&mut self, task: TaskId) {
        let pid = self.processes.iter().find(|(_, process)| process.task == task).map(|(pid, _)| *pid);
        pid.into_iter().for_each(|pid| self.terminate(pid, AttemptResult::Interrupted, Signal::SIGKILL));
    }

    /// Only main processes get the signal at first, as with workers. However a task then exits, it has not ended.
    pub fn stop_all(&mut self, signal: Signal) {
        self.stop = Some(signal);
        for (pid, process) in &self.processes {
            processes::signal(if process.exit.is_some() { -pid } else { *pid }, signal);
            processes::signal(-pid, Signal::SIGCONT);
        }
    }

    fn terminate(&mut self, pid: i32, verdict: AttemptResult, signal: Signal) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        process.termination.get_or_insert((verdict, Instant::now() + self.config.grace));
        processes::signal(-pid, signal);
    }

    /// Call for each child that has ended.
    pub fn on_exit(&mut self, pid: i32, status: ExitStatus) {
        let pipes = self.pythons.as_mut().and_then(|pythons| pythons.forget(pid));
        let Some(process) = self.processes.get_mut(&pid) else {
            pipes.into_iter().for_each(|idle| drop(self.output.close(idle)));
            return self.finish_emptied_groups();
        };
        process.exit = Some((status, Instant::now()));
        match self.stop {
            // The main process may have been a shell, with the real program below it.
            Some(signal) => processes::signal(-pid, signal),
            // A scheduler signals all processes of a job, and this one may have been first.
            None if process.termination.is_none()
                && processes::shell_status(status) == 128 + libc::SIGTERM => {}
            None if status.success()
                && process.termination.is_none()
                && pipes.is_none()
                && processes::group_exists(pid) =>
            {
                process.leftovers = Some(Leftovers::new(std::time::Instant::now(), self.config.grace));
            }
            None => self.finish(pid),
        }
    }

    /// Call at the deadline, and when a child has ended after [`Self::stop_all`].
    pub fn poll(&mut self) {
        let now = Instant::now();
        if self.stop.is_some() {
            let gone = self
                .processes
                .extract_if(|pid, process| process.exit.is_some() && !processes::group_exists(*pid));
            gone.for_each(|(_, process)| drop(self.output.close(process.pipes)));
        }
        if self.next_watch.take_if(|time| now >= *time).is_none() {
            return;
        }
        if self.stop.is_none() {
            self.watch(now);
        }
        self.next_watch =
            (!self.is_empty()).then(|| now + WATCH.max(now.elapsed() * PAUSE_FACTOR).min(10 * WATCH));
    }

    fn watch(&mut self, now: Instant) {
        self.judge_leftovers();
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            match self.processes[&pid] {
                TaskProcess { leftovers: Some(_), .. } => {}
                TaskProcess { exit: Some((_, time)), .. } if now >= time + SIGNAL_RACE => self.finish(pid),
                TaskProcess { exit: Some(_), .. } => {}
                TaskProcess { termination: Some((_, time)), .. } if now >= time => {
                    processes::signal(-pid, Signal::SIGKILL)
                }
                TaskProcess { termination: None, timeout: Some(timeout), started, .. }
                    if now >= started + timeout =>
                {
                    self.terminate(pid, AttemptResult::TimedOut, Signal::SIGTERM)
                }
                _ => {}
            }
        }
        let watched =
            self.processes.iter().filter(|(_, it)| it.termination.is_none() && now >= it.started + WATCH / 2);
        let holders = watched.map(|(pid, it)| MemoryUser {
            pid: *pid,
            granted: it.memory,
            is_strict: it.asked_for_memory,
        });
        for pid in memory::greedy(holders, self.node_memory) {
            self.terminate(pid, AttemptResult::OutOfMemory, Signal::SIGKILL);
        }
    }

    fn finish(&mut self, pid: i32) {
        let Some(process @ TaskProcess { exit: Some((status, ended)), .. }) = self.processes.remove(&pid)
        else {
            return;
        };
        // What it has left behind would use resources that are now another's.
        processes::signal(-pid, Signal::SIGKILL);
        let (stderr, took) = (self.output.close(process.pipes), ended - process.started);
        let termination = process.termination.map(|(verdict, _)| verdict);
        let out_of_memory = termination.is_none()
            && processes::shell_status(status) == 128 + libc::SIGKILL
            && self.has_oom_kill();
        let status = if termination.is_some() { ExitStatus::from_raw(libc::SIGKILL) } else { status };
        let failure =
            postmortem::examine(&Death { status, stderr: &stderr, out_of_memory, listened_on: None });
        let cause = failure.map(|failure| failure.cause);
        let cause = if self.pythons.is_some() { Some(calls::cause_of_exit(pid, cause)) } else { cause };
        let Some(cause) = cause.filter(|_| termination != Some(AttemptResult::Interrupted)) else {
            let verdict = termination.unwrap_or(AttemptResult::Succeeded);
            return self.ended.push_back(Ended { task: process.task, verdict, took, payload: Vec::new() });
        };
        let verdict = termination.unwrap_or(if cause.kind == CauseKind::Oom {
            AttemptResult::OutOfMemory
        } else {
            AttemptResult::Failed
        });
        let message = match verdict {
            AttemptResult::TimedOut => {
                format!("timed out after {}", Span(process.timeout.unwrap_or_default()))
            }
            AttemptResult::OutOfMemory => {
                format!("ran out of memory with {}", Memory(process.memory.next_multiple_of(1 << 20)))
            }
            _ => cause.message,
        };
        if status.signal().is_some() {
            self.output.remark(&process.name, process.attempt, &message);
        }
        self.fail(&process, verdict, took, message, cause.stderr);
    }

    fn has_oom_kill(&mut self) -> bool {
        let has_one = runyard_host::memory::oom_kills() > self.oom_kills;
        self.oom_kills = self.oom_kills.map(|kills| kills + u64::from(has_one));
        has_one
    }

    fn fail(
        &mut self,
        process: &TaskProcess,
        verdict: AttemptResult,
        took: Duration,
        message: String,
        stderr: Vec<String>,
    ) {
        let pattern = pattern(&message, &String::from_utf8_lossy(&process.first_item))
            .filter(|_| verdict == AttemptResult::Failed);
        let payload = match self.pythons {
            Some(_) => self.failed_call(message),
            None => serde_json::to_vec(&FailurePayload { message, pattern, stderr }).unwrap_or_default(),
        };
        self.ended.push_back(Ended { task: process.task, verdict, took, payload });
    }
}

/// The message with `{}` wherever it has the item as a whole word, so that failures on different items can be grouped.
fn pattern(message: &str, item: &str) -> Option<String> {
    let status = message
        .strip_prefix("exited with status ")
        .map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()));
    let (mut pattern, mut copied) = (String::new(), 0);
    for (start, _) in message.match_indices(item).filter(|_| !item.is_empty()) {
        let (before, after) = (&message[..start], &message[start + item.len()..]);
        let is_status = status.is_some_and(|rest| after.len() >= rest.len());
        if !is_status && !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric)
        {
            pattern.extend([&before[copied..], "{}"]);
            copied = start + item.len();
        }
    }
    (copied > 0).then(|| pattern + &message[copied..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_is_taken_out_of_a_message_only_as_a_whole_word() {
        assert_eq!(
            pattern("exited with status 1: part-1 of 12", "1").unwrap(),
            "exited with status 1: part-{} of 12"
        );
        assert_eq!(pattern("OSError: 'a b.wav' is bad", "a b.wav").unwrap(), "OSError: '{}' is bad");
        assert_eq!(pattern("exited with status 3", "3"), None);
    }
}
