//! Moves workers' output from their pipes to the record, on a thread of its own: a slow disk delays no heartbeat.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use anstream::adapter::strip_bytes;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use runyard_core::state::Shortfall;
use runyard_core::streams::{Origin, Stream};
use runyard_core::sync::lock;
use runyard_core::terminal;

use crate::output::fallback_sink::FallbackSink;
use crate::output::reported_steps::ReportedSteps;
use crate::output::worker_metrics::WorkerMetrics;

/// A pipe's usual capacity.
pub(crate) const BLOCK_BYTES: usize = 64 << 10;
/// Enough to empty the largest pipe, and an end to reading from a child that goes on writing.
pub(crate) const DRAIN_BLOCKS: usize = 17;
pub(crate) const STDERR_TAIL_BYTES: usize = 16 << 10;
/// After a small read the log forwarder looks away for this long. A worker that prints line by line then wakes nobody,
/// which makes its writes cheaper than to a file.
const PAUSE_MILLIS: u8 = 1;

type Task = Box<dyn FnOnce(&mut Pipes) + Send>;

/// What the workers' output shows of their progress.
#[derive(Default)]
pub(crate) struct Signs {
    pub last_output: Option<Instant>,
    /// The ranks that have written to stdout.
    pub printed: HashSet<u32>,
    pub steps: HashMap<u32, ReportedSteps>,
}

pub(crate) struct LogForwarder {
    tasks: mpsc::Sender<Task>,
    doorbell: UnixStream,
    thread: JoinHandle<()>,
    signs: Arc<Mutex<Signs>>,
}

impl LogForwarder {
    pub fn start(sink: FallbackSink) -> io::Result<Self> {
        let (tasks, queued) = mpsc::channel();
        let (doorbell, bell) = UnixStream::pair()?;
        doorbell.set_nonblocking(true)?;
        let signs = Arc::new(Mutex::new(Signs::default()));
        let pipes = Pipes {
            sink,
            pipes: BTreeMap::new(),
            metrics: HashMap::new(),
            block: vec![0; BLOCK_BYTES],
            signs: signs.clone(),
        };
        let thread = std::thread::Builder::new()
            .name("log-forwarder".into())
            .spawn(move || pipes.run(&queued, &bell))?;
        Ok(Self { tasks, doorbell, thread, signs })
    }

    pub fn signs(&self) -> MutexGuard<'_, Signs> {
        lock(&self.signs)
    }

    /// Runs `task` on the log forwarder's thread, after all earlier tasks.
    pub fn queue(&self, task: impl FnOnce(&mut Pipes) + Send + 'static) {
        let _ = self.tasks.send(Box::new(task));
        // A full socket means that the bell has been rung already.
        let _ = (&self.doorbell).write(&[0]);
    }

    /// Returns once all that the workers wrote is in the record.
    pub fn finish(self) {
        drop(self.doorbell);
        if self.thread.join().is_err() {
            tracing::debug!("the log forwarder has panicked");
        }
    }
}

struct Pipe {
    origin: Origin,
    /// None once every writer has closed it.
    file: Option<File>,
    is_terminal: bool,
    tail: VecDeque<u8>,
}

/// Like a read of a pipe. A pseudo-terminal gives 4 KiB at a time, and an error once every writer has closed it.
fn read_terminal(file: &mut File, block: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    loop {
        match file.read(&mut block[filled..]) {
            Ok(count @ 1..) => filled += count,
            Err(error) if filled == 0 && error.raw_os_error() != Some(libc::EIO) => return Err(error),
            _ => return Ok(filled),
        }
    }
}

pub(crate) struct Pipes {
    pub sink: FallbackSink,
    pipes: BTreeMap<(u32, Stream), Pipe>,
    /// By rank, with its attempt.
    pub metrics: HashMap<u32, (u32, WorkerMetrics)>,
    block: Vec<u8>,
    signs: Arc<Mutex<Signs>>,
}

impl Pipes {
    pub fn signs(&self) -> MutexGuard<'_, Signs> {
        lock(&self.signs)
    }

    pub fn add(&mut self, origin: Origin, pipe: OwnedFd) {
        if let Err(error) = fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)) {
            tracing::debug!(%error, ?origin, "reads of a worker's pipe may block");
        }
        self.pipes.insert(
            (origin.rank, origin.stream),
            Pipe { origin, is_terminal: pipe.is_terminal(), file: Some(pipe.into()), tail: VecDeque::new() },
        );
    }

    /// Adds lines to a worker's metrics, and writes those that are due.
    pub fn add_metrics(&mut self, rank: u32, lines: &[u8], has_ended: bool) {
        let Some((attempt, metrics)) = self.metrics.get_mut(&rank) else { return };
        metrics.add(lines);
        let due = metrics.take(has_ended);
        if !due.is_empty() {
            metrics.on_written(&due);
            lock(&self.signs).steps.entry(rank).or_default().read(&due);
            self.sink.output(Origin { attempt: *attempt, rank, stream: Stream::Metrics }, &due);
        }
    }

    /// Reads all that a worker has written so far, and returns the end of its stderr.
    pub fn drain(&mut self, rank: u32) -> Vec<u8> {
        for stream in Stream::ALL {
            (0..DRAIN_BLOCKS).find(|_| self.read((rank, stream)) == 0);
        }
        self.sink.flush();
        let Some(Pipe { tail, is_terminal, .. }) = self.pipes.get_mut(&(rank, Stream::Stderr)) else {
            return Vec::new();
        };
        let tail = tail.make_contiguous();
        // On a terminal, Python colours its tracebacks.
        if *is_terminal { strip_bytes(tail).into_vec() } else { tail.to_vec() }
    }

    pub fn remove(&mut self, rank: u32) {
        self.drain(rank);
        self.add_metrics(rank, &[], true);
        self.metrics.remove(&rank);
        self.signs().printed.remove(&rank);
        self.signs().steps.remove(&rank);
        for stream in Stream::ALL {
            if let Some(Pipe { origin, file: Some(_), .. }) = self.pipes.remove(&(rank, stream)) {
                self.sink.close(origin);
            }
        }
    }

    /// Call after [`Self::remove`]. Returns what the record lacks of the workers that have gone.
    pub fn settle(&mut self) -> Vec<Shortfall> {
        self.sink.settle(self.pipes.is_empty())
    }

    fn run(mut self, tasks: &mpsc::Receiver<Task>, mut bell: &UnixStream) {
        let mut pause = false;
        loop {
            let (rung, ready) = self.wait(bell, pause);
            let largest = ready.into_iter().map(|key| self.read(key)).max().unwrap_or(0);
            pause = (1..BLOCK_BYTES / 2).contains(&largest);
            let finished = rung && matches!(bell.read(&mut [0; 256]), Ok(0));
            tasks.try_iter().for_each(|task| task(&mut self));
            if finished {
                let ranks: Vec<u32> = self.pipes.keys().map(|(rank, _)| *rank).collect();
                ranks.into_iter().for_each(|rank| self.remove(rank));
                return self.sink.flush();
            }
            self.sink.flush();
        }
    }

    /// This is `poll` and not `epoll`, which would do work in the worker on each of its writes.
    fn wait(&self, bell: &UnixStream, pause: bool) -> (bool, Vec<(u32, Stream)>) {
        let open = || self.pipes.iter().filter_map(|(key, pipe)| Some((*key, pipe.file.as_ref()?)));
        let fds = [bell.as_fd()].into_iter().chain(open().map(|(_, file)| file.as_fd()));
        let mut fds: Vec<PollFd<'_>> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interrupted call reports nothing ready, and the loop comes back.
        if pause {
            let _ = poll(&mut fds[..1], PAUSE_MILLIS);
        }
        let _ = poll(&mut fds, PollTimeout::NONE);
        let is_ready = |fd: &PollFd<'_>| fd.any().unwrap_or(true);
        (
            is_ready(&fds[0]),
            open().zip(&fds[1..]).filter(|(_, fd)| is_ready(fd)).map(|((key, _), _)| key).collect(),
        )
    }

    fn read(&mut self, key: (u32, Stream)) -> usize {
        let Some(Pipe { origin, file, is_terminal, tail }) = self.pipes.get_mut(&key) else { return 0 };
        let read = if *is_terminal { read_terminal } else { File::read };
        match file.as_mut().map(|file| read(file, &mut self.block)) {
            Some(Ok(0)) => {
                *file = None;
                self.sink.close(*origin);
                0
            }
            Some(Ok(count)) => {
                self.sink.output(*origin, &self.block[..count]);
                // On a terminal, a thread of rich's goes on redrawing while the program hangs.
                if !(*is_terminal && terminal::only_redraws(&self.block[..count])) {
                    lock(&self.signs).last_output = Some(Instant::now());
                }
                match origin.stream {
                    Stream::Stdout => _ = lock(&self.signs).printed.insert(origin.rank),
                    Stream::Stderr => {
                        let last = &self.block[count.saturating_sub(STDERR_TAIL_BYTES)..count];
                        tail.drain(..(tail.len() + last.len()).saturating_sub(STDERR_TAIL_BYTES));
                        tail.extend(last);
                    }
                    Stream::Metrics => {
                        lock(&self.signs).steps.entry(origin.rank).or_default().read(&self.block[..count])
                    }
                }
                let (rank, stream) = key;
                match self.metrics.get_mut(&rank) {
                    Some((_, metrics)) if stream == Stream::Metrics => {
                        metrics.on_written(&self.block[..count])
                    }
                    Some((_, metrics)) => metrics.on_printed(stream, &self.block[..count]),
                    None => {}
                }
                self.add_metrics(rank, &[], false);
                count
            }
            Some(Err(_)) | None => 0,
        }
    }
}
