//! A worker's barrier of number N ends when every other has arrived at its own Nth, or has succeeded.
//!
//! A worker arrives only once all others are on the bus and their hubs have its subscriptions. So whoever passes knows
//! that everybody's subscriptions are in force everywhere, even at a hub whose workers have yet to pass.

use runyard_proto::directory::{RankState, RoleEntry};

use super::{AttachPeer, Hub, Marks};
use crate::MemberId;
use crate::peer_messages::PeerMessage;
use crate::requests::WorkerNotice;

#[derive(Debug)]
pub(super) struct Barrier {
    pub count: u64,
    stage: BarrierPhase,
}

#[derive(Debug)]
enum BarrierPhase {
    Gathering,
    Flushing(Marks),
    Arrived,
}

impl Barrier {
    pub fn new(count: u64) -> Self {
        Self { count, stage: BarrierPhase::Gathering }
    }
}

impl Hub {
    pub(super) fn advance_barriers(&mut self) {
        loop {
            let is_stirred = std::mem::take(&mut self.is_stirred);
            let waiting = self.locals.iter().filter(|(_, local)| local.barrier.is_some());
            for member in Vec::from_iter(waiting.map(|(member, _)| *member)) {
                self.advance_barrier(member, is_stirred);
            }
            if !self.is_stirred {
                return;
            }
        }
    }

    fn advance_barrier(&mut self, member: MemberId, is_stirred: bool) {
        let Some(Barrier { count, ref stage }) = self.locals[&member].barrier else { return };
        let stage = match stage {
            BarrierPhase::Gathering if is_stirred && self.missing(member, 0).next().is_none() => {
                Some(BarrierPhase::Flushing(Marks::of(&mut self.links, &mut self.busy)))
            }
            BarrierPhase::Flushing(marks) if marks.are_reached(&self.links) => {
                self.publish(PeerMessage::Arrived { member, count });
                Some(BarrierPhase::Arrived)
            }
            BarrierPhase::Arrived if is_stirred && self.missing(member, count).next().is_none() => {
                self.tell(member, &WorkerNotice::Passed { count });
                self.unstall(member);
                None
            }
            _ => return,
        };
        self.is_stirred = true;
        if let Some(local) = self.locals.get_mut(&member) {
            local.barrier = stage.map(|stage| Barrier { count, stage });
        }
    }

    pub(super) fn on_arrived(&mut self, member: MemberId, count: u64) {
        let Some(member) = self.members.get_mut(&member) else { return };
        member.arrived = count;
        if member.info.run == self.directory.run {
            let arrival = self.arrivals.entry(member.info.rank).or_default();
            *arrival = (member.info.attempt, count).max(*arrival);
        }
        self.is_stirred = true;
    }

    /// Those that have not arrived at the barrier of that number, or for 0, that are not on the bus.
    pub(super) fn missing(&self, member: MemberId, count: u64) -> impl Iterator<Item = String> {
        let (local, own) = (&self.locals[&member], &self.members[&member].info);
        // Workers that are being stopped may still meet, to write a checkpoint.
        let is_stopping = !matches!(self.directory.find(own.rank), Some((_, RankState::Running(_))));
        let lacks = move |role: &RoleEntry, rank: u32, standing: &RankState| {
            let attempt = match *standing {
                RankState::Running(attempt) => attempt,
                RankState::Coming(attempt) => attempt.saturating_sub(is_stopping.into()),
                RankState::Succeeded => return None,
            };
            match self.arrivals.get(&rank).filter(|(of, _)| *of >= attempt) {
                None => Some(format!("rank {rank} of role {} to connect", role.name)),
                Some((_, arrived)) if *arrived < count && rank != own.rank => {
                    Some(format!("rank {rank} to call barrier()"))
                }
                Some(_) => None,
            }
        };
        let takes_part =
            |role: &&RoleEntry| local.roles.as_ref().is_none_or(|roles| roles.contains(&role.name));
        let in_run =
            self.directory.roles.iter().filter(|role| role.is_due).filter(takes_part).flat_map(move |role| {
                let unborn = role.workers.is_empty().then(|| format!("role {} to start", role.name));
                let workers = (role.first_rank..).zip(&role.workers);
                workers.filter_map(move |(rank, standing)| lacks(role, rank, standing)).chain(unborn)
            });
        let unmet = local.unmet.iter().map(|address| match self.reaches.get(address) {
            Some(AttachPeer::Nothing(reason)) => format!("{address} to answer ({reason})"),
            _ => format!("{address} to answer"),
        });
        let peers = local.peers.iter().map(|peer| &self.members[peer]);
        let outside = peers
            .filter(move |peer| peer.info.run != own.run && peer.arrived < count)
            .map(|peer| format!("node {} of run {} to call barrier()", peer.info.node_id, peer.info.run));
        in_run.chain(unmet).chain(outside)
    }
}
