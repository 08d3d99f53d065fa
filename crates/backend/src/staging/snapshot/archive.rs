//! Makes a working folder, whole and synced, from a record's archive.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use runyard_record::{CodeFile, Record, remove_tree, with_path};

/// Syncs that wait together share one commit of the file system's journal, or overlap their round trips.
const SYNC_THREADS: usize = 16;

pub(crate) fn is_packed(record: &Record) -> bool {
    !record.code_dir().exists() && record.code_file(CodeFile::Archive).exists()
}

pub(crate) fn extract(record: &Record) -> io::Result<()> {
    let (archive, code) = (record.code_file(CodeFile::Archive), record.code_dir());
    if !is_packed(record) {
        return Ok(());
    }
    let partial = record.code_file(CodeFile::Partial);
    let _ = remove_tree(&partial);
    File::open(&archive)
        .and_then(|file| tar::Archive::new(BufReader::new(file)).unpack(&partial))
        .and_then(|()| sync_tree(&partial))
        .and_then(|()| {
            fs::DirBuilder::new().recursive(true).mode(0o755).create(code.parent().unwrap_or(&code))
        })
        .and_then(|()| fs::rename(&partial, &code))
        .map_err(with_path(&archive))
}

/// After a power cut, or past a quota on NFS, files that were not synced may be empty. It also takes away the right
/// to write from others, which a umask may have given to what git and runyard have added.
pub(crate) fn sync_tree(top: &Path) -> io::Result<()> {
    let entries = walkdir::WalkDir::new(top).into_iter().collect::<walkdir::Result<Vec<_>>>()?;
    let seal = |file: File| {
        let mode = file.metadata()?.mode();
        if mode & 0o022 != 0 {
            // Some file systems have no modes.
            let _ = file.set_permissions(fs::Permissions::from_mode(mode & 0o7755));
        }
        runyard_record::sync(&file)
    };
    let sync = |entries: &[walkdir::DirEntry]| {
        let mut real = entries.iter().filter(|entry| !entry.path_is_symlink()).map(walkdir::DirEntry::path);
        real.try_for_each(|path| File::open(path).and_then(seal).map_err(with_path(path)))
    };
    std::thread::scope(|scope| {
        let shares = entries.chunks(entries.len().div_ceil(SYNC_THREADS));
        let threads =
            shares.map(|share| std::thread::Builder::new().spawn_scoped(scope, move || sync(share)));
        let threads = threads.collect::<io::Result<Vec<_>>>()?;
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or(Ok(())))
    })
}
