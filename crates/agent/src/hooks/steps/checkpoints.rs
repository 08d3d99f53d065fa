//! What earlier attempts have saved: whether this one reads it, and copies of it for one that does not.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use inotify::{EventMask, Inotify, WatchMask};
use runyard_core::checkpoints;
use runyard_proto::control::EarlierAttempts;

use crate::folders::{self, Written};

/// In the output folder.
const PRESERVED: &str = "preserved";
const READS: EventMask = EventMask::ACCESS.union(EventMask::CLOSE_NOWRITE);
const MOST_WATCHED: usize = 4_000;

pub(super) struct Saved {
    inotify: Inotify,
    /// A file looks like a finished result, by which a program may skip work without reading it.
    pub has_results: bool,
    /// The newest checkpoint of each series: its files, each with its path from its root.
    pub newest: Vec<(Written, PathBuf)>,
}

impl Saved {
    /// Finds the files that earlier attempts have written, and watches them. The first root is the output folder.
    pub fn watch(roots: &[PathBuf], earlier: &EarlierAttempts) -> io::Result<Self> {
        let mut files = Vec::new();
        let is_whole = folders::walk(roots, "", folders::LONGEST_WALK, |file| {
            let inner = file.path.strip_prefix(&roots[file.root]).unwrap_or(&file.path).to_owned();
            let is_log =
                file.path.file_name().is_some_and(|name| name.to_string_lossy().contains("tfevents"));
            if file.time >= earlier.since && !is_log && !(file.root == 0 && inner.starts_with(PRESERVED)) {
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
        let inotify = Inotify::init()?;
        files.iter().try_for_each(|(file, _)| inotify.watches().add(&file.path, mask).map(drop))?;
        Ok(Self { inotify, has_results, newest: if has_checkpoints { newest(files) } else { Vec::new() } })
    }

    /// A file that is mapped into memory shows only as opened.
    pub fn was_opened(&mut self) -> bool {
        self.next_event(EventMask::OPEN | READS).is_some()
    }

    /// None until one has been read or overwritten, after which a read would be of the attempt's own.
    pub fn was_read_first(&mut self) -> Option<bool> {
        self.next_event(EventMask::MODIFY | READS).map(|event| event.intersects(READS))
    }

    fn next_event(&mut self, wanted: EventMask) -> Option<EventMask> {
        let mut buffer = [0; 1_024];
        loop {
            let mut masks = self.inotify.read_events(&mut buffer).ok()?.map(|event| event.mask).peekable();
            masks.peek()?;
            if let Some(mask) = masks.find(|mask| mask.intersects(wanted)) {
                return Some(mask);
            }
        }
    }

    /// For after the agent's own reads.
    pub fn forget_reads(&mut self) {
        self.next_event(EventMask::empty());
    }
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
