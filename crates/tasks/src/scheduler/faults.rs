//! What nodes report, and what becomes of tasks that fail or lose their node.

use std::time::Duration;

use super::graph::{NONE, Recall, TaskState};
use super::nodes::{Placed, QuarantineState};
use super::{Notice, Scheduler, TaskEnd, TaskSpec};
use crate::protocol::{AttemptResult, Ended, FromRunner, ToRunner};
use crate::{NodeId, ResourceRequest, TaskId};

impl Scheduler {
    /// Any notice that comes of it is ready when this returns, so a driver can pair the two.
    pub fn report(&mut self, now: Duration, id: NodeId, report: &FromRunner) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        node.recalls = node.recalls.saturating_sub(u32::from(!matches!(report, FromRunner::Ended(_))));
        match *report {
            FromRunner::Ended(ref ended) => self.on_ended(now, id, ended),
            FromRunner::Returned(task) => {
                if self.take_copy(id, task).is_some() {
                    self.tasks[task.0 as usize].attempts -= 1;
                    self.put_back(task);
                }
            }
            FromRunner::Kept(task) => {
                if let Some(entry) = self.tasks.get_mut(task.0 as usize)
                    && entry.recall == Recall::Asked
                    && entry.copies.contains(&id)
                {
                    entry.recall = Recall::Refused;
                    self.uncancel(task);
                }
            }
        }
        self.follow_admissions(now, id);
    }

    /// The node is going, or is out of reach. It gets no more tasks, and keeps those that it has.
    pub fn drain(&mut self, node: NodeId) {
        self.nodes.set_standing(node, QuarantineState::Draining);
    }

    /// The tasks that run on a node, each with the memory that it was given.
    pub fn running_on(&self, node: NodeId) -> Vec<(TaskId, u64)> {
        let running = self.nodes.get(node).into_iter().flat_map(|node| node.admission.running());
        running.map(|(task, _, placed)| (task, placed.memory)).collect()
    }

    /// The task was killed together with its runner, and had that much memory. It starts again with twice as much.
    ///
    /// That is how a lack of memory ends on Kubernetes, which kills the whole container, and no agent may ask why.
    pub fn note_killed(&mut self, task: TaskId, had: u64) {
        self.to_enlarge.insert(task, had);
    }

    /// Nothing runs on the node any more. Its tasks go elsewhere, and use no retry.
    pub fn lose(&mut self, id: NodeId) {
        let Some(node) = self.nodes.remove(id) else { return };
        let mut running: Vec<TaskId> = node.admission.running().map(|(task, ..)| task).collect();
        running.sort_unstable();
        let queued = node.admission.queued().map(|(task, _)| (task, false));
        for (task, was_admitted) in running.into_iter().map(|task| (task, true)).chain(queued) {
            self.forget_copy(id, task, was_admitted);
            self.tasks[task.0 as usize].attempts -= u32::from(!was_admitted);
            self.put_back(task);
        }
    }

    fn on_ended(&mut self, now: Duration, node: NodeId, &Ended { task, verdict, took, .. }: &Ended) {
        let Some(placed) = self.take_copy(node, task) else { return };
        self.uncancel(task);
        let entry = &self.tasks[task.0 as usize];
        let (lane, twin) = (entry.lane, entry.holders().next());
        match verdict {
            // Another copy has won.
            _ if entry.state != TaskState::Assigned => self.put_back(task),
            AttemptResult::Succeeded => {
                self.ready.lane_mut(lane).note_time(took);
                self.credit(node);
                twin.into_iter().for_each(|twin| self.nodes.order(twin, ToRunner::Kill(task)));
                self.end(task, TaskEnd::Succeeded, Some(node));
            }
            AttemptResult::Interrupted => self.put_back(task),
            AttemptResult::OutOfMemory if twin.is_some() => {}
            AttemptResult::OutOfMemory if self.enlarge(task, placed.memory) => {
                self.notices.push_back(Notice::Retrying { task, node, uses_retry: false });
                self.put_back(task);
            }
            AttemptResult::OutOfMemory => self.retry_or_fail(task, node, verdict),
            AttemptResult::Failed | AttemptResult::TimedOut => {
                self.strike(now, node);
                if twin.is_none() {
                    self.retry_or_fail(task, node, verdict);
                }
            }
        }
    }

    fn retry_or_fail(&mut self, task: TaskId, node: NodeId, verdict: AttemptResult) {
        let entry = &mut self.tasks[task.0 as usize];
        if entry.retries_used >= self.ready.lane(entry.lane).spec.retries {
            return self.end(task, TaskEnd::Failed(verdict), Some(node));
        }
        (entry.retries_used, entry.failed_on) = (entry.retries_used + 1, node);
        self.notices.push_back(Notice::Retrying { task, node, uses_retry: true });
        self.put_back(task);
    }

    /// Doubles the memory that a task had. Returns false if no node has more.
    pub(super) fn enlarge(&mut self, task: TaskId, had: u64) -> bool {
        let entry = &mut self.tasks[task.0 as usize];
        let (stage, spec) = (self.ready.lane(entry.lane).stage, self.ready.lane(entry.lane).spec);
        let more = had.saturating_mul(2).min(self.nodes.most_memory(spec.need));
        if more > had {
            let need = ResourceRequest { memory: Some(more), ..spec.need };
            entry.lane = self.ready.lane_for(stage, TaskSpec { need, ..spec });
        }
        more > had
    }

    fn uncancel(&mut self, task: TaskId) {
        if std::mem::take(&mut self.tasks[task.0 as usize].is_cancelling) {
            self.notices.push_back(Notice::Uncancelled(task));
        }
    }

    /// None if the node does not have that task.
    fn take_copy(&mut self, id: NodeId, task: TaskId) -> Option<Placed> {
        let node = self.nodes.get_mut(id)?;
        let (placed, was_admitted) = match node.admission.release(task) {
            Some((_, placed)) => (placed, true),
            None => (node.admission.recall(task).inspect(|placed| node.backlog -= placed.weight)?, false),
        };
        self.forget_copy(id, task, was_admitted);
        Some(placed)
    }

    fn forget_copy(&mut self, node: NodeId, task: TaskId, was_admitted: bool) {
        self.change(task, |entry| {
            entry.copies = entry.copies.map(|holder| if holder == node { NONE } else { holder });
            entry.admitted -= u8::from(was_admitted);
            entry.recall = Recall::Unasked;
        });
    }
}
