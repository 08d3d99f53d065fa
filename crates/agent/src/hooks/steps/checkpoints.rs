//! What earlier attempts have saved: whether this one reads it, and copies of it for one that does not.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use inotify::{EventMask, Inotify, WatchMask};
use runyard_core::checkpoints;
use runyard_proto::control::EarlierAttempts;
use tempfile::TempDir;

use crate::folders::{self, Written};

/// In the output folder.
const PRESERVED: &str = "preserved";
const READS: EventMask = EventMask::ACCESS.union(EventMask::CLOSE_NOWRITE);
const STAGED_BYTES: u64 = 64 << 20;
const MOST_WATCHED: usize = 4_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    None,
    /// A file that is mapped into memory shows no more than this.
    Opened,
    Read,
    Overwritten,
}

pub(super) struct Saved {
    first_use: Use,
    inotify: Inotify,
    /// A file looks like a finished result, by which a program may skip work without reading it.
    pub has_results: bool,
    /// The newest checkpoint of each series: its files, each with its path from its root.
    pub newest: Vec<(Written, PathBuf)>,
    /// Holds the early copies that those paths may lead to.
    _staged: Option<TempDir>,
}

impl Saved {
    /// Finds the files that earlier attempts have written, and watches them. The first root is the output folder.
    pub fn watch(roots: &[PathBuf], earlier: &EarlierAttempts, scratch: Option<&Path>) -> io::Result<Self> {
        let mut files = Vec::new();
        let is_whole = folders::walk(roots, "", folders::LONGEST_WALK, |file| {
            let inner = file.path.strip_prefix(&roots[file.root]).unwrap_or(&file.path).to_owned();
            let is_log =
                file.path.file_name().is_some_and(|name| name.to_string_lossy().contains("tfevents"));
            if file.time + folders::CLOCK_TICK >= earlier.since
                && !is_log
                && !(file.root == 0 && inner.starts_with(PRESERVED))
            {
                files.push((file, inner));
            }
        });
        let is_checkpoint = |(_, inner): &(Written, PathBuf)| {
            checkpoints::is_checkpoint(inner) || checkpoints::whole(inner) != inner
        };
        let is_result = |found: &(Written, PathBuf)| {
            let is_of_a_loop = !earlier.were_counted && !is_checkpoint(found);
            !folders::is_log(&found.1) && (found.0.time > earlier.last_step || is_of_a_loop)
        };
        let has_results = files.iter().any(is_result);
        // With no checkpoint to go by, any file may be one, but to open a log and append to it says nothing.
        let has_checkpoints = files.iter().any(is_checkpoint);
        let reads = WatchMask::ACCESS | WatchMask::CLOSE_NOWRITE;
        let mask = if has_checkpoints { reads | WatchMask::OPEN | WatchMask::MODIFY } else { reads };
        files.retain(|file| !has_checkpoints || is_checkpoint(file));
        if files.len() > MOST_WATCHED || !(is_whole || has_checkpoints) {
            return Err(io::Error::other("there are too many files"));
        }
        let watched = Vec::from_iter(files.iter().map(|(file, _)| file.path.clone()));
        let mut newest = if has_checkpoints { newest(files) } else { Vec::new() };
        let staged =
            scratch.filter(|_| !earlier.were_counted).and_then(|scratch| stage(&mut newest, scratch));
        let inotify = Inotify::init()?;
        watched.iter().try_for_each(|path| inotify.watches().add(path, mask).map(drop))?;
        Ok(Self { inotify, first_use: Use::None, has_results, newest, _staged: staged })
    }

    /// The first read or write decides, since a later read may be of what the attempt has written itself.
    pub fn first_use(&mut self) -> Use {
        let mut buffer = [0; 1_024];
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for mask in events.map(|event| event.mask) {
                self.first_use = match self.first_use {
                    Use::None | Use::Opened if mask.intersects(READS) => Use::Read,
                    Use::None | Use::Opened if mask.contains(EventMask::MODIFY) => Use::Overwritten,
                    Use::None if mask.contains(EventMask::OPEN) => Use::Opened,
                    known => known,
                };
            }
        }
        self.first_use
    }

    /// For after the agent's own reads.
    pub fn forget_reads(&mut self) {
        if self.first_use() != Use::Overwritten {
            self.first_use = Use::None;
        }
    }
}

/// Nothing holds a worker that has no probe, and it may overwrite a small checkpoint before its first step is heard of.
fn stage(files: &mut [(Written, PathBuf)], scratch: &Path) -> Option<TempDir> {
    let bytes: u64 = files.iter().map(|(file, _)| file.bytes).sum();
    let folder =
        (!files.is_empty() && bytes <= STAGED_BYTES).then(|| tempfile::tempdir_in(scratch).ok())??;
    for (number, (file, _)) in files.iter_mut().enumerate() {
        let copy = folder.path().join(number.to_string());
        if fs::copy(&file.path, &copy).and_then(|_| fs::File::open(&copy)?.set_modified(file.time)).is_ok() {
            file.path = copy;
        }
    }
    Some(folder)
}

fn newest(files: Vec<(Written, PathBuf)>) -> Vec<(Written, PathBuf)> {
    let mut latest = BTreeMap::new();
    for (file, inner) in &files {
        let whole = checkpoints::whole(inner);
        let known =
            latest.entry((file.root, checkpoints::series(whole))).or_insert((file.time, whole.to_owned()));
        *known = (file.time, whole.to_owned()).max(known.clone());
    }
    let is_kept = |(file, inner): &(Written, PathBuf)| {
        let whole = checkpoints::whole(inner);
        latest[&(file.root, checkpoints::series(whole))].1 == whole
    };
    files.into_iter().filter(is_kept).collect()
}

/// Copies the files that have no copy yet, and returns the folder if there were any.
pub(super) fn preserve(
    files: &[(Written, PathBuf)],
    output_dir: &Path,
    attempt: u32,
) -> io::Result<Option<PathBuf>> {
    let top = output_dir.join(PRESERVED);
    let earlier =
        Vec::from_iter(fs::read_dir(&top).into_iter().flatten().flatten().map(|entry| entry.path()));
    let is_same = |file: &Written, path: &Path| {
        path.metadata()
            .is_ok_and(|it| it.len() == file.bytes && it.modified().is_ok_and(|time| time == file.time))
    };
    let new = Vec::from_iter(
        files.iter().filter(|(file, inner)| !earlier.iter().any(|folder| is_same(file, &folder.join(inner)))),
    );
    if new.is_empty() {
        return Ok(None);
    }
    fs::create_dir_all(&top)?;
    // The training needs as much again for its next checkpoint.
    let disk = nix::sys::statvfs::statvfs(&top)?;
    if disk.blocks_available() * disk.fragment_size()
        < 2 * new.iter().map(|(file, _)| file.bytes).sum::<u64>()
    {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let partial = tempfile::tempdir_in(&top)?;
    let inner_top = partial.path().join("files");
    for (file, inner) in new {
        // Two roots may each have a file of this name.
        let taken = inner_top.join(inner);
        let copy = if taken.exists() { inner_top.join(file.root.to_string()).join(inner) } else { taken };
        fs::create_dir_all(copy.parent().unwrap_or(&inner_top))?;
        fs::copy(&file.path, &copy)?;
        let copy = fs::File::open(copy)?;
        copy.set_modified(file.time).and_then(|()| copy.sync_all())?;
        if !is_same(file, &file.path) {
            return Err(io::Error::other(format!("{} was overwritten first", file.path.display())));
        }
    }
    let folder = top.join(format!("before-attempt-{attempt}"));
    fs::rename(inner_top, &folder)?;
    Ok(Some(folder))
}
