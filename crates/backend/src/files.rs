//! How the client gets at what a run has written.

use std::path::{Path, PathBuf};

use runyard_core::Plan;
use runyard_record::Record;

use crate::{Launched, Reporter, Result, output};

/// The defaults are right where nodes share a folder with the client.
pub trait Files {
    /// Where a run's files are kept, which need not be where its nodes see them.
    fn folders(&self, plan: &Plan, _record: &Record) -> Folders {
        Folders::on_nodes(plan)
    }

    /// What to tell a user whose job of tasks would have nowhere to keep its journal.
    fn journal_warning(&self, _plan: &Plan) -> Option<&'static str> {
        None
    }

    /// Without a shared folder: copies the files that an ended run has left on its nodes to its [`Folders`].
    /// `release` does so too, in silence.
    fn fetch_files(&self, _run: &Launched, _reporter: &dyn Reporter) -> Result<()> {
        Ok(())
    }

    /// Without a shared folder: copies the logs so far into the record.
    fn fetch_logs(&self, _run: &Launched) -> Result<()> {
        Ok(())
    }

    /// Copies a file or folder at a relative `path` in the output folder to exactly `destination`.
    ///
    /// Without a shared folder, it may also look in the nodes' working folder, and a path that starts with `.` or `..`
    /// is there alone.
    fn copy_output(
        &self,
        run: &Launched,
        path: &Path,
        destination: &Path,
        _reporter: &dyn Reporter,
    ) -> Result<()> {
        output::Copier::of(run).copy(&run.header.output_dir, path, destination)
    }

    fn remove_output(&self, run: &Launched, _reporter: &dyn Reporter) -> Result<()> {
        output::remove(&run.header.output_dir)
    }
}

pub(crate) struct SharedFolder;

impl Files for SharedFolder {}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Folders {
    pub output_dir: PathBuf,
    /// Holds what workers write to relative paths.
    pub work_dir: PathBuf,
}

impl Folders {
    pub fn on_nodes(Plan { placement, .. }: &Plan) -> Self {
        Self { output_dir: placement.output_dir.clone().into(), work_dir: placement.work_dir.clone().into() }
    }
}
