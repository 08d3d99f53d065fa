//! What a snapshot has of the files that git ignores.

use std::fs::{self, Metadata};
use std::io::Read;
use std::path::{Path, PathBuf};

use runyard_core::checkpoints::is_checkpoint;
use runyard_core::links::UNREADABLE;

use super::{
    INPUT_ENTRIES, Reach, SMALL_FILE_BYTES, Scan, Snapshot, is_module, is_output_folder, relative, spend,
};
use crate::Result;

/// How many links stand for the files of one ignored folder that nodes cannot reach.
const UNREADABLE_PER_FOLDER: usize = 500;
const SQLITE: &[u8] = b"SQLite format 3\0";

/// An earlier run of the job's script, in the project itself, that wrote a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Writer {
    /// It may have been a trial of this job, or the step before it.
    OtherArguments,
    /// Its arguments differ only in numbers.
    Trial,
}

impl Scan<'_> {
    /// Keeps from workers the checkpoints that their script wrote earlier, so that a trial is not where every run starts.
    fn withholds(&mut self, path: &Path, entry: &Metadata) -> bool {
        let shown = relative(path, &self.snapshot.scope.folder);
        if entry.is_dir() || !is_checkpoint(&shown) || self.snapshot.scope.named.contains(path) {
            return false;
        }
        match entry.modified().ok().and_then(self.rules.writer) {
            Some(Writer::Trial) => {}
            // Either guess could be wrong, so a worker that wants the file fails and the user decides.
            Some(Writer::OtherArguments) => {
                self.snapshot.links.insert(path.to_owned(), UNREADABLE.into());
            }
            None => return false,
        }
        self.snapshot.outputs.push(shown);
        self.snapshot.left_out.insert(path.to_owned());
        true
    }

    /// SQLite reads a file even to add to it, so an empty one cannot stand for a database that the job mentions.
    fn is_own_database(&self, path: &Path) -> bool {
        let mut start = [0; SQLITE.len()];
        path.file_name().is_some_and(|name| self.snapshot.mentions.names.contains(name))
            && !self.whole(path).is_symlink()
            && fs::File::open(self.whole(path)).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *SQLITE
    }

    fn leave_partial(&mut self, folder: PathBuf) {
        self.snapshot.left_out.insert(folder.clone());
        if !is_output_folder(&folder) {
            self.snapshot.partial.insert(folder);
        }
    }

    pub(super) fn add_ignored(&mut self, path: PathBuf, entry: &Metadata) -> Result<()> {
        let is_reached = self.rules.reach != Reach::Nothing;
        // Python reads these whenever it looks for a package's metadata.
        if !is_reached && path.extension().is_some_and(|kind| kind == "egg-info") {
            self.snapshot.left_out.insert(path);
            return Ok(());
        }
        if self.withholds(&path, entry) {
            return Ok(());
        }
        if !entry.is_dir() {
            let (size, is_module) = (entry.len(), is_module(&path));
            let budget = if is_module { &mut self.code_bytes } else { &mut self.input_bytes };
            let is_small =
                entry.is_symlink() || ((is_module || size <= SMALL_FILE_BYTES) && spend(budget, size));
            let is_readable = || entry.is_symlink() || fs::File::open(self.whole(&path)).is_ok();
            if (size == 0 || (is_small && (is_reached || self.is_own_database(&path)))) && is_readable() {
                self.snapshot.inputs.insert(path);
            } else if !is_reached && entry.is_symlink() && self.whole(&path).is_dir() {
                self.snapshot.folders.insert(path.clone());
                self.leave_partial(path);
            } else if is_reached || self.snapshot.links.len() < 2 * INPUT_ENTRIES {
                self.link(&path);
            } else {
                self.snapshot.left_out.insert(path);
            }
            return Ok(());
        }
        let count = || self.walk(&self.whole(&path), false).take(self.input_entries + 1).count();
        let most = match is_reached {
            true if count() > self.input_entries => {
                self.link(&path);
                return Ok(());
            }
            true => usize::MAX,
            false => self.input_entries.min(UNREADABLE_PER_FOLDER),
        };
        let entries = self.entries(&path, most)?;
        self.input_entries = self.input_entries.saturating_sub(entries.len());
        if !is_reached && (most == 0 || !entries.is_empty()) {
            self.snapshot.left_out.insert(path.clone());
        }
        if !is_reached && fs::read_dir(self.whole(&path)).is_ok_and(|mut all| all.nth(most).is_some()) {
            self.leave_partial(path.clone());
        }
        let added =
            |snapshot: &Snapshot| snapshot.inputs.len() + snapshot.links.len() + snapshot.folders.len();
        let (before, outputs) = (added(&self.snapshot), self.snapshot.outputs.len());
        entries.into_iter().try_for_each(|(path, entry)| self.add_ignored(path, &entry))?;
        // An empty `out/checkpoint-500` would still be taken for a checkpoint.
        let was_output = added(&self.snapshot) == before && self.snapshot.outputs.len() > outputs;
        if !was_output || path.parent().is_some_and(|parent| self.snapshot.folders.contains(parent)) {
            self.snapshot.folders.insert(path);
        }
        Ok(())
    }
}
