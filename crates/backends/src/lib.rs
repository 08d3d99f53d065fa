//! Backends supply nodes, and start one agent on each. The agent does everything else.

mod backend;
pub mod batch;
mod docker;
mod error;
mod kubernetes;
mod local;
pub mod options;
pub mod output;
mod plugin;
mod registry;
mod request;
mod slurm;
mod stdin;
pub mod travel;

pub use backend::{
    Backend, Capabilities, Description, Folders, Health, Images, Launched, Nodes, Submitted, Wake, Watch,
};
pub use error::{Error, Result};
pub use kubernetes::{fetch_object, files, gate, hosted, pod};
pub use registry::{Entry, Origin, Registry};
pub use request::{Quiet, Reporter, Request};
pub use runyard_agent::Urgency;
pub use slurm::shepherd;
pub use stdin::Stdin;
