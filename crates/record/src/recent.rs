//! Reads the newest of a record from the ends of its files, at a cost that does not grow with the run's age.

use std::collections::{BTreeMap, HashMap};
use std::io;

use itertools::Itertools;
use runyard_core::streams::{Origin, Stream};
use runyard_core::usage::Usage;
use serde::Serialize;

use crate::journal::{INDEX_SUFFIX, Mark, USAGE_SUFFIX, log_name};
use crate::{Record, read_end};

const INDEX_BYTES: u64 = 512 * Mark::BYTES as u64;
const LOG_BYTES: u64 = 16 << 10;
/// Enough for a usual sample, and then for one of a node with thousands of workers.
const USAGE_BYTES: [u64; 2] = [8 << 10, 2 << 20];

/// A line of a worker's, with whatever control characters it had.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct OutputLine {
    #[serde(flatten)]
    pub origin: Origin,
    pub text: String,
}

impl Record {
    /// Each node's last sample, by its name.
    pub fn latest_usage(&self) -> io::Result<BTreeMap<String, Usage>> {
        let mut samples: Vec<Usage> = Vec::new();
        for path in self.journals_ending(USAGE_SUFFIX)? {
            for most in USAGE_BYTES {
                let (_, bytes) = read_end(&path, most, |length| length)?;
                let mut lines = bytes.rsplit(|byte| *byte == b'\n');
                if let Some(usage) = lines.find_map(|line| serde_json::from_slice(line).ok()) {
                    samples.push(usage);
                    break;
                }
            }
        }
        samples.sort_by_key(|usage| usage.time);
        Ok(samples.into_iter().map(|usage| (usage.node.clone(), usage)).collect())
    }

    /// At most `count` of the lines that were printed last, in order. Of a very long line, the end.
    pub fn last_lines(&self, count: usize) -> io::Result<Vec<OutputLine>> {
        let mut marks: HashMap<Origin, Vec<Mark>> = HashMap::new();
        for path in self.journals_ending(INDEX_SUFFIX)? {
            let whole_marks = |length| length - length % Mark::BYTES as u64;
            let (_, bytes) = read_end(&path, INDEX_BYTES, whole_marks)?;
            for mark in bytes.as_chunks().0.iter().map(Mark::decode).filter(|mark| !mark.closed) {
                marks.entry(mark.origin).or_default().push(mark);
            }
        }
        let logs =
            marks.into_values().sorted_by_key(|marks| std::cmp::Reverse(marks[marks.len() - 1].micros));

        let mut lines = Vec::new();
        for marks in logs.take(count) {
            let Mark { origin, length: indexed, .. } = marks[marks.len() - 1];
            let path = self.logs_dir().join(log_name(origin));
            let (mut end, bytes) = match read_end(&path, LOG_BYTES, |length| length.min(indexed)) {
                // On NFS an index can be ahead of its log.
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                read => read?,
            };
            let is_cut = end > 0;
            for (place, line) in bytes.split_inclusive(|byte| *byte == b'\n').enumerate() {
                end += line.len() as u64;
                if place == 0 && is_cut && line.len() < bytes.len() {
                    continue;
                }
                let mark = &marks[marks.partition_point(|mark| mark.length < end).min(marks.len() - 1)];
                let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(line)).into_owned();
                lines.push((mark.micros, OutputLine { origin, text }));
            }
        }
        for (origin, rest) in self.remainders(|stream| stream != Stream::Metrics)? {
            let text = String::from_utf8_lossy(&rest.bytes);
            let last = text.lines().skip(text.lines().count().saturating_sub(count));
            lines.extend(last.map(|text| (i64::MAX, OutputLine { origin, text: text.to_owned() })));
        }
        lines.sort_by_key(|(micros, line)| (*micros, line.origin));
        Ok(lines.drain(lines.len().saturating_sub(count)..).map(|(_, line)| line).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;

    use jiff::Timestamp;

    use super::*;
    use crate::tests::record;
    use runyard_core::streams::Streams;
    use runyard_core::usage::WorkerUsage;

    fn tear(record: &Record, journal: &str) {
        let mut file = File::options().append(true).open(record.agents_dir().join(journal)).unwrap();
        file.write_all(b"{torn").unwrap();
    }

    #[test]
    fn the_last_lines_of_long_logs_are_in_order_across_nodes() {
        let (_dir, record) = record();
        let mut agents = [record.streams("a"), record.streams("b")];
        for step in 0..9_000 {
            let (rank, streams) = (step % 2, &mut agents[step as usize % 2]);
            streams.set_time(Timestamp::from_second(step.into()).unwrap());
            let origin = Origin { attempt: 0, rank, stream: Stream::Stdout };
            streams.output(origin, format!("step {step}\n").as_bytes()).unwrap();
            streams.flush().unwrap();
        }
        tear(&record, "a.index");
        let lines: Vec<String> = record.last_lines(3).unwrap().into_iter().map(|line| line.text).collect();
        assert_eq!(lines, ["step 8997", "step 8998", "step 8999"]);
    }

    #[test]
    fn the_latest_sample_is_the_last_whole_one_of_a_nodes_newest_agent() {
        let (_dir, record) = record();
        let sample = |second, workers| Usage {
            time: Timestamp::from_second(second).unwrap(),
            node: "n".into(),
            workers: vec![WorkerUsage::default(); workers],
            ..Usage::default()
        };
        record.streams("b").usage(&sample(1, 1)).unwrap();
        [2, 3].into_iter().for_each(|second| record.streams("a").usage(&sample(second, 1_000)).unwrap());
        tear(&record, "a.usage");
        assert_eq!(Vec::from_iter(record.latest_usage().unwrap().into_values()), [sample(3, 1_000)]);
    }
}
