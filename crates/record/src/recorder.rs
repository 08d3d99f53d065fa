//! Appends a live agent's output and events to a record, through times when its disk takes nothing.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use runyard_core::event::{Event, EventKind};
use runyard_core::state::Shortfall;
use runyard_core::streams::{Origin, Stream};
use runyard_core::usage::Usage;

use crate::Record;
use crate::appender::{Appended, Appender, Budget, Syncer};
use crate::files::json_line;
use crate::journal::{EVENTS_SUFFIX, INDEX_SUFFIX, Mark, USAGE_SUFFIX, log_name};

/// Of each file, until it is synced, and of all files, while the disk refuses them.
const OUTPUT_BYTES: (usize, usize) = (64 << 10, 32 << 20);
/// Metrics and events have their own, which no flood of output can use up.
const RESULT_BYTES: (usize, usize) = (1 << 20, 16 << 20);

pub struct Recorder {
    syncer: Syncer,
    launch: u32,
    logs_dir: PathBuf,
    output_budget: Budget,
    result_budget: Budget,
    open: BTreeMap<Origin, Arc<Appender>>,
    /// Logs that have ended, and are not whole.
    closed: BTreeMap<Origin, Arc<Appender>>,
    index: Arc<Appender>,
    events: Arc<Appender>,
    usage: Arc<Appender>,
    marks: Vec<u8>,
}

impl Record {
    /// `name` must be new to this record. `on_error` is called, on any thread, when the disk refuses a file.
    pub fn recorder(
        &self,
        name: &str,
        on_error: impl Fn(&io::Error) + Send + Sync + 'static,
    ) -> io::Result<Recorder> {
        let syncer = Syncer::start(on_error)?;
        let [output_budget, result_budget] =
            [OUTPUT_BYTES, RESULT_BYTES].map(|(unsynced, refused)| Budget::new(unsynced, refused));
        let journal = |suffix, budget| syncer.open(self.agents_dir().join(format!("{name}{suffix}")), budget);
        Ok(Recorder {
            usage: journal(USAGE_SUFFIX, &output_budget),
            events: journal(EVENTS_SUFFIX, &result_budget),
            index: journal(INDEX_SUFFIX, &output_budget),
            launch: Self::launch_of(Path::new(name)).unwrap_or(0),
            logs_dir: self.logs_dir(),
            open: BTreeMap::new(),
            closed: BTreeMap::new(),
            marks: Vec::new(),
            output_budget,
            result_budget,
            syncer,
        })
    }
}

impl Recorder {
    pub fn output(&mut self, origin: Origin, bytes: &[u8]) -> Appended {
        let budget = if origin.stream == Stream::Metrics { &self.result_budget } else { &self.output_budget };
        let log = self.open.entry(origin).or_insert_with(|| {
            let open = || self.syncer.open(self.logs_dir.join(log_name(origin)), budget);
            self.closed.remove(&origin).unwrap_or_else(open)
        });
        let (appended, length) = (log.append(bytes), log.length());
        if appended != Appended::Dropped {
            self.mark(origin, length, false);
        } else if log.lost() == bytes.len() as u64 {
            let Origin { rank, stream, .. } = origin;
            let message =
                format!("a gap starts here in rank {rank}'s {}, as the disk takes no more", stream.name());
            self.event(&EventKind::warning(message).now());
        }
        appended
    }

    /// Nothing more will come from `origin`.
    pub fn close(&mut self, origin: Origin) {
        let Some(log) = self.open.remove(&origin) else { return };
        self.mark(origin, log.length(), true);
        if finish(origin, &log).is_err() || log.lost() > 0 {
            self.closed.insert(origin, log);
        }
    }

    pub fn event(&mut self, event: &Event) -> Appended {
        self.events.append(&json_line(event))
    }

    /// A sample is not worth holding.
    pub fn usage(&mut self, usage: &Usage) {
        if self.usage.refusal().is_none() {
            self.usage.append(&json_line(usage));
        }
    }

    /// Makes the output so far visible to readers on this host.
    pub fn flush(&mut self) {
        if !self.marks.is_empty() {
            self.index.append(&self.marks);
            self.marks.clear();
        }
    }

    /// Has the disk take the logs that have ended, the index and the events. Call it before telling of an end.
    pub fn settle(&mut self) -> io::Result<()> {
        self.flush();
        let logs = self.closed.iter().map(|(origin, log)| finish(*origin, log));
        let results =
            Vec::from_iter(logs.chain([&self.index, &self.events].map(|journal| journal.publish())));
        self.closed.retain(|_, log| log.refusal().is_some() || log.lost() > 0);
        results.into_iter().collect()
    }

    /// The logs that have ended, and lack something.
    pub fn shortfalls(&self) -> Vec<Shortfall> {
        let shortfall = |(origin, log): (&Origin, &Arc<Appender>)| Shortfall {
            origin: *origin,
            length: log.length(),
            lost: log.lost(),
            launch: self.launch,
            time: Timestamp::now(),
        };
        self.closed.iter().map(shortfall).collect()
    }

    fn mark(&mut self, origin: Origin, length: u64, closed: bool) {
        // The index orders what is shown, and metrics are not.
        if origin.stream != Stream::Metrics {
            Mark { micros: Timestamp::now().as_microsecond(), origin, length, closed }
                .encode(&mut self.marks);
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        Vec::from_iter(self.open.keys().copied()).into_iter().for_each(|origin| self.close(origin));
        // A refusal has been reported through `on_error`.
        let _ = self.settle();
    }
}

/// A run's success must not outlast its last metrics in a power cut.
fn finish(origin: Origin, log: &Appender) -> io::Result<()> {
    if origin.stream == Stream::Metrics { log.sync() } else { log.publish() }
}
