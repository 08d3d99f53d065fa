//! Remembers the files that runyard's own commands wrote, so that a report in the project is no edit to a sweep.

use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use runyard_core::record::{Home, read_json, replace_json};
use serde::{Deserialize, Serialize};

use crate::Client;

const MOST_KEPT: usize = 500;
/// File systems read the time from a coarser clock.
const TICK: SignedDuration = SignedDuration::from_millis(10);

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

/// The files that the shell has sent this command's output to.
fn redirections() -> impl Iterator<Item = PathBuf> {
    ["/proc/self/fd/1", "/proc/self/fd/2"]
        .into_iter()
        .flat_map(std::fs::read_link)
        .filter(|path| path.is_file())
}

impl Exports {
    pub fn of(home: &Home) -> Self {
        let own = redirections().map(|path| Export { path, from: Timestamp::MIN, until: Timestamp::MAX });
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
        let list = path_in(&self.home);
        // Where there has been no sweep, nobody will ask.
        let Some(path) = path.canonicalize().ok().filter(|_| list.parent().is_some_and(Path::exists)) else {
            return;
        };
        let mut exports = read_json::<Vec<Export>>(&list).unwrap_or_default();
        let is_file = path.is_file();
        exports.retain(|export| !is_file || export.path != path);
        let from = if is_file { Timestamp::UNIX_EPOCH } else { since - TICK };
        exports.push(Export { path, from, until: Timestamp::now() });
        // Without the note, a sweep only asks about the file.
        let _ = replace_json(&list, &&exports[exports.len().saturating_sub(MOST_KEPT)..]);
    }

    /// Call it when a command has printed all that it will.
    pub fn note_redirections(&self) {
        redirections().for_each(|path| self.note_export(&path, Timestamp::now()));
    }
}
