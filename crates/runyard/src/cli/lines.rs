//! Workers' output as single lines, for `logs --tail` and `logs --json`.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufWriter, Stdout, Write};

use runyard_core::event::{Event, EventKind};
use runyard_core::streams::{Origin, Streams};
use runyard_record::OutputLine;

#[derive(Default)]
pub(super) struct Splitter(BTreeMap<Origin, Vec<u8>>);

impl Splitter {
    /// The lines that `bytes` complete, with their newlines.
    pub fn split(&mut self, origin: Origin, bytes: &[u8]) -> Vec<Vec<u8>> {
        let unfinished = self.0.entry(origin).or_default();
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            unfinished.extend(piece);
            lines.extend(piece.ends_with(b"\n").then(|| std::mem::take(unfinished)));
        }
        lines
    }

    pub fn rest(&mut self, origin: Origin) -> Option<Vec<u8>> {
        self.0.remove(&origin).filter(|rest| !rest.is_empty())
    }
}

/// Keeps the last lines of all that it is given.
pub(super) struct Tail {
    count: usize,
    splitter: Splitter,
    /// With whether the stream was closed after it.
    lines: VecDeque<(Origin, Vec<u8>, bool)>,
    gathered: Vec<Event>,
}

impl Tail {
    pub fn new(count: usize) -> Self {
        Self { count, splitter: Splitter::default(), lines: VecDeque::new(), gathered: Vec::new() }
    }

    fn keep(&mut self, origin: Origin, lines: impl IntoIterator<Item = Vec<u8>>, closed: bool) {
        self.lines.extend(lines.into_iter().map(|line| (origin, line, closed)));
        self.lines.drain(..self.lines.len().saturating_sub(self.count));
    }

    pub fn replay(mut self, to: &mut dyn Streams) -> io::Result<()> {
        for (origin, rest) in std::mem::take(&mut self.splitter.0) {
            self.keep(origin, Some(rest).filter(|rest| !rest.is_empty()), false);
        }
        self.gathered.iter().try_for_each(|event| to.event(event))?;
        self.lines.into_iter().try_for_each(|(origin, line, closed)| {
            to.output(origin, &line)?;
            if closed { to.close(origin) } else { Ok(()) }
        })
    }
}

impl Streams for Tail {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        let lines = self.splitter.split(origin, bytes);
        self.keep(origin, lines, false);
        Ok(())
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        let rest = self.splitter.rest(origin);
        self.keep(origin, rest, true);
        Ok(())
    }

    /// The number of workers decides whether lines get a prefix.
    fn event(&mut self, event: &Event) -> io::Result<()> {
        self.gathered.extend(matches!(event.kind, EventKind::Gathered { .. }).then(|| event.clone()));
        Ok(())
    }
}

/// Prints one JSON object for each line.
pub(super) struct JsonLines {
    splitter: Splitter,
    out: BufWriter<Stdout>,
}

impl JsonLines {
    pub fn new() -> Self {
        Self { splitter: Splitter::default(), out: BufWriter::new(io::stdout()) }
    }

    fn print(&mut self, origin: Origin, line: &[u8]) -> io::Result<()> {
        let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(line));
        serde_json::to_writer(&mut self.out, &OutputLine { origin, text: text.into_owned() })?;
        self.out.write_all(b"\n")
    }

    pub fn finish(&mut self) -> io::Result<()> {
        Vec::from_iter(self.splitter.0.keys().copied())
            .into_iter()
            .try_for_each(|origin| self.close(origin))?;
        self.flush()
    }
}

impl Streams for JsonLines {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        self.splitter.split(origin, bytes).iter().try_for_each(|line| self.print(origin, line))
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        self.splitter.rest(origin).map_or(Ok(()), |rest| self.print(origin, &rest))
    }

    fn event(&mut self, _: &Event) -> io::Result<()> {
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
