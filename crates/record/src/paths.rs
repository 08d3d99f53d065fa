//! The name of each file and folder at the top of a record. docs/records.md says what is in them.

use std::path::PathBuf;

use crate::Record;

/// What a record keeps about its code snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CodeFile {
    /// The working folder, or a link to it.
    WorkingFolder,
    /// A link to the top of a snapshot that is in the workspace.
    Top,
    Archive,
    Digests,
    Version,
    /// The versions whose work the run went on from, one a line.
    EarlierVersions,
    Manifest,
    /// A whole snapshot that is to take the place of the record's.
    Next,
    /// In that folder: the files that the run has deleted are gone from it too.
    Pruned,
    /// In that folder: the old code is out of the way.
    Cleared,
    /// An archive that is being unpacked.
    Partial,
    /// Held by the client that moves files into the working folder.
    Lock,
}

impl CodeFile {
    pub const fn name(self) -> &'static str {
        match self {
            Self::WorkingFolder => "code",
            Self::Top => "code.top",
            Self::Archive => "code.tar",
            Self::Digests => "code.digests",
            Self::Version => "code.version",
            Self::EarlierVersions => "code.earlier",
            Self::Manifest => "code.json",
            Self::Next => "code.next",
            Self::Pruned => "pruned",
            Self::Cleared => "cleared",
            Self::Partial => "code.partial",
            Self::Lock => "code.turn",
        }
    }
}

impl Record {
    pub(crate) fn header_file(&self) -> PathBuf {
        self.dir.join("run.json")
    }

    pub fn plan_file(&self) -> PathBuf {
        self.dir.join("plan.json")
    }

    pub(crate) fn secret_file(&self) -> PathBuf {
        self.dir.join("secret")
    }

    pub(crate) fn webhook_file(&self) -> PathBuf {
        self.dir.join("notify")
    }

    pub(crate) fn stdin_file(&self, launch: u32) -> PathBuf {
        self.dir.join(format!("stdin.{launch}"))
    }

    /// Holds each agent's journal.
    pub fn agents_dir(&self) -> PathBuf {
        self.dir.join("agents")
    }

    pub fn logs_dir(&self) -> PathBuf {
        self.dir.join("logs")
    }

    /// The tasks' journal, and their lists of items.
    pub fn tasks_dir(&self) -> PathBuf {
        self.dir.join("tasks")
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir.join("state")
    }

    /// Where a backend keeps what its nodes print outside of any worker, such as an agent's dying words.
    pub fn backend_log(&self, launch: u32) -> PathBuf {
        self.dir.join(format!("backend.{launch}.log"))
    }

    /// A Python function and its arguments, in a run of one.
    pub fn call_file(&self) -> PathBuf {
        self.dir.join("call.zip")
    }

    pub fn code_file(&self, file: CodeFile) -> PathBuf {
        self.dir.join(file.name())
    }

    /// Holds the snapshot of a run whose nodes see the record.
    pub fn workspace(&self) -> PathBuf {
        self.dir.join("workspace")
    }

    /// The binary that the nodes run.
    pub fn bin_dir(&self) -> PathBuf {
        self.dir.join("bin")
    }

    /// Exists once the backend has removed all that the launch left.
    pub fn released_mark(&self, launch: u32) -> PathBuf {
        self.dir.join(format!("released.{launch}"))
    }

    /// Slurm's script for the step of that name.
    pub fn batch_script(&self, step: &str) -> PathBuf {
        self.dir.join(format!("{step}.sh"))
    }

    /// What became of a launch's containers.
    pub fn docker_report(&self, launch: u32) -> PathBuf {
        self.dir.join(format!("docker.{launch}.json"))
    }

    /// The home folder of a container's user.
    pub fn container_home(&self) -> PathBuf {
        self.dir.join("home")
    }

    /// The client's notes on a run's pods.
    pub fn kubernetes_dir(&self) -> PathBuf {
        self.dir.join("kubernetes")
    }
}
