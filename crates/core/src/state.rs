//! The small part of a record that changes, and the store that guards it.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Plan;
use crate::cause::{Cause, exit};
use crate::kept_state::Kept;
use crate::steps::{Fruitless, StepProgress};
use crate::streams::{Origin, Stream};
use crate::task_counts::TaskCounts;

/// The state must fit the space that is set aside for it.
const SHORTFALLS_KEPT: usize = 24;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct State {
    /// 0, then one more at each resume. Agents of an earlier launch leave.
    pub launch: u32,
    /// When a resume began. The header names the new launch a moment later.
    pub resuming: Option<Timestamp>,
    /// One more for each new leader. Orders carry it.
    pub epoch: u64,
    pub lease: Option<Lease>,
    /// A client has asked for the run to stop.
    pub cancel: bool,
    /// And for that to skip the grace period.
    pub kill: bool,
    /// A client has begun to remove the run, so none may resume it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub removed: bool,
    /// How often clients have asked for the workers' stacks.
    pub stacks_asked: u32,
    pub progress: Progress,
    /// Set when every worker has gone.
    pub ended: Option<Timestamp>,
    /// Someone has seen to telling the run's webhook of the end.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub notified: bool,
}

/// Who leads, and where to reach it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub node: u32,
    pub name: String,
    /// As in [`Progress::roster`].
    #[serde(default)]
    pub agent: u64,
    pub addresses: Vec<SocketAddr>,
    /// Agents only watch this for change, since their clocks may differ.
    pub renewed: Timestamp,
    /// The agents that may take it sooner than others, since the leader stops soon after it last heard from them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "deputies")]
    pub standbys: Vec<u64>,
    /// Workers of an earlier leader may still run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_taking_over: bool,
    /// How its holder has ended with all its workers, if the backend has seen that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder_end: Option<String>,
}

/// What the leader writes down, and the next leader starts from.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Progress {
    /// When the nodes of this launch had first joined.
    pub started: Option<Timestamp>,
    /// Running time since then, which leaves out waits in a queue.
    pub ran: Duration,
    /// When the present allocation began.
    pub allocated: Option<Timestamp>,
    /// The agents that may have workers. The next leader starts none until it has accounted for these.
    pub roster: Vec<u64>,
    /// Set while workers cannot run for want of nodes.
    pub waiting: Option<Wait>,
    pub requeues: u32,
    /// Allocations that have ended since a worker was last started.
    pub idle_allocations: u32,
    /// Lost nodes that used no restart, and `ran` at the last of them.
    #[serde(rename = "excused")]
    pub free_losses: (u32, Duration),
    /// Nodes whose health command failed, which a requeue avoids.
    pub unhealthy: Vec<String>,
    /// The last request for stacks that a leader has taken up.
    pub stacks_taken: u32,
    pub restarts: u32,
    /// How often each rank has been started, which is the number of its next attempt.
    pub starts: Vec<u32>,
    /// Finished roles that others came `after`. They do not run again.
    pub finished: Vec<String>,
    /// In a job of tasks, as the leader last counted them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks: Option<TaskCounts>,
    /// Once a worker has made steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<StepProgress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept: Option<Kept>,
    /// Decided at once, while workers may still be stopping.
    pub outcome: Option<Outcome>,
    /// What could not be written as an event, such as that the disk was full.
    pub warnings: Vec<String>,
    /// Logs that the disk had not taken whole when their workers ended, in any launch.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shortfalls: Vec<Shortfall>,
}

impl Progress {
    /// A run that keeps its state restarts for as long as it gets further, unless it was given a number.
    pub fn restarts_unasked(&self, plan: &Plan) -> bool {
        plan.recovery.may_restart_unasked && self.kept.is_some()
    }

    pub fn has_restart(&self, plan: &Plan) -> bool {
        self.restarts < plan.restarts || self.restarts_unasked(plan)
    }

    pub fn may_lose_a_node(&self, plan: &Plan) -> bool {
        plan.may_lose_a_node() || self.restarts_unasked(plan)
    }

    /// Uses a restart. Otherwise it gives the reason, unless that is only that none is left.
    pub fn spend_restart(&mut self, plan: &Plan, cause: &Cause) -> Result<(), Option<String>> {
        match &mut self.kept {
            Some(kept) if plan.recovery.may_restart_unasked => {
                kept.note_failure(cause).map_or(Ok(()), |reason| Err(Some(reason)))?
            }
            _ if self.restarts >= plan.restarts => return Err(None),
            _ => {}
        }
        self.restarts += 1;
        Ok(())
    }

    /// Of too many, those stay that decide a run's metrics: its last attempts', and its lowest ranks'.
    pub fn note_shortfalls(&mut self, shortfalls: Vec<Shortfall>) {
        self.shortfalls.retain(|known| shortfalls.iter().all(|new| new.origin != known.origin));
        self.shortfalls.extend(shortfalls);
        self.shortfalls.sort_by_key(|Shortfall { origin: Origin { attempt, rank, stream }, .. }| {
            (*stream != Stream::Metrics, std::cmp::Reverse(*attempt), *rank)
        });
        self.shortfalls.truncate(SHORTFALLS_KEPT);
    }
}

/// A log that lacked something when its worker ended. Its agent may have written more of it since.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    pub origin: Origin,
    /// What its length is to be.
    pub length: u64,
    /// How many more bytes its agent could not hold.
    pub lost: u64,
    pub launch: u32,
    pub time: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// It has been paid for with a restart, or needs none.
    pub cause: Cause,
    /// The agents have given up their nodes.
    pub requeued: bool,
    /// The agents were sent SIGTERM, and cannot tell why.
    #[serde(default)]
    pub signalled: bool,
}

impl Wait {
    pub fn new(cause: Cause) -> Self {
        Self { cause, requeued: false, signalled: false }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", content = "cause", rename_all = "lowercase")]
pub enum Outcome {
    Succeeded,
    Failed(Cause),
    Cancelled,
    /// Every agent vanished without writing an end.
    Lost(Cause),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum RunState {
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Lost,
}

impl RunState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl Outcome {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Succeeded => 0,
            Self::Cancelled => exit::CANCELLED,
            Self::Failed(cause) | Self::Lost(cause) => cause.exit_code,
        }
    }

    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Failed(cause) | Self::Lost(cause) => Some(cause),
            Self::Succeeded | Self::Cancelled => None,
        }
    }
}

impl State {
    /// How the run ended, once it has.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.ended.and(self.progress.outcome.as_ref())
    }

    pub fn run_state(&self) -> RunState {
        match self.outcome() {
            Some(Outcome::Succeeded) => RunState::Succeeded,
            Some(Outcome::Failed(_)) => RunState::Failed,
            Some(Outcome::Cancelled) => RunState::Cancelled,
            Some(Outcome::Lost(_)) => RunState::Lost,
            None if self.progress.started.is_some() && !self.is_requeued() => RunState::Running,
            None => RunState::Pending,
        }
    }

    pub fn is_requeued(&self) -> bool {
        self.progress.waiting.as_ref().is_some_and(|wait| wait.requeued)
    }

    /// Ends a run whose agents have all gone. What the leader had decided stands, then a cancel, then `otherwise`.
    pub fn close(&mut self, otherwise: Outcome) {
        self.progress.outcome.get_or_insert(if self.cancel { Outcome::Cancelled } else { otherwise });
        self.ended.get_or_insert_with(Timestamp::now);
    }

    /// The state that a resumed run starts from: attempts go on counting, and the budgets are new.
    pub fn resumed(&self) -> Self {
        let from_scratch = self.progress.outcome == Some(Outcome::Succeeded);
        let finished = if from_scratch { Vec::new() } else { self.progress.finished.clone() };
        let (starts, shortfalls) = (self.progress.starts.clone(), self.progress.shortfalls.clone());
        let steps = self.progress.steps.clone().map(|steps| StepProgress {
            fruitless: Fruitless::default(),
            stall: None,
            stragglers: Vec::new(),
            ..steps
        });
        let kept = self.progress.kept.as_ref().map(Kept::resumed);
        let progress = Progress { starts, finished, shortfalls, steps, kept, ..Progress::default() };
        Self { launch: self.launch + 1, epoch: self.epoch, progress, ..Self::default() }
    }
}

/// A state, and the mark by which its store knows whether it is still the latest.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Versioned {
    pub version: String,
    pub state: State,
}

/// A compare-and-swap store for one run's [`State`].
pub trait Store: Send {
    fn load(&mut self) -> io::Result<Versioned>;

    /// Writes `state` if the latest version is still `expected`. Returns the new version, or `None` if it is not.
    fn swap(&mut self, expected: &str, state: &State) -> io::Result<Option<String>>;
}

/// Applies `change` to the latest state until it sticks, and returns the result.
pub fn update(store: &mut dyn Store, mut change: impl FnMut(&mut State)) -> io::Result<State> {
    loop {
        let latest = store.load()?;
        let mut state = latest.state.clone();
        change(&mut state);
        if state == latest.state || store.swap(&latest.version, &state)?.is_some() {
            return Ok(state);
        }
    }
}
