//! What the agent does around a worker's life.

pub(crate) mod copy_on_write;
pub(crate) mod fork_server;
pub(crate) mod health;
pub(crate) mod metrics;
pub(crate) mod python;
pub(crate) mod setup;
