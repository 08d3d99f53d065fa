//! Finds out where workers are, without harming them.
//!
//! Python's `faulthandler` writes a stack from within a signal handler. That needs neither the interpreter's lock nor
//! the right to trace, so it works in the middle of a C call and in any container.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use procfs::process::{FDTarget, Process, Stat};
use runyard_core::stacks::{self, Condition, Frame, Stack};
use runyard_gang::timing::STACKS;
use runyard_host::processes::{self, Table};
use serde::Deserialize;

/// A program that has no handler for it ignores it, and a worker has no terminal that could send it.
const SIGNAL: i32 = libc::SIGWINCH;
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// For all of a node's calls of py-spy together. One takes a second of CPU for PyTorch's symbols, and hung ranks may be
/// spinning on every core. The rest of the leader's wait is for the answer to reach it.
const SPY_TIME: Duration = STACKS.saturating_sub(ANSWER_TIME).saturating_sub(Duration::from_secs(6));
/// Those of the probe, which wraps a few of torch's functions.
const OWN_FILES: &str = "/startup/_runyard_";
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
    dump: Option<File>,
    text: Vec<u8>,
}

/// It blocks. py-spy is looked for on `search_path`, if there is one.
pub(crate) fn stacks(targets: Vec<DumpTarget>, search_path: Option<String>) -> Vec<Stack> {
    let table = Table::read();
    let mut pending: Vec<PendingDump> =
        targets.into_iter().filter_map(|target| ask(&table, target)).collect();
    let (deadline, mut pause) = (Instant::now() + ANSWER_TIME, Duration::from_millis(1));
    while pending.iter().any(|it| it.dump.is_some()) && Instant::now() < deadline {
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
        pending.iter_mut().for_each(PendingDump::read_on);
    }
    let mut groups = stacks::group(pending.iter().map(PendingDump::finish));
    if let Ok(spy) = which::which_in("py-spy", search_path, "/") {
        let deadline = Instant::now() + SPY_TIME;
        for group in &mut groups {
            let first = pending.iter().find(|it| it.stack.ranks[0] == group.ranks[0]);
            first.inspect(|first| spy_on(&spy, first.pid, group, deadline));
        }
    }
    groups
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
    let dump = dump.filter(|_| python.is_some_and(|python| !is_stopped(python))).and_then(|path| {
        let mut file = File::open(path).ok()?;
        file.seek(SeekFrom::End(0)).ok().map(|_| file)
    });
    let pid = python.map_or(pid, |python| python.pid);
    if dump.is_some() {
        // To the main thread alone: its stack cannot change while it is written, and no other thread is disturbed.
        // SAFETY: the call takes no pointer.
        unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, SIGNAL) };
    }
    let stack = Stack { ranks: vec![rank], condition, frames: Vec::new(), native: Vec::new() };
    Some(PendingDump { pid, stack, dump, text: Vec::new() })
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
        let frames = stacks::frames_in(&text).filter(|frame| !frame.file.contains(OWN_FILES));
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
