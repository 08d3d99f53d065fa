//! Sends a node's output to its record. What the disk refuses also goes to the agent's stdout, as a transcript, so a
//! full disk stops no worker and no console.

use std::io::{self, BufWriter, Stdout};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use runyard_core::event::{Event, EventKind};
use runyard_core::state::Shortfall;
use runyard_core::streams::{Origin, Streams};
use runyard_core::sync::lock;
use runyard_core::transcript::Transcript;
use runyard_core::usage::Usage;
use runyard_record::{Appended, Record, Recorder};

/// How long the last workers' output waits for room on a full disk.
const LAST_WAIT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(100);

enum Sink {
    Record(Recorder),
    Streams(Box<dyn Streams + Send>),
    Stdout,
}

pub(crate) struct FallbackSink {
    sink: Sink,
    /// The thread that syncs the record warns through it too.
    fallback: Arc<Mutex<Fallback>>,
    /// A disk that stays full is waited for once.
    has_waited: bool,
}

struct Fallback {
    transcript: Transcript<BufWriter<Stdout>>,
    /// Told once, of the first failure.
    on_trouble: Option<Box<dyn FnOnce(String) + Send>>,
}

impl FallbackSink {
    pub fn new(
        record: Option<(Record, String)>,
        streams: Option<Box<dyn Streams + Send>>,
        on_trouble: impl FnOnce(String) + Send + 'static,
    ) -> io::Result<Self> {
        let transcript = Transcript(BufWriter::new(io::stdout()));
        let fallback = Arc::new(Mutex::new(Fallback { transcript, on_trouble: Some(Box::new(on_trouble)) }));
        let sink = match record {
            Some((record, journal)) => {
                let fallback = fallback.clone();
                Sink::Record(record.recorder(&journal, move |error| lock(&fallback).warn(error))?)
            }
            None => streams.map_or(Sink::Stdout, Sink::Streams),
        };
        Ok(Self { sink, fallback, has_waited: false })
    }

    pub fn output(&mut self, origin: Origin, bytes: &[u8]) {
        let offset = match &mut self.sink {
            Sink::Record(record) => match record.output(origin, bytes) {
                Appended::Written => return,
                Appended::Held(offset) => Some(offset),
                Appended::Dropped => None,
            },
            Sink::Streams(streams) => {
                let written = streams.output(origin, bytes);
                return self.check(written);
            }
            Sink::Stdout => None,
        };
        // With nowhere left to write, the workers still go on.
        let _ = lock(&self.fallback).transcript.output_at(origin, offset, bytes);
    }

    pub fn event(&mut self, event: &Event) {
        let is_written = match &mut self.sink {
            Sink::Record(record) => record.event(event) == Appended::Written,
            Sink::Streams(streams) => streams.event(event).is_ok(),
            Sink::Stdout => false,
        };
        if !is_written {
            let _ = lock(&self.fallback).transcript.event(event);
        }
    }

    /// It is worth no place in a transcript.
    pub fn usage(&mut self, usage: &Usage) {
        match &mut self.sink {
            Sink::Record(record) => record.usage(usage),
            Sink::Streams(streams) => drop(streams.usage(usage)),
            Sink::Stdout => {}
        }
    }

    pub fn close(&mut self, origin: Origin) {
        match &mut self.sink {
            Sink::Record(record) => record.close(origin),
            Sink::Streams(streams) => {
                let closed = streams.close(origin);
                self.check(closed);
            }
            Sink::Stdout => {}
        }
    }

    pub fn flush(&mut self) {
        match &mut self.sink {
            Sink::Record(record) => record.flush(),
            Sink::Streams(streams) => {
                let flushed = streams.flush();
                self.check(flushed);
            }
            Sink::Stdout => {}
        }
        let _ = lock(&self.fallback).transcript.flush();
    }

    /// Call when workers have gone. Returns what the record lacks of them. `may_wait` if no others would be held up.
    pub fn settle(&mut self, may_wait: bool) -> Vec<Shortfall> {
        self.flush();
        let Sink::Record(record) = &mut self.sink else { return Vec::new() };
        let deadline = Instant::now() + if may_wait && !self.has_waited { LAST_WAIT } else { Duration::ZERO };
        let is_full = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        };
        let mut settled = record.settle();
        while settled.as_ref().is_err_and(is_full) && Instant::now() < deadline {
            std::thread::sleep(RETRY);
            settled = record.settle();
        }
        self.has_waited = settled.is_err() && (self.has_waited || may_wait);
        record.shortfalls()
    }

    fn check(&self, written: io::Result<()>) {
        written.unwrap_or_else(|error| self.warn(&error));
    }

    pub fn warn(&self, error: &io::Error) {
        lock(&self.fallback).warn(error);
    }
}

impl Fallback {
    /// The message names no file, so that all nodes' messages are the same one.
    fn warn(&mut self, error: &io::Error) {
        let Some(on_trouble) = self.on_trouble.take() else { return };
        tracing::debug!(%error, "cannot write to the record");
        let (problem, fix) = match error.kind() {
            io::ErrorKind::StorageFull => {
                ("the disk under the run's record is full".to_owned(), "space is freed")
            }
            io::ErrorKind::QuotaExceeded => {
                ("the disk quota under the run's record is used up".to_owned(), "space is freed")
            }
            kind => (format!("the run's record cannot be written ({kind})"), "it can"),
        };
        let message = format!("{problem}; workers go on, and their output is held until {fix}");
        let _ =
            self.transcript.event(&EventKind::warning(&message).now()).and_then(|()| self.transcript.flush());
        on_trouble(message);
    }
}
