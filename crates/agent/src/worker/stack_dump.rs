//! Finds out where workers are, without harming them.
//!
//! Python's `faulthandler` writes a stack from within a signal handler. That needs neither the interpreter's lock nor
//! the right to trace, so it works in the middle of a C call and in any container.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use procfs::process::{FDTarget, Process, Stat};
use runyard_core::stacks::{self, Collective, Condition, Frame, Stack};
use runyard_gang::timing::STACKS;
use runyard_host::processes::{self, Table};
use serde::Deserialize;
use socket2::{Domain, SockAddr, Socket, Type};

/// A program that has no handler for it ignores it, and a worker has no terminal that could send it.
const SIGNAL: i32 = libc::SIGWINCH;
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// For all of a node's flight recorders and DataLoaders together, and for one recorder.
const EXTRAS_TIME: Duration = Duration::from_secs(2);
const RECORDER_TIME: Duration = Duration::from_millis(500);
const FETCHER: &str = "/torch/utils/data/_utils/fetch.py";
/// For all of a node's calls of py-spy together. One takes a second of CPU for PyTorch's symbols, and hung ranks may be
/// spinning on every core. The rest of the leader's wait is for the answer to reach it.
const SPY_TIME: Duration =
    STACKS.saturating_sub(ANSWER_TIME).saturating_sub(EXTRAS_TIME).saturating_sub(Duration::from_secs(4));
/// Those of the probe, which wraps a few of torch's functions.
const OWN_FILES: [&str; 2] = ["/startup/_runyard_", "/startup/sitecustomize.py"];
const FRAMES_KEPT: usize = 64;

pub(crate) struct DumpTarget {
    pub rank: u32,
    pub pid: i32,
    /// Where its Python writes a stack.
    pub dump: Option<PathBuf>,
}

/// One worker's process, which has been asked.
struct PendingDump {
    pid: i32,
    stack: Stack,
    path: Option<PathBuf>,
    dump: Option<File>,
    text: Vec<u8>,
}

/// It blocks. py-spy is looked for on `search_path`, if there is one.
pub(crate) fn stacks(targets: Vec<DumpTarget>, search_path: Option<String>) -> Vec<Stack> {
    let table = Table::read();
    let mut pending: Vec<PendingDump> =
        targets.into_iter().filter_map(|target| ask(&table, target)).collect();
    wait_for(&mut pending);
    let deadline = Instant::now() + EXTRAS_TIME;
    for worker in &mut pending {
        worker.stack = worker.finish();
        let Some(dump) = worker.path.as_deref().filter(|_| worker.stack.condition == Condition::Alive) else {
            continue;
        };
        worker.stack.collective = collective(dump, deadline);
        if worker.stack.wait_for_loader().is_some() {
            worker.stack.loader = loader_frames(&table, worker.pid, dump, deadline).unwrap_or_default();
        }
    }
    let mut groups = stacks::group(pending.iter().map(|worker| worker.stack.clone()));
    if let Ok(spy) = which::which_in("py-spy", search_path, "/") {
        let deadline = Instant::now() + SPY_TIME;
        for group in &mut groups {
            let first = pending.iter().find(|it| it.stack.ranks[0] == group.ranks[0]);
            first.inspect(|first| spy_on(&spy, first.pid, group, deadline));
        }
    }
    groups
}

fn wait_for(pending: &mut [PendingDump]) {
    let (deadline, mut pause) = (Instant::now() + ANSWER_TIME, Duration::from_millis(1));
    while pending.iter().any(|it| it.dump.is_some()) && Instant::now() < deadline {
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
        pending.iter_mut().for_each(PendingDump::read_on);
    }
}

/// From a thread of the probe, which cannot answer while a C call holds the interpreter's lock.
fn collective(dump: &Path, deadline: Instant) -> Option<Collective> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).ok()?;
    socket.connect(&SockAddr::unix(dump.with_added_extension("collective")).ok()?).ok()?;
    socket.set_nonblocking(false).ok()?;
    let answer =
        crate::pipe::read_by(&mut UnixStream::from(socket), deadline.min(Instant::now() + RECORDER_TIME))?;
    serde_json::from_slice(&answer).ok()
}

/// Of the first of a Python's children that is fetching data. They share its file, so they are asked in turn.
fn loader_frames(table: &Table, python: i32, dump: &Path, deadline: Instant) -> Option<Vec<Frame>> {
    let children = table.children(python).iter().flat_map(|child| table.family(child));
    children.take_while(|_| Instant::now() < deadline).find_map(|child| {
        let mut asked = [signal(child, can_answer(child, dump).then_some(dump), Stack::default())];
        wait_for(&mut asked);
        let mut frames = asked[0].finish().frames;
        frames.truncate(frames.iter().position(|frame| frame.file.ends_with(FETCHER))? + 1);
        Some(frames)
    })
}

/// The worker's main process may be a shell, so this asks the topmost that can answer.
fn ask(table: &Table, DumpTarget { rank, pid, dump }: DumpTarget) -> Option<PendingDump> {
    let main = table.children(processes::own_pid()).iter().find(|child| child.pid == pid)?;
    let family = table.family(main);
    let python = family.iter().find(|process| dump.as_deref().is_some_and(|dump| can_answer(process, dump)));
    let is_stopped = |process: &&Stat| matches!(process.state, 'T' | 't');
    let condition = match python.unwrap_or(&main).state {
        _ if family.iter().any(is_stopped) => Condition::Stopped,
        'D' => Condition::InKernel,
        _ => Condition::Alive,
    };
    let asked = dump.as_deref().filter(|_| python.is_some_and(|python| !is_stopped(python)));
    Some(signal(python.unwrap_or(&main), asked, Stack { ranks: vec![rank], condition, ..Stack::default() }))
}

/// Has the process write its stack to `path`, if there is one.
fn signal(Stat { pid, .. }: &Stat, path: Option<&Path>, stack: Stack) -> PendingDump {
    let dump = path.and_then(|path| {
        let mut file = File::open(path).ok()?;
        file.seek(SeekFrom::End(0)).ok().map(|_| file)
    });
    if dump.is_some() {
        // To the main thread alone: its stack cannot change while it is written, and no other thread is disturbed.
        // SAFETY: the call takes no pointer.
        unsafe { libc::syscall(libc::SYS_tgkill, *pid, *pid, SIGNAL) };
    }
    PendingDump { pid: *pid, stack, path: path.map(Path::to_owned), dump, text: Vec::new() }
}

fn can_answer(process: &Stat, dump: &Path) -> bool {
    let Ok(process) = Process::new(process.pid) else { return false };
    let mut files = process.fd().into_iter().flatten().flatten();
    process.status().is_ok_and(|status| has_signal(status.sigcgt))
        && files
            .any(|file| matches!(file.target, FDTarget::Path(path) if path.file_name() == dump.file_name()))
}

fn has_signal(mask: u64) -> bool {
    (mask >> (SIGNAL - 1)) & 1 == 1
}

impl PendingDump {
    /// A dump has no mark at its end, so it is whole once the process has left the handler.
    fn read_on(&mut self) {
        let Some(dump) = &mut self.dump else { return };
        let status = Process::new(self.pid).and_then(|process| process.status());
        let is_pending = status.as_ref().is_ok_and(|status| has_signal(status.sigpnd));
        let has_grown = dump.read_to_end(&mut self.text).is_ok_and(|count| count > 0);
        if status.is_err() || (!is_pending && !has_grown && self.text.ends_with(b"\n")) {
            self.dump = None;
        }
    }

    fn finish(&self) -> Stack {
        let text = String::from_utf8_lossy(&self.text);
        let frames =
            stacks::frames_in(&text).filter(|frame| !OWN_FILES.iter().any(|own| frame.file.contains(own)));
        let frames: Vec<Frame> = frames.take(FRAMES_KEPT).collect();
        // One that has answered was only passing through the kernel.
        let is_alive = self.stack.condition == Condition::InKernel && !frames.is_empty();
        Stack {
            frames,
            condition: if is_alive { Condition::Alive } else { self.stack.condition },
            ..self.stack.clone()
        }
    }
}

#[derive(Deserialize)]
struct SpiedThread {
    os_thread_id: Option<i32>,
    frames: Vec<SpiedFrame>,
}

#[derive(Deserialize)]
struct SpiedFrame {
    name: String,
    filename: String,
    line: u32,
}

/// Adds what py-spy sees. Without the right to trace it sees nothing, and the stack stands as it is.
fn spy_on(spy: &Path, pid: i32, stack: &mut Stack, deadline: Instant) {
    // A process that cannot run cannot be paused either.
    let mode = if stack.condition == Condition::Alive { "--native" } else { "--nonblocking" };
    let mut command = Command::new(spy);
    command.args(["dump", "--json", mode, "--pid", &pid.to_string()]);
    let threads = output_of(&mut command, deadline)
        .and_then(|json| serde_json::from_slice::<Vec<SpiedThread>>(&json).ok());
    let mut threads = threads.unwrap_or_default();
    threads.sort_by_key(|thread| thread.os_thread_id == Some(pid));
    let frame = |frame: SpiedFrame| Frame {
        function: crate::worker::postmortem::clip(&frame.name),
        file: frame.filename,
        line: Some(frame.line).filter(|line| *line > 0),
    };
    let mut frames: Vec<Frame> =
        threads.pop().into_iter().flat_map(|main| main.frames).map(frame).take(2 * FRAMES_KEPT).collect();
    let is_python = |frame: &Frame| frame.file.ends_with(".py") || frame.file.starts_with('<');
    let python = frames.split_off(frames.iter().position(is_python).unwrap_or(frames.len()));
    stack.native = frames;
    if stack.frames.is_empty() {
        stack.frames = python.into_iter().filter(is_python).collect();
    }
}

/// The main thread collects the child's status, as it does every child's.
fn output_of(command: &mut Command, deadline: Instant) -> Option<Vec<u8>> {
    deadline.checked_duration_since(Instant::now())?;
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    crate::pipe::read_by(child.stdout.as_mut()?, deadline).or_else(|| {
        processes::signal(child.id() as i32, Signal::SIGKILL);
        None
    })
}
