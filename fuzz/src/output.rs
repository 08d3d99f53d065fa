//! What runyard reads back: transcripts, records, a dead worker's stderr, and Slurm's replies.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use runyard_core::stacks::{self, Condition, Stack};
use runyard_core::streams::{Collected, Origin, Stream, Streams};
use runyard_core::task_log::Line;
use runyard_core::transcript::{self, Transcript};
use runyard_record::{Filter, Record};
use runyard_tasks::journal::{self, JournalHistory};

use crate::{postmortem, replies};

const ORIGIN: Origin = Origin { rank: 0, attempt: 0, stream: Stream::Stdout };

pub fn transcript(input: &[u8]) {
    for line in input.split_inclusive(|byte| *byte == b'\n') {
        transcript::decode(line.trim_ascii_end(), &mut Collected::default()).unwrap();
        if let Some(decoded) = Line::decode(line) {
            assert!(decoded.text.len() < line.len());
        }
        let (line, mut encoded) = (Line { task: "encode/17", attempt: 2, text: line }, Vec::new());
        line.encode(&mut encoded);
        assert_eq!(Line::decode(&encoded), Some(line));
    }
    let (mut written, mut read) = (Transcript(Vec::new()), Collected::default());
    written.output(ORIGIN, input).unwrap();
    for line in String::from_utf8(written.0).unwrap().lines() {
        assert!(transcript::decode(line.as_bytes(), &mut read).unwrap());
    }
    assert_eq!(read.bytes_of(ORIGIN), input);
}

/// Every file of the record holds the input. Whatever the index then says, a log is delivered whole, and once.
pub fn record(input: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let record = Record::at(folder.path());
    let journals =
        ["index", "events", "usage"].map(|kind| record.agents_dir().join(format!("launch0.node0.a.{kind}")));
    let logs = Stream::ALL.map(|stream| record.logs_dir().join(format!("rank0.attempt0.{}", stream.name())));
    for path in journals.into_iter().chain(logs).chain([record.tasks_dir().join("journal.1")]) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, input).unwrap();
    }
    let mut read = Collected::default();
    record.reader(Filter::default()).read_to_end(&mut read).unwrap();
    assert_eq!(read.bytes_of(ORIGIN), input);

    let (mut reader, mut tail) = (record.reader(Filter::default()), Collected::default());
    reader.keep_last_lines(2).and_then(|()| reader.read_to_end(&mut tail)).unwrap();
    assert!(input.ends_with(&tail.bytes_of(ORIGIN)));
    assert!(record.last_lines(3).unwrap().len() <= 3);

    let mut logged = std::collections::BTreeSet::new();
    record.metrics().series(|sample| logged.extend(sample.values.into_keys())).unwrap();
    assert!(record.metrics().latest().unwrap().keys().eq(&logged));
    record.latest_usage().unwrap();
    record.output_times(|_, _| ()).unwrap();
    let mut history = JournalHistory::new(0);
    journal::read(&record.tasks_dir(), |entry| _ = history.note(&entry)).unwrap();
}

pub fn stderr(input: &[u8]) {
    for status in [1 << 8, 3 << 8, libc::SIGABRT].map(ExitStatus::from_raw) {
        let death =
            postmortem::Death { status, stderr: input, out_of_memory: false, listened_on: Some(29_500) };
        let cause = postmortem::examine(&death).unwrap().cause;
        // A cause goes into the run's state, which must stay small.
        assert!(cause.message.len() + cause.stderr.concat().len() < 8 << 10);
        assert!(!cause.message.is_empty());
    }
    let text = String::from_utf8_lossy(input);
    let stack = |(rank, dump)| Stack {
        ranks: vec![rank],
        condition: Condition::Alive,
        frames: stacks::frames_in(dump).collect(),
        ..Stack::default()
    };
    let groups = stacks::group((0..).zip(text.split("\n\n")).map(stack));
    assert_eq!(groups.iter().map(|group| group.ranks.len()).sum::<usize>(), text.split("\n\n").count());
    assert!(!stacks::summary(&groups).is_empty());
}

pub fn slurm(input: &[u8]) {
    let reply = String::from_utf8_lossy(input);
    let lines = reply.lines().count();
    assert!(replies::queue(&reply, |script, index| Some(format!("{script}+{index}"))).len() <= lines);
    assert!(replies::steps(&reply).len() <= lines);
    assert!(replies::accounts(&reply).len() <= lines * replies::MOST_ELEMENTS);
}
