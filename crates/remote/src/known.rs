//! What this machine remembers of its runs on others: the folder `remote` of the user's home for records.

use std::fs;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use jiff::Timestamp;
use runyard_backend::staging::snapshot::Selection;
use runyard_record::{Home, read_json, replace, replace_json};
use serde::{Deserialize, Serialize};

/// A run or a sweep.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KnownRun {
    pub id: String,
    pub host: String,
    /// By this machine's clock, or when it was last resumed.
    pub submitted: Timestamp,
    /// What `resume --new-code` sends.
    pub code: Option<Selection>,
    /// The names of the variables that a resume passes on again.
    pub secrets: Vec<String>,
}

impl KnownRun {
    /// One that has no id yet.
    pub fn on(host: &str) -> Self {
        Self {
            id: String::new(),
            host: host.to_owned(),
            submitted: Timestamp::now(),
            code: None,
            secrets: Vec::new(),
        }
    }
}

#[derive(Clone)]
pub struct Known {
    home: Home,
    dir: PathBuf,
}

impl Known {
    pub fn in_home(home: Home) -> Self {
        Self { dir: home.root().join(format!("remote.{}", nix::unistd::geteuid())), home }
    }

    pub fn is_empty(&self) -> bool {
        !self.dir.exists()
    }

    fn folder(&self, name: &str) -> io::Result<PathBuf> {
        let folder = self.dir.join(name);
        self.home.create_root()?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder).map(|()| folder)
    }

    fn files(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(self.dir.join(name)).into_iter().flatten().flatten();
        entries
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
            .map(|entry| entry.path())
    }

    /// Tells this machine's projects from another's at the same path. A laptop's name changes with its network.
    pub(crate) fn machine(&self) -> io::Result<String> {
        let path = self.folder("")?.join("machine");
        let _ = std::os::unix::fs::symlink(crate::random_name(), &path);
        Ok(fs_err::read_link(path)?.to_string_lossy().into_owned())
    }

    pub(crate) fn last_sent(&self, host: &str, project: &str) -> io::Result<PathBuf> {
        Ok(self.folder("sent")?.join(crate::digest(format!("{host} {project}"))))
    }

    pub fn add_host(&self, host: &str) -> io::Result<()> {
        let path = self.folder("hosts")?.join(crate::digest(host));
        if path.exists() { Ok(()) } else { replace(&path, host.as_bytes()) }
    }

    pub fn hosts(&self) -> Vec<String> {
        let mut hosts = Vec::from_iter(self.files("hosts").flat_map(fs::read_to_string));
        hosts.sort();
        hosts
    }

    pub fn add(&self, run: &KnownRun) -> io::Result<()> {
        replace_json(&self.folder("runs")?.join(file_name(&run.id)), run)
    }

    pub fn remove(&self, id: &str) {
        let _ = fs::remove_file(self.dir.join("runs").join(file_name(id)));
    }

    /// The one of this id, or else those whose ids start so.
    pub fn find(&self, start: &str) -> Vec<KnownRun> {
        let has_start =
            |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start));
        let mut found: Vec<KnownRun> =
            self.files("runs").filter(has_start).flat_map(|path| read_json(&path)).collect();
        if found.iter().any(|run| run.id == start) {
            found.retain(|run| run.id == start);
        }
        found
    }
}

/// The id comes from another machine.
fn file_name(id: &str) -> String {
    id.replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}
