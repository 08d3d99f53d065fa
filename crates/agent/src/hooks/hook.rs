//! The trait of hooks, and what they are given.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Instant;

use procfs::process::Stat;
use runyard_core::cause::Cause;
use runyard_core::stacks::Condition;
use runyard_core::streams::Stream;
use runyard_proto::control::{AgentMessage, Assignment, NodeCommand, ProgressAges, Start};

use crate::kept_state::Service;
use crate::output::log_forwarder::LogForwarder;
use crate::sender::QueueSender;
use crate::sessions::Sessions;
use crate::worker::spawn::{Changes, ProcessSpec, Spawned, Spawner};

/// The first four methods are the steps from an order to its workers. All run on the main loop, and must not block.
pub(crate) trait Hook {
    /// Whether the order may go on. Until every hook says so, each is asked again whenever the loop is woken.
    fn admit(&mut self, _node: &Node, _order: &mut StartOrder) -> bool {
        true
    }

    /// Changes what the order's workers have in common. Health checks and spares' warm-ups are orders too.
    fn prepare(&mut self, _node: &Node, _order: &StartOrder, _spec: &mut ProcessSpec) {}

    /// Why no worker may be spawned yet.
    fn holds_workers(&self) -> Option<Condition> {
        None
    }

    fn before_spawn(&mut self, _node: &Node, _spec: &ProcessSpec, _worker: &mut NewWorker) {}

    fn on_spawn(&mut self, _node: &Node, _rank: u32, _pid: i32) {}

    /// A worker's main process has ended. The leader hears of it after all that the hook queues for the log forwarder.
    fn on_worker_exit(&mut self, _node: &Node, _rank: u32, _ending: &mut Ending) {}

    /// Nothing is left of these workers. The leader hears of it after all that the hook queues for the log forwarder.
    fn on_cleared(&mut self, _node: &Node, _ranks: &[u32]) {}

    /// Adds what it knows of the workers' progress, for the hang time-out.
    fn on_probe(&mut self, _node: &Node, _answer: &mut ProbeAnswer) {}

    /// Sees each command to this node before it is carried out.
    fn on_command(&mut self, _node: &Node, _command: &NodeCommand) {}

    /// A child of the agent has ended that was no worker.
    fn on_exit(&mut self, _node: &Node, _pid: i32, _status: ExitStatus) {}

    /// Whether a child of the agent serves every attempt, and so must outlive the workers.
    fn owns(&self, _child: &Stat) -> bool {
        false
    }

    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn on_deadline(&mut self, _node: &Node) {}
}

pub(crate) struct Node {
    pub spawner: Spawner,
    pub log_forwarder: LogForwarder,
    pub kept_state: Arc<Service>,
    pub sessions: Arc<Sessions>,
    pub to_leader: QueueSender<AgentMessage>,
    /// For a thread that has finished what workers wait for.
    pub wake: QueueSender<()>,
}

pub(crate) struct StartOrder {
    pub start: Start,
    /// What hooks have done to the variables, or why the workers cannot start.
    pub changes: Result<Changes, Cause>,
}

pub(crate) struct NewWorker {
    pub assignment: Assignment,
    /// What goes to the record beside its stdout and stderr.
    pub pipes: Vec<(Stream, OwnedFd)>,
    /// Set by a hook that starts the process itself.
    pub process: Option<Spawned>,
}

pub(crate) struct Ending {
    pub status: ExitStatus,
    /// Of the exception that its main thread has died of, which later output may have buried.
    pub traceback: Option<String>,
}

#[derive(Default)]
pub(crate) struct ProbeAnswer {
    pub ages: ProgressAges,
    /// A folder whose last write is progress too. It may be on a file server that hangs, so a thread looks at it.
    pub folder: Option<PathBuf>,
}
