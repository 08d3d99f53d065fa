//! What the agent does around a worker's life, with a file for each hook.

mod bus;
mod copy_on_write;
mod fork_server;
mod health;
pub(crate) mod hook;
mod kept_state;
mod metrics;
mod nfs;
mod numa;
pub(crate) mod python;
mod sessions;
mod setup;
pub(crate) mod snapshot;
mod steps;
mod xid;

use self::hook::{Hook, Node};

/// In the order in which they are called. The health check and the fork server start processes, so they follow every
/// hook that sets variables. The steps are read after all that adds to a worker's metrics.
pub(crate) fn all(node: &Node) -> Vec<Box<dyn Hook>> {
    vec![
        Box::new(setup::Setup::default()),
        Box::new(bus::Bus::offer(node)),
        Box::new(kept_state::KeptState::offer(node)),
        Box::new(python::Package),
        Box::new(metrics::Metrics::default()),
        Box::new(steps::Steps::default()),
        Box::new(xid::Xid::default()),
        Box::new(health::HealthChecker::default()),
        Box::new(fork_server::ForkServer::default()),
        Box::new(numa::Numa),
        Box::new(nfs::Nfs),
        Box::new(sessions::SessionPlaces::new(node)),
    ]
}
