//! A team's settings for the cluster that it is on.
//!
//! A [`Team`] file is read into a [`Site`], which turns a job into the job for that cluster. All that they know of the
//! machine comes through [`Machine`].

mod apply;
mod detect;
mod interpolate;
mod paths;
mod python_re;
mod settings;
mod team;
mod tree;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

pub use self::paths::PathMap;
pub use self::team::{Origins, Team};
use crate::job::{Env, Mount, Options, Resources};
use crate::node_timeout::NodeTimeout;
use crate::runtime::Definition;

/// The name of the team and of the cluster that nobody chose.
pub const DEFAULT: &str = "default";
/// Gives workers the run's site, as JSON.
pub const VARIABLE: &str = "RUNYARD_SITE";

/// One cluster's entry in a team file, with its interpolations resolved.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Site {
    pub team: String,
    pub cluster: String,
    /// The team file, on the machine that read it.
    pub file: Option<String>,
    pub backend: Option<String>,
    /// The host through which another machine uses the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login: Option<String>,
    pub runs_dir: Option<String>,
    pub reference_dir: Option<String>,
    /// Slurm's partitions, by the names that jobs use.
    pub partitions: IndexMap<String, String>,
    pub slurm_exclude: Option<String>,
    /// Patterns and replacements, in Python's syntax and in the order that they apply.
    pub dataset_mappers: IndexMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_timeout: Option<NodeTimeout>,
    pub setup: Vec<String>,
    /// Options of the site's backend, and under a backend's name those of that one.
    pub options: Options,
    pub resources: IndexMap<String, Resources>,
    pub image: Option<String>,
    pub mounts: Vec<Mount>,
    pub env: Env,
    pub secrets: Vec<String>,
    /// Those at the top of the file, and then the cluster's own.
    pub runtimes: IndexMap<String, Definition>,
}

/// The site of a machine that has no team file.
impl Default for Site {
    fn default() -> Self {
        Self {
            team: DEFAULT.to_owned(),
            cluster: DEFAULT.to_owned(),
            file: None,
            backend: None,
            login: None,
            runs_dir: None,
            reference_dir: None,
            partitions: IndexMap::new(),
            slurm_exclude: None,
            dataset_mappers: IndexMap::new(),
            node_timeout: None,
            setup: Vec::new(),
            options: Options::new(),
            resources: IndexMap::new(),
            image: None,
            mounts: Vec::new(),
            env: Env::new(),
            secrets: Vec::new(),
            runtimes: IndexMap::new(),
        }
    }
}

/// What a team file may ask about the machine that reads it. The slow questions come only if a rule needs them.
pub trait Machine {
    fn variable(&self, name: &str) -> Option<String>;

    fn host_name(&self) -> String;

    /// The fully qualified host name, which may take a name lookup.
    fn full_host_name(&self) -> String;

    /// As `uname -r` prints it.
    fn kernel_release(&self) -> String;

    fn has_path(&self, path: &str) -> bool;

    fn slurm_cluster(&self) -> Option<String>;
}
