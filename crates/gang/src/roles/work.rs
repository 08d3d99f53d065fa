//! How the leader drives roles.

use std::time::Duration;

use runyard_core::cause::Cause;
use runyard_core::job::Signal;
use runyard_core::state::Outcome;
use runyard_proto::control::AgentMessage;

use super::stack_collection::Purpose;
use super::{RestartGroup, RolePhase, Roles, WorkerState};
use crate::Now;
use crate::work::{Effect, LeaderAction, WorkContext, Workload};

impl Workload for Roles {
    fn advance(&mut self, cx: &mut WorkContext<'_>) -> Option<LeaderAction> {
        let verdict = self.advance(cx);
        self.publish_directory(cx);
        verdict
    }

    fn node_of(&self, rank: u32) -> Option<u32> {
        self.ranks.all_places().find(|place| place.ranks.contains(&rank)).map(|place| place.node)
    }

    fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    fn deadline(&self) -> Option<Duration> {
        let roles = self.roles.iter().flat_map(|role| {
            let shortage = role.shortage.as_ref().map(|shortage| shortage.until);
            [role.finish_at, role.held_until, role.grow_at, shortage]
        });
        let own = [
            self.judge_at,
            self.steps.deadline(),
            self.watch.deadline(),
            self.unsaved_roster.map(|(_, until)| until),
        ];
        let stack_collections = self.stack_collections.iter().map(|collection| collection.until);
        roles
            .chain(own)
            .flatten()
            .filter(|_| !self.ending)
            .chain(stack_collections)
            .chain(self.readers.deadline())
            .min()
    }

    fn has_workers(&self) -> bool {
        self.roles.iter().any(|role| role.busy > 0)
    }

    fn has_running_workers(&self) -> bool {
        self.running > 0
    }

    fn has_workers_on(&self, node: u32) -> bool {
        let mut ranks = self.ranks.on_node(node);
        ranks.any(|rank| self.workers[rank as usize] != WorkerState::Idle)
    }

    fn on_message(&mut self, cx: &mut WorkContext<'_>, node: u32, message: AgentMessage) {
        match message {
            AgentMessage::Port { request_id, port } => self.on_port(cx, node, request_id, port),
            AgentMessage::Exited { rank, failure } => self.on_exit(cx, rank, failure),
            AgentMessage::Cleared { ranks } => self.on_cleared(ranks, cx.cache),
            AgentMessage::Checked { request_id, error } => self.on_checked(cx, node, request_id, error),
            AgentMessage::Activity { request_id, activity } => {
                self.on_activity(cx.now, node, request_id, activity)
            }
            AgentMessage::Stacks { request_id, stacks } => self.on_stacks(node, request_id, stacks),
            AgentMessage::Steps(workers) => self.on_steps(cx, workers),
            AgentMessage::Resumes { rank, attempt } => self.on_resumes(cx, rank, attempt),
            AgentMessage::Standstills(workers) => self.on_standstills(cx, workers),
            AgentMessage::Bus { endpoint } => self.readers.add(node, endpoint),
            _ => {}
        }
    }

    fn on_node_joined(&mut self, cx: &mut WorkContext<'_>, node: u32) {
        Self::on_node_joined(self, cx, node);
    }

    fn on_node_lost(&mut self, cx: &mut WorkContext<'_>, node: u32, cause: Cause) {
        self.readers.remove(node);
        self.on_node_lost(cx, node, cause);
    }

    fn on_node_fenced(&mut self, cx: &mut WorkContext<'_>, node: u32) {
        self.on_cleared(self.ranks.on_node(node), cx.cache);
    }

    fn on_node_leaving(&mut self, cx: &mut WorkContext<'_>, node: u32, cause: Cause) {
        self.on_node_leaving(cx, node, cause);
    }

    fn interrupt(&mut self, cx: &mut WorkContext<'_>, cause: Cause) {
        if !self.ending {
            self.interrupt_scope(cx, RestartGroup::Job, Some(cause), "");
        }
    }

    fn shut_down(&mut self, cx: &mut WorkContext<'_>, checkpoint: Option<Signal>) {
        self.ending = true;
        for role in 0..self.roles.len() {
            self.stop_role(cx, role, RolePhase::Waiting, self.plan.grace.0, checkpoint);
        }
        self.dismiss_stopped(!matches!(cx.cache.progress().outcome, None | Some(Outcome::Cancelled)));
    }

    fn kill_all(&mut self) {
        if std::mem::replace(&mut self.killing, true) {
            return;
        }
        let stopping =
            (0..self.ranks.room()).filter(|rank| self.workers[*rank as usize] == WorkerState::Stopping);
        self.order_stop(&stopping.collect::<Vec<_>>(), Duration::ZERO, None);
    }

    fn take_stacks(&mut self, now: Now, request: u32) {
        self.collect_stacks(now, Purpose::Request(request));
    }
}
