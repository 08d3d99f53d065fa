//! Finds what a full disk has kept out of a record's logs: in the agents' transcripts, or nowhere.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};

use runyard_core::state::{Shortfall, Store};
use runyard_core::streams::{Origin, Stream};
use runyard_core::transcript::Entry;

use crate::Record;
use crate::files::parse_names;
use crate::journal::log_name;

/// No line of a transcript is as long.
const LINE_BYTES: u64 = 1 << 20;

/// Bytes of a worker's that the record does not have.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Gap {
    pub shortfall: Shortfall,
    pub bytes: u64,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Origin { rank, attempt, stream }, bytes) = (self.shortfall.origin, self.bytes);
        let which = if self.shortfall.lost == 0 { "the last " } else { "" };
        write!(
            f,
            "the record has a gap: {which}{bytes} byte(s) of rank {rank}'s {} in attempt {attempt} are missing, \
             since its disk did not take them",
            stream.name()
        )
    }
}

/// What the transcripts have of a log, past the end of its file.
#[derive(Debug)]
pub(super) struct Remainder {
    pub file_length: u64,
    pub bytes: Vec<u8>,
    /// Where in the log the last of them belongs, and how many before that are missing.
    end: u64,
    missing: u64,
}

impl Record {
    /// Gives `each` the lines of transcripts in the backend's logs, with their launch.
    pub(super) fn read_transcripts(
        &self,
        mut each: impl FnMut(u32, Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        let number = |name: &str| name.strip_prefix("backend.")?.strip_suffix(".log")?.parse::<u32>().ok();
        for launch in parse_names(self.dir(), number)? {
            // Slurm makes it with the job's umask, which may keep other users out.
            let Ok(file) = File::open(self.backend_log(launch)) else { continue };
            let (mut file, mut line) = (BufReader::new(file), Vec::new());
            while (&mut file).take(LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
                // Docker's lines start with their node's name.
                let unnamed = |text: &[u8]| Entry::parse(&text[memchr::memmem::find(text, b": ")? + 2..]);
                let entry =
                    line.strip_suffix(b"\n").and_then(|text| Entry::parse(text).or_else(|| unnamed(text)));
                entry.map_or(Ok(()), |entry| each(launch, entry))?;
                line.clear();
            }
        }
        Ok(())
    }

    fn log_length(&self, origin: Origin) -> u64 {
        fs::metadata(self.logs_dir().join(log_name(origin))).map_or(0, |file| file.len())
    }

    pub(super) fn remainders(
        &self,
        wanted: impl Fn(Stream) -> bool,
    ) -> io::Result<BTreeMap<Origin, Remainder>> {
        let mut remainders = BTreeMap::new();
        self.read_transcripts(|_, entry| {
            let Entry::Output { origin, offset: Some(offset), bytes } = entry else { return Ok(()) };
            if !wanted(origin.stream) {
                return Ok(());
            }
            let rest = remainders.entry(origin).or_insert_with(|| {
                let file_length = self.log_length(origin);
                Remainder { file_length, bytes: Vec::new(), end: file_length, missing: 0 }
            });
            if offset > rest.end {
                // The pieces on both sides must not pass for one line.
                rest.bytes.push(b'\n');
                (rest.missing, rest.end) = (rest.missing + offset - rest.end, offset);
            }
            let new = bytes.get((rest.end - offset) as usize..).unwrap_or_default();
            rest.bytes.extend(new);
            rest.end += new.len() as u64;
            Ok(())
        })?;
        remainders.retain(|_, rest| !rest.bytes.is_empty());
        Ok(remainders)
    }

    /// What is missing of the logs and metrics of workers that have ended.
    pub fn gaps(&self) -> io::Result<Vec<Gap>> {
        let shortfalls = match self.store().load() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            latest => latest?.state.progress.shortfalls,
        };
        if shortfalls.is_empty() {
            return Ok(Vec::new());
        }
        let remainders = self.remainders(|_| true)?;
        let gap = |shortfall: Shortfall| {
            let (end, missing) = remainders
                .get(&shortfall.origin)
                .map_or_else(|| (self.log_length(shortfall.origin), 0), |rest| (rest.end, rest.missing));
            let bytes =
                shortfall.length.saturating_sub(end).saturating_add(missing).saturating_add(shortfall.lost);
            (bytes > 0).then_some(Gap { shortfall, bytes })
        };
        Ok(shortfalls.into_iter().filter_map(gap).collect())
    }
}
