//! Remembers the files that runyard's own commands wrote, so that a report in the project is no edit to a sweep.

use std::fs;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use runyard_record::{Home, read_json, replace_json};
use serde::{Deserialize, Serialize};

use crate::Client;

const MOST_KEPT: usize = 500;
/// File systems read the time from a coarser clock.
const TICK: SignedDuration = SignedDuration::from_millis(10);
/// `tee` writes the last of a command's output after that has ended.
const TEE_DELAY: SignedDuration = SignedDuration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Export {
    /// A file, or a folder that files were copied into.
    path: PathBuf,
    from: Timestamp,
    until: Timestamp,
}

pub(super) struct Exports(Vec<Export>);

fn path_in(home: &Home) -> PathBuf {
    home.root().join("points").join(format!("exports.{}", nix::unistd::geteuid()))
}

/// The files that the shell has sent this command's output to, directly or through `tee`.
fn redirections() -> Vec<PathBuf> {
    let outputs = Vec::from_iter(["/proc/self/fd/1", "/proc/self/fd/2"].into_iter().flat_map(fs::read_link));
    let is_piped = outputs.iter().any(|output| output.to_string_lossy().starts_with("pipe:"));
    let is_tee = |process: &PathBuf| {
        fs::read_link(process.join("fd/0")).is_ok_and(|input| outputs.contains(&input))
            && fs::read(process.join("comm")).is_ok_and(|name| name == b"tee\n")
    };
    let entries =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let tees = is_piped.then(|| entries("/proc".into())).into_iter().flatten().filter(is_tee);
    let teed = Vec::from_iter(tees.flat_map(|tee| entries(tee.join("fd"))).flat_map(fs::read_link));
    outputs.into_iter().chain(teed).filter(|path| path.is_file()).collect()
}

impl Exports {
    pub fn of(home: &Home) -> Self {
        let own = redirections().into_iter().map(|path| Export {
            path,
            from: Timestamp::MIN,
            until: Timestamp::MAX,
        });
        Self(read_json::<Vec<Export>>(&path_in(home)).unwrap_or_default().into_iter().chain(own).collect())
    }

    /// `changed` is None for a file that is gone.
    pub fn cover(&self, file: &Path, changed: Option<Timestamp>) -> bool {
        self.0.iter().any(|export| match changed {
            Some(time) => file.starts_with(&export.path) && (export.from..=export.until).contains(&time),
            None => file == export.path,
        })
    }
}

impl Client {
    /// Call it when a command that began at `since` has written a file, or into a folder.
    pub fn note_export(&self, path: &Path, since: Timestamp) {
        self.note_writes(path, since, Timestamp::now());
    }

    fn note_writes(&self, path: &Path, since: Timestamp, until: Timestamp) {
        let list = path_in(&self.home);
        // Where there has been no sweep, nobody will ask.
        let Some(path) = self
            .environment
            .resolve(path)
            .canonicalize()
            .ok()
            .filter(|_| list.parent().is_some_and(Path::exists))
        else {
            return;
        };
        let mut exports = read_json::<Vec<Export>>(&list).unwrap_or_default();
        let is_file = path.is_file();
        exports.retain(|export| !is_file || export.path != path);
        let from = if is_file { Timestamp::UNIX_EPOCH } else { since - TICK };
        exports.push(Export { path, from, until });
        // Without the note, a sweep only asks about the file.
        if let Err(error) = replace_json(&list, &&exports[exports.len().saturating_sub(MOST_KEPT)..]) {
            tracing::debug!(%error, "cannot note an exported file");
        }
    }

    /// Call it when a command has printed all that it will.
    pub fn note_redirections(&self) {
        if path_in(&self.home).parent().is_some_and(Path::exists) {
            let now = Timestamp::now();
            redirections().iter().for_each(|path| self.note_writes(path, now, now + TEE_DELAY));
        }
    }
}
