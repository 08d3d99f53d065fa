//! Copies one pod's log into the record, each line once.
//!
//! The agent numbers the lines of its transcript. So any client, at any time and from any source, can tell which
//! lines the record has, and which the cluster has lost.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use jiff::Timestamp;
use runyard_core::event::{Event, EventKind};
use runyard_core::streams::{Origin, Streams};
use runyard_core::transcript;
use runyard_core::usage::Usage;
use runyard_record::{FileStreams, Record, open_log, read_json, replace_json, with_path};
use serde::{Deserialize, Serialize};

/// The last line of an agent that has ended in good order.
pub const END: &str = "end";

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The number of the last line in the record. The first is 1.
    pub line: u64,
    pub time: Option<Timestamp>,
    /// Of the last line that was no part of the transcript.
    stray_time: Option<Timestamp>,
    /// Nothing more will come.
    pub is_complete: bool,
}

/// What to do about lines that are missing.
#[derive(Clone, Copy, PartialEq)]
pub enum Gaps {
    Stop,
    Mark,
}

pub struct Mirror {
    pub record: Record,
    pub launch: u32,
    pub node: u32,
    pub pod: String,
    pub cursor_path: PathBuf,
}

impl Mirror {
    pub fn cursor(&self) -> io::Result<Cursor> {
        match read_json(&self.cursor_path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Cursor::default()),
            cursor => cursor,
        }
    }

    /// Takes whole lines, each with its time in front. Returns false if it stopped at a gap.
    pub fn append(&self, lines: &[u8], gaps: Gaps) -> io::Result<bool> {
        self.advance(|cursor, batch| {
            let (known_strays, mut strays, mut is_whole) = (cursor.stray_time, Vec::new(), true);
            for (time, line) in lines.split(|byte| *byte == b'\n').filter_map(leading::<Timestamp>) {
                let Some((number, text)) = leading::<u64>(line).filter(|(_, text)| is_transcript(text))
                else {
                    if Some(time) > known_strays {
                        strays.extend([line, b"\n"].concat());
                        cursor.stray_time = cursor.stray_time.max(Some(time));
                    }
                    continue;
                };
                if number <= cursor.line {
                    continue;
                }
                batch.time = time;
                if let missing @ 1.. = number - cursor.line - 1 {
                    if gaps == Gaps::Stop {
                        is_whole = false;
                        break;
                    }
                    if cursor.line > 0 {
                        self.record.metrics().note_gap()?;
                    }
                    batch.warn(format!(
                        "{missing} line(s) from {} are missing here: the cluster has rotated its log; \
                         `-o output_claim=NAME` keeps whole logs",
                        self.pod
                    ))?;
                }
                transcript::decode(text, batch)?;
                (cursor.line, cursor.time) = (number, Some(time));
                cursor.is_complete |= text == END.as_bytes();
            }
            if !strays.is_empty() {
                let path = self.record.backend_log(self.launch);
                open_log(&path)?.write_all(&strays).map_err(with_path(&path))?;
            }
            Ok(is_whole)
        })
    }

    /// Notes that nothing more will come, and why some of it may be missing.
    pub fn close(&self, loss: Option<&str>) -> io::Result<()> {
        self.advance(|cursor, batch| match (std::mem::replace(&mut cursor.is_complete, true), loss) {
            (false, Some(loss)) => {
                self.record.metrics().note_gap()?;
                batch.warn(format!("the last lines from {} may be missing: {loss}", self.pod))
            }
            _ => Ok(()),
        })
    }

    /// The lock makes whichever client holds it the one writer of this pod's files.
    fn advance<T>(&self, step: impl FnOnce(&mut Cursor, &mut LineWriter) -> io::Result<T>) -> io::Result<T> {
        let path = self.cursor_path.with_added_extension("lock");
        let _lock =
            File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(with_path(&path))?;
        let before = self.cursor()?;
        let mut cursor = before.clone();
        let streams =
            self.record.streams(&(crate::api::names::log_prefix(self.launch, self.node) + &self.pod));
        let mut batch = LineWriter { streams, time: Timestamp::now(), held: None };
        let result = step(&mut cursor, &mut batch)?;
        batch.flush()?;
        if cursor != before {
            replace_json(&self.cursor_path, &cursor)?;
        }
        Ok(result)
    }
}

/// A line's first word, parsed, and the rest.
fn leading<T: std::str::FromStr>(line: &[u8]) -> Option<(T, &[u8])> {
    let space = line.iter().position(|byte| *byte == b' ')?;
    Some((std::str::from_utf8(&line[..space]).ok()?.parse().ok()?, &line[space + 1..]))
}

fn is_transcript(text: &[u8]) -> bool {
    text.starts_with(b"[") || text.starts_with(b"runyard: ") || text == END.as_bytes()
}

/// Joins a worker's consecutive lines into one write, and gives everything the time that the pod's log gave it.
struct LineWriter {
    streams: FileStreams,
    time: Timestamp,
    held: Option<(Origin, Timestamp, Vec<u8>)>,
}

/// Lines further apart than this are written apart, so that other nodes' lines can come between them.
const JOINED: jiff::SignedDuration = jiff::SignedDuration::from_millis(5);

impl LineWriter {
    fn warn(&mut self, message: String) -> io::Result<()> {
        self.event(&EventKind::warning(message).now())
    }

    fn write_held(&mut self) -> io::Result<()> {
        let Some((origin, time, bytes)) = self.held.take() else { return Ok(()) };
        self.streams.set_time(time);
        self.streams.output(origin, &bytes)
    }
}

impl Streams for LineWriter {
    fn output(&mut self, origin: Origin, bytes: &[u8]) -> io::Result<()> {
        match &mut self.held {
            Some((from, since, held)) if *from == origin && self.time.duration_since(*since) < JOINED => {
                held.extend_from_slice(bytes);
            }
            _ => {
                self.write_held()?;
                self.held = Some((origin, self.time, bytes.to_vec()));
            }
        }
        Ok(())
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        // A reader that is following must not see the event before the output that led to it.
        self.flush()?;
        self.streams.event(&Event { time: self.time, kind: event.kind.clone() })
    }

    fn usage(&mut self, usage: &Usage) -> io::Result<()> {
        self.streams.usage(usage)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.write_held()?;
        self.streams.flush()
    }
}

#[cfg(test)]
mod tests {
    use runyard_core::streams::{Collected, Stream};
    use runyard_record::Filter;

    use super::*;

    fn mirror(dir: &tempfile::TempDir) -> Mirror {
        let record = Record::at(dir.path());
        [record.agents_dir(), record.logs_dir(), record.state_dir()]
            .iter()
            .for_each(|dir| std::fs::create_dir_all(dir).unwrap());
        Mirror { record, launch: 0, node: 0, pod: "pod-0".into(), cursor_path: dir.path().join("cursor") }
    }

    fn lines(numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
        numbers
            .into_iter()
            .flat_map(|number| format!("2026-01-01T00:00:00Z {number} [0] {number}\n").into_bytes())
            .collect()
    }

    fn recorded(mirror: &Mirror) -> (String, Vec<String>) {
        let mut all = Collected::default();
        mirror.record.reader(Filter::default()).read(&mut all).unwrap();
        let bytes = all.bytes_of(Origin { attempt: 0, rank: 0, stream: Stream::Stdout });
        (String::from_utf8(bytes).unwrap(), all.events.iter().map(|event| event.kind.to_string()).collect())
    }

    #[test]
    fn racing_clients_with_overlapping_reads_write_each_line_once() {
        let dir = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for step in [3, 5, 7] {
                let mirror = mirror(&dir);
                scope.spawn(move || {
                    for end in (step..=105).step_by(step as usize) {
                        assert!(mirror.append(&lines(1..=end), Gaps::Stop).unwrap());
                    }
                });
            }
        });
        let expected: String = (1..=105).map(|number| format!("{number}\n")).collect();
        assert_eq!(recorded(&mirror(&dir)), (expected, Vec::new()));
    }

    #[test]
    fn a_gap_is_filled_or_else_counted() {
        let dir = tempfile::tempdir().unwrap();
        let mirror = mirror(&dir);
        assert!(!mirror.append(&lines([1, 3]), Gaps::Stop).unwrap());
        assert!(mirror.append(&lines([2]), Gaps::Stop).unwrap());
        assert!(mirror.append(&lines([1, 3, 7]), Gaps::Mark).unwrap());
        mirror.close(Some("its pod is gone")).unwrap();
        mirror.close(Some("its pod is gone")).unwrap();
        let (output, events) = recorded(&mirror);
        assert_eq!((output.as_str(), events.len()), ("1\n2\n3\n7\n", 2));
        assert!(events[0].contains("3 line(s) from pod-0 are missing"), "{events:?}");
    }

    #[test]
    fn other_lines_go_to_the_backend_log_once() {
        let dir = tempfile::tempdir().unwrap();
        let mirror = mirror(&dir);
        let log = b"2026-01-01T00:00:00.1Z 404 not found\n2026-01-01T00:00:00.2Z 1 end\n";
        (0..2).for_each(|_| assert!(mirror.append(log, Gaps::Stop).unwrap()));
        assert_eq!(std::fs::read_to_string(mirror.record.backend_log(0)).unwrap(), "404 not found\n");
        assert!(mirror.cursor().unwrap().is_complete);
    }
}
