//! A snapshot in its record, where it is the workers' working folder.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use runyard_core::links;
use runyard_core::state::Store;
use runyard_record::{CodeFile, Record, read_json, remove_tree, sync, with_path};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Digests, Scope, archive, mentions, relative, version};
use crate::Reporter;

/// What records with the same snapshot can link to. With the last, a snapshot is whole.
pub(crate) const SHARED_FILES: [CodeFile; 4] =
    [CodeFile::Archive, CodeFile::Digests, CodeFile::Version, CodeFile::Manifest];

/// `code.json`: what was copied, and how to copy it again.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    #[serde(flatten)]
    pub scope: Scope,
    /// Each copy's size and time of change, as it was made.
    pub files: BTreeMap<PathBuf, (u64, i64, i64)>,
    /// What the project has, and workers cannot read.
    #[serde(default)]
    pub left_out: BTreeSet<PathBuf>,
    #[serde(default)]
    pub links: BTreeSet<PathBuf>,
    /// The size and time of change of each file of the code that is linked, and so must stay as it is.
    #[serde(default)]
    pub linked_code: BTreeMap<PathBuf, (u64, i64, i64)>,
    #[serde(default)]
    pub commit: Option<String>,
}

pub(super) fn stamp(file: &fs::Metadata) -> (u64, i64, i64) {
    (file.len(), file.mtime(), file.mtime_nsec())
}

impl Manifest {
    /// Whether the entry at a path below the snapshot's top is none of the workers' doing.
    fn is_ours(&self, path: &Path, entry: &walkdir::DirEntry) -> bool {
        let is_unchanged = |then: &(u64, i64, i64)| {
            // Archives do not all keep a link's time.
            entry
                .metadata()
                .is_ok_and(|now| *then == stamp(&now) || (now.is_symlink() && now.len() == then.0))
        };
        // The agent copies a linked file that is opened for update, and the worker may leave it as it was.
        let is_the_projects = || {
            let is_linked = || path.ancestors().any(|above| self.links.contains(above));
            let stamps = entry.metadata().ok().zip(fs::metadata(self.scope.root.join(path)).ok());
            is_linked() && stamps.is_some_and(|(own, theirs)| stamp(&own) == stamp(&theirs))
        };
        // Reading a repository may rewrite its index.
        let is_index = path.ends_with(".git/index") && self.files.contains_key(path);
        path.parent().is_some_and(|folder| folder.ends_with("__pycache__"))
            || is_index
            || is_the_projects()
            || self.files.get(path).is_some_and(is_unchanged)
            || (entry.path_is_symlink() && links::source_of(entry.path()).is_some())
    }

    fn of_or_empty(record: &Record) -> Self {
        manifest(record).ok().flatten().unwrap_or_default()
    }

    /// A file of the code that was too large to copy, and has changed since.
    pub fn changed_link(&self) -> Option<PathBuf> {
        let has_changed = |(path, then): &(&PathBuf, &(u64, i64, i64))| {
            !fs::metadata(self.scope.root.join(path)).is_ok_and(|now| stamp(&now) == **then)
        };
        self.linked_code.iter().find(has_changed).map(|(path, _)| relative(path, &self.scope.folder))
    }
}

/// None for a run that has no snapshot.
pub fn manifest(record: &Record) -> io::Result<Option<Manifest>> {
    match read_json(&record.code_file(CodeFile::Manifest)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        manifest => manifest.map(Some),
    }
}

/// Whether a run that was to have a snapshot lacks a whole one. Call [`settle`] first.
pub fn is_missing(record: &Record) -> bool {
    let has = |name| record.code_file(name).exists();
    !(has(CodeFile::Archive)
        || (record.code_dir().exists() && (has(CodeFile::Manifest) || has(CodeFile::Version))))
}

/// The files that workers have made or changed at `path` or below it. All paths are relative to the snapshot's top.
pub fn written(record: &Record, path: &Path) -> Vec<PathBuf> {
    let (top, manifest) = (record.code_dir(), Manifest::of_or_empty(record));
    let entries = walkdir::WalkDir::new(top.join(path)).follow_root_links(false).into_iter().flatten();
    let files = entries
        .filter(|entry| !entry.file_type().is_dir())
        .map(|entry| (relative(entry.path(), &top), entry));
    files.filter(|(path, entry)| !manifest.is_ours(path, entry)).map(|(path, _)| path).collect()
}

/// The files that workers have made above the snapshot's top, with their absolute paths.
pub fn written_above(record: &Record) -> Vec<PathBuf> {
    let top = record.code_dir();
    let ours = [top.with_added_extension("lock"), top];
    let entries = walkdir::WalkDir::new(record.workspace()).into_iter();
    let entries = entries.filter_entry(|entry| !ours.iter().any(|own| own == entry.path())).flatten();
    entries.filter(|entry| !entry.file_type().is_dir()).map(walkdir::DirEntry::into_path).collect()
}

/// Removes all that is unchanged. Returns whether anything is left: the workers wrote that.
pub fn remove_code(record: &Record) -> io::Result<bool> {
    let (top, manifest) = (record.code_dir(), Manifest::of_or_empty(record));
    for entry in walkdir::WalkDir::new(&top).contents_first(true).into_iter().flatten() {
        if entry.file_type().is_dir() {
            // It stays if anything is left in it.
            let _ = fs::remove_dir(entry.path());
        } else if manifest.is_ours(&relative(entry.path(), &top), &entry) {
            fs_err::remove_file(entry.path())?;
        }
    }
    let archive = record.code_file(CodeFile::Archive);
    if archive.exists() {
        fs_err::remove_file(&archive)?;
    }
    Ok(top.exists())
}

/// Any client may finish a change of snapshot, and two at once would remove each other's files.
pub(crate) fn take_turn(record: &Record) -> io::Result<fs::File> {
    let path = record.code_file(CodeFile::Lock);
    let file = runyard_record::open_log(&path)?;
    // Some file systems have no locks.
    let _ = file.lock();
    Ok(file)
}

/// Makes a whole, synced snapshot the record's. The rename decides it; whoever comes next can finish the rest.
pub(crate) fn stage(draft: TempDir, record: &Record, reporter: &dyn Reporter) -> io::Result<()> {
    let _turn = take_turn(record)?;
    move_in(record, reporter)?;
    let next = record.code_file(CodeFile::Next);
    fs::rename(draft.path(), &next)
        .and_then(|()| sync(&fs::File::open(record.dir())?))
        .map_err(with_path(&next))?;
    move_in(record, reporter)?;
    // What a client that was killed has left.
    let entries = fs::read_dir(record.dir())?.flatten();
    for draft in entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b".tmp") && entry.path().is_dir())
    {
        remove_tree(&draft.path())?;
    }
    Ok(())
}

/// Finishes the change to a new snapshot, if one has begun.
pub fn settle(record: &Record, reporter: &dyn Reporter) -> io::Result<()> {
    if !record.code_file(CodeFile::Next).exists() {
        return Ok(());
    }
    let _turn = take_turn(record)?;
    move_in(record, reporter)
}

/// Each step may be cut short and taken again.
fn move_in(record: &Record, reporter: &dyn Reporter) -> io::Result<()> {
    let next = Record::at(record.code_file(CodeFile::Next));
    if !next.dir().exists() {
        return Ok(());
    }
    if let Some(manifest) = manifest(&next)? {
        let once = |mark, step: &dyn Fn() -> io::Result<()>| {
            let mark = next.code_file(mark);
            if mark.exists() {
                return Ok(());
            }
            step()?;
            fs::File::create(&mark).and_then(|_| sync(&fs::File::open(next.dir())?)).map_err(with_path(&mark))
        };
        once(CodeFile::Pruned, &|| repeat_deletions(record, &next, reporter))?;
        once(CodeFile::Cleared, &|| {
            note_version(record, &next)?;
            remove_code(record).and_then(|_| make_way(record, &next, &manifest, reporter))
        })?;
        if record.code_dir().exists() {
            archive::extract(&next)?;
        }
        if next.code_dir().exists() {
            let top = record.code_dir();
            fs::DirBuilder::new()
                .recursive(true)
                .mode(0o755)
                .create(top.parent().unwrap_or(&top))
                .and_then(|()| merge(&next.code_dir(), &top))
                .map_err(with_path(&top))?;
        }
        for name in SHARED_FILES.into_iter().filter(|&name| next.code_file(name).exists()) {
            fs_err::rename(next.code_file(name), record.code_file(name))?;
        }
    }
    remove_tree(next.dir())
}

/// The versions of the code that a run has run before its present one.
pub fn earlier_versions(record: &Record) -> Vec<String> {
    let text = fs::read_to_string(record.code_file(CodeFile::EarlierVersions)).unwrap_or_default();
    text.lines().filter(|line| line.bytes().all(|byte| byte.is_ascii_hexdigit())).map(String::from).collect()
}

/// The old code may have left files anywhere, so it counts once it has run.
pub(crate) fn note_version(record: &Record, next: &Record) -> io::Result<()> {
    let mut versions = earlier_versions(record);
    let has_run = || !record.store().load().is_ok_and(|latest| latest.state.progress.starts.is_empty());
    match version(record) {
        Some(old) if Some(&old) != version(next).as_ref() && !versions.contains(&old) && has_run() => {
            versions.push(old);
            fs_err::write(record.code_file(CodeFile::EarlierVersions), versions.join("\n"))
        }
        _ => Ok(()),
    }
}

/// A job that moves `todo/a` to `done/a` must not find it again. Code comes back, since that repairs a snapshot.
fn repeat_deletions(record: &Record, next: &Record, reporter: &dyn Reporter) -> io::Result<()> {
    let (top, old) = (record.code_dir(), Manifest::of_or_empty(record));
    let [then, now] = [record, next].map(|record| Digests::of(record).unwrap_or_default());
    let is_deleted = |path: &&PathBuf| {
        let whole = old.scope.root.join(path);
        let is_edited =
            [&relative(path, &old.scope.folder), &whole].iter().any(|key| then.differs_at(key, &now));
        fs::symlink_metadata(top.join(path)).is_err()
            && !(is_edited
                || path.iter().any(|part| part == ".git")
                || mentions::source_text(&whole).is_some())
    };
    let deleted = Vec::from_iter(old.files.keys().filter(|_| top.exists()).filter(is_deleted));
    let Some(first) = deleted.first() else { return Ok(()) };
    archive::extract(next)?;
    let (count, first) = (deleted.len(), relative(first, &old.scope.folder));
    reporter.note(&format!("{count} file(s) that the run deleted stay deleted, such as {}", first.display()));
    for copy in deleted
        .iter()
        .map(|path| next.code_dir().join(path))
        .filter(|copy| copy.is_symlink() || copy.is_file())
    {
        fs_err::remove_file(&copy)?;
    }
    Ok(())
}

/// A file that workers wrote keeps its name, unless the user has edited that file too.
fn make_way(record: &Record, next: &Record, manifest: &Manifest, reporter: &dyn Reporter) -> io::Result<()> {
    let [then, now] = [record, next].map(|record| Digests::of(record).unwrap_or_default());
    for path in written(record, Path::new("")).iter().filter(|path| manifest.files.contains_key(*path)) {
        let (own, scope) = (record.code_dir().join(path), &manifest.scope);
        let key = path.strip_prefix(&scope.folder).map_or(scope.root.join(path), Path::to_owned);
        let shown = relative(path, &scope.folder);
        if then.differs_at(&key, &now) {
            let names = (1..).map(|number| own.with_added_extension(format!("before-new-code.{number}")));
            let aside = names.into_iter().find(|aside| !aside.exists()).unwrap_or_default();
            fs_err::rename(&own, &aside)?;
            let (shown, aside) = (shown.display(), aside.display());
            reporter.warn(&format!(
                "both you and the run changed {shown}; yours is used, and the run's is now {aside}"
            ));
        } else if now.has(&key) && !then.has(&key) {
            reporter
                .warn(&format!("the run wrote {}, so it keeps that file in place of yours", shown.display()));
        }
    }
    Ok(())
}

/// Moves in all that has no namesake.
fn merge(source: &Path, target: &Path) -> io::Result<()> {
    match fs::symlink_metadata(target) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => fs::rename(source, target),
        Ok(own) if own.is_dir() => match links::source_of(source) {
            Some(linked) if linked.is_dir() => links::fill(&linked, target),
            _ if fs::symlink_metadata(source)?.is_dir() => {
                let names = fs::read_dir(source)?
                    .map(|entry| Ok(entry?.file_name()))
                    .collect::<io::Result<Vec<_>>>()?;
                names.iter().try_for_each(|name| merge(&source.join(name), &target.join(name)))
            }
            _ => Ok(()),
        },
        own => own.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Quiet;

    #[test]
    fn clients_that_finish_a_change_of_snapshot_at_once_lose_no_file() {
        let dir = tempfile::tempdir().unwrap();
        let (record, next) = (Record::at(dir.path()), Record::at(dir.path().join(CodeFile::Next.name())));
        for round in 0..20 {
            fs::create_dir_all(next.code_dir()).unwrap();
            let names = Vec::from_iter((0..50).map(|number| PathBuf::from(format!("{round}-{number}"))));
            let files = names.iter().map(|name| {
                (
                    name.clone(),
                    stamp(&fs::File::create(next.code_dir().join(name)).unwrap().metadata().unwrap()),
                )
            });
            let manifest = Manifest { files: files.collect(), ..Manifest::default() };
            fs::write(next.code_file(CodeFile::Manifest), serde_json::to_vec(&manifest).unwrap()).unwrap();
            std::thread::scope(|scope| {
                (0..4).for_each(|_| drop(scope.spawn(|| settle(&record, &Quiet).unwrap())))
            });
            let found =
                fs::read_dir(record.code_dir()).unwrap().map(|entry| entry.unwrap().file_name().into());
            assert_eq!(BTreeSet::<PathBuf>::from_iter(found), BTreeSet::from_iter(names));
        }
    }
}
