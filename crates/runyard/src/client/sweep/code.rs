//! Tells whether the code is still what a point was started with.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use runyard_backends::travel::Snapshot;
use runyard_core::record::{Record, about, read_json};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

/// A bigger file is data, and is told by its size alone. So are files past the total.
const HASHED_FILE_BYTES: u64 = 1 << 20;
const HASHED_TOTAL_BYTES: u64 = 64 << 20;

/// In a folder that runs write to, only these and executable files are taken for code.
const SOURCES: [&str; 18] = [
    "py", "pyx", "sh", "yaml", "yml", "toml", "cfg", "ini", "gin", "jsonnet", "c", "cc", "cpp", "cu", "h",
    "rs", "jl", "R",
];

/// Each file's size and digest.
type Digests = BTreeMap<PathBuf, (u64, Option<String>)>;

fn path_in(record: &Record) -> PathBuf {
    record.dir().join("code.digests")
}

fn digest(path: &Path) -> Option<String> {
    fs::read(path).ok().map(|bytes| hex::encode(&Sha256::digest(bytes)[..8]))
}

/// One file of digests, to which the records of a batch link.
pub(super) struct Fingerprint(NamedTempFile);

impl Fingerprint {
    pub fn new(snapshot: &Snapshot, in_place: bool, dir: &Path) -> io::Result<Self> {
        let (mut digests, mut total) = (Digests::new(), 0);
        for file in snapshot.files() {
            let (path, kind) = (snapshot.root().join(file), file.extension().unwrap_or_default());
            let Some(metadata) = fs::metadata(&path).ok().filter(fs::Metadata::is_file) else { continue };
            let is_source = metadata.mode() & 0o100 != 0 || SOURCES.iter().any(|source| kind == *source);
            // Python rewrites its caches by itself.
            if kind == "pyc" || (in_place && !is_source) {
                continue;
            }
            let size = metadata.len();
            let is_hashed = size <= HASHED_FILE_BYTES && total + size <= HASHED_TOTAL_BYTES;
            total += if is_hashed { size } else { 0 };
            digests.insert(file.to_owned(), (size, is_hashed.then(|| digest(&path)).flatten()));
        }
        let file =
            tempfile::Builder::new().make_in(dir, |path| fs::File::create_new(path)).map_err(about(dir))?;
        fs::write(file.path(), serde_json::to_vec(&digests)?).map_err(about(file.path()))?;
        Ok(Self(file))
    }

    pub fn link_into(&self, record: &Record) -> io::Result<()> {
        let _ = fs::remove_file(path_in(record));
        fs::hard_link(self.0.path(), path_in(record)).map_err(about(&path_in(record)))
    }
}

/// The files that these runs began with, and that are now different or gone. New files do not count: runs write them.
pub(super) fn changes<'a>(root: &Path, records: impl Iterator<Item = &'a Record>) -> BTreeSet<PathBuf> {
    let mut seen = HashSet::new();
    let distinct =
        records.map(path_in).filter(|path| fs::metadata(path).is_ok_and(|file| seen.insert(file.ino())));
    let has_changed = |(file, (size, then)): &(PathBuf, (u64, Option<String>))| {
        let path = root.join(file);
        !fs::metadata(&path).is_ok_and(|file| file.len() == *size)
            || (then.is_some() && digest(&path) != *then)
    };
    distinct
        .flat_map(|path| read_json::<Digests>(&path))
        .flatten()
        .filter(has_changed)
        .map(|(file, _)| file)
        .collect()
}
