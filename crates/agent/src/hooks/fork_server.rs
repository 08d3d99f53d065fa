//! Keeps a Python that has done the slow imports, and has it fork the workers. `python/startup` holds its side.

use std::io::{self, IoSlice, PipeReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::CpuSet;
use nix::sys::signal::Signal;
use nix::sys::socket::{
    AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, recv, sendmsg, setsockopt, socketpair,
    sockopt,
};
use nix::sys::time::TimeVal;
use procfs::process::Stat;
use runyard_core::job::Env;
use runyard_core::stacks::Condition;
use runyard_host::processes;
use runyard_proto::control::{AgentMessage, Assignment, StartKind};
use serde_json::json;

use super::hook::{Hook, NewWorker, Node, StartOrder};
use super::setup::SHARED;
use crate::worker::spawn::{ProcessSpec, Spawned};

/// The main loop waits for a fork, which takes milliseconds.
const FORK_SECONDS: i64 = 5;
/// Flags of Python that take no value and leave `sitecustomize` alone.
const PLAIN_FLAGS: [&str; 6] = ["-u", "-O", "-OO", "-B", "-s", "-q"];
const READY: &str = "ready";

struct Parent {
    /// Also its session and process group.
    pid: i32,
    socket: Arc<OwnedFd>,
    /// [`READY`], or why workers must start cold.
    verdict: Arc<OnceLock<String>>,
    /// What it was started with.
    env: Env,
    _output: [Option<OwnedFd>; 2],
}

impl Drop for Parent {
    fn drop(&mut self) {
        processes::signal(-self.pid, Signal::SIGKILL);
    }
}

#[derive(Default)]
pub(super) struct ForkServer {
    modules: Vec<String>,
    parent: Option<Parent>,
    is_given_up: bool,
}

impl Hook for ForkServer {
    /// Has a parent ready for the workers of this order.
    fn prepare(&mut self, node: &Node, StartOrder { start, .. }: &StartOrder, spec: &mut ProcessSpec) {
        let is_wanted = !start.preload.is_empty() && !matches!(start.kind, StartKind::Check { .. });
        let is_current = self.parent.as_ref().is_some_and(|parent| parent.env == spec.env);
        let Some(arguments) = spec.arguments().filter(|_| is_wanted && !self.is_given_up && !is_current)
        else {
            return;
        };
        self.modules.clone_from(&start.preload);
        let arguments: Vec<String> =
            arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        if start.bootstrap.is_some() {
            return self.give_up(node, "the runtime has them meet before their program starts");
        }
        if !is_plain_python(&arguments) {
            return self.give_up(node, "the command is not a .py file, -m MODULE, or `python` with either");
        }
        match self.start(node, &arguments[1..], spec, &start.workers) {
            Ok(parent) => self.parent = Some(parent),
            Err(error) => self.give_up(node, &error.to_string()),
        }
    }

    fn holds_workers(&self) -> Option<Condition> {
        self.parent.as_ref().filter(|parent| parent.verdict.get().is_none()).map(|_| Condition::Preloading)
    }

    fn before_spawn(&mut self, node: &Node, spec: &ProcessSpec, worker: &mut NewWorker) {
        let Some(parent) = &self.parent else { return };
        let Some(verdict) = parent.verdict.get().cloned() else { return };
        let forked = if verdict == READY {
            let cpus = spec.cpus.get(&worker.assignment.rank).copied();
            fork(parent, &node.spawner.variables(spec, &worker.assignment), cpus)
        } else {
            Err(io::Error::other(verdict))
        };
        worker.process = forked.inspect_err(|error| self.give_up(node, &error.to_string())).ok();
    }

    /// One that was ready is started again for the next attempt.
    fn on_exit(&mut self, _: &Node, pid: i32, _: ExitStatus) {
        self.parent.take_if(|parent| {
            parent.pid == pid && parent.verdict.get().is_some_and(|verdict| verdict == READY)
        });
    }

    fn owns(&self, child: &Stat) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.pid == child.session)
    }
}

impl ForkServer {
    fn start(
        &self,
        Node { spawner, wake, .. }: &Node,
        arguments: &[String],
        spec: &ProcessSpec,
        workers: &[Assignment],
    ) -> io::Result<Parent> {
        let (ours, theirs) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        let (shared, own): (Env, Env) = spawner
            .variables(spec, &workers[0])
            .into_iter()
            .partition(|(name, _)| SHARED.contains(&name.as_str()));
        let variables: Vec<&str> =
            own.keys().map(String::as_str).chain([runyard_core::runtime::METRICS_VARIABLE]).collect();
        let orders = json!({
            "socket": theirs.as_raw_fd(), "modules": self.modules, "companions": true,
            "arguments": arguments, "variables": variables, "workers": workers.len(),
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
        let Spawned { pid, output } = command.spawn()?.into();
        drop(command);

        let parent = Parent {
            pid,
            socket: Arc::new(ours),
            verdict: Arc::default(),
            env: spec.env.clone(),
            _output: output,
        };
        let (socket, verdict, wake) = (parent.socket.clone(), parent.verdict.clone(), wake.clone());
        std::thread::Builder::new().name("fork-server".into()).spawn(move || {
            let _ = verdict
                .set(receive(&socket).unwrap_or_else(|_| "the Python that imports it has ended".to_owned()));
            wake.send(());
        })?;
        Ok(parent)
    }

    fn give_up(&mut self, node: &Node, reason: &str) {
        (self.parent, self.is_given_up) = (None, true);
        let message =
            format!("workers start cold, with {} not preloaded: {reason}", self.modules.join(" and "));
        node.to_leader.send(AgentMessage::Notice { message });
    }
}

/// The worker binds itself to `cpus`, since its program may have begun by the time that its id arrives.
fn fork(parent: &Parent, variables: &Env, cpus: Option<CpuSet>) -> io::Result<Spawned> {
    let cpus =
        cpus.map(|set| Vec::from_iter((0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true))));
    let ((stdout, their_stdout), (stderr, their_stderr)) = (io::pipe()?, io::pipe()?);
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
    Ok(Spawned { pid, output: [stdout, stderr].map(|end: PipeReader| Some(end.into())) })
}

fn receive(socket: &OwnedFd) -> io::Result<String> {
    let mut message = [0; 1_024];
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
