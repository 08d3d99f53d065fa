//! Agents that are out of reach and may still have workers.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use crate::Connection;

#[derive(Debug, Clone, Copy)]
pub(super) struct Fence {
    /// Its node, and the connection that it had. None if it served the last leader.
    pub slot: Option<(u32, Connection)>,
    /// By then it has killed its workers.
    pub until: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Fences {
    by_agent: HashMap<u64, Fence>,
    by_time: BTreeSet<(Duration, u64)>,
    nodes: HashSet<u32>,
}

impl Fences {
    pub fn raise(&mut self, agent: u64, fence: Fence) {
        self.lift(agent);
        self.by_agent.insert(agent, fence);
        self.by_time.insert((fence.until, agent));
        self.nodes.extend(fence.slot.map(|(node, _)| node));
    }

    pub fn of(&self, agent: u64) -> Option<&Fence> {
        self.by_agent.get(&agent)
    }

    pub fn lift(&mut self, agent: u64) -> Option<Fence> {
        let fence = self.by_agent.remove(&agent)?;
        self.by_time.remove(&(fence.until, agent));
        fence.slot.inspect(|(node, _)| _ = self.nodes.remove(node));
        Some(fence)
    }

    /// An agent whose time has passed.
    pub fn expired(&self, now: Duration) -> Option<u64> {
        self.by_time.first().filter(|(until, _)| now >= *until).map(|(_, agent)| *agent)
    }

    pub fn surround(&self, node: u32) -> bool {
        self.nodes.contains(&node)
    }

    pub fn is_empty(&self) -> bool {
        self.by_agent.is_empty()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.by_time.first().map(|(until, _)| *until)
    }
}
