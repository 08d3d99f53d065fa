//! Which agent holds each of the plan's nodes.

use std::collections::HashMap;
use std::time::Duration;

use runyard_wire::control::Join;

use super::timing::SILENCE;
use super::{Connection, OWN};

#[derive(Debug)]
enum Seat {
    Empty,
    /// Held under the last lead. Until its agent joins or has had time to fence itself, it may have workers.
    Awaited {
        since: Duration,
    },
    Taken(Box<Occupant>),
}

#[derive(Debug)]
struct Occupant {
    connection: Connection,
    join: Join,
    heard: Duration,
    /// A time at which this agent is known to have still followed this lead.
    backed: Option<Duration>,
}

#[derive(Debug)]
pub(super) struct Seats {
    seats: Vec<Seat>,
    by_connection: HashMap<Connection, u32>,
    awaited: usize,
}

impl Seats {
    pub fn new(nodes: u32) -> Self {
        Self { seats: (0..nodes).map(|_| Seat::Empty).collect(), by_connection: HashMap::new(), awaited: 0 }
    }

    pub fn await_all_but(&mut self, lost: u32, since: Duration) {
        for (_, seat) in (0..).zip(&mut self.seats).filter(|(node, _)| *node != lost) {
            *seat = Seat::Awaited { since };
            self.awaited += 1;
        }
    }

    /// The node that a joining agent stands for.
    pub fn place_for(&self, join: &Join) -> Result<u32, String> {
        let nodes = self.seats.len();
        match join.node.number {
            Some(node) if (node as usize) < nodes => Ok(node),
            Some(node) => Err(format!("there is no node {node} in a run of {nodes} node(s)")),
            None => self
                .missing()
                .next()
                .ok_or_else(|| format!("all {nodes} node(s) of the run have joined already")),
        }
    }

    pub fn take(&mut self, node: u32, connection: Connection, join: Join, now: Duration) {
        self.vacate(node);
        self.seats[node as usize] =
            Seat::Taken(Box::new(Occupant { connection, join, heard: now, backed: None }));
        self.by_connection.insert(connection, node);
    }

    /// Returns the connection and name of the agent that was there.
    pub fn vacate(&mut self, node: u32) -> Option<(Connection, String)> {
        match std::mem::replace(&mut self.seats[node as usize], Seat::Empty) {
            Seat::Taken(occupant) => {
                self.by_connection.remove(&occupant.connection);
                return Some((occupant.connection, occupant.join.node.name));
            }
            Seat::Awaited { .. } => self.awaited -= 1,
            Seat::Empty => {}
        }
        None
    }

    pub fn hear(&mut self, node: u32, now: Duration, backed: Option<Duration>) {
        if let Seat::Taken(occupant) = &mut self.seats[node as usize] {
            (occupant.heard, occupant.backed) = (now, occupant.backed.max(backed));
        }
    }

    pub fn node_of(&self, connection: Connection) -> Option<u32> {
        self.by_connection.get(&connection).copied()
    }

    pub fn connection_of(&self, node: u32) -> Option<Connection> {
        self.occupant(node).map(|occupant| occupant.connection)
    }

    fn occupant(&self, node: u32) -> Option<&Occupant> {
        match &self.seats[node as usize] {
            Seat::Taken(occupant) => Some(occupant),
            _ => None,
        }
    }

    fn nodes(&self) -> std::ops::Range<u32> {
        0..self.seats.len() as u32
    }

    pub fn connections(&self) -> impl Iterator<Item = Connection> {
        self.nodes().filter_map(|node| self.connection_of(node))
    }

    pub fn missing(&self) -> impl Iterator<Item = u32> {
        self.nodes().filter(|node| self.occupant(*node).is_none())
    }

    pub fn is_whole(&self) -> bool {
        self.by_connection.len() == self.seats.len()
    }

    pub fn awaits_any(&self) -> bool {
        self.awaited > 0
    }

    pub fn silent(&self, now: Duration) -> Vec<u32> {
        let is_silent = |node: &u32| match &self.seats[*node as usize] {
            Seat::Taken(occupant) => now >= occupant.heard + SILENCE,
            Seat::Awaited { since } => now >= *since + SILENCE,
            Seat::Empty => false,
        };
        self.nodes().filter(is_silent).collect()
    }

    /// The latest time at which every node followed this lead, so that none was about to take the lease.
    pub fn backed_by_all(&self, now: Duration) -> Option<Duration> {
        let backed = |node| {
            self.occupant(node)
                .and_then(|agent| if agent.connection == OWN { Some(now) } else { agent.backed })
        };
        self.nodes().map(backed).min().flatten()
    }

    /// Every agent's greeting in node order, with the lead at an address where another has reached it.
    pub fn joins(&self) -> Vec<Join> {
        let occupants = || self.nodes().filter_map(|node| self.occupant(node));
        let reached =
            occupants().map(|occupant| occupant.join.lead_address).find(|address| !address.is_loopback());
        let join = |occupant: &Occupant| match (occupant.connection, reached) {
            (OWN, Some(address)) => Join { address, ..occupant.join.clone() },
            _ => occupant.join.clone(),
        };
        occupants().map(join).collect()
    }
}
