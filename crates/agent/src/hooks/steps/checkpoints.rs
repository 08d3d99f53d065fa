//! What earlier attempts have saved, and whether this one reads it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use inotify::{EventMask, Inotify, WatchMask};
use runyard_core::{checkpoints, kept_state};
use runyard_proto::control::{EarlierAttempts, Guard};

use super::copies::{Copies, PRESERVED};
use crate::folders::{self, Written};

const READS: WatchMask = WatchMask::ACCESS.union(WatchMask::CLOSE_NOWRITE);
pub(super) const USES: WatchMask = READS.union(WatchMask::OPEN).union(WatchMask::MODIFY);
const MOST_WATCHED: usize = 4_000;
const LONGEST_READING: Duration = Duration::from_millis(500);
/// The newest may be torn.
const SAVES_GUARDED: usize = 2;
/// Files that were written closer together may be parts of one save.
const GAP_BETWEEN_SAVES: Duration = Duration::from_secs(30);
/// A number after one of these is no measure of progress.
const PARTS: [&str; 7] = ["fold", "node", "part", "rank", "seed", "shard", "worker"];
const DATA: [&str; 6] = ["cache", "data", "embed", "feature", "token", "vocab"];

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
    inotify: Option<Inotify>,
    /// A file looks like a finished result, by which a program may skip work without reading it.
    pub has_results: bool,
    pub has_checkpoints: bool,
    /// Some of them have no copy.
    pub needs_copies: bool,
    /// The list of those that only the probe can keep a worker from overwriting.
    pub left_to_probe: Option<Vec<u8>>,
    /// When each checkpoint that a training could go on from was written.
    resumable: Vec<SystemTime>,
}

impl Saved {
    /// Finds the files that earlier attempts have written, and watches them. The first root is the output folder.
    /// `guard` is given the files of the newest saves of each series, each with its path from its root.
    pub fn watch(
        roots: &[PathBuf],
        earlier: &EarlierAttempts,
        guard: impl FnOnce(Vec<(Written, PathBuf)>) -> Copies,
    ) -> io::Result<(Self, Copies)> {
        let time = |time| SystemTime::try_from(time).map_err(io::Error::other);
        let (since, last_step) = (time(earlier.since)?, time(earlier.last_step)?);
        let mut files = Vec::new();
        let is_whole = folders::walk(roots, "", folders::LONGEST_WALK, |file| {
            let inner = file.path.strip_prefix(&roots[file.root]).unwrap_or(&file.path).to_owned();
            let is_log =
                file.path.file_name().is_some_and(|name| name.to_string_lossy().contains("tfevents"));
            if file.time + folders::CLOCK_TICK >= since
                && !is_log
                && !(file.root == 0
                    && [PRESERVED, kept_state::FOLDER].iter().any(|own| inner.starts_with(own)))
            {
                files.push((file, inner));
            }
        });
        files.sort_by_key(|(file, _)| Reverse(file.time));
        // A second agent on a machine would pass for a reader with the first.
        let (may_read, began) = (earlier.guard != Guard::OwnWrites, Instant::now());
        let known = files.iter().filter(|(file, inner)| {
            checkpoints::is_checkpoint(inner)
                || checkpoints::whole(inner) != inner
                || (may_read && began.elapsed() < LONGEST_READING && has_tensors(&file.path))
        });
        let known = HashSet::<_>::from_iter(known.map(|(file, _)| file.path.clone()));
        let is_checkpoint = |(file, _): &(Written, PathBuf)| known.contains(&file.path);
        let is_result = |found: &(Written, PathBuf)| {
            let is_of_a_loop = !earlier.were_counted && !is_checkpoint(found);
            !folders::is_log(&found.1) && (found.0.time > last_step || is_of_a_loop)
        };
        let has_results = files.iter().any(is_result);
        // With no checkpoint to go by, any file may be one, but to open a log and append to it says nothing.
        let has_checkpoints = files.iter().any(is_checkpoint);
        let mask = if has_checkpoints { USES } else { READS };
        files.retain(|file| !has_checkpoints || is_checkpoint(file));
        if files.len() > MOST_WATCHED || !(is_whole || has_checkpoints) {
            return Err(io::Error::other("there are too many files"));
        }
        let resumable =
            if has_checkpoints { resumable(&files, time(earlier.first_step)?) } else { Vec::new() };
        let watched = Vec::from_iter(files.iter().map(|(file, _)| file.path.clone()));
        let mut copies = guard(if has_checkpoints { newest(files) } else { Vec::new() });
        let (left_to_probe, needs_copies) = (copies.copy_unguarded(), !copies.is_empty());
        let is_watched = earlier.guard == Guard::All || (earlier.guard == Guard::OwnDisks && has_checkpoints);
        let inotify = is_watched.then(Inotify::init).transpose()?;
        if let Some(inotify) = &inotify {
            watched.iter().try_for_each(|path| inotify.watches().add(path, mask).map(drop))?;
            copies.watches = Some(inotify.watches());
        }
        let first_use = Use::None;
        let saved =
            Self { inotify, first_use, has_results, has_checkpoints, needs_copies, left_to_probe, resumable };
        Ok((saved, copies))
    }

    /// Whether a file that was written at this time, in seconds, is a checkpoint to go on from.
    pub fn is_resumable(&self, written: f64) -> bool {
        let mut times = self.resumable.iter().flat_map(|time| time.duration_since(UNIX_EPOCH));
        times.any(|time| (time.as_secs_f64() - written).abs() < 1e-6)
    }

    /// By any program, in the run or not. The first read or write decides, since a later read may be of what the
    /// attempt has written itself.
    pub fn first_use(&mut self) -> Use {
        let mut buffer = [0; 1_024];
        while let Some(events) = self.inotify.as_mut().and_then(|it| it.read_events(&mut buffer).ok()) {
            for mask in events.map(|event| event.mask) {
                self.first_use = match self.first_use {
                    Use::None | Use::Opened if mask.bits() & READS.bits() != 0 => Use::Read,
                    Use::None | Use::Opened if mask.contains(EventMask::MODIFY) => Use::Overwritten,
                    Use::None if mask.contains(EventMask::OPEN) => Use::Opened,
                    known => known,
                };
            }
        }
        self.first_use
    }
}

/// Whether it begins as `torch.save`'s zip or pickle does, or as safetensors do.
fn has_tensors(path: &Path) -> bool {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(320).read_to_end(&mut start));
    (start.starts_with(b"PK\x03\x04") && start.windows(9).any(|name| name == b"/data.pkl"))
        || start.starts_with(b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46")
        || start.get(4..10) == Some(b"\0\0\0\0{\"")
}

/// What was saved before a first step may be data or pretrained weights. `files` has the newest first.
fn resumable(files: &[(Written, PathBuf)], first_step: SystemTime) -> Vec<SystemTime> {
    let is_resumable = |(file, inner): &&(Written, PathBuf)| {
        let name = inner.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        // The last attempt may have saved nothing.
        let is_the_latest = files[0].0.time < first_step
            && checkpoints::whole(inner) == checkpoints::whole(&files[0].1)
            && checkpoints::is_training_state(inner);
        (file.time >= first_step || is_the_latest) && !DATA.iter().any(|word| name.contains(word))
    };
    files.iter().filter(is_resumable).map(|(file, _)| file.time).collect()
}

/// Those of each series' newest saves. `files` has the newest first.
fn newest(mut files: Vec<(Written, PathBuf)>) -> Vec<(Written, PathBuf)> {
    let (mut saves, mut kept) = (BTreeMap::new(), HashSet::new());
    for (file, inner) in &files {
        let whole = checkpoints::whole(inner);
        let name = whole.to_string_lossy().to_lowercase();
        let parts = PARTS.iter().flat_map(|word| name.split(word).skip(1)).map(|rest| {
            String::from_iter(
                rest.trim_start_matches(['_', '-', '=']).chars().take_while(char::is_ascii_digit),
            )
        });
        let series = (file.root, checkpoints::series(whole), Vec::from_iter(parts));
        let (count, later) = saves.entry(series).or_insert((1, file.time));
        let is_new = !kept.contains(&(file.root, whole.to_owned()));
        *count += usize::from(is_new && file.time + GAP_BETWEEN_SAVES < *later);
        *later = file.time;
        kept.extend((*count <= SAVES_GUARDED).then(|| (file.root, whole.to_owned())));
    }
    files.retain(|(file, inner)| kept.contains(&(file.root, checkpoints::whole(inner).to_owned())));
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_newest_saves_are_guarded_with_all_their_files() {
        let ages = [
            ("ckpt_80_0.pt", 0),
            ("ckpt_80_1.pt", 1),
            ("ckpt_80_2.pt", 9),
            ("ckpt_60_0.pt", 600),
            ("ckpt_60_1.pt", 601),
            ("ckpt_rank0.pt", 700),
            ("ckpt_rank1.pt", 800),
            ("ckpt_rank2.pt", 900),
            ("ckpt_40_0.pt", 1_200),
        ];
        let files = ages.map(|(name, age)| {
            let time = UNIX_EPOCH + Duration::from_secs(9_000 - age);
            (Written { path: name.into(), root: 0, time, bytes: 1 }, PathBuf::from(name))
        });
        let guarded = Vec::from_iter(newest(files.into()).into_iter().map(|(_, inner)| inner));
        assert_eq!(guarded, Vec::from_iter(ages[..8].iter().map(|(name, _)| PathBuf::from(name))));
    }
}
