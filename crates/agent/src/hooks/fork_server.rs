//! Keeps a Python that has done the slow imports, and has it fork the workers. `python/startup` holds its side.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::CpuSet;
use nix::sys::signal::Signal;
use nix::sys::socket::{
    AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, recv, sendmsg, setsockopt, socketpair,
    sockopt,
};
use nix::sys::time::TimeVal;
use procfs::process::{Process, Stat};
use runyard_core::job::Env;
use runyard_core::stacks::Condition;
use runyard_core::terminal::Terminals;
use runyard_host::{memory, processes};
use runyard_proto::control::{AgentMessage, Assignment, StartKind};
use serde::Deserialize;
use serde_json::json;

use super::hook::{Hook, NewWorker, Node, StartOrder};
use super::setup::SHARED;
use crate::output::channel;
use crate::worker::spawn::{ProcessSpec, Spawned};

/// The main loop waits for a fork, which takes milliseconds.
const FORK_SECONDS: i64 = 4;
/// Flags of Python that take no value and leave `sitecustomize` alone.
const PLAIN_FLAGS: [&str; 6] = ["-u", "-O", "-OO", "-B", "-s", "-q"];
/// The rest is for a parent that nobody has asked for. Workers tell it what they import, in the folder that this names.
pub(super) const HISTORY_VARIABLE: &str = "RUNYARD_IMPORTS";
const LOOK: Duration = Duration::from_secs(1);
const QUIET_READS: u64 = 10;
const BUSY_LOOKS: u32 = 5;
/// A training may read its data without a pause.
const MOST_LOOKS: u32 = 20;
/// Free bytes. It takes about 300 MB with torch, and must never be why a worker runs out.
const MEMORY_TO_START: u64 = 2 << 30;
const MEMORY_TO_STAY: u64 = 1 << 30;
const MEMORY_LOOK: Duration = Duration::from_secs(3);

struct Parent {
    /// Also its session and process group.
    pid: i32,
    socket: Arc<OwnedFd>,
    verdict: Arc<OnceLock<Verdict>>,
    /// What it was started with.
    env: Env,
    _output: [Option<OwnedFd>; 2],
}

impl Drop for Parent {
    fn drop(&mut self) {
        processes::signal(-self.pid, Signal::SIGKILL);
    }
}

/// What the parent says once it has done the imports.
#[derive(Deserialize)]
struct Verdict {
    is_ready: bool,
    /// Modules that it has left out, each with the reason.
    refused: Vec<(String, String)>,
}

/// A parent that has yet to start.
struct Launch {
    command: Command,
    socket: OwnedFd,
    env: Env,
}

#[derive(Default)]
pub(super) struct ForkServer {
    /// With none, the parent chooses them, no worker waits for it, and nothing is said.
    modules: Vec<String>,
    parent: Option<Parent>,
    /// It waits for the workers to finish their own imports.
    postponed: Option<(Launch, Imports)>,
    next_look: Option<Instant>,
    has_told: bool,
    is_given_up: bool,
}

impl Hook for ForkServer {
    /// Has a parent ready for the workers of this order, or of the next.
    fn prepare(&mut self, node: &Node, StartOrder { start, .. }: &StartOrder, spec: &mut ProcessSpec) {
        if matches!(start.kind, StartKind::Check { .. }) {
            return;
        }
        self.postponed = None;
        // Libraries count the CPUs as they load, and a fork is bound only after that.
        let is_wanted = !start.preload.is_empty() || (start.auto_preload && start.numa_binding.is_none());
        let Some(words) =
            spec.arguments().filter(|_| (is_wanted && !self.is_given_up) || self.parent.is_some())
        else {
            return;
        };
        let arguments = Vec::from_iter(words.iter().map(|word| word.to_string_lossy().into_owned()));
        let history = node.spawner.scratch.as_ref().map(|scratch| scratch.join("imports"));
        if let Some(history) = history.filter(|_| start.preload.is_empty() && is_plain_python(&arguments)) {
            // Without the folder the parent ends, and restarts are cold.
            let _ = std::fs::create_dir(&history);
            spec.env.insert(HISTORY_VARIABLE.into(), history.to_string_lossy().into_owned());
        }
        self.parent.take_if(|parent| parent.env != spec.env);
        if self.parent.is_some() || !is_wanted {
            return;
        }
        self.modules.clone_from(&start.preload);
        if start.bootstrap.is_some() {
            return self.give_up(node, "the runtime has them meet before their program starts");
        }
        if !is_plain_python(&arguments) {
            return self.give_up(node, "the command is not a .py file, -m MODULE, or `python` with either");
        }
        match self.plan_launch(node, &arguments, spec, &start.workers) {
            Ok(launch) if self.is_automatic() => {
                tracing::debug!("will preload once the workers have done their imports");
                (self.postponed, self.next_look) =
                    (Some((launch, Imports::default())), Some(Instant::now() + LOOK));
            }
            Ok(launch) => self.start(node, launch),
            Err(error) => self.give_up(node, &error.to_string()),
        }
    }

    fn holds_workers(&self) -> Option<Condition> {
        let parent = self.parent.as_ref().filter(|_| !self.is_automatic());
        parent.filter(|parent| parent.verdict.get().is_none()).map(|_| Condition::Preloading)
    }

    fn before_spawn(&mut self, node: &Node, spec: &ProcessSpec, worker: &mut NewWorker) {
        self.hear_verdict(node);
        let Some(parent) = self.parent.as_ref().filter(|_| self.has_told) else { return };
        let cpus = spec.cpus.get(&worker.assignment.rank).copied();
        let forked = fork(parent, &node.spawner.variables(spec, &worker.assignment), cpus, spec.terminals);
        worker.process = forked.inspect_err(|error| self.give_up(node, &error.to_string())).ok();
    }

    fn on_spawn(&mut self, _: &Node, _: u32, pid: i32) {
        self.postponed.iter_mut().for_each(|(_, imports)| imports.workers.push(pid));
    }

    /// One that was ready is started again for the next attempt.
    fn on_exit(&mut self, _: &Node, pid: i32, _: ExitStatus) {
        self.parent.take_if(|parent| parent.pid == pid && parent.verdict.get().is_some_and(|it| it.is_ready));
    }

    fn owns(&self, child: &Stat) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.pid == child.session)
    }

    fn deadline(&self) -> Option<Instant> {
        self.next_look.filter(|_| self.postponed.is_some() || self.parent.is_some())
    }

    fn on_deadline(&mut self, node: &Node) {
        let is_settled = self.postponed.is_none() && self.has_told;
        self.next_look = Some(Instant::now() + if is_settled { MEMORY_LOOK } else { LOOK });
        if let Some((launch, _)) = self.postponed.take_if(|(_, imports)| imports.are_over())
            && memory::available() >= MEMORY_TO_START
        {
            self.start(node, launch);
        }
        self.hear_verdict(node);
        if self.parent.is_some() && memory::available() < MEMORY_TO_STAY {
            self.give_up(node, "memory is short");
        }
    }
}

impl ForkServer {
    fn is_automatic(&self) -> bool {
        self.modules.is_empty()
    }

    fn plan_launch(
        &self,
        Node { spawner, .. }: &Node,
        arguments: &[String],
        spec: &ProcessSpec,
        workers: &[Assignment],
    ) -> io::Result<Launch> {
        let (ours, theirs) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        let (shared, own): (Env, Env) = spawner
            .variables(spec, &workers[0])
            .into_iter()
            .partition(|(name, _)| SHARED.contains(&name.as_str()));
        let variables: Vec<&str> =
            own.keys().map(String::as_str).chain([runyard_core::runtime::METRICS_VARIABLE]).collect();
        let orders = json!({
            "socket": theirs.as_raw_fd(), "modules": self.modules,
            "python": arguments[0], "arguments": arguments[1..],
            "variables": variables, "workers": workers.len(),
        });
        let begin = ["-c", "import _runyard_preload; _runyard_preload.begin()", &orders.to_string()];
        let mut command = spec.command(Some(&begin)).map_err(|cause| io::Error::other(cause.message))?;
        // A variable of an enclosing run must not pass for this worker's while modules are imported.
        variables.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(shared).stdin(spawner.stdin(spec)).stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: the closure makes one system call, which neither allocates nor locks.
        unsafe {
            command.pre_exec(move || Ok(fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?))
        };
        Ok(Launch { command, socket: ours, env: spec.env.clone() })
    }

    fn start(&mut self, node: &Node, Launch { mut command, socket, env }: Launch) {
        let started = command.spawn().map(Spawned::from).and_then(|Spawned { pid, output }| {
            tracing::debug!(pid, "preloading");
            let parent =
                Parent { pid, socket: Arc::new(socket), verdict: Arc::default(), env, _output: output };
            let (socket, verdict, wake) = (parent.socket.clone(), parent.verdict.clone(), node.wake.clone());
            std::thread::Builder::new().name("fork-server".into()).spawn(move || {
                let said = receive(&socket).ok().and_then(|text| serde_json::from_str(&text).ok());
                let _ = verdict.set(said.unwrap_or(Verdict { is_ready: false, refused: Vec::new() }));
                wake.send(());
            })?;
            Ok(parent)
        });
        self.parent = started.inspect_err(|error| self.give_up(node, &error.to_string())).ok();
        self.has_told = false;
    }

    fn hear_verdict(&mut self, node: &Node) {
        let verdict = self.parent.as_ref().filter(|_| !self.has_told).map(|parent| parent.verdict.clone());
        let Some(Verdict { is_ready, refused }) = verdict.as_deref().and_then(OnceLock::get) else { return };
        self.has_told = true;
        // A reason may quote an exception.
        let left_out = Vec::from_iter(refused.iter().map(|(module, _)| module));
        tracing::debug!(is_ready, ?left_out, "preloading is over");
        if !is_ready {
            let reasons = Vec::from_iter(refused.iter().map(|(_, reason)| reason.as_str())).join("; ");
            let reason = if refused.is_empty() { "the Python that imports it has ended" } else { &reasons };
            return self.give_up(node, if self.is_automatic() { "nothing can be preloaded" } else { reason });
        }
        for (module, reason) in refused.iter().filter(|_| !self.is_automatic()) {
            node.to_leader
                .send(AgentMessage::Notice { message: format!("{module} is not preloaded: {reason}") });
        }
    }

    fn give_up(&mut self, node: &Node, reason: &str) {
        (self.parent, self.is_given_up) = (None, true);
        if self.is_automatic() {
            return tracing::debug!(reason, "restarts will be cold");
        }
        let message =
            format!("workers start cold, with {} not preloaded: {reason}", self.modules.join(" and "));
        node.to_leader.send(AgentMessage::Notice { message });
    }
}

/// Tells when workers have done their imports, which read hundreds of files a second.
#[derive(Default)]
struct Imports {
    workers: Vec<i32>,
    reads: u64,
    looks: u32,
    quiet_looks: u32,
}

impl Imports {
    fn are_over(&mut self) -> bool {
        let reads = |pid: &i32| Some(Process::new(*pid).ok()?.io().ok()?.syscr);
        let now = self.workers.iter().filter_map(reads).max().unwrap_or(0);
        self.looks += 1;
        let is_quiet = std::mem::replace(&mut self.reads, now) + QUIET_READS > now;
        self.quiet_looks = if is_quiet { self.quiet_looks + 1 } else { 0 };
        // Loading a large library keeps a process busy for seconds, with no reads.
        let is_busy = |pid: &i32| Process::new(*pid).and_then(|it| it.stat()).is_ok_and(|it| it.state != 'S');
        let needed = if self.workers.iter().any(is_busy) { BUSY_LOOKS } else { 1 };
        self.quiet_looks >= needed || self.looks >= MOST_LOOKS
    }
}

/// The worker binds itself to `cpus`, since its program may have begun by the time that its id arrives.
fn fork(parent: &Parent, variables: &Env, cpus: Option<CpuSet>, terminals: Terminals) -> io::Result<Spawned> {
    let cpus =
        cpus.map(|set| Vec::from_iter((0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true))));
    let (output, [their_stdout, their_stderr]) = channel::open(terminals)?;
    let (request, streams) = (
        serde_json::to_vec(&json!({"variables": variables, "cpus": cpus}))?,
        [their_stdout.as_raw_fd(), their_stderr.as_raw_fd()],
    );
    let rights = [ControlMessage::ScmRights(&streams)];
    setsockopt(&parent.socket, sockopt::ReceiveTimeout, &TimeVal::new(FORK_SECONDS, 0))?;
    sendmsg::<()>(
        parent.socket.as_raw_fd(),
        &[IoSlice::new(&request)],
        &rights,
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    let pid = receive(&parent.socket)?.parse().map_err(io::Error::other)?;
    Ok(Spawned { pid, output })
}

fn receive(socket: &OwnedFd) -> io::Result<String> {
    let mut message = vec![0; 1 << 16];
    loop {
        match recv(socket.as_raw_fd(), &mut message, MsgFlags::empty()) {
            Ok(0) => return Err(io::Error::other("the Python that imported it has ended")),
            Ok(count) => return Ok(String::from_utf8_lossy(&message[..count]).into_owned()),
            Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// With another flag, such as -I, Python might skip the preloading and run the program there and then.
fn is_plain_python(arguments: &[String]) -> bool {
    let name = arguments[0].rsplit('/').next().unwrap_or_default();
    let program = arguments[1..].iter().find(|word| !PLAIN_FLAGS.contains(&word.as_str()));
    name.strip_prefix("python").is_some_and(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'))
        && program.is_some_and(|word| !word.starts_with('-') || word == "-m" || word == "-c")
}
