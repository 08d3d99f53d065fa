//! Where in a record the code snapshot lies.
//!
//! Workers that share the record's file system write to `../` too. So their snapshot lies below `workspace`, as deep as
//! the project lies below `/`, and no relative path leads to the record's own files or to another run.

use std::path::{Path, PathBuf};
use std::{fs, io};

use runyard_core::plan::Placement;

use crate::CodeFile::{Top, WorkingFolder};
use crate::Record;

impl Record {
    /// The top of the code snapshot, where the run has one.
    pub fn code_dir(&self) -> PathBuf {
        self.dir().join(fs::read_link(self.code_file(Top)).unwrap_or_else(|_| WorkingFolder.name().into()))
    }

    /// Where a snapshot of `root` goes, for nodes that see this record. One that is there already keeps its place.
    pub fn code_dir_for(&self, root: &Path) -> PathBuf {
        match fs::symlink_metadata(self.code_file(WorkingFolder)) {
            Ok(_) => self.code_dir(),
            Err(_) => self.workspace().iter().chain(root.iter().skip(1)).collect(),
        }
    }

    pub(super) fn link_workspace(&self, placement: &Placement) -> io::Result<()> {
        let Some(origin) = &placement.origin else { return Ok(()) };
        for (name, folder) in [(Top, &*origin.snapshot), (WorkingFolder, Path::new(&placement.work_dir))] {
            let link = self.code_file(name);
            if let Ok(target) = folder.strip_prefix(self.dir())
                && folder.starts_with(self.workspace())
                && !link.is_symlink()
            {
                fs_err::os::unix::fs::symlink(target, &link)?;
            }
        }
        Ok(())
    }
}
