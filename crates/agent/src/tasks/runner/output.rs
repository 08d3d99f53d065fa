//! Gathers all tasks' output into the runner's own stdout and stderr, in whole lines that name their task.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use runyard_core::task_log::Line;
use runyard_tasks::TaskId;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::output::log_forwarder::{BLOCK_BYTES, DRAIN_BLOCKS, STDERR_TAIL_BYTES};

/// Lets the runtime wait until it can be read.
pub(super) fn watch(file: &impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let copy = file.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` is the same open file for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
}

struct TaskPipes {
    name: String,
    attempt: u32,
    readers: [PipeReader; 2],
    /// Held open, so that a task's end wakes the runner once and not three times.
    writers: [PipeWriter; 2],
    unfinished: [Vec<u8>; 2],
    stderr_tail: Vec<u8>,
}

pub(super) struct Output {
    poller: Epoll,
    has_output: AsyncFd<OwnedFd>,
    tasks: HashMap<TaskId, TaskPipes>,
    block: Vec<u8>,
    /// For stdout and stderr.
    lines: [Vec<u8>; 2],
}

impl Output {
    pub fn new() -> io::Result<Self> {
        let poller = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let has_output = watch(&poller.0)?;
        Ok(Self {
            poller,
            has_output,
            tasks: HashMap::new(),
            block: vec![0; BLOCK_BYTES],
            lines: Default::default(),
        })
    }

    /// Returns the task's stdout and stderr.
    pub fn open(&mut self, task: TaskId, name: &str, attempt: u32) -> io::Result<&[PipeWriter; 2]> {
        let ((stdout, to_stdout), (stderr, to_stderr)) = (io::pipe()?, io::pipe()?);
        for (stream, reader) in (0..).zip([&stdout, &stderr]) {
            fcntl(reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            self.poller.add(reader, EpollEvent::new(EpollFlags::EPOLLIN, u64::from(task.0) << 1 | stream))?;
        }
        let (readers, writers, (unfinished, stderr_tail)) =
            ([stdout, stderr], [to_stdout, to_stderr], Default::default());
        let pipes = TaskPipes { name: name.to_owned(), attempt, readers, writers, unfinished, stderr_tail };
        Ok(&self.tasks.entry(task).insert_entry(pipes).into_mut().writers)
    }

    /// Waits for output, and takes one block from each pipe that has some.
    pub async fn read(&mut self) -> io::Result<()> {
        // A task that never stops printing must not keep the runner from hearing of anything else.
        tokio::task::yield_now().await;
        let mut events = [EpollEvent::empty(); 64];
        let mut ready = self.has_output.readable().await?;
        let count = self.poller.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        if count == 0 {
            ready.clear_ready();
        }
        events[..count]
            .iter()
            .for_each(|event| _ = self.take(TaskId((event.data() >> 1) as u32), event.data() as usize & 1));
        Ok(())
    }

    /// Adds a line of runyard's own to the task's stderr.
    pub fn remark(&mut self, name: &str, attempt: u32, remark: &str) {
        let text = format!("runyard: {}\n", remark.replace('\n', " "));
        Line { task: name, attempt, text: text.as_bytes() }.encode(&mut self.lines[1]);
    }

    /// Takes all that the task has written, and returns the end of its stderr.
    pub fn close(&mut self, task: TaskId) -> Vec<u8> {
        let stderr_tail = self.drain(task);
        self.tasks.remove(&task);
        stderr_tail
    }

    /// Like [`Self::close`], for pipes that another task will have.
    pub fn drain(&mut self, task: TaskId) -> Vec<u8> {
        for stream in 0..2 {
            (0..DRAIN_BLOCKS).find(|_| self.take(task, stream) == 0);
        }
        let Some(TaskPipes { name, attempt, unfinished, stderr_tail, .. }) = self.tasks.get_mut(&task) else {
            return Vec::new();
        };
        for (text, lines) in unfinished.iter_mut().zip(&mut self.lines).filter(|(text, _)| !text.is_empty()) {
            Line { task: name, attempt: *attempt, text }.encode(lines);
            text.clear();
        }
        std::mem::take(stderr_tail)
    }

    /// What comes through these pipes is that task's from now on.
    pub fn rename(&mut self, pipes: TaskId, name: &str, attempt: u32) {
        if let Some(pipes) = self.tasks.get_mut(&pipes) {
            name.clone_into(&mut pipes.name);
            pipes.attempt = attempt;
        }
    }

    /// With nobody to read it, the runner is about to be killed.
    pub fn flush(&mut self) {
        let [stdout, stderr] = &mut self.lines;
        let _ = (io::stdout().write_all(stdout), io::stderr().write_all(stderr));
        self.lines.iter_mut().for_each(Vec::clear);
    }

    fn take(&mut self, task: TaskId, stream: usize) -> usize {
        let Some(TaskPipes { name, attempt, readers, unfinished, stderr_tail, .. }) =
            self.tasks.get_mut(&task)
        else {
            return 0;
        };
        let count = readers[stream].read(&mut self.block).unwrap_or(0);
        let (bytes, held) = (&self.block[..count], &mut unfinished[stream]);
        if stream == 1 {
            stderr_tail.extend(bytes);
            stderr_tail.drain(..stderr_tail.len().saturating_sub(STDERR_TAIL_BYTES));
        }
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            held.extend(piece);
            // A line longer than a block is not held back for its end.
            if piece.ends_with(b"\n") || held.len() >= BLOCK_BYTES {
                Line { task: name, attempt: *attempt, text: held }.encode(&mut self.lines[stream]);
                held.clear();
            }
        }
        count
    }
}
