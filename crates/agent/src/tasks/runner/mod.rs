//! A node's one worker in a job of tasks: a small process that starts those which the leader assigns.
//!
//! As a worker it has the setup lines' variables, its output goes to the record, and its agent ends all that it has
//! started. Being small, it starts a command faster than an agent could.

mod commands;
mod exec;
mod exit_debounce;
mod memory;
mod output;
mod process_spec;
mod pythons;

use std::fs::File;
use std::io;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use runyard_core::cause::exit;
use runyard_core::job::Procs;
use runyard_core::secret::Secret;
use runyard_host::gpus::Gpus;
use runyard_host::processes;
use runyard_proto::control::RunnerConfig;
use runyard_tasks::protocol::{AttemptResult, Ended, FromRunner, TaskAssignment, ToRunner};
use runyard_tasks::{Admission, Capacity, Grant, WHOLE};

use runyard_wire::{Link, Purpose, connect_tcp};
use socket2::{SockRef, TcpKeepalive};

use tokio::sync::mpsc;
use tokio::time::Instant;

use self::commands::Commands;
use self::exit_debounce::ExitDebounce;
use self::pythons::{LocalStore, Pythons};
use super::handover::Handover;
use super::{Alarm, RunnerHello};

/// How long a report may wait for others, while the queue has enough to go on with.
const GATHER: Duration = Duration::from_millis(10);
const KEEPALIVE: Duration = Duration::from_secs(60);
/// Descriptors for the runner's own use, beside those that it starts with.
const SPARE_FILES: u64 = 16;
/// Each of them means that tasks are to stop, and is passed on to them.
const STOPS: [Signal; 5] =
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2];

/// Returns the status to exit with. The process must have one thread, which blocks the signals that it waits for.
pub fn run() -> io::Result<u8> {
    let signals = SigSet::from_iter(STOPS.into_iter().chain([Signal::SIGCHLD]));
    signals.thread_block()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let handover = serde_json::from_reader(io::stdin().lock())?;
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(handover, signals))
}

async fn serve(
    Handover { runner_config: config, secret, values_dir, port, are_signalled }: Handover,
    signals: SignalFd,
) -> io::Result<u8> {
    let secret = &Secret::new(&secret)?;
    let gpus = Gpus::discover(|name| runyard_host::variable(&[], name));
    let capacity = capacity(&config, &gpus);
    let hello = RunnerHello { node: config.node, attempt: config.attempt, capacity };
    let connecting = async {
        let stream = connect_tcp(config.leader).await?;
        // Long tasks leave it idle for longer than a firewall remembers it.
        SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
        let own = (stream.local_addr()?.ip().to_canonical(), port).into();
        let mut link = Link::connect(stream, secret, Purpose::Tasks).await?;
        link.sender.send(&hello).await.map(|()| (link, own))
    };
    let (Link { mut receiver, mut sender }, own) = connecting.await.map_err(|error| {
        io::Error::other(format!("cannot reach the leader at {}: {error}", config.leader))
    })?;
    let (inbound, mut batches) = mpsc::unbounded_channel::<Vec<ToRunner>>();
    tokio::spawn(async move {
        while receiver.receive_packed().await.is_ok_and(|batch| inbound.send(batch).is_ok()) {}
    });

    let (signalled, mut alarm) = (output::watch(&signals)?, Alarm::new());
    let store = LocalStore {
        folder: values_dir,
        own,
        leader: config.leader,
        secret: secret.clone(),
        turns: Default::default(),
    };
    let (takes_calls, (answer, mut answers)) = (config.tasks.takes_calls, mpsc::unbounded_channel());
    let mut runner = Runner {
        admission: Admission::new(capacity),
        commands: Commands::new(config, gpus, capacity.memory)?,
        debounce: ExitDebounce::new(are_signalled),
        reports: Vec::new(),
        send_at: None,
        is_stopping: false,
    };
    if takes_calls {
        let usual = Grant { cpus: capacity.usual_cpus, ..Grant::default() };
        let most_idle = (2 * capacity.cpus.div_ceil(WHOLE).max(1)).min(room_for_files(true)) as usize;
        runner.commands.serve_calls(Pythons::new(store, most_idle, answer), &usual);
    }
    loop {
        let deadline = [runner.send_at, runner.commands.deadline(), runner.debounce.deadline()]
            .into_iter()
            .flatten()
            .min();
        tokio::select! {
            biased;
            ready = signalled.readable() => {
                ready?.clear_ready();
                runner.on_signals(&signals)?;
            }
            batch = batches.recv() => match batch {
                Some(batch) => batch.into_iter().for_each(|order| runner.obey(order)),
                // The agent knows better why, and ends the tasks.
                None => return Ok(exit::BROKEN),
            },
            Some(answer) = answers.recv(), if takes_calls => runner.commands.on_answer(answer),
            () = alarm.at(deadline) => runner.commands.poll(),
            read = runner.commands.output.read() => read?,
        }
        runner.advance();
        let is_done = runner.is_stopping && runner.commands.is_empty();
        if runner.send_at.take_if(|time| is_done || Instant::now() >= *time).is_some() {
            let payload = |report: &FromRunner| {
                if let FromRunner::Ended(ended) = report { ended.payload.len() } else { 0 }
            };
            if sender.send_batch(&runner.reports, payload).await.is_err() {
                return Ok(exit::BROKEN);
            }
            runner.reports.clear();
        }
        if is_done {
            return Ok(0);
        }
    }
}

/// What the job asked for is taken at its word. For the rest, the node has what this process may use.
fn capacity(RunnerConfig { resources, tasks, .. }: &RunnerConfig, gpus: &Gpus) -> Capacity {
    let cpus = resources.cpus.map_or(runyard_host::cpus() * WHOLE, |cpus| cpus.thousandths());
    let gpus = (gpus.devices.len() as u32).min(resources.gpus.map_or(u32::MAX, |gpus| gpus.rounded_up()));
    let slots = tasks.slots.map(|slots| match slots {
        Procs::Count(count) => count,
        Procs::Gpu | Procs::Auto if gpus > 0 => gpus,
        _ => cpus.div_ceil(WHOLE),
    });
    Capacity {
        cpus,
        gpus,
        memory: resources.memory.map_or_else(runyard_host::memory::limit, |memory| memory.0),
        slots: slots.unwrap_or(runyard_core::limits::WORKERS_PER_NODE).min(room_for_files(tasks.takes_calls)),
        // As many tasks as were asked for run at once, unless they ask for CPUs themselves.
        usual_cpus: (cpus / slots.unwrap_or(1)).min(WHOLE),
    }
}

/// How many tasks the limit on open files lets run at once. The others wait.
fn room_for_files(takes_calls: bool) -> u32 {
    // Both ends of two pipes. A call also has a socket, may fetch a value into a file, and may leave an idle Python.
    let each = if takes_calls { 12 } else { 4 };
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
    (limit.saturating_sub(open + SPARE_FILES) / each).clamp(1, u32::MAX.into()) as u32
}

struct Runner {
    admission: Admission<TaskAssignment>,
    commands: Commands,
    debounce: ExitDebounce,
    reports: Vec<FromRunner>,
    send_at: Option<Instant>,
    is_stopping: bool,
}

impl Runner {
    fn obey(&mut self, order: ToRunner) {
        match order {
            ToRunner::Assign(assignment) => self.admission.push(assignment.task, assignment.need, assignment),
            ToRunner::Recall(task) => {
                let answer = self
                    .admission
                    .recall(task)
                    .map_or(FromRunner::Kept(task), |_| FromRunner::Returned(task));
                self.report(answer);
            }
            ToRunner::Kill(task) if self.admission.recall(task).is_some() => {
                let (verdict, took) = (AttemptResult::Interrupted, Duration::ZERO);
                self.report(FromRunner::Ended(Ended { task, verdict, took, payload: Vec::new() }));
            }
            ToRunner::Kill(task) => self.commands.kill(task),
        }
    }

    /// A signal to stop is heard before the ends of tasks that it has reached too.
    fn on_signals(&mut self, signals: &SignalFd) -> io::Result<()> {
        while let Some(received) = signals.read_signal()? {
            let signal = Signal::try_from(received.ssi_signo as i32)?;
            if signal != Signal::SIGCHLD && !std::mem::replace(&mut self.is_stopping, true) {
                self.commands.stop_all(signal);
                self.debounce.revoke();
            }
        }
        processes::reap(|pid, status| self.commands.on_exit(pid, status));
        if self.is_stopping {
            self.commands.poll();
        }
        Ok(())
    }

    /// Reports the tasks that have ended, and starts those that then fit.
    fn advance(&mut self) {
        loop {
            if let Some(ended) = self.commands.next_ended() {
                self.admission.release(ended.task);
                self.debounce.hold(ended, Instant::now());
            } else if !self.is_stopping
                && let Some((_, grant, assignment)) = self.admission.admit()
            {
                self.commands.start(assignment, &grant);
            } else {
                break;
            }
        }
        while let Some(ended) = self.debounce.next_due(Instant::now()) {
            self.report(FromRunner::Ended(ended));
        }
        // A task's output is in the record before its end is.
        self.commands.output.flush();
        if self.reports.len() >= self.admission.queued().len().max(1) {
            self.send_at = Some(Instant::now());
        }
    }

    fn report(&mut self, report: FromRunner) {
        let can_wait = matches!(report, FromRunner::Ended(Ended { verdict: AttemptResult::Succeeded, .. }));
        let now = Instant::now();
        self.send_at = Some(if can_wait { self.send_at.unwrap_or(now + GATHER) } else { now });
        self.reports.push(report);
    }
}
