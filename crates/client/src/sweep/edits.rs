//! Tells the user's edits from the other changes in a project's folder.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use runyard_backend::staging::snapshot::{self, Digests, Fingerprint, Scope, normal, relative};
use runyard_core::paths::is_dotenv;
use runyard_record::{CodeFile, FileUse, FileUses, Record};

use super::Sweep;
use super::exports::Exports;
use crate::earlier;
use crate::refresh::RunView;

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

/// What the points did, as their agents saw it.
#[derive(Default)]
struct Activity {
    /// When they were running.
    spans: Vec<RangeInclusive<Timestamp>>,
    /// When those were running whose writes no agent saw, as under `--in-place`.
    unwatched: Vec<RangeInclusive<Timestamp>>,
    /// With when its writers were running.
    written: BTreeMap<PathBuf, Vec<RangeInclusive<Timestamp>>>,
    logs_read: BTreeSet<PathBuf>,
    /// By version: what points found at a path, as a kind of use and its detail.
    found: BTreeMap<String, BTreeMap<PathBuf, HashSet<(FileUse, String)>>>,
    replaced: BTreeSet<PathBuf>,
    /// By version: the files and folders that were read, each with the first time that a reader's code was listed.
    read: BTreeMap<String, BTreeMap<PathBuf, Timestamp>>,
}

fn time_of(path: &Path) -> Option<Timestamp> {
    Timestamp::try_from(path.metadata().ok()?.modified().ok()?).ok()
}

fn listed_at(record: &Record) -> Timestamp {
    time_of(&record.code_file(CodeFile::Digests)).unwrap_or(Timestamp::MAX)
}

fn is_within(spans: &[RangeInclusive<Timestamp>], time: Timestamp) -> bool {
    spans.iter().any(|span| span.contains(&time))
}

impl Activity {
    fn add(&mut self, view: &RunView) {
        let Some(span) = earlier::span(&view.launched.header, &view.state) else { return };
        let (record, uses) = (&view.launched.record, FileUses::of(&view.launched.record));
        self.unwatched.extend(uses.is_none().then(|| span.clone()));
        self.spans.push(span.clone());
        let (version, mut last_found) = (snapshot::version(record).unwrap_or_default(), BTreeMap::new());
        let read = self.read.entry(version.clone()).or_default();
        let uses = uses.unwrap_or_default();
        let plan = (!uses.is_empty()).then(|| record.plan().ok()).flatten();
        for (kind, detail, path) in uses {
            let mounts =
                plan.iter().flat_map(|plan| &plan.mounts).filter(|mount| path.starts_with(&mount.target));
            let path = mounts.max_by_key(|mount| mount.target.len()).map_or(path.clone(), |mount| {
                let source = Path::new(&mount.source);
                normal(
                    &source
                        .canonicalize()
                        .unwrap_or_else(|_| source.to_owned())
                        .join(relative(&path, mount.target.as_ref())),
                )
            });
            match kind {
                FileUse::Read => {
                    let since = read.entry(path).or_insert(Timestamp::MAX);
                    *since = listed_at(record).min(*since);
                }
                FileUse::Wrote => self.written.entry(path).or_default().push(span.clone()),
                FileUse::ReadLog => drop(self.logs_read.insert(path)),
                FileUse::Saw | FileUse::Missed | FileUse::Followed => {
                    drop(last_found.insert(path, (kind, detail)))
                }
                FileUse::Replaced => drop(self.replaced.insert(path)),
            }
        }
        let found = self.found.entry(version).or_default();
        for (path, last) in last_found {
            found.entry(path).or_default().insert(last);
        }
    }

    fn writers(&self, real: &Path) -> Vec<RangeInclusive<Timestamp>> {
        real.ancestors().filter_map(|above| self.written.get(above)).flatten().cloned().collect()
    }

    /// Whether points would read it, though it has the ending of a log.
    fn reads_log(&self, path: &Path, is_new: bool) -> bool {
        let is_alike = |log: &PathBuf| (log.parent(), log.extension()) == (path.parent(), path.extension());
        // One log that a script opens by its name says nothing about the others.
        self.logs_read.contains(path)
            || (is_new && self.logs_read.iter().filter(|log| is_alike(log)).count() > 1)
    }

    /// Whether the change at that time was a point's write to it, or in it.
    fn wrote(&self, path: &Path, time: Timestamp) -> bool {
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if real.is_file() && self.written.contains_key(&real) {
            return is_within(&self.writers(&real), time);
        }
        is_within(&self.spans, time)
            && (real.ancestors().any(|above| self.written.contains_key(above))
                || self
                    .written
                    .range(real.clone()..)
                    .next()
                    .is_some_and(|(first, _)| first.starts_with(&real)))
    }
}

struct Judge<'a> {
    scope: &'a Scope,
    exports: Exports,
    mentioned: BTreeSet<OsString>,
    points: Activity,
}

impl Judge<'_> {
    /// With `files_then`, the folder is known to differ, and had so many files.
    fn has_edit(&self, folder: &Path, since: Timestamp, files_then: Option<u64>) -> bool {
        let (points, folder) = (&self.points, folder.canonicalize().unwrap_or_else(|_| folder.to_owned()));
        let is_read =
            points.read.values().any(|read| folder.ancestors().any(|above| read.contains_key(above)));
        // Other jobs may put their results beside those of the points.
        let open_spans = if is_read { &points.unwatched } else { &points.spans };
        let (mut has_output, mut kept) = (false, 0);
        for (path, entry) in snapshot::compared_entries(&folder) {
            let time = Timestamp::new(entry.ctime(), entry.ctime_nsec() as i32).unwrap_or_default();
            if time <= since {
                kept += u64::from(entry.is_file());
            } else if is_within(open_spans, time) || points.wrote(&path, time) {
                has_output = true;
            } else if !((is_litter(&path) && !points.reads_log(&path, false))
                || self.exports.cover(&path, Some(time)))
            {
                return true;
            }
        }
        let replaced = || points.replaced.iter().filter(|path| path.starts_with(&folder)).count() as u64;
        files_then.is_some_and(|count| !has_output || (is_read && kept + replaced() < count))
    }

    /// Whether a point would now find something else there, which no point has made.
    fn has_other_version(&self, path: &Path, found: &HashSet<(FileUse, String)>, since: Timestamp) -> bool {
        let (points, Some(now)) = (&self.points, FileUses::changed_at(path)) else { return false };
        let details = |kind| found.iter().filter(move |(own, _)| *own == kind).map(|(_, detail)| detail);
        let is_written = !points.writers(path).is_empty();
        if details(FileUse::Followed).next().is_some() {
            let made =
                path.symlink_metadata().ok().and_then(|link| Timestamp::try_from(link.modified().ok()?).ok());
            let leads_elsewhere = |then: &String| FileUses::target(path).as_ref() != Some(then);
            return !is_written && made > Some(since) && details(FileUse::Followed).any(leads_elsewhere);
        }
        let seen = Vec::from_iter(details(FileUse::Saw).filter_map(|then| then.parse::<Timestamp>().ok()));
        // Each point makes such a file anew.
        let is_scratch = seen.len() > 1 && seen.iter().all(|then| points.wrote(path, *then));
        let has_come = details(FileUse::Missed).next().is_some()
            && !is_written
            && path.is_file()
            && path.file_name().is_some_and(|name| self.mentioned.contains(name));
        // A script that has queries of its own may keep its inputs in the database that it adds its results to.
        let is_queried = details(FileUse::Saw).any(String::is_empty)
            && ["select", "SELECT"].iter().any(|word| self.mentioned.contains(OsStr::new(word)));
        (has_come
            || (is_queried && now > since)
            || (!is_scratch && now > since && seen.iter().any(|then| *then != now)))
            && !(points.wrote(path, now) || self.exports.cover(path, Some(now)))
    }

    fn is_edit(&self, path: &Path, then: &Digests, since: Timestamp) -> bool {
        let (whole, kind) = (self.scope.here().join(path), path.extension().unwrap_or_default());
        if SOURCES.iter().any(|source| kind == *source) || is_dotenv(path) {
            return true;
        }
        if path.is_absolute() && path.is_dir() {
            return self.has_edit(path, since, then.size(path));
        }
        let (changed, is_new) = (time_of(&whole), !then.has(path));
        let is_named =
            [&whole, &relative(&whole, &self.scope.root)].iter().any(|path| self.scope.named.contains(*path));
        let is_output = changed.is_some_and(|time| {
            (whole.is_file() && self.points.wrote(&whole, time))
                || ((is_new || kind != "json") && is_within(&self.points.unwatched, time))
        });
        // A file that the code mentions, and that was there before, is an input, whoever has written it.
        let is_input = is_named
            || (!is_new
                && path.file_name().is_some_and(|name| self.mentioned.contains(name))
                && kind != "log");
        let is_log = is_litter(path) && !self.points.reads_log(&normal(&whole), is_new);
        !is_output && (is_input || !(is_log || self.exports.cover(&whole, changed)))
    }
}

impl Sweep {
    pub(super) fn compare(&self, mut now: Fingerprint, scope: &Scope, shares_files: bool) -> Comparison {
        let mut views = Vec::from_iter(self.members.iter().filter_map(|member| member.view.as_ref()));
        let (exports, mentioned) = (Exports::of(&self.client.home), std::mem::take(&mut now.mentioned));
        let mut judge = Judge { scope, exports, mentioned, points: Activity::default() };
        views.iter().filter(|_| shares_files).for_each(|view| judge.points.add(view));
        // Each version's first list is the one that counts.
        views.sort_by_cached_key(|view| Reverse(listed_at(&view.launched.record)));
        let versions = BTreeMap::from_iter(
            views.into_iter().filter_map(|view| Some((snapshot::version(&view.launched.record)?, view))),
        );
        let mut replaced = BTreeSet::new();
        let (mut edits, mut same, mut unlisted) = (BTreeMap::new(), None, BTreeSet::new());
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
            let (mut changes, since) = (then.changes(&now.digests), listed_at(&view.launched.record));
            changes.retain(|path| is_listed(path) && judge.is_edit(path, &then, since));
            // Other data is looked through only once a point has read it.
            for (folder, since) in judge.points.read.get(&version).into_iter().flatten() {
                let is_covered =
                    now.digests.has(folder) || folder.ancestors().any(|above| now.covered.contains(above));
                if !is_covered && judge.has_edit(folder, *since, None) {
                    changes.insert(folder);
                    unlisted.insert(folder);
                }
            }
            for (path, found) in judge.points.found.get(&version).into_iter().flatten() {
                if judge.has_other_version(path, found, since) && changes.insert(path) {
                    replaced.insert(path);
                }
            }
            let changes =
                BTreeSet::from_iter(changes.iter().map(|path| match path.strip_prefix(&scope.root) {
                    Ok(inner) => relative(inner, &scope.folder),
                    Err(_) => path.to_path_buf(),
                }));
            if changes.is_empty() {
                same.get_or_insert(version);
            } else {
                edits.insert(version, changes);
            }
        }
        unlisted.into_iter().for_each(|folder| now.add_data(folder));
        replaced.into_iter().for_each(|path| now.add_name(path));
        now.version = same.unwrap_or(now.version);
        Comparison { now, edits }
    }
}
