//! How long a leader may act, and which times hold between it and its members.

use std::time::Duration;

use super::Leader;
use crate::state_cache::Revision;
use crate::timing::{STANDBY_AUTHORITY, STORE_STALL};
use crate::{Now, OWN};

/// The latest times at which members are known to have followed the leader.
#[derive(Debug, Default)]
pub(super) struct Backing {
    by_all: Option<Duration>,
    by_those_joined: Duration,
    by_standbys: Duration,
    /// The node and the id of each agent that the stored lease may name as a standby.
    standbys: Vec<(u32, u64)>,
    /// Once this is saved, the stored lease names the same standbys as the leader's copy.
    named_at: Revision,
    /// Answers under the patient times may let workers run until then.
    patient_until: Duration,
}

impl Leader {
    /// A leader that cannot write to the store goes on while every node backs it: a full disk ends no training.
    pub fn is_entitled(&self, now: Now) -> bool {
        let (Backing { by_all, by_those_joined, .. }, renewed) = (&self.backing, self.cache.renewed);
        // Cut off from the store, a whole gang could be replaced by the backend and never know.
        let may_be_replaced =
            self.replacement.requeues() && self.cache.progress().may_lose_a_node(&self.plan);
        let backed = if may_be_replaced { (*by_all).min(Some(self.cache.answered)) } else { *by_all };
        let is_lone = self.plan.nodes() == 1 && self.plan.recovery.quick_takeover && may_be_replaced;
        let sits_out_a_stall = (self.is_quick || is_lone)
            && now.clock < (renewed + STORE_STALL).min(*by_those_joined + self.timing.authority);
        !self.cache.deposed
            && !self.has_resigned
            && now.clock < self.replaceable_at()
            && (sits_out_a_stall
                || now.clock < renewed.max(backed.unwrap_or_default()) + self.timing.authority)
    }

    /// How long an answer to a ping lets a member's workers run.
    pub(super) fn vouches_for(&self, now: Now) -> Duration {
        self.timing.fence.min(self.replaceable_at().saturating_sub(now.clock))
    }

    /// From then on, a standby may count on there being no workers.
    fn replaceable_at(&self) -> Duration {
        if self.backing.standbys.is_empty() {
            return Duration::MAX;
        }
        self.cache.renewed.max(self.backing.by_standbys) + STANDBY_AUTHORITY
    }

    pub(super) fn note_backing(&mut self, now: Now) {
        let (membership, backing) = (&self.membership, &mut self.backing);
        backing.by_all = backing.by_all.max(membership.backed_by(membership.nodes(), now.clock));
        let joined = membership.backed_by(membership.entries().map(|(node, _)| node), now.clock);
        backing.by_those_joined = joined.unwrap_or(backing.by_those_joined);
        let is_here = |(node, agent): &(u32, u64)| {
            membership.entry(*node).is_some_and(|it| it.join.node.agent == *agent)
        };
        if backing.standbys.iter().all(is_here) {
            let standbys = membership.backed_by(backing.standbys.iter().map(|(node, _)| *node), now.clock);
            backing.by_standbys = standbys.unwrap_or(backing.by_standbys);
        }
    }

    /// The quick times hold while a restart is left, or every role can do without one of its nodes.
    pub(super) fn choose_times(&mut self, now: Now) {
        let plan = &self.plan;
        let can_spare = plan.roles.iter().enumerate().all(|(number, role)| {
            role.fewest_nodes()
                < if self.work.is_some() { self.membership.present(number) } else { role.nodes }
        });
        let is_quick = plan.recovery.quick_takeover
            && plan.tasks.is_none()
            && plan.nodes() > 1
            && (can_spare || self.cache.progress().has_restart(plan));
        if is_quick && !self.is_quick && self.work.is_some() {
            self.backing.patient_until = now.clock + self.patient.fence;
        }
        (self.is_quick, self.timing) = (is_quick, self.patient.quickened(is_quick));
        (self.membership.silence, self.cache.renewal) = (self.timing.silence, self.timing.renewal);
        self.next_roll_call = self.next_roll_call.min(now.clock + self.timing.ping);
    }

    /// They are the first, the middle and the last of the others, so that one rack seldom has them all.
    pub(super) fn name_standbys(&mut self, now: Now) {
        let may_name = self.is_quick && self.work.is_some() && now.clock >= self.backing.patient_until;
        let others = self.membership.entries().filter(|(_, entry)| may_name && entry.connection != OWN);
        let others = Vec::from_iter(others.map(|(node, entry)| (node, entry.join.node.agent)));
        let places = [0, others.len() / 2, others.len().saturating_sub(1)];
        let mut chosen = Vec::from_iter(places.into_iter().filter_map(|place| others.get(place).copied()));
        chosen.dedup();
        let agents = Vec::from_iter(chosen.iter().map(|(_, agent)| *agent));
        if self.cache.state().lease.as_ref().is_some_and(|lease| lease.standbys != agents) {
            self.cache.lease_mut().into_iter().for_each(|lease| lease.standbys.clone_from(&agents));
            self.backing.named_at = self.cache.revision();
            self.backing.standbys.extend(chosen);
            // No agent is a standby before this write, so none can have begun to count.
            if self.backing.standbys.len() == agents.len() {
                self.backing.by_standbys = now.clock;
            }
        } else if self.cache.has_saved(self.backing.named_at) {
            self.backing.standbys = chosen;
        }
    }
}
