//! What a point of a sweep has read and written outside its snapshot.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::{Record, open_log};

const ENDING: &str = "files";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum FileUse {
    /// It, or a file in it, was opened to read, and is older than the snapshot.
    Read = b'r',
    /// It was made or changed, as was all below it.
    Wrote = b'w',
    /// The same, for a file that is older than the snapshot. It may have been removed.
    Replaced = b'o',
}

/// One agent's list.
pub struct FileUses(File);

impl FileUses {
    pub fn create(record: &Record, journal: &str) -> io::Result<Self> {
        open_log(&record.agents_dir().join(format!("{journal}.{ENDING}"))).map(Self)
    }

    pub fn add(&self, kind: FileUse, path: &Path) -> io::Result<()> {
        (&self.0).write_all(&[&[kind as u8], path.as_os_str().as_bytes(), b"\0"].concat())
    }

    /// Those of all a run's agents. None if no agent has watched its workers.
    pub fn of(record: &Record) -> Option<Vec<(FileUse, PathBuf)>> {
        let files = record.journals().ok()?.into_iter();
        let lists = files.filter(|file| file.extension().is_some_and(|kind| kind == ENDING));
        let lists = Vec::from_iter(lists.flat_map(fs::read));
        let parse = |entry: &[u8]| {
            let (&letter, path) = entry.strip_suffix(b"\0")?.split_first()?;
            let kinds = [FileUse::Read, FileUse::Wrote, FileUse::Replaced];
            let path = Some(PathBuf::from(OsStr::from_bytes(path))).filter(|path| path.is_absolute());
            kinds.into_iter().find(|kind| *kind as u8 == letter).zip(path)
        };
        let entries = lists.iter().flat_map(|list| list.split_inclusive(|byte| *byte == 0));
        (!lists.is_empty()).then(|| entries.filter_map(parse).collect())
    }
}
