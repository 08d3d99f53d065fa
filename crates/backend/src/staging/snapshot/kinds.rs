//! Tells environments, libraries and folders of output from the rest of a project.

use std::path::Path;

/// Tools list these to write there, and a job gives the same result without what is in them.
const OUTPUT_FOLDERS: [&str; 13] = [
    "build",
    "dist",
    "lightning_logs",
    "logs",
    "mlruns",
    "multirun",
    "node_modules",
    "outputs",
    "results",
    "runs",
    "target",
    "tensorboard",
    "wandb",
];
/// A folder with more is treated as data is, or an installed package.
const LIBRARY_ENTRIES: usize = 2_000;

/// Whether it is a folder of Python code that a job may import from.
pub(super) fn is_library(folder: &Path) -> bool {
    if !folder.is_dir() || folder.is_symlink() || is_environment(folder) {
        return false;
    }
    let entries = ignore::WalkBuilder::new(folder).require_git(false).parents(false).build().flatten();
    let entries = Vec::from_iter(entries.take(LIBRARY_ENTRIES + 1));
    entries.len() <= LIBRARY_ENTRIES && entries.iter().any(|entry| is_module(entry.path()))
}

pub(super) fn is_environment(folder: &Path) -> bool {
    ["pyvenv.cfg", "conda-meta"].iter().any(|mark| folder.join(mark).exists())
}

pub(super) fn is_output_folder(path: &Path) -> bool {
    path.iter().any(|part| {
        OUTPUT_FOLDERS.iter().any(|name| part == *name) || part.as_encoded_bytes().starts_with(b".")
    })
}

/// Whether Python would import it.
pub(super) fn is_module(path: &Path) -> bool {
    path.extension().is_some_and(|kind| kind == "py" || kind == "so")
}
