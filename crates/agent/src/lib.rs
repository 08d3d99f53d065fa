//! runyard's presence on each node.
//!
//! [`gang`] decides, and does no I/O. [`run`] drives it with real sockets, processes and a record.

mod driver;
pub mod gang;
mod guardian;
mod keeper;
mod metrics;
mod network;
pub mod node;
mod postmortem;
pub mod processes;
mod pump;
mod python;
mod setup;
mod spawn;
mod spill;
mod workers;

use std::io;
use std::sync::Arc;

use runyard_core::Plan;
use runyard_core::job::Env;
use runyard_core::secret::Secret;
use runyard_core::state::Store;
use runyard_core::streams::Streams;

pub use crate::guardian::{Guarded, guard, remove_scratch, use_built_in_name_lookups};
pub use runyard_wire::control::Urgency;

pub use crate::network::Listen;

/// How an agent finds its lead.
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
    /// Where output and events go. Without these, or when they fail, the agent's stdout gets a transcript.
    pub streams: Option<Box<dyn Streams + Send>>,
    /// The node's place in the backend's order.
    pub number: Option<u32>,
    pub name: String,
    /// Variables that the backend sets for this node's workers, over the job's.
    pub env: Env,
    /// The run is cancelled when the reader of the agent's stdout goes away.
    pub tethered: bool,
    /// The stdin of a run's only worker.
    pub stdin: Option<std::os::fd::OwnedFd>,
}

impl Config {
    pub fn new(access: Access, secret: Secret) -> Self {
        let name = node::host_name();
        Self {
            access,
            secret,
            streams: None,
            number: None,
            name,
            env: Env::new(),
            tethered: false,
            stdin: None,
        }
    }
}

/// Runs an agent until its run has ended, and returns the run's exit status. Call it on the main thread.
pub fn run(guarded: Guarded, config: Config) -> io::Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let status = runtime.block_on(driver::drive(guarded, config));
    // A name lookup may still be waiting for an answer.
    runtime.shutdown_background();
    status
}
