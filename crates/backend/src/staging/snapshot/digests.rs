//! Tells whether the code is still what a run was started with.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::{fs, io};

use ignore::{WalkBuilder, WalkState};
use runyard_core::checkpoints::{is_checkpoint, is_output, is_training_state};
use runyard_core::links::OWNERS_ON_VOLUME;
use runyard_record::{CodeFile, Record, read_json, with_path};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::kinds::{is_module, is_output_folder};
use super::{Reach, Snapshot, Variables, normal, relative};
use crate::{Reporter, Result};

/// A larger file that is not copied is told by its size and its time of change.
const HASHED_BYTES: u64 = 16 << 20;
/// Each look at a file may be a round trip to a file server, so many are under way at once.
const WALKING_THREADS: usize = 16;
const WAITING_ENTRIES: usize = 4_096;

/// Each file's size and digest.
///
/// The project's files, and the ignored ones that it mentions, have paths relative to the submitter's folder. Those with absolute paths are there only
/// because this job names or may read them, so another job's list may lack them. A variable is there as `$NAME`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Digests(BTreeMap<PathBuf, (u64, Option<String>)>);

/// The code of a run, and what a sweep's table calls it.
#[derive(Debug, Clone)]
pub struct Fingerprint {
    pub digests: Digests,
    pub version: String,
    /// The words of its scripts and commands that may be names of files.
    pub mentioned: BTreeSet<OsString>,
    /// The real paths of the folders in which a file that comes, goes or changes shows in the digests.
    pub covered: BTreeSet<PathBuf>,
}

impl Variables {
    fn digest(&self, name: &str) -> (u64, Option<String>) {
        self.inherited.get(name).map_or((0, None), |value| (1, Some(short(Sha256::new_with_prefix(value)))))
    }
}

/// Whether a path among the digests is the name of a variable.
pub fn is_variable(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(b"$") && path.iter().count() == 1
}

fn short(hasher: Sha256) -> String {
    hex::encode(&hasher.finalize()[..8])
}

fn by_time(file: &fs::Metadata) -> (u64, Option<String>) {
    (file.len(), Some(short(Sha256::new_with_prefix(format!("{}.{}", file.mtime(), file.mtime_nsec())))))
}

/// A folder and all that is below it or behind its links, in any order.
pub fn compared_entries(folder: &Path) -> impl Iterator<Item = (PathBuf, fs::Metadata)> + use<> {
    let (mut walk, (sender, entries)) = (WalkBuilder::new(folder), mpsc::sync_channel(WAITING_ENTRIES));
    walk.standard_filters(false).follow_links(true).threads(WALKING_THREADS);
    walk.filter_entry(|entry| {
        !["__pycache__", OWNERS_ON_VOLUME].iter().any(|name| entry.file_name() == *name)
    });
    if let Some(file) = folder.metadata().ok().filter(fs::Metadata::is_file) {
        let _ = sender.send((folder.to_owned(), file));
        return entries.into_iter();
    }
    std::thread::spawn(move || {
        walk.build_parallel().run(|| {
            Box::new(|entry| match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
                Ok((facts, path)) => {
                    sender.send((path, facts)).map_or(WalkState::Quit, |()| WalkState::Continue)
                }
                Err(_) => WalkState::Continue,
            })
        })
    });
    entries.into_iter()
}

/// A folder of data, whose files would take too long to read. Its size is their number. A sum is the same in any order.
fn by_entries(folder: &Path, reporter: &dyn Reporter) -> Result<(u64, Option<String>)> {
    let (mut count, mut sum) = (0, 0_u64);
    for (path, entry) in compared_entries(folder) {
        reporter.check_interrupted()?;
        let facts = format!("{:?} {:?}", relative(&path, folder), entry.is_file().then(|| by_time(&entry)));
        let start = Sha256::digest(facts).into_iter().take(8);
        sum = sum.wrapping_add(start.fold(0, |number, byte| number << 8 | u64::from(byte)));
        count += u64::from(entry.is_file());
    }
    Ok((count, Some(format!("{sum:016x}"))))
}

fn digest(path: &Path, is_copied: bool) -> io::Result<(u64, Option<String>)> {
    let (entry, mut hasher) = (fs::metadata(path), Sha256::new());
    let size = match entry {
        Ok(file) if file.is_file() && (file.len() <= HASHED_BYTES || (is_copied && !path.is_symlink())) => {
            hasher.update(fs::read(path)?);
            file.len()
        }
        Ok(file) if file.is_file() => return Ok(by_time(&file)),
        _ if path.is_symlink() => {
            hasher.update(fs::read_link(path)?.as_os_str().as_bytes());
            0
        }
        _ => return Ok((0, None)),
    };
    Ok((size, Some(short(hasher))))
}

impl Snapshot {
    /// The user's own code that is imported from outside the project, and so has no copy.
    pub(super) fn libraries(&self) -> impl Iterator<Item = &PathBuf> {
        self.variables.python_path.iter().filter(|folder| {
            let is_installed = folder.iter().any(|name| name.as_bytes().ends_with(b"-packages"));
            let is_apart = !folder.starts_with(self.project()) && !self.project().starts_with(folder);
            folder.is_absolute() && is_apart && !is_installed && self.reach != Reach::Nothing
        })
    }

    /// The folders outside the project that a command names or a link leads to, each with its real path.
    pub(super) fn outside_folders(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        let named = self.scope.named.iter().filter(|path| path.is_absolute());
        self.outward.iter().chain(named).filter(|_| self.reach != Reach::Nothing).filter_map(|path| {
            let real = self.root().join(path).canonicalize().ok()?;
            // A folder such as /tmp is everyone's.
            let is_own = real.metadata().is_ok_and(|folder| folder.is_dir() && folder.mode() & 0o1000 == 0);
            (is_own && !self.scope.here().starts_with(&real)).then(|| (path.clone(), real))
        })
    }

    /// For the points of a sweep.
    pub fn fingerprint(&self, reporter: &dyn Reporter) -> Result<Fingerprint> {
        self.fingerprint_with(|folder| by_entries(folder, reporter))
    }

    /// Nothing compares a single run's folders of data, so it need not wait for a walk through them.
    pub(super) fn fingerprint_of_code(&self) -> Result<Fingerprint> {
        self.fingerprint_with(|_| Ok((0, None)))
    }

    fn fingerprint_with(
        &self,
        of_folder: impl Fn(&Path) -> Result<(u64, Option<String>)>,
    ) -> Result<Fingerprint> {
        let (scope, mut digests, mut covered) = (&self.scope, Digests::default(), BTreeSet::new());
        let mut of_folder = |folder: &Path| {
            covered.insert(folder.to_owned());
            of_folder(folder)
        };
        for path in self.files.keys().chain(&self.large) {
            let whole = self.root().join(path);
            let digest = match whole.is_dir() && !whole.is_symlink() {
                true => of_folder(&whole)?,
                false => digest(&whole, self.files.contains_key(path)).map_err(with_path(&whole))?,
            };
            digests.0.insert(path.strip_prefix(&scope.folder).map_or(whole, Path::to_owned), digest);
        }
        let (names, variables) = (&self.mentions.names, self.mentions.variables.iter());
        digests.0.extend(variables.map(|name| (format!("${name}").into(), self.variables.digest(name))));
        let project = self.project();
        let links = self.links.keys().filter(|link| self.root().join(link).starts_with(&project));
        for path in links.chain(&self.inputs).chain(&scope.named) {
            if self.files.contains_key(path) || self.large.contains(path) || self.left_out.contains(path) {
                continue;
            }
            let (whole, is_linked) = (normal(&self.root().join(path)), self.links.contains_key(path));
            let inner = path.strip_prefix(&scope.folder).unwrap_or(path);
            // A script that names a folder of data may read whatever is in it.
            let is_named = |name| names.contains(name);
            let is_in_data = inner.is_relative()
                && !is_checkpoint(inner)
                && inner.parent().is_some_and(|folder| {
                    !is_output(inner)
                        && folder.iter().any(is_named)
                        && folder.file_name() != Some("__pycache__".as_ref())
                });
            let is_empty = || whole.metadata().is_ok_and(|file| file.len() == 0);
            let named_as =
                Some(runyard_record::FileUses::database_of(path)).filter(|it| it == path || !is_empty());
            let is_mentioned = (named_as.and_then(Path::file_name).is_some_and(is_named) || is_in_data)
                && !is_output_folder(inner);
            // Editors and tools keep their own state in these.
            let is_hidden =
                path.iter().any(|part| part.as_bytes().starts_with(b".") && !names.contains(part));
            let digest = match fs::metadata(&whole) {
                _ if is_hidden && !scope.named.contains(path) && !self.never_copied.contains(path) => None,
                // There may be thousands of these, so none is read.
                Ok(file) if file.is_file() && is_linked => Some(by_time(&file)),
                Ok(file) if file.is_file() => digest(&whole, false).ok(),
                Ok(_) if is_linked && is_mentioned && !self.never_copied.contains(path) => {
                    Some(of_folder(&whole)?)
                }
                _ => None,
            };
            let own = path
                .strip_prefix(&scope.folder)
                .ok()
                .filter(|own| is_mentioned && own.is_relative() && !is_training_state(own));
            digests.0.extend(digest.map(|digest| (own.map_or(whole, Path::to_owned), digest)));
        }
        let is_mentioned = |path: &Path| path.file_name().is_some_and(|name| names.contains(name));
        for (path, real) in self.outside_folders().filter(|(path, _)| is_mentioned(path)) {
            digests.0.insert(self.root().join(path), of_folder(&real)?);
        }
        let small = self.ignored.iter().filter(|path| is_mentioned(path) && !is_output_folder(path));
        covered.extend(small.map(|path| normal(&scope.here().join(path))));
        let entries = self.libraries().flat_map(|folder| compared_entries(folder));
        let modules = entries.filter(|(path, _)| is_module(path));
        digests.0.extend(modules.map(|(path, file)| (path, by_time(&file))));
        let version = digests.version();
        Ok(Fingerprint { digests, version, mentioned: names.clone(), covered })
    }
}

impl Digests {
    /// None for a run that has none, or whose file is damaged.
    pub fn of(record: &Record) -> Option<Self> {
        read_json(&record.code_file(CodeFile::Digests)).ok()
    }

    fn version(&self) -> String {
        short(Sha256::new_with_prefix(serde_json::to_vec(self).unwrap_or_default()))[..7].to_owned()
    }

    /// That of a folder is the number of its files.
    pub fn size(&self, path: &Path) -> Option<u64> {
        self.0.get(path).map(|(size, _)| *size)
    }

    pub fn has(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    /// Whether both have the file, and it differs.
    pub fn differs_at(&self, path: &Path, now: &Self) -> bool {
        self.0.get(path).zip(now.0.get(path)).is_some_and(|((size, then), (new_size, digest))| {
            size != new_size || (then.is_some() && then != digest)
        })
    }

    /// One that the code mentions, and that is not as it was.
    pub fn changed_variable(&self, now: &Variables) -> Option<&Path> {
        let has_changed = |(name, then): &(&PathBuf, &(u64, Option<String>))| {
            is_variable(name) && now.digest(&name.to_string_lossy()[1..]) != **then
        };
        self.0.iter().find(has_changed).map(|(name, _)| name.as_path())
    }

    /// The files that are new, gone or different `now`.
    pub fn changes<'a>(&'a self, now: &'a Self) -> BTreeSet<&'a Path> {
        let has_changed = |path: &&Path| {
            self.differs_at(path, now)
                || (path.is_relative() && !is_variable(path) && self.has(path) != now.has(path))
        };
        self.0.keys().chain(now.0.keys()).map(PathBuf::as_path).filter(has_changed).collect()
    }
}

impl Fingerprint {
    /// Gives it another version, for a file or folder that it did not cover and that has changed.
    pub fn add_data(&mut self, folder: &Path) {
        let digest = by_entries(folder, &crate::Quiet).unwrap_or_default();
        self.digests.0.insert(folder.to_owned(), digest);
        self.version = self.digests.version();
    }

    /// Gives it another version, for a file or a link that is no longer what points found.
    pub fn add_name(&mut self, path: &Path) {
        let changed = path.symlink_metadata().ok().and_then(|entry| by_time(&entry).1).unwrap_or_default();
        self.digests.0.entry(path.join(changed)).or_default();
        self.version = self.digests.version();
    }

    pub(super) fn write_in(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(CodeFile::Digests.name()), serde_json::to_vec(&self.digests)?)?;
        fs::write(folder.join(CodeFile::Version.name()), &self.version)
    }
}

/// What a sweep's table calls a run's code. Runs with the same version have the same code.
pub fn version(record: &Record) -> Option<String> {
    let kept = fs::read_to_string(record.code_file(CodeFile::Version)).ok();
    kept.filter(|version| !version.is_empty() && version.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .or_else(|| Some(Digests::of(record)?.version()))
}
