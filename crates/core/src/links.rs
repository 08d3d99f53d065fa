//! The links that stand in a snapshot for files that were not copied.
//!
//! The client makes them, and the agent replaces one by the run's own file before a worker writes through it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Starts the target of each such link. It changes nothing about where the link leads, and archives keep it.
const MARK: &str = "/..";

/// Stands for a file that a job may not read. It is a regular file and not empty, so a program that looks for its
/// input goes on to read it; and nobody can open it to read, not even root.
pub const UNREADABLE: &str = "/sys/bus/cpu/uevent";

/// In the mode of a file that has taken such a link's place, and holds only what workers have added. It is the sticky bit, which
/// means nothing else on a file, follows a rename, and is seen by every node and attempt.
pub const APPENDED: u32 = 0o1000;

/// At the top of a snapshot that has such links: the size of the file that each stands for, as JSON.
pub const SIZES_FILE: &str = ".runyard-sizes";

/// At the top of a volume, it stands in for [`Point::owners`] in containers that do not see that.
pub const OWNERS_ON_VOLUME: &str = ".runyard-owners";

/// What a plan says of its snapshot's links, if that has any.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Links {
    /// The top of the snapshot, as nodes see it.
    pub snapshot: PathBuf,
    /// The folder that the top stands for.
    pub root: PathBuf,
    /// The folder that the snapshot's writes must not reach.
    pub project: PathBuf,
    /// What a container must mount, read-only, for the links to lead somewhere.
    pub mounts: BTreeSet<PathBuf>,
    /// Linked environments and credentials.
    pub never_copied: BTreeSet<PathBuf>,
    /// Some of the links are [`UNREADABLE`], and a worker that opens one to read lacks an input.
    pub are_unreadable: bool,
    /// Ignored folders with too many entries for each to have a link. These paths and the next start at the top.
    pub partial: BTreeSet<PathBuf>,
    /// The user's links to things outside the snapshot, which nodes may lack.
    pub outward: BTreeSet<PathBuf>,
    /// When the snapshot was taken.
    pub taken: Timestamp,
    /// A worker may read code from the project itself, which must then be as it was.
    pub may_use_project: bool,
    pub point: Option<Point>,
}

/// What keeps a run, and above all a point of a sweep, from getting another's result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// The working folder. This and the next paths start at the snapshot's top.
    pub folder: PathBuf,
    /// The job's script may save checkpoints, and so resume from one.
    pub may_train: bool,
    /// A script has the absolute path of a file that is not there, and may ask whether it is.
    #[serde(default)]
    pub may_miss: bool,
    /// A script has the mode `r+` in it, and so means to write to an array that it opens for update.
    #[serde(default)]
    pub updates_arrays: bool,
    /// The checkpoints that were copied from the project, with their sizes and their times in seconds.
    pub copied: BTreeMap<PathBuf, (u64, i64)>,
    /// Those that a command or a configuration names. A point may load one, but not save over it.
    pub named: BTreeSet<PathBuf>,
    /// The checkpoints that the user has chosen to start from.
    pub chosen: BTreeSet<PathBuf>,
    /// The folders outside the project from which the user's own code is imported.
    #[serde(default)]
    pub libraries: BTreeSet<PathBuf>,
    /// The real path of each folder of data, by each path that leads to it.
    #[serde(default)]
    pub folders: BTreeMap<PathBuf, PathBuf>,
    /// Says which point has written each checkpoint that all of them can reach. None for a single run, which
    /// is only kept from the checkpoints that git ignores.
    pub owners: Option<PathBuf>,
}

impl Links {
    /// Whether a link's source is part of an environment or a credential.
    pub fn is_never_copied(&self, source: &Path) -> bool {
        source.ancestors().any(|above| self.never_copied.contains(above))
    }
}

/// Where a snapshot is from and where nodes see it, so that Python can import from it in the project's place.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub project: PathBuf,
    pub snapshot: PathBuf,
}

/// The target of a link that stands for `source`, which is absolute.
pub fn target_for(source: &Path) -> OsString {
    let mut target = OsString::from(MARK);
    target.push(source);
    target
}

pub fn make(source: &Path, link: &Path) -> io::Result<()> {
    symlink(target_for(source), link)
}

/// What a link with this target stands for. None for a link of the user's.
pub fn source_in(target: &Path) -> Option<&Path> {
    let source = target.as_os_str().as_bytes().strip_prefix(MARK.as_bytes())?;
    source.starts_with(b"/").then(|| Path::new(OsStr::from_bytes(source)))
}

/// What `path` stands for, if it is such a link.
pub fn source_of(path: &Path) -> Option<PathBuf> {
    source_in(&fs::read_link(path).ok()?).map(Path::to_owned)
}

/// Gives `folder` a link for each entry of `source` that it lacks, and so too the folders that it has already.
pub fn fill(source: &Path, folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let (source, own) = (entry.path(), folder.join(entry.file_name()));
        match make(&source, &own) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Err(_) if !own.is_symlink() && own.is_dir() && source.is_dir() => fill(&source, &own)?,
            _ => {}
        }
    }
    Ok(())
}
