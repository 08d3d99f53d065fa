//! What a Python caller and its broker say to each other. `python/runyard/_broker.py` is the other side.
//!
//! Each message is its body's length, a kind and a key, and then that body.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use runyard_core::job::Retries;
use runyard_core::units::{Amount, Memory, Span};
use runyard_tasks::calls::{Bytes, Failure, Key, Value};
use runyard_tasks::{Need, Spec, WHOLE};
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::{Event, Events};

const HEADER_BYTES: usize = 9;
const READ_BYTES: usize = 256 << 10;
/// Added to the kind of an ending that answers a fetch.
const FETCHED: u8 = 128;

#[derive(Clone, Copy)]
enum Kind {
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

pub(super) enum Said {
    /// Without bytes, it is in the file of its key.
    Put(Key, Option<Bytes>),
    Call {
        key: Key,
        spec: Key,
        name: String,
        inputs: Vec<Key>,
        arguments: Bytes,
    },
    Release(Vec<Key>),
    Cancel(Key),
    Fetch(Key),
    Spec(Key, Result<Spec, String>),
    Finish,
}

/// What `Executor.options` takes.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    cpus: Option<Amount>,
    gpus: Option<Amount>,
    memory: Option<Memory>,
    retries: Option<Retries>,
    timeout: Option<Span>,
    #[serde(default)]
    speculate: bool,
}

/// Tells a caller that its run was not started, with the status that `runyard run` would have.
pub fn refuse(mut socket: &UnixStream, status: u8, message: &str) -> io::Result<()> {
    let mut bytes = Vec::new();
    encode(&mut bytes, Kind::Broken as u8, status.into(), &[message.as_bytes()]);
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
            let _ = events.send(Event::Caller(std::iter::from_fn(|| decode(&mut rest)).collect()));
            unread.drain(..unread.len() - rest.len());
            unread.reserve(READ_BYTES / 2);
        }
        let _ = events.send(Event::CallerGone);
    });
    let (blocks, mut queue) = mpsc::unbounded_channel::<Vec<u8>>();
    let writing = tokio::spawn(async move {
        while let Some(block) = queue.recv().await
            && writer.write_all(&block).await.is_ok()
        {}
    });
    let mut outbox = Outbox { unsent: Vec::new(), blocks };
    outbox.push(Kind::Started, 0, run_id);
    outbox.flush();
    Ok((outbox, writing))
}

/// None until a message is whole.
fn decode(unread: &mut &[u8]) -> Option<Said> {
    let mut rest = *unread;
    let (length, kind, key) = (take_u32(&mut rest)?, *rest.split_off_first()?, take_u32(&mut rest)?);
    let mut body = rest.split_off(..length as usize)?;
    *unread = rest;
    let keys = |mut bytes: &[u8]| Vec::from_iter(std::iter::from_fn(|| take_u32(&mut bytes)));
    Some(match kind {
        0 => Said::Put(key, (!body.is_empty()).then(|| Bytes(body.to_vec()))),
        1 => {
            let (spec, inputs, name) = (take_u32(&mut body)?, take_u32(&mut body)?, *body.split_off_first()?);
            let inputs = keys(body.split_off(..4 * inputs as usize)?);
            let name = String::from_utf8_lossy(body.split_off(..name.into())?).into_owned();
            Said::Call { key, spec, name, inputs, arguments: Bytes(body.to_vec()) }
        }
        2 => Said::Release(keys(body)),
        3 => Said::Cancel(key),
        4 => Said::Fetch(key),
        5 => Said::Spec(key, spec(body)),
        _ => Said::Finish,
    })
}

fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?))
}

fn spec(json: &[u8]) -> Result<Spec, String> {
    // Read from a value, an error names no line of a file that the user has never seen.
    let value: serde_json::Value = serde_json::from_slice(json).map_err(|error| error.to_string())?;
    let Options { cpus, gpus, memory, retries, timeout, speculate } =
        Options::deserialize(value).map_err(|error| error.to_string())?;
    if let Some(gpus) = gpus.filter(|gpus| gpus.thousandths() > WHOLE && gpus.thousandths() % WHOLE != 0) {
        return Err(format!(
            "a task has a part of one GPU or whole GPUs, and not {gpus}\n  help: ask for {}",
            gpus.rounded_up()
        ));
    }
    if timeout.is_some_and(|timeout| timeout.0.is_zero()) {
        return Err("with a time-out of zero, every task fails\n  help: leave it out for no limit".to_owned());
    }
    let need = Need {
        cpus: cpus.map(Amount::thousandths),
        gpus: gpus.map_or(0, Amount::thousandths),
        memory: memory.map(|memory| memory.0),
    };
    Ok(Spec {
        need,
        retries: retries.map_or(0, |retries| retries.0),
        timeout: timeout.map(|timeout| timeout.0),
        speculate,
        ..Spec::default()
    })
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
    pub fn ended(&mut self, key: Key, result: &Result<Value, Failure>) {
        self.result(0, key, result);
    }

    /// For a value that needs no download.
    pub fn fetched(&mut self, key: Key, result: &Result<Value, Failure>) {
        self.result(FETCHED, key, result);
    }

    pub fn downloaded(&mut self, key: Key) {
        encode(&mut self.unsent, FETCHED + Kind::Large as u8, key, &[]);
    }

    pub fn uncancelled(&mut self, key: Key) {
        self.push(Kind::Uncancelled, key, "");
    }

    pub fn spec_read(&mut self, key: Key, complaint: Option<&String>) {
        self.push(Kind::SpecRead, key, complaint.map_or("", String::as_str));
    }

    pub fn slots(&mut self, slots: u32) {
        self.push(Kind::Slots, slots, "");
    }

    pub fn broken(&mut self, explanation: &str) {
        self.push(Kind::Broken, 0, explanation);
        self.flush();
    }

    pub fn flush(&mut self) {
        if !self.unsent.is_empty() {
            // A caller that has gone is noticed by the reading half.
            let _ = self.blocks.send(std::mem::take(&mut self.unsent));
        }
    }

    fn push(&mut self, kind: Kind, key: Key, text: &str) {
        encode(&mut self.unsent, kind as u8, key, &[text.as_bytes()]);
    }

    fn result(&mut self, mark: u8, key: Key, result: &Result<Value, Failure>) {
        let (kind, parts): (_, &[&[u8]]) = match result {
            Ok(Value::Small(bytes)) => (Kind::Small, &[&bytes.0]),
            Ok(Value::Large(..)) => (Kind::Large, &[]),
            Err(Failure::Raised(line, packed)) => (Kind::Raised, &[line.as_bytes(), b"\0", &packed.0]),
            Err(Failure::Other(line)) => (Kind::Failed, &[line.as_bytes()]),
            Err(Failure::Cancelled) => (Kind::Cancelled, &[]),
        };
        encode(&mut self.unsent, mark + kind as u8, key, parts);
    }
}
