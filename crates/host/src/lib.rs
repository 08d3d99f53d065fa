//! What this machine has.

pub mod binary;
mod environment;
pub mod gpus;
pub mod listener;
pub mod memory;
pub mod numa;
pub mod ports;
pub mod processes;
pub mod program;
pub mod scratch;
pub mod streams;
pub mod terminal;

use runyard_core::job::Env;

pub use self::environment::Environment;

pub fn host_name() -> String {
    nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}

/// The CPUs that this process may use, given its affinity and its cgroup's quota.
pub fn cpus() -> u32 {
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32)
}

/// A variable as a worker will see it: from the first of `layers` that has it, else inherited.
pub fn variable(layers: &[&Env], name: &str) -> Option<String> {
    layers.iter().find_map(|env| env.get(name).cloned()).or_else(|| std::env::var(name).ok())
}
