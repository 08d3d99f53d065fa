//! The submitter's folder as a run gets it, so that editing a file does not change a queued job.
//!
//! The project's code is copied. What git ignores is copied if it is small, and otherwise stands there as a
//! [link](runyard_core::links). The result is also the workers' working folder, and its manifest tells their writes
//! from the rest.

mod archive;
mod copy;
mod credentials;
mod digests;
mod git;
mod kinds;
mod mentions;
mod point;
mod scan;
mod sent;
mod working;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use jiff::Timestamp;
use runyard_core::checkpoints::{is_checkpoint, is_training_state};
use runyard_core::links::{Links, UNREADABLE};
pub use runyard_core::paths::{normal, relative};
use runyard_host::Environment;
use serde::{Deserialize, Serialize};

pub(super) use self::archive::{extract, is_packed, sync_tree};
pub(super) use self::copy::Draft;
pub use self::digests::{Digests, Fingerprint, compared_entries, is_variable, version};
pub use self::git::{commit, repository_of};
pub use self::mentions::paths_above;
pub use self::scan::{Rules, Writer};
pub use self::sent::{Outgoing, Selection, Sent, SentEntry, mirror_of};
pub use self::working::{
    Manifest, earlier_versions, is_missing, manifest, remove_code, settle, written, written_above,
};
pub(super) use self::working::{SHARED_FILES, note_version, stage, take_turn};

const BIGGEST_NAMED: usize = 5;

/// What a snapshot is taken of. It is kept, so that `--new-code` takes the same again.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Scope {
    /// The top of the snapshot: the submitter's folder or, so that `../` leads somewhere, one above it.
    pub root: PathBuf,
    /// The submitter's folder. This and all other paths are relative to the root.
    pub folder: PathBuf,
    pub include: Vec<String>,
    /// What the job's commands and variables name, if it exists. Paths outside the root are absolute.
    pub named: BTreeSet<PathBuf>,
    /// Those of them that only its scripts name.
    pub mentioned: BTreeSet<PathBuf>,
}

impl Scope {
    pub fn here(&self) -> PathBuf {
        normal(&self.root.join(&self.folder))
    }
}

/// How much of the submitter's files the nodes can see.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Reach {
    /// They are this machine.
    #[default]
    Local,
    SharedFolder,
    /// What is mounted, of a shared folder.
    Container,
    Nothing,
}

impl Reach {
    fn may_lack_files(self) -> bool {
        matches!(self, Self::Container | Self::Nothing)
    }
}

/// What workers inherit from the submitter's environment. One that the code or a command mentions is compared.
#[derive(Debug, Clone, Default)]
pub struct Variables {
    pub inherited: BTreeMap<String, String>,
    pub commands: String,
    /// The folders on the submitter's `PYTHONPATH`.
    pub python_path: Vec<PathBuf>,
}

/// What to copy, and what to link.
#[derive(Debug, Default)]
pub struct Snapshot {
    scope: Scope,
    reach: Reach,
    /// The top of the work tree that holds the submitter's folder.
    repository: Option<PathBuf>,
    commit: Option<String>,
    variables: Variables,
    environment: Environment,
    taken: Timestamp,
    mentions: mentions::Mentions,
    /// It is worked out once for all the points of a sweep.
    point: std::sync::OnceLock<runyard_core::links::Point>,
    /// What `--include` matches.
    included: BTreeSet<PathBuf>,
    partial: BTreeSet<PathBuf>,
    outward: BTreeSet<PathBuf>,
    /// The code that is copied, with sizes.
    files: BTreeMap<PathBuf, u64>,
    /// The code that is too large to copy for each point on one machine, and so is among the links.
    large: BTreeSet<PathBuf>,
    /// Ignored files that are copied.
    inputs: BTreeSet<PathBuf>,
    folders: BTreeSet<PathBuf>,
    /// With what each stands for.
    links: BTreeMap<PathBuf, PathBuf>,
    /// Of files that stayed behind when the project was sent here.
    sizes: BTreeMap<PathBuf, u64>,
    /// What workers will not be able to read.
    left_out: BTreeSet<PathBuf>,
    credentials: Vec<PathBuf>,
    /// The links to environments and credentials.
    never_copied: BTreeSet<PathBuf>,
    /// The topmost files and folders that git ignores.
    ignored: Vec<PathBuf>,
    outputs: Vec<PathBuf>,
}

impl Snapshot {
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    pub fn root(&self) -> &Path {
        &self.scope.root
    }

    /// The one that is checked out.
    pub fn commit(&self) -> Option<&str> {
        self.commit.as_deref()
    }

    /// The repository, or else the submitter's folder.
    fn project(&self) -> PathBuf {
        self.repository.clone().unwrap_or_else(|| self.scope.here())
    }

    pub fn bytes(&self) -> u64 {
        self.files.values().sum()
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.keys().map(PathBuf::as_path)
    }

    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        self.folders.iter().map(PathBuf::as_path)
    }

    /// Those that were left out, relative to the submitter's folder.
    pub fn credentials(&self) -> &[PathBuf] {
        &self.credentials
    }

    /// What git ignores and a job might read, relative to the submitter's folder.
    pub fn ignored(&self) -> &[PathBuf] {
        &self.ignored
    }

    /// The ignored files that workers cannot read because the same script wrote them, relative to the submitter's folder.
    pub fn outputs(&self) -> &[PathBuf] {
        &self.outputs
    }

    /// Whether a path, relative to the root, is a copy of code or a folder with some in it.
    pub fn has_code_at(&self, path: &Path) -> bool {
        self.files.range(path.to_owned()..).next().is_some_and(|(file, _)| file.starts_with(path))
    }

    /// Whether Python should import from the snapshot's copy of a folder. An editable install may have built there.
    pub fn has_modules_at(&self, folder: &Path) -> bool {
        let mut below = self.inputs.range(folder.to_owned()..).take_while(|file| file.starts_with(folder));
        self.has_code_at(folder) || below.any(|file| kinds::is_module(file))
    }

    /// Whether workers can read a path that is relative to the submitter's folder.
    pub fn contains(&self, path: &Path) -> bool {
        normal(&self.scope.here().join(path))
            .strip_prefix(self.root())
            .is_ok_and(|path| self.has(path) && !path.ancestors().any(|above| self.left_out.contains(above)))
    }

    /// Whether something is at a path that is relative to the root.
    fn has(&self, path: &Path) -> bool {
        let is_entry = |path: &Path| {
            self.files.contains_key(path) || self.inputs.contains(path) || self.links.contains_key(path)
        };
        self.folders.contains(path) || path.ancestors().any(is_entry)
    }

    /// What the agents that run `commands` must know of the links, for a snapshot whose top they see at `top`. The points of a sweep
    /// are given a folder of [`runyard_core::links::Point::owners`].
    pub fn links(&self, top: &Path, commands: &str, owners: Option<&Path>) -> Option<Links> {
        // One mount for each entry of the submitter's folder, or beside it, that has links in it.
        let entry = |link: &PathBuf| {
            let shared =
                link.iter().zip(&self.scope.folder).take_while(|(own, theirs)| own == theirs).count();
            self.root().join(PathBuf::from_iter(link.iter().take(shared + 1)))
        };
        let is_mounted = |link: &&PathBuf| self.reach == Reach::Container && !self.left_out.contains(*link);
        let has_ignored_state = self.inputs.iter().chain(self.links.keys()).any(|path| is_checkpoint(path));
        let point = (owners.is_some() || has_ignored_state).then(|| self.point(commands, owners));
        let may_use_project = self.mentions.leaves_snapshot && !self.reach.may_lack_files();
        // A script can put together a path that all points share in more ways than its text shows.
        let is_needed = owners.is_some()
            || may_use_project
            || !(self.links.is_empty() && self.partial.is_empty())
            || (self.reach.may_lack_files() && !self.outward.is_empty())
            || point.as_ref().is_some_and(|point| point.copied.keys().any(|path| is_training_state(path)));
        is_needed.then(|| Links {
            root: self.root().to_owned(),
            partial: self.partial.clone(),
            outward: self.outward.iter().filter(|_| self.reach.may_lack_files()).cloned().collect(),
            taken: self.taken,
            may_use_project,
            point,
            snapshot: top.to_owned(),
            never_copied: self.never_copied.iter().map(|path| normal(&self.root().join(path))).collect(),
            are_unreadable: self.links.values().any(|source| source == Path::new(UNREADABLE)),
            project: self.project(),
            mounts: self.links.keys().filter(is_mounted).map(entry).collect(),
        })
    }
}

/// What a container must mount for a snapshot's links, apart from what the job mounts itself.
pub fn linked_sources(plan: &runyard_core::Plan) -> Vec<String> {
    let is_mounted = |source: &Path| plan.mounts.iter().any(|mount| source.starts_with(&mount.target));
    let sources = plan.placement.links.iter().flat_map(|links| &links.mounts);
    sources
        .filter(|source| source.exists() && !is_mounted(source))
        .map(|source| crate::words::text(source))
        .collect()
}

/// Lines that name the largest of these files.
pub fn biggest(files: &BTreeMap<PathBuf, u64>) -> String {
    let mut files: Vec<_> = files.iter().collect();
    files.sort_by_key(|(_, size)| std::cmp::Reverse(**size));
    files
        .iter()
        .take(BIGGEST_NAMED)
        .map(|(file, size)| format!("\n  {:>10}  {}", ByteSize(**size).to_string(), file.display()))
        .collect()
}
