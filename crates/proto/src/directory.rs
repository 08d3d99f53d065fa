//! What the leader tells the nodes that use the bus: which workers the run has, and where the other nodes listen.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Directory {
    pub run: String,
    /// All that the run may ever have, spares included.
    pub nodes: u32,
    pub roles: Vec<RoleEntry>,
    /// Of the nodes on which a worker has connected.
    pub endpoints: Vec<Endpoint>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RoleEntry {
    pub name: String,
    /// It runs, or will without waiting for another role to finish.
    pub is_due: bool,
    pub first_rank: u32,
    /// Empty until the role is first given nodes.
    pub workers: Vec<RankState>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RankState {
    /// In this attempt.
    Running(u32),
    /// Its next attempt has at least this number.
    Coming(u32),
    Succeeded,
}

/// How to reach one node's hub.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub hub: u64,
    /// The path is for nodes on the same host. None if the hub is reached through Redis.
    pub sockets: Option<(SocketAddr, PathBuf)>,
}

impl Directory {
    pub fn find(&self, rank: u32) -> Option<(&RoleEntry, RankState)> {
        (self.roles.iter())
            .find_map(|role| Some((role, *role.workers.get(rank.checked_sub(role.first_rank)? as usize)?)))
    }
}
