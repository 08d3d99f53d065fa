//! This node's workers, from their start until nothing is left of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use procfs::process::Stat;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job;
use runyard_core::runtime::{ERROR_FILE_VARIABLE, HEARTBEAT_VARIABLE, STACKS_VARIABLE};
use runyard_core::stacks::Stack;

use runyard_host::memory;
use runyard_host::processes::{self, DEATH_WAIT, Table};
use runyard_proto::control::{AgentMessage, Assignment, Blame, Failure, NodeCommand, Start, Startup, Stop};

use crate::hooks::hook::{Ending, Node, ProbeAnswer};
use crate::telemetry::{self, Sampler, Watched};
use crate::worker::launchers;
use crate::worker::leftovers::{LeftoverAction, Leftovers};
use crate::worker::postmortem::{self, Death};
use crate::worker::prestart::Prestart;

use crate::worker::stack_dump::{self, DumpTarget};
use crate::worker::stdin::Supplier;
use crate::worker::tether::Tether;

/// The time from SIGTERM to SIGKILL for children that a worker left behind when it ended by itself.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
struct WorkerProcess {
    /// Also its session and process group. None if it never started.
    pid: Option<i32>,
    alive: bool,
    /// Where its rank may be given to another node.
    tether: Option<Tether>,
    has_succeeded: bool,
    /// Set while what it left behind is waited for, and gets no signal.
    leftovers: Option<Leftovers>,
    /// For a runner whose tasks have all ended: how long what they left is waited for, once the runner has gone.
    leftovers_grace: Option<Duration>,
    attempt: u32,
    listens_on: Option<u16>,
    world_size: Option<u32>,
    oom_kills_before: Option<u64>,
    /// Set when it is told to stop.
    kill_at: Option<Instant>,
    /// The signal that has asked it for a checkpoint, until it is known how that went.
    checkpoint: Option<job::Signal>,
    signal: job::Signal,
    /// Orphans that have had that signal.
    warned: HashSet<i32>,
}

pub(crate) struct Workers {
    pub node: Node,
    prestart: Prestart,
    stdin: Supplier,
    sampler: Sampler,
    workers: BTreeMap<u32, WorkerProcess>,
    ranks_by_pid: HashMap<i32, u32>,
    next_sweep: Option<Instant>,
    /// A worker that is stopping has lost its main process, and has others left.
    has_orphans: bool,
    /// Their ranks may be given to another node.
    are_movable: bool,
    /// They keep their state, so they need no signal handler.
    pub are_keeping: bool,
}

impl Workers {
    pub fn new(node: Node, stdin: Supplier, sampler: Sampler) -> Self {
        let (workers, ranks_by_pid, next_sweep, has_orphans, are_movable) = Default::default();
        let prestart = Prestart::new(&node);
        Self {
            node,
            prestart,
            stdin,
            sampler,
            workers,
            ranks_by_pid,
            next_sweep,
            has_orphans,
            are_movable,
            are_keeping: false,
        }
    }

    pub fn on_keeping(&mut self, restarts_unasked: bool) {
        self.are_keeping = true;
        self.are_movable |= restarts_unasked;
        for worker in
            self.workers.values_mut().filter(|it| restarts_unasked && it.alive && it.tether.is_none())
        {
            worker.tether = worker.pid.and_then(|pid| Tether::new(pid).ok());
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_sweep.into_iter().chain(self.prestart.deadline()).min()
    }

    /// Whether workers would have to die if this agent stalled.
    pub fn need_fencing(&self) -> bool {
        self.are_movable && !self.workers.is_empty()
    }

    pub fn pause(&self, is_paused: bool) {
        if !self.are_movable {
            return;
        }
        let signal = if is_paused { Signal::SIGSTOP } else { Signal::SIGCONT };
        self.workers.values().filter_map(|worker| worker.pid).for_each(|pid| processes::signal(-pid, signal));
        // torchrun gives each of its processes a session of its own.
        self.signal_families(|child| !self.is_shared(child), signal);
    }

    /// The watchdog stops all that is below the agent, and only workers need to wait for the leader's word.
    pub fn continue_helpers(&self) {
        self.signal_families(|child| self.is_shared(child), Signal::SIGCONT);
    }

    fn signal_families(&self, is_chosen: impl Fn(&Stat) -> bool, signal: Signal) {
        let table = Table::read();
        let children = table.children(processes::own_pid()).iter().filter(|child| is_chosen(child));
        children.flat_map(|child| table.family(child)).for_each(|it| processes::signal(it.pid, signal));
    }

    /// Whether a child of the agent serves every attempt.
    fn is_shared(&self, child: &Stat) -> bool {
        telemetry::owns(child) || self.prestart.hooks.iter().any(|hook| hook.owns(child))
    }

    pub fn probe(&mut self) -> ProbeAnswer {
        let mut answer = ProbeAnswer::default();
        {
            let signs = self.node.log_forwarder.signs();
            answer.ages.output = signs.last_output.map(|time| time.elapsed());
            if self.workers.keys().any(|rank| signs.printed.contains(rank)) {
                answer.ages.startup = Startup::Printed;
            }
        }
        self.prestart.hooks.iter_mut().for_each(|hook| hook.on_probe(&self.node, &mut answer));
        answer
    }

    pub fn take_stacks(&self, request_id: u64, native: bool) {
        let target = |(rank, worker): (&u32, &WorkerProcess)| {
            let dump = self.node.spawner.scratch_file(*rank, worker.attempt, STACKS_VARIABLE);
            Some(DumpTarget { rank: *rank, pid: worker.pid.filter(|_| worker.alive)?, dump })
        };
        let targets = self.workers.iter().filter_map(target).collect();
        let (to_leader, search_path) =
            (self.node.to_leader.clone(), self.prestart.search_path.clone().filter(|_| native));
        let ranks =
            self.workers.iter().filter(|(_, worker)| worker.pid.is_none()).map(|(rank, _)| *rank).collect();
        let unborn = Stack { ranks, condition: self.prestart.condition(), ..Stack::default() };
        let answer = move || {
            let stacks = stack_dump::stacks(targets, search_path).into_iter().chain([unborn]).collect();
            to_leader.send(AgentMessage::Stacks { request_id, stacks });
        };
        if std::thread::Builder::new().name("stacks".into()).spawn(answer).is_err() {
            self.node.to_leader.send(AgentMessage::Stacks { request_id, stacks: Vec::new() });
        }
    }

    pub fn tell_hooks(&mut self, command: &NodeCommand) {
        self.prestart.hooks.iter_mut().for_each(|hook| hook.on_command(&self.node, command));
    }

    pub fn has_queue(&self) -> bool {
        self.prestart.has_queue()
    }

    pub fn start(&mut self, start: Start) {
        let oom_kills_before = memory::oom_kills();
        self.are_movable = start.movable;
        // A Python that was preloaded for the first attempt has the pipe itself.
        let wake = self.node.wake.clone();
        if start.preload.is_empty()
            && let Some(stdin) = self.stdin.withhold_spent_pipe(move || wake.send(()))
        {
            self.node.spawner.stdin = Some(stdin);
        }
        if !start.own_workers().is_empty() {
            self.stdin.rewind();
        }
        for &Assignment { rank, attempt, listens_on, ref env } in start.own_workers() {
            let world_size = launchers::world_size(env);
            self.workers.insert(
                rank,
                WorkerProcess {
                    attempt,
                    listens_on,
                    world_size,
                    oom_kills_before,
                    ..WorkerProcess::default()
                },
            );
        }
        self.prestart.start(&self.node, start);
    }

    pub fn spawn_next(&mut self) {
        match self.prestart.spawn_next(&self.node) {
            Some((rank, Ok(pid))) => {
                let worker = self.workers.entry(rank).or_default();
                (worker.pid, worker.alive) = (Some(pid), true);
                tracing::debug!(rank, pid, "a worker has started");
                let heartbeat = self.node.spawner.scratch_file(rank, worker.attempt, HEARTBEAT_VARIABLE);
                self.sampler.watch(Watched { rank, attempt: worker.attempt, pid, heartbeat });
                self.ranks_by_pid.insert(pid, rank);
                worker.tether = self.are_movable.then(|| Tether::new(pid).ok()).flatten();
                self.prestart.hooks.iter_mut().for_each(|hook| hook.on_spawn(&self.node, rank, pid));
                self.stop_if_short_of_stdin();
                if self.ranks_by_pid.len() == 1 {
                    self.node.to_leader.send(AgentMessage::Spawned);
                }
            }
            Some((rank, Err(cause))) => {
                let failure = Some(Box::new(Failure { cause: *cause, blame: Blame::Itself }));
                self.node.to_leader.send(AgentMessage::Exited { rank, failure });
            }
            None => {}
        }
    }

    /// It is killed, since it must not save what it has made of a part of its input.
    fn stop_if_short_of_stdin(&self) {
        if self.stdin.shortage().is_some() {
            let running = self.workers.values().filter(|worker| worker.alive && worker.kill_at.is_none());
            running.filter_map(|worker| worker.pid).for_each(|pid| processes::signal(-pid, Signal::SIGKILL));
        }
    }

    /// Only the main process gets the signal at first: its data loaders must live for it to write a checkpoint.
    pub fn stop(&mut self, Stop { ranks, grace, checkpoint, is_finished }: Stop) {
        let now = Instant::now();
        self.prestart.withdraw(&ranks);
        for rank in &ranks {
            let Some(worker) = self.workers.get_mut(rank) else { continue };
            if let (true, None, Some(pid), false) =
                (worker.alive, worker.kill_at, worker.pid, grace.is_zero())
            {
                (worker.signal, worker.checkpoint) =
                    (checkpoint.unwrap_or_default(), checkpoint.filter(|_| !self.are_keeping));
                worker.checkpoint.into_iter().for_each(|signal| warn_if_unhandled(&self.node, pid, signal));
                terminate(pid, worker.signal);
            }
            worker.checkpoint.take_if(|_| grace.is_zero());
            worker.leftovers_grace = is_finished.then_some(grace);
            let mut kill_at = now + if worker.alive { grace } else { grace.min(LEFTOVER_GRACE) };
            if worker.has_succeeded && worker.kill_at.is_none() {
                (worker.leftovers, self.has_orphans) = (Some(Leftovers::new(now, grace)), true);
                kill_at += grace;
            }
            worker.kill_at = Some(worker.kill_at.map_or(kill_at, |earlier| earlier.min(kill_at)));
        }
        self.poll();
    }

    /// Call on SIGCHLD, when woken, and at the deadline.
    pub fn poll(&mut self) {
        let has_children = processes::reap(|pid, status| self.on_exit(pid, status));
        let now = Instant::now();
        self.prestart.poll(&self.node, now);
        self.stop_if_short_of_stdin();
        let stopping = || self.workers.values().filter_map(|worker| Some((worker.alive, worker.kill_at?)));
        // Reading every process of the machine is slow, so without orphans it waits for the last main process.
        if !self.has_orphans
            && stopping().any(|(alive, _)| alive)
            && stopping().all(|(_, kill_at)| now < kill_at)
        {
            self.next_sweep = stopping().map(|(_, kill_at)| kill_at).min();
        } else if stopping().next().is_some() {
            self.sweep(now, &if has_children { Table::read() } else { Table::default() });
        }
    }

    fn on_exit(&mut self, pid: i32, status: ExitStatus) {
        let Some(rank) = self.ranks_by_pid.remove(&pid) else {
            return self.prestart.hooks.iter_mut().for_each(|hook| hook.on_exit(&self.node, pid, status));
        };
        let mut ending = Ending { status, traceback: None };
        self.prestart.hooks.iter_mut().for_each(|hook| hook.on_worker_exit(&self.node, rank, &mut ending));
        let Ending { status, traceback } = ending;
        let Some(worker) = self.workers.get_mut(&rank) else { return };
        tracing::debug!(rank, pid, %status, "a worker has ended");
        worker.alive = false;
        if let Some(grace) = worker.leftovers_grace.take() {
            let now = Instant::now();
            (worker.leftovers, self.has_orphans) = (Some(Leftovers::new(now, grace)), true);
            worker.kill_at = Some(now + grace + grace.min(LEFTOVER_GRACE));
        }
        if worker.kill_at.is_some() {
            // The main process may have been a shell, with the real program below it.
            self.has_orphans |= processes::group_exists(pid);
            if let Some(signal) = worker.checkpoint.take_if(|_| !self.has_orphans || status.code().is_some())
            {
                let to_leader = self.node.to_leader.clone();
                self.node.log_forwarder.queue(move |pipes| {
                    let message = postmortem::failed_checkpoint(rank, signal, status, &pipes.drain(rank));
                    message.into_iter().for_each(|message| to_leader.send(AgentMessage::Warning { message }));
                });
            }
            return;
        }
        if let Some(message) = self.stdin.shortage() {
            let failure = Some(Box::new(Failure {
                cause: Cause::new(CauseKind::Stdin, message),
                blame: Blame::Itself,
            }));
            return self.node.to_leader.send(AgentMessage::Exited { rank, failure });
        }
        worker.has_succeeded = status.success();
        let (to_leader, listened_on, world_size) =
            (self.node.to_leader.clone(), worker.listens_on, worker.world_size);
        let out_of_memory = !status.success() && memory::oom_kills() > worker.oom_kills_before;
        let error_file = self.node.spawner.scratch_file(rank, worker.attempt, ERROR_FILE_VARIABLE);
        self.node.log_forwarder.queue(move |pipes| {
            let printed = postmortem::with_traceback(pipes.drain(rank), traceback);
            let hint = world_size.and_then(|size| launchers::hint(&String::from_utf8_lossy(&printed), size));
            let recorded = error_file.filter(|_| status.code().is_some_and(|code| code != 0));
            let stderr = &recorded.and_then(|file| postmortem::recorded_traceback(&file)).unwrap_or(printed);
            let mut failure = postmortem::examine(&Death { status, stderr, out_of_memory, listened_on });
            if let Some((failure, hint)) = failure.as_mut().zip(hint).filter(|_| status.code() == Some(1)) {
                failure.cause.message = format!("{}; {hint}", failure.cause.message.trim_end_matches('.'));
            }
            to_leader.send(AgentMessage::Exited { rank, failure: failure.map(Box::new) });
        });
    }

    fn sweep(&mut self, now: Instant, table: &Table) {
        let mut families: HashMap<Option<u32>, Vec<&Stat>> = HashMap::new();
        for child in table.children(processes::own_pid()).iter().filter(|child| !self.is_shared(child)) {
            families.entry(self.owner(child)).or_default().extend(table.family(child));
        }
        // A process of unknown origin is spared while it may belong to a worker that goes on.
        if self.workers.values().all(|worker| worker.kill_at.is_some())
            && let Some((last, _)) = self.workers.iter().max_by_key(|(_, worker)| worker.kill_at)
            && let Some(strays) = families.remove(&None)
        {
            families.entry(Some(*last)).or_default().extend(strays);
        }

        let (mut cleared, mut notes) = (Vec::new(), Vec::new());
        self.workers.retain(|rank, worker| {
            let Some(kill_at) = worker.kill_at else { return true };
            let family = families.remove(&Some(*rank)).unwrap_or_default();
            if family.is_empty() && !worker.alive {
                cleared.push(*rank);
                return false;
            }
            if let Some(leftovers) = &mut worker.leftovers {
                match leftovers.judge(now, *rank, worker.pid.unwrap_or(0), &family, now >= kill_at) {
                    LeftoverAction::Wait(note) => {
                        notes.extend(note);
                        return true;
                    }
                    LeftoverAction::Idle(note) => notes.extend(note),
                    LeftoverAction::CutShort(message) => self.node.to_leader.send(AgentMessage::Warning { message }),
                }
                (worker.leftovers, worker.kill_at) = (None, Some(kill_at.min(now + LEFTOVER_GRACE)));
            }
            if now >= kill_at + DEATH_WAIT {
                let stuck = family.iter().find(|process| process.state != 'Z').or(family.first());
                let process =
                    stuck.map_or_else(|| "a process".to_owned(), |process| processes::describe(process));
                self.node.to_leader.send(AgentMessage::Stuck { process: format!("{process} of rank {rank}") });
                return false;
            }
            if now >= kill_at {
                if let Some(signal) = worker.checkpoint.take() {
                    let message = format!(
                        "rank {rank} had not exited when its grace after SIG{signal} ended, and was killed; if it was \
                         still writing its checkpoint, raise --grace"
                    );
                    self.node.to_leader.send(AgentMessage::Warning { message });
                }
                let main = worker.pid.filter(|_| worker.alive);
                family
                    .iter()
                    .map(|process| process.pid)
                    .chain(main)
                    .for_each(|pid| processes::signal(pid, Signal::SIGKILL));
            } else if !worker.alive {
                for orphan in next_to_warn(&family) {
                    if worker.warned.insert(orphan) {
                        // Later ones are the helpers of a program that has exited.
                        let signal = worker.checkpoint.filter(|_| worker.warned.len() == 1);
                        signal.into_iter().for_each(|signal| warn_if_unhandled(&self.node, orphan, signal));
                        terminate(orphan, worker.signal);
                    }
                }
            }
            true
        });
        self.next_sweep =
            self.workers.values().any(|worker| worker.kill_at.is_some()).then_some(now + SWEEP_INTERVAL);

        self.has_orphans = self.workers.values().any(|worker| worker.kill_at.is_some() && !worker.alive);

        // A node's workers mostly leave the same.
        if let Some(note) = notes.into_iter().next() {
            self.node.log_forwarder.queue(move |pipes| pipes.sink.event(&EventKind::note(note).now()));
        }
        if !cleared.is_empty() {
            self.prestart.hooks.iter_mut().for_each(|hook| hook.on_cleared(&self.node, &cleared));
            let to_leader = self.node.to_leader.clone();
            self.node.log_forwarder.queue(move |pipes| {
                cleared.iter().for_each(|rank| pipes.remove(*rank));
                let shortfalls = pipes.settle();
                if !shortfalls.is_empty() {
                    to_leader.send(AgentMessage::Shortfalls(shortfalls));
                }
                to_leader.send(AgentMessage::Cleared { ranks: cleared });
            });
        }
    }

    /// The worker that one of the agent's children is, or was orphaned by.
    fn owner(&self, child: &Stat) -> Option<u32> {
        let by_session =
            self.workers.iter().find(|(_, worker)| worker.pid == Some(child.session)).map(|(rank, _)| *rank);
        let by_variable = || processes::variable_of(child.pid, "RUNYARD_RANK")?.parse().ok();
        by_session.or_else(by_variable).filter(|rank| self.workers.contains_key(rank))
    }
}

/// A process gets the signal once its parent has gone, and whatever pipes into it: a program below a shell still needs
/// its data loaders, and the `tee` behind it, to write a checkpoint.
fn next_to_warn(family: &[&Stat]) -> Vec<i32> {
    let orphans: Vec<i32> = family
        .iter()
        .filter(|process| process.ppid == processes::own_pid())
        .map(|process| process.pid)
        .collect();
    let pipe = |pid: i32, fd: u8| {
        std::fs::read_link(format!("/proc/{pid}/fd/{fd}"))
            .ok()
            .filter(|file| file.to_string_lossy().starts_with("pipe:"))
    };
    let fed: HashSet<_> = orphans.iter().filter_map(|orphan| pipe(*orphan, 1)).collect();
    orphans.into_iter().filter(|orphan| pipe(*orphan, 0).is_none_or(|input| !fed.contains(&input))).collect()
}

/// Call before the signal for a checkpoint is sent. A shell, or what it pipes into, has no state to save.
fn warn_if_unhandled(node: &Node, pid: i32, signal: job::Signal) {
    let Some(process) = processes::stat(pid).filter(|process| process.state != 'Z') else { return };
    let is_fatal = ((process.sigcatch | process.sigignore) >> (signal.number() - 1)) & 1 == 0;
    let is_main = process.session == pid;
    let is_program = if is_main { !process.comm.ends_with("sh") } else { process.comm.starts_with("python") };
    if is_fatal && is_program {
        // It names no rank, so that all nodes' messages are the same one.
        let message = format!(
            "SIG{signal} killed a worker that has no handler for it, so that worker saved no checkpoint before it was stopped"
        );
        node.to_leader.send(AgentMessage::Warning { message });
    }
}

/// A stopped process would not act on the signal.
fn terminate(pid: i32, signal: job::Signal) {
    processes::signal(pid, Signal::try_from(signal.number()).unwrap_or(Signal::SIGTERM));
    processes::signal(pid, Signal::SIGCONT);
}
