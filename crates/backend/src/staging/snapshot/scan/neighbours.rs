//! What a snapshot has of the folders above the submitter's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use super::{Reach, SMALL_FILE_BYTES, Scan, holds};
use crate::Result;

/// A folder above the submitter's that has more entries shows only those that the job names.
const NEIGHBOURS: usize = 500;

impl Scan<'_> {
    /// Above the submitter's folder, only what the job names is copied.
    pub(super) fn add_neighbours(&mut self, folder: &Path) -> Result<()> {
        let mut entries = BTreeMap::new();
        if self.has_few_entries(folder) {
            entries.extend(self.entries(folder, NEIGHBOURS)?);
        }
        let wanted = self.homes.iter().chain(&self.snapshot.scope.named).filter(|path| path.is_relative());
        let names =
            wanted.filter_map(|path| Some(folder.join(path.strip_prefix(folder).ok()?.iter().next()?)));
        for path in BTreeSet::from_iter(names) {
            if let Ok(entry) = fs::symlink_metadata(self.whole(&path))
                && self.admits(&path, &entry)
            {
                entries.insert(path, entry);
            }
        }
        for (path, entry) in entries {
            let is_named = self.snapshot.scope.named.contains(&path);
            let leads_to_a_file = || {
                let mut below = self.snapshot.scope.named.iter().filter(|named| named.starts_with(&path));
                below.any(|named| {
                    self.whole(named)
                        .metadata()
                        .is_ok_and(|file| file.is_file() && file.len() <= SMALL_FILE_BYTES)
                })
            };
            if entry.is_dir()
                && (holds(&self.homes, &path)
                    || (!is_named && leads_to_a_file() && self.has_few_entries(&path)))
            {
                self.add_folder(&path)?;
            } else if entry.is_file() && is_named && entry.len() <= SMALL_FILE_BYTES {
                self.snapshot.files.insert(path, entry.len());
            } else {
                self.link(&path);
            }
        }
        Ok(())
    }

    fn has_few_entries(&self, folder: &Path) -> bool {
        self.rules.reach != Reach::Container
            && fs::read_dir(self.whole(folder)).is_ok_and(|mut all| all.nth(NEIGHBOURS).is_none())
    }
}
