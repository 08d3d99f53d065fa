//! The leader's side, as a state machine: tasks, reports and the time go in; orders and notices come out.
//!
//! Call [`Scheduler::dispatch`] after any number of changes, and at [`Scheduler::deadline`]. Then take all of
//! [`Scheduler::next_notice`] and [`Scheduler::next_orders`].

mod dispatch;
mod faults;
mod graph;
mod nodes;
mod quarantine;
mod ready;
mod stages;
mod stragglers;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use self::graph::{Edge, Task, TaskState};
use self::nodes::NodePool;
use self::ready::Ready;
use self::stages::StageState;
use crate::protocol::{AttemptResult, ToRunner};
use crate::{Capacity, NodeId, ResourceRequest, StageId, TaskId};

type LaneId = u32;

/// How a task is to be run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TaskSpec {
    pub need: ResourceRequest,
    pub retries: u16,
    pub timeout: Option<Duration>,
    /// In the final phase it may be given this many times its CPUs and memory.
    pub boost: Option<u16>,
    /// In the final phase it gets a second copy if it straggles.
    pub speculate: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StageSpec {
    /// Earlier stages, all of whose tasks must have succeeded.
    pub after: Vec<StageId>,
    /// Earlier stages that must have ended.
    pub after_any: Vec<StageId>,
    pub prioritize_retry: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct NewTask<'a> {
    pub stage: StageId,
    pub spec: TaskSpec,
    /// Earlier tasks that must have succeeded. They may have ended already.
    pub after: &'a [TaskId],
    /// How often it was started under earlier leaders, and how many of its retries that used.
    pub attempts: u32,
    pub retries_used: u16,
}

impl NewTask<'_> {
    pub fn new(stage: StageId, spec: TaskSpec) -> Self {
        Self { stage, spec, after: &[], attempts: 0, retries_used: 0 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TaskEnd {
    Succeeded,
    /// With how its last attempt ended.
    Failed(AttemptResult),
    /// No node is large enough.
    Refused,
    /// By that dependency, or by a stage that its own comes after.
    HeldBack(Option<TaskId>),
    Cancelled,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    /// Given once for each task. `node` is where it ran to this end.
    Ended { task: TaskId, end: TaskEnd, node: Option<NodeId> },
    /// An attempt has failed, and the task will be tried again.
    Retrying { task: TaskId, node: NodeId, uses_retry: bool },
    /// It had started before it could be cancelled.
    Uncancelled(TaskId),
    /// The stages that it comes after have ended, so its tasks may start.
    StageOpened(StageId),
    /// It is sealed, and all its tasks have ended. Or it was held back as a whole.
    StageEnded { stage: StageId, succeeded: bool },
    /// The node has failed task after task, while another succeeds.
    SetAside(NodeId),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cancellation {
    Done,
    /// It is on a node. [`Notice::Ended`] or [`Notice::Uncancelled`] will tell.
    Asked,
    TooLate,
}

/// A stage's tasks. Those in nodes' queues are waiting.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct StageTotals {
    pub total: u32,
    pub running: u32,
    pub succeeded: u32,
    /// Refused ones too.
    pub failed: u32,
    pub held_back: u32,
    pub cancelled: u32,
}

impl StageTotals {
    pub fn ended(&self) -> u32 {
        self.succeeded + self.failed + self.held_back + self.cancelled
    }
}

#[derive(Debug, Default)]
pub struct Scheduler {
    tasks: Vec<Task>,
    edges: Vec<Edge>,
    stages: Vec<StageState>,
    ready: Ready,
    nodes: NodePool,
    /// Tasks that have not ended, and those of them that run.
    unfinished: u32,
    running: u32,
    dispatches: u64,
    /// No larger node is expected.
    is_settled: bool,
    allocation_end: Option<Duration>,
    /// When queued tasks must next be taken back for want of time.
    next_cutoff: Option<Duration>,
    next_straggler_check: Option<Duration>,
    notices: VecDeque<Notice>,
    /// Tasks that get more memory at their next start, with what they had.
    to_enlarge: FxHashMap<TaskId, u64>,
}

impl Scheduler {
    pub fn new() -> Self {
        Self::default()
    }

    /// A node may join at any time, and again once it has been [lost](Self::lose).
    pub fn join(&mut self, node: NodeId, capacity: Capacity) {
        self.lose(node);
        self.nodes.join(node, capacity);
    }

    /// Whether any node that has ever joined could run such a task.
    pub fn could_hold(&self, need: ResourceRequest) -> bool {
        self.nodes.could_hold(need)
    }

    /// Tasks with a time-out do not start if they could outlast `end`, which is on the clock of [`Self::dispatch`].
    pub fn set_allocation_end(&mut self, end: Option<Duration>) {
        (self.allocation_end, self.next_cutoff) = (end, end.map(|_| Duration::ZERO));
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// One batch for one node.
    pub fn next_orders(&mut self) -> Option<(NodeId, Vec<ToRunner>)> {
        self.nodes.next_orders()
    }

    /// When to call [`Self::dispatch`] if nothing else happens.
    pub fn deadline(&self) -> Option<Duration> {
        [self.next_cutoff, self.next_straggler_check, self.nodes.next_release()].into_iter().flatten().min()
    }

    pub fn end_of(&self, task: TaskId) -> Option<TaskEnd> {
        match self.tasks[task.0 as usize].state {
            TaskState::Ended(end) => Some(end),
            _ => None,
        }
    }

    /// How often it has been started.
    pub fn attempts(&self, task: TaskId) -> u32 {
        self.tasks[task.0 as usize].attempts
    }

    pub fn stage_of(&self, task: TaskId) -> StageId {
        self.ready.lane(self.tasks[task.0 as usize].lane).stage
    }

    pub fn counts(&self, stage: StageId) -> StageTotals {
        self.stages[stage.0 as usize].counts
    }

    /// Tasks that have not ended. A graph stays open when there are none.
    pub fn unfinished(&self) -> u32 {
        self.unfinished
    }

    /// After a dispatch: nodes are there and all idle, though tasks are ready. Either the allocation ends too soon for
    /// those, or the nodes that they fit have been lost.
    pub fn is_stalled(&self) -> bool {
        self.ready.has_turns() && self.nodes.are_idle()
    }
}
