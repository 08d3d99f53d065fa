//! What goes into the state machine, and what comes out.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use runyard_core::Plan;
use runyard_core::event::EventKind;
use runyard_core::state::{Outcome, Versioned};
use runyard_core::task_counts::TaskCounts;
use runyard_proto::control::{AgentMessage, LeaderMessage, NodeCommand, Urgency};

use crate::timing;

#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// Monotonic, and meaningful on this node only.
    pub clock: Duration,
    /// Only ever written down.
    pub wall: Timestamp,
}

/// A connection that another agent made to this one.
pub type Connection = u64;
/// The leader's link to its own member.
pub(crate) const OWN: Connection = 0;

/// What the backend does when agents leave a run that has not ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replacement {
    /// Nothing: these nodes are all that there will be.
    #[default]
    None,
    /// It queues for a whole new allocation. This one began at `since`.
    Requeue { since: Timestamp },
    /// It starts another agent for each one that leaves.
    PerNode,
}

impl Replacement {
    pub fn requeues(self) -> bool {
        self != Self::None
    }

    /// Slurm may signal the deepest process first, so any exit status may answer a stop that no agent has heard of.
    pub fn signals_workers(self) -> bool {
        matches!(self, Self::Requeue { .. })
    }

    /// How long a lost node may take to come back, or another to take its place.
    pub(crate) fn rejoin_timeout(self, plan: &Plan) -> Duration {
        match self {
            Self::Requeue { .. } => timing::SETTLE,
            Self::None | Self::PerNode => plan.placement.gather_timeout.0,
        }
    }
}

/// How a connection ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disconnect {
    /// The other end hung up, or its process has ended.
    Clean,
    /// The other end may not know.
    Broken,
}

#[derive(Debug, Clone)]
pub enum Discovery {
    /// `addresses` are where this agent listens, should it take the lease.
    Store {
        plan: Arc<Plan>,
        launch: u32,
        addresses: Vec<SocketAddr>,
        replacement: Replacement,
    },
    Endpoint(String),
}

#[derive(Debug, Clone)]
pub enum Input {
    /// The time given by [`crate::Gang::deadline`] has come.
    Tick,
    Store(StoreReply),
    Dialled(Result<Route, DialError>),
    FromLeader(LeaderMessage),
    LeaderClosed(Disconnect),
    /// From another agent. Connections are numbered from 1.
    FromAgent(Connection, AgentMessage),
    Closed(Connection, Disconnect),
    /// From this node's workers, for the leader.
    Local(AgentMessage),
    /// From the dispatcher that the leader of this epoch began.
    Dispatcher(u64, DispatcherEvent),
    Cancel(Urgency),
    /// The backend is taking this node away.
    Leave,
    /// This agent could not run for a while. Either the whole job was suspended, or the others have gone on without it.
    Resumed,
}

#[derive(Debug, Clone)]
pub enum StoreReply {
    /// Answers a load, or a save that came too late.
    Latest(Box<Versioned>),
    Saved {
        version: String,
    },
    Failed {
        message: String,
        /// The store is within reach, and refused.
        answered: bool,
    },
}

/// A connection to the leader.
#[derive(Debug, Clone)]
pub struct Route {
    /// The target of [`Action::Dial`] that answered.
    pub target: String,
    pub address: IpAddr,
    pub leader_address: IpAddr,
}

#[derive(Debug, Clone)]
pub struct DialError {
    /// The host answered that nothing listens there.
    pub refused: bool,
    /// An agent answered, and has another secret.
    pub wrong_secret: bool,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Load,
    /// Swap in the state, if the version is still the latest.
    Save(Box<Versioned>),
    /// Connect to the first of these that proves the secret, within the usual time or this one.
    Dial(Vec<String>, Option<Duration>),
    ToLeader(AgentMessage),
    HangUp,
    ToAgent(Connection, LeaderMessage),
    Close(Connection),
    Node(NodeCommand),
    /// Stops or continues the workers, if their ranks could have been given to another node.
    Pause(bool),

    Dispatcher(DispatcherCommand),

    Event(EventKind),
    /// With the reason, when the run itself has not ended.
    Exit {
        code: u8,
        error: Option<String>,
    },
}

/// From the leader to its dispatcher.
#[derive(Debug, Clone, PartialEq)]
pub enum DispatcherCommand {
    Begin {
        plan: Arc<Plan>,
        launch: u32,
        epoch: u64,
    },
    /// This attempt of the node's runner is about to start, and may have tasks.
    Admit {
        node: u32,
        attempt: u32,
        name: String,
    },
    /// It gets no more tasks.
    Drain(u32),
    /// Nothing that it started is left.
    Lose(u32),
    AllocationLeft(Duration),
    /// No runner is left. [`DispatcherEvent::Closed`] answers it, once the journal has all that they reported.
    Close,
    /// This agent leads no more.
    Abandon,
}

/// From the dispatcher to its leader.
#[derive(Debug, Clone)]
pub enum DispatcherEvent {
    TaskCounts(Box<TaskCounts>),
    Event(Box<EventKind>),
    /// For the run's state.
    Warning(String),
    /// Every task has ended, or the rest never can.
    End(Box<Outcome>),
    /// The tasks that are left might not end within this allocation.
    OutOfTime,
    Closed,
}
