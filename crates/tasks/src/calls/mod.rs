//! Tasks that are calls of a caller's functions, and whose arguments are each other's values.
//!
//! The caller's [`Lineage`] knows how each value was made. The leader's [`Exchange`] knows only the calls under way. So one
//! rule recovers from a lost value, a lost node and a lost leader: the caller sends the call again, as a new task.

mod exchange;
mod lineage;

use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::exchange::Exchange;
pub use self::lineage::{Lineage, LineageEffect, NewCall};
use crate::{TaskId, TaskSpec};

/// What a call's arguments and small inputs may add up to.
pub const MOST_WORK_BYTES: usize = 1 << 30;

/// The caller's number for a call or a value. It stays the same however often the call is sent.
pub type Key = u32;

/// Pickled data, which only Python reads.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bytes(#[serde(with = "serde_bytes")] pub Vec<u8>);

/// A file of a large value. A key's later ones have higher versions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileName {
    pub key: Key,
    pub version: u32,
}

impl std::fmt::Display for FileName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.key, self.version)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Value {
    /// It travels with the messages that speak of it.
    Small(Arc<Bytes>),
    /// It stays with the agent at that address, and those who need it fetch it.
    Large(FileName, SocketAddr),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallInput {
    Known(Value),
    /// What that task returns. The sender had not heard of its end.
    Of(TaskId),
}

/// What a node is to do for one task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallWork {
    /// Such as `embed/17`.
    pub name: String,
    /// For its value, if that is large.
    pub file: FileName,
    /// The key of the first input, by which a worker keeps it.
    pub function: Key,
    pub inputs: Vec<CallInput>,
    pub arguments: Arc<Bytes>,
}

/// From the caller to the leader. Tasks are numbered from 0 on each connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallerRequest {
    Call(TaskSpec, CallWork),
    /// Answered by the task's end, or by [`Reply::Uncancelled`].
    Cancel(TaskId),
    /// The sender has taken in this many ends, and names none of those tasks from now on.
    Heard(u64),
    /// No more calls will come, and the run has succeeded.
    Finish,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// With the agent of the node where it last ran, which has copies of its large inputs.
    Ended(TaskId, CallEnd, Option<SocketAddr>),
    Uncancelled(TaskId),
    /// How many tasks of the usual size the nodes run at once.
    Slots(u32),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallEnd {
    Returned(Value),
    Failed(CallFailure),
    /// It did not run, because an input has no value.
    HeldBack,
    /// It did not run, because that file could not be fetched for this reason.
    InputLost(FileName, String),
    Cancelled,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallFailure {
    /// One line for people, and the exception as Python packs it.
    Raised(String, Arc<Bytes>),
    /// It has no exception, as after a segfault.
    Other(String),
    Cancelled,
}

/// About what each takes on the wire.
impl CallWork {
    pub fn bytes(&self) -> usize {
        let bytes = |input: &CallInput| {
            if let CallInput::Known(Value::Small(bytes)) = input { bytes.0.len() + 16 } else { 64 }
        };
        self.arguments.0.len() + self.inputs.iter().map(bytes).sum::<usize>()
    }
}

impl CallerRequest {
    pub fn bytes(&self) -> usize {
        if let Self::Call(_, work) = self { work.bytes() } else { 0 }
    }
}

impl Reply {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Ended(
                _,
                CallEnd::Returned(Value::Small(bytes)) | CallEnd::Failed(CallFailure::Raised(_, bytes)),
                _,
            ) => bytes.0.len(),
            _ => 0,
        }
    }
}

/// Why a call fails whose [`CallWork`] passes [`MOST_WORK_BYTES`].
pub const TOO_MUCH_WORK: &str = "its small arguments add up to over 1 GiB; reduce them in steps";
