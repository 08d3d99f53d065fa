//! What the scheduler and a node say to each other. Both send batches of these, which arrive in order.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{ResourceRequest, StageId, TaskId};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToRunner {
    Assign(TaskAssignment),
    /// Always answered, by [`FromRunner::Returned`] or [`FromRunner::Kept`].
    Recall(TaskId),
    /// Another copy has won. If the node still has the task, it ends as [`AttemptResult::Interrupted`].
    Kill(TaskId),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskAssignment {
    pub task: TaskId,
    pub stage: StageId,
    /// How often the task has been started before.
    pub attempt: u32,
    pub need: ResourceRequest,
    /// Counted by the node, from when it starts the task.
    pub timeout: Option<Duration>,
    /// What to do. The scheduler leaves it empty, for its driver to fill.
    #[serde(with = "serde_bytes")]
    pub payload: Vec<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromRunner {
    Ended(Ended),
    /// The task was recalled before it started.
    Returned(TaskId),
    /// The recall came too late.
    Kept(TaskId),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub task: TaskId,
    pub verdict: AttemptResult,
    pub took: Duration,
    /// What came of it. The scheduler does not read it.
    #[serde(with = "serde_bytes")]
    pub payload: Vec<u8>,
}

/// How one attempt ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttemptResult {
    Succeeded,
    Failed,
    TimedOut,
    /// It is tried again with twice the memory, which uses no retry, until it has had a whole node's.
    OutOfMemory,
    /// It was killed on order, or a value that it needs was lost. It goes back to wait, and uses no retry.
    Interrupted,
}
