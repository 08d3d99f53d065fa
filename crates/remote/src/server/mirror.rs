//! Brings the mirror of a project up to date. What was made or changed there is never lost.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use runyard_backend::staging::snapshot::{Sent, SentEntry};
use runyard_core::links;
use runyard_host::Environment;
use runyard_record::{Home, with_path};
use tempfile::TempDir;

use super::login::Variables;
use crate::message::Mirror;

pub(super) struct Update {
    root: PathBuf,
    folder: PathBuf,
    wanted: Sent,
    lock: PathBuf,
    /// Files wait here until all have come, so a client that dies leaves the mirror as it was.
    drafts: TempDir,
    arrived: HashSet<PathBuf>,
}

pub(super) fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    path.parent().map(fs_err::create_dir_all).transpose()?;
    let mut file = File::options().create(true).append(true).open(path).map_err(with_path(path))?;
    // NFS reports a full quota at the close.
    file.write_all(bytes).and_then(|()| Ok(nix::unistd::close(file)?)).map_err(with_path(path))
}

/// Some file systems keep only whole seconds.
fn is_as_sent(path: &Path, entry: &SentEntry) -> bool {
    let Ok(found) = fs::symlink_metadata(path) else { return false };
    match entry {
        SentEntry::Folder => found.is_dir(),
        SentEntry::File { size, modified, .. } => {
            found.is_file() && (found.len(), found.mtime()) == (*size, modified.0.max(0))
        }
        SentEntry::Link(target) => fs::read_link(path).is_ok_and(|found| found == *target),
        SentEntry::LeftBehind(_) => links::source_of(path).is_some(),
    }
}

impl Update {
    pub fn begin(Mirror { path, folder, sent }: Mirror, variables: &Variables) -> io::Result<Self> {
        let home =
            Home::in_environment(&Environment::new(variables, ".")?, None).map_err(io::Error::other)?;
        home.create_root()?;
        let mirrors = home.root().join(format!("mirrors.{}", nix::unistd::geteuid()));
        let root = mirrors.join(&path);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&root).map_err(with_path(&root))?;
        let lock = mirrors.join(format!(".{}.lock", crate::digest(path.as_os_str().as_encoded_bytes())));
        let drafts = tempfile::tempdir_in(&mirrors).map_err(with_path(&mirrors))?;
        Ok(Self { root, folder, wanted: sent, lock, drafts, arrived: HashSet::new() })
    }

    pub fn folder(self) -> PathBuf {
        self.root.join(self.folder)
    }

    pub fn add(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.arrived.insert(path.to_owned());
        append(&self.drafts.path().join(path), bytes)
    }

    /// Returns a lock that keeps other commands from changing the mirror, or else the files that it still needs.
    pub fn apply(&self, note: impl Fn(String)) -> io::Result<Result<File, Vec<PathBuf>>> {
        let turn = File::create(&self.lock).map_err(with_path(&self.lock))?;
        // Lustre may be mounted without locks.
        let _ = turn.lock();
        let mut old = Sent::of(&self.root).unwrap_or_default();
        old.entries.retain(|path, entry| is_as_sent(&self.root.join(path), entry));
        let is_there =
            |path: &PathBuf, entry| !self.arrived.contains(path) && old.entries.get(path) == Some(entry);
        let new = Vec::from_iter(self.wanted.entries.iter().filter(|(path, entry)| !is_there(path, entry)));
        let lacks =
            |(path, entry): &&(&PathBuf, &SentEntry)| entry.size().is_some() && !self.arrived.contains(*path);
        let missing = Vec::from_iter(new.iter().filter(lacks).map(|(path, _)| (*path).clone()));
        if !missing.is_empty() {
            return Ok(Err(missing));
        }

        for (path, entry) in old.entries.iter().rev() {
            let (whole, wanted) = (self.root.join(path), self.wanted.entries.get(path));
            match entry {
                _ if wanted == Some(entry) => {}
                SentEntry::Folder => {
                    // An empty folder could still be imported. One with other files stays.
                    let _ = fs::remove_dir_all(whole.join("__pycache__"));
                    let _ = fs::remove_dir(whole);
                }
                // A rename replaces it.
                SentEntry::File { .. } if self.arrived.contains(path) => {}
                _ => fs_err::remove_file(whole)?,
            }
        }
        for (path, entry) in new {
            let whole = self.root.join(path);
            let is_taken = fs::symlink_metadata(&whole).is_ok();
            match entry {
                SentEntry::Folder | SentEntry::Link(_) if is_as_sent(&whole, entry) => continue,
                // The install of `--requirements` has built its own, such as a compiled module.
                SentEntry::LeftBehind(_) if is_taken => continue,
                _ if is_taken && old.entries.get(path).is_none_or(|old| old.size().is_none()) => {
                    let kept = whole
                        .with_added_extension(format!("before-{}", jiff::Timestamp::now().as_millisecond()));
                    fs_err::rename(&whole, &kept)?;
                    note(format!(
                        "{} was changed on that machine, and is kept as {}",
                        path.display(),
                        kept.display()
                    ));
                }
                _ => {}
            }
            self.make(path, entry).map_err(with_path(&whole))?;
        }
        self.wanted.write_in(&self.root).map(|()| Ok(turn))
    }

    fn make(&self, path: &Path, entry: &SentEntry) -> io::Result<()> {
        let whole = self.root.join(path);
        match entry {
            SentEntry::Folder => fs::create_dir(whole),
            SentEntry::Link(target) => std::os::unix::fs::symlink(target, whole),
            SentEntry::LeftBehind(_) => links::make(Path::new(links::UNREADABLE), &whole),
            SentEntry::File { modified, mode, .. } => {
                let draft = self.drafts.path().join(path);
                let file = File::options().write(true).open(&draft)?;
                file.set_modified(UNIX_EPOCH + Duration::new(modified.0.max(0) as u64, modified.1))?;
                file.set_permissions(Permissions::from_mode(mode | 0o400))?;
                fs::rename(draft, whole)
            }
        }
    }
}
