//! A pod's log, whose lines are numbered for [`mirror`].

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Stdout, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use runyard_core::sync::lock;

use crate::api::names;
use crate::logs::mirror;

/// The number of the last line, in memory that forked processes share, so an agent goes on from the one that it replaces.
#[derive(Clone, Copy)]
pub(super) struct LineCount(&'static AtomicU64);

impl LineCount {
    pub fn new() -> io::Result<Self> {
        runyard_host::memory::share_with_forks(AtomicU64::new(0)).map(Self)
    }

    /// Lines that a killed agent did not get to write become empty ones, so that line N is the one numbered N.
    pub fn open_copy(self, run_id: &str, launch: u32, node: u32) -> io::Result<BufWriter<File>> {
        fs::create_dir_all(names::logs_dir(run_id))?;
        let (path, count) =
            (names::log_copy(run_id, launch, node, &super::input::name()), self.0.load(Ordering::Relaxed));
        let mut file = File::options().read(true).append(true).create_new(count == 0).open(path)?;
        // The byte at the end makes a line that was cut short count as none.
        let whole = BufReader::new(&file).chain(&b" "[..]).split(b'\n').count() as u64 - 1;
        io::copy(&mut io::repeat(b'\n').take(count.saturating_sub(whole)), &mut file)?;
        Ok(BufWriter::new(file))
    }
}

#[derive(Clone)]
pub(super) struct SharedLog(Arc<Mutex<NumberedLog>>);

impl SharedLog {
    pub fn new(count: LineCount, copy: Option<BufWriter<File>>) -> Self {
        let log = NumberedLog { stdout: BufWriter::new(io::stdout()), copy, line: Vec::new(), count };
        Self(Arc::new(Mutex::new(log)))
    }
}

impl Write for SharedLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        lock(&self.0).flush()
    }
}

/// The copy also has the times that the cluster adds to a pod's log.
struct NumberedLog {
    stdout: BufWriter<Stdout>,
    /// Given up at its first failure, so that line N of it is always the line numbered N.
    copy: Option<BufWriter<File>>,
    line: Vec<u8>,
    count: LineCount,
}

impl Write for NumberedLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.line.is_empty() {
                write!(self.line, "{} ", self.count.0.fetch_add(1, Ordering::Relaxed) + 1)?;
            }
            self.line.extend_from_slice(part);
            if part.ends_with(b"\n") {
                let line = &self.line;
                self.copy.take_if(|copy| {
                    write!(copy, "{} ", Timestamp::now()).and_then(|()| copy.write_all(line)).is_err()
                });
                let written = self.stdout.write_all(line);
                self.line.clear();
                written?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.copy.take_if(|copy| copy.flush().is_err());
        self.stdout.flush()
    }
}

impl Drop for NumberedLog {
    fn drop(&mut self) {
        let _ = writeln!(self, "{}", mirror::END).and_then(|()| self.flush());
    }
}
