//! Replaces the links on a path by the run's own files and folders.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use runyard_core::links::{self, Links};

/// The kernel's own limit.
const MOST_LINKS: usize = 40;

/// What a call does with the last name on its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    /// Makes, renames or removes the name, and follows no link there.
    Entry,
    Overwrite,
    Append,
    /// Changes the file, and may read it.
    Update,
    /// Asks where a link leads, as `realpath` does.
    Resolve,
    /// Asks whether it is a link, as `find`, `rmtree` and Python's `realpath` do.
    Inspect,
    /// Opens a folder to list it.
    List,
}

pub(super) struct Detacher {
    links: Links,
    /// The snapshot's real path.
    top: PathBuf,
    /// Parts of the project whose real paths a worker has learnt from a link.
    resolved: Mutex<HashSet<PathBuf>>,
    /// Folders that have no link to a folder left in them.
    listed: Mutex<HashSet<PathBuf>>,
}

impl Detacher {
    pub fn new(links: &Links) -> Self {
        let top = links.snapshot.canonicalize().unwrap_or_else(|_| links.snapshot.clone());
        Self { links: links.clone(), top, resolved: Mutex::default(), listed: Mutex::default() }
    }

    /// Walks the path as the kernel is about to.
    pub fn prepare(&self, path: &Path, intent: Intent) -> io::Result<()> {
        match intent {
            Intent::Resolve => {
                self.note_resolved(path);
                return Ok(());
            }
            Intent::Inspect => return self.open_up(path),
            Intent::List => return self.open_up_entries(path),
            _ => {}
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
            let Some(target) = fs::read_link(&real).ok().filter(|_| !is_last || intent != Intent::Entry)
            else {
                continue;
            };
            match links::source_in(&target) {
                Some(source) => self.detach(&real, source, if is_last { intent } else { Intent::Entry })?,
                None => {
                    real.pop();
                    rest.extend(names(&target));
                    followed += 1;
                }
            }
        }
        self.refuse_resolved(&real, intent)
    }

    /// Turns a link to a folder into a folder of links.
    fn open_up(&self, link: &Path) -> io::Result<()> {
        let is_in_snapshot = || {
            link.parent()
                .and_then(|folder| folder.canonicalize().ok())
                .is_some_and(|folder| folder.starts_with(&self.top))
        };
        match links::source_of(link) {
            // The project's own links stay links, and a folder that holds the snapshot would never end.
            Some(source)
                if source.symlink_metadata().is_ok_and(|own| own.is_dir())
                    && !self.top.starts_with(&source)
                    && is_in_snapshot() =>
            {
                self.detach(link, &source, Intent::Entry)
            }
            _ => Ok(()),
        }
    }

    fn open_up_entries(&self, folder: &Path) -> io::Result<()> {
        let is_listed = |folder: &PathBuf| self.listed.lock().is_ok_and(|listed| listed.contains(folder));
        let Some(folder) =
            folder.canonicalize().ok().filter(|real| real.starts_with(&self.top) && !is_listed(real))
        else {
            return Ok(());
        };
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let links =
            Vec::from_iter(entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())));
        // A folder that cannot be read is the worker's to find out about.
        for link in links {
            self.open_up(&link.path()).or_else(|error| {
                (error.kind() == io::ErrorKind::PermissionDenied).then_some(()).ok_or(error)
            })?;
        }
        self.listed.lock().iter_mut().for_each(|listed| _ = listed.insert(folder.clone()));
        Ok(())
    }

    fn note_resolved(&self, path: &Path) {
        if let Some(source) = links::source_of(path).filter(|source| source.starts_with(&self.links.project))
            && let Ok(mut resolved) = self.resolved.lock()
        {
            resolved.insert(source);
        }
    }

    /// A relative path that was resolved first names the project itself, and there is no link left to replace.
    fn refuse_resolved(&self, real: &Path, intent: Intent) -> io::Result<()> {
        let is_resolved =
            |resolved: &HashSet<PathBuf>| real.ancestors().any(|above| resolved.contains(above));
        // Making a folder that exists changes nothing.
        if self.resolved.lock().is_ok_and(|resolved| is_resolved(&resolved))
            && !(intent == Intent::Entry && real.is_dir())
        {
            return Err(io::Error::from_raw_os_error(libc::EROFS));
        }
        Ok(())
    }

    fn detach(&self, link: &Path, source: &Path, intent: Intent) -> io::Result<()> {
        let (is_unreadable, folder) = (source == Path::new(links::UNREADABLE), link.parent().unwrap_or(link));
        if !source.is_dir() && (intent == Intent::Entry || (is_unreadable && intent == Intent::Update)) {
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
        if is_unreadable || !source.is_file() {
            File::create(&draft)?;
        } else if intent == Intent::Overwrite {
            File::create(&draft)?.set_permissions(source.metadata()?.permissions())?;
        } else {
            fs::copy(source, &draft)?;
            File::open(&draft)?.sync_all()?;
        }
        fs::rename(&draft, link)
    }

    /// One byte of a lock file stands for each link. Some file systems have no locks.
    fn take_turn(&self, link: &Path) -> Option<File> {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

        let path = self.links.snapshot.with_extension("lock");
        let file = File::options().create(true).append(true).open(path).ok()?;
        let byte = BuildHasherDefault::<DefaultHasher>::default().hash_one(link) >> 34;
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
