//! What a backend is: the trait, its options, and the staging of the binary and the code.

mod backend;
pub mod batch;
mod error;
mod files;
mod live;
pub mod options;
pub mod output;
pub mod request;
pub mod staging;
mod stdin;

pub use runyard_host::Environment;
pub use runyard_proto::control::Urgency;

pub use crate::backend::{Backend, Capabilities, Description, Health, Images, Launched, Nodes, Submitted};
pub use crate::batch::Batches;
pub use crate::error::{Error, Result};
pub use crate::files::{Files, Folders};
pub use crate::live::{Intent, Live, Wake, Watch};
pub use crate::request::{Quiet, Reporter, Request};
pub use crate::stdin::Stdin;
