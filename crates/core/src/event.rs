//! What happened in a run, as its agents tell it.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cause::Cause;
use crate::job::RestartScope;
use crate::stacks::{self, Stack};
use crate::steps::{Mark, Stall, Straggler};
use crate::task_counts::{Counts, StageCounts};
use crate::units::Span;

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
    /// Enough nodes have joined. Their names are in the backend's order, spares included.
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
        /// The nodes that have these ranks, in order, each with its number of them.
        #[serde(default)]
        nodes: Vec<(String, u32)>,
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
        /// Zero in a run that restarts for as long as it gets further.
        of: u32,
    },
    /// Workers are stopped, and will be started again. This uses no restart.
    Interrupted {
        reason: String,
        /// The preemption, time limit or lost node. None when a role grows.
        cause: Option<Cause>,
    },
    /// The agents have given up their nodes, and the run waits for new ones.
    Requeued {
        cause: Cause,
    },
    /// Where the workers were, when they hung or `runyard stacks` asked.
    Stacks {
        groups: Vec<Stack>,
        /// For a hang, how long there had been no progress.
        quiet_for: Option<Span>,
        /// The number of the request that this answers.
        request: Option<u32>,
    },
    /// How the tasks stand.
    Tasks {
        stages: Vec<StageCounts>,
    },
    /// How far a role's training has come.
    Steps {
        role: String,
        #[serde(flatten)]
        mark: Mark,
    },
    /// An attempt does steps again that an earlier one had done.
    WentBack {
        attempt: u32,
        from: u64,
        to: u64,
        /// The earlier attempt may have got further than `from`, unheard.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        or_later: bool,
    },
    Stalled {
        #[serde(flatten)]
        stall: Stall,
        groups: Vec<Stack>,
    },
    /// The workers have come out of a stall by themselves.
    Recovered,
    Straggling {
        #[serde(flatten)]
        straggler: Straggler,
    },
    /// Something that recovery did, such as to wait or to use a spare.
    Note {
        message: String,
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

    pub fn note(message: impl Into<String>) -> Self {
        Self::Note { message: message.into() }
    }

    pub fn now(self) -> Event {
        Event { time: Timestamp::now(), kind: self }
    }

    /// Whether it only gives the latest of figures that the status has too.
    pub fn is_count(&self) -> bool {
        matches!(self, Self::Tasks { .. } | Self::Steps { .. })
    }

    /// Whether someone who is watching the workers' output should be told.
    pub fn is_news(&self) -> bool {
        !matches!(
            self,
            Self::Gathered { .. }
                | Self::Started { .. }
                | Self::Failed { .. }
                | Self::Stacks { .. }
                | Self::Tasks { .. }
                | Self::Steps { .. }
                | Self::Finished { .. }
        )
    }
}

/// A restart's number, with the limit if there is one.
pub fn out_of(restart: u32, of: u32) -> String {
    if of == 0 { restart.to_string() } else { format!("{restart} of {of}") }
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
            Self::Started { role, first_rank, workers, attempt, master, .. } => {
                let last_rank = first_rank + workers - 1;
                write!(
                    f,
                    "started ranks {first_rank}-{last_rank} ({role}), attempt {attempt}, meeting at {master}"
                )
            }
            Self::Failed { cause, consequence: false } => cause.fmt(f),
            Self::Failed { cause, consequence: true } => write!(f, "as a result, {cause}"),
            Self::Restarting { cause, scope, restart, of } => {
                write!(f, "{cause}; restarting the {scope} (restart {})", out_of(*restart, *of))
            }
            Self::Interrupted { reason, cause: None } => f.write_str(reason),
            Self::Interrupted { reason, cause: Some(cause) } => write!(f, "{cause}; {reason}"),
            Self::Requeued { .. } => f.write_str("the workers have stopped, and the nodes are given up"),
            Self::Stacks { groups, .. } => {
                write!(f, "took the workers' stacks")?;
                stacks::odd_one(groups).iter().try_for_each(|odd| write!(f, ": {}", odd.sentence()))
            }
            Self::Tasks { stages } => write!(f, "tasks: {}", Counts::of(stages)),
            Self::Steps { mark, .. } => write!(f, "step {}", mark.best().map_or(0, |series| series.step)),
            Self::WentBack { attempt, from, to, or_later } => {
                let doubt = if *or_later { " or later" } else { "" };
                write!(f, "attempt {attempt} went back from step {from}{doubt} to step {to}")
            }
            Self::Stalled { stall, .. } => write!(f, "the run has stalled: {}", stall.message),
            Self::Recovered => f.write_str("the run is making progress again"),
            Self::Straggling { straggler } => straggler.fmt(f),
            Self::Note { message } => f.write_str(message),
            Self::PortClash { role, port } => {
                write!(f, "another program took port {port}; starting {role} again on a new port")
            }
            Self::Finished { role } => write!(f, "{role} finished"),
            Self::Warning { message } => write!(f, "warning: {message}"),
        }
    }
}
