//! How the leader drives roles.

use std::time::Duration;

use runyard_core::cause::Cause;
use runyard_core::job::Signal;
use runyard_proto::control::AgentMessage;

use super::Roles;
use crate::Now;
use crate::work::{Context, Effect, Verdict, Workload};

impl Workload for Roles {
    fn advance(&mut self, cx: &mut Context<'_>) -> Option<Verdict> {
        let verdict = self.advance(cx);
        self.publish_directory(cx);
        verdict
    }

    fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    fn deadline(&self) -> Option<Duration> {
        self.deadline()
    }

    fn has_workers(&self) -> bool {
        self.roles.iter().any(|role| role.busy > 0)
    }

    fn has_running_workers(&self) -> bool {
        self.running > 0
    }

    fn has_workers_on(&self, node: u32) -> bool {
        self.has_workers_on(node)
    }

    fn on_message(&mut self, cx: &mut Context<'_>, node: u32, message: AgentMessage) {
        match message {
            AgentMessage::Port { request_id, port } => self.on_port(cx, node, request_id, port),
            AgentMessage::Exited { rank, failure } => self.on_exit(cx, rank, failure),
            AgentMessage::Cleared { ranks } => self.on_cleared(ranks, cx.state_cache),
            AgentMessage::Checked { request_id, error } => self.on_checked(cx, node, request_id, error),
            AgentMessage::Activity { request_id, activity } => {
                self.on_activity(cx.now, node, request_id, activity)
            }
            AgentMessage::Stacks { request_id, stacks } => self.on_stacks(node, request_id, stacks),
            AgentMessage::Bus { endpoint } => self.readers.add(node, endpoint),
            _ => {}
        }
    }

    fn on_node_joined(&mut self, cx: &mut Context<'_>, node: u32) {
        Self::on_node_joined(self, cx, node);
    }

    fn on_node_lost(&mut self, cx: &mut Context<'_>, node: u32, cause: Cause) {
        self.readers.remove(node);
        self.on_node_lost(cx, node, cause);
    }

    fn on_node_fenced(&mut self, cx: &mut Context<'_>, node: u32) {
        self.on_node_fenced(cx, node);
    }

    fn on_node_leaving(&mut self, cx: &mut Context<'_>, node: u32, cause: Cause) {
        self.on_node_leaving(cx, node, cause);
    }

    fn interrupt(&mut self, cx: &mut Context<'_>, cause: Cause) {
        self.interrupt(cx, cause);
    }

    fn shut_down(&mut self, cx: &mut Context<'_>, checkpoint: Option<Signal>) {
        self.shut_down(cx, checkpoint);
    }

    fn kill_all(&mut self) {
        self.kill_all();
    }

    fn take_stacks(&mut self, now: Now, request: u32) {
        self.take_stacks(now, request);
    }
}
