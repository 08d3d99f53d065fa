//! What happened in a run, as its agents tell it.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cause::Cause;
use crate::job::RestartScope;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    #[serde(flatten)]
    pub kind: EventKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum EventKind {
    /// Every node has joined. Their names are in rank order.
    Gathered {
        nodes: Vec<String>,
        workers: u32,
    },
    /// All of a role's workers were started, or one of them again.
    Started {
        role: String,
        first_rank: u32,
        workers: u32,
        attempt: u32,
        master: String,
    },
    /// A failure that follows from an earlier one has `consequence` set.
    Failed {
        cause: Cause,
        consequence: bool,
    },
    Restarting {
        cause: Cause,
        scope: RestartScope,
        restart: u32,
        of: u32,
    },
    /// Another program took the master port first. This uses no restart.
    PortClash {
        role: String,
        port: u16,
    },
    Finished {
        role: String,
    },
    Warning {
        message: String,
    },
}

impl EventKind {
    pub fn warning(message: impl Into<String>) -> Self {
        Self::Warning { message: message.into() }
    }

    pub fn now(self) -> Event {
        Event { time: Timestamp::now(), kind: self }
    }

    /// Whether someone who is watching the workers' output should be told.
    pub fn is_news(&self) -> bool {
        matches!(self, Self::Restarting { .. } | Self::PortClash { .. } | Self::Warning { .. })
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gathered { nodes, workers } => {
                write!(f, "{} node(s) joined, for {workers} worker(s)", nodes.len())
            }
            Self::Started { role, first_rank, workers: 1, attempt, .. } => {
                write!(f, "started rank {first_rank} ({role}), attempt {attempt}")
            }
            Self::Started { role, first_rank, workers, attempt, master } => {
                let last_rank = first_rank + workers - 1;
                write!(
                    f,
                    "started ranks {first_rank}-{last_rank} ({role}), attempt {attempt}, meeting at {master}"
                )
            }
            Self::Failed { cause, consequence: false } => cause.fmt(f),
            Self::Failed { cause, consequence: true } => write!(f, "as a result, {cause}"),
            Self::Restarting { cause, scope, restart, of } => {
                write!(f, "{cause}; restarting the {scope} (restart {restart} of {of})")
            }
            Self::PortClash { role, port } => {
                write!(f, "another program took port {port}; starting {role} again on a new port")
            }
            Self::Finished { role } => write!(f, "{role} finished"),
            Self::Warning { message } => write!(f, "warning: {message}"),
        }
    }
}
