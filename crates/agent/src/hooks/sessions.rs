//! Notes what `runyard exec` and `attach` need of each worker, and lets their commands outlive it.

use std::process::ExitStatus;
use std::sync::Arc;

use procfs::process::Stat;
use runyard_core::kept_state::{SOCKET_VARIABLE, TRAINERS_VARIABLE};
use runyard_core::runtime::{METRICS_VARIABLE, PROBE_VARIABLE};

use super::fork_server::HISTORY_VARIABLE;
use super::hook::{Ending, Hook, NewWorker, Node};
use crate::sessions::{SessionWorker, Sessions};
use crate::worker::spawn::{ProcessSpec, Surroundings};

pub(super) struct SessionPlaces {
    sessions: Arc<Sessions>,
    /// A node's workers mostly have the same.
    last: Option<Arc<Surroundings>>,
}

impl SessionPlaces {
    pub fn new(node: &Node) -> Self {
        Self { sessions: node.sessions.clone(), last: None }
    }
}

impl Hook for SessionPlaces {
    fn before_spawn(
        &mut self,
        node: &Node,
        spec: &ProcessSpec,
        NewWorker { assignment, .. }: &mut NewWorker,
    ) {
        // With these, a command's steps, metrics and state would pass for the worker's.
        let mut surroundings = spec.surroundings();
        let reporting = [METRICS_VARIABLE, SOCKET_VARIABLE, TRAINERS_VARIABLE, HISTORY_VARIABLE];
        reporting.into_iter().for_each(|name| surroundings.withhold(name));
        self.last.take_if(|last| **last != surroundings);
        let surroundings = self.last.get_or_insert_with(|| Arc::new(surroundings)).clone();
        let probe = node.spawner.scratch_file(assignment.rank, assignment.attempt, PROBE_VARIABLE);
        let worker = SessionWorker {
            surroundings,
            variables: node.spawner.variables(spec, assignment),
            pid: None,
            prompt: probe.map(|probe| probe.with_added_extension("prompt")),
        };
        self.sessions.known().workers.insert(assignment.rank, worker);
    }

    fn on_spawn(&mut self, _: &Node, rank: u32, pid: i32) {
        let mut known = self.sessions.known();
        known.commands.remove(&pid);
        known.workers.entry(rank).and_modify(|worker| worker.pid = Some(pid));
    }

    fn on_worker_exit(&mut self, _: &Node, rank: u32, _: &mut Ending) {
        self.sessions.known().workers.entry(rank).and_modify(|worker| worker.pid = None);
    }

    fn on_exit(&mut self, _: &Node, pid: i32, status: ExitStatus) {
        if let Some(waiting) = self.sessions.known().commands.get_mut(&pid).and_then(Option::take) {
            let _ = waiting.send(status);
        }
    }

    fn owns(&self, child: &Stat) -> bool {
        self.sessions.known().commands.contains_key(&child.session)
    }
}
