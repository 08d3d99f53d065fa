//! What a caller says about a job, beside the job itself.

use std::path::PathBuf;

use runyard_core::Plan;
use runyard_core::job::{Job, Options};
use runyard_core::plan::OwnNode;
use runyard_core::secret::Secret;
use runyard_core::terminal::{Size, Terminals};
use runyard_core::units::Span;

/// Where and how to start a job.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Submission {
    /// Default: `RUNYARD_BACKEND`, else the site's, else the first in the registry.
    pub backend: Option<String>,
    /// These win over the job's own options for that backend.
    pub options: Options,
    /// The names of those that were given an earlier value too.
    pub repeated_options: Vec<String>,
    /// The caller stays to follow the run. A local run is cancelled if its [`Run`] is dropped first.
    pub foreground: bool,
    /// In the foreground, a run's only worker gets this process's stdin.
    pub stdin: bool,
    /// So do all the workers of a run that has one node, as under torchrun.
    pub shares_stdin: bool,
    /// In the foreground, the caller shows stdout and stderr on terminals of these sizes, so workers get such ones too.
    pub terminals: Terminals,
    /// A Python function, as the Python package packs it. It travels with the run, and its results must outlast that.
    /// For a sweep it is a folder with `N.zip` for its Nth point.
    pub call: Option<PathBuf>,
    /// For a resume: the keys that get new values. Its `command` holds arguments to add.
    pub changes: Job,
    /// Only one of the job's nodes is this machine's to start.
    pub hosting: Option<Hosting>,
}

impl Submission {
    /// The workers' terminals, which leave room for a rank in front of each line.
    pub(super) fn terminals_for(&self, plan: &Plan) -> Terminals {
        // A node may have as many workers as it has GPUs.
        let last_rank = plan.workers().unwrap_or(plan.nodes() * 10).saturating_sub(1);
        let prefix = if last_rank == 0 { 0 } else { format!("[{last_rank}] ").len() as u16 };
        let narrow = |size: Size| Size { columns: size.columns.saturating_sub(prefix), ..size };
        self.terminals.map(|size| size.filter(|_| self.foreground && plan.tasks.is_none()).map(narrow))
    }

    pub(super) fn note_terminals(&self, plan: &mut Plan) {
        let (before, now) = (plan.placement.had_terminals, self.terminals_for(plan));
        plan.placement.had_terminals = [0, 1].map(|stream| before[stream] || now[stream].is_some());
    }
}

/// What a submission needs in order to start only its own node.
#[derive(Debug, Clone)]
pub struct Hosting {
    pub(super) node: OwnNode,
    pub(super) join_timeout: Span,
    pub(super) secret: Secret,
}
