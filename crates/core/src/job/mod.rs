//! What the user wants to run. Every front door translates into a [`Job`].

pub(crate) mod command;
mod counts;
mod file;
mod grid;
mod hang_timeout;
mod hydra_sweeps;
mod mount;
mod numa;
mod output;
mod resources;
mod shape;
mod signal;
mod stage;
mod webhook;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::command::{Command, Env};
pub use self::counts::{Batch, KeepEvery, Restarts, Retries, Spares, Status};
pub use self::grid::{Grid, Point, parse_axis};
pub use self::hang_timeout::HangTimeout;
pub use self::mount::Mount;
pub use self::numa::NumaBinding;
pub use self::output::OutputDir;
pub use self::resources::Resources;
pub use self::shape::{Nodes, Procs, RestartScope, Shape};
pub use self::signal::Signal;
pub use self::stage::{Boost, ItemRange, Stage};
pub use self::webhook::Webhook;
use crate::runtime::Definition;
use crate::units::Span;

/// One backend's options, by name.
pub type Options = IndexMap<String, serde_json::Value>;

/// A runyard job. It has `command`, `roles` or `tasks`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a job: keys such as `command` with their values")]
#[non_exhaustive]
pub struct Job {
    /// Starts the run's id. Default: the program's name.
    pub name: Option<String>,
    /// What every worker runs.
    pub command: Option<Command>,
    /// Groups of workers with their own commands and nodes. Their ranks follow this order.
    pub roles: IndexMap<String, Role>,
    /// Stages of tasks, which share the job's nodes.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub tasks: IndexMap<String, Stage>,
    /// Nodes, or a range such as `2:4`, for each role that does not say. Default 1.
    pub nodes: Option<Nodes>,
    /// Idle nodes that take the ranks of a lost one, for each role that does not say. Default 0.
    pub spares: Option<Spares>,
    /// Workers per node, for each role that does not say. Default 1. With `tasks`, the most that a node runs at once.
    pub procs: Option<Procs>,
    /// What each node needs, for each role that does not say.
    #[serde(deserialize_with = "resources::named_or_given")]
    #[schemars(with = "resources::NamedOrGiven")]
    pub resources: Resources,
    /// Keeps each worker to the CPUs near its GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numa_binding: Option<NumaBinding>,
    /// Variables for every worker. Values arrive as typed, and `null` leaves one out.
    #[serde(deserialize_with = "command::variables")]
    #[schemars(with = "IndexMap<String, command::Word>")]
    pub env: Env,
    /// Variables that are passed on from the submitter by the backend's own means, and never written down.
    pub secrets: Vec<String>,
    /// Shell lines that each node runs once before its workers, after the site's. Workers get the variables that they set.
    #[serde(deserialize_with = "command::lines")]
    #[schemars(with = "command::Names")]
    pub setup: Vec<String>,
    /// The container image, for each role that does not say.
    pub image: Option<String>,
    /// Folders of each node's host to show in its container, as `SRC:DST` or `SRC:DST:ro`.
    pub mounts: Vec<Mount>,
    /// Ignored files to add to the code snapshot, as .gitignore patterns.
    pub include: Vec<String>,
    /// Files to leave out of the snapshot that git does not ignore, as .gitignore patterns.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<String>,
    /// Take no snapshot: nodes run in the submitter's folder.
    pub in_place: bool,
    /// A `pyproject.toml`, `uv.lock` or `requirements.txt`. The workers run in a Python environment that is built from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requirements: Option<String>,
    /// A folder, in which each run's output folder is named by its id. `none` says that no file which the run writes need be
    /// kept, so on Kubernetes it needs no claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_dir: Option<OutputDir>,
    /// The login node to submit from, as `ssh` takes it. Default: the site's `login`, else this machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on: Option<String>,
    /// Options by backend, such as `{slurm: {qos: high}}`. Only those of the backend in use are read.
    pub options: IndexMap<String, Options>,
    /// How workers find each other, for each role that does not say. Default `torch`; `runyard runtimes` lists them.
    pub runtime: Option<String>,
    /// Runtimes of this job's own, by name.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub runtimes: IndexMap<String, Definition>,
    /// How many failures the run may recover from. Default 0, or as many as it takes in a run that keeps its state.
    pub restarts: Option<Restarts>,
    /// What a failure restarts, for each role that does not say. Default `job`.
    pub restart_scope: Option<RestartScope>,
    /// Total running time, over all attempts.
    pub time: Option<Span>,
    /// Time between the signal and SIGKILL when workers are stopped. Default 30s.
    pub grace: Option<Span>,
    /// The limit of one allocation. Workers get `signal` one `grace` before it, and the run is requeued.
    pub allocation_time: Option<Span>,
    /// What asks workers for a checkpoint before they are stopped through no fault of theirs. Default TERM.
    pub signal: Option<Signal>,
    /// How long the gang may go without progress. With `auto`, the default, a stall is reported, and ended only on proof of a hang.
    pub hang_timeout: Option<HangTimeout>,
    /// How long the first step or heartbeat may take. Default: five times `hang_timeout`, and at least 1m.
    pub startup_timeout: Option<Span>,
    /// Add nothing to the workers' Python, so that neither its steps nor its stacks are seen.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_probe: bool,
    /// Metrics to take from printed lines: each name with a regular expression whose one group is the value. `step` is the step.
    #[serde(alias = "metric", skip_serializing_if = "IndexMap::is_empty")]
    pub metrics: IndexMap<String, String>,
    /// Python modules to import once on each node, so that workers start without waiting for them. With `auto`, the
    /// default, restarts do not wait for the installed packages that the script begins by importing. `off` imports none.
    #[serde(deserialize_with = "command::one_or_many")]
    #[schemars(with = "command::Names")]
    pub preload: Vec<String>,
    /// Keep the state of a Lightning or Transformers trainer, with no edit to the script.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_state: bool,
    /// Keep the state at every this many steps, whatever it costs. Default: as often as 2% of the time allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_every: Option<KeepEvery>,
    /// How often kept state is written to the output folder. Default 5m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_every: Option<Span>,
    /// Exit statuses that end the run even if it has restarts left.
    pub final_statuses: Vec<Status>,
    /// Runs on each node before each attempt. A node where it fails is left out.
    pub health: Option<Command>,
    /// A webhook that gets JSON when the run ends, restarts or stalls. It is kept as a secret. Default: RUNYARD_NOTIFY.
    #[serde(skip_serializing)]
    pub notify: Option<Webhook>,
    /// For `runyard sweep`: the values to try for each `{NAME}` in commands and variables.
    #[serde(skip_serializing_if = "Grid::is_empty")]
    #[schemars(with = "IndexMap<String, Vec<command::Word>>")]
    pub grid: Grid,
    /// It is a Python Executor's. Its one stage's command is a worker that makes the caller's calls, which are the tasks.
    #[serde(skip)]
    pub takes_calls: bool,
}

/// Workers that run one command and form one process group.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a role: keys such as `command` with their values")]
#[non_exhaustive]
pub struct Role {
    /// What this role's workers run.
    pub command: Option<Command>,
    /// Nodes of this role, or a range such as `2:4`. Roles do not share nodes.
    pub nodes: Option<Nodes>,
    /// Idle nodes that take the ranks of a lost one.
    pub spares: Option<Spares>,
    /// Workers per node.
    pub procs: Option<Procs>,
    /// What each node needs.
    #[serde(deserialize_with = "resources::named_or_given")]
    #[schemars(with = "resources::NamedOrGiven")]
    pub resources: Resources,
    /// Variables, added to the job's.
    #[serde(deserialize_with = "command::variables")]
    #[schemars(with = "IndexMap<String, command::Word>")]
    pub env: Env,
    /// The container image.
    pub image: Option<String>,
    /// How this role's workers find each other.
    pub runtime: Option<String>,
    /// Roles that must have succeeded first or, if they are services, started.
    #[serde(deserialize_with = "command::one_or_many")]
    #[schemars(with = "command::Names")]
    pub after: Vec<String>,
    /// A service is stopped when the other roles have finished.
    pub service: bool,
    /// What is restarted when one of this role's workers fails.
    pub restart_scope: Option<RestartScope>,
}

impl Job {
    /// One worker that runs `program` with `arguments`, with no shell.
    pub fn new(program_and_arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let words = program_and_arguments.into_iter().map(Into::into).collect();
        Self { command: Some(Command::Words(words)), ..Self::default() }
    }

    /// The runtime of each role that names none.
    pub fn runtime_name(&self) -> &str {
        self.runtime.as_deref().unwrap_or(self.default_runtime())
    }

    pub fn default_runtime(&self) -> &'static str {
        if self.tasks.is_empty() { crate::runtime::DEFAULT } else { "plain" }
    }

    /// The JSON Schema of a job file.
    pub fn schema() -> serde_json::Value {
        schemars::schema_for!(Job).to_value()
    }
}
