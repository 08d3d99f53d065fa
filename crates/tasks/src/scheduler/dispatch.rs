//! Hands ready tasks to nodes, and takes queued ones back.

use std::time::Duration;

use super::LaneId;
use super::Scheduler;
use super::graph::{NONE, Recall, TaskState};
use super::nodes::{FULL_QUEUE, Placed};
use crate::protocol::{TaskAssignment, ToRunner};
use crate::{NodeId, ResourceRequest, StageId, TaskId};

/// A node's queue holds about this much work, which outlasts a round trip.
const LOOKAHEAD: Duration = Duration::from_millis(20);
const LONGEST_QUEUE: u32 = 512;
/// Lanes that one turn looks at. A stage may have as many lanes as tasks.
const LANES_TRIED: usize = 32;

impl Scheduler {
    /// Assigns all that can be. `now` is on any clock that does not go back.
    pub fn dispatch(&mut self, now: Duration) {
        self.dispatches += 1;
        self.release_due(now);
        self.recall_untimely(now);
        self.nodes.reindex();
        let mut unserved = Vec::new();
        while self.nodes.can_take_more()
            && let Some(stage) = self.ready.next_turn()
        {
            if self.serve(now, stage) || self.ready.first_after(stage, None).is_none() {
                self.ready.end_turn(stage);
            } else {
                unserved.push(stage);
            }
        }
        self.ready.keep_turns(unserved);
        self.rebalance();
        self.speculate(now);
    }

    /// Assigns the stage's first task that some node can take.
    fn serve(&mut self, now: Duration, stage: StageId) -> bool {
        let (mut passed, mut tried) = (None, 0);
        while tried < LANES_TRIED
            && let Some(first @ ((_, task), lane)) = self.ready.first_after(stage, passed)
        {
            let entry = &self.tasks[task.0 as usize];
            if entry.state != TaskState::Ready || entry.lane != lane {
                self.ready.pop(lane);
            } else if let Some(had) = self.to_enlarge.remove(&task) {
                // Only now is it known how large the nodes are.
                self.ready.pop(lane);
                self.enlarge(task, had);
                let entry = &self.tasks[task.0 as usize];
                self.ready.push(entry.lane, task, entry.retries_used > 0);
            } else if self.has_time_for(now, lane) && self.place(now, task, lane) {
                self.ready.pop(lane);
                return true;
            } else {
                (passed, tried) = (Some(first), tried + 1);
            }
        }
        false
    }

    fn place(&mut self, now: Duration, task: TaskId, lane: LaneId) -> bool {
        let (need, shunned) = (self.ready.lane(lane).spec.need, self.shunned_by(task));
        if self.ready.lane(lane).full_in != self.dispatches {
            if let Some(node) = self.nodes.with_room(need, shunned) {
                self.assign(now, task, node, self.boosted(lane, node));
                return true;
            }
            if shunned.is_none() {
                self.ready.lane_mut(lane).full_in = self.dispatches;
            }
        }
        match self.nodes.with_queue(need, shunned) {
            Some(node) => self.assign(now, task, node, need),
            None if self.restore_for(need) => {
                self.ready.lane_mut(lane).full_in = 0;
                return self.place(now, task, lane);
            }
            None => return false,
        }
        true
    }

    pub(super) fn assign(&mut self, now: Duration, task: TaskId, id: NodeId, need: ResourceRequest) {
        let entry = &mut self.tasks[task.0 as usize];
        let lane = self.ready.lane(entry.lane);
        let Some(node) = self.nodes.get_mut(id) else { return };
        // A node that may fail all that it is given gets no more than one task ahead.
        let usual_time = lane.usual_time.filter(|_| node.has_succeeded && node.strikes == 0);
        let work = LOOKAHEAD.as_secs_f32() * node.admission.running().len().max(1) as f32;
        let weight = usual_time.map_or(1.0, |time| time.as_secs_f32() / work) * FULL_QUEUE as f32;
        let weight = (weight as u32).clamp(FULL_QUEUE / LONGEST_QUEUE, FULL_QUEUE);
        let memory = node.admission.capacity().share(need).memory;
        node.backlog += weight;
        node.admission.push(task, need, Placed { weight, started: now, memory });

        let (stage, timeout, attempt) = (lane.stage, lane.spec.timeout, entry.attempts);
        entry.copies[usize::from(entry.copies[0] != NONE)] = id;
        entry.attempts += 1;
        self.set_state(task, TaskState::Assigned);
        let assignment = TaskAssignment { task, stage, attempt, need, timeout, payload: Vec::new() };
        self.nodes.order(id, ToRunner::Assign(assignment));
        self.follow_admissions(now, id);
        self.nodes.reindex();
    }

    /// Starts, in the leader's picture, what the node starts.
    pub(super) fn follow_admissions(&mut self, now: Duration, id: NodeId) {
        while let Some(node) = self.nodes.get_mut(id)
            && let Some((task, _, placed)) = node.admission.admit()
        {
            placed.started = now;
            node.backlog -= placed.weight;
            self.change(task, |entry| entry.admitted += 1);
        }
    }

    pub(super) fn has_time_for(&self, now: Duration, lane: LaneId) -> bool {
        let limits = self.allocation_end.zip(self.ready.lane(lane).spec.timeout);
        limits.is_none_or(|(end, timeout)| now + timeout < end)
    }

    /// Takes back queued tasks that could no longer end within the allocation.
    fn recall_untimely(&mut self, now: Duration) {
        let Some(end) = self.allocation_end else { return };
        if self.next_cutoff.is_some_and(|cutoff| now >= cutoff) {
            let nodes = self.nodes.all();
            let queued =
                nodes.flat_map(|(id, node)| node.admission.queued().map(move |(task, _)| (id, task)));
            let untimely =
                queued.filter(|(_, task)| !self.has_time_for(now, self.tasks[task.0 as usize].lane));
            untimely.collect::<Vec<_>>().into_iter().for_each(|(node, task)| self.recall(node, task));
        }
        let cutoffs = self.ready.lanes().filter_map(|lane| end.checked_sub(lane.spec.timeout?));
        self.next_cutoff = cutoffs.filter(|cutoff| *cutoff > now).min();
    }

    /// Takes back half of a queue for each node that could start those tasks now.
    fn rebalance(&mut self) {
        let (mut unplaceable, mut recalls, mut takers) = (Vec::new(), Vec::new(), self.nodes.count_open());
        for (id, node) in self.nodes.with_backlog() {
            if takers == 0 {
                break;
            }
            let is_wanted = |task: &TaskId| {
                let entry = &self.tasks[task.0 as usize];
                if entry.recall != Recall::Unasked || entry.is_doubled {
                    return false;
                }
                let wish = (self.ready.lane(entry.lane).spec.need, self.shunned_by(*task));
                let is_known = unplaceable.contains(&wish);
                let has_taker = !is_known && self.nodes.with_room(wish.0, wish.1).is_some();
                unplaceable.extend((!is_known && !has_taker).then_some(wish));
                has_taker
            };
            let queued = node.admission.queued().map(|(task, _)| task);
            let (half, before) =
                (if node.recalls == 0 { queued.len().div_ceil(2) } else { 0 }, recalls.len());
            recalls.extend(queued.rev().filter(is_wanted).take(half).map(|task| (id, task)));
            takers -= usize::from(recalls.len() > before);
        }
        recalls.into_iter().for_each(|(node, task)| self.recall(node, task));
    }

    pub(super) fn recall(&mut self, node: NodeId, task: TaskId) {
        let entry = &mut self.tasks[task.0 as usize];
        if entry.recall == Recall::Unasked {
            entry.recall = Recall::Asked;
            self.nodes.order(node, ToRunner::Recall(task));
        }
    }

    pub(super) fn recall_queue(&mut self, node: NodeId) {
        let queued = self.nodes.get(node).into_iter().flat_map(|node| node.admission.queued().rev());
        queued.map(|(task, _)| task).collect::<Vec<_>>().into_iter().for_each(|task| self.recall(node, task));
    }
}
