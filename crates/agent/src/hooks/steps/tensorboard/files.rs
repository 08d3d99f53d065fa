//! Which event files are a worker's, and their scalars as lines of its metrics.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use runyard_core::printed_metrics::metric_value;
use runyard_host::processes;
use serde_json::Map;

use super::event_file::{EventFile, Scalar};
use crate::folders::{CLOCK_TICK, Written};
use crate::output::worker_metrics;

/// A name goes on with the time, the host and, from most writers, the process's id.
pub(super) const PREFIX: &str = "events.out.tfevents.";

/// Folders whose tags never go without their name, whichever writer is first.
const HELD_OUT: [&str; 5] = ["eval", "test", "val", "valid", "validation"];

pub(super) struct WorkerFiles {
    pid: i32,
    pub began: SystemTime,
    /// Where its Pythons list the files that they write.
    list: Option<PathBuf>,
    pub has_listed: bool,
    files: Vec<EventFile>,
    /// The folder in which each tag came first.
    folders: HashMap<String, PathBuf>,
}

impl WorkerFiles {
    pub fn new(pid: i32, began: SystemTime, list: Option<PathBuf>) -> Self {
        Self { pid, began, list, has_listed: false, files: Vec::new(), folders: HashMap::new() }
    }

    pub fn has_any(&self) -> bool {
        !self.files.is_empty() || self.list.as_ref().is_some_and(|list| list.exists())
    }

    pub fn read_list(&mut self) {
        let listed =
            self.list.as_ref().and_then(|list| std::fs::read_to_string(list).ok()).unwrap_or_default();
        self.has_listed = !listed.is_empty();
        listed
            .split_inclusive('\0')
            .filter_map(|path| path.strip_suffix('\0'))
            .for_each(|path| self.add(path.into()));
    }

    fn add(&mut self, path: PathBuf) {
        if self.files.iter().all(|known| known.path != path) {
            self.files.push(EventFile::new(path));
        }
    }

    /// Takes a file that was found if it is this worker's. Other runs write to other folders than the output folder too.
    pub fn offer(&mut self, file: Written) {
        let name = file.path.file_name().unwrap_or_default().to_string_lossy();
        let Some((made, rest)) = name.strip_prefix(PREFIX).and_then(|name| name.split_once('.')) else {
            return;
        };
        let began = self.began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let is_own =
            |pid: i32| pid == self.pid || processes::stat(pid).is_some_and(|it| it.session == self.pid);
        let after_host = rest.strip_prefix(&runyard_host::host_name()).unwrap_or_default();
        let is_by_it = after_host.split('.').filter_map(|part| part.parse().ok()).any(is_own);
        let is_new =
            made.parse().is_ok_and(|made: u64| made >= began) && file.time + CLOCK_TICK >= self.began;
        if is_new && (is_by_it || file.root == 0) && !self.has_listed {
            self.add(file.path);
        }
    }

    /// The lines for all that is new, in the order of their times.
    pub fn read(&mut self) -> Vec<u8> {
        let mut scalars = Vec::new();
        for file in &mut self.files {
            let folder = file.path.parent().unwrap_or(Path::new("")).to_owned();
            if let Err(error) = file.read(|scalar| scalars.push((scalar, folder.clone()))) {
                tracing::trace!(%error, "cannot read an event file");
            }
        }
        scalars.sort_by(|a, b| a.0.time.total_cmp(&b.0.time));
        // Lightning writes this placeholder at step 0 of every attempt.
        scalars.retain(|(it, _)| it.tag != "step" && !(it.tag == "hp_metric" && it.value == -1.0));
        let line = |(Scalar { time, step, mut tag, value }, folder): (Scalar, PathBuf)| {
            // Writers for training and for validation often have the same tags.
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            let is_held_out = name.rsplit('_').next().is_some_and(|word| HELD_OUT.contains(&word));
            if is_held_out || *self.folders.entry(tag.clone()).or_insert_with(|| folder.clone()) != folder {
                tag = format!("{name}/{tag}");
            }
            worker_metrics::line(
                time,
                Map::from_iter([("step".to_owned(), step.into()), (tag, metric_value(value))]),
            )
        };
        scalars.into_iter().flat_map(line).collect()
    }
}
