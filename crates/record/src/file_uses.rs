//! What a point of a sweep has read and written outside its snapshot.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use runyard_core::paths::{normal, relative};

use crate::{Record, open_log};

const ENDING: &str = "files";
const WRITE_AHEAD_LOG: &str = "-wal";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum FileUse {
    /// It, or a file in it, was opened to read, and is older than the snapshot.
    Read = b'r',
    /// It was made or changed, as was all below it.
    Wrote = b'w',
    /// The same, for a file that is older than the snapshot. It may have been removed.
    Replaced = b'o',
    /// It was read, or opened for update. The detail is its time of change, or empty once the point has changed it.
    Saw = b's',
    /// It was looked for, and was not there.
    Missed = b'm',
    /// It is a link on the way to a file that was read. The detail is its [target](FileUses::target).
    Followed = b'f',
    /// It was read, though it has the ending of a log.
    ReadLog = b'l',
}

/// One agent's list.
pub struct FileUses(File);

impl FileUses {
    pub fn create(record: &Record, journal: &str) -> io::Result<Self> {
        open_log(&record.agents_dir().join(format!("{journal}.{ENDING}"))).map(Self)
    }

    /// `detail` has no slash.
    pub fn add(&self, kind: FileUse, detail: &str, path: &Path) -> io::Result<()> {
        (&self.0).write_all(&[&[kind as u8], detail.as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat())
    }

    /// When a file's content last changed. SQLite may keep new rows in a log beside it while any connection is open.
    pub fn changed_at(path: &Path) -> Option<Timestamp> {
        let mut log = path.as_os_str().to_owned();
        log.push(WRITE_AHEAD_LOG);
        let logged = fs::metadata(log).ok().filter(|log| log.len() > 0).and_then(|log| log.modified().ok());
        Timestamp::try_from(Some(path.metadata().ok()?.modified().ok()?).max(logged)?).ok()
    }

    /// The database whose log this is, or else the path itself.
    pub fn database_of(path: &Path) -> &Path {
        let database = path.as_os_str().as_bytes().strip_suffix(WRITE_AHEAD_LOG.as_bytes());
        database.map_or(path, |database| Path::new(OsStr::from_bytes(database)))
    }

    /// Where a link leads, as a detail.
    pub fn target(link: &Path) -> Option<String> {
        let target = normal(&link.parent()?.join(fs::read_link(link).ok()?));
        Some(relative(&target, link.parent()?).to_string_lossy().replace('/', "|"))
    }

    /// Those of all a run's agents. None if no agent has watched its workers.
    pub fn of(record: &Record) -> Option<Vec<(FileUse, String, PathBuf)>> {
        let files = record.journals().ok()?.into_iter();
        let lists = files.filter(|file| file.extension().is_some_and(|kind| kind == ENDING));
        let lists = Vec::from_iter(lists.flat_map(fs::read));
        let parse = |entry: &[u8]| {
            use FileUse::{Followed, Missed, Read, ReadLog, Replaced, Saw, Wrote};
            let (&letter, rest) = entry.strip_suffix(b"\0")?.split_first()?;
            let (detail, path) = rest.split_at(rest.iter().position(|byte| *byte == b'/')?);
            let kinds = [Read, Wrote, Replaced, Saw, Missed, Followed, ReadLog];
            let kind = kinds.into_iter().find(|kind| *kind as u8 == letter)?;
            Some((kind, String::from_utf8_lossy(detail).into_owned(), OsStr::from_bytes(path).into()))
        };
        let entries = lists.iter().flat_map(|list| list.split_inclusive(|byte| *byte == 0));
        (!lists.is_empty()).then(|| entries.filter_map(parse).collect())
    }
}
