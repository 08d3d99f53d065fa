//! Writes stdin to the worker's pipe, from its start for each attempt.
//!
//! The pipe is the same throughout, since a preloaded Python passes its own on to every attempt.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use runyard_core::sync::lock;
use runyard_record::{StdinPiece, StdinRelay};

use super::stream::StdinStream;

/// The longest that the thread goes without noticing a new attempt.
pub(super) const POLL_MILLIS: u8 = 200;

pub(super) enum FeederSource {
    Stream(StdinStream),
    Relay(StdinRelay),
    /// None of it can be given, for this reason.
    Missing(&'static str),
}

impl FeederSource {
    fn read_at(&mut self, offset: u64) -> StdinPiece {
        match self {
            Self::Stream(stream) => stream.read_at(offset),
            Self::Relay(relay) => relay.read_at(offset),
            Self::Missing(reason) => StdinPiece::Cut((*reason).into()),
        }
    }
}

pub(crate) struct Feeder {
    reader: File,
    state: Mutex<FeederState>,
    rewound: Condvar,
}

#[derive(Default)]
struct FeederState {
    has_started: bool,
    /// How often it has been rewound.
    round: u32,
    /// None after the input's end.
    writer: Option<Arc<File>>,
    /// Why nothing follows what is in the pipe.
    cut: Option<String>,
    is_terminal: bool,
}

impl Feeder {
    /// Also returns the end for workers to read.
    pub(super) fn start(
        mut source: FeederSource,
        on_shortage: impl Fn() + Send + 'static,
    ) -> io::Result<(Arc<Self>, OwnedFd)> {
        let reader = File::from(OwnedFd::from(io::pipe()?.0));
        let state = Mutex::new(FeederState { writer: Some(open_writer(&reader)?), ..FeederState::default() });
        let (theirs, feeder) =
            (reader.try_clone()?, Arc::new(Self { reader, state, rewound: Condvar::new() }));
        let own = feeder.clone();
        std::thread::Builder::new().name("stdin".into()).spawn(move || {
            loop {
                let round = own.state().round;
                own.feed(&mut source, round, &on_shortage);
                drop(own.rewound.wait_while(own.state(), |state| state.round == round));
            }
        })?;
        Ok((feeder, theirs.into()))
    }

    pub(super) fn rewind(&self) {
        let mut state = self.state();
        if !std::mem::replace(&mut state.has_started, true) || state.is_terminal {
            return;
        }
        let _ = (&self.reader).read_exact(&mut vec![0; self.unread() as usize]);
        state.round += 1;
        let writer = state.writer.take().map_or_else(|| open_writer(&self.reader), Ok);
        state.cut = writer.as_ref().err().map(|error| format!("it cannot be given again: {error}"));
        state.writer = writer.ok();
        self.rewound.notify_all();
    }

    pub(super) fn shortage(&self) -> Option<String> {
        self.state().cut.clone().filter(|_| self.unread() == 0)
    }

    fn state(&self) -> MutexGuard<'_, FeederState> {
        lock(&self.state)
    }

    /// None if that round is over.
    fn state_in(&self, round: u32) -> Option<MutexGuard<'_, FeederState>> {
        Some(self.state()).filter(|state| state.round == round)
    }

    /// Returns early, with None, when the round is over.
    fn feed(&self, source: &mut FeederSource, round: u32, on_shortage: &dyn Fn()) -> Option<()> {
        let mut offset = 0;
        let reason = loop {
            match source.read_at(offset) {
                StdinPiece::Bytes(bytes) => {
                    if let (FeederSource::Relay(relay), 0) = (&source, offset) {
                        let is_terminal = relay.is_terminal();
                        self.state_in(round)?.is_terminal = is_terminal;
                    }
                    self.write(&bytes, round)?;
                    offset += bytes.len() as u64;
                    if matches!(source, FeederSource::Stream(stream) if stream.is_untouched()) {
                        self.wait_for_fewer_than(offset, round)?;
                    }
                }
                StdinPiece::Pending => drop(self.state_in(round)?),
                StdinPiece::End => return self.state_in(round)?.writer.take().map(drop),
                StdinPiece::Cut(reason) => break reason,
            }
        };
        if offset == 0 {
            // Nothing shows that a process waits on an empty pipe. With no line's end, a reader goes on waiting.
            self.write(b" ", round)?;
        }
        self.state_in(round)?.cut = Some(reason);
        self.wait_for_fewer_than(1, round)?;
        on_shortage();
        Some(())
    }

    fn write(&self, mut bytes: &[u8], round: u32) -> Option<()> {
        while !bytes.is_empty() {
            let state = self.state_in(round)?;
            let writer = state.writer.clone()?;
            let count = (&*writer).write(bytes).unwrap_or(0);
            drop(state);
            bytes = &bytes[count..];
            if !bytes.is_empty() {
                let _ = poll(&mut [PollFd::new(writer.as_fd(), PollFlags::POLLOUT)], POLL_MILLIS);
            }
        }
        Some(())
    }

    /// Waits until the worker has left fewer bytes than that unread.
    fn wait_for_fewer_than(&self, bytes: u64, round: u32) -> Option<()> {
        let began = Instant::now();
        while self.state_in(round).map(|_locked| self.unread())? >= bytes {
            let [least, most] = [1, POLL_MILLIS.into()].map(Duration::from_millis);
            std::thread::sleep((began.elapsed() / 10).clamp(least, most));
        }
        Some(())
    }

    fn unread(&self) -> u64 {
        let mut count: libc::c_int = 0;
        // SAFETY: the call writes one integer, which outlives it.
        unsafe { libc::ioctl(self.reader.as_raw_fd(), libc::FIONREAD, &raw mut count) };
        count as u64
    }
}

/// A pipe that has ended goes on when it gets another writer.
fn open_writer(reader: &File) -> io::Result<Arc<File>> {
    let path = format!("/proc/self/fd/{}", reader.as_raw_fd());
    File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path).map(Arc::new)
}
