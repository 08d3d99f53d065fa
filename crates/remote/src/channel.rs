//! Messages that arrive once and in order, over one connection after another.
//!
//! Each is numbered, and kept until the peer has taken it. A new connection starts with all that are kept.

use std::collections::VecDeque;
use std::io::{self, BufReader, Read, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A sender waits while the peer has yet to take this much of a lane.
const WINDOW_BYTES: usize = 4 << 20;
const MAX_FRAME_BYTES: usize = 256 << 20;
const LANES: usize = 2;

#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    /// The client's first on each connection.
    Hello {
        token: String,
        /// The command is known to have a server, so no other may start.
        has_heard: bool,
    },
    /// The command's server has gone.
    Lost,
    Message {
        lane: usize,
        number: u64,
        is_deflated: bool,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Taken([u64; LANES]),
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = postcard::to_extend(self, vec![0; 4]).unwrap_or_default();
        let length = (bytes.len() - 4) as u32;
        bytes[..4].copy_from_slice(&length.to_be_bytes());
        bytes
    }

    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(io::Error::other("something else writes to the connection"));
        }
        let mut bytes = vec![0; length];
        from.read_exact(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }
}

#[derive(Default)]
struct Lane {
    /// Frames that the peer has not taken, from number `confirmed` on.
    kept: VecDeque<Arc<Vec<u8>>>,
    kept_bytes: usize,
    confirmed: u64,
    /// How many the latest connection has been given.
    written: u64,
    inbox: VecDeque<(bool, Vec<u8>)>,
    taken: u64,
}

impl Lane {
    fn sent(&self) -> u64 {
        self.confirmed + self.kept.len() as u64
    }
}

#[derive(Default)]
struct State {
    lanes: [Lane; LANES],
    /// Changes when a connection begins or ends.
    connection: u64,
    is_connected: bool,
    alone_since: Option<Instant>,
    has_heard: bool,
    is_closed: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Channel(Arc<(Mutex<State>, Condvar)>);

impl Channel {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until(&self, is_met: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        self.0.1.wait_while(self.lock(), |state| !is_met(state)).unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.0.1.notify_all();
    }

    /// After [`Self::close`], it drops the message.
    pub fn send(&self, lane: usize, message: &impl Serialize) {
        self.enqueue(lane, false, postcard::to_stdvec(message).unwrap_or_default());
    }

    pub fn send_deflated(&self, lane: usize, message: &impl Serialize) -> io::Result<()> {
        let (plain, mut bytes) = (postcard::to_stdvec(message).map_err(io::Error::other)?, Vec::new());
        DeflateEncoder::new(&plain[..], Compression::fast()).read_to_end(&mut bytes)?;
        self.enqueue(lane, true, bytes);
        Ok(())
    }

    fn enqueue(&self, lane: usize, is_deflated: bool, bytes: Vec<u8>) {
        let mut state =
            self.wait_until(|state| state.is_closed || state.lanes[lane].kept_bytes < WINDOW_BYTES);
        if !state.is_closed {
            let own = &mut state.lanes[lane];
            let frame = Frame::Message { lane, number: own.sent(), is_deflated, bytes }.encode();
            own.kept_bytes += frame.len();
            own.kept.push_back(Arc::new(frame));
            self.0.1.notify_all();
        }
    }

    /// None once it is closed, and all that had come is taken.
    pub fn receive<T: DeserializeOwned>(&self, lane: usize) -> io::Result<Option<T>> {
        let mut state = self.wait_until(|state| state.is_closed || !state.lanes[lane].inbox.is_empty());
        let Some((is_deflated, mut bytes)) = state.lanes[lane].inbox.pop_front() else { return Ok(None) };
        state.lanes[lane].taken += 1;
        drop(state);
        self.0.1.notify_all();
        if is_deflated {
            DeflateDecoder::new(&std::mem::take(&mut bytes)[..]).read_to_end(&mut bytes)?;
        }
        postcard::from_bytes(&bytes).map(Some).map_err(io::Error::other)
    }

    /// Waits, for no longer than `limit`, until a connection has been given all of this lane.
    pub fn flush(&self, lane: usize, limit: Duration) {
        let is_behind =
            |state: &mut State| state.is_connected && state.lanes[lane].written < state.lanes[lane].sent();
        drop(self.0.1.wait_timeout_while(self.lock(), limit, is_behind));
    }

    pub fn close(&self) {
        self.change(|state| state.is_closed = true);
    }

    pub fn is_closed(&self) -> bool {
        self.lock().is_closed
    }

    pub fn is_connected(&self) -> bool {
        self.lock().is_connected
    }

    pub fn has_heard(&self) -> bool {
        self.lock().has_heard
    }

    pub fn time_alone(&self) -> Duration {
        self.lock().alone_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Starts to write to a connection, in place of any earlier one. It lasts until the result is dropped.
    pub fn connect(&self, mut writer: impl Write + Send + 'static) -> Connection {
        let mut number = 0;
        self.change(|state| {
            state.connection += 1;
            (number, state.is_connected, state.alone_since) = (state.connection, true, None);
            state.lanes.iter_mut().for_each(|lane| lane.written = 0);
        });
        let channel = self.clone();
        std::thread::spawn(move || channel.write(number, &mut writer));
        Connection { channel: self.clone(), number }
    }

    fn write(&self, connection: u64, to: &mut impl Write) -> io::Result<()> {
        let taken = |state: &State| state.lanes.each_ref().map(|lane| lane.taken);
        let mut told = None;
        loop {
            let state = self.wait_until(|state| {
                state.connection != connection
                    || told != Some(taken(state))
                    || state.lanes.iter().any(|lane| lane.written < lane.sent())
            });
            if state.connection != connection {
                return Ok(());
            }
            let mut batch = Frame::Taken(*told.insert(taken(&state))).encode();
            let sent = state.lanes.each_ref().map(Lane::sent);
            for lane in &state.lanes {
                let new = lane.kept.iter().skip(lane.written.saturating_sub(lane.confirmed) as usize);
                new.for_each(|frame| batch.extend_from_slice(frame));
            }
            drop(state);
            to.write_all(&batch)?;
            self.change(|state| {
                if state.connection == connection {
                    state.lanes.iter_mut().zip(sent).for_each(|(lane, sent)| lane.written = sent);
                }
            });
        }
    }
}

pub(crate) struct Connection {
    channel: Channel,
    number: u64,
}

impl Connection {
    /// Takes in what comes, and calls `on_first` for the first of it. It returns well only if the server is lost.
    pub fn read(&self, from: impl Read, on_first: impl FnOnce()) -> io::Result<()> {
        let (mut from, mut on_first) = (BufReader::new(from), Some(on_first));
        loop {
            match Frame::read(&mut from)? {
                Frame::Lost | Frame::Hello { .. } => return Ok(()),
                Frame::Message { lane, number, is_deflated, bytes } => self.channel.change(|state| {
                    let is_next = |lane: &&mut Lane| number == lane.taken + lane.inbox.len() as u64;
                    if let Some(lane) = state.lanes.get_mut(lane).filter(is_next) {
                        lane.inbox.push_back((is_deflated, bytes));
                    }
                }),
                Frame::Taken(counts) => self.channel.change(|state| {
                    state.has_heard = true;
                    for (lane, count) in state.lanes.iter_mut().zip(counts) {
                        while lane.confirmed < count
                            && let Some(frame) = lane.kept.pop_front()
                        {
                            (lane.confirmed, lane.kept_bytes) =
                                (lane.confirmed + 1, lane.kept_bytes - frame.len());
                        }
                    }
                }),
            }
            on_first.take().into_iter().for_each(|tell| tell());
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.channel.change(|state| {
            if state.connection == self.number {
                (state.connection, state.is_connected) = (self.number + 1, false);
                state.alone_since = Some(Instant::now());
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn connections_that_break_at_any_byte_lose_and_repeat_nothing() {
        const COUNT: u32 = 2_000;
        let ends = [Channel::default(), Channel::default()];
        let talks = ends.clone().map(|end| {
            let sender = end.clone();
            std::thread::spawn(move || (0..COUNT).for_each(|number| sender.send(1, &number)));
            std::thread::spawn(move || {
                Vec::from_iter((0..COUNT).map(|_| end.receive::<u32>(1).unwrap().unwrap()))
            })
        });
        let (mut random, mut cuts) = (fastrand::Rng::with_seed(1), 0);
        while talks.iter().any(|talk| !talk.is_finished()) {
            let (one, other) = UnixStream::pair().unwrap();
            std::thread::scope(|scope| {
                for (end, stream) in ends.iter().zip([one, other]) {
                    let limit = random.u64(..600);
                    scope.spawn(move || {
                        stream.set_read_timeout(Some(Duration::from_millis(5))).unwrap();
                        end.connect(stream.try_clone().unwrap())
                            .read((&stream).take(limit), || {})
                            .unwrap_err();
                        stream.shutdown(Shutdown::Write)
                    });
                }
            });
            cuts += 1;
        }
        assert!(cuts > 20);
        talks.into_iter().for_each(|talk| assert_eq!(talk.join().unwrap(), Vec::from_iter(0..COUNT)));
    }
}
