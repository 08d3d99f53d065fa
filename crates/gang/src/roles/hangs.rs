//! Asks the nodes about their workers' progress and stacks, and restarts a gang that is hung.

use std::collections::BTreeSet;
use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::stacks::{self, Condition, Stack};
use runyard_core::units::Span;
use runyard_proto::control::{NodeCommand, ProgressAges};

use super::stack_collection::{Purpose, StackCollection};
use super::{Effect, RestartGroup, Roles, WorkContext, WorkerState};
use crate::Now;
use crate::timing::STACKS;
use crate::watch::Hang;

/// Looking at a hang should not cost more than the hang did.
const WORTH_NATIVE_FRAMES: Duration = Duration::from_secs(2);

impl Roles {
    /// Workers have been started or stopped, so what was known of their progress is void.
    pub(super) fn reset_watch(&mut self, now: Now) {
        self.watch.reset(now.clock);
        self.stack_collections.retain(|collection| matches!(collection.purpose, Purpose::Request(_)));
    }

    /// Whether it is taking stacks of its own accord.
    pub(super) fn is_looking(&self) -> bool {
        self.stack_collections.iter().any(|it| !matches!(it.purpose, Purpose::Request(_)))
    }

    pub(super) fn running_on(&self, node: u32) -> impl Iterator<Item = u32> {
        let ranks = self.ranks.on_node(node);
        ranks.filter(|rank| self.workers[*rank as usize] == WorkerState::Running)
    }

    /// Returns the nodes that were asked.
    pub(super) fn ask_working_nodes(&mut self, command: &NodeCommand, services_too: bool) -> BTreeSet<u32> {
        let places =
            self.ranks.all_places().filter(|place| services_too || !self.plan.roles[place.role].service);
        let nodes = places.map(|place| place.node);
        let nodes: BTreeSet<u32> = nodes.filter(|node| self.running_on(*node).next().is_some()).collect();
        self.effects.extend(nodes.iter().map(|node| Effect::Command(*node, command.clone())));
        nodes
    }

    pub(super) fn probe(&mut self, cx: &mut WorkContext<'_>) {
        if self.watch.deadline().is_none_or(|at| cx.now.clock < at) {
            return;
        }
        // Workers may rightly be waiting for a role that waits for a node.
        if self.roles.iter().any(|role| role.shortage.is_some()) {
            return self.watch.reset(cx.now.clock);
        }
        // A service may chatter while the work stands still, or be idle while it goes on.
        let request_id = self.request_id();
        let nodes = self.ask_working_nodes(&NodeCommand::Probe { request_id }, false);
        if nodes.is_empty() {
            return self.watch.reset(cx.now.clock);
        }
        self.watch.open_round(cx.now.clock, request_id, nodes.len());
    }

    pub fn on_activity(&mut self, now: Now, node: u32, request_id: u64, activity: ProgressAges) {
        self.on_roll_call(now, node, request_id);
        if let Some(hang) = self.watch.on_activity(now.clock, request_id, activity) {
            self.collect_stacks(now, Purpose::Hang(hang));
        }
    }

    pub(super) fn collect_stacks(&mut self, now: Now, purpose: Purpose) {
        let (request_id, until) = (self.request_id(), now.clock + STACKS);
        let (native, services_too) = match &purpose {
            Purpose::Request(_) => (true, true),
            Purpose::Hang(hang) => (hang.quiet_for >= WORTH_NATIVE_FRAMES, false),
            Purpose::Stopped(_) | Purpose::Stall(_) | Purpose::Deadlock(_) => (false, false),
        };
        let awaited = self.ask_working_nodes(&NodeCommand::TakeStacks { request_id, native }, services_too);
        self.stack_collections.push(StackCollection {
            request_id,
            until,
            awaited,
            stacks: Vec::new(),
            purpose,
        });
    }

    pub fn on_stacks(&mut self, node: u32, request_id: u64, stacks: Vec<Stack>) {
        if let Some(collection) =
            self.stack_collections.iter_mut().find(|collection| collection.request_id == request_id)
            && collection.awaited.remove(&node)
        {
            collection.stacks.extend(stacks);
        }
    }

    pub(super) fn close_stack_collections(&mut self, cx: &mut WorkContext<'_>) {
        let now = cx.now.clock;
        while let Some(done) = self
            .stack_collections
            .iter()
            .position(|collection| collection.awaited.is_empty() || now >= collection.until)
        {
            let StackCollection { awaited, mut stacks, purpose, .. } = self.stack_collections.remove(done);
            let unheard = awaited.iter().flat_map(|node| self.running_on(*node)).collect();
            stacks.push(Stack { ranks: unheard, condition: Condition::Unknown, ..Stack::default() });
            let groups = stacks::group(stacks);
            match purpose {
                Purpose::Request(request) => {
                    self.tell(EventKind::Stacks { groups, quiet_for: None, request: Some(request) })
                }
                Purpose::Stall(quiet_for) => self.on_stall(cx, quiet_for, groups),
                Purpose::Deadlock(role) if awaited.is_empty() => self.on_deadlock(cx, role, groups),
                Purpose::Deadlock(_) => {}
                Purpose::Stopped(_) if !self.is_waited_for(cx, &groups) => {}
                Purpose::Hang(hang) | Purpose::Stopped(hang) => {
                    let quiet_for = Some(Span(Duration::from_millis(hang.quiet_for.as_millis() as u64)));
                    self.tell(EventKind::Stacks { groups: groups.clone(), quiet_for, request: None });
                    // A worker that has failed, or a node that may be lost, explains the silence better.
                    if self.ending || !self.failures.is_empty() || !awaited.is_empty() {
                        self.watch.reset(now);
                    } else {
                        self.on_hang(cx, &hang, &groups);
                    }
                }
            }
        }
    }

    fn on_hang(&mut self, cx: &mut WorkContext<'_>, hang: &Hang, groups: &[Stack]) {
        let Some(any) =
            (0..self.ranks.room()).find(|rank| self.workers[*rank as usize] == WorkerState::Running)
        else {
            return self.watch.reset(cx.now.clock);
        };
        let mut cause = Cause::new(CauseKind::Hang, format!("{}; {}", hang.symptom, stacks::summary(groups)));
        let odd = stacks::odd_one(groups).map(|odd| odd.ranks[0]);
        if let Some(rank) = odd.filter(|rank| self.workers.get(*rank as usize) == Some(&WorkerState::Running))
        {
            self.attribute(cx, rank, &mut cause);
            self.roles[self.ranks.role_of(rank)].pool.blame(self.ranks.place_of(rank).node, &cause);
        }
        self.tell(EventKind::Failed { cause: cause.clone(), consequence: false });
        // A hung gang can write no checkpoint, and Python runs no handler inside a C call: a grace would be lost time.
        if self.is_final(cx, &cause)
            || !self.restart(cx, RestartGroup::Job, cause.rank.unwrap_or(any), &cause, Duration::ZERO)
        {
            self.stop_scope(cx, RestartGroup::Job, Duration::ZERO, None);
            self.fail(cause);
        }
    }
}
