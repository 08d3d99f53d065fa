//! What a worker is told of the exchange of ports and variables that comes before its program.

use std::net::SocketAddr;

use runyard_core::runtime::{Meeting, Position};
use serde::{Deserialize, Serialize};

pub const BOOTSTRAP_SPEC_VARIABLE: &str = "RUNYARD_MEETING";

/// What the leader tells one worker of its meeting.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BootstrapSpec {
    pub meeting: Meeting,
    pub hub: SocketAddr,
    pub rank: u32,
    pub world_size: u32,
    pub nodes: u32,
    pub is_first_on_node: bool,
    pub procs: u32,
}

impl BootstrapSpec {
    pub fn new(meeting: Meeting, at: &Position<'_>) -> Self {
        let &Position { master: hub, rank, world_size, nodes, procs, local_rank, .. } = at;
        Self { meeting, hub, rank, world_size, nodes, is_first_on_node: local_rank == 0, procs }
    }

    pub fn variable(&self) -> (String, String) {
        (BOOTSTRAP_SPEC_VARIABLE.to_owned(), serde_json::to_string(self).unwrap_or_default())
    }

    pub fn is_for_mpi(&self) -> bool {
        matches!(self.meeting, Meeting::Mpi | Meeting::Mpirun)
    }
}
