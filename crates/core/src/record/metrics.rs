//! Reads what workers have appended to `RUNYARD_METRICS`: one JSON object a line.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::journal::{log_name, parse_log_name};
use super::{Record, about, read_json, replace_json};
use crate::streams::{Origin, Stream};

/// A longer line is skipped.
const LINE_BYTES: u64 = 1 << 20;
/// Reading less than this again is cheaper than noting how far it was read.
const NOTED_BYTES: u64 = 32 << 10;
/// Python writes these, though JSON has no such numbers. They are read as text.
const NOT_FINITE: [(&str, f64); 3] =
    [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];

/// Metrics by name.
pub type Values = BTreeMap<String, Value>;

/// One line of one worker's.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Sample {
    pub rank: u32,
    pub attempt: u32,
    pub time: Option<Timestamp>,
    /// All but `time`.
    pub values: Values,
}

/// A metric as a number, which may be infinite or NaN.
pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| NOT_FINITE.iter().find(|(word, _)| value == word).map(|(_, number)| *number))
}

/// The latest values in the start of a file. Any reader may write this down, since all would write the truth.
#[derive(Default, Serialize, Deserialize)]
struct Digest {
    length: u64,
    values: Values,
}

#[derive(Debug, Clone)]
pub struct Metrics {
    dir: PathBuf,
}

impl Record {
    pub fn metrics(&self) -> Metrics {
        Metrics { dir: self.logs_dir() }
    }
}

impl Metrics {
    /// Gives `each` every sample: by attempt, then by rank, then as they were written.
    pub fn series(&self, mut each: impl FnMut(Sample)) -> io::Result<()> {
        self.origins()?.into_iter().try_for_each(|origin| self.read(origin, 0, &mut each).map(drop))
    }

    /// Each metric's last value, from the lowest rank that logs it. Of a long series, only what is new is read.
    pub fn latest(&self) -> io::Result<Values> {
        let mut origins = self.origins()?;
        origins.sort_by_key(|origin| (std::cmp::Reverse(origin.rank), origin.attempt));
        let mut latest = Values::new();
        for origin in origins {
            let path = self.dir.join(log_name(origin) + ".latest");
            let Digest { length: known, mut values } = read_json(&path).unwrap_or_default();
            let length = self.read(origin, known, |sample| values.extend(sample.values))?;
            let digest = Digest { length, values };
            if length - known > NOTED_BYTES {
                // The record may be another user's.
                let _ = replace_json(&path, &digest);
            }
            latest.extend(digest.values);
        }
        Ok(latest)
    }

    fn origins(&self) -> io::Result<Vec<Origin>> {
        let mut origins = Vec::new();
        for entry in fs::read_dir(&self.dir).map_err(about(&self.dir))? {
            origins.extend(entry?.file_name().to_str().and_then(parse_log_name));
        }
        origins.retain(|origin| origin.stream == Stream::Metrics);
        origins.sort_unstable();
        Ok(origins)
    }

    /// Reads from `start`, and returns where the last whole line ends.
    fn read(&self, origin: Origin, start: u64, mut each: impl FnMut(Sample)) -> io::Result<u64> {
        let path = self.dir.join(log_name(origin));
        let mut read = || {
            let (mut file, mut line, mut end) = (BufReader::new(File::open(&path)?), Vec::new(), start);
            let mut position = file.seek(SeekFrom::Start(start))?;
            loop {
                let is_a_start = position == end;
                line.clear();
                match (&mut file).take(LINE_BYTES).read_until(b'\n', &mut line)? {
                    0 => return Ok(end),
                    count => position += count as u64,
                }
                if line.ends_with(b"\n") {
                    end = position;
                }
                if let Some(mut values) = parse(&line).filter(|_| is_a_start) {
                    let seconds = values.remove("time").and_then(|time| time.as_f64());
                    let time = seconds.and_then(|time| Timestamp::from_microsecond((time * 1e6) as i64).ok());
                    each(Sample { rank: origin.rank, attempt: origin.attempt, time, values });
                }
            }
        };
        read().map_err(about(&path))
    }
}

fn parse(line: &[u8]) -> Option<Values> {
    serde_json::from_slice(line).or_else(|_| serde_json::from_slice(&quote_not_finite(line))).ok()
}

fn quote_not_finite(mut rest: &[u8]) -> Vec<u8> {
    let (mut quoted, mut in_text) = (Vec::new(), false);
    while let Some(byte) = rest.first() {
        let word = NOT_FINITE.iter().find(|(word, _)| !in_text && rest.starts_with(word.as_bytes()));
        let length = word.map_or(if *byte == b'\\' { rest.len().min(2) } else { 1 }, |(word, _)| word.len());
        let quote = word.map(|_| b'"');
        quoted.extend(quote.iter().chain(&rest[..length]).chain(&quote));
        in_text ^= *byte == b'"';
        rest = &rest[length..];
    }
    quoted
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::streams::Streams;

    fn record() -> (tempfile::TempDir, Record) {
        let dir = tempfile::tempdir().unwrap();
        let record = Record::at(dir.path());
        fs::create_dir(record.logs_dir()).unwrap();
        (dir, record)
    }

    fn log(record: &Record, rank: u32, attempt: u32, text: impl AsRef<[u8]>) {
        record.streams("a").output(Origin { attempt, rank, stream: Stream::Metrics }, text.as_ref()).unwrap();
    }

    #[test]
    fn bad_lines_cost_only_themselves() {
        let (_dir, record) = record();
        log(&record, 0, 0, b"{\"time\": 1798200000.5, \"a\": 0.30000000000000004}\n\xff\n[1]\n\n{\"torn\n");
        log(&record, 0, 0, " ".repeat(LINE_BYTES as usize) + "{\"long\": 1}\n");
        log(&record, 0, 0, r#"{"time": 1e300, "a": NaN, "b": -Infinity, "NaN \" NaN": [Infinity]}"#);
        let mut samples = Vec::new();
        record.metrics().series(|sample| samples.push(json!([sample.time, sample.values]))).unwrap();
        let odd = json!({"a": "NaN", "b": "-Infinity", "NaN \" NaN": ["Infinity"]});
        assert_eq!(number(&odd["b"]), Some(f64::NEG_INFINITY));
        assert_eq!(samples, [json!(["2026-12-25T12:00:00.5Z", {"a": 0.1 + 0.2}]), json!([null, odd])]);
    }

    #[test]
    fn the_latest_is_the_lowest_ranks_in_its_last_attempt() {
        let (_dir, record) = record();
        log(&record, 0, 0, "{\"loss\": 9, \"size\": 5}\n");
        log(&record, 0, 1, "{\"loss\": 2}\n{\"loss\": 1}\n");
        log(&record, 1, 2, "{\"loss\": 7, \"reward\": 3}\n");
        assert_eq!(json!(record.metrics().latest().unwrap()), json!({"loss": 1, "size": 5, "reward": 3}));
    }

    #[test]
    fn a_long_series_is_read_once_and_keeps_its_rare_metrics() {
        let (_dir, record) = record();
        log(&record, 0, 0, "{\"rare\": 1}\n".to_owned() + &"{\"step\": 1}\n".repeat(5_000) + "{\"step\"");
        assert_eq!(json!(record.metrics().latest().unwrap()), json!({"rare": 1, "step": 1}));
        let file =
            File::options().write(true).open(record.logs_dir().join("rank0.attempt0.metrics")).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, b"{\"seen\": 2}", 0).unwrap();
        log(&record, 0, 0, ": 2}\n");
        assert_eq!(json!(record.metrics().latest().unwrap()), json!({"rare": 1, "step": 2}));
    }
}
