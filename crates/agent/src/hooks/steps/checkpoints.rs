//! What earlier attempts have saved, and whether this one reads it.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use inotify::{EventMask, Inotify, WatchMask};
use runyard_core::{checkpoints, kept_state};
use runyard_proto::control::{EarlierAttempts, Guard};

use super::copies::{Copies, PRESERVED};
use super::requests::Requests;
use crate::folders::{self, Written};

const READS: WatchMask = WatchMask::ACCESS.union(WatchMask::CLOSE_NOWRITE);
pub(super) const USES: WatchMask = READS.union(WatchMask::OPEN).union(WatchMask::MODIFY);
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
    inotify: Option<Inotify>,
    /// A file looks like a finished result, by which a program may skip work without reading it.
    pub has_results: bool,
    pub has_checkpoints: bool,
    /// Some of them have no copy.
    pub needs_copies: bool,
    /// The list of those that only the probe can keep a worker from overwriting.
    pub left_to_probe: Option<Vec<u8>>,
    /// For a node that leaves inotify to another on its machine.
    sign_of_a_read: Option<PathBuf>,
}

impl Saved {
    /// Finds the files that earlier attempts have written, and watches them. The first root is the output folder.
    /// `guard` is given the files of the newest checkpoint of each series, each with its path from its root.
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
        let is_checkpoint = |(_, inner): &(Written, PathBuf)| {
            checkpoints::is_checkpoint(inner) || checkpoints::whole(inner) != inner
        };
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
        let watched = Vec::from_iter(files.iter().map(|(file, _)| file.path.clone()));
        let mut copies = guard(if has_checkpoints { newest(files) } else { Vec::new() });
        let (left_to_probe, needs_copies) = (copies.copy_unguarded(), !copies.is_empty());
        let is_watched = earlier.guard == Guard::All || (earlier.guard == Guard::OwnDisks && has_checkpoints);
        let inotify = is_watched.then(Inotify::init).transpose()?;
        if let Some(inotify) = &inotify {
            watched.iter().try_for_each(|path| inotify.watches().add(path, mask).map(drop))?;
            copies.watches = Some(inotify.watches());
        }
        let sign_of_a_read = copies.requests.as_ref().filter(|_| !is_watched).map(Requests::sign_of_a_read);
        let first_use = Use::None;
        let saved = Self {
            inotify,
            first_use,
            has_results,
            has_checkpoints,
            needs_copies,
            left_to_probe,
            sign_of_a_read,
        };
        Ok((saved, copies))
    }

    /// The first read or write decides, since a later read may be of what the attempt has written itself.
    pub fn first_use(&mut self) -> Use {
        if self.first_use == Use::None && self.sign_of_a_read.as_ref().is_some_and(|sign| sign.exists()) {
            self.first_use = Use::Read;
        }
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
