//! The processes above an agent, which clean up after it and start it again.

pub(crate) mod respawner;
mod stall;
pub(crate) mod watchdog;
