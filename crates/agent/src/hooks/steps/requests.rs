//! Where a worker's Python asks for a checkpoint's copy before it changes the file.
//!
//! `python/startup/_runyard_held.py` has its side. A request is a folder with the file's number for its name, and is
//! removed when the writer may go on.

use std::fs;
use std::path::{Path, PathBuf};

pub(super) struct Requests {
    folder: PathBuf,
}

impl Requests {
    pub fn new(folder: PathBuf) -> Option<Self> {
        fs::create_dir(&folder).ok().map(|()| Self { folder })
    }

    /// What workers are given. A file that they need not ask for has an empty path.
    pub fn listing<'a>(&'a self, files: impl Iterator<Item = &'a Path>) -> Vec<u8> {
        let paths = [&*self.folder].into_iter().chain(files);
        Vec::from_iter(paths.map(|path| path.as_os_str().as_encoded_bytes())).join(&0)
    }

    pub fn waiting(&self) -> Vec<usize> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    pub fn grant(&self, number: usize) {
        let _ = fs::remove_dir(self.folder.join(number.to_string()));
    }
}

impl Drop for Requests {
    /// It is renamed first, so that no request can come in while it is emptied.
    fn drop(&mut self) {
        let old = self.folder.with_added_extension("old");
        let _ = fs::rename(&self.folder, &old).and_then(|()| fs::remove_dir_all(&old));
    }
}
