//! Replaces the links on a path by the run's own files and folders.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use runyard_core::links::{self, Links};
use runyard_core::paths::normal;
use runyard_record::{read_json, sync};

use super::calls::PathIntent;

/// The kernel's own limit.
const MOST_LINKS: usize = 40;

/// The same in every agent.
pub(super) fn shared_hash(path: &Path) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(path)
}

pub(super) struct Detacher {
    pub links: Links,
    /// The snapshot's real path.
    pub top: PathBuf,
    /// Folders whose links have been opened up.
    pub listed: Mutex<HashSet<PathBuf>>,
    pub is_sealed: Mutex<bool>,
    sizes: HashMap<PathBuf, u64>,
}

impl Detacher {
    pub fn new(links: &Links) -> Self {
        let top = links.snapshot.canonicalize().unwrap_or_else(|_| links.snapshot.clone());
        let sizes = read_json(&top.join(links::SIZES_FILE)).unwrap_or_default();
        Self { links: links.clone(), top, sizes, listed: Mutex::default(), is_sealed: Mutex::default() }
    }

    /// A path in the snapshot, from its top and going by names alone.
    pub fn inner(&self, path: &Path) -> Option<PathBuf> {
        Some(normal(path).strip_prefix(&self.top).ok()?.to_owned())
    }

    /// The size of the file that an unreadable link stands for.
    pub fn size_left_out(&self, link: &Path) -> Option<u64> {
        let real = link.parent()?.canonicalize().ok()?.join(link.file_name()?);
        self.sizes.get(&self.inner(&real)?).copied()
    }

    /// The mode of a file that stayed behind, and that has only what workers have appended.
    pub fn appended_mode(&self, path: &Path) -> Option<u32> {
        let file = self.links.are_unreadable.then(|| path.metadata().ok())??;
        (file.is_file() && file.mode() & links::APPENDED != 0).then(|| file.mode())
    }

    /// What the link on the way to that path stands for.
    pub fn source_above(&self, inner: &Path) -> Option<PathBuf> {
        inner.ancestors().find_map(|above| links::source_of(&self.top.join(above)))
    }

    /// Whether a file of the project is one that the snapshot links to.
    pub fn is_linked(&self, real: &Path) -> bool {
        !real.starts_with(&self.top)
            && real.strip_prefix(&self.links.root).is_ok_and(|inner| self.source_above(inner).is_some())
            && real.starts_with(&self.links.project)
    }

    /// Walks the path as the kernel is about to.
    pub fn prepare(&self, path: &Path, intent: PathIntent) -> io::Result<()> {
        if intent == PathIntent::Move {
            self.prepare(path, PathIntent::Entry)?;
            let source = links::source_of(path).filter(|source| source.is_file());
            return source.map_or(Ok(()), |source| self.detach(path, &source, PathIntent::Update));
        }
        if let Some(mode) = (intent == PathIntent::Overwrite).then(|| self.appended_mode(path)).flatten() {
            fs::set_permissions(path, Permissions::from_mode(mode & !links::APPENDED))?;
        }
        let names = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
        let (mut rest, mut real, mut followed) = (names(path), PathBuf::new(), 0);
        while let Some(name) = rest.pop() {
            if name == ".." {
                real.pop();
                continue;
            }
            real.push(name);
            // Links there mean something else to each process.
            if real.starts_with("/proc") || followed > MOST_LINKS {
                return Ok(());
            }
            let is_last = rest.is_empty();
            let Some(target) = fs::read_link(&real).ok().filter(|_| !is_last || intent != PathIntent::Entry)
            else {
                continue;
            };
            match links::source_in(&target) {
                Some(source) => {
                    self.detach(&real, source, if is_last { intent } else { PathIntent::Entry })?
                }
                None => {
                    real.pop();
                    rest.extend(names(&target));
                    followed += 1;
                }
            }
        }
        Ok(())
    }

    pub(super) fn detach(&self, link: &Path, source: &Path, intent: PathIntent) -> io::Result<()> {
        let (is_unreadable, folder) = (source == Path::new(links::UNREADABLE), link.parent().unwrap_or(link));
        if !source.is_dir()
            && (intent == PathIntent::Entry
                || (is_unreadable && matches!(intent, PathIntent::Update | PathIntent::SetAttributes)))
        {
            return Ok(());
        }
        // Ranks on several nodes may write to one file at once, and must all get the same copy.
        let _turn = self.take_turn(&folder.canonicalize()?.join(link.file_name().unwrap_or_default()));
        // Making the draft also has NFS look at the folder afresh.
        let drafts = tempfile::Builder::new().prefix(".runyard-").tempdir_in(folder)?;
        let draft = drafts.path().join("draft");
        if links::source_of(link).is_none() {
            return Ok(());
        }
        if source.is_dir() {
            fs::create_dir(&draft)?;
            links::fill(source, &draft)?;
            // A folder cannot be renamed over a link, and NFS cannot exchange the two.
            return renameat2(AT_FDCWD, &draft, AT_FDCWD, link, RenameFlags::RENAME_EXCHANGE)
                .or_else(|_| fs::remove_file(link).and_then(|()| fs::rename(&draft, link)));
        }
        if is_unreadable && intent == PathIntent::Append {
            let own = File::create(&draft)?;
            own.set_permissions(Permissions::from_mode(own.metadata()?.mode() | links::APPENDED))?;
        } else if is_unreadable || !source.is_file() {
            File::create(&draft)?;
        } else if intent == PathIntent::Overwrite {
            File::create(&draft)?.set_permissions(source.metadata()?.permissions())?;
        } else {
            fs::copy(source, &draft)?;
            // With the project's size and time, a copy that stays unchanged is known not to be the run's work.
            let copy = File::open(&draft)?;
            copy.set_modified(source.metadata()?.modified()?)?;
            sync(&copy)?;
        }
        fs::rename(&draft, link)
    }

    /// One byte of a lock file stands for each link. Some file systems have no locks.
    fn take_turn(&self, link: &Path) -> Option<File> {
        let path = self.links.snapshot.with_added_extension("lock");
        let file = File::options().create(true).append(true).open(path).ok()?;
        let byte = shared_hash(link) >> 34;
        let range = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: byte as _,
            l_len: 1,
            l_pid: 0,
        };
        nix::fcntl::fcntl(&file, nix::fcntl::FcntlArg::F_OFD_SETLKW(&range)).ok().map(|_| file)
    }
}
