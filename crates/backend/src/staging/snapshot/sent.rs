//! A project on its way to another machine, and its mirror there, of which snapshots are then taken.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use runyard_core::units::Memory;
use runyard_host::Environment;
use runyard_record::{read_json, replace_json, with_path};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Reach, Rules, Scope, Snapshot, relative};
use crate::{Reporter, Result};

/// At the top of a mirror. It takes git's place in saying what the code is.
pub(super) const SENT_FILE: &str = ".runyard-sent";
/// A file that has just changed may change again within the same tick of its clock.
const TICK_NANOS: i64 = 20_000_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum SentEntry {
    Folder,
    /// `version` differs whenever the content may.
    File {
        size: u64,
        modified: (i64, u32),
        version: i64,
        mode: u32,
    },
    Link(PathBuf),
    /// An ignored file, which is there by name and size.
    LeftBehind(u64),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Sent {
    pub entries: BTreeMap<PathBuf, SentEntry>,
    /// Ignored folders with too many entries for each to be named.
    pub partial: BTreeSet<PathBuf>,
}

/// What decides which files are sent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Selection {
    pub scope: Scope,
    pub exclude: Vec<String>,
    pub limit_bytes: u64,
}

pub struct Outgoing {
    pub snapshot: Snapshot,
    pub sent: Sent,
    /// Has the project's `.git`, as a snapshot would.
    repository: TempDir,
}

impl SentEntry {
    /// None unless it has content to send.
    pub fn size(&self) -> Option<u64> {
        if let Self::File { size, .. } = self { Some(*size) } else { None }
    }

    fn file(path: &Path) -> io::Result<Self> {
        let file = fs_err::metadata(path)?;
        let (changed, now) =
            (file.ctime() * 1_000_000_000 + file.ctime_nsec(), jiff::Timestamp::now().as_nanosecond() as i64);
        let version = if now.abs_diff(changed) < TICK_NANOS as u64 { fastrand::i64(..) } else { changed };
        Ok(Self::File {
            size: file.len(),
            modified: (file.mtime(), file.mtime_nsec() as u32),
            version,
            mode: file.mode() & 0o777,
        })
    }
}

impl Sent {
    pub fn of(mirror: &Path) -> io::Result<Self> {
        read_json(&mirror.join(SENT_FILE))
    }

    pub fn write_in(&self, mirror: &Path) -> io::Result<()> {
        replace_json(&mirror.join(SENT_FILE), self)
    }
}

/// The top of the mirror that holds `folder`.
pub fn mirror_of(folder: &Path) -> Option<&Path> {
    let is_own = |file: fs::Metadata| file.uid() == nix::unistd::geteuid().as_raw();
    folder.ancestors().find(|above| above.join(SENT_FILE).metadata().is_ok_and(is_own))
}

impl Outgoing {
    /// `skipped` are runyard's own folders.
    pub fn scan(
        selection: &Selection,
        skipped: &[PathBuf],
        environment: &Environment,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let rules = Rules {
            reach: Reach::Nothing,
            exclude: &selection.exclude,
            skipped,
            limit: Memory(selection.limit_bytes),
            writer: &|_| None,
            variables: Default::default(),
            environment,
        };
        let snapshot = Snapshot::scan(selection.scope.clone(), &rules, reporter)?;
        let (root, mut entries) = (snapshot.root(), BTreeMap::new());
        entries.extend(snapshot.folders.iter().map(|folder| (folder.clone(), SentEntry::Folder)));
        for path in snapshot.files.keys().chain(&snapshot.inputs) {
            let entry = match fs::read_link(root.join(path)) {
                Ok(link) => SentEntry::Link(snapshot.destination(path, link)),
                Err(_) => SentEntry::file(&root.join(path))?,
            };
            entries.insert(path.clone(), entry);
        }
        for path in snapshot.links.keys() {
            entries.insert(
                path.clone(),
                SentEntry::LeftBehind(fs::metadata(root.join(path)).map_or(0, |file| file.len())),
            );
        }
        let repository = tempfile::tempdir_in(environment.temp_dir())?;
        snapshot.add_repository(repository.path()).map_err(with_path(repository.path()))?;
        for found in walkdir::WalkDir::new(&repository) {
            let found = found.map_err(io::Error::from)?;
            let entry =
                if found.file_type().is_dir() { SentEntry::Folder } else { SentEntry::file(found.path())? };
            entries.insert(relative(found.path(), repository.path()), entry);
        }
        entries.remove(Path::new(""));
        Ok(Self { sent: Sent { entries, partial: snapshot.partial.clone() }, snapshot, repository })
    }

    pub fn scope(&self) -> &Scope {
        self.snapshot.scope()
    }

    pub fn source(&self, path: &Path) -> PathBuf {
        let is_gits = path.iter().any(|name| name == ".git");
        if is_gits { self.repository.path() } else { self.snapshot.root() }.join(path)
    }
}
