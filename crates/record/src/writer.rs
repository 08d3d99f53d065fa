//! Copies one agent's output and events into a record, from where they can be read again, such as a pod's log.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use jiff::Timestamp;
use runyard_core::event::Event;
use runyard_core::streams::{Origin, Stream, Streams};
use runyard_core::usage::Usage;

use crate::files::{check_writes, json_line};
use crate::journal::{EVENTS_SUFFIX, INDEX_SUFFIX, Mark, USAGE_SUFFIX, log_name};
use crate::{Record, with_path};

/// Marks that wait for a full disk are dropped past this. Later ones cover the same bytes.
const HELD_MARK_BYTES: usize = 1024 * Mark::BYTES;

/// A write that fails leaves nothing behind, so the caller may send those bytes elsewhere and try again later.
#[derive(Debug)]
pub struct FileStreams {
    logs_dir: PathBuf,
    logs: HashMap<Origin, WholeWriteFile>,
    index: WholeWriteFile,
    events: WholeWriteFile,
    usage: WholeWriteFile,
    marks: Vec<u8>,
    time: Option<Timestamp>,
}

impl Record {
    /// For copying one agent's streams from elsewhere, under the name of its journal.
    pub fn streams(&self, name: &str) -> FileStreams {
        let journal = |suffix| WholeWriteFile::new(self.agents_dir().join(format!("{name}{suffix}")));
        FileStreams {
            logs_dir: self.logs_dir(),
            logs: HashMap::new(),
            index: journal(INDEX_SUFFIX),
            events: journal(EVENTS_SUFFIX),
            usage: journal(USAGE_SUFFIX),
            marks: Vec::new(),
            time: None,
        }
    }
}

impl FileStreams {
    /// Says when the output that follows was printed, for a writer that copies it later.
    pub fn set_time(&mut self, time: Timestamp) {
        self.time = Some(time);
    }

    fn mark(&mut self, origin: Origin, length: u64, closed: bool) {
        // The index orders what is shown, and metrics are not.
        if origin.stream == Stream::Metrics {
            return;
        }
        let micros = self.time.unwrap_or_else(Timestamp::now).as_microsecond();
        Mark { micros, origin, length, closed }.encode(&mut self.marks);
    }
}

impl Streams for FileStreams {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        let open = || WholeWriteFile::new(self.logs_dir.join(log_name(origin)));
        let length = self.logs.entry(origin).or_insert_with(open).append(bytes)?;
        self.mark(origin, length, false);
        Ok(())
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        if let Some(log) = self.logs.remove(&origin) {
            self.mark(origin, log.length, true);
        }
        Ok(())
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        self.events.append(&json_line(event)).map(drop)
    }

    fn usage(&mut self, usage: &Usage) -> io::Result<()> {
        self.usage.append(&json_line(usage)).map(drop)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.logs.values().chain([&self.events]).try_for_each(WholeWriteFile::check)?;
        if self.marks.is_empty() {
            return Ok(());
        }
        let appended = self.index.append(&self.marks);
        if appended.is_ok() || self.marks.len() > HELD_MARK_BYTES {
            self.marks.clear();
        }
        appended.map(drop)
    }
}

/// A file that is created by its first write, and grows by whole writes only.
#[derive(Debug)]
struct WholeWriteFile {
    path: PathBuf,
    file: Option<File>,
    length: u64,
}

impl WholeWriteFile {
    fn new(path: PathBuf) -> Self {
        Self { path, file: None, length: 0 }
    }

    /// NFS reports a full quota only now.
    fn check(&self) -> io::Result<()> {
        self.file.iter().try_for_each(check_writes).map_err(with_path(&self.path))
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                let file = crate::open_log(&self.path)?;
                self.length = file.metadata()?.len();
                self.file.insert(file)
            }
        };
        if let Err(error) = file.write_all(bytes) {
            if file.set_len(self.length).is_err() {
                // Opening it again finds its true length.
                self.file = None;
            }
            return Err(with_path(&self.path)(error));
        }
        self.length += bytes.len() as u64;
        Ok(self.length)
    }
}
