//! How each task ended, as JSON lines. Each leader appends to a file of its own, and starts from all the earlier ones.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use runyard_record::{Appender, Budget, Syncer};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "journal.";
/// What is kept in memory until it is synced, and while the disk refuses it.
const UNSYNCED_BYTES: usize = 4 << 20;
const REFUSED_BYTES: usize = 256 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TaskMark {
    Succeeded,
    Failed,
    HeldBack,
    /// No end: an attempt has failed, and used a retry.
    Retried,
    /// No end: an attempt has run out of memory, and the next gets more.
    Enlarged,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JournalEntry {
    /// Such as `encode/17`.
    pub task: String,
    pub state: TaskMark,
    /// A resume gives the tasks that did not succeed in earlier launches a new start.
    pub launch: u32,
    /// How often it has been started.
    pub attempts: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The message with `{}` for the task's item, by which failures are grouped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
}

impl JournalEntry {
    pub fn new(task: String, state: TaskMark, launch: u32, attempts: u32) -> Self {
        Self { task, state, launch, attempts, node: None, seconds: None, message: None, pattern: None }
    }
}

/// What the journal says of one task.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Past {
    pub end: Option<TaskMark>,
    pub attempts: u32,
    pub retries_used: u16,
    /// The memory that it had when it was killed with a leader.
    pub killed_with: Option<u64>,
}

/// What the journal says to a leader of one launch.
#[derive(Debug, Default)]
pub struct JournalHistory {
    launch: u32,
    stages: FxHashMap<String, FxHashMap<u64, Past>>,
}

impl JournalHistory {
    pub fn new(launch: u32) -> Self {
        Self { launch, stages: FxHashMap::default() }
    }

    /// Give it entries in order. Returns whether this one counts in this launch.
    pub fn note(&mut self, entry: &JournalEntry) -> bool {
        let launch = self.launch;
        let Some(past) = self.past_of(&entry.task) else { return false };
        past.attempts = past.attempts.max(entry.attempts);
        match entry.state {
            _ if past.end.is_some() => return false,
            TaskMark::Succeeded => past.end = Some(TaskMark::Succeeded),
            _ if entry.launch != launch => return false,
            TaskMark::Retried => past.retries_used = past.retries_used.saturating_add(1),
            TaskMark::Enlarged => {}
            end @ (TaskMark::Failed | TaskMark::HeldBack) => past.end = Some(end),
        }
        true
    }

    /// The task ran beside a leader that was killed, and had that much memory.
    pub fn note_killed(&mut self, task: &str, memory: u64) {
        if let Some(past) = self.past_of(task) {
            past.killed_with = Some(memory);
        }
    }

    fn past_of(&mut self, task: &str) -> Option<&mut Past> {
        let (stage, number) = task.split_once('/').unwrap_or((task, "0"));
        Some(self.stages.entry(stage.to_owned()).or_default().entry(number.parse().ok()?).or_default())
    }

    /// By the number of each task's first item.
    pub(crate) fn take_stage(&mut self, stage: &str) -> FxHashMap<u64, Past> {
        self.stages.remove(stage).unwrap_or_default()
    }
}

/// Gives `visit` every entry in the folder, oldest first. A torn or damaged line costs that entry only.
pub fn read(dir: &Path, mut visit: impl FnMut(JournalEntry)) -> io::Result<()> {
    let mut files: Vec<(u64, PathBuf)> = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let epoch = entry.file_name().to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse().ok());
        files.extend(epoch.map(|epoch| (epoch, entry.path())));
    }
    files.sort_unstable();
    for (_, path) in files {
        let (mut file, mut line) = (BufReader::new(File::open(path)?), Vec::new());
        while file.read_until(b'\n', &mut line)? > 0 {
            serde_json::from_slice(&line).into_iter().for_each(&mut visit);
            line.clear();
        }
    }
    Ok(())
}

/// One leader's file. It is synced about once a second, and what a full disk refuses is written when there is room.
pub struct JournalWriter {
    file: Arc<Appender>,
    unwritten: Vec<u8>,
    _syncer: Syncer,
}

impl JournalWriter {
    /// `epoch` is that of the leader's lease. The file is made by the first entry. `on_error` is called, on any thread,
    /// when the disk starts to refuse it.
    pub fn new(
        dir: &Path,
        epoch: u64,
        on_error: impl Fn(&io::Error) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let syncer = Syncer::start(on_error)?;
        let file =
            syncer.open(dir.join(format!("{PREFIX}{epoch}")), &Budget::new(UNSYNCED_BYTES, REFUSED_BYTES));
        Ok(Self { file, unwritten: Vec::new(), _syncer: syncer })
    }

    pub fn push(&mut self, entry: &JournalEntry) {
        if serde_json::to_writer(&mut self.unwritten, entry).is_ok() {
            self.unwritten.push(b'\n');
        }
    }

    pub fn flush(&mut self) {
        if !self.unwritten.is_empty() {
            self.file.append(&self.unwritten);
            self.unwritten.clear();
        }
    }
}

impl Drop for JournalWriter {
    fn drop(&mut self) {
        // `on_error` has been told.
        let _ = self.file.sync();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(task: &str, state: TaskMark, launch: u32) -> JournalEntry {
        JournalEntry::new(task.into(), state, launch, 1)
    }

    #[test]
    fn files_are_read_in_the_order_of_their_leads_without_torn_lines() {
        let dir = tempfile::tempdir().unwrap();
        for epoch in [10, 9] {
            let mut writer = JournalWriter::new(dir.path(), epoch, |_| ()).unwrap();
            writer.push(&entry(&format!("a/{epoch}"), TaskMark::Succeeded, 0));
            writer.unwritten.extend(br#"{"task":"a/1","sta"#);
            writer.flush();
        }
        let mut tasks = Vec::new();
        read(dir.path(), |entry| tasks.push(entry.task)).unwrap();
        assert_eq!(tasks, ["a/9", "a/10"]);
    }

    #[test]
    fn a_resume_keeps_successes_only() {
        let entries = [("a/0", TaskMark::Succeeded), ("a/1", TaskMark::Retried), ("a/1", TaskMark::Failed)];
        let pasts = [0, 1].map(|launch| {
            let mut history = JournalHistory::new(launch);
            entries.iter().for_each(|(task, state)| _ = history.note(&entry(task, *state, 0)));
            let stage = history.take_stage("a");
            [0, 1].map(|number| (stage[&number].end, stage[&number].retries_used))
        });
        assert_eq!(pasts[0], [(Some(TaskMark::Succeeded), 0), (Some(TaskMark::Failed), 1)]);
        assert_eq!(pasts[1], [(Some(TaskMark::Succeeded), 0), (None, 0)]);
    }
}
