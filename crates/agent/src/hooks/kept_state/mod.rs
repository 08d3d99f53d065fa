//! Offers workers the service that keeps their training state, and watches the loops of those that use it.

mod loops;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use runyard_core::kept_state::{SOCKET_VARIABLE, TRAINERS_VARIABLE, deadlock_time};
use runyard_core::runtime::{HEARTBEAT_VARIABLE, PROBE_VARIABLE};
use runyard_proto::control::{AgentMessage, NodeCommand};
use runyard_proto::kept_state::Order;

use self::loops::{Files, LoopWatch};
use super::hook::{Ending, Hook, NewWorker, Node, StartOrder};
use crate::worker::spawn::ProcessSpec;

const LOOK: Duration = Duration::from_millis(200);
/// A longer gap between two looks may be a suspension of the whole job.
const LONGEST_GAP: Duration = Duration::from_secs(1);

pub(super) struct KeptState {
    /// Without it, a worker's loop keeps nothing.
    socket: Option<PathBuf>,
    first_rank: u32,
    workers: BTreeMap<u32, LoopWatch>,
    /// What these do from now on may be the answer to a signal.
    stopping: BTreeSet<u32>,
    /// Set while a worker keeps its state.
    looked: Option<Instant>,
}

impl KeptState {
    pub fn offer(Node { spawner, kept_state, .. }: &Node) -> Self {
        let socket = spawner.scratch.as_ref().map(|scratch| scratch.join("state")).filter(|socket| {
            kept_state
                .listen(socket)
                .inspect_err(|error| tracing::debug!(%error, "cannot offer kept state"))
                .is_ok()
        });
        let (first_rank, workers, stopping, looked) = Default::default();
        Self { socket, first_rank, workers, stopping, looked }
    }
}

impl Hook for KeptState {
    fn prepare(&mut self, _: &Node, StartOrder { start, .. }: &StartOrder, spec: &mut ProcessSpec) {
        // A task must not inherit these from a worker that submitted it.
        let socket = self.socket.clone().filter(|_| start.runner_config.is_none()).unwrap_or_default();
        spec.env.insert(SOCKET_VARIABLE.into(), socket.to_string_lossy().into_owned());
        spec.env.insert(TRAINERS_VARIABLE.into(), if start.keep_state { "1" } else { "" }.into());
        self.first_rank = start.first_rank;
        if start.has_kept && !start.own_workers().is_empty() {
            self.looked.get_or_insert_with(Instant::now);
        }
    }

    fn before_spawn(
        &mut self,
        Node { spawner, kept_state, .. }: &Node,
        _: &ProcessSpec,
        worker: &mut NewWorker,
    ) {
        let (rank, attempt) = (worker.assignment.rank, worker.assignment.attempt);
        let file = |name| spawner.scratch_file(rank, attempt, name).unwrap_or_default();
        let files = Files {
            turns: file("turns"),
            heartbeat: file(HEARTBEAT_VARIABLE),
            prompt: file(PROBE_VARIABLE).with_added_extension("prompt"),
        };
        kept_state.expect(rank, attempt, self.first_rank);
        self.stopping.remove(&rank);
        self.workers.insert(rank, LoopWatch::new(rank, attempt, files));
    }

    fn on_spawn(&mut self, _: &Node, rank: u32, pid: i32) {
        self.workers.entry(rank).and_modify(|watch| watch.pid = pid);
    }

    fn on_worker_exit(&mut self, node: &Node, rank: u32, ending: &mut Ending) {
        let (is_stopped, has_succeeded) = (self.stopping.remove(&rank), ending.status.success());
        node.kept_state.on_worker_exit(rank, has_succeeded && !is_stopped);
        let failed =
            self.workers.remove(&rank).filter(|_| self.looked.is_some() && !has_succeeded && !is_stopped);
        if let Some(turns) = failed.and_then(|watch| watch.read()) {
            node.to_leader.send(AgentMessage::FailedAfter { step: turns.step });
        }
        self.looked.take_if(|_| self.workers.is_empty());
    }

    fn on_command(&mut self, node: &Node, command: &NodeCommand) {
        match command {
            NodeCommand::Stop(stop) => self.stopping.extend(&stop.ranks),
            NodeCommand::KeptState(order) => {
                if matches!(order, Order::Begin(_)) {
                    self.looked.get_or_insert_with(Instant::now);
                }
                node.kept_state.obey(order.clone());
            }
            _ => {}
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.looked.map(|time| time + LOOK)
    }

    fn on_deadline(&mut self, node: &Node) {
        let gap = self.looked.replace(Instant::now()).map_or(LOOK, |time| time.elapsed().min(LONGEST_GAP));
        let limit = deadlock_time(node.kept_state.step_seconds());
        let standstills =
            Vec::from_iter(self.workers.values_mut().filter_map(|watch| watch.look(gap, limit)));
        if !standstills.is_empty() {
            node.to_leader.send(AgentMessage::Standstills(standstills));
        }
    }
}
