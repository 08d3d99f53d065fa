//! The hidden commands, which runyard starts itself.

pub(super) mod agent;
pub(super) mod executor;
pub(super) mod files;
pub(super) mod meet;
pub(super) mod relay;
pub(super) mod remote;
pub(super) mod requeue;
pub(super) mod runner;
pub(super) mod throttle;
