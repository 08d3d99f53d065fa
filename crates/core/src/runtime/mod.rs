//! How a framework's processes find each other.
//!
//! A [`Registry`] holds a factory for each runtime. Initialising it gives [`Runtimes`], from which a plan takes each
//! role's [`Runtime`], with all that it depends on. That is plain data, so an agent needs no registry.

mod built_in;
mod definition;
mod position;
mod registry;
mod view;

use serde::{Deserialize, Serialize};

pub use self::definition::Definition;
pub use self::position::Position;
pub use self::registry::{FactoryError, Listed, Origin, Registry};
pub use self::view::Runtimes;
use crate::job::Env;

/// The runtime of a job that names none. It only sets variables, and so suits any program.
pub const DEFAULT: &str = "torch";
/// Names the path to which a worker appends its metrics.
pub const METRICS_VARIABLE: &str = "RUNYARD_METRICS";
/// Names the file that a worker touches as a sign of progress.
pub const HEARTBEAT_VARIABLE: &str = "RUNYARD_HEARTBEAT";
/// Names the file to which a worker's Python writes its stack when asked.
pub const STACKS_VARIABLE: &str = "RUNYARD_STACKS";
/// The file through which a worker's Python tells of its steps.
pub const PROBE_VARIABLE: &str = "RUNYARD_PROBE";
/// Names the file to which torch's `@record` writes an exception.
pub const ERROR_FILE_VARIABLE: &str = "TORCHELASTIC_ERROR_FILE";

/// What a framework's workers are given.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Runtime {
    /// A value with a placeholder of [`Position`] is filled in for each worker, and replaces the job's. Any other gives
    /// way to the job's.
    #[serde(skip_serializing_if = "Env::is_empty")]
    pub env: Env,
    /// Like those of `env` with a placeholder, whatever their values.
    #[serde(skip_serializing_if = "Env::is_empty")]
    pub fixed: Env,
    /// Set only where neither the job nor the node sets them.
    #[serde(skip_serializing_if = "Env::is_empty")]
    pub defaults: Env,
    /// Defaults for a node with several workers. They may have placeholders.
    #[serde(skip_serializing_if = "Env::is_empty")]
    pub crowded_defaults: Env,
    /// The agent's own variables that workers do not inherit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hidden: Vec<String>,
    /// Variables that each name a file of the worker's own, in the node's scratch folder.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scratch_files: Vec<String>,
    /// For a job that names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Shell lines that run after the site's, and before the job's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub setup: Vec<String>,
    /// The command starts a node's processes itself. It is the node's only worker, and `procs` tells it how many.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub starts_processes: bool,
    #[serde(rename = "meeting", skip_serializing_if = "Option::is_none")]
    pub bootstrap: Option<Bootstrap>,
}

/// What a role's workers settle among themselves in each attempt, before their program starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Bootstrap {
    /// Each picks a port, and learns all others' in TF_CONFIG.
    Tensorflow,
    /// They wait for XGBoost's tracker, and learn its port.
    Tracker,
    /// Each becomes a rank of one Open MPI job.
    Mpi,
    /// The first runs the command. The others start the daemons that its mpirun asks for.
    Mpirun,
}

impl Bootstrap {
    /// The variables that a worker gets from the bootstrap, and what each holds.
    pub fn variables(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Tensorflow => &[("TF_CONFIG", "every worker's address and port, and this one's index")],
            Self::Tracker => &[("DMLC_TRACKER_PORT", "the port of the tracker")],
            Self::Mpi => &[("OMPI_*", "all that mpirun sets"), ("PMIX_*", "all that mpirun sets")],
            Self::Mpirun => &[("RUNYARD_HOSTFILE", "the path of mpirun's default hostfile")],
        }
    }
}

impl Runtime {
    /// A worker's own variables, which replace any of the same name. `declared` are the job's.
    pub fn variables(&self, at: &Position<'_>, declared: &Env) -> Env {
        let crowded =
            self.crowded_defaults.iter().filter(|(name, _)| at.procs > 1 && !declared.contains_key(*name));
        let varying = self.env.iter().chain(crowded).filter(|(_, value)| position::varies(value));
        at.fill(self.fixed.iter().chain(varying))
    }

    /// The variables that join the job's own.
    pub fn constants(&self) -> impl Iterator<Item = (&String, &String)> {
        self.env.iter().filter(|(_, value)| !position::varies(value))
    }

    /// Whether a job's own value for this variable gives way to runyard's.
    pub fn decides(&self, name: &str) -> bool {
        let own = ["RUN_ID", "ROLE", "RANK", "ATTEMPT", "OUTPUT_DIR", "METRICS"];
        name.strip_prefix("RUNYARD_").is_some_and(|name| own.contains(&name))
            || self.all_scratch_files().any(|file| file == name)
            || self.fixed.contains_key(name)
            || self.env.get(name).is_some_and(|value| position::varies(value))
            || self
                .bootstrap
                .is_some_and(|bootstrap| bootstrap.variables().iter().any(|(own, _)| *own == name))
    }

    /// Variables that are set only where the user has not set them, on a node with that many processes.
    pub fn defaults_for(&self, procs: u32) -> Env {
        // Python holds back what it writes to a pipe, and a killed worker would take it to the grave.
        let mut defaults = env([("PYTHONUNBUFFERED", &1)]);
        let crowded = self.crowded_defaults.iter().filter(|(_, value)| procs > 1 && !position::varies(value));
        defaults
            .extend(self.defaults.iter().chain(crowded).map(|(name, value)| (name.clone(), value.clone())));
        defaults
    }

    /// With those that every worker has.
    pub fn all_scratch_files(&self) -> impl Iterator<Item = &str> {
        [HEARTBEAT_VARIABLE, STACKS_VARIABLE].into_iter().chain(self.scratch_files.iter().map(String::as_str))
    }

    /// Puts `upper` on top: where both speak of one variable, it has the last word.
    fn add(&mut self, upper: &Self) {
        let (mine, theirs) = (
            [&mut self.env, &mut self.fixed, &mut self.defaults, &mut self.crowded_defaults],
            [&upper.env, &upper.fixed, &upper.defaults, &upper.crowded_defaults],
        );
        for (variables, added) in mine.into_iter().zip(theirs) {
            theirs.iter().flat_map(|env| env.keys()).for_each(|name| drop(variables.shift_remove(name)));
            variables.extend(added.clone());
        }
        for (names, added) in
            [(&mut self.hidden, &upper.hidden), (&mut self.scratch_files, &upper.scratch_files)]
        {
            names.retain(|name| !added.contains(name));
            names.extend(added.iter().cloned());
        }
        self.setup.extend(upper.setup.iter().cloned());
        self.image = upper.image.clone().or(self.image.take());
        self.starts_processes |= upper.starts_processes;
        self.bootstrap = upper.bootstrap.or(self.bootstrap);
    }
}

pub fn env<const N: usize>(pairs: [(&str, &dyn ToString); N]) -> Env {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_string())).collect()
}
