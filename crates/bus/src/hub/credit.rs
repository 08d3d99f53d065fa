//! Holds a sender back while any receiver is a budget behind, unless they would wait for each other for ever.

use rustc_hash::FxHashSet;

use super::{BusMember, Hub, LocalMember};
use crate::MemberId;
use crate::frames::MESSAGE_BYTES;
use crate::peer_messages::{PeerMessage, Stall};
use crate::requests::WorkerNotice;

/// Shared out among a worker's peers, so that a learner with many actors does not hold the most from each.
const ALL_BUDGETS: u64 = 256 << 20;
pub(super) const LARGEST_BUDGET: u64 = 4 << 20;
/// Python reports what it has consumed in steps of an eighth of this.
const SMALLEST_BUDGET: u64 = 256 << 10;
const OVERDRAFT_LIMIT: u64 = 2 * MESSAGE_BYTES as u64;

impl LocalMember {
    fn budget(&self) -> u64 {
        (ALL_BUDGETS / self.peers.len().max(1) as u64).clamp(SMALLEST_BUDGET, LARGEST_BUDGET)
    }

    fn worst_backlog(&self) -> u64 {
        self.backlog.values().copied().max().unwrap_or(0)
    }

    /// Less than a quarter of the budget is not worth a round trip.
    fn is_too_much(&self, backlog: u64) -> bool {
        backlog > self.budget() / 4 * 3
    }
}

impl Hub {
    pub(super) fn grant_credit(&mut self) {
        let mut served = Vec::new();
        for (member, local) in self.locals.iter_mut().filter(|(_, local)| local.wants_credit) {
            let backlog = local.worst_backlog();
            if !local.is_too_much(backlog) {
                local.wants_credit = false;
                local.tell(&WorkerNotice::Credit { bytes: local.budget() - backlog });
                served.push(*member);
            }
        }
        served.into_iter().for_each(|member| self.unstall(member));
    }

    pub(super) fn unstall(&mut self, member: MemberId) {
        self.stall(member, Vec::new(), false);
    }

    /// A worker that has gone on with an overdraft still wants credit, but may not be `in_emit`.
    pub(super) fn stall(&mut self, member: MemberId, held: Vec<(MemberId, u64)>, in_emit: bool) {
        let local = &self.locals[&member];
        let budget = (in_emit && local.wants_credit).then(|| local.budget());
        let barrier = local.barrier.as_ref().map(|barrier| barrier.count);
        let stall = (!held.is_empty()).then_some(Stall { held, budget, barrier });
        if stall.is_some() || self.members[&member].stall.is_some() {
            self.publish(PeerMessage::Stalled { member, stall });
        }
    }

    pub(super) fn break_deadlocks(&mut self) {
        let is_in_emit =
            |member: &MemberId| self.members[member].stall.as_ref().is_some_and(|it| it.budget.is_some());
        let mut emitters = self.locals.keys().copied().filter(is_in_emit);
        let Some(member) = emitters.find(|member| self.waits_for_itself(*member)) else { return };
        let local = &self.locals[&member];
        // Growing steps, since it takes the worker a moment to notice each stall.
        let backlog = local.worst_backlog();
        let bytes = (backlog < OVERDRAFT_LIMIT).then(|| local.budget().max(backlog / 2));
        self.tell(member, &WorkerNotice::Overdraft { bytes });
        self.unstall(member);
    }

    fn waits_for_itself(&self, member: MemberId) -> bool {
        let (mut seen, mut next) = (FxHashSet::default(), vec![&self.members[&member]]);
        while let Some(waiter) = next.pop().filter(|waiter| waiter.stall.is_some()) {
            let blockers = self.members.values().filter(|other| waiter.waits_for(other));
            next.extend(blockers.filter(|blocker| seen.insert(blocker.info.member)));
        }
        seen.contains(&member)
    }

    pub(super) fn laggards(&self, member: MemberId) -> impl Iterator<Item = String> {
        let local = &self.locals[&member];
        let behind =
            local.backlog.iter().filter(|(_, bytes)| local.wants_credit && local.is_too_much(**bytes));
        behind.map(|(peer, _)| format!("node {} to take its messages", self.members[peer].info.node_id))
    }
}

impl BusMember {
    /// Whether it cannot go on before `other`, which is stalled too.
    fn waits_for(&self, other: &Self) -> bool {
        let (Some(own), Some(theirs)) = (&self.stall, &other.stall) else { return false };
        let held =
            theirs.held.iter().find(|(from, _)| *from == self.info.member).map_or(0, |(_, bytes)| *bytes);
        own.budget.is_some_and(|budget| held >= budget / 2)
            || (own.barrier.is_some_and(|count| other.arrived < count && theirs.barrier < Some(count))
                && self.info.member != other.info.member)
    }
}
