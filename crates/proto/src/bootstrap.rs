//! What a worker is told of the exchange of ports and variables that comes before its program.

use std::net::SocketAddr;

use runyard_core::runtime::{Bootstrap, Position};
use serde::{Deserialize, Serialize};

pub const BOOTSTRAP_SPEC_VARIABLE: &str = "RUNYARD_BOOTSTRAP";

/// What the leader tells one worker of its bootstrap.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BootstrapSpec {
    pub kind: Bootstrap,
    pub server: SocketAddr,
    pub rank: u32,
    pub world_size: u32,
    pub nodes: u32,
    pub is_first_on_node: bool,
    pub procs: u32,
}

impl BootstrapSpec {
    pub fn new(kind: Bootstrap, at: &Position<'_>) -> Self {
        let &Position { master: server, rank, world_size, nodes, procs, local_rank, .. } = at;
        Self { kind, server, rank, world_size, nodes, is_first_on_node: local_rank == 0, procs }
    }

    pub fn variable(&self) -> (String, String) {
        (BOOTSTRAP_SPEC_VARIABLE.to_owned(), serde_json::to_string(self).unwrap_or_default())
    }

    pub fn is_for_mpi(&self) -> bool {
        matches!(self.kind, Bootstrap::Mpi | Bootstrap::Mpirun)
    }
}
