//! Which agent holds each of the plan's nodes.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use runyard_core::Plan;
use runyard_proto::control::Join;

use crate::{Connection, OWN};

#[derive(Debug)]
pub(super) struct Occupant {
    pub connection: Connection,
    pub join: Join,
    pub heard: Duration,
    /// A time at which this agent is known to have still followed this lead.
    backed: Option<Duration>,
    /// Its backend is taking the node away.
    is_leaving: bool,
}

#[derive(Debug)]
pub(super) struct Seats {
    seats: Vec<Option<Box<Occupant>>>,
    by_connection: HashMap<Connection, u32>,
    role_of_node: Vec<usize>,
    /// For each role, the nodes that have joined and are not leaving.
    present: Vec<u32>,
    /// An address at which another agent has reached the lead.
    reached: Option<IpAddr>,
}

impl Seats {
    pub fn new(plan: &Plan) -> Self {
        let roles = plan.node_ranges().enumerate().flat_map(|(role, (_, nodes))| nodes.map(move |_| role));
        Self {
            seats: (0..plan.nodes()).map(|_| None).collect(),
            by_connection: HashMap::new(),
            role_of_node: roles.collect(),
            present: vec![0; plan.roles.len()],
            reached: None,
        }
    }

    /// The node that a joining agent stands for.
    pub fn place_for(&self, join: &Join) -> Result<u32, String> {
        let nodes = self.seats.len();
        let is_theirs =
            |node: &u32| self.occupant(*node).is_some_and(|seated| seated.join.node.agent == join.node.agent);
        match join.node.number {
            Some(node) if (node as usize) < nodes => Ok(node),
            Some(node) => Err(format!("there is no node {node} in a run of {nodes} node(s)")),
            None => (self.nodes().find(is_theirs).or_else(|| self.missing().next()))
                .ok_or_else(|| format!("all {nodes} node(s) of the run have joined already")),
        }
    }

    pub fn take(&mut self, node: u32, connection: Connection, join: Join, now: Duration) {
        self.vacate(node);
        self.reached = self.reached.or(Some(join.lead_address).filter(|address| !address.is_loopback()));
        self.seats[node as usize] =
            Some(Box::new(Occupant { connection, join, heard: now, backed: None, is_leaving: false }));
        self.by_connection.insert(connection, node);
        self.present[self.role_of_node[node as usize]] += 1;
    }

    /// Returns whether that is news.
    pub fn mark_leaving(&mut self, node: u32) -> bool {
        let is_news = self.seats[node as usize]
            .as_mut()
            .is_some_and(|occupant| !std::mem::replace(&mut occupant.is_leaving, true));
        self.present[self.role_of_node[node as usize]] -= u32::from(is_news);
        is_news
    }

    pub fn vacate(&mut self, node: u32) -> Option<Box<Occupant>> {
        self.mark_leaving(node);
        let occupant = self.seats[node as usize].take()?;
        self.by_connection.remove(&occupant.connection);
        Some(occupant)
    }

    pub fn hear(&mut self, node: u32, now: Duration, backed: Option<Duration>) {
        if let Some(occupant) = &mut self.seats[node as usize] {
            (occupant.heard, occupant.backed) = (now, occupant.backed.max(backed));
        }
    }

    pub fn node_of(&self, connection: Connection) -> Option<u32> {
        self.by_connection.get(&connection).copied()
    }

    pub fn role_of(&self, node: u32) -> usize {
        self.role_of_node[node as usize]
    }

    pub fn occupant(&self, node: u32) -> Option<&Occupant> {
        self.seats[node as usize].as_deref()
    }

    fn nodes(&self) -> std::ops::Range<u32> {
        0..self.seats.len() as u32
    }

    pub fn occupants(&self) -> impl Iterator<Item = (u32, &Occupant)> {
        self.nodes().filter_map(|node| Some((node, self.occupant(node)?)))
    }

    pub fn connections(&self) -> impl Iterator<Item = Connection> {
        self.occupants().map(|(_, occupant)| occupant.connection)
    }

    pub fn missing(&self) -> impl Iterator<Item = u32> {
        self.nodes().filter(|node| self.occupant(*node).is_none())
    }

    pub fn is_present(&self, node: u32) -> bool {
        self.occupant(node).is_some_and(|occupant| !occupant.is_leaving)
    }

    pub fn present(&self, role: usize) -> u32 {
        self.present[role]
    }

    pub fn is_whole(&self) -> bool {
        self.present.iter().sum::<u32>() as usize == self.seats.len()
    }

    /// The nodes that have been silent for at least `time`.
    pub fn silent(&self, now: Duration, time: Duration) -> impl Iterator<Item = u32> {
        self.occupants().filter(move |(_, occupant)| now >= occupant.heard + time).map(|(node, _)| node)
    }

    /// The latest time at which every node followed this lead, so that none was about to take the lease.
    pub fn backed_by_all(&self, now: Duration) -> Option<Duration> {
        let backed = |node| {
            self.occupant(node)
                .and_then(|agent| if agent.connection == OWN { Some(now) } else { agent.backed })
        };
        self.nodes().map(backed).min().flatten()
    }

    /// An agent's greeting. The lead's own has an address at which another has reached it.
    pub fn join(&self, node: u32) -> Option<Join> {
        let occupant = self.occupant(node)?;
        let reached = self.reached.filter(|_| occupant.connection == OWN);
        let address = occupant.join.node.address.or(reached).unwrap_or(occupant.join.address);
        Some(Join { address, ..occupant.join.clone() })
    }
}
