//! What a backend is: the trait, its options, and the staging of the binary and the code.

mod backend;
pub mod batch;
mod error;
pub mod options;
pub mod output;
pub mod request;
pub mod staging;
mod stdin;

pub use runyard_proto::control::Urgency;

pub use crate::backend::{
    Backend, Capabilities, Description, Folders, Health, Images, Launched, Nodes, Submitted, Wake, Watch,
};
pub use crate::error::{Error, Result};
pub use crate::request::{Quiet, Reporter, Request};
pub use crate::stdin::Stdin;
