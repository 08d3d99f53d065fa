//! Replaces the links on a path by the run's own files and folders.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use runyard_core::links::{self, Links};

/// The kernel's own limit.
const MOST_LINKS: usize = 40;
/// How much is copied for programs that only look at files. What is written to is copied whatever its size.
const COPY_BUDGET: u64 = 1 << 30;
/// What these start has the working folder, and does not descend from the agent.
const LAUNCHERS: [&str; 3] = ["srun", "sbatch", "salloc"];

/// What a call does with the last name on its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    /// Makes, renames or removes the name, and follows no link there.
    Entry,
    /// Gives what is there another name.
    Move,
    Read,
    Execute,
    Overwrite,
    Append,
    /// Changes the file, and may read it.
    Update,
    /// Asks where a link leads, as `realpath` does.
    Resolve,
    /// Asks whether it is a link, as `find`, `rmtree` and Python's `realpath` do.
    Inspect,
    /// Opens a folder to list it.
    List {
        files_too: bool,
    },
}

pub(super) struct Detacher {
    pub links: Links,
    /// The snapshot's real path.
    pub top: PathBuf,
    pub output_dir: PathBuf,
    /// Folders of the project whose real paths a worker has learnt from a link.
    resolved: Mutex<HashSet<PathBuf>>,
    /// Folders whose links have been opened up, and whether those to files have too.
    pub listed: Mutex<HashSet<(PathBuf, bool)>>,
    pub copy_budget: AtomicU64,
    pub is_sealed: Mutex<bool>,
}

impl Detacher {
    pub fn new(links: &Links, output_dir: &Path) -> Self {
        let top = links.snapshot.canonicalize().unwrap_or_else(|_| links.snapshot.clone());
        let (resolved, listed, is_sealed) = Default::default();
        let (links, output_dir, copy_budget) = (links.clone(), output_dir.to_owned(), COPY_BUDGET.into());
        Self { links, top, output_dir, resolved, listed, copy_budget, is_sealed }
    }

    /// Walks the path as the kernel is about to.
    pub fn prepare(&self, path: &Path, intent: Intent) -> io::Result<()> {
        match intent {
            Intent::Resolve => {
                self.note_resolved(path);
                return Ok(());
            }
            Intent::Inspect => return self.open_up(path, true),
            Intent::List { files_too } => return self.open_up_entries(path, files_too),
            Intent::Execute if LAUNCHERS.iter().any(|name| path.ends_with(name)) => return self.seal(),
            Intent::Execute => return Ok(()),
            Intent::Move => {
                self.prepare(path, Intent::Entry)?;
                let source = links::source_of(path).filter(|source| source.is_file());
                return source.map_or(Ok(()), |source| self.detach(path, &source, Intent::Update));
            }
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

    fn note_resolved(&self, path: &Path) {
        let Links { project, never_copied, .. } = &self.links;
        let is_data = |source: &PathBuf| {
            source.starts_with(project) && !never_copied.iter().any(|kept| source.starts_with(kept))
        };
        if let Some(source) = links::source_of(path).filter(is_data)
            && let Ok(mut resolved) = self.resolved.lock()
        {
            // Programs keep their caches beside their data.
            resolved.insert(source.parent().filter(|_| source.is_file()).unwrap_or(&source).to_owned());
        }
    }

    /// A relative path that was resolved first names the project itself, and there is no link left to replace.
    fn refuse_resolved(&self, real: &Path, intent: Intent) -> io::Result<()> {
        let is_resolved =
            |resolved: &HashSet<PathBuf>| real.ancestors().any(|above| resolved.contains(above));
        // runyard's home may lie in the project.
        let is_ours = real.starts_with(self.top.ancestors().nth(3).unwrap_or(&self.top))
            || real.starts_with(&self.output_dir);
        // Making a folder that exists changes nothing.
        if self.resolved.lock().is_ok_and(|resolved| is_resolved(&resolved))
            && !(is_ours || (intent == Intent::Entry && real.is_dir()))
        {
            return Err(io::Error::from_raw_os_error(libc::EROFS));
        }
        Ok(())
    }

    pub(super) fn detach(&self, link: &Path, source: &Path, intent: Intent) -> io::Result<()> {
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
            // With the project's size and time, a copy that stays unchanged is known not to be the run's work.
            let copy = File::open(&draft)?;
            copy.set_modified(source.metadata()?.modified()?)?;
            copy.sync_all()?;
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
