//! Which agent holds each of the plan's nodes.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use runyard_core::Plan;
use runyard_proto::control::Join;

use crate::timing::Timing;
use crate::{Connection, OWN};

#[derive(Debug)]
pub(super) struct NodeEntry {
    pub connection: Connection,
    pub join: Join,
    pub heard: Duration,
    /// Unless it is heard again, its workers are dead by then.
    pub lost_at: Duration,
    /// A time at which this agent is known to have still followed this leader.
    pub backed: Option<Duration>,
    /// Its backend is taking the node away.
    is_leaving: bool,
}

#[derive(Debug)]
pub(super) struct Membership {
    membership: Vec<Option<Box<NodeEntry>>>,
    by_connection: HashMap<Connection, u32>,
    role_of_node: Vec<usize>,
    /// For each role, the nodes that have joined and are not leaving.
    present: Vec<u32>,
    /// An address at which another agent has reached the leader.
    reached: Option<IpAddr>,
    /// How long an agent that is heard from now on may then be silent.
    pub silence: Duration,
    /// Nodes that were given up under the quick times would have been waited for until then.
    pub expected_back_by: Duration,
}

impl Membership {
    pub fn new(plan: &Plan) -> Self {
        let roles = plan.node_ranges().enumerate().flat_map(|(role, (_, nodes))| nodes.map(move |_| role));
        Self {
            membership: (0..plan.nodes()).map(|_| None).collect(),
            by_connection: HashMap::new(),
            role_of_node: roles.collect(),
            present: vec![0; plan.roles.len()],
            reached: None,
            silence: Timing::of(plan).silence,
            expected_back_by: Duration::ZERO,
        }
    }

    /// The node that a joining agent stands for.
    pub fn place_for(&self, join: &Join) -> Result<u32, String> {
        let nodes = self.membership.len();
        let is_theirs =
            |node: &u32| self.entry(*node).is_some_and(|entry| entry.join.node.agent == join.node.agent);
        match join.node.number {
            Some(node) if (node as usize) < nodes => Ok(node),
            Some(node) => Err(format!("there is no node {node} in a run of {nodes} node(s)")),
            None => (self.nodes().find(is_theirs).or_else(|| self.missing().next()))
                .ok_or_else(|| format!("all {nodes} node(s) of the run have joined already")),
        }
    }

    pub fn take(&mut self, node: u32, connection: Connection, join: Join, now: Duration) {
        self.vacate(node);
        self.reached = self.reached.or(Some(join.leader_address).filter(|address| !address.is_loopback()));
        self.membership[node as usize] = Some(Box::new(NodeEntry {
            connection,
            join,
            heard: now,
            lost_at: now + self.silence,
            backed: None,
            is_leaving: false,
        }));
        self.by_connection.insert(connection, node);
        self.present[self.role_of_node[node as usize]] += 1;
    }

    /// Returns whether that is news.
    pub fn mark_leaving(&mut self, node: u32) -> bool {
        let is_news = self.membership[node as usize]
            .as_mut()
            .is_some_and(|entry| !std::mem::replace(&mut entry.is_leaving, true));
        self.present[self.role_of_node[node as usize]] -= u32::from(is_news);
        is_news
    }

    pub fn vacate(&mut self, node: u32) -> Option<Box<NodeEntry>> {
        self.mark_leaving(node);
        let entry = self.membership[node as usize].take()?;
        self.by_connection.remove(&entry.connection);
        Some(entry)
    }

    pub fn hear(&mut self, node: u32, now: Duration, backed: Option<Duration>) {
        if let Some(entry) = &mut self.membership[node as usize] {
            (entry.heard, entry.backed) = (now, entry.backed.max(backed));
            entry.lost_at = entry.lost_at.max(now + self.silence);
        }
    }

    pub fn node_of(&self, connection: Connection) -> Option<u32> {
        self.by_connection.get(&connection).copied()
    }

    pub fn role_of(&self, node: u32) -> usize {
        self.role_of_node[node as usize]
    }

    pub fn entry(&self, node: u32) -> Option<&NodeEntry> {
        self.membership[node as usize].as_deref()
    }

    pub fn nodes(&self) -> std::ops::Range<u32> {
        0..self.membership.len() as u32
    }

    pub fn entries(&self) -> impl Iterator<Item = (u32, &NodeEntry)> {
        self.nodes().filter_map(|node| Some((node, self.entry(node)?)))
    }

    pub fn connections(&self) -> impl Iterator<Item = Connection> {
        self.entries().map(|(_, entry)| entry.connection)
    }

    pub fn missing(&self) -> impl Iterator<Item = u32> {
        self.nodes().filter(|node| self.entry(*node).is_none())
    }

    pub fn is_present(&self, node: u32) -> bool {
        self.entry(node).is_some_and(|entry| !entry.is_leaving)
    }

    pub fn present(&self, role: usize) -> u32 {
        self.present[role]
    }

    pub fn is_whole(&self) -> bool {
        self.present.iter().sum::<u32>() as usize == self.membership.len()
    }

    /// The nodes that have been silent for at least `time`.
    pub fn silent(&self, now: Duration, time: Duration) -> impl Iterator<Item = u32> {
        self.entries().filter(move |(_, entry)| now >= entry.heard + time).map(|(node, _)| node)
    }

    /// The latest time at which each of these nodes followed this leader, so that none was about to take the lease.
    pub fn backed_by(&self, nodes: impl Iterator<Item = u32>, now: Duration) -> Option<Duration> {
        let backed = |node| {
            self.entry(node).and_then(|agent| if agent.connection == OWN { Some(now) } else { agent.backed })
        };
        nodes.map(backed).min().flatten()
    }

    /// An agent's greeting. The leader's own has an address at which another has reached it.
    pub fn join(&self, node: u32) -> Option<Join> {
        let entry = self.entry(node)?;
        let reached = self.reached.filter(|_| entry.connection == OWN);
        let address = entry.join.node.address.or(reached).unwrap_or(entry.join.address);
        Some(Join { address, ..entry.join.clone() })
    }
}
