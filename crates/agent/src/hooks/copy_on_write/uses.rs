//! Notes what a point reads and writes outside its snapshot, by which its sweep tells an edit from an output.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use runyard_core::links::{Links, Point};
use runyard_core::paths::has_ending;
use runyard_record::{FileUse, FileUses, Home, Record};

use super::calls::PathIntent;
use super::claims::Claims;
use super::detach::Detacher;
use super::inputs::time;

/// So many files are noted one by one, and the rest by their folders.
const SINGLE_FILES: usize = 1_000;
/// Past this, temporary files are passed over, since a long run may make millions.
const MOST_NOTES: usize = 20_000;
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
}

/// The real path of the folder of data that a path leads into.
fn folder_of<'a>(point: &'a Point, detacher: &Detacher, path: &Path) -> Option<&'a PathBuf> {
    let path = path.strip_prefix(&detacher.top).unwrap_or(path);
    path.ancestors().filter_map(|above| point.folders.get(above)).last()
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
        }
    }

    /// Returns whether that is new.
    fn note(&self, kind: FileUse, path: &Path) -> bool {
        let is_new = self.noted.lock().is_ok_and(|mut noted| noted.insert((kind, path.to_owned())));
        if is_new && let Some(Err(error)) = self.list.as_ref().map(|list| list.add(kind, path)) {
            tracing::debug!(%error, "cannot note a use of {}", path.display());
        }
        is_new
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
        if intent == PathIntent::ReadEntries {
            self.listed.lock().ok()?.insert(path.to_owned());
        }
        let reads = matches!(intent, PathIntent::Read | PathIntent::ReadNoLink);
        let file = reads.then(|| path.metadata().ok().filter(Metadata::is_file))??;
        let real = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        // The records, and the project, are compared in their own ways.
        let (folder, home, changed) = (real.parent()?, &self.home, time(file.mtime(), file.mtime_nsec()));
        if real.starts_with(home)
            || real.starts_with(&links.project)
            || self.has_written(&real)
            || !may_be_data(&real)
        {
            return None;
        }
        if changed > links.taken {
            // A point that reads a file again and again is waiting for it to change.
            let is_polled = self.noted.lock().ok()?.contains(&(FileUse::Read, real.clone()));
            return (!is_polled && claims.was_read_before(&real, changed) && claims.lacks_write(&real))
                .then(|| edited(&real));
        }
        if self.files_read.load(Ordering::Relaxed) < SINGLE_FILES && self.note(FileUse::Read, &real) {
            self.files_read.fetch_add(1, Ordering::Relaxed);
            claims.note_read(&real);
        }
        let is_whole = (self.files_read.load(Ordering::Relaxed) >= SINGLE_FILES
            || self.listed.lock().ok()?.contains(folder))
            && !(home.starts_with(folder)
                || links.project.starts_with(folder)
                || folder == Path::new("/tmp"));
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
        if folder.is_none()
            && may_be_data(path)
            && !path.starts_with(&detacher.top)
            && let Some(problem) = self.note_input(links, claims, path, intent)
        {
            return Some(problem);
        }
        let is_old = |file: &Metadata| time(file.ctime(), file.ctime_nsec()) <= links.taken;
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
                && !(intent == PathIntent::Update || is_cache(&real))
            {
                self.note(FileUse::Read, folder);
                return Some(edited(&real));
            }
        }
        // A write through one of the snapshot's links goes to a copy.
        if !intent.writes()
            || detacher.inner(path).is_some_and(|inner| detacher.source_above(&inner).is_some())
        {
            return None;
        }
        let follows = !matches!(intent, PathIntent::Entry | PathIntent::Move | PathIntent::Replace);
        let real = follows.then(|| path.canonicalize().ok()).flatten();
        let real = real.or_else(|| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)))?;
        let is_data = folder.is_some() || folder_of(point, detacher, &real).is_some();
        let is_compared = is_data || real.starts_with(&links.project) || point.named.contains(path);
        if (is_system(&real) && !is_compared) || self.is_own(&real) || self.has_written(&real) {
            return None;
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
        if (is_data || (replaces && may_be_data(&real) && claims.has_folder()))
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
    format!(
        "{shown} has changed since the sweep was submitted, and no point wrote it; use --new-code or --rerun"
    )
}

fn is_system(path: &Path) -> bool {
    path.iter().nth(1).is_some_and(|top| SYSTEM_FOLDERS.iter().any(|name| top == *name))
}

/// As against the system, installed software, and the state that programs keep for themselves.
fn may_be_data(path: &Path) -> bool {
    let is_software = |name: &[u8]| {
        name.starts_with(b".")
            || name.ends_with(b"-packages")
            || [&b"bin"[..], b"lib", b"conda-meta"].contains(&name)
    };
    !(is_system(path)
        || path.iter().any(|name| is_software(name.as_encoded_bytes()))
        || has_ending(path, &["lock", "pyc"])
        || is_cache(path))
}

/// Any job may fill one, and gets the same from it as without it.
fn is_cache(path: &Path) -> bool {
    path.to_string_lossy().to_lowercase().contains("cache")
}
