//! What a backend is: the trait, its options, and the staging of the binary and the code.

mod backend;
pub mod batch;
mod error;
mod files;
mod launched;
mod live;
pub mod options;
pub mod output;
mod reporter;
pub mod request;
pub mod staging;
mod stdin;
mod words;

pub use runyard_host::Environment;
pub use runyard_proto::control::Urgency;

pub use crate::backend::{Backend, Capabilities, Description, Health, Images, Nodes, Submitted};
pub use crate::batch::Batches;
pub use crate::error::{Error, Result};
pub use crate::files::{Files, Folders};
pub use crate::launched::Launched;
pub use crate::live::{Intent, Live, Wake, Watch};
pub use crate::reporter::{Quiet, Reporter};
pub use crate::request::Request;
pub use crate::stdin::Stdin;
