//! Sets aside a node that fails everything, but not while the others fail as well.

use std::time::Duration;

use super::nodes::QuarantineState;
use super::{Notice, Scheduler};
use crate::{NodeId, ResourceRequest, TaskId};

/// Failures in a row that set a node aside, if it has never had a success and if it has.
const STRIKES: [u32; 2] = [5, 20];
/// How long it stays aside before it gets another try. That doubles each time.
const FIRST_QUARANTINE: Duration = Duration::from_secs(60);
const MOST_DOUBLINGS: u32 = 10;

impl Scheduler {
    pub(super) fn credit(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        (node.strikes, node.has_succeeded) = (0, true);
        if self.nodes.aside.is_empty() {
            return;
        }
        self.restore(id);
        for other in self.nodes.aside.clone() {
            if let Some(QuarantineState::Aside { is_told, .. }) =
                self.nodes.get_mut(other).map(|node| &mut node.standing)
                && !std::mem::replace(is_told, true)
            {
                self.notices.push_back(Notice::SetAside(other));
            }
        }
    }

    pub(super) fn strike(&mut self, now: Duration, id: NodeId) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        node.strikes += 1;
        if node.standing != QuarantineState::InUse || node.strikes < STRIKES[usize::from(node.has_succeeded)]
        {
            return;
        }
        let until = now + FIRST_QUARANTINE * (1 << node.times_aside.min(MOST_DOUBLINGS));
        if self.nodes.in_use().all(|(_, node)| node.strikes > 0) {
            // It is the tasks that fail.
            self.nodes.get_mut(id).into_iter().for_each(|node| node.strikes = 1);
            return self.nodes.aside.clone().into_iter().for_each(|node| self.restore(node));
        }
        self.nodes.get_mut(id).into_iter().for_each(|node| node.times_aside += 1);
        self.nodes.set_standing(id, QuarantineState::Aside { until, is_told: false });
        self.recall_queue(id);
    }

    /// The node where a task last failed, while that has had no success since and another could run the task.
    pub(super) fn shunned_by(&self, task: TaskId) -> Option<NodeId> {
        let entry = &self.tasks[task.0 as usize];
        self.nodes.get(entry.failed_on).filter(|node| node.strikes > 0)?;
        let need = self.ready.lane(entry.lane).spec.need;
        let mut others = self.nodes.in_use().filter(|(id, _)| *id != entry.failed_on);
        others.any(|(_, node)| node.admission.capacity().holds(need)).then_some(entry.failed_on)
    }

    /// Gives nodes another try when their time is up, or when no other is left.
    pub(super) fn release_due(&mut self, now: Duration) {
        for node in self.nodes.aside.clone() {
            let standing = self.nodes.get(node).map(|node| node.standing);
            let is_due = matches!(standing, Some(QuarantineState::Aside { until, .. }) if now >= until);
            if is_due || self.nodes.in_use().next().is_none() {
                self.restore(node);
            }
        }
    }

    /// Restores a node if only such a one could run the task. Returns whether it did.
    pub(super) fn restore_for(&mut self, need: ResourceRequest) -> bool {
        let holds =
            |node: &NodeId| self.nodes.get(*node).is_some_and(|node| node.admission.capacity().holds(need));
        let only = self.nodes.aside.iter().copied().find(holds);
        let only = only.filter(|_| !self.nodes.in_use().any(|(node, _)| holds(&node)));
        only.inspect(|node| self.restore(*node)).is_some()
    }

    fn restore(&mut self, node: NodeId) {
        if self.nodes.aside.contains(&node) {
            self.nodes.set_standing(node, QuarantineState::InUse);
        }
    }
}
