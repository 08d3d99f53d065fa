//! Backends supply nodes, and start one agent on each. The agent does everything else.

mod docker;
mod local;
mod plugin;
mod registry;
mod slurm;

pub use registry::{BackendEntry, Origin, Registry};
pub use slurm::requeue;
