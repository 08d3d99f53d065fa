//! Sends output to the agent's stdout while the record cannot take it, so that a full disk stops no worker.

use std::io::{self, BufWriter, Stdout};
use std::time::{Duration, Instant};

use runyard_core::event::{Event, EventKind};
use runyard_core::streams::{Origin, Streams};
use runyard_core::transcript::Transcript;
use runyard_core::usage::Usage;

/// Going back and forth with every write would shuffle the output.
const RETRY: Duration = Duration::from_secs(5);

pub(crate) struct Spill {
    record: Option<Box<dyn Streams + Send>>,
    transcript: Transcript<BufWriter<Stdout>>,
    retry_at: Option<Instant>,
    /// Told once, of the first failure.
    on_trouble: Option<Box<dyn FnOnce(String) + Send>>,
}

impl Spill {
    pub fn new(
        record: Option<Box<dyn Streams + Send>>,
        on_trouble: impl FnOnce(String) + Send + 'static,
    ) -> Self {
        Self {
            record,
            transcript: Transcript(BufWriter::new(io::stdout())),
            retry_at: None,
            on_trouble: Some(Box::new(on_trouble)),
        }
    }

    pub fn output(&mut self, origin: Origin, bytes: &[u8]) {
        self.write(|streams| streams.output(origin, bytes));
    }

    pub fn event(&mut self, event: &Event) {
        self.write(|streams| streams.event(event));
    }

    /// It is worth no warning, and no place among the output that is spilled.
    pub fn usage(&mut self, usage: &Usage) {
        if let Some(record) = &mut self.record {
            let _ = record.usage(usage);
        }
    }

    pub fn close(&mut self, origin: Origin) {
        if let Some(record) = &mut self.record {
            let _ = record.close(origin);
        }
        let _ = self.transcript.close(origin);
    }

    pub fn flush(&mut self) {
        if let Some(Err(error)) = self.record.as_mut().map(|record| record.flush()) {
            self.trouble(&error);
        }
        let _ = self.transcript.flush();
    }

    fn write(&mut self, write: impl Fn(&mut dyn Streams) -> io::Result<()>) {
        self.retry_at.take_if(|at| Instant::now() >= *at);
        if let (Some(record), None) = (&mut self.record, self.retry_at) {
            match write(record.as_mut()) {
                Ok(()) => return,
                Err(error) => self.trouble(&error),
            }
        }
        // With nowhere left to write, the workers still go on.
        let _ = write(&mut self.transcript);
    }

    fn trouble(&mut self, error: &io::Error) {
        self.retry_at.get_or_insert(Instant::now() + RETRY);
        self.warn(error);
    }

    /// The message names no file, so that all nodes' messages are the same one.
    pub fn warn(&mut self, error: &io::Error) {
        let Some(on_trouble) = self.on_trouble.take() else { return };
        let (problem, fix) = match error.kind() {
            io::ErrorKind::StorageFull => {
                ("the disk under the run's record is full".to_owned(), "space is freed")
            }
            io::ErrorKind::QuotaExceeded => {
                ("the disk quota under the run's record is used up".to_owned(), "space is freed")
            }
            kind => (format!("the run's record cannot be written ({kind})"), "it can"),
        };
        let message = format!("{problem}; workers go on, but the record has gaps until {fix}");
        let _ = self.transcript.event(&EventKind::warning(&message).now());
        on_trouble(message);
    }
}
