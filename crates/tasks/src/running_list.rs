//! The tasks that run on the leader's own node, in a file that tells the next leader which were killed with this one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::TaskId;

const NAME: &str = "running";

/// Each task's name and memory. A file that is missing or damaged has none.
pub fn read(dir: &Path) -> BTreeMap<String, u64> {
    let text = fs::read_to_string(dir.join(NAME)).unwrap_or_default();
    serde_json::from_str(text.lines().next().unwrap_or_default()).unwrap_or_default()
}

pub struct RunningList {
    path: PathBuf,
    file: Option<File>,
    listed: Vec<(TaskId, u64)>,
}

impl RunningList {
    pub fn new(dir: &Path) -> Self {
        Self { path: dir.join(NAME), file: None, listed: Vec::new() }
    }

    /// It is not synced, since it need only outlive this process. Nor is it cut short, for which NFS asks its server.
    pub fn update(&mut self, running: Vec<(TaskId, u64)>, name: impl Fn(TaskId) -> String) -> io::Result<()> {
        if running == self.listed {
            return Ok(());
        }
        self.listed = running;
        let named = BTreeMap::from_iter(self.listed.iter().map(|(task, memory)| (name(*task), memory)));
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(
                File::options().write(true).create(true).truncate(true).mode(0o644).open(&self.path)?,
            ),
        };
        file.write_all_at((serde_json::to_string(&named)? + "\n").as_bytes(), 0)
    }
}

impl Drop for RunningList {
    fn drop(&mut self) {
        if self.file.take().is_some() && self.listed.is_empty() {
            // If it stays, it lists nothing.
            let _ = fs::remove_file(&self.path);
        }
    }
}
