//! Tells the user's edits from the other changes in a project's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use runyard_backend::staging::snapshot::{self, Digests, Fingerprint, Scope, relative};
use runyard_core::paths::is_dotenv;
use runyard_record::Record;

use super::Sweep;
use super::exports::Exports;
use crate::earlier;

/// A change to such a file is an edit, whoever else may write to its folder.
const SOURCES: [&str; 20] = [
    "py", "pyx", "so", "sh", "yaml", "yml", "toml", "cfg", "ini", "gin", "jsonnet", "c", "cc", "cpp", "cu",
    "h", "rs", "jl", "R", "sql",
];
/// What `tee`, `nohup`, sbatch, editors and file browsers leave.
const LITTER: [&str; 7] = [".log", ".out", ".err", ".swp", ".swo", "~", ".DS_Store"];

fn is_litter(path: &Path) -> bool {
    LITTER.iter().any(|ending| path.to_string_lossy().ends_with(ending))
}

/// The code as it is now, beside what a sweep's points were given.
pub(super) struct Comparison {
    /// It has the version of the points whose code is the same.
    pub now: Fingerprint,
    /// For each other version, the files that differ. The list is empty if that version's own is lost.
    pub edits: BTreeMap<String, BTreeSet<PathBuf>>,
}

impl Comparison {
    pub fn is_outdated(&self, record: &Record) -> bool {
        snapshot::version(record).is_some_and(|version| self.edits.contains_key(&version))
    }
}

struct Judge<'a> {
    scope: &'a Scope,
    exports: Exports,
    mentioned: BTreeSet<OsString>,
    may_be_output: BTreeSet<PathBuf>,
    /// When points were running.
    spans: Vec<RangeInclusive<Timestamp>>,
    /// They run in the project, or are told its path.
    can_write: bool,
}

impl Judge<'_> {
    /// `since` is when the first point with that version of the code started.
    fn is_edit(&self, path: &Path, is_new: bool, since: Option<Timestamp>) -> bool {
        let (whole, kind) = (self.scope.here().join(path), path.extension().unwrap_or_default());
        if SOURCES.iter().any(|source| kind == *source) || is_dotenv(path) {
            return true;
        }
        let time_of = |path: &Path| Timestamp::try_from(path.metadata().ok()?.modified().ok()?).ok();
        let is_of_a_point = |time: Timestamp| self.spans.iter().any(|span| span.contains(&time));
        if self.may_be_output.contains(path) {
            let Some(since) = since else { return true };
            let mut has_output = false;
            for (path, entry) in snapshot::compared_entries(path) {
                let time = Timestamp::new(entry.ctime(), entry.ctime_nsec() as i32).unwrap_or_default();
                has_output |= time >= since && is_of_a_point(time);
                if time >= since
                    && !is_of_a_point(time)
                    && !is_litter(&path)
                    && !self.exports.cover(&path, Some(time))
                {
                    return true;
                }
            }
            return !has_output;
        }
        let changed = time_of(&whole);
        let is_named =
            [&whole, &relative(&whole, &self.scope.root)].iter().any(|path| self.scope.named.contains(*path));
        let could_be_output =
            is_new || ((self.can_write || (path.is_absolute() && !is_named)) && kind != "json");
        let is_output = could_be_output && changed.is_some_and(is_of_a_point);
        // A file that the code mentions, and that was there before, is an input, whoever has written it.
        let is_input = is_named
            || (!is_new
                && path.file_name().is_some_and(|name| self.mentioned.contains(name))
                && kind != "log");
        !is_output && (is_input || !(is_litter(path) || self.exports.cover(&whole, changed)))
    }
}

impl Sweep {
    pub(super) fn compare(&self, mut now: Fingerprint, scope: &Scope, can_write: bool) -> Comparison {
        let views = || self.members.iter().filter_map(|member| member.view.as_ref());
        let judge = Judge {
            scope,
            exports: Exports::of(&self.client.home),
            mentioned: std::mem::take(&mut now.mentioned),
            may_be_output: std::mem::take(&mut now.may_be_output),
            spans: views().filter_map(|view| earlier::span(&view.launched.header, &view.state)).collect(),
            can_write,
        };
        let versions = BTreeMap::from_iter(
            views().filter_map(|view| Some((snapshot::version(&view.launched.record)?, view))),
        );
        let (mut edits, mut same) = (BTreeMap::new(), None);
        for (version, view) in versions {
            let Some(then) = Digests::of(&view.launched.record) else {
                edits.extend((version != now.version).then(|| (version, BTreeSet::new())));
                continue;
            };
            // A record with no command in it lists only some of the files.
            let is_listed = |path: &Path| {
                view.launched.header.command.is_some()
                    || then.differs_at(path, &now.digests)
                    || !scope.here().join(path).exists()
            };
            let alike =
                views().filter(|view| snapshot::version(&view.launched.record).as_ref() == Some(&version));
            let spans = alike.filter_map(|view| earlier::span(&view.launched.header, &view.state));
            let since = spans.map(|span| *span.start()).min();
            let changes = then.changes(&now.digests).into_iter();
            let changes =
                changes.filter(|path| is_listed(path) && judge.is_edit(path, !then.has(path), since));
            let changes = BTreeSet::from_iter(changes.map(|path| match path.strip_prefix(&scope.root) {
                Ok(inner) => relative(inner, &scope.folder),
                Err(_) => path.to_owned(),
            }));
            if changes.is_empty() {
                same.get_or_insert(version);
            } else {
                edits.insert(version, changes);
            }
        }
        now.version = same.unwrap_or(now.version);
        Comparison { now, edits }
    }
}
