//! Workers that join and leave, and which of them are peers.

use runyard_proto::directory::RankState;

use super::{AttachPeer, BusMember, Hub, LocalMember, Marks};
use crate::MemberId;
use crate::peer_messages::{MemberInfo, PeerMessage};
use crate::requests::{Attachment, WorkerHello, WorkerNotice};

impl Hub {
    /// Whether the directory is as new as this worker. An older one could let it through a barrier.
    pub fn expects(&self, rank: u32, attempt: u32) -> bool {
        self.directory.find(rank).is_some_and(|(_, standing)| match standing {
            RankState::Running(running) => running >= attempt,
            RankState::Coming(next) => next > attempt,
            RankState::Succeeded => false,
        })
    }

    /// For a worker that it [expects](Self::expects), and that listens at `address`.
    pub fn join(&mut self, hello: WorkerHello, address: Option<String>) -> Result<MemberId, String> {
        self.check(&hello)?;
        let WorkerHello { rank, attempt, labels, topology, attach_to, roles, .. } = hello;
        self.joins += 1;
        let (member, node_id) = (self.id.wrapping_add(self.joins), hello.node_id.unwrap_or(rank.into()));
        let role = self.directory.find(rank).map(|(role, _)| role.name.clone()).unwrap_or_default();
        let earlier =
            self.arrivals.get(&rank).filter(|(of, _)| *of == attempt).map_or(0, |(_, count)| *count);
        let passed = earlier.max((!hello.gathers).into());

        let mut local =
            LocalMember { roles, unmet: addresses(&attach_to).cloned().collect(), ..LocalMember::default() };
        let is_closed = address.is_none() && hello.redis.is_none() && local.unmet.is_empty();
        let roles = is_closed.then(|| self.directory.roles.iter().map(|role| role.name.clone()).collect());
        local.tell(&WorkerNotice::Welcome { node_id, role: role.clone(), address, passed, roles });
        self.locals.insert(member, local);
        let mut info = MemberInfo {
            member,
            hub: self.id,
            run: self.directory.run.clone(),
            rank,
            attempt,
            role,
            node_id,
            labels,
            topology,
            attach_to,
            reached: Vec::new(),
            uses_redis: hello.redis.is_some(),
        };
        self.add_reached(&mut info);
        self.publish(PeerMessage::MemberInfo(info));
        self.publish(PeerMessage::Arrived { member, count: passed });
        Ok(member)
    }

    fn check(&self, hello: &WorkerHello) -> Result<(), String> {
        let mut infos = self.locals.keys().map(|member| &self.members[member].info);
        if infos.any(|info| (info.rank, info.attempt) == (hello.rank, hello.attempt)) {
            return Err(format!(
                "another process of rank {} is connected to the bus; a worker has one connection",
                hello.rank
            ));
        }
        let attached = hello.attach_to.iter().filter_map(|attachment| match attachment {
            Attachment::Role(role) if hello.redis.is_none() => Some(role),
            _ => None,
        });
        let known = Vec::from_iter(self.directory.roles.iter().map(|role| role.name.as_str()));
        match attached.chain(hello.roles.iter().flatten()).find(|role| !known.contains(&role.as_str())) {
            Some(role) => Err(format!("this run has no role `{role}`; it has {}", known.join(", "))),
            None => Ok(()),
        }
    }

    /// The marks are reached when all that it has emitted is at its receivers' hubs.
    pub fn leave(&mut self, member: MemberId) -> Marks {
        self.locals.remove(&member);
        self.publish(PeerMessage::Left { member });
        Marks::of(&mut self.links, &mut self.busy)
    }

    pub fn on_reach(&mut self, address: &str, reach: AttachPeer) {
        self.reaches.insert(address.to_owned(), reach);
        for member in Vec::from_iter(self.locals.keys().copied()) {
            let mut info = self.members[&member].info.clone();
            if self.add_reached(&mut info) {
                self.publish(PeerMessage::MemberInfo(info));
            }
        }
        self.tick_off_addresses();
    }

    /// Returns whether that was news.
    fn add_reached(&self, info: &mut MemberInfo) -> bool {
        let before = info.reached.len();
        for address in addresses(&info.attach_to) {
            if let Some(&AttachPeer::Worker(hub, rank)) = self.reaches.get(address)
                && !info.reached.contains(&(hub, rank))
            {
                info.reached.push((hub, rank));
            }
        }
        info.reached.len() > before
    }

    pub(super) fn on_member_info(&mut self, info: MemberInfo) {
        let id = info.member;
        if let Some(link) = self.links.get_mut(&info.hub) {
            link.members += usize::from(!self.members.contains_key(&id));
        }
        let new = || BusMember { info: info.clone(), topics: Default::default(), arrived: 0, stall: None };
        self.members.entry(id).or_insert_with(new).info = info.clone();
        for (member, local) in &mut self.locals {
            let own = &self.members[member].info;
            if *member == id {
                self.members.values().for_each(|other| local.consider(own, &other.info));
            } else {
                local.consider(own, &info);
            }
        }
        self.tick_off_addresses();
        self.forget_routes();
    }

    pub(super) fn on_left(&mut self, member: MemberId) {
        if let Some(link) = self.members.remove(&member).and_then(|gone| self.links.get_mut(&gone.info.hub)) {
            link.members -= 1;
        }
        for local in self.locals.values_mut() {
            local.backlog.remove(&member);
            if local.peers.remove(&member) {
                local.tell(&WorkerNotice::Left { member });
            }
        }
        self.forget_routes();
        self.is_stirred = true;
    }

    fn tick_off_addresses(&mut self) {
        for local in self.locals.values_mut() {
            for address in std::mem::take(&mut local.unmet) {
                let mut infos = self.members.values().map(|member| &member.info);
                match self.reaches.get(&address) {
                    Some(&AttachPeer::Worker(hub, rank))
                        if infos.any(|at| (at.hub, at.rank) == (hub, rank)) => {}
                    Some(AttachPeer::Nng) => local.tell(&WorkerNotice::DiEngine { address }),
                    Some(AttachPeer::Refusal(message)) => {
                        local.tell(&WorkerNotice::Failed { message: message.clone() })
                    }
                    _ => local.unmet.push(address),
                }
            }
        }
        self.is_stirred = true;
    }
}

impl LocalMember {
    fn consider(&mut self, own: &MemberInfo, other: &MemberInfo) {
        if own.is_peer_of(other) && self.peers.insert(other.member) {
            let MemberInfo { member, node_id, role, labels, attempt, .. } = other.clone();
            self.tell(&WorkerNotice::Joined { member, node_id, role, labels, attempt });
        }
    }
}

fn addresses(attachments: &[Attachment]) -> impl Iterator<Item = &String> {
    attachments.iter().filter_map(|attachment| match attachment {
        Attachment::Address(address) => Some(address),
        _ => None,
    })
}
