//! One archive of a snapshot, to which many records link. Each unpacks a copy of its own when it starts, since a
//! run writes to its working folder.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use runyard_core::record::{Record, about, remove_tree, replace_json};
use tempfile::TempDir;

use super::snapshot::{self, Snapshot};
use crate::{Reporter, Result};

pub(crate) const ARCHIVE: &str = "code.tar";

/// Once this is dropped, the archive lasts as long as a record links to it.
pub struct Packed(TempDir);

impl Packed {
    /// `dir` must be on the records' file system.
    pub fn new(snapshot: &Snapshot, dir: &Path, reporter: &dyn Reporter) -> Result<Self> {
        let packed = Self(tempfile::tempdir_in(dir).map_err(about(dir))?);
        let copy = packed.record();
        snapshot.copy_into(&copy, reporter)?;
        let write = || {
            // It may hold files that only their owner can read.
            let file = File::options().write(true).create_new(true).mode(0o600).open(path_in(&copy))?;
            let mut archive = tar::Builder::new(BufWriter::new(file));
            archive.follow_symlinks(false);
            archive.sparse(false);
            archive.append_dir_all(".", copy.code_dir())?;
            archive.into_inner()?.flush()
        };
        write().map_err(about(&path_in(&copy)))?;
        if let Some(mut manifest) = snapshot::manifest(&copy)? {
            // An archive keeps whole seconds.
            manifest.files.values_mut().for_each(|(_, _, nanoseconds)| *nanoseconds = 0);
            replace_json(&snapshot::manifest_path(&copy), &manifest)?;
        }
        Ok(packed)
    }

    fn record(&self) -> Record {
        Record::at(self.0.path())
    }

    /// For a record that has no code.
    pub fn link_into(&self, record: &Record) -> io::Result<()> {
        let _ = fs::remove_file(snapshot::manifest_path(record));
        [path_in, snapshot::manifest_path].iter().try_for_each(|path| {
            fs::hard_link(path(&self.record()), path(record)).map_err(about(&path(record)))
        })
    }
}

pub(super) fn path_in(record: &Record) -> PathBuf {
    record.dir().join(ARCHIVE)
}

/// Gives the record its working folder, unless it has that or no archive.
pub fn unpack(record: &Record) -> io::Result<()> {
    let (archive, code) = (path_in(record), record.code_dir());
    if code.exists() || !archive.exists() {
        return Ok(());
    }
    let partial = code.with_extension("partial");
    let _ = remove_tree(&partial);
    File::open(&archive)
        .and_then(|file| tar::Archive::new(BufReader::new(file)).unpack(&partial))
        .and_then(|()| fs::rename(&partial, &code))
        .map_err(about(&archive))
}

/// The same for records that share one snapshot.
pub(crate) fn identity(record: &Record) -> Option<u64> {
    [path_in(record), record.code_dir()].iter().find_map(|path| Some(fs::metadata(path).ok()?.ino()))
}
