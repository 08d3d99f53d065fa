//! The `runyard` binary, used as people use it.

mod agents;
mod bad_input;
mod cgroup;
mod commands;
mod conformance;
mod console;
mod docker;
mod environment;
mod harness;
mod kubernetes;
mod networks;
mod plugins;
mod processes;
mod recovery;
mod setup;
mod sites;
mod slurm;
mod slurm_sweeps;
mod snapshot;
mod ssh;
mod sweeps;
mod terminal;
mod torch;
