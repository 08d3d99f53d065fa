//! Reads what workers have appended to `RUNYARD_METRICS`: one JSON object a line.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use runyard_core::streams::{Origin, Stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::files::parse_names;
use crate::gaps::Remainder;
use crate::journal::{log_name, parse_log_name};
use crate::{Record, read_json, replace, replace_json, with_path};

pub use runyard_core::printed_metrics::UNREADABLE;

/// Of a line that cannot be read.
const NAMES_KEPT: usize = 100;
/// A longer line cannot be read.
const LINE_BYTES: u64 = 1 << 20;
/// Reading less than this again is cheaper than noting how far it was read.
const NOTED_BYTES: u64 = 32 << 10;
/// Python writes these, though JSON has no such numbers. They are read as text.
const NOT_FINITE: [(&str, f64); 3] =
    [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];
/// How `printf` and Python's `format` spell them.
const SPELLINGS: [(&str, &str); 4] =
    [("-nan", "NaN"), ("nan", "NaN"), ("inf", "Infinity"), ("-inf", "-Infinity")];

/// A line's moment, where `time` is the name of one of its metrics.
const STAMP: &str = "@time";
const TIME: &str = "time";
/// No run is older than this Unix time, so a smaller `time` is no moment of one.
const EARLIEST_SECONDS: f64 = 1e9;
/// How far a node's clock may be from others'.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_hours(24);

/// Metrics by name.
pub type Values = BTreeMap<String, Value>;

/// One line of one worker's.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Sample {
    pub rank: u32,
    pub attempt: u32,
    pub time: Option<Timestamp>,
    /// All but the line's moment.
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
    record: Record,
}

impl Record {
    pub fn metrics(&self) -> Metrics {
        Metrics { record: self.clone() }
    }
}

impl Metrics {
    /// Gives `each` every sample: by attempt, then by rank, then as they were written.
    pub fn series(&self, mut each: impl FnMut(Sample)) -> io::Result<()> {
        self.files()?
            .iter()
            .try_for_each(|(origin, rest)| self.read(*origin, rest.as_ref(), 0, &mut each).map(drop))
    }

    /// Each metric's last value, from the lowest rank that logs it. It writes nothing.
    pub fn latest(&self) -> io::Result<Values> {
        self.read_latest(false)
    }

    /// Like [`Self::latest`], and notes in the record how far a long series was read, so that later calls read only what is new.
    pub fn latest_with_bookmark(&self) -> io::Result<Values> {
        self.read_latest(true)
    }

    fn read_latest(&self, bookmarks: bool) -> io::Result<Values> {
        let mut files = Vec::from_iter(self.files()?);
        files.sort_by_key(|(origin, _)| (std::cmp::Reverse(origin.rank), origin.attempt));
        let mut latest = Values::new();
        for (origin, rest) in files {
            let path = self.record.logs_dir().join(log_name(origin) + ".latest");
            let Digest { length: known, mut values } = read_json(&path).unwrap_or_default();
            let length = self.read(origin, rest.as_ref(), known, |sample| values.extend(sample.values))?;
            let digest = Digest { length, values };
            if bookmarks && length - known > NOTED_BYTES && rest.is_none() {
                // The record may be another user's.
                let _ = replace_json(&path, &digest);
            }
            latest.extend(digest.values);
        }
        Ok(latest)
    }

    /// Whether some of the last attempt's metrics are missing, so that [`Self::latest`] may give earlier values.
    pub fn has_gap(&self) -> io::Result<bool> {
        let mut origins = Vec::from_iter(self.record.gaps()?.into_iter().map(|gap| gap.shortfall.origin));
        origins.retain(|origin| origin.stream == Stream::Metrics);
        let noted = read_json::<u32>(&self.gap_note()).ok();
        if origins.is_empty() && noted.is_none() {
            return Ok(false);
        }
        let state = self.record.state()?;
        let is_last = |Origin { rank, attempt, .. }: &Origin| {
            state
                .progress
                .starts
                .get(*rank as usize)
                .is_none_or(|starts| attempt.saturating_add(1) >= *starts)
        };
        Ok(noted == Some(state.launch) || origins.iter().any(is_last))
    }

    /// For a backend that has lost lines of the current launch, which may have been metrics.
    pub fn note_gap(&self) -> io::Result<()> {
        replace(&self.gap_note(), self.record.state()?.launch.to_string().as_bytes())
    }

    fn gap_note(&self) -> PathBuf {
        self.record.logs_dir().join("metrics.gap")
    }

    /// Each with what only a transcript has of it.
    fn files(&self) -> io::Result<BTreeMap<Origin, Option<Remainder>>> {
        let of_metrics = |name: &str| parse_log_name(name).filter(|origin| origin.stream == Stream::Metrics);
        let origins = parse_names(&self.record.logs_dir(), of_metrics)?;
        let mut files = BTreeMap::from_iter(origins.into_iter().map(|origin| (origin, None)));
        let remainders = self.record.remainders(|stream| stream == Stream::Metrics)?;
        files.extend(remainders.into_iter().map(|(origin, rest)| (origin, Some(rest))));
        Ok(files)
    }

    /// Reads from `start`, and returns where the last whole line ends.
    fn read(
        &self,
        origin: Origin,
        rest: Option<&Remainder>,
        start: u64,
        mut each: impl FnMut(Sample),
    ) -> io::Result<u64> {
        let path = self.record.logs_dir().join(log_name(origin));
        let created = LazyCell::new(|| self.record.header().ok().map(|header| header.created));
        let is_of_the_run = |time: &Timestamp| {
            created.is_none_or(|created| {
                created.duration_since(*time) < CLOCK_SKEW
                    && time.duration_since(Timestamp::now()) < CLOCK_SKEW
            })
        };
        let (file_length, rest) = rest.map_or((u64::MAX, &[][..]), |rest| (rest.file_length, &rest.bytes));
        let mut read = || {
            let mut written: Box<dyn Read> = Box::new(io::empty());
            if start < file_length {
                let mut file = File::open(&path)?;
                file.seek(SeekFrom::Start(start))?;
                written = Box::new(file.take(file_length - start));
            }
            let (mut file, mut line) = (BufReader::new(written.chain(rest)), Vec::new());
            let (mut position, mut end) = (start, start);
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
                // A line that has no end yet may still be on its way.
                let is_final = line.ends_with(b"\n") || line.len() as u64 == LINE_BYTES;
                let values = is_a_start.then(|| parse(&line)).flatten();
                if let Some(mut values) = values.or_else(|| is_final.then(|| unreadable(&line)).flatten()) {
                    let time = match values.remove(STAMP) {
                        Some(stamp) => moment(&stamp),
                        None => values
                            .get(TIME)
                            .and_then(moment)
                            .filter(is_of_the_run)
                            .inspect(|_| _ = values.remove(TIME)),
                    };
                    each(Sample { rank: origin.rank, attempt: origin.attempt, time, values });
                }
            }
        };
        read().map_err(with_path(&path))
    }
}

fn moment(value: &Value) -> Option<Timestamp> {
    let seconds = value.as_f64().filter(|seconds| *seconds >= EARLIEST_SECONDS)?;
    Timestamp::from_microsecond((seconds * 1e6) as i64).ok()
}

pub fn parse(line: &[u8]) -> Option<Values> {
    serde_json::from_slice(line).or_else(|_| serde_json::from_slice(&quote_not_finite(line))).ok()
}

/// Whatever stands in quotes before a colon counts as a name.
fn unreadable(line: &[u8]) -> Option<Values> {
    let name = |colon: usize| {
        let (quote, before) =
            line[..colon].trim_ascii_end().split_last().filter(|(last, _)| b"\"'".contains(last))?;
        let name = std::str::from_utf8(&before[memchr::memrchr(*quote, before)? + 1..]).ok()?;
        (![STAMP, TIME].contains(&name)).then(|| (name.to_owned(), UNREADABLE.into()))
    };
    let values = Values::from_iter(memchr::memchr_iter(b':', line).filter_map(name).take(NAMES_KEPT));
    (!values.is_empty()).then_some(values)
}

fn quote_not_finite(mut rest: &[u8]) -> Vec<u8> {
    let (mut quoted, mut in_text) = (Vec::new(), false);
    while let Some(byte) = rest.first() {
        let mut words = NOT_FINITE.iter().map(|(word, _)| (*word, *word)).chain(SPELLINGS);
        let word = words.find(|(word, _)| !in_text && rest.starts_with(word.as_bytes()));
        let length = word.map_or(if *byte == b'\\' { rest.len().min(2) } else { 1 }, |(word, _)| word.len());
        let quote = word.map(|_| b'"');
        let text = word.map_or(&rest[..length], |(_, meant)| meant.as_bytes());
        quoted.extend(quote.iter().chain(text).chain(&quote));
        in_text ^= *byte == b'"';
        rest = &rest[length..];
    }
    quoted
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;
    use crate::tests::record;
    use crate::{Header, Launch};
    use runyard_core::streams::Streams;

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
        let odd = json!({"time": 1e300, "a": "NaN", "b": "-Infinity", "NaN \" NaN": ["Infinity"]});
        assert_eq!(number(&odd["b"]), Some(f64::NEG_INFINITY));
        let first = json!(["2026-12-25T12:00:00.5Z", {"a": 0.1 + 0.2}]);
        assert_eq!(samples, [first, json!([null, {"long": UNREADABLE}]), json!([null, odd])]);
    }

    #[test]
    fn no_earlier_value_stands_in_for_one_that_is_not_json() {
        let (_dir, record) = record();
        log(&record, 0, 0, "{\"a\": 1, \"b\": 1, \"c\": 1, \"d\": 1, \"e\": 1}\n");
        log(&record, 0, 0, "{\"a\": nan, \"b\": -inf}\n{\"c\": .5}\n{'d': 2}\n{\"e\": ");
        let expected = json!({"a": "NaN", "b": "-Infinity", "c": UNREADABLE, "d": UNREADABLE, "e": 1});
        assert_eq!(json!(record.metrics().latest().unwrap()), expected);
    }

    #[test]
    fn a_time_that_is_no_moment_of_the_run_is_a_metric() {
        let (_dir, record) = record();
        let header = Header::new("a", "local", PathBuf::new(), Launch::new(0, String::new()));
        record.write_header(&header).unwrap();
        let now = header.created.as_second();
        let lines = [
            json!({"time": now}),
            json!({"time": 0.25}),
            json!({"time": 1.2e9}),
            json!({"@time": now, "time": now}),
        ];
        lines.iter().for_each(|line| log(&record, 0, 0, format!("{line}\n")));
        let mut samples = Vec::new();
        record
            .metrics()
            .series(|sample| samples.push(json!([sample.time.is_some(), sample.values.get("time")])))
            .unwrap();
        assert_eq!(json!(samples), json!([[true, null], [false, 0.25], [false, 1.2e9], [true, now]]));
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
        assert_eq!(fs::read_dir(record.logs_dir()).unwrap().count(), 1);
        assert_eq!(json!(record.metrics().latest_with_bookmark().unwrap()), json!({"rare": 1, "step": 1}));
        let file =
            File::options().write(true).open(record.logs_dir().join("rank0.attempt0.metrics")).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, b"{\"seen\": 2}", 0).unwrap();
        log(&record, 0, 0, ": 2}\n");
        assert_eq!(json!(record.metrics().latest().unwrap()), json!({"rare": 1, "step": 2}));
    }
}
