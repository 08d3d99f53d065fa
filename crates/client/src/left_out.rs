//! Tells when a run failed for a file that its snapshot lacks, and what would send that file.

use std::path::Path;

use runyard_backend::staging::snapshot::{self, relative};
use runyard_core::cause::Cause;
use runyard_record::Record;

/// How programs, in lower case, say that a file cannot be had.
const SIGNS: [&str; 8] = [
    "no such file",
    "not found",
    "notfounderror",
    "does not exist",
    "permission denied",
    "not a directory",
    "cannot open",
    "no module named",
];

/// Whether `text` has the whole of `path`, and not just the end of a longer name.
fn mentions(text: &str, path: &str) -> bool {
    let is_name = |c: char| c.is_alphanumeric() || "._-".contains(c);
    text.match_indices(path).any(|(start, _)| {
        let (before, after) = (&text[..start], &text[start + path.len()..]);
        // A lone word such as `data` counts only where it is written as a path.
        let is_path = path.contains(['/', '.']) || after.starts_with(['/', '\'', '"', ':']);
        is_path && !before.ends_with(is_name) && !after.starts_with(is_name)
    })
}

pub(super) fn advice(record: &Record, cause: &Cause) -> Option<String> {
    let lines = || [&cause.message].into_iter().chain(cause.stderr.iter().rev());
    let mut failures =
        lines().filter(|line| SIGNS.iter().any(|sign| line.to_lowercase().contains(sign))).peekable();
    failures.peek()?;
    let manifest = snapshot::manifest(record).ok()??;
    let (scope, here) = (&manifest.scope, manifest.scope.here());
    let left_out = Vec::from_iter(manifest.left_out.iter().map(|path| relative(path, &scope.folder)));
    let send = |path: &Path| {
        let path = path.display();
        format!(
            "the job needs {path}, which is left out of its snapshot; send it with `--include {path}`, or keep it on a volume \
             that the nodes mount; if the job should do without it, add `--exclude {path}`"
        )
    };
    for line in failures {
        let line = line
            .strip_prefix("ModuleNotFoundError: ")
            .map_or(line.clone(), |missing| missing.replace('.', "/"));
        let named = left_out.iter().filter(|path| path.to_str().is_some_and(|path| mentions(&line, path)));
        if let Some(path) = named.max_by_key(|path| path.as_os_str().len()) {
            return Some(send(path));
        }
        let mut words = line.split(|c: char| c.is_whitespace() || "'\":".contains(c));
        if let Some(path) = words.find(|word| {
            word.starts_with("../")
                && here.join(word).exists()
                && !record.code_dir().join(&scope.folder).join(word).exists()
        }) {
            return Some(format!(
                "the job needs {path}, which is outside its snapshot; submit from a folder above it"
            ));
        }
    }
    None
}
