//! Gives real folders to the programs that would pass over a link to one, or follow it into the project.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use runyard_core::links;

use super::calls::PathIntent;
use super::detach::Detacher;

impl Detacher {
    /// Turns a link to a folder into a folder of links.
    pub(super) fn open_up(&self, link: &Path) -> io::Result<()> {
        let is_in_snapshot = || {
            link.parent()
                .and_then(|folder| folder.canonicalize().ok())
                .is_some_and(|real| real.starts_with(&self.top))
        };
        // The project's own links stay links, and a folder that holds the snapshot would never end.
        let is_wanted = |source: &PathBuf| {
            source.symlink_metadata().is_ok_and(|entry| entry.is_dir())
                && !self.top.starts_with(source)
                && !self.links.is_never_copied(source)
                && is_in_snapshot()
        };
        let Some(source) = links::source_of(link).filter(is_wanted) else { return Ok(()) };
        match self.detach(link, &source, PathIntent::Entry) {
            // What cannot be read is the worker's to find out about.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
            opened => opened,
        }
    }

    pub(super) fn open_up_entries(&self, folder: &Path) -> io::Result<()> {
        let is_done = |folder: &PathBuf| self.listed.lock().is_ok_and(|listed| listed.contains(folder));
        let Some(folder) =
            folder.canonicalize().ok().filter(|real| real.starts_with(&self.top) && !is_done(real))
        else {
            return Ok(());
        };
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let links =
            Vec::from_iter(entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())));
        links.iter().try_for_each(|link| self.open_up(&link.path()))?;
        self.listed.lock().iter_mut().for_each(|listed| _ = listed.insert(folder.clone()));
        Ok(())
    }
}
