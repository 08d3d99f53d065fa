//! Reads a record's output and events in the order that they came, while they are still being written.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use jiff::Timestamp;
use runyard_core::event::{Event, EventKind};
use runyard_core::streams::{Collected, Origin, Stream, Streams};
use runyard_core::transcript;

use crate::files::parse_names;
use crate::journal::{EVENTS_SUFFIX, INDEX_SUFFIX, Mark, log_name, parse_log_name};
use crate::{Record, with_path};

const BLOCK_BYTES: usize = 256 << 10;
/// Entries held in memory for each journal.
const BATCH: usize = 512;
const OPEN_LOGS: usize = 128;

/// Which workers' output to read.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Filter {
    /// All ranks when empty.
    pub ranks: Vec<u32>,
    pub attempt: Option<u32>,
    /// Leaves out each rank's attempts below the number at its place.
    pub first_attempts: Vec<u32>,
    /// Leaves out these journals, with their events.
    pub skipped_journals: Vec<PathBuf>,
}

impl Filter {
    fn skips_launch(&self, launch: u32) -> bool {
        self.skipped_journals.iter().any(|journal| Record::launch_of(journal) == Some(launch))
    }

    pub fn admits(&self, origin: Origin) -> bool {
        (self.ranks.is_empty() || self.ranks.contains(&origin.rank))
            && self.attempt.is_none_or(|attempt| attempt == origin.attempt)
            && self.first_attempts.get(origin.rank as usize).is_none_or(|first| origin.attempt >= *first)
    }
}

#[derive(Debug, Default)]
pub struct Reader {
    record: Record,
    filter: Filter,
    journals: BTreeMap<PathBuf, Journal>,
    /// How much of each log has been delivered.
    delivered: HashMap<Origin, u64>,
    /// The last mark of each log that was shorter than its index said.
    awaited: BTreeMap<Origin, Mark>,
    /// The times of the events that have been delivered. One that met a full disk is in a transcript too.
    from_journals: HashSet<Timestamp>,
    from_transcripts: HashSet<Timestamp>,
    /// It is given the agents' transcripts as they come, so it misses nothing that the record lacks.
    is_tethered: bool,
    open: HashMap<Origin, File>,
    block: Vec<u8>,
}

impl Record {
    pub fn reader(&self, filter: Filter) -> Reader {
        Reader { record: self.clone(), filter, block: vec![0; BLOCK_BYTES], ..Reader::default() }
    }
}

impl Reader {
    /// Skips all but the last `lines` lines of each log.
    pub fn keep_last_lines(&mut self, lines: usize) -> io::Result<()> {
        for origin in self.logs()? {
            let file = File::open(self.log_path(origin))?;
            let start = start_of_last_lines(&file, lines, &mut self.block)?;
            self.delivered.insert(origin, start);
        }
        Ok(())
    }

    /// Delivers what has been added since the last call.
    pub fn read(&mut self, to: &mut dyn Streams) -> io::Result<()> {
        // NFS shows another host's writes to a file only once it is opened anew.
        self.open.clear();
        std::mem::take(&mut self.awaited).into_values().try_for_each(|mark| self.deliver_marked(mark, to))?;
        self.merge(&[INDEX_SUFFIX, EVENTS_SUFFIX], to)
    }

    /// Delivers a line that an agent has just printed, unless the record has given the same.
    pub fn read_transcript_line(&mut self, line: &[u8], to: &mut dyn Streams) -> io::Result<()> {
        self.is_tethered = true;
        transcript::Entry::parse(line).map_or(Ok(()), |entry| self.deliver_spilled(entry, to))
    }

    /// Like [`Self::read`], for a run that has ended. It adds output that a killed agent had not yet indexed, what a
    /// full disk has left in transcripts, and a warning for each gap.
    pub fn read_to_end(&mut self, to: &mut dyn Streams) -> io::Result<()> {
        self.read(to)?;
        self.read_transcripts(true, to)?;
        for origin in self.logs()?.into_iter().chain(self.delivered.keys().copied()).sorted().dedup() {
            self.deliver(origin, u64::MAX, to)?;
            to.close(origin)?;
        }
        self.mark_gaps(to)
    }

    /// The events that are new since the last call.
    pub fn events(&mut self) -> io::Result<Vec<Event>> {
        let mut new = Collected::default();
        self.merge(&[EVENTS_SUFFIX], &mut new)?;
        self.read_transcripts(false, &mut new)?;
        self.mark_gaps(&mut new)?;
        Ok(new.events)
    }

    fn read_transcripts(&mut self, with_output: bool, to: &mut dyn Streams) -> io::Result<()> {
        self.record.clone().read_transcripts(|launch, entry| {
            let is_wanted = match &entry {
                transcript::Entry::Output { offset, .. } => with_output && offset.is_some(),
                _ => !self.filter.skips_launch(launch),
            };
            if is_wanted { self.deliver_spilled(entry, to) } else { Ok(()) }
        })
    }

    fn deliver_spilled(&mut self, entry: transcript::Entry, to: &mut dyn Streams) -> io::Result<()> {
        match entry {
            transcript::Entry::Event(event)
                if !self.from_journals.contains(&event.time) && self.from_transcripts.insert(event.time) =>
            {
                to.event(&event)
            }
            transcript::Entry::Output { origin, offset, bytes }
                if origin.stream != Stream::Metrics && self.filter.admits(origin) =>
            {
                let Some(offset) = offset else { return to.output(origin, &bytes) };
                self.deliver(origin, offset, to)?;
                let delivered = self.delivered.entry(origin).or_default();
                let new = bytes.get(delivered.saturating_sub(offset) as usize..).unwrap_or_default();
                *delivered = (*delivered).max(offset + bytes.len() as u64);
                if new.is_empty() { Ok(()) } else { to.output(origin, new) }
            }
            _ => Ok(()),
        }
    }

    fn mark_gaps(&mut self, to: &mut dyn Streams) -> io::Result<()> {
        for gap in if self.is_tethered { Vec::new() } else { self.record.gaps()? } {
            let runyard_core::state::Shortfall { origin, launch, time, .. } = gap.shortfall;
            if self.filter.admits(origin)
                && !self.filter.skips_launch(launch)
                && self.from_transcripts.insert(time)
            {
                to.event(&Event { time, kind: EventKind::warning(gap.to_string()) })?;
            }
        }
        Ok(())
    }

    fn merge(&mut self, suffixes: &[&str], to: &mut dyn Streams) -> io::Result<()> {
        let mut journals = std::mem::take(&mut self.journals);
        for path in
            self.record.journals()?.into_iter().filter(|path| !self.filter.skipped_journals.contains(path))
        {
            if suffixes.iter().any(|suffix| path.to_string_lossy().ends_with(suffix)) {
                // Stopping at today's length lets a slow reader return while writers go on.
                let length = fs_err::File::open(&path)?.metadata()?.len();
                journals.entry(path).or_default().length = length;
            }
        }
        let merged = self.merge_journals(journals.iter_mut().collect(), to);
        self.journals = journals;
        merged
    }

    fn merge_journals(
        &mut self,
        mut journals: Vec<(&PathBuf, &mut Journal)>,
        to: &mut dyn Streams,
    ) -> io::Result<()> {
        let mut heap = BinaryHeap::new();
        for (number, (path, journal)) in journals.iter_mut().enumerate() {
            heap.extend(journal.next_time(path)?.map(|time| Reverse((time, number))));
        }
        while let Some(Reverse((_, number))) = heap.pop() {
            let (path, journal) = &mut journals[number];
            match journal.entries.pop_front() {
                Some(JournalItem::Event(event)) if !self.from_transcripts.contains(&event.time) => {
                    self.from_journals.insert(event.time);
                    to.event(&event)?;
                }
                Some(JournalItem::Mark(mark)) if self.filter.admits(mark.origin) => {
                    self.deliver_marked(mark, to)?
                }
                _ => {}
            }
            heap.extend(journal.next_time(path)?.map(|time| Reverse((time, number))));
        }
        Ok(())
    }

    /// An index can be ahead of its log, on NFS or after a full disk.
    fn deliver_marked(&mut self, mark: Mark, to: &mut dyn Streams) -> io::Result<()> {
        if !self.deliver(mark.origin, mark.length, to)? {
            self.awaited.insert(mark.origin, mark);
        } else if mark.closed {
            to.close(mark.origin)?;
        }
        Ok(())
    }

    /// Delivers a log up to `length`, and says whether it was that long.
    fn deliver(&mut self, origin: Origin, length: u64, to: &mut dyn Streams) -> io::Result<bool> {
        if self.delivered.get(&origin).is_some_and(|delivered| *delivered >= length) {
            return Ok(true);
        }
        if !self.open.contains_key(&origin) {
            if self.open.len() == OPEN_LOGS {
                self.open.clear();
            }
            let path = self.log_path(origin);
            match File::open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
                file => self.open.insert(origin, file.map_err(with_path(&path))?),
            };
        }
        let delivered = self.delivered.entry(origin).or_default();
        while *delivered < length {
            let wanted = (length - *delivered).min(BLOCK_BYTES as u64) as usize;
            let count = self.open[&origin].read_at(&mut self.block[..wanted], *delivered)?;
            if count == 0 {
                return Ok(false);
            }
            *delivered += count as u64;
            to.output(origin, &self.block[..count])?;
        }
        Ok(true)
    }

    fn log_path(&self, origin: Origin) -> PathBuf {
        self.record.logs_dir().join(log_name(origin))
    }

    fn logs(&self) -> io::Result<Vec<Origin>> {
        let is_wanted = |origin: &Origin| origin.stream != Stream::Metrics && self.filter.admits(*origin);
        parse_names(&self.record.logs_dir(), |name| parse_log_name(name).filter(is_wanted))
    }
}

fn start_of_last_lines(file: &File, mut lines: usize, block: &mut [u8]) -> io::Result<u64> {
    let length = file.metadata()?.len();
    if lines == 0 {
        return Ok(length);
    }
    // The last byte belongs to the last line, whether or not it is a newline.
    let mut end = length.saturating_sub(1);
    while end > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        for newline in memchr::memrchr_iter(b'\n', block) {
            lines -= 1;
            if lines == 0 {
                return Ok(start + newline as u64 + 1);
            }
        }
        end = start;
    }
    Ok(0)
}

#[derive(Debug)]
enum JournalItem {
    Mark(Mark),
    Event(Box<Event>),
}

/// A place in one agent's index or events.
#[derive(Debug, Default)]
struct Journal {
    offset: u64,
    length: u64,
    entries: VecDeque<JournalItem>,
}

impl Journal {
    fn next_time(&mut self, path: &Path) -> io::Result<Option<i64>> {
        if self.entries.is_empty() && self.offset < self.length {
            self.load(path).map_err(with_path(path))?;
        }
        Ok(self.entries.front().map(|entry| match entry {
            JournalItem::Mark(mark) => mark.micros,
            JournalItem::Event(event) => event.time.as_microsecond(),
        }))
    }

    /// A torn last entry is left for a later call.
    fn load(&mut self, path: &Path) -> io::Result<()> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        let mut file = BufReader::new(file.take(self.length - self.offset));
        let mut bytes = Vec::new();
        if path.to_string_lossy().ends_with(INDEX_SUFFIX) {
            file.take((BATCH * Mark::BYTES) as u64).read_to_end(&mut bytes)?;
            self.entries.extend(bytes.as_chunks().0.iter().map(|mark| JournalItem::Mark(Mark::decode(mark))));
            self.offset += (self.entries.len() * Mark::BYTES) as u64;
            return Ok(());
        }
        while self.entries.len() < BATCH && file.read_until(b'\n', &mut bytes)? > 0 && bytes.ends_with(b"\n")
        {
            self.offset += bytes.len() as u64;
            // A line that this version cannot read costs that event only.
            self.entries.extend(serde_json::from_slice(&bytes).ok().map(JournalItem::Event));
            bytes.clear();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::tests::record;

    const FIRST: Origin = Origin { attempt: 0, rank: 0, stream: Stream::Stdout };
    const SECOND: Origin = Origin { attempt: 1, rank: 7, stream: Stream::Stderr };

    #[test]
    fn output_is_delivered_once_and_in_order() {
        let (_dir, record) = record();
        let mut streams = record.streams("a");
        let mut reader = record.reader(Filter::default());
        let (mut written, mut read) = (Vec::new(), Collected::default());
        for round in 0..3 {
            for number in 0..2 * BATCH {
                let origin = if number % 3 == 0 { SECOND } else { FIRST };
                let bytes = format!("{round} {number}").into_bytes();
                streams.output(origin, &bytes).unwrap();
                written.push((origin, bytes));
            }
            streams.flush().unwrap();
            reader.read(&mut read).unwrap();
            assert_eq!(read.output, written);
        }
    }

    #[test]
    fn a_killed_writer_loses_no_logged_byte() {
        let (_dir, record) = record();
        let mut streams = record.streams("a");
        let event = EventKind::warning("whole").now();
        streams.event(&event).unwrap();
        streams.output(FIRST, b"indexed ").unwrap();
        streams.flush().unwrap();
        streams.output(FIRST, b"not indexed").unwrap();
        for name in ["a.index", "a.events"] {
            File::options()
                .append(true)
                .open(record.agents_dir().join(name))
                .unwrap()
                .write_all(b"{torn")
                .unwrap();
        }

        let mut read = Collected::default();
        record.reader(Filter::default()).read_to_end(&mut read).unwrap();
        assert_eq!(read.bytes_of(FIRST), b"indexed not indexed");
        assert_eq!(read.events, [event]);
    }

    #[test]
    fn what_is_in_both_a_log_and_a_transcript_comes_once_and_in_order() {
        let (_dir, record) = record();
        let (event, mut streams) = (EventKind::note("twice").now(), record.streams("a"));
        let mut spilled = transcript::Transcript(File::create(record.backend_log(0)).unwrap());
        streams.output(FIRST, b"one\ntw").and_then(|()| streams.event(&event)).unwrap();
        spilled.output_at(FIRST, Some(4), b"two\nthree\n").and_then(|()| spilled.event(&event)).unwrap();
        spilled.output_at(SECOND, Some(0), b"no file").unwrap();

        let mut read = Collected::default();
        record.reader(Filter::default()).read_to_end(&mut read).unwrap();
        assert_eq!(
            [FIRST, SECOND].map(|origin| read.bytes_of(origin)),
            [&b"one\ntwo\nthree\n"[..], b"no file"]
        );
        assert_eq!((read.events, read.closed), (vec![event], vec![FIRST, SECOND]));
    }

    #[test]
    fn last_lines() {
        for (text, lines, expected) in [
            ("a\nb\nc\n", 2, "b\nc\n"),
            ("a\nb\nc", 1, "c"),
            ("a\nb\n", 5, "a\nb\n"),
            ("a\n", 0, ""),
            ("\n\n", 1, "\n"),
        ] {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(text.as_bytes()).unwrap();
            let start = start_of_last_lines(&file, lines, &mut [0; 2]).unwrap();
            assert_eq!(&text[start as usize..], expected);
        }
    }
}
