//! Finds plugins on PATH, without starting any.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use nix::unistd::{AccessFlags, access};

const PREFIX: &str = "runyard-backend-";

/// Names and paths, in the order of `search_path` and then by name. Each folder is read once, however many links lead
/// to it.
pub(crate) fn discover(search_path: &OsStr) -> Vec<(String, PathBuf)> {
    let mut seen = HashSet::new();
    let folders = folders(search_path)
        .filter(|folder| folder.metadata().is_ok_and(|folder| seen.insert((folder.dev(), folder.ino()))));
    let plugins_in = |folder: PathBuf| {
        let files = fs::read_dir(&folder).into_iter().flatten().flatten();
        let plugin = |file: fs::DirEntry| plugin(&folder, file.file_name().to_str()?.strip_prefix(PREFIX)?);
        files.filter_map(plugin).sorted()
    };
    folders.flat_map(plugins_in).collect()
}

/// Reads no folder, which takes milliseconds here and much longer on NFS.
pub(crate) fn find(search_path: &OsStr, name: &str) -> Option<(String, PathBuf)> {
    folders(search_path).find_map(|folder| plugin(&folder, name))
}

/// The first plugin is the default backend, so a file in the current folder must not become one.
fn folders(search_path: &OsStr) -> impl Iterator<Item = PathBuf> {
    std::env::split_paths(search_path).filter(|folder| folder.is_absolute())
}

fn plugin(folder: &Path, name: &str) -> Option<(String, PathBuf)> {
    // This leaves out an editor's backups.
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let path = folder.join(format!("{PREFIX}{name}"));
    (is_name && path.is_file() && access(&path, AccessFlags::X_OK).is_ok()).then(|| (name.to_owned(), path))
}
