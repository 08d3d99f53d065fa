//! One archive of a snapshot, to which many records link. Each unpacks a copy of its own when it starts, since a
//! run writes to its working folder.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use runyard_record::{CodeFile, Record, remove_tree, sync, with_path};

use super::snapshot::{self, Draft, Fingerprint, SHARED_FILES, Snapshot, extract, is_packed};
use crate::{Quiet, Reporter, Result};

/// Code for many runs. Once this is dropped, its files last as long as a record links to them.
pub struct Packed {
    source: Record,
    _draft: Option<Draft>,
}

impl Packed {
    /// `dir` must be on the records' file system. Runs that take no snapshot share the fingerprint alone.
    pub fn new(
        snapshot: Option<&Snapshot>,
        fingerprint: &Fingerprint,
        dir: &Path,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let draft = Draft::new(dir, fingerprint)?;
        let source = draft.record();
        if let Some(snapshot) = snapshot {
            let mut manifest = snapshot.write_in(&draft, reporter)?;
            let write = || {
                // It may hold files that only their owner can read.
                let file = File::options().write(true).create_new(true).mode(0o600).open(path_in(&source))?;
                let mut archive = tar::Builder::new(BufWriter::new(file));
                archive.follow_symlinks(false);
                archive.sparse(false);
                archive.append_dir_all(".", source.code_dir())?;
                sync(&archive.into_inner()?.into_inner()?)
            };
            write().map_err(with_path(&path_in(&source)))?;
            remove_tree(&source.code_dir())?;
            // An archive keeps whole seconds.
            manifest.files.values_mut().for_each(|(_, _, nanoseconds)| *nanoseconds = 0);
            draft.write_manifest(&manifest)?;
        }
        snapshot::sync_tree(source.dir())?;
        Ok(Self { source, _draft: Some(draft) })
    }

    /// The code that a point of a sweep was given, if its record still has the archive.
    pub fn of(record: &Record) -> Option<Self> {
        path_in(record).exists().then(|| Self { source: record.clone(), _draft: None })
    }

    /// The commit of the snapshot.
    pub fn commit(&self) -> Option<String> {
        snapshot::manifest(&self.source).ok()??.commit
    }

    /// For a record that has no code.
    pub fn link_into(&self, record: &Record) -> io::Result<()> {
        let mut present = SHARED_FILES.into_iter().filter(|&name| self.source.code_file(name).exists());
        present.try_for_each(|name| {
            let path = record.code_file(name);
            let _ = fs::remove_file(&path);
            fs_err::hard_link(self.source.code_file(name), &path)
        })
    }

    /// Takes the place of a record's code. What its run wrote stays.
    pub fn replace_in(&self, record: &Record, reporter: &dyn Reporter) -> io::Result<()> {
        if !path_in(&self.source).exists() {
            snapshot::note_version(record, &self.source)?;
            return self.link_into(record);
        }
        let draft = tempfile::tempdir_in(record.dir()).map_err(with_path(record.dir()))?;
        self.link_into(&Record::at(draft.path()))?;
        sync(&File::open(draft.path())?)?;
        snapshot::stage(draft, record, reporter)
    }
}

fn path_in(record: &Record) -> PathBuf {
    record.code_file(CodeFile::Archive)
}

/// Gives the record its working folder, unless it has that or no snapshot.
pub fn unpack(record: &Record) -> io::Result<()> {
    snapshot::settle(record, &Quiet)?;
    let _turn = is_packed(record).then(|| snapshot::take_turn(record)).transpose()?;
    extract(record)
}

/// The same for records whose working folders would be the same.
pub fn identity(record: &Record) -> Option<u64> {
    [record.code_dir(), path_in(record)].iter().find_map(|path| Some(fs::metadata(path).ok()?.ino()))
}
