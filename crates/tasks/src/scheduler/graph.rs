//! Tasks, and what their ends mean for those that depend on them.

use super::{Cancellation, LaneId, NewTask, Notice, Scheduler, StageTotals, TaskEnd};
use crate::{NodeId, StageId, TaskId};

/// In place of an `Option`, which would double these fields of every task.
pub(super) const NONE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TaskState {
    Blocked,
    /// In its lane, though its stage may not be open.
    Ready,
    Assigned,
    Ended(TaskEnd),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Recall {
    Unasked,
    Asked,
    /// The node had started the task.
    Refused,
}

#[derive(Debug)]
pub(super) struct Task {
    pub state: TaskState,
    pub lane: LaneId,
    /// Dependencies that have not succeeded.
    blockers: u32,
    first_dependent: u32,
    /// The nodes that have a copy. It is not assigned again until both have given theirs up.
    pub copies: [NodeId; 2],
    pub failed_on: NodeId,
    pub attempts: u32,
    pub retries_used: u16,
    /// How many copies have been admitted.
    pub admitted: u8,
    pub recall: Recall,
    pub is_cancelling: bool,
    /// It has had its second copy.
    pub is_doubled: bool,
}

impl Task {
    pub fn holders(&self) -> impl Iterator<Item = NodeId> + use<> {
        self.copies.into_iter().filter(|node| *node != NONE)
    }

    pub fn counts_as_running(&self) -> bool {
        self.state == TaskState::Assigned && self.admitted > 0
    }
}

/// One of a task's dependents, in a linked list.
#[derive(Debug)]
pub(super) struct Edge {
    dependent: TaskId,
    next: u32,
}

impl Scheduler {
    /// A task may be added at any time to a stage that is not sealed.
    pub fn add(&mut self, new: NewTask<'_>) -> TaskId {
        let task = self.append(new);
        for dependency in new.after {
            let earlier = &mut self.tasks[dependency.0 as usize];
            match earlier.state {
                TaskState::Ended(TaskEnd::Succeeded) => {}
                TaskState::Ended(_) => {
                    self.end(task, TaskEnd::HeldBack(Some(*dependency)), None);
                    return task;
                }
                _ => {
                    let next = std::mem::replace(&mut earlier.first_dependent, self.edges.len() as u32);
                    self.edges.push(Edge { dependent: task, next });
                    self.tasks[task.0 as usize].blockers += 1;
                }
            }
        }
        self.put_back(task);
        task
    }

    /// A task that ended under an earlier leader. It is not run, and no notice is given of it.
    pub fn add_ended(&mut self, new: NewTask<'_>, end: TaskEnd) -> TaskId {
        let task = self.append(new);
        self.set_state(task, TaskState::Ended(end));
        task
    }

    /// The id that the next task will get.
    pub fn next_id(&self) -> TaskId {
        TaskId(self.tasks.len() as u32)
    }

    fn append(&mut self, new: NewTask<'_>) -> TaskId {
        let task = self.next_id();
        self.tasks.push(Task {
            state: TaskState::Blocked,
            lane: self.ready.lane_for(new.stage, new.spec),
            blockers: 0,
            first_dependent: NONE,
            copies: [NONE; 2],
            failed_on: NONE,
            attempts: new.attempts,
            retries_used: new.retries_used,
            admitted: 0,
            recall: Recall::Unasked,
            is_cancelling: false,
            is_doubled: false,
        });
        self.stages[new.stage.0 as usize].add_task(task);
        self.unfinished += 1;
        task
    }

    /// Cancels a task that has not started. Its dependents are held back.
    pub fn cancel(&mut self, task: TaskId) -> Cancellation {
        let entry = &mut self.tasks[task.0 as usize];
        match entry.state {
            TaskState::Blocked | TaskState::Ready => {
                self.end(task, TaskEnd::Cancelled, None);
                Cancellation::Done
            }
            TaskState::Assigned if entry.admitted == 0 && entry.recall != Recall::Refused => {
                entry.is_cancelling = true;
                let holder = entry.holders().next();
                holder.into_iter().for_each(|node| self.recall(node, task));
                Cancellation::Asked
            }
            TaskState::Assigned | TaskState::Ended(_) => Cancellation::TooLate,
        }
    }

    /// Has a task that has not ended wait for whatever it must, unless a node still has a copy.
    pub(super) fn put_back(&mut self, task: TaskId) {
        let entry = &self.tasks[task.0 as usize];
        if matches!(entry.state, TaskState::Ready | TaskState::Ended(_)) || entry.holders().next().is_some() {
            return;
        }
        let lane = self.ready.lane(entry.lane);
        if entry.is_cancelling {
            self.end(task, TaskEnd::Cancelled, None);
        } else if self.stages[lane.stage.0 as usize].is_held_back() {
            self.end(task, TaskEnd::HeldBack(None), None);
        } else if self.is_settled && !self.could_hold(lane.spec.need) {
            self.end(task, TaskEnd::Refused, None);
        } else if entry.blockers > 0 {
            self.set_state(task, TaskState::Blocked);
        } else {
            self.ready.push(entry.lane, task, entry.retries_used > 0);
            self.set_state(task, TaskState::Ready);
        }
    }

    /// No larger node is to be expected. From now on, a task that no node so far could hold is refused.
    pub fn settle(&mut self) {
        let has_misfits = self.ready.lanes().any(|lane| !self.could_hold(lane.spec.need));
        if std::mem::replace(&mut self.is_settled, true) || !has_misfits {
            return;
        }
        for task in (0..self.tasks.len() as u32).map(TaskId) {
            let need = self.ready.lane(self.tasks[task.0 as usize].lane).spec.need;
            if self.end_of(task).is_none() && !self.could_hold(need) {
                self.end(task, TaskEnd::Refused, None);
            }
        }
    }

    pub(super) fn end(&mut self, task: TaskId, end: TaskEnd, node: Option<NodeId>) {
        self.note_end(task, end, node);
        if end == TaskEnd::Succeeded {
            self.for_dependents(task, |scheduler, dependent| {
                let entry = &mut scheduler.tasks[dependent.0 as usize];
                entry.blockers -= 1;
                if entry.blockers == 0 {
                    scheduler.put_back(dependent);
                }
            });
        } else {
            // A chain may be far deeper than the stack.
            let mut unsuccessful = vec![task];
            while let Some(earlier) = unsuccessful.pop() {
                self.for_dependents(earlier, |scheduler, dependent| {
                    if scheduler.end_of(dependent).is_none() {
                        scheduler.note_end(dependent, TaskEnd::HeldBack(Some(earlier)), None);
                        unsuccessful.push(dependent);
                    }
                });
                self.conclude_stage(self.stage_of(earlier));
            }
        }
        self.conclude_stage(self.stage_of(task));
    }

    fn note_end(&mut self, task: TaskId, end: TaskEnd, node: Option<NodeId>) {
        self.tasks[task.0 as usize].is_cancelling = false;
        self.set_state(task, TaskState::Ended(end));
        self.notices.push_back(Notice::Ended { task, end, node });
    }

    fn for_dependents(&mut self, task: TaskId, mut visit: impl FnMut(&mut Self, TaskId)) {
        let mut edge = self.tasks[task.0 as usize].first_dependent;
        while let Some(&Edge { dependent, next }) = self.edges.get(edge as usize) {
            visit(self, dependent);
            edge = next;
        }
    }

    pub(super) fn set_state(&mut self, task: TaskId, state: TaskState) {
        self.change(task, |entry| entry.state = state);
    }

    /// Every change that bears on a count goes through here.
    pub(super) fn change(&mut self, task: TaskId, change: impl FnOnce(&mut Task)) {
        let entry = &mut self.tasks[task.0 as usize];
        let (had_ended, was_running) =
            (matches!(entry.state, TaskState::Ended(_)), entry.counts_as_running());
        change(entry);
        let StageId(stage) = self.ready.lane(entry.lane).stage;
        let counts = &mut self.stages[stage as usize].counts;
        for running in [&mut counts.running, &mut self.running] {
            *running = *running + u32::from(entry.counts_as_running()) - u32::from(was_running);
        }
        if let (TaskState::Ended(end), false) = (entry.state, had_ended) {
            *counter(counts, end) += 1;
            self.unfinished -= 1;
        }
    }
}

fn counter(counts: &mut StageTotals, end: TaskEnd) -> &mut u32 {
    match end {
        TaskEnd::Succeeded => &mut counts.succeeded,
        TaskEnd::Failed(_) | TaskEnd::Refused => &mut counts.failed,
        TaskEnd::HeldBack(_) => &mut counts.held_back,
        TaskEnd::Cancelled => &mut counts.cancelled,
    }
}
