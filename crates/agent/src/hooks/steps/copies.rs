//! Copies of earlier attempts' checkpoints, each made before this attempt can overwrite it.
//!
//! An open file outlasts its name, and a lease (see fcntl(2)) has the kernel hold whoever opens it to write. So most
//! attempts start at once, and nothing is copied for one that resumes.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use inotify::{WatchMask, Watches};
use runyard_core::checkpoints;
use runyard_core::paths::has_ending;

use super::checkpoints::USES;
use crate::folders::Written;

/// In the output folder.
pub(super) const PRESERVED: &str = "preserved";
/// A process may have only a thousand files open.
const MOST_OPEN: usize = 256;
/// Native code writes these, out of the probe's sight.
const NATIVE: [&str; 3] = ["h5", "keras", "safetensors"];
const F_SETSIG: i32 = 10;

struct Original {
    file: Written,
    /// Its path from its root.
    inner: PathBuf,
    open: Option<File>,
    is_leased: bool,
    is_copied: bool,
}

impl Original {
    fn control(&self, command: i32, argument: i32) -> Option<i32> {
        // SAFETY: the descriptor is open, and each of the commands here takes a number.
        let result = unsafe { libc::fcntl(self.open.as_ref()?.as_raw_fd(), command, argument) };
        (result >= 0).then_some(result)
    }

    fn is_wanted_by_a_writer(&self) -> bool {
        self.is_leased && self.control(libc::F_GETLEASE, 0) != Some(libc::F_RDLCK)
    }

    fn source(&self) -> PathBuf {
        let by_number = |open: &File| format!("/proc/self/fd/{}", open.as_raw_fd()).into();
        self.open.as_ref().map_or_else(|| self.file.path.clone(), by_number)
    }
}

pub(super) struct Copies {
    originals: Vec<Original>,
    /// Where copies wait until it is known that they are needed.
    draft: PathBuf,
    top: PathBuf,
    pub watches: Option<Watches>,
    is_copying: Arc<AtomicBool>,
}

impl Drop for Copies {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.draft);
    }
}

impl Copies {
    /// Guards those of `files` that have no copy yet.
    pub fn new(
        files: Vec<(Written, PathBuf)>,
        output_dir: &Path,
        rank: u32,
        is_copying: Arc<AtomicBool>,
    ) -> Self {
        let (top, draft) = (output_dir.join(PRESERVED), output_dir.join(format!(".{PRESERVED}-{rank}")));
        // An agent that was killed has left it.
        let _ = fs::remove_dir_all(&draft);
        let earlier =
            Vec::from_iter(fs::read_dir(&top).into_iter().flatten().flatten().map(|entry| entry.path()));
        let mut new = files;
        new.retain(|(file, inner)| !earlier.iter().any(|folder| is_same(file, &folder.join(inner))));
        new.sort_by_key(|(file, _)| std::cmp::Reverse(file.bytes));
        let guard = |(number, (file, inner)): (usize, (Written, PathBuf))| {
            let open = (number < MOST_OPEN).then(|| File::open(&file.path).ok()).flatten();
            let mut original = Original { file, inner, open, is_leased: false, is_copied: false };
            // The usual signal for a broken lease would kill the agent, and this one is ignored. `touch` does not wait
            // for a lease, and it makes empty files.
            original.is_leased = original.file.bytes > 0
                && original.control(F_SETSIG, libc::SIGURG).is_some()
                && original.control(libc::F_SETLEASE, libc::F_RDLCK).is_some();
            original
        };
        let originals = new.into_iter().enumerate().map(guard).collect();
        Self { originals, draft, top, watches: None, is_copying }
    }

    pub fn is_empty(&self) -> bool {
        self.originals.is_empty()
    }

    /// Call before the workers start. It copies the files that nothing could keep them from overwriting, and returns
    /// those that are left to the probe.
    pub fn copy_unguarded(&mut self, has_probe: bool) -> Vec<PathBuf> {
        let is_unguarded = |Original { inner, is_leased, .. }: &Original| {
            // An attempt that begins from nothing makes many steps before it comes to such a folder again.
            let is_numbered = inner.parent().is_some_and(|folder| checkpoints::series(folder) != folder);
            !is_leased && !is_numbered && (!has_probe || has_ending(inner, &NATIVE))
        };
        self.copy_early(is_unguarded);
        let left = self.originals.iter().filter(|it| !it.is_leased && !it.is_copied);
        left.map(|it| it.file.path.clone()).collect()
    }

    pub fn let_writers_in(&mut self) {
        self.copy_early(Original::is_wanted_by_a_writer);
    }

    /// If it fails, `preserve` tries again, and has the error.
    fn copy_early(&mut self, is_chosen: impl Fn(&Original) -> bool) {
        self.copy(is_chosen).unwrap_or_else(|error| tracing::debug!(%error, "cannot copy a checkpoint"));
    }

    /// Returns the folder with the copies of all.
    pub fn preserve(&mut self, attempt: u32) -> io::Result<PathBuf> {
        self.copy(|_| true)?;
        let folder = self.top.join(format!("before-attempt-{attempt}"));
        fs::create_dir_all(&self.top)?;
        fs::rename(&self.draft, &folder)?;
        Ok(folder)
    }

    fn copy(&mut self, is_chosen: impl Fn(&Original) -> bool) -> io::Result<()> {
        let mut chosen =
            Vec::from_iter(self.originals.iter_mut().filter(|it| !it.is_copied && is_chosen(it)));
        if chosen.is_empty() {
            return Ok(());
        }
        self.is_copying.store(true, Ordering::SeqCst);
        let bytes = chosen.iter().map(|it| it.file.bytes).sum();
        let result = make_room(&self.draft, bytes).and_then(|()| {
            chosen.iter_mut().try_for_each(|original| {
                let source = original.source();
                let mut watch_for = |mask| self.watches.iter_mut().for_each(|it| _ = it.add(&source, mask));
                // The agent's own reads say nothing of the attempt.
                watch_for(WatchMask::MODIFY);
                let result = copy_into(&self.draft, original);
                watch_for(USES);
                original.is_copied = result.is_ok();
                result
            })
        });
        for original in chosen {
            original.control(libc::F_SETLEASE, libc::F_UNLCK);
            original.is_leased = false;
        }
        self.is_copying.store(false, Ordering::SeqCst);
        result
    }
}

fn make_room(folder: &Path, bytes: u64) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let disk = nix::sys::statvfs::statvfs(folder)?;
    // The training needs as much again for its next checkpoint.
    let has_room = disk.blocks_available() * disk.fragment_size() >= 2 * bytes;
    if has_room { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
}

fn copy_into(folder: &Path, original @ Original { file, inner, .. }: &Original) -> io::Result<()> {
    // Two roots may each have a file of this name.
    let taken = folder.join(inner);
    let path = if taken.exists() { folder.join(file.root.to_string()).join(inner) } else { taken };
    fs::create_dir_all(path.parent().unwrap_or(folder))?;
    let copied = fs::copy(original.source(), &path).and_then(|_| File::open(&path)).and_then(|copy| {
        if !is_same(file, &original.source()) {
            return Err(io::Error::other(format!("{} has changed", file.path.display())));
        }
        copy.set_modified(file.time).and_then(|()| copy.sync_all())
    });
    copied.inspect_err(|_| _ = fs::remove_file(&path))
}

fn is_same(file: &Written, path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|it| it.len() == file.bytes && it.modified().is_ok_and(|time| time == file.time))
}
