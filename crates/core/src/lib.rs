//! What a run is: the [`Job`] that a user writes, the [`Plan`] made from it, and the record that it leaves.
//!
//! This crate opens no connection and starts no process.

mod advice;
pub mod cause;
mod check;
pub mod checkpoints;
mod diagnostics;
pub mod event;
pub mod invalid;
pub mod items;
pub mod job;
pub mod kept_state;
pub mod limits;
pub mod links;
pub mod node_timeout;
pub mod paths;
mod pattern;
pub mod plan;
pub mod printed_metrics;
pub mod runtime;
pub mod secret;
pub mod shell;
pub mod site;
pub mod stacks;
pub mod state;
pub mod steps;
pub mod streams;
pub mod sync;
pub mod task_counts;
pub mod task_log;
pub mod template;
pub mod terminal;
pub mod transcript;
pub mod units;
pub mod usage;
pub mod yaml;

pub use invalid::{At, Invalid};
pub use job::Job;
pub use plan::Plan;
pub use site::Site;
