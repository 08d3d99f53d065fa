//! The processes above an agent, which clean up after it and start it again.

pub(crate) mod respawner;
pub(crate) mod watchdog;
