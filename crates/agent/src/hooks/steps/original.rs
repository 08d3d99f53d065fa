//! One file of an earlier attempt's checkpoint, and what keeps its content.
//!
//! An open file or a second link outlasts its name, and a lease (see fcntl(2)) has the kernel hold whoever opens it to write.

use std::fs::{self, File, FileTimes};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::folders::Written;
use crate::worker::tether::F_SETSIG;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Draft {
    None,
    Link,
    Copy,
}

pub(super) struct Original {
    pub file: Written,
    /// Its path in a folder of copies.
    pub inner: PathBuf,
    /// No other node looks after it. Otherwise this one acts only when its own workers ask.
    pub is_own: bool,
    pub is_leased: bool,
    /// A worker has opened it to write, or it has changed.
    pub is_touched: bool,
    /// It is preserved, or has been given up.
    pub is_settled: bool,
    pub draft: Draft,
    open: Option<File>,
}

impl Original {
    pub fn new(file: Written, inner: PathBuf, is_own: bool) -> Self {
        let (is_leased, is_touched, is_settled, open) = Default::default();
        Self { file, inner, is_own, is_leased, is_touched, is_settled, draft: Draft::None, open }
    }

    pub fn lease(&mut self) {
        self.open = File::open(&self.file.path).ok();
        // The usual signal for a broken lease would kill the agent, and this one is ignored. `touch` does not wait
        // for a lease, and it makes empty files.
        self.is_leased = self.file.bytes > 0
            && self.control(F_SETSIG, libc::SIGURG).is_some()
            && self.control(libc::F_SETLEASE, libc::F_RDLCK).is_some();
    }

    pub fn end_lease(&mut self) {
        if std::mem::take(&mut self.is_leased) {
            self.control(libc::F_SETLEASE, libc::F_UNLCK);
        }
    }

    fn control(&self, command: i32, argument: i32) -> Option<i32> {
        // SAFETY: the descriptor is open, and each of the commands here takes a number.
        let result = unsafe { libc::fcntl(self.open.as_ref()?.as_raw_fd(), command, argument) };
        (result >= 0).then_some(result)
    }

    pub fn is_wanted_by_a_writer(&self) -> bool {
        self.is_leased && self.control(libc::F_GETLEASE, 0) != Some(libc::F_RDLCK)
    }

    /// Whether another agent on this machine has a lease on it. That agent then copies it.
    pub fn is_leased_by_another(&self) -> bool {
        let open = || File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&self.file.path);
        !self.is_own && open().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    pub fn has_changed(&self) -> bool {
        self.file.bytes > 0 && !self.is_at(&self.file.path)
    }

    pub fn is_at(&self, path: &Path) -> bool {
        let Written { bytes, time, .. } = self.file;
        path.metadata().is_ok_and(|it| it.len() == bytes && it.modified().is_ok_and(|found| found == time))
    }

    /// Its place in the folder of drafts. Two roots may each have a file of this name.
    pub fn draft_path(&self, drafts: &Path) -> PathBuf {
        drafts.join(self.file.root.to_string()).join(&self.inner)
    }

    /// Where its content still is.
    pub fn source(&self, drafts: &Path) -> Option<PathBuf> {
        let by_number = self.open.as_ref().map(|open| format!("/proc/self/fd/{}", open.as_raw_fd()).into());
        by_number
            .into_iter()
            .chain([self.draft_path(drafts), self.file.path.clone()])
            .find(|it| self.is_at(it))
    }

    /// It takes no room, and outlasts this agent.
    pub fn link(&mut self, drafts: &Path) {
        let path = self.draft_path(drafts);
        let link = || make_parent(&path).and_then(|()| fs::hard_link(&self.file.path, &path));
        if self.draft == Draft::None && !self.has_changed() && link().is_ok() {
            self.draft = Draft::Link;
        }
    }

    /// Whether no write can reach its draft.
    pub fn is_safe(&self, drafts: &Path) -> bool {
        let path = self.draft_path(drafts);
        let is_last_link = || self.is_at(&path) && path.metadata().is_ok_and(|it| it.nlink() == 1);
        self.draft == Draft::Copy || (self.draft == Draft::Link && is_last_link())
    }

    pub fn copy(&mut self, source: &Path, drafts: &Path) -> io::Result<()> {
        let (path, partial) = (self.draft_path(drafts), drafts.join(".partial"));
        make_room(drafts, self.file.bytes)?;
        let copied = fs::copy(source, &partial).and_then(|_| File::open(&partial)).and_then(|copy| {
            if self.is_at(source) {
                // Some FUSE file systems set neither time unless both are given.
                let times = FileTimes::new().set_accessed(self.file.time).set_modified(self.file.time);
                copy.set_times(times).and_then(|()| copy.sync_all())?;
                make_parent(&path).and_then(|()| fs::rename(&partial, &path))?;
                self.draft = Draft::Copy;
            }
            Ok(())
        });
        let _ = fs::remove_file(&partial);
        copied
    }
}

pub(super) fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub(super) fn make_room(folder: &Path, bytes: u64) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let disk = nix::sys::statvfs::statvfs(folder)?;
    // The training needs as much again for its next checkpoint.
    let has_room = disk.blocks_available() * disk.fragment_size() >= 2 * bytes;
    if has_room { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
}
