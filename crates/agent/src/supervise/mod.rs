//! The processes above an agent, which clean up after it and start it again.

pub(crate) mod file_store;
pub(crate) mod respawner;
mod stall;
mod supervision;
pub(crate) mod watchdog;
