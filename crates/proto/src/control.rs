//! What the leader and the other agents say on a control connection.
//!
//! An order holds all that is needed to obey it, so an agent can join with an endpoint and the secret alone.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use runyard_core::Site;
use runyard_core::cause::Cause;
use runyard_core::job::{Command, Env, NumaBinding, Procs, Resources, Signal};
use runyard_core::node_timeout::NodeTimeout;
use runyard_core::plan::TasksPlan;
use runyard_core::printed_metrics::Patterns;
use runyard_core::runtime::Bootstrap;
use runyard_core::stacks::Stack;
use runyard_core::state::Shortfall;
use runyard_core::steps::Mark;
use serde::{Deserialize, Serialize};

use crate::directory::{Directory, Endpoint};
use crate::kept_state::{self, Standstill};

/// From an agent to the leader.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AgentMessage {
    /// The first message. It also says that the sender has no workers.
    Join(Join),
    /// `sent` is on the sender's clock, and `echo` is the leader's clock in the last [`LeaderCommand::Pong`].
    Ping {
        sent: Duration,
        echo: Duration,
    },
    Port {
        request_id: u64,
        port: Result<u16, String>,
    },
    /// A worker's main process has ended. Its children may live on until [`Stop`].
    Exited {
        rank: u32,
        failure: Option<Box<Failure>>,
    },
    /// Nothing is left of these workers, and all their output is in the record.
    Cleared {
        ranks: Vec<u32>,
    },
    /// Comes before [`AgentMessage::Cleared`] if the record's disk has not taken it all.
    Shortfalls(Vec<Shortfall>),
    /// A process has survived SIGKILL.
    Stuck {
        process: String,
    },
    Cancel {
        urgency: Urgency,
    },
    /// A worker's process has started, the first of its order.
    Spawned,
    /// The agent has been sent SIGUSR1 or SIGUSR2.
    Signalled {
        signal: Signal,
    },
    /// The backend is taking this node away.
    Leaving,
    /// With what the health command said, if it failed.
    Checked {
        request_id: u64,
        error: Option<String>,
    },
    Activity {
        request_id: u64,
        activity: ProgressAges,
    },
    Stacks {
        request_id: u64,
        stacks: Vec<Stack>,
    },
    /// Of each worker that has made steps. It comes when they change, and before a worker's end is told.
    Steps(Vec<WorkerSteps>),
    /// A worker of the node that has this rank has read an earlier attempt's checkpoint.
    Resumes {
        rank: u32,
        attempt: u32,
    },
    /// A loss among a worker's metrics is no longer a number.
    Diverged {
        attempt: u32,
        what: String,
    },
    /// A worker of this node uses the bus, so the node wants a [`NodeCommand::Directory`] at each change.
    Bus {
        endpoint: Option<Endpoint>,
    },
    KeptState(kept_state::Report),
    /// Of workers that keep their state. It is repeated while it lasts.
    Standstills(Vec<Standstill>),
    /// A worker that keeps its state has failed after that step. It comes before its end is told.
    FailedAfter {
        step: u64,
    },
    /// A client has changed the store.
    Refresh,
    /// For the record's events.
    Note {
        message: String,
    },
    /// A warning for the record's events, once however many nodes say it.
    Notice {
        message: String,
    },
    /// For the run's state, since it may be about a record that takes no event.
    Warning {
        message: String,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub node: NodeFacts,
    /// The newest epoch that the sender has heard of.
    pub epoch: u64,
    /// The two ends of this connection, which are thus known to reach each other.
    pub address: IpAddr,
    pub leader_address: IpAddr,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeFacts {
    /// The node's place in the backend's order. Without one, it takes a free place.
    pub number: Option<u32>,
    pub name: String,
    /// Random. An agent that is started in place of another has the same, once all that the other started is dead.
    pub agent: u64,
    /// The same for nodes that share a kernel.
    #[serde(default)]
    pub boot: String,
    /// Slurm's name for the node, if the agent is a task of the run's own step.
    #[serde(default)]
    pub slurm_name: Option<String>,
    pub cpus: u32,
    pub gpus: u32,
    /// Where others reach its workers, in place of its end of the connection to the leader.
    #[serde(default)]
    pub address: Option<IpAddr>,
    /// Where the agent listens, or 0.
    #[serde(default)]
    pub port: u16,
    #[serde(default)]
    pub command_override: Option<Box<CommandOverride>>,
}

/// What a node that was started by a command of its own runs, in place of the plan's.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CommandOverride {
    pub command: Command,
    pub work_dir: String,
    pub procs: Procs,
}

/// How long ago any of a node's workers last gave each sign of progress.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ProgressAges {
    pub output: Option<Duration>,
    pub heartbeat: Option<Duration>,
    pub step: Option<Duration>,
    /// To the output folder. It is looked for only when steps have stopped.
    pub write: Option<Duration>,
    /// The steps come often enough for the hang time-out to go by them.
    pub has_regular_steps: bool,
    pub startup: Startup,
}

/// How far a node's workers have come on the way to their first step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Startup {
    #[default]
    Begun,
    /// On stdout, and so more than a warning.
    Printed,
    ImportedTorch,
    /// One has built an optimizer, or an earlier attempt made steps.
    ExpectsSteps,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerSteps {
    pub mark: Mark,
    pub first_reported: Option<u64>,
    /// Where it has saved last.
    pub folder: Option<String>,
    /// Since it last made a step or was seen to work.
    pub quiet_for: Duration,
    pub pause: Pause,
    /// In a process group, once it has made enough steps.
    pub share: Option<StepShare>,
}

/// What a worker does that is between steps for longer than usual.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    /// In a process group, it has done nothing for longer than a step.
    pub is_waiting: bool,
    pub is_stalled: bool,
    /// By a signal, and not by a debugger.
    pub is_stopped: bool,
    pub is_debugged: bool,
    /// The process that made the steps has gone, and the worker goes on with something else.
    pub is_over: bool,
    /// It has made no step yet, and is no program that may rightly be idle, such as a server.
    pub is_to_train: bool,
}

/// A rank's usual seconds in a step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct StepShare {
    pub whole: f64,
    /// All but those in which it waits for its peers.
    pub own: f64,
    /// Of its own, those in which it waits for data.
    pub data: f64,
    /// Those in which it could have run, and had no CPU.
    pub queued: f64,
    /// The standard error of `own`.
    pub error: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub blame: Blame,
}

/// Whose fault a worker's failure seems to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Blame {
    Itself,
    /// It complained of a lost connection.
    Peer,
    /// Another program had taken the master port.
    PortClash,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Urgency {
    /// SIGTERM, and SIGKILL after the grace period.
    Graceful,
    /// SIGKILL.
    Immediate,
}

/// From the leader to an agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LeaderMessage {
    /// The epoch of the lease that this order was given under.
    pub epoch: u64,
    pub command: LeaderCommand,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LeaderCommand {
    /// Answers a ping: the leader still held its lease after `echo`, on the agent's clock.
    Pong {
        sent: Duration,
        echo: Duration,
        /// For an agent that has no plan.
        node_timeout: NodeTimeout,
        /// Something can take over from a silent node, so the shorter times hold.
        is_quick: bool,
        /// How long after `echo` the agent's workers may run.
        valid_for: Duration,
    },
    Node(NodeCommand),
    Exit {
        code: u8,
    },
    /// There is no place for this agent.
    Refuse {
        reason: String,
    },
}

/// What an agent carries out on its node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeCommand {
    PickPort {
        request_id: u64,
    },
    Start(Box<Start>),
    Stop(Stop),
    /// Asks for an [`AgentMessage::Activity`].
    Probe {
        request_id: u64,
    },
    /// `native` frames take about a second more.
    TakeStacks {
        request_id: u64,
        native: bool,
    },
    /// Another node of the role has sent [`AgentMessage::Resumes`].
    Resumed,
    /// With the address at which the other nodes reach this one.
    Directory(Box<Directory>, IpAddr),
    KeptState(kept_state::Order),
}

/// Ends these workers and all that they started.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub ranks: Vec<u32>,
    pub grace: Duration,
    /// The signal that asks for a checkpoint, in place of a plain SIGTERM.
    pub checkpoint: Option<Signal>,
    /// They are runners whose tasks have all ended, so what those left running has the grace to finish.
    pub is_finished: bool,
}

impl NodeCommand {
    /// A [`Stop`] with no grace.
    pub fn kill(ranks: Vec<u32>) -> Self {
        Self::Stop(Stop { ranks, ..Stop::default() })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub command: Command,
    pub work_dir: String,
    /// Set only where neither the node nor the job sets them.
    pub defaults: Env,
    pub env: Env,
    /// The agent's own variables that workers do not inherit.
    pub hidden: Vec<String>,
    /// What workers exchange before their program starts.
    pub bootstrap: Option<Bootstrap>,
    /// Variables that each name a file of the worker's own on this node.
    pub scratch_files: Vec<String>,
    /// This node's address, when the role has workers on other nodes.
    pub shared_address: Option<IpAddr>,
    /// Folders to put first on Python's import path.
    pub import_paths: Vec<String>,
    /// Shell lines to run once, before this node's first worker.
    pub setup: Vec<String>,
    pub site: Option<Site>,
    /// The run has one worker, which may therefore have the user's stdin.
    pub alone: bool,
    /// Another node may be given these ranks, so they must not outlive an agent that has stalled.
    pub movable: bool,
    /// Modules to import once, ahead of the workers.
    pub preload: Vec<String>,
    /// Another attempt may follow, for which the node preloads what it safely can.
    pub auto_preload: bool,
    pub monitor: Monitor,
    /// Trainers get the callback that keeps their state.
    pub keep_state: bool,
    /// Earlier attempts have kept their state.
    pub has_kept: bool,
    /// The role's first rank, among all of the run's.
    pub first_rank: u32,
    /// None for processes that are no ranks of a role, such as a health check.
    pub layout: Option<Layout>,
    /// With all of this node's ranks, which share its CPUs.
    pub numa_binding: Option<(NumaBinding, Range<u32>)>,
    pub kind: StartKind,
    pub workers: Vec<Assignment>,
    /// In a job of tasks, whose one worker on a node is their runner.
    pub runner_config: Option<RunnerConfig>,
}

/// How a role's workers are spread over its nodes, and where one node stands in that.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub node_rank: u32,
    /// This node's, counted within the role.
    pub ranks: Range<u32>,
    /// Each is a number of workers, and how many nodes in a row have it.
    pub counts: Vec<(u32, u32)>,
    /// Slurm's names of the nodes, with commas between them, where they are not simply the run's.
    pub hosts: Option<String>,
}

/// How a node watches the progress of an order's workers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Monitor {
    pub no_probe: bool,
    pub ignores_hangs: bool,
    pub hang_timeout: Option<Duration>,
    pub grace: Duration,
    pub output_dir: String,
    pub metrics: Patterns,
    /// If these workers' role has made steps before.
    pub earlier: Option<EarlierAttempts>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EarlierAttempts {
    /// Where they have saved.
    pub folders: Vec<String>,
    pub since: Timestamp,
    /// When the last one's first step ended, and its last.
    pub first_step: Timestamp,
    pub last_step: Timestamp,
    /// The probe has seen their steps.
    pub were_counted: bool,
    /// As in the last one's series.
    pub parameters: u64,
    /// An allocation has ended, and the next began from the same step.
    pub may_keep_nothing: bool,
    pub first_reported: Option<u64>,
    pub guard: Guard,
}

/// Which of the earlier attempts' checkpoints a node keeps from being overwritten unread.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Guard {
    /// All that it sees. This is a role's first node.
    All,
    /// Those on its machine's own disks, and any other that its workers write to.
    OwnDisks,
    /// Those that its workers write to. Another node watches this machine, and would take this one's reads for a worker's.
    OwnWrites,
    /// The order is for workers that restart while their peers go on saving.
    Nothing,
}

/// All that a runner of tasks is told, but for the secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunnerConfig {
    pub leader: SocketAddr,
    pub node: u32,
    pub attempt: u32,
    pub tasks: TasksPlan,
    /// What the job has asked for each node.
    pub resources: Resources,
    /// The names of the job's own variables.
    pub declared: Vec<String>,
    pub grace: Duration,
}

/// What a [`Start`] is for. But for `Work`, its one worker only lends its variables.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StartKind {
    Work,
    /// The command is the node's health command. [`AgentMessage::Checked`] answers it.
    Check {
        request_id: u64,
    },
    /// A spare does the setup and the preloading, to be ready.
    WarmUp,
}

impl Start {
    /// The workers that are to run.
    pub fn own_workers(&self) -> &[Assignment] {
        if self.kind == StartKind::Work { &self.workers } else { &[] }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub rank: u32,
    pub attempt: u32,
    /// The master port, for the worker that is to listen on it.
    pub listens_on: Option<u16>,
    /// These win over every other variable.
    pub env: Env,
}
