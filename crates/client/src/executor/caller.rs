//! The connection to a Python caller, and what its broker says on it. `python/runyard/executor/_broker.py` is the other side.
//!
//! Each message is its body's length, a kind and a key, and then that body.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use runyard_tasks::calls::{CallFailure, Key, Value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::caller_message::decode;
use super::{BrokerEvent, Events};

const HEADER_BYTES: usize = 9;
const READ_BYTES: usize = 256 << 10;
/// Added to the kind of an ending that answers a fetch.
const FETCHED: u8 = 128;

#[derive(Clone, Copy)]
enum ReplyKind {
    Small,
    Large,
    Raised,
    Failed,
    Cancelled,
    Uncancelled,
    SpecRead,
    Started,
    Slots,
    Broken,
}

/// Tells a caller that its run was not started, with the status that `runyard run` would have.
pub fn refuse(mut socket: &UnixStream, status: u8, message: &str) -> io::Result<()> {
    let mut bytes = Vec::new();
    encode(&mut bytes, ReplyKind::Broken as u8, status.into(), &[message.as_bytes()]);
    socket.write_all(&bytes)
}

/// Returns the way to the caller, and the task that ends when all of that is written.
pub(super) fn connect(
    socket: UnixStream,
    run_id: &str,
    events: Events,
) -> io::Result<(Outbox, JoinHandle<()>)> {
    socket.set_nonblocking(true)?;
    let (mut reader, mut writer) = tokio::net::UnixStream::from_std(socket)?.into_split();
    tokio::spawn(async move {
        let mut unread = Vec::with_capacity(READ_BYTES);
        while let Ok(1..) = reader.read_buf(&mut unread).await {
            let mut rest = &unread[..];
            let _ = events.send(BrokerEvent::Caller(std::iter::from_fn(|| decode(&mut rest)).collect()));
            unread.drain(..unread.len() - rest.len());
            unread.reserve(READ_BYTES / 2);
        }
        let _ = events.send(BrokerEvent::CallerGone);
    });
    let (blocks, mut queue) = mpsc::unbounded_channel::<Vec<u8>>();
    let writing = tokio::spawn(async move {
        while let Some(block) = queue.recv().await
            && writer.write_all(&block).await.is_ok()
        {}
    });
    let mut outbox = Outbox { unsent: Vec::new(), blocks };
    outbox.push(ReplyKind::Started, 0, run_id);
    outbox.flush();
    Ok((outbox, writing))
}

fn encode(into: &mut Vec<u8>, kind: u8, key: Key, parts: &[&[u8]]) {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    into.reserve(HEADER_BYTES + length);
    into.extend((length as u32).to_le_bytes());
    into.push(kind);
    into.extend(key.to_le_bytes());
    parts.iter().for_each(|part| into.extend(*part));
}

/// Never waits for the caller, which may be busy sending.
pub(super) struct Outbox {
    unsent: Vec<u8>,
    blocks: mpsc::UnboundedSender<Vec<u8>>,
}

impl Outbox {
    pub fn ended(&mut self, key: Key, result: &Result<Value, CallFailure>) {
        self.result(0, key, result);
    }

    /// For a value that needs no download.
    pub fn fetched(&mut self, key: Key, result: &Result<Value, CallFailure>) {
        self.result(FETCHED, key, result);
    }

    pub fn downloaded(&mut self, key: Key) {
        encode(&mut self.unsent, FETCHED + ReplyKind::Large as u8, key, &[]);
    }

    pub fn uncancelled(&mut self, key: Key) {
        self.push(ReplyKind::Uncancelled, key, "");
    }

    pub fn spec_read(&mut self, key: Key, error: Option<&String>) {
        self.push(ReplyKind::SpecRead, key, error.map_or("", String::as_str));
    }

    pub fn slots(&mut self, slots: u32) {
        self.push(ReplyKind::Slots, slots, "");
    }

    pub fn broken(&mut self, explanation: &str) {
        self.push(ReplyKind::Broken, 0, explanation);
        self.flush();
    }

    pub fn flush(&mut self) {
        if !self.unsent.is_empty() {
            // A caller that has gone is noticed by the reading half.
            let _ = self.blocks.send(std::mem::take(&mut self.unsent));
        }
    }

    fn push(&mut self, kind: ReplyKind, key: Key, text: &str) {
        encode(&mut self.unsent, kind as u8, key, &[text.as_bytes()]);
    }

    fn result(&mut self, mark: u8, key: Key, result: &Result<Value, CallFailure>) {
        let (kind, parts): (_, &[&[u8]]) = match result {
            Ok(Value::Small(bytes)) => (ReplyKind::Small, &[&bytes.0]),
            Ok(Value::Large(..)) => (ReplyKind::Large, &[]),
            Err(CallFailure::Raised(line, packed)) => {
                (ReplyKind::Raised, &[line.as_bytes(), b"\0", &packed.0])
            }
            Err(CallFailure::Other(line)) => (ReplyKind::Failed, &[line.as_bytes()]),
            Err(CallFailure::Cancelled) => (ReplyKind::Cancelled, &[]),
        };
        encode(&mut self.unsent, mark + kind as u8, key, parts);
    }
}
