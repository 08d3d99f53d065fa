//! Agents that join, leave and are lost.

use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::event::EventKind;
use runyard_core::units::Span;
use runyard_proto::control::{Join, LeaderCommand};

use super::Leader;
use super::ending::Departure;
use crate::failover::node_lost;
use crate::fences::Fence;
use crate::timing::KILL;
use crate::{Action, Connection, Disconnect, Now, OWN, Replacement};

/// A node that is lost with no answer seen for this long was cut off.
const CUT_OFF: Duration = Duration::from_secs(5);

impl Leader {
    pub(super) fn on_join(&mut self, now: Now, connection: Connection, join: Join) {
        self.cache.deposed |= join.epoch > self.cache.state().epoch;
        if self.cache.deposed || self.dismissed {
            return self.pending.push(Action::Close(connection));
        }
        let (node, agent) = match self.membership.place_for(&join) {
            Ok(node) => (node, join.node.agent),
            Err(reason) => return self.send(connection, LeaderCommand::Refuse { reason }),
        };
        // An agent joins with no workers, whatever its older connection seems to say.
        if self.membership.entry(node).is_some_and(|entry| {
            entry.join.node.agent == agent && entry.connection < connection && entry.connection != OWN
        }) {
            self.lose(now, node, Disconnect::Clean, "it was cut off, and has stopped its workers");
        }
        if self.fences.of(agent).is_some_and(|fence| fence.slot.is_none_or(|(_, older)| older < connection)) {
            self.lift_fence(now, agent);
        }
        // Another agent in that place may still have workers. This one tries again until that is settled.
        if self.membership.entry(node).is_some() || self.fences.surround(node) {
            tracing::debug!(node, connection, "an agent must wait for the last one in its place to be gone");
            return self.pending.push(Action::Close(connection));
        }
        let name = join.node.name.clone();
        tracing::debug!(node, name, connection, "a node has joined");
        self.membership.take(node, connection, join, now.clock);
        self.pong(now, connection, Default::default());
        if self.work.is_some() && self.outcome().is_none() {
            self.tell(EventKind::note(format!("{name} has joined")));
            self.with_work(now, |work, cx| work.on_node_joined(cx, node));
        }
    }

    pub(super) fn on_stuck(&mut self, now: Now, node: u32, connection: Connection, process: &str) {
        self.send(connection, LeaderCommand::Exit { code: exit::BROKEN });
        // The order may be lost, and the node has other workers.
        let disconnect = if connection == OWN { Disconnect::Clean } else { Disconnect::Broken };
        self.lose(
            now,
            node,
            disconnect,
            &format!("{process} has survived SIGKILL, so it is stuck in the kernel"),
        );
    }

    pub(super) fn on_leaving(&mut self, now: Now, node: u32) {
        if !self.membership.mark_leaving(node) {
            return;
        }
        let Some(entry) = self.membership.entry(node) else { return };
        let (name, is_own) = (entry.join.node.name.clone(), entry.connection == OWN);
        if let Replacement::Requeue { .. } = self.replacement {
            let cause = Cause::new(CauseKind::Preempted, "the scheduler is taking the nodes back");
            return self.depart(now, Departure::All, cause, true);
        }
        let mut cause =
            Cause::new(CauseKind::Preempted, format!("{name} is being evicted or deleted")).on(name);
        if let Some(reason) = self.plan.placement.needs_its_nodes.as_ref().filter(|_| self.work.is_some()) {
            cause.message += &format!(", and {reason}");
            self.fail_with_checkpoint(now, cause);
        } else if is_own {
            self.depart(now, Departure::Leader, cause, true);
        } else {
            self.leaving.push(node);
            self.with_work(now, |work, cx| work.on_node_leaving(cx, node, cause));
        }
    }

    pub(super) fn lose(&mut self, now: Now, node: u32, disconnect: Disconnect, reason: &str) {
        let was_leaving = !self.membership.is_present(node);
        let Some(lost) = self.membership.vacate(node) else { return };
        tracing::debug!(node, ?disconnect, reason, "a node is lost");
        self.pending.push(Action::Close(lost.connection));
        self.leaving.retain(|leaving| *leaving != node);
        self.emptied.retain(|emptied| *emptied != node);
        self.kept_state.on_node_lost(self.membership.role_of(node), node);
        // An agent that has died was following until a moment ago, and is not expected back.
        if lost.lost_at < lost.heard + self.patient.silence
            && lost.backed.is_some_and(|time| now.clock > time + CUT_OFF)
        {
            self.membership.expected_back_by = now.clock + self.patient.silence;
        }
        let Some(work) = self.work.as_ref().filter(|_| !self.dismissed) else { return };
        if work.has_workers_on(node) {
            let until = if disconnect == Disconnect::Clean { now.clock + KILL } else { lost.lost_at };
            self.fences.raise(lost.join.node.agent, Fence { slot: Some((node, lost.connection)), until });
        }
        if !was_leaving {
            self.with_work(now, |work, cx| {
                work.on_node_lost(cx, node, node_lost(&lost.join.node.name, reason))
            });
        }
    }

    fn lift_fence(&mut self, now: Now, agent: u64) {
        if let Some((node, _)) = self.fences.lift(agent).and_then(|fence| fence.slot) {
            tracing::debug!(node, "a lost node can have no workers left");
            self.with_work(now, |work, cx| work.on_node_fenced(cx, node));
        }
    }

    pub(super) fn poll_members(&mut self, now: Now) {
        if now.clock >= self.next_roll_call {
            self.next_roll_call = now.clock + self.timing.ping;
            self.call_roll(now);
        }
        while let Some(agent) = self.fences.expired(now.clock) {
            self.lift_fence(now, agent);
        }
        // A leader that is going itself sends them away with it.
        for node in if self.departure.is_some() { Vec::new() } else { std::mem::take(&mut self.leaving) } {
            if self.work.as_ref().is_some_and(|work| work.has_workers_on(node)) {
                self.leaving.push(node);
            } else {
                self.emptied.push(node);
                self.flush(self.membership.role_of(node));
            }
        }
    }

    pub(super) fn release_emptied(&mut self) {
        let may_go = self.departure.is_none() && !self.kept_state.is_flushing();
        for node in if may_go { std::mem::take(&mut self.emptied) } else { Vec::new() } {
            if let Some(entry) = self.membership.vacate(node) {
                self.kept_state.on_node_lost(self.membership.role_of(node), node);
                self.send(entry.connection, LeaderCommand::Exit { code: exit::REQUEUED });
            }
        }
    }

    fn call_roll(&mut self, now: Now) {
        let silent = self.membership.entries().filter(|(_, entry)| now.clock >= entry.lost_at);
        let silent = Vec::from_iter(silent.map(|(node, entry)| (node, entry.lost_at - entry.heard)));
        if (!silent.is_empty() || self.is_quick) && self.is_alone(now) {
            self.has_resigned = true;
            return;
        }
        for (node, silence) in silent {
            let reason = format!("nothing has been heard from it for {}", Span(silence));
            self.lose(now, node, Disconnect::Broken, &reason);
        }
        let next_loss = self.membership.entries().map(|(_, entry)| entry.lost_at).min();
        self.next_roll_call = self.next_roll_call.min(next_loss.unwrap_or(Duration::MAX));
        self.note_backing(now);
        self.choose_times(now);
        self.name_standbys(now);
    }

    /// Whether several others have fallen silent together, and could go on without this node.
    fn is_alone(&self, now: Now) -> bool {
        let others = self.membership.entries().count().saturating_sub(1);
        self.may_resign
            && self.cache.progress().may_lose_a_node(&self.plan)
            && self.outcome().is_none()
            && others >= 2
            && self.membership.silent(now.clock, self.timing.fence).count() == others
    }
}
