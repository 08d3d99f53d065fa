//! Decides which task runs where and when. Only [`journal`] does any I/O.
//!
//! The leader has a [`Scheduler`], and each node an [`Admission`]. They exchange the messages of [`protocol`].
//! A [`flow::Flow`] feeds a scheduler with the stages of a job, and says what to write to the journal.

mod admission;
pub mod calls;
pub mod flow;
pub mod items;
pub mod journal;
pub mod protocol;
mod resources;
pub mod running_list;
mod scheduler;

use serde::{Deserialize, Serialize};

pub use crate::admission::Admission;
pub use crate::resources::{Capacity, Grant, MOST_GPUS, ResourceRequest, WHOLE};
pub use crate::scheduler::{
    Cancellation, NewTask, Notice, Scheduler, StageSpec, StageTotals, TaskEnd, TaskSpec,
};

/// Tasks are numbered from 0, in the order that they were added.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId(pub u32);

/// Stages are numbered from 0, in the order that they were added.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StageId(pub u32);

/// A node's place in the backend's order.
pub type NodeId = u32;
