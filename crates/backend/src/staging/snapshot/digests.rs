//! Tells whether the code is still what a run was started with.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use runyard_record::{CodeFile, Record, about, read_json};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Snapshot, mentions, normal};

/// A larger file that is not copied is told by its size and its time of change.
const HASHED_BYTES: u64 = 16 << 20;

/// Each file's size and digest.
///
/// The project's files have paths relative to the submitter's folder. Those with absolute paths are there only
/// because this job names or may read them, so another job's list may lack them. A variable is there as `$NAME`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Digests(BTreeMap<PathBuf, (u64, Option<String>)>);

/// The code of a run, and what a sweep's table calls it.
#[derive(Debug, Clone)]
pub struct Fingerprint {
    pub digests: Digests,
    pub version: String,
}

/// What workers inherit from the submitter's environment. One that the code or a command mentions is compared.
#[derive(Debug, Clone, Default)]
pub struct Variables {
    pub inherited: BTreeMap<String, String>,
    pub commands: String,
}

/// Whether a path among the digests is the name of a variable.
pub fn is_variable(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(b"$") && path.iter().count() == 1
}

fn short(hasher: Sha256) -> String {
    hex::encode(&hasher.finalize()[..8])
}

fn by_time(file: &fs::Metadata) -> (u64, Option<String>) {
    (file.len(), Some(short(Sha256::new_with_prefix(format!("{}.{}", file.mtime(), file.mtime_nsec())))))
}

fn digest(path: &Path, is_copied: bool) -> io::Result<(u64, Option<String>)> {
    let (entry, mut hasher) = (fs::metadata(path), Sha256::new());
    let size = match entry {
        Ok(file) if file.is_file() && (file.len() <= HASHED_BYTES || (is_copied && !path.is_symlink())) => {
            hasher.update(fs::read(path)?);
            file.len()
        }
        Ok(file) if file.is_file() => return Ok(by_time(&file)),
        _ if path.is_symlink() => {
            hasher.update(fs::read_link(path)?.as_os_str().as_bytes());
            0
        }
        // A folder of data: to read its files would take too long.
        _ => {
            let names = walkdir::WalkDir::new(path).min_depth(1).sort_by_file_name().into_iter().flatten();
            names.map(|entry| hasher.update(entry.file_name().as_bytes())).count() as u64
        }
    };
    Ok((size, Some(short(hasher))))
}

impl Snapshot {
    pub fn fingerprint(&self) -> io::Result<Fingerprint> {
        let (scope, mut digests) = (&self.scope, Digests::default());
        for path in self.files.keys().chain(&self.large) {
            let whole = self.root().join(path);
            let digest = digest(&whole, self.files.contains_key(path)).map_err(about(&whole))?;
            digests.0.insert(path.strip_prefix(&scope.folder).map_or(whole, Path::to_owned), digest);
        }
        let sources = self.files.keys().filter_map(|path| mentions::source_text(&self.root().join(path)));
        for text in sources.chain([self.variables.commands.clone()]) {
            for (name, value) in
                mentions::variables(&text).filter_map(|name| self.variables.inherited.get_key_value(name))
            {
                digests.0.insert(format!("${name}").into(), (0, Some(short(Sha256::new_with_prefix(value)))));
            }
        }
        // There may be thousands of these, so none is read.
        let project = self.project();
        let is_input = |(link, source): &(&PathBuf, &PathBuf)| {
            !self.large.contains(*link)
                && !self.left_out.contains(*link)
                && (source.starts_with(&project) || scope.named.contains(*link))
        };
        for (_, source) in self.links.iter().filter(is_input) {
            if let Some(file) = fs::metadata(source).ok().filter(fs::Metadata::is_file) {
                digests.0.insert(source.clone(), by_time(&file));
            }
        }
        for path in self
            .inputs
            .iter()
            .chain(&scope.named)
            .filter(|path| !self.files.contains_key(*path) && !self.links.contains_key(*path))
        {
            let whole = normal(&self.root().join(path));
            if whole.is_file()
                && let Ok(digest) = digest(&whole, false)
            {
                digests.0.insert(whole, digest);
            }
        }
        let version = digests.version();
        Ok(Fingerprint { digests, version })
    }
}

impl Digests {
    /// None for a run that has none, or whose file is damaged.
    pub fn of(record: &Record) -> Option<Self> {
        read_json(&record.code_file(CodeFile::Digests)).ok()
    }

    fn version(&self) -> String {
        short(Sha256::new_with_prefix(serde_json::to_vec(self).unwrap_or_default()))[..7].to_owned()
    }

    pub fn has(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    /// Whether both have the file, and it differs.
    pub fn differs_at(&self, path: &Path, now: &Self) -> bool {
        self.0.get(path).zip(now.0.get(path)).is_some_and(|((size, then), (new_size, digest))| {
            size != new_size || (then.is_some() && then != digest)
        })
    }

    /// The files that are new, gone or different `now`.
    pub fn changes<'a>(&'a self, now: &'a Self) -> BTreeSet<&'a Path> {
        let has_changed = |path: &&Path| {
            self.differs_at(path, now) || (path.is_relative() && self.has(path) != now.has(path))
        };
        self.0.keys().chain(now.0.keys()).map(PathBuf::as_path).filter(has_changed).collect()
    }
}

impl Fingerprint {
    pub(super) fn write_in(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(CodeFile::Digests.name()), serde_json::to_vec(&self.digests)?)?;
        fs::write(folder.join(CodeFile::Version.name()), &self.version)
    }
}

/// What a sweep's table calls a run's code. Runs with the same version have the same code.
pub fn version(record: &Record) -> Option<String> {
    let kept = fs::read_to_string(record.code_file(CodeFile::Version)).ok();
    kept.filter(|version| !version.is_empty() && version.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .or_else(|| Some(Digests::of(record)?.version()))
}
