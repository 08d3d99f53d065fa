//! Preserves each of the earlier attempts' checkpoints that this one overwrites or removes without having read any.
//!
//! Most attempts start at once, and nothing is kept for one that resumes, or that leaves the checkpoints alone.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use inotify::{WatchMask, Watches};
use nix::sys::statfs::statfs;
use runyard_core::checkpoints;
use runyard_core::paths::has_ending;
use runyard_proto::control::{AgentMessage, Guard};

use super::checkpoints::USES;
use super::original::{Draft, Original, make_parent, make_room};
use super::requests::Requests;
use crate::folders::{self, Written};
use crate::sender::QueueSender;

/// In the output folder.
pub(super) const PRESERVED: &str = "preserved";
/// A process may have only a thousand files open.
const MOST_OPEN: usize = 256;
/// Native code writes these, out of the probe's sight.
const NATIVE: [&str; 2] = ["h5", "keras"];
/// ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs. Any other may have writers on other machines.
const LOCAL_DISKS: [u32; 7] =
    [0xEF53, 0x5846_5342, 0x9123_683E, 0x2FC1_2FC1, 0xF2F5_2010, 0x0102_1994, 0x794C_7630];

/// A node's part in guarding the checkpoints.
pub(super) struct Task {
    pub guard: Guard,
    pub attempt: u32,
    /// The node's first.
    pub rank: u32,
    pub output_dir: PathBuf,
    /// The probe has seen the earlier attempts' steps, so it will see this one's writes.
    pub has_probe: bool,
    /// How many of the roots the first node is known to see as this one does.
    pub common_roots: usize,
    /// A folder to make for [`Requests`].
    pub requests: Option<PathBuf>,
    pub is_copying: Arc<AtomicBool>,
    pub to_leader: QueueSender<AgentMessage>,
}

pub(super) struct Copies {
    task: Task,
    originals: Vec<Original>,
    /// Where links and copies wait until it is known that they are needed.
    drafts: PathBuf,
    folder: PathBuf,
    pub requests: Option<Requests>,
    pub watches: Option<Watches>,
    /// The attempt trains without having read the checkpoints.
    has_begun: bool,
}

impl Drop for Copies {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.drafts);
    }
}

impl Copies {
    /// Guards those of `files` that have no copy yet. Each comes with its path from its root.
    pub fn new(files: Vec<(Written, PathBuf)>, task: Task) -> Self {
        let (top, drafts) =
            (task.output_dir.join(PRESERVED), task.output_dir.join(format!(".{PRESERVED}-{}", task.rank)));
        let folder_of = |attempt| top.join(format!("before-attempt-{attempt}"));
        rescue(&drafts, &files, &folder_of(task.attempt.saturating_sub(1)));
        let earlier = fs::read_dir(&top).into_iter().flatten().flatten().map(|entry| entry.path());
        let (earlier, device) = (Vec::from_iter(earlier), |path: &Path| Some(path.metadata().ok()?.dev()));
        let (mut files, mut originals, output_device) = (files, Vec::new(), device(&task.output_dir));
        files.sort_by_key(|(file, _)| std::cmp::Reverse(file.bytes));
        for (file, mut inner) in files {
            let kind = statfs(&file.path).map(|disk| disk.filesystem_type().0 as u32);
            let is_local = kind.is_ok_and(|kind| LOCAL_DISKS.contains(&kind));
            let is_own = task.guard == Guard::All || (task.guard == Guard::OwnDisks && is_local);
            if !is_own && is_local && file.root < task.common_roots {
                continue;
            }
            if task.guard != Guard::All && is_local && device(&file.path) != output_device {
                inner = Path::new(&format!("rank-{}", task.rank)).join(inner);
            }
            let mut original = Original::new(file, inner, is_own);
            if !earlier.iter().any(|folder| is_in(&original, folder)) {
                if is_own && is_local && originals.len() < MOST_OPEN {
                    original.lease();
                }
                originals.push(original);
            }
        }
        let requests = task.requests.clone().filter(|_| originals.iter().any(|it| !it.is_leased));
        let (requests, folder) = (requests.and_then(Requests::new), folder_of(task.attempt));
        Self { task, originals, drafts, folder, requests, watches: None, has_begun: false }
    }

    pub fn is_empty(&self) -> bool {
        self.originals.is_empty()
    }

    /// Call before the workers start. It copies the files that nothing could keep them from overwriting, and returns
    /// the list of those for which their Pythons are to ask.
    pub fn copy_unguarded(&mut self) -> Option<Vec<u8>> {
        for number in 0..self.originals.len() {
            let original = &self.originals[number];
            // An attempt that begins from nothing makes many steps before it comes to such a folder again.
            let is_numbered = original.inner.parent().is_some_and(|it| checkpoints::series(it) != it);
            if !is_numbered && self.is_unguarded(original) {
                self.copy_early(number);
            }
        }
        let is_safe = |it: &Original| it.is_leased || it.draft == Draft::Copy;
        let paths = self.originals.iter().map(|it| if is_safe(it) { Path::new("") } else { &it.file.path });
        let requests = self.requests.as_ref().filter(|_| !self.originals.iter().all(is_safe))?;
        Some(requests.listing(paths))
    }

    fn is_unguarded(&self, original: &Original) -> bool {
        let asks = self.task.has_probe && self.requests.is_some() && !has_ending(&original.inner, &NATIVE);
        original.is_own && !original.is_leased && !asks
    }

    /// The attempt has begun to train, and has read none of them.
    pub fn begin(&mut self) {
        self.has_begun = true;
        let own = self.originals.iter().filter(|it| it.is_own);
        let Some(newest) = own.max_by_key(|it| it.file.time).map(whole) else { return };
        let parts = self.originals.iter().filter(|it| whole(it) == newest && it.draft != Draft::Copy);
        if let Err(error) = make_room(&self.drafts, parts.map(|it| it.file.bytes).sum()) {
            self.warn(&error);
        }
        for number in 0..self.originals.len() {
            let original = &mut self.originals[number];
            if original.is_own {
                original.link(&self.drafts);
            }
            // The probe would miss a command such as `cp`, and the newest has the most to lose.
            let is_at_risk = original.is_own && !original.is_leased && whole(original) == newest;
            if is_at_risk || self.is_unguarded(&self.originals[number]) {
                self.copy_early(number);
            }
        }
        self.look_for_changes();
    }

    pub fn let_writers_in(&mut self) {
        let asked = self.requests.as_ref().map(Requests::waiting).unwrap_or_default();
        let mut is_any = false;
        for number in 0..self.originals.len() {
            let original = &mut self.originals[number];
            let is_asked =
                asked.contains(&number) && !original.is_touched && !original.is_leased_by_another();
            if original.is_wanted_by_a_writer() || is_asked {
                (original.is_touched, is_any) = (true, true);
                self.copy_early(number);
            }
        }
        if is_any {
            self.preserve_touched();
        }
        self.originals.iter_mut().filter(|it| it.is_touched).for_each(Original::end_lease);
        self.requests.iter().for_each(|requests| asked.iter().for_each(|number| requests.grant(*number)));
    }

    /// Finds the files that have been replaced or removed, which no lease holds up.
    pub fn look_for_changes(&mut self) {
        for original in self.originals.iter_mut().filter(|it| self.has_begun && it.is_own && !it.is_touched) {
            original.is_touched = original.has_changed();
        }
        self.preserve_touched();
    }

    /// Call once nothing is left of the workers.
    pub fn finish(&mut self) {
        self.has_begun = true;
        self.look_for_changes();
        if let Some(lost) = self.originals.iter().find(|it| it.is_touched && !it.is_settled) {
            self.warn(&io::Error::other(format!("{} has changed", lost.file.path.display())));
        }
    }

    /// A numbered folder is preserved as a whole.
    fn preserve_touched(&mut self) {
        let touched = self.originals.iter().filter(|it| self.has_begun && it.is_touched && !it.is_settled);
        let touched = HashSet::<_>::from_iter(touched.map(whole));
        for number in (0..self.originals.len()).filter(|_| !touched.is_empty()) {
            let original = &mut self.originals[number];
            if !original.is_settled
                && (original.is_own || original.is_touched)
                && touched.contains(&whole(original))
            {
                original.is_touched = true;
                self.originals[number].is_settled = self.preserve(number).unwrap_or_else(|error| {
                    self.warn(&error);
                    true
                });
                self.originals[number].end_lease();
            }
        }
    }

    /// Returns false if its content has gone. The node whose worker has overwritten it may yet bring a copy.
    fn preserve(&mut self, number: usize) -> io::Result<bool> {
        if is_in(&self.originals[number], &self.folder) {
            return Ok(true);
        }
        self.copy(number)?;
        let original = &self.originals[number];
        if !original.is_safe(&self.drafts) {
            return Ok(false);
        }
        make_parent(&self.folder)?;
        let is_first = fs::create_dir(&self.folder).is_ok();
        if !is_in(original, &self.folder) {
            let taken = self.folder.join(&original.inner);
            let path = if taken.exists() { original.draft_path(&self.folder) } else { taken };
            make_parent(&path).and_then(|()| fs::rename(original.draft_path(&self.drafts), &path))?;
        }
        if is_first {
            let (attempt, folder) = (self.task.attempt, self.folder.display());
            let message = format!(
                "attempt {attempt} overwrites or removes earlier checkpoints and was not seen to resume from them; copies are in {folder}"
            );
            self.task.to_leader.send(AgentMessage::Note { message });
        }
        Ok(true)
    }

    /// If it fails, `preserve` tries again, and has the error.
    fn copy_early(&mut self, number: usize) {
        if !is_in(&self.originals[number], &self.folder) {
            self.copy(number).unwrap_or_else(|error| tracing::debug!(%error, "cannot copy a checkpoint"));
        }
    }

    fn copy(&mut self, number: usize) -> io::Result<()> {
        let original = &mut self.originals[number];
        let source = original.source(&self.drafts).filter(|_| !original.is_safe(&self.drafts));
        let Some(source) = source else { return Ok(()) };
        self.task.is_copying.store(true, Ordering::SeqCst);
        let mut watch_for = |mask| self.watches.iter_mut().for_each(|it| _ = it.add(&source, mask));
        // The agent's own reads say nothing of the attempt.
        watch_for(WatchMask::MODIFY);
        let result = original.copy(&source, &self.drafts);
        watch_for(USES);
        self.task.is_copying.store(false, Ordering::SeqCst);
        result
    }

    fn warn(&self, error: &io::Error) {
        let message = format!(
            "attempt {} was not seen to resume from the checkpoints that were saved before it, and they could not be copied: {error}",
            self.task.attempt
        );
        self.task.to_leader.send(AgentMessage::Warning { message });
    }
}

fn whole(original: &Original) -> (usize, PathBuf) {
    (original.file.root, checkpoints::whole(&original.inner).to_owned())
}

fn is_in(original: &Original, folder: &Path) -> bool {
    original.is_at(&folder.join(&original.inner)) || original.is_at(&original.draft_path(folder))
}

/// An agent that was killed has left its drafts. One that is unlike all of `files` may be the last of its kind.
fn rescue(drafts: &Path, files: &[(Written, PathBuf)], folder: &Path) {
    let roots =
        Vec::from_iter(fs::read_dir(drafts).into_iter().flatten().flatten().map(|entry| entry.path()));
    folders::walk(&roots, "", folders::LONGEST_WALK, |draft| {
        let path = folder.join(draft.path.strip_prefix(&roots[draft.root]).unwrap_or(&draft.path));
        let is_current = files.iter().any(|(file, _)| (file.bytes, file.time) == (draft.bytes, draft.time));
        let is_last_link = draft.path.metadata().is_ok_and(|it| it.nlink() == 1);
        if !is_current && is_last_link && !path.exists() {
            let _ = make_parent(&path).and_then(|()| fs::rename(&draft.path, &path));
        }
    });
    let _ = fs::remove_dir_all(drafts);
}
