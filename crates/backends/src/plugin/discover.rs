//! Finds plugins on PATH, without starting any.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, DirEntry};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::unistd::{AccessFlags, access};

const PREFIX: &str = "runyard-backend-";

/// Names and paths, in the order of `search_path` and then by name. Every run waits for this, so each folder is
/// read once, however many links lead to it.
pub(crate) fn discover(search_path: &OsStr) -> Vec<(String, PathBuf)> {
    let mut seen = HashSet::new();
    // The first plugin is the default backend, so a file in the current folder must not become one.
    let folders = std::env::split_paths(search_path)
        .filter(|folder| folder.is_absolute())
        .filter(|folder| folder.metadata().is_ok_and(|folder| seen.insert((folder.dev(), folder.ino()))));
    let plugins_in = |folder| {
        let mut plugins: Vec<_> =
            fs::read_dir(folder).into_iter().flatten().flatten().filter_map(plugin).collect();
        plugins.sort();
        plugins
    };
    folders.flat_map(plugins_in).collect()
}

fn plugin(entry: DirEntry) -> Option<(String, PathBuf)> {
    let name = entry.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned();
    // This leaves out an editor's backups.
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let path = entry.path();
    (is_name && path.is_file() && access(&path, AccessFlags::X_OK).is_ok()).then_some((name, path))
}
