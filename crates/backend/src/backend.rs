//! The interface that every backend has.

use std::io::PipeReader;
use std::time::Duration;

use runyard_core::Site;
use runyard_core::job::Options;
use runyard_core::plan::Placement;
use runyard_core::state::Outcome;
use runyard_proto::control::Urgency;
use serde::{Deserialize, Serialize};

use crate::batch::{Batches, Queue};
use crate::files::{Files, SharedFolder};
use crate::live::{Live, RecordOnly, Watch};
use crate::options::OptionSpec;
use crate::{Error, Launched, Request, Result};

/// Supplies nodes. Building one must touch nothing: a dry run needs no cluster.
///
/// Every method but `submit` may be called by another process on another day, with the record alone to go by.
pub trait Backend: Send + Sync {
    fn describe(&self) -> Result<Description>;

    /// Options that follow from the site's other keys. The site's own `options`, the job's and the flags win over them.
    fn site_defaults(&self, _site: &Site) -> Options {
        Options::new()
    }

    /// Changes options that have been resolved, where the site has names of its own for their values.
    fn apply_site(&self, _site: &Site, _options: &mut Options) {}

    /// Whether it can be used here, for `runyard doctor`.
    fn probe(&self, options: &Options) -> Health;

    /// Changes where nodes see the code and the output folder, if not where the client does.
    fn place(&self, _run_id: &str, _options: &Options, _placement: &mut Placement) {}

    /// Tells the cluster that these options lead to from any other, without asking it. None if there is only one.
    fn cluster(&self, _options: &Options) -> Result<Option<String>> {
        Ok(None)
    }

    /// What `submit` would send, in the backend's own form and with no secret. Refuses what cannot be run.
    fn render(&self, request: &Request<'_>) -> Result<String>;

    /// Asks for nodes. It refuses all that `render` does, and on an error leaves nothing behind.
    fn submit(&self, request: &Request<'_>) -> Result<Submitted>;

    fn queue(&self, _options: &Options) -> Queue {
        Queue::None
    }

    /// Whether its agents are plain processes of this machine. A run in the foreground is then cancelled when its terminal
    /// closes, and the backend's id of a run is the process id of its first agent.
    fn is_local(&self) -> bool {
        false
    }

    /// Says where each run's nodes stand, asking the cluster once for all. It changes nothing, there or in a record.
    fn observe(&self, runs: &[&Launched]) -> Vec<Result<Nodes>>;

    /// Like [`Self::observe`], and acts on what it finds: it may start a node again, or stop those that wait in vain.
    /// Without a shared folder, it also copies each run's state into its record.
    fn reconcile(&self, runs: &[&Launched]) -> Vec<Result<Nodes>> {
        self.observe(runs)
    }

    /// Gives up nodes that are still awaited, and tells the agents to stop: by SIGTERM, or SIGQUIT if urgent.
    /// SIGURG instead makes the leader look in the store at once, where the client has put the request.
    fn cancel(&self, run: &Launched, urgency: Urgency) -> Result<()>;

    /// Whether `release` may have work to do for a run whose nodes are [`Nodes::Gone`].
    fn needs_cleanup(&self) -> bool {
        true
    }

    /// Removes what is left of a run that has ended, once its logs are in the record. May be called again.
    fn release(&self, run: &Launched) -> Result<()>;

    /// A backend whose nodes share no folder with the client has its own.
    fn files(&self) -> &dyn Files {
        &SharedFolder
    }

    /// A backend that can reach a run's nodes, or hear of their changes, has its own.
    fn live(&self) -> &dyn Live {
        &RecordOnly
    }

    /// With None, a sweep's runs are submitted and cancelled one by one.
    fn batches(&self) -> Option<&dyn Batches> {
        None
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    /// One line for `runyard backends`.
    pub summary: String,
    #[serde(default)]
    pub capabilities: Capabilities,
    #[serde(default)]
    pub options: Vec<OptionSpec>,
    /// The least time between two calls of `observe` while a run is followed, unless `watch` wakes it.
    #[serde(default = "default_poll_seconds")]
    pub poll_seconds: u32,
}

fn default_poll_seconds() -> u32 {
    5
}

impl Description {
    pub fn new(summary: &str, capabilities: Capabilities, options: Vec<OptionSpec>) -> Self {
        Self { summary: summary.to_owned(), capabilities, options, poll_seconds: default_poll_seconds() }
    }

    pub fn poll_interval(&self) -> Duration {
        Duration::from_secs(self.poll_seconds.max(1).into())
    }
}

/// A job that needs more than this is refused before anything starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Capabilities {
    pub images: Images,
    /// The binary and a snapshot of the code travel to the nodes.
    pub remote: bool,
    /// Nodes see the record, and the submitter's folder, at the paths that the client does.
    pub shared_folder: bool,
}

impl Capabilities {
    /// For nodes that get the binary and the code, and see the record.
    pub fn remote(images: Images) -> Self {
        Self { images, ..Self::default() }
    }
}

impl Default for Capabilities {
    fn default() -> Self {
        Self { images: Images::Never, remote: true, shared_folder: true }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Images {
    Never,
    Optional,
    Required,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Health {
    pub usable: bool,
    /// What was found.
    pub detail: String,
    /// What to do, if it is not usable.
    #[serde(default)]
    pub help: Option<String>,
}

impl Health {
    pub fn usable(detail: impl Into<String>) -> Self {
        Self { usable: true, detail: detail.into(), help: None }
    }

    pub fn unusable(detail: impl Into<String>, help: impl Into<String>) -> Self {
        Self { usable: false, detail: detail.into(), help: Some(help.into()) }
    }
}

impl From<Error> for Health {
    fn from(error: Error) -> Self {
        match error {
            Error::Backend { message, help } => Self { usable: false, detail: message, help },
            other => Self { usable: false, detail: other.to_string(), help: None },
        }
    }
}

#[non_exhaustive]
pub struct Submitted {
    pub backend_id: String,
    /// Kept in the record, and given back in [`Launched`]. It must hold no secret.
    pub handle: serde_json::Value,
    /// Agents' stdout, for a client in the foreground. Closing these cancels the run.
    pub tethers: Vec<PipeReader>,
    /// Kept while the client follows the run, such as a thread that carries stdin.
    pub attachment: Option<Watch>,
}

impl Submitted {
    pub fn new(backend_id: impl Into<String>, handle: &impl Serialize) -> Self {
        let handle = serde_json::to_value(handle).unwrap_or_default();
        Self { backend_id: backend_id.into(), handle, tethers: Vec::new(), attachment: None }
    }
}

/// Where a run's nodes stand.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Nodes {
    /// Not all have started, for this reason in the backend's own words.
    Pending(Option<String>),
    /// An agent may still be running.
    Alive,
    /// No agent runs or will run. The outcome is what the backend knows beyond the record, such as an eviction or
    /// an image that cannot be pulled. It is used only where the record has no end, or one that blames no worker.
    Gone(Option<Outcome>),
}
