//! Keeps a Python that has done the slow imports, and has it fork the workers. `python/startup` holds its side.

use std::io::{self, IoSlice, PipeReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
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
use runyard_gang::Input;
use runyard_host::processes;
use runyard_proto::control::{Assignment, Report, Start};
use serde_json::json;

use crate::driver::{Inbox, Message};
use crate::worker::spawn::{ProcessSpec, Spawned, Spawner};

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
pub(crate) struct ForkServer {
    modules: Vec<String>,
    parent: Option<Parent>,
    is_given_up: bool,
}

impl ForkServer {
    /// Has a parent ready for the workers of this order.
    pub fn prepare(&mut self, order: &Start, spawner: &Spawner, process_spec: &ProcessSpec, inbox: &Inbox) {
        let modules = &order.preload;
        let is_current = self.parent.as_ref().is_some_and(|parent| parent.env == *process_spec.env());
        let Some(arguments) =
            process_spec.arguments().filter(|_| !modules.is_empty() && !self.is_given_up && !is_current)
        else {
            return;
        };
        self.modules.clone_from(modules);
        let arguments: Vec<String> =
            arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        if order.meeting.is_some() {
            return self.give_up("the runtime has them meet before their program starts", inbox);
        }
        if !is_plain_python(&arguments) {
            return self.give_up("the command is not a .py file, -m MODULE, or `python` with either", inbox);
        }
        match self.start(&arguments[1..], spawner, process_spec, &order.workers, inbox) {
            Ok(parent) => self.parent = Some(parent),
            Err(error) => self.give_up(&error.to_string(), inbox),
        }
    }

    fn start(
        &self,
        arguments: &[String],
        spawner: &Spawner,
        process_spec: &ProcessSpec,
        workers: &[Assignment],
        inbox: &Inbox,
    ) -> io::Result<Parent> {
        let (ours, theirs) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        let (shared, own): (Env, Env) = spawner
            .variables(process_spec, &workers[0])
            .into_iter()
            .partition(|(name, _)| crate::hooks::setup::SHARED.contains(&name.as_str()));
        let variables: Vec<&str> =
            own.keys().map(String::as_str).chain([runyard_core::runtime::METRICS_VARIABLE]).collect();
        let orders = json!({
            "socket": theirs.as_raw_fd(), "modules": self.modules, "companions": true,
            "arguments": arguments, "variables": variables, "workers": workers.len(),
        });
        let begin = ["-c", "import _runyard_preload; _runyard_preload.begin()", &orders.to_string()];
        let mut command =
            spawner.command(process_spec, Some(&begin)).map_err(|cause| io::Error::other(cause.message))?;
        // A variable of an enclosing run must not pass for this worker's while modules are imported.
        variables.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(shared).stdin(spawner.stdin(process_spec)).stdout(Stdio::piped()).stderr(Stdio::piped());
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
            env: process_spec.env().clone(),
            _output: output,
        };
        let (socket, verdict, inbox) = (parent.socket.clone(), parent.verdict.clone(), inbox.clone());
        std::thread::Builder::new().name("preload".into()).spawn(move || {
            let _ = verdict
                .set(receive(&socket).unwrap_or_else(|_| "the Python that imports it has ended".to_owned()));
            inbox.post(Message::ChildEnded);
        })?;
        Ok(parent)
    }

    pub fn is_loading(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.verdict.get().is_none())
    }

    pub fn owns(&self, process: &Stat) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.pid == process.session)
    }

    /// Call when a child has ended. One that was ready is started again for the next attempt.
    pub fn on_exit(&mut self, pid: i32) {
        self.parent.take_if(|parent| {
            parent.pid == pid && parent.verdict.get().is_some_and(|verdict| verdict == READY)
        });
    }

    /// None if this worker is to start cold.
    pub fn fork(&mut self, variables: &Env, cpus: Option<CpuSet>, inbox: &Inbox) -> Option<Spawned> {
        let parent = self.parent.as_ref()?;
        let verdict = parent.verdict.get()?.clone();
        let forked =
            if verdict == READY { fork(parent, variables, cpus) } else { Err(io::Error::other(verdict)) };
        forked.inspect_err(|error| self.give_up(&error.to_string(), inbox)).ok()
    }

    fn give_up(&mut self, reason: &str, inbox: &Inbox) {
        (self.parent, self.is_given_up) = (None, true);
        let message =
            format!("workers start cold, with {} not preloaded: {reason}", self.modules.join(" and "));
        inbox.send(Input::Local(Report::Notice { message }));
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
