//! Notes what a point reads and writes outside its snapshot, by which its sweep tells an edit from an output.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};

use jiff::Timestamp;
use runyard_core::links::{Links, Point};
use runyard_core::paths::{has_ending, normal};
use runyard_record::{FileUse, FileUses, Home, Record};

use super::calls::PathIntent;
use super::claims::Claims;
use super::detach::{Detacher, shared_hash};
use super::inputs::time;

/// So many files are noted one by one, and the rest by their folders.
const SINGLE_FILES: usize = 1_000;
/// Past this, temporary files are passed over, since a long run may make millions.
const MOST_NOTES: usize = 20_000;
/// More links than the kernel follows.
const MOST_LINKS: usize = 40;
const CACHE_VARIABLES: [&str; 9] = [
    "CUDA_CACHE_PATH",
    "HF_DATASETS_CACHE",
    "HF_HOME",
    "HF_HUB_CACHE",
    "NUMBA_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_HOME",
    "TRITON_CACHE_DIR",
    "XDG_CACHE_HOME",
];
/// Their libraries open these for update even to read them, and write with `pwrite`.
pub(super) const DATABASES: [&str; 5] = ["db", "duckdb", "mdb", "sqlite", "sqlite3"];
/// So does `np.memmap` with these, unless it is given a mode.
const ARRAYS: [&str; 5] = ["bin", "dat", "memmap", "mmap", "npy"];
const SYSTEM_FOLDERS: [&str; 10] = ["bin", "dev", "etc", "lib", "lib64", "proc", "run", "sys", "usr", "var"];

pub(super) struct Uses {
    /// None in a pod, which has no record.
    list: Option<FileUses>,
    /// The run's own folders.
    own: [PathBuf; 2],
    home: PathBuf,
    noted: Mutex<HashSet<(FileUse, PathBuf)>>,
    listed: Mutex<HashSet<PathBuf>>,
    files_read: AtomicUsize,
    /// The files whose versions have been noted, with their times of change. One that was not there has none.
    seen: Mutex<HashMap<PathBuf, Option<Timestamp>>>,
    /// The links, and the kinds of files in listed folders, that have been compared with what other points found.
    compared: Mutex<HashSet<PathBuf>>,
}

fn changed_at(entry: &Metadata) -> Timestamp {
    time(entry.mtime(), entry.mtime_nsec())
}

/// With the real path of its folder.
fn entry_at(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

/// Stands for the files in its folder that have its ending, as in `shards/*.txt`.
fn kind_of(file: &Path) -> PathBuf {
    file.with_file_name("*").with_extension(file.extension().unwrap_or_default())
}

/// The real path of the folder of data that a path leads into.
fn folder_of<'a>(point: &'a Point, detacher: &Detacher, path: &Path) -> Option<&'a PathBuf> {
    let path = path.strip_prefix(&detacher.top).unwrap_or(path);
    path.ancestors().filter_map(|above| point.folders.get(above)).last()
}

/// Whether that is an open for update which says nothing about writing.
fn may_only_read(links: &Links, path: &Path, intent: PathIntent) -> bool {
    let updates_arrays = links.point.as_ref().is_some_and(|point| point.updates_arrays);
    intent == PathIntent::Update
        && (has_ending(path, &DATABASES) || (has_ending(path, &ARRAYS) && !updates_arrays))
        && path.metadata().is_ok_and(|file| file.len() > 0)
}

impl Uses {
    pub fn new(record: Option<&(Record, String)>, top: &Path, output_dir: &Path) -> Self {
        let list = record.and_then(|(record, journal)| FileUses::create(record, journal).ok());
        let real = |own: &Path| own.canonicalize().unwrap_or_else(|_| own.to_owned());
        let own = [record.map_or(top, |(record, _)| record.dir()), output_dir].map(real);
        let home = record.map_or(own[1].clone(), |(record, _)| real(Home::of(record).root()));
        Self {
            list,
            own,
            home,
            noted: Mutex::default(),
            listed: Mutex::default(),
            files_read: AtomicUsize::new(0),
            seen: Mutex::default(),
            compared: Mutex::default(),
        }
    }

    /// Returns whether that is new.
    fn note(&self, kind: FileUse, path: &Path) -> bool {
        let is_new = self.noted.lock().is_ok_and(|mut noted| noted.insert((kind, path.to_owned())));
        if is_new {
            self.add(kind, "", path);
        }
        is_new
    }

    fn add(&self, kind: FileUse, detail: &str, path: &Path) {
        if let Some(Err(error)) = self.list.as_ref().map(|list| list.add(kind, detail, path)) {
            tracing::debug!(%error, "cannot note a use of {}", path.display());
        }
    }

    fn note_version(&self, path: &Path, changed: Option<Timestamp>) {
        let Ok(mut seen) = self.seen.lock() else { return };
        // Searches miss many files, which must leave room for those that are read.
        let most = SINGLE_FILES * if changed.is_some() { 2 } else { 1 };
        if (seen.len() < most || seen.contains_key(path))
            && seen.insert(path.to_owned(), changed) != Some(changed)
        {
            match changed {
                Some(changed) => self.add(FileUse::Saw, &changed.to_string(), path),
                None => self.add(FileUse::Missed, "", path),
            }
        }
    }

    /// A file that the point has changed since it read it, such as a database of results, was no input.
    pub fn note_changes(&self) {
        let seen = self.seen.lock().map(|seen| seen.clone()).unwrap_or_default();
        for (path, then) in seen {
            if self.has_written(&path) && FileUses::changed_at(&path) != then {
                self.add(FileUse::Saw, "", &path);
            }
        }
    }

    fn is_first_comparison(&self, path: &Path) -> bool {
        self.compared.lock().is_ok_and(|mut all| all.len() < SINGLE_FILES && all.insert(path.to_owned()))
    }

    /// Has a problem if a link on the way to a file led another point elsewhere.
    fn compare_links(&self, detacher: &Detacher, claims: &Claims, path: &Path) -> Option<String> {
        let mut path = path.to_owned();
        for _ in 0..MOST_LINKS {
            let link = path.ancestors().filter(|above| above.is_symlink()).last()?;
            let is_outside =
                !(link.starts_with(&detacher.top) || link.starts_with(&self.home) || self.is_own(link));
            if is_outside && may_be_data(link) && self.is_first_comparison(link) {
                let (target, changed) = (FileUses::target(link)?, changed_at(&link.symlink_metadata().ok()?));
                // A newer one may have been made for this job alone, as a node's scratch folder is.
                let is_old = changed <= detacher.links.taken;
                if claims.differs(link, &format!("{:x}", shared_hash(target.as_ref())), changed, is_old) {
                    return Some(edited(link));
                }
                if is_old {
                    self.add(FileUse::Followed, &target, link);
                }
            }
            path =
                normal(&link.parent()?.join(fs::read_link(link).ok()?).join(path.strip_prefix(link).ok()?));
        }
        None
    }

    /// Has a problem if another point listed the file's folder too, and found other files of its kind.
    fn compare_listing(
        &self,
        links: &Links,
        claims: &Claims,
        real: &Path,
        file: &Metadata,
    ) -> Option<String> {
        let (folder, kind) = (real.parent()?, kind_of(real));
        if !self.is_listed(links, folder)
            || !may_be_data(real)
            || has_ending(real, &["py", "so"])
            || self.has_written(real)
            || !self.is_first_comparison(&kind)
        {
            return None;
        }
        let entries = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
        let names = entries.filter(|entry| kind_of(entry) == kind && may_be_data(entry));
        let found = names.map(|name| shared_hash(&name)).fold(0, u64::wrapping_add);
        let is_old = time(file.ctime(), file.ctime_nsec()) <= links.taken;
        claims
            .differs(&kind, &format!("{found:x}"), changed_at(&folder.metadata().ok()?), is_old)
            .then(|| edited(folder))
    }

    /// Whether a new file in the folder would have been read too.
    fn is_listed(&self, links: &Links, folder: &Path) -> bool {
        self.listed.lock().is_ok_and(|listed| listed.contains(folder)) && self.is_of_data(links, folder)
    }

    fn is_of_data(&self, links: &Links, folder: &Path) -> bool {
        !(self.home.starts_with(folder)
            || folder.starts_with(&self.home)
            || self.is_own(folder)
            || links.project.starts_with(folder)
            || folder == Path::new("/tmp")
            || is_hugging_face_cache(folder))
    }

    fn has_written(&self, real: &Path) -> bool {
        let Ok(noted) = self.noted.lock() else { return false };
        real.ancestors().any(|above| noted.contains(&(FileUse::Wrote, above.to_owned())))
    }

    fn is_own(&self, real: &Path) -> bool {
        self.own.iter().any(|own| real.starts_with(own))
    }

    /// For data that a script or a configuration finds by itself. In a folder that was listed, a new file would be read too.
    fn note_input(&self, links: &Links, claims: &Claims, path: &Path, intent: PathIntent) -> Option<String> {
        let looks = matches!(intent, PathIntent::Look | PathIntent::Measure);
        // Python looks for a module in many places.
        if !(intent.reads() || looks) || (looks && has_ending(path, &["py", "so"])) {
            return None;
        }
        let (file, real) = (path.metadata().ok(), entry_at(path)?);
        // The records, and the project, are compared in their own ways.
        if real.starts_with(&self.home)
            || real.starts_with(&links.project)
            || self.is_own(&real)
            || !may_be_data(&real)
        {
            return None;
        }
        let Some(file) = file else {
            if !has_ending(path, &["py", "so"]) {
                self.note_version(&real, None);
            }
            return None;
        };
        let (folder, changed) = (real.parent()?, FileUses::changed_at(path)?);
        let was_missed = self.seen.lock().ok()?.get(&real) == Some(&None);
        let has_version = intent == PathIntent::Update || changed > links.taken;
        if file.is_file() && (was_missed || (has_version && !looks)) {
            self.note_version(&real, Some(changed));
        }
        let updates = intent == PathIntent::Update;
        let is_write = updates && !may_only_read(links, path, intent);
        if !file.is_file() || looks || is_write || self.has_written(&real) {
            return None;
        }
        if changed > links.taken {
            // A point that reads a file again and again is waiting for it to change.
            let is_polled = self.noted.lock().ok()?.contains(&(FileUse::Read, real.clone()));
            return (!is_polled && claims.was_read_before(&real, changed) && claims.lacks_write(&real))
                .then(|| edited(&real));
        }
        // Its version has been noted, and ceases to count if the point goes on to change it.
        if updates {
            claims.note_read(&real);
            return None;
        }
        if self.files_read.load(Ordering::Relaxed) < SINGLE_FILES && self.note(FileUse::Read, &real) {
            self.files_read.fetch_add(1, Ordering::Relaxed);
            claims.note_read(&real);
        }
        let is_whole = self.is_listed(links, folder)
            || (self.files_read.load(Ordering::Relaxed) >= SINGLE_FILES && self.is_of_data(links, folder));
        // Python lists a folder to import from it.
        if is_whole && !has_ending(path, &["py", "so"]) {
            self.note(FileUse::Read, folder);
        }
        None
    }

    /// Has a problem if the point is about to read data that others have changed since its sweep was submitted.
    pub fn observe(
        &self,
        detacher: &Detacher,
        claims: &Claims,
        path: &Path,
        intent: PathIntent,
    ) -> Option<String> {
        let (links, point) = (&detacher.links, detacher.links.point.as_ref()?);
        let folder = folder_of(point, detacher, path);
        let is_outside = may_be_data(path) && !path.starts_with(&detacher.top);
        if is_outside && intent == PathIntent::ReadEntries {
            self.listed.lock().ok()?.insert(path.to_owned());
        }
        let is_log = has_ending(path, &["err", "log", "out"]);
        if (is_outside || is_log || folder.is_some())
            && intent.reads()
            && let Some(file) = path.metadata().ok().filter(Metadata::is_file)
            && let Some(real) = entry_at(path)
        {
            if is_log && changed_at(&file) <= links.taken {
                let source = real.strip_prefix(&detacher.top).map(|inner| links.root.join(inner));
                self.note(FileUse::ReadLog, source.as_ref().unwrap_or(&real));
            }
            let has_link = real != path || path.is_symlink();
            let problem = has_link.then(|| self.compare_links(detacher, claims, path)).flatten();
            if let Some(problem) = problem.or_else(|| self.compare_listing(links, claims, &real, &file)) {
                return Some(problem);
            }
        }
        if is_outside
            && (folder.is_none() || is_cache(path))
            && let Some(problem) = self.note_input(links, claims, path, intent)
        {
            return Some(problem);
        }
        let is_old = |file: &Metadata| time(file.ctime(), file.ctime_nsec()) <= links.taken;
        let writes = intent.writes() && !may_only_read(links, path, intent);
        if let Some(folder) = folder.filter(|_| intent.reads())
            && let Some(file) = path.metadata().ok().filter(Metadata::is_file)
            && !has_ending(path, &["pyc"])
        {
            // The snapshot's copies have their originals' times.
            if time(file.mtime(), file.mtime_nsec()) <= links.taken {
                self.note(FileUse::Read, folder);
            }
            if !is_old(&file)
                && let Some(real) = path.canonicalize().ok().filter(|real| !self.is_own(real))
                && !self.has_written(&real)
                && claims.lacks_write(&real)
                && !(writes || is_cache(&real))
            {
                self.note(FileUse::Read, folder);
                return Some(edited(&real));
            }
        }
        // A write through one of the snapshot's links goes to a copy.
        if !writes || detacher.inner(path).is_some_and(|inner| detacher.source_above(&inner).is_some()) {
            return None;
        }
        let follows = !matches!(intent, PathIntent::Entry | PathIntent::Move | PathIntent::Replace);
        let real = follows.then(|| path.canonicalize().ok()).flatten();
        let real = real.or_else(|| entry_at(path))?;
        let is_data = folder.is_some() || folder_of(point, detacher, &real).is_some();
        let is_compared = is_data || real.starts_with(&links.project) || point.named.contains(path);
        if (is_system(&real) && !is_compared) || self.is_own(&real) || self.has_written(&real) {
            return None;
        }
        let entry = real.symlink_metadata().ok();
        // Other points may have listed its folder, or followed it.
        if (!follows || entry.is_none())
            && claims.has_folder()
            && may_be_data(&real)
            && self.noted.lock().ok()?.len() <= MOST_NOTES
        {
            let _ = claims.note_write(&kind_of(&real));
            if entry.as_ref().is_some_and(Metadata::is_symlink) {
                let _ = claims.note_write(&real);
            }
        }
        let entry = real.metadata().ok();
        // Programs make a folder without asking whether it is there.
        if entry.as_ref().is_some_and(Metadata::is_dir) && intent != PathIntent::Replace {
            return None;
        }
        let replaces = entry.is_some_and(|entry| entry.is_file() && is_old(&entry));
        if replaces {
            self.note(FileUse::Replaced, &real);
        } else if !is_compared && self.noted.lock().ok()?.len() > MOST_NOTES {
            return None;
        }
        let may_have_readers = replaces || has_ending(&real, &DATABASES);
        if (is_data || (may_have_readers && may_be_data(&real) && claims.has_folder()))
            && let Err(error) = claims.note_write(&real)
        {
            tracing::debug!(%error, "cannot note a write to {}", real.display());
        }
        self.note(FileUse::Wrote, &real);
        None
    }
}

fn edited(real: &Path) -> String {
    let shown = real.display();
    // The agent does not see what is written to a mapped file.
    let how = if has_ending(real, &ARRAYS) {
        "by an edit or through a point's np.memmap"
    } else {
        "and no point wrote it"
    };
    format!("{shown} has changed since the sweep was submitted, {how}; use --new-code or --rerun")
}

fn is_system(path: &Path) -> bool {
    path.iter().nth(1).is_some_and(|top| SYSTEM_FOLDERS.iter().any(|name| top == *name))
}

/// As against the system, installed software, and the state that programs keep for themselves.
fn may_be_data(path: &Path) -> bool {
    static CACHES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
        let folders = CACHE_VARIABLES.iter().filter_map(std::env::var_os).map(PathBuf::from);
        folders.filter(|folder| folder.is_absolute()).collect()
    });
    let is_software = |name: &[u8]| {
        name.starts_with(b".")
            || name.ends_with(b"-packages")
            || name.starts_with(b"torchinductor_")
            || [&b"bin"[..], b"lib", b"conda-meta"].contains(&name)
    };
    !(is_system(path)
        || path.iter().any(|name| is_software(name.as_encoded_bytes()))
        || has_ending(path, &["lock", "pyc"])
        || CACHES.iter().any(|cache| path.starts_with(cache)))
}

/// Its libraries list these folders, and read nothing for having found it there.
fn is_hugging_face_cache(folder: &Path) -> bool {
    folder.join("dataset_info.json").exists()
        || folder.iter().any(|name| name.as_encoded_bytes().starts_with(b"models--"))
}

/// A point that asks one for a file by its name gets the same from another job's as from its own.
fn is_cache(path: &Path) -> bool {
    path.to_string_lossy().to_lowercase().contains("cache")
}
