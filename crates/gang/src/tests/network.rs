//! Connections between the world's agents. As in TCP, a cut delays messages and loses none.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::world::{Happening, World};
use crate::{Connection, DialError, Disconnect, Input, Route};

pub struct Link {
    pub member: usize,
    pub leader: usize,
    /// When its last message arrives.
    last: Duration,
    held: Vec<Happening>,
}

pub fn address(agent: usize) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, agent as u16).into()
}

impl World {
    fn is_cut(&self, one: usize, other: usize) -> bool {
        self.agents[one].side != self.agents[other].side
    }

    pub(super) fn send(&mut self, connection: Connection, message: impl FnOnce(&Link) -> Happening) {
        let Some(link) = self.links.get(&connection) else { return };
        let (message, is_cut, arrival) =
            (message(link), self.is_cut(link.member, link.leader), self.latency());
        let link = self.links.get_mut(&connection).unwrap();
        if is_cut {
            return link.held.push(message);
        }
        link.last = link.last.max(arrival);
        let arrival = link.last;
        self.at(arrival, message);
    }

    pub(super) fn close(&mut self, connection: Connection) {
        self.send(connection, |link| {
            Happening::Input(link.leader, Input::Closed(connection, Disconnect::Clean))
        });
        self.send(connection, |link| {
            Happening::ToMember(link.member, connection, Input::LeaderClosed(Disconnect::Clean))
        });
        if self.links.get(&connection).is_some_and(|link| link.held.is_empty()) {
            self.links.remove(&connection);
        }
    }

    pub(super) fn heal(&mut self, side: u64) {
        for agent in self.agents.iter_mut().filter(|agent| agent.side == side) {
            (agent.side, agent.has_store) = (0, true);
        }
        let held =
            self.links.iter_mut().map(|(connection, link)| (*connection, std::mem::take(&mut link.held)));
        for (connection, messages) in held.collect::<Vec<_>>() {
            messages.into_iter().for_each(|message| self.send(connection, |_| message));
        }
    }

    pub(super) fn dial(&mut self, agent: usize, target: &str, limit: Option<Duration>) {
        let leader = target.parse::<SocketAddr>().unwrap().port() as usize;
        let is_cut = self.is_cut(agent, leader);
        // Some firewalls refuse.
        let refused = !is_cut || self.agents[agent].side.max(self.agents[leader].side).is_multiple_of(4);
        let dialled = if is_cut || self.agents[leader].gang.is_none() {
            Err(DialError { refused, wrong_secret: false, message: "no answer".into() })
        } else {
            let connection = self.sequence();
            self.links.insert(connection, Link { member: agent, leader, last: self.time, held: Vec::new() });
            self.agents[agent].leader = Some(connection);
            Ok(Route {
                target: target.to_owned(),
                address: address(agent).ip(),
                leader_address: address(leader).ip(),
            })
        };
        let time =
            self.time + if refused { Duration::ZERO } else { limit.unwrap_or(Duration::from_secs(10)) };
        self.at(time, Happening::Input(agent, Input::Dialled(dialled)));
    }
}
