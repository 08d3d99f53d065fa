//! runyard's presence on each node.
//!
//! [`runyard_gang`] decides, and does no I/O. [`run`] drives it with real sockets, processes and a record.

pub mod bootstrap;
mod clock;
mod driver;
mod folders;
mod hooks;
mod kept_state;
mod network;
mod nfs;
pub mod objects;
mod output;
mod pipe;
mod sender;
mod sessions;
mod store_client;
mod supervise;
pub mod tasks;
mod telemetry;
mod worker;

use std::io;
use std::sync::Arc;

use runyard_core::Plan;
use runyard_core::job::{Env, Webhook};
use runyard_core::secret::Secret;
use runyard_core::state::Store;
use runyard_core::streams::Streams;
use runyard_core::terminal::Terminals;
use runyard_proto::control::CommandOverride;
use runyard_record::Record;

pub use crate::network::Listen;
pub use crate::supervise::watchdog::{Guarded, guard, guard_and_replace, use_built_in_name_lookups};
pub use crate::worker::stdin::AgentStdin;
pub use runyard_gang::Replacement;

/// How an agent finds its leader.
pub enum Access {
    /// Through the run's store, from which it may also take the lead.
    Store { store: Box<dyn Store>, plan: Arc<Plan>, launch: u32, listen: Listen },
    /// At a `HOST:PORT`. Such an agent never leads.
    Endpoint(String),
}

#[non_exhaustive]
pub struct Config {
    pub access: Access,
    pub secret: Secret,
    /// What this agent tells of restarts, stalls and the end, while it leads.
    pub webhook: Option<Webhook>,
    /// Where output and events go, with a name for this agent's files that is new to it.
    pub record: Option<(Record, String)>,
    /// Where they go without a record. With neither, the agent's stdout gets a transcript.
    pub streams: Option<Box<dyn Streams + Send>>,
    /// The node's place in the backend's order.
    pub number: Option<u32>,
    pub name: String,
    /// Variables that the backend sets for this node's workers, over the job's.
    pub env: Env,
    /// When the reader of the agent's stdout goes away, that is like a SIGTERM.
    pub tethered: bool,
    /// What the backend does when agents leave. Unless that is nothing, SIGTERM means preemption and not a cancel.
    pub replacement: Replacement,
    /// The stdin of a run's only worker.
    pub stdin: Option<AgentStdin>,
    /// The client's. Workers get one of that size in place of a pipe.
    pub terminals: Terminals,
    /// Slurm's name for the node, if this agent is a task of the run's own step.
    pub slurm_name: Option<String>,
    /// Where a leader keeps the journal of tasks. Every node that may lead must see that folder.
    pub tasks_dir: Option<std::path::PathBuf>,
    /// Where others reach this node's workers, if not where they reach the agent.
    pub address: Option<std::net::IpAddr>,
    pub command_override: Option<Box<CommandOverride>>,
}

impl Config {
    pub fn new(access: Access, secret: Secret) -> Self {
        let name = runyard_host::host_name();
        Self {
            access,
            secret,
            webhook: None,
            record: None,
            streams: None,
            number: None,
            name,
            env: Env::new(),
            tethered: false,
            replacement: Replacement::None,
            stdin: None,
            terminals: [None; 2],
            slurm_name: None,
            tasks_dir: None,
            address: None,
            command_override: None,
        }
    }
}

/// Runs an agent until its run has ended, and returns the run's exit status. Call it on the main thread.
pub fn run(guarded: Guarded, mut config: Config) -> io::Result<u8> {
    if let Access::Store { plan, .. } = &config.access {
        hooks::snapshot::start(&plan.placement, config.record.as_ref(), &mut config.env)?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let status = runtime.block_on(driver::drive(guarded, config));
    // A name lookup may still be waiting for an answer.
    runtime.shutdown_background();
    hooks::snapshot::finish();
    status
}
