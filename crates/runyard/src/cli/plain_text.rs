//! Takes colours, moves of the cursor and overwritten progress bars out of what workers wrote to a terminal.

use std::collections::BTreeMap;
use std::io;

use anstream::adapter::StripBytes;
use runyard_core::event::Event;
use runyard_core::streams::{Origin, Stream, Streams};

use super::region::{LowerBars, Piece};

#[derive(Default)]
struct Line {
    lower_bars: LowerBars,
    stripper: StripBytes,
    /// Some of it has been passed on.
    is_started: bool,
    has_returned: bool,
    /// The text since a carriage return, which another may replace.
    bar: Option<Vec<u8>>,
}

impl Line {
    fn plain(&mut self, bytes: &[u8]) -> Vec<u8> {
        let stripped = Vec::from_iter(self.stripper.strip_next(bytes)).concat();
        let mut plain = Vec::with_capacity(stripped.len());
        for byte in stripped {
            match byte {
                b'\r' => self.has_returned = true,
                b'\n' => {
                    plain.extend(self.bar.take().unwrap_or_default().trim_ascii_end());
                    plain.push(byte);
                    (self.is_started, self.has_returned) = (false, false);
                }
                _ if self.has_returned => {
                    plain.extend(self.is_started.then_some(b'\n'));
                    (self.is_started, self.has_returned, self.bar) = (false, false, Some(vec![byte]));
                }
                _ => {
                    self.is_started = self.bar.is_none();
                    self.bar.as_mut().unwrap_or(&mut plain).push(byte);
                }
            }
        }
        plain
    }

    fn release(&mut self) -> Vec<u8> {
        let held = self.lower_bars.release();
        self.plain(&held)
    }
}

pub(super) struct PlainText<'a> {
    to: &'a mut dyn Streams,
    /// For stdout and stderr.
    is_wanted: [bool; 2],
    lines: BTreeMap<Origin, Line>,
}

impl<'a> PlainText<'a> {
    pub fn new(to: &'a mut dyn Streams, is_wanted: [bool; 2]) -> Self {
        Self { to, is_wanted, lines: BTreeMap::new() }
    }

    fn pass(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() { Ok(()) } else { self.to.output(origin, bytes) }
    }

    fn end(&mut self, origin: Origin) -> io::Result<()> {
        let Some(mut line) = self.lines.remove(&origin) else { return Ok(()) };
        let mut rest = line.release();
        rest.extend(line.bar.unwrap_or_default().trim_ascii_end());
        self.pass(origin, &rest)
    }
}

/// The streams of a run that goes on are not closed, and their last bars are still to be shown.
impl Drop for PlainText<'_> {
    fn drop(&mut self) {
        for origin in Vec::from_iter(self.lines.keys().copied()) {
            // The reader's next write fails too, and reports it.
            let _ = self.end(origin);
        }
    }
}

impl Streams for PlainText<'_> {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        if self.is_wanted.get(origin.stream as usize) != Some(&true) {
            return self.to.output(origin, bytes);
        }
        // A bar that has ended stays above what its worker prints next.
        let stream = if origin.stream == Stream::Stdout { Stream::Stderr } else { Stream::Stdout };
        let other = Origin { stream, ..origin };
        if let Some(line) = self.lines.get_mut(&other).filter(|line| !line.lower_bars.has_found_any) {
            let ended = line.release();
            self.pass(other, &ended)?;
        }
        let (line, mut plain) = (self.lines.entry(origin).or_default(), Vec::new());
        for piece in line.lower_bars.split(bytes) {
            if let Piece::Text(text) = piece {
                plain.extend(line.plain(&text));
            }
        }
        self.pass(origin, &plain)
    }

    fn close(&mut self, origin: Origin) -> io::Result<()> {
        self.end(origin)?;
        self.to.close(origin)
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        self.to.event(event)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}
