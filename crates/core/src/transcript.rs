//! A node's streams as lines of text, for when the agent has no folder to write to, or its disk is full.
//!
//! People can read it as it is, and [`decode`] gives back every byte:
//!
//! ```text
//! [3] a line of rank 3's stdout, in attempt 0
//! [3.1!] a line of its stderr, in attempt 1
//! [3=] {"loss": 0.3}
//! [3+] text with no newline after it
//! [3%] percent-encoded, since log collectors damage %0D and %FF
//! [3@120-156] text that is held for these bytes of a log
//! runyard: {"time": "...", "event": "..."}
//! runyard: usage {"time": "...", "node": "..."}
//! ```

use std::io::{self, Write};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use crate::event::Event;
use crate::streams::{Origin, Stream, Streams};
use crate::usage::Usage;

const EVENT_PREFIX: &str = "runyard: ";
const USAGE_PREFIX: &str = "runyard: usage ";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// Encodes streams into `W`.
#[derive(Debug)]
pub struct Transcript<W>(pub W);

impl<W: Write> Transcript<W> {
    /// `offset` is where the bytes belong in their log, by which a reader can tell those that it has.
    pub fn output_at(&mut self, origin: Origin, mut offset: Option<u64>, bytes: &[u8]) -> io::Result<()> {
        let mut label = format!("[{}", origin.rank);
        if origin.attempt > 0 {
            label += &format!(".{}", origin.attempt);
        }
        label += match origin.stream {
            Stream::Stdout => "",
            Stream::Stderr => "!",
            Stream::Metrics => "=",
        };
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            let (text, unfinished) = line.strip_suffix(b"\n").map_or((line, "+"), |text| (text, ""));
            let range = offset.as_mut().map(|offset| {
                let start = std::mem::replace(offset, *offset + line.len() as u64);
                format!("@{start}-{offset}")
            });
            let range = range.unwrap_or_default();
            let encoded = match std::str::from_utf8(text) {
                Ok(text) if !text.ends_with('\r') => format!("{label}{unfinished}{range}] {text}\n"),
                _ => format!("{label}{unfinished}%{range}] {}\n", percent_encode(text, ESCAPED)),
            };
            // In one piece, since agents may share the file.
            self.0.write_all(encoded.as_bytes())?;
        }
        Ok(())
    }
}

impl<W: Write> Streams for Transcript<W> {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        self.output_at(origin, None, bytes)
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        writeln!(self.0, "{EVENT_PREFIX}{}", serde_json::to_string(event)?)
    }

    fn usage(&mut self, usage: &Usage) -> io::Result<()> {
        writeln!(self.0, "{USAGE_PREFIX}{}", serde_json::to_string(usage)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// One line of a transcript.
#[derive(Debug)]
pub enum Entry {
    Event(Box<Event>),
    Usage(Box<Usage>),
    Output { origin: Origin, offset: Option<u64>, bytes: Vec<u8> },
}

impl Entry {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let event = || serde_json::from_slice(line.strip_prefix(EVENT_PREFIX.as_bytes())?).ok();
        let usage = || serde_json::from_slice(line.strip_prefix(USAGE_PREFIX.as_bytes())?).ok();
        event().map(Self::Event).or_else(|| usage().map(Self::Usage)).or_else(|| parse_output(line))
    }
}

/// Delivers one line of a transcript, given without its newline. Returns false if it is no such line.
pub fn decode(line: &[u8], to: &mut dyn Streams) -> io::Result<bool> {
    match Entry::parse(line) {
        Some(Entry::Event(event)) => to.event(&event)?,
        Some(Entry::Usage(usage)) => to.usage(&usage)?,
        Some(Entry::Output { origin, bytes, .. }) => to.output(origin, &bytes)?,
        None => return Ok(false),
    }
    Ok(true)
}

fn parse_output(line: &[u8]) -> Option<Entry> {
    let end = memchr::memmem::find(line, b"] ")?;
    let label = std::str::from_utf8(line[..end].strip_prefix(b"[")?).ok()?;
    let (label, range) = label.split_once('@').map_or((label, None), |(label, range)| (label, Some(range)));
    let numbers = label.trim_end_matches(['!', '=', '+', '%']);
    let (rank, attempt) = numbers.split_once('.').unwrap_or((numbers, "0"));
    let stream = match label[numbers.len()..].chars().next() {
        Some('!') => Stream::Stderr,
        Some('=') => Stream::Metrics,
        _ => Stream::Stdout,
    };
    let origin = Origin { rank: rank.parse().ok()?, attempt: attempt.parse().ok()?, stream };
    let text = &line[end + 2..];
    let mut bytes = if label.contains('%') { percent_decode(text).collect() } else { text.to_vec() };
    if !label.contains('+') {
        bytes.push(b'\n');
    }
    // A full disk tears lines, and the next then runs into them.
    let start = |range: &str| {
        let (start, end) = range.split_once('-')?;
        start
            .parse::<u64>()
            .ok()
            .filter(|start| start.checked_add(bytes.len() as u64).is_some_and(|own| end.parse() == Ok(own)))
    };
    let offset = range.map_or(Some(None), |range| start(range).map(Some))?;
    Some(Entry::Output { origin, offset, bytes })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::EventKind;
    use crate::streams::Collected;

    #[test]
    fn any_bytes_survive_as_utf8_lines() {
        let mut rng = fastrand::Rng::with_seed(1);
        let alphabet = b"a%41] [\r\n\n\xff\0+!";
        for stream in Stream::ALL.repeat(200) {
            let origin = Origin { rank: 3, attempt: 2, stream };
            let bytes: Vec<u8> =
                (0..rng.usize(..40)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            let event = EventKind::warning("two\nlines").now();
            let mut transcript = Transcript(Vec::new());
            transcript.output_at(origin, rng.bool().then(|| rng.u64(..1_000)), &bytes).unwrap();
            transcript.event(&event).unwrap();

            let mut decoded = Collected::default();
            for line in String::from_utf8(transcript.0).unwrap().lines() {
                assert!(decode(line.as_bytes(), &mut decoded).unwrap(), "{line}");
            }
            assert_eq!(decoded.bytes_of(origin), bytes);
            assert_eq!(decoded.events, [event]);
        }
    }

    #[test]
    fn plain_lines_stay_readable_and_foreign_lines_are_left() {
        let mut transcript = Transcript(Vec::new());
        transcript
            .output(Origin { rank: 1, attempt: 0, stream: Stream::Stdout }, "50% é\n".as_bytes())
            .unwrap();
        assert_eq!(String::from_utf8(transcript.0).unwrap(), "[1] 50% é\n");
        for line in ["", "[INFO] hello", "runyard: error", "[0@0-6] hel[0@6-8] a", "exec format error"] {
            assert!(!decode(line.as_bytes(), &mut Collected::default()).unwrap());
        }
    }
}
