//! An agent's private folder on its node.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;

const MEMORY: &str = "/dev/shm";
/// Enough for the Python package and its bytecode.
const ROOM_BYTES: u64 = 2 << 20;

/// TMPDIR is often a shared folder on clusters, so it comes last.
fn parents(temp_dir: PathBuf) -> [PathBuf; 3] {
    ["/tmp".into(), MEMORY.into(), std::path::absolute(temp_dir).unwrap_or("/tmp".into())]
}

/// A file system with no limit has a size of 0.
fn has_room(folder: &Path) -> bool {
    statvfs(folder).is_ok_and(|disk| {
        disk.blocks() == 0 || disk.blocks_available().saturating_mul(disk.fragment_size()) >= ROOM_BYTES
    })
}

fn prefix(tag: &str) -> String {
    format!("runyard-{tag}-")
}

fn create(path: &Path) -> bool {
    DirBuilder::new().mode(0o700).create(path).is_ok()
}

/// Each of an agent's processes has this, so that whichever lives longest can remove the folder.
#[derive(Debug)]
pub struct Scratch {
    name: String,
    /// None if no folder on this node is writable.
    pub path: Option<PathBuf>,
}

impl Scratch {
    pub fn new(tag: &str, agent: u64) -> Self {
        Self { name: format!("{}{:08x}", prefix(tag), agent as u32), path: None }
    }

    pub fn create(&mut self) {
        let roomy = parents(std::env::temp_dir()).into_iter().filter(|parent| has_room(parent));
        self.path = roomy
            .chain(parents(std::env::temp_dir()))
            .map(|parent| parent.join(&self.name))
            .find(|path| create(path));
    }

    pub fn remove(&self) {
        for folder in
            parents(std::env::temp_dir()).into_iter().flat_map(|parent| with_linked(parent.join(&self.name)))
        {
            if let Err(error) = fs::remove_dir_all(&folder)
                && error.kind() != std::io::ErrorKind::NotFound
            {
                tracing::debug!(%error, ?folder, "cannot remove a scratch folder");
            }
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.remove();
    }
}

/// A scratch folder, after the folders in other TMPDIRs that its links lead into.
fn with_linked(scratch: PathBuf) -> Vec<PathBuf> {
    let targets =
        fs::read_dir(&scratch).into_iter().flatten().flatten().flat_map(|it| fs::read_link(it.path()));
    let linked = targets.filter_map(|target| Some(target.parent()?.to_owned()));
    let mut folders = Vec::from_iter(linked.filter(|folder| folder.file_name() == scratch.file_name()));
    folders.push(scratch);
    folders
}

/// Makes `link`, in a scratch folder, lead to a folder in this process's TMPDIR, which is where a node has room.
/// If that is full or missing, the scratch folder serves.
pub fn link_to_tmpdir(link: &Path) {
    let Some(scratch) = link.parent().filter(|_| !link.exists()) else { return };
    let [.., tmpdir] = parents(std::env::temp_dir());
    let roomy = has_room(&tmpdir).then(|| beside(scratch, &tmpdir)).flatten();
    let target = roomy.unwrap_or_else(|| scratch.to_owned()).join("large");
    // Without it, only what needs the folder fails, and says so.
    let _ = (fs::create_dir(&target), std::os::unix::fs::symlink(&target, link));
}

/// A folder in shared memory that is removed with `scratch`.
pub fn in_memory(scratch: &Path) -> Option<PathBuf> {
    beside(scratch, MEMORY.as_ref())
}

fn beside(scratch: &Path, parent: &Path) -> Option<PathBuf> {
    let path = parent.join(scratch.file_name()?);
    // Another worker may have made it, and so may another user.
    let owner = |path: &Path| fs::symlink_metadata(path).ok().map(|folder| folder.uid());
    (create(&path) || owner(&path)? == owner(scratch)?).then_some(path)
}

/// The folders on this node of a launch's agents. Once those have gone, that means that they were killed outright.
pub fn scratch_folders(tag: &str, temp_dir: PathBuf) -> Vec<PathBuf> {
    let (prefix, parents) = (prefix(tag), std::collections::BTreeSet::from(parents(temp_dir)));
    let entries = parents.iter().flat_map(fs::read_dir).flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        .flat_map(|entry| with_linked(entry.path()))
        .collect()
}
