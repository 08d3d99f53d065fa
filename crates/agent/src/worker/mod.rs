//! Starts and stops a node's workers, and finds out why one ended.

pub(crate) mod launchers;
pub(crate) mod leftovers;
pub(crate) mod postmortem;
pub(crate) mod prestart;
pub(crate) mod slurm_task;
pub(crate) mod spawn;
pub(crate) mod stack_dump;
pub(crate) mod stdin;
pub(crate) mod tether;
pub(crate) mod workers;
