//! Gives real files and folders to the programs that would treat a link differently: `find`, `tar`, `cp -r`, SQLite.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use runyard_core::links;

use super::detach::{Detacher, Intent};

/// How many links are replaced before a program is started outside the agent's care.
const SEALED_LINKS: usize = 50_000;

impl Detacher {
    fn is_in_snapshot(&self, path: &Path) -> bool {
        path.parent()
            .and_then(|folder| folder.canonicalize().ok())
            .is_some_and(|folder| folder.starts_with(&self.top))
    }

    /// Turns a link to a folder into a folder of links and, while the budget lasts, a link to a file into a copy.
    pub(super) fn open_up(&self, link: &Path, files_too: bool) -> io::Result<()> {
        // The project's own links stay links, and a folder that holds the snapshot would never end.
        let source = links::source_of(link)
            .filter(|source| !self.top.starts_with(source) && self.is_in_snapshot(link));
        let Some((entry, source)) = source.and_then(|source| Some((source.symlink_metadata().ok()?, source)))
        else {
            return Ok(());
        };
        // On one machine, credentials and environments are linked so that no copy of them is made.
        let is_data = || {
            source.starts_with(&self.links.project)
                && !self.links.never_copied.iter().any(|kept| source.starts_with(kept))
        };
        let spend = || {
            self.copy_budget
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |rest| rest.checked_sub(entry.len()))
        };
        let opened = if entry.is_dir() {
            self.detach(link, &source, Intent::Entry)
        } else if files_too && entry.is_file() && is_data() && spend().is_ok() {
            self.detach(link, &source, Intent::Update)
        } else {
            Ok(())
        };
        // What cannot be read is the worker's to find out about.
        opened.or_else(
            |error| if error.kind() == io::ErrorKind::PermissionDenied { Ok(()) } else { Err(error) },
        )
    }

    pub(super) fn open_up_entries(&self, folder: &Path, files_too: bool) -> io::Result<()> {
        let is_done = |folder: &PathBuf| {
            self.listed.lock().is_ok_and(|listed| listed.contains(&(folder.clone(), files_too)))
        };
        let Some(folder) =
            folder.canonicalize().ok().filter(|real| real.starts_with(&self.top) && !is_done(real))
        else {
            return Ok(());
        };
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let links =
            Vec::from_iter(entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())));
        links.iter().try_for_each(|link| self.open_up(&link.path(), files_too))?;
        self.listed.lock().iter_mut().for_each(|listed| _ = listed.insert((folder.clone(), files_too)));
        Ok(())
    }

    /// For `cp -r` of a file that was too large to replace: makes the copy that was meant, and says whether it has.
    pub(super) fn copy_in_place_of_link(&self, target: &Path, link: &Path) -> io::Result<bool> {
        let is_kept = || self.is_in_snapshot(link) || link.starts_with(&self.output_dir);
        match links::source_in(target)
            .filter(|source| source.starts_with(&self.links.project) && source.is_file())
        {
            Some(source) if is_kept() && fs::symlink_metadata(link).is_err() => {
                fs::copy(source, link).map(|_| true)
            }
            _ => Ok(false),
        }
    }

    /// Leaves no link into the project, for processes that this agent will not see, such as those of `srun`.
    pub(super) fn seal(&self) -> io::Result<()> {
        let Ok(mut is_sealed) = self.is_sealed.lock() else { return Ok(()) };
        if *is_sealed {
            return Ok(());
        }
        let (mut folders, mut count, mut broken) =
            (std::collections::VecDeque::from([self.top.clone()]), 0, 0);
        let is_exposed = |path: &Path| {
            links::source_of(path).is_some_and(|source| {
                source.starts_with(&self.links.project)
                    && !self.links.never_copied.iter().any(|kept| source.starts_with(kept))
            })
        };
        while let Some(folder) = folders.pop_front() {
            for path in Vec::from_iter(fs::read_dir(folder)?.flatten().map(|entry| entry.path())) {
                if is_exposed(&path) {
                    count += 1;
                    if count <= SEALED_LINKS {
                        self.open_up(&path, true)?;
                    }
                }
                if is_exposed(&path) {
                    broken += 1;
                    super::break_link(&path)?;
                } else if path.symlink_metadata().is_ok_and(|entry| entry.is_dir()) {
                    folders.push_back(path);
                }
            }
        }
        if broken > 0 {
            crate::node::complain(&format!(
                "cannot keep srun's writes out of the project, so {broken} of its large ignored files cannot be read; \
                 use --in-place, or keep them outside the project"
            ));
        }
        *is_sealed = true;
        Ok(())
    }
}
