//! Takes an order to start through the hooks, to its workers' processes.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use runyard_core::cause::Cause;
use runyard_core::stacks::Condition;
use runyard_core::streams::{Origin, Stream};
use runyard_proto::control::{Assignment, Start};

use crate::hooks::hook::{Hook, NewWorker, Node, StartOrder};
use crate::worker::spawn::{Changes, ProcessSpec, Spawned};

#[derive(Default)]
pub(crate) struct Prestart {
    pub hooks: Vec<Box<dyn Hook>>,
    /// Orders that a hook has not admitted yet.
    waiting: Vec<StartOrder>,
    /// Started one at a time, so that heartbeats go on while a thousand workers start.
    queue: VecDeque<(Rc<ProcessSpec>, Assignment)>,
    /// The PATH of the last workers.
    pub search_path: Option<String>,
}

impl Prestart {
    pub fn new(node: &Node) -> Self {
        Self { hooks: crate::hooks::all(node), ..Self::default() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.hooks.iter().filter_map(|hook| hook.deadline()).min()
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty() && self.hooks.iter().all(|hook| hook.holds_workers().is_none())
    }

    /// What workers that have no process yet are waiting for.
    pub fn condition(&self) -> Condition {
        self.hooks.iter().find_map(|hook| hook.holds_workers()).unwrap_or(Condition::InSetup)
    }

    pub fn start(&mut self, node: &Node, start: Start) {
        self.waiting.push(StartOrder { start, changes: Ok(Changes::new()) });
        self.admit(node);
    }

    pub fn poll(&mut self, node: &Node, now: Instant) {
        self.admit(node);
        let due = self.hooks.iter_mut().filter(|hook| hook.deadline().is_some_and(|time| now >= time));
        due.for_each(|hook| hook.on_deadline(node));
    }

    fn admit(&mut self, node: &Node) {
        for mut order in std::mem::take(&mut self.waiting) {
            if !self.hooks.iter_mut().all(|hook| hook.admit(node, &mut order)) {
                self.waiting.push(order);
            } else if !order.start.workers.is_empty() {
                self.prepare(node, &order);
            }
        }
    }

    fn prepare(&mut self, node: &Node, order: &StartOrder) {
        let mut spec = match &order.changes {
            Ok(changes) => node.spawner.prepare(&order.start, changes),
            Err(cause) => ProcessSpec::failing(cause.clone()),
        };
        self.hooks.iter_mut().for_each(|hook| hook.prepare(node, order, &mut spec));
        self.search_path = spec.search_path();
        let spec = Rc::new(spec);
        self.queue.extend(order.start.own_workers().iter().map(|worker| (spec.clone(), worker.clone())));
    }

    /// Starts one worker, and returns its rank and its process's id.
    pub fn spawn_next(&mut self, node: &Node) -> Option<(u32, Result<i32, Box<Cause>>)> {
        let (spec, assignment @ Assignment { rank, attempt, .. }) = self.queue.pop_front()?;
        let mut worker = NewWorker { assignment, pipes: Vec::new(), process: None };
        self.hooks.iter_mut().for_each(|hook| hook.before_spawn(node, &spec, &mut worker));
        let NewWorker { assignment, pipes: mut ends, process } = worker;
        let connect = |Spawned { pid, output }| {
            let streams = [Stream::Stdout, Stream::Stderr].into_iter().zip(output);
            ends.extend(streams.filter_map(|(stream, end)| Some((stream, end?))));
            node.log_forwarder.queue(move |pipes| {
                ends.into_iter().for_each(|(stream, end)| pipes.add(Origin { attempt, rank, stream }, end));
            });
            pid
        };
        Some((rank, process.map_or_else(|| node.spawner.spawn(&spec, &assignment), Ok).map(connect)))
    }

    /// These workers are not to start after all.
    pub fn withdraw(&mut self, ranks: &[u32]) {
        let stays = |worker: &Assignment| !ranks.contains(&worker.rank);
        self.waiting.iter_mut().for_each(|order| order.start.workers.retain(stays));
        self.queue.retain(|(_, worker)| stays(worker));
    }
}
