//! Nodes whose messages arrive at once, and whose tasks end when a test says so.

use std::collections::BTreeMap;
use std::time::Duration;

use runyard_tasks::protocol::{AttemptResult, Ended, FromRunner, TaskAssignment, ToRunner};
use runyard_tasks::{
    Admission, Capacity, Grant, NewTask, NodeId, Notice, ResourceRequest, Scheduler, StageId, StageSpec,
    TaskEnd, TaskId, TaskSpec, WHOLE,
};

pub const GIB: u64 = 1 << 30;

/// With 4 GiB a CPU.
pub fn node(cpus: u32) -> Capacity {
    Capacity {
        cpus: cpus * WHOLE,
        gpus: 0,
        memory: u64::from(cpus) * 4 * GIB,
        slots: 1_024,
        usual_cpus: WHOLE,
    }
}

pub fn cpus(cpus: u32) -> TaskSpec {
    needing(ResourceRequest { cpus: Some(cpus * WHOLE), ..ResourceRequest::default() })
}

pub fn needing(need: ResourceRequest) -> TaskSpec {
    TaskSpec { need, ..TaskSpec::default() }
}

/// A node's answer to an order.
pub fn obey(node: &mut Admission<TaskAssignment>, order: ToRunner) -> Option<FromRunner> {
    match order {
        ToRunner::Assign(assignment) => {
            let mut present =
                node.running().map(|(task, ..)| task).chain(node.queued().map(|(task, _)| task));
            assert!(present.all(|task| task != assignment.task), "{assignment:?} is on its node twice");
            drop(present);
            assert!(node.capacity().holds(assignment.need), "{assignment:?} can never fit its node");
            node.push(assignment.task, assignment.need, assignment);
            None
        }
        ToRunner::Recall(task) => {
            Some(node.recall(task).map_or(FromRunner::Kept(task), |_| FromRunner::Returned(task)))
        }
        ToRunner::Kill(task) => (node.release(task).is_some() || node.recall(task).is_some())
            .then(|| ended(task, AttemptResult::Interrupted, Duration::ZERO)),
    }
}

pub fn ended(task: TaskId, verdict: AttemptResult, took: Duration) -> FromRunner {
    FromRunner::Ended(Ended { task, verdict, took, payload: Vec::new() })
}

#[derive(Debug, Clone, Copy)]
pub struct Start {
    pub task: u32,
    pub node: NodeId,
    pub grant: Grant,
    pub attempt: u32,
    pub time: Duration,
}

#[derive(Default)]
pub struct Cluster {
    pub scheduler: Scheduler,
    pub nodes: BTreeMap<NodeId, Admission<TaskAssignment>>,
    pub now: Duration,
    pub starts: Vec<Start>,
    pub notices: Vec<Notice>,
    /// The size of each batch of orders.
    pub batches: Vec<usize>,
}

impl Cluster {
    pub fn of(nodes: &[Capacity]) -> Self {
        let mut cluster = Self::default();
        (0..).zip(nodes).for_each(|(id, capacity)| cluster.join(id, *capacity));
        cluster
    }

    pub fn join(&mut self, id: NodeId, capacity: Capacity) {
        self.nodes.insert(id, Admission::new(capacity));
        self.scheduler.join(id, capacity);
    }

    pub fn lose(&mut self, id: NodeId) {
        self.nodes.remove(&id);
        self.scheduler.lose(id);
        self.dispatch();
    }

    /// A new stage with that many tasks.
    pub fn stage(&mut self, count: u32, spec: TaskSpec) -> StageId {
        self.stage_with(&StageSpec::default(), count, spec)
    }

    pub fn stage_with(&mut self, order: &StageSpec, count: u32, spec: TaskSpec) -> StageId {
        let stage = self.scheduler.add_stage(order);
        (0..count).for_each(|_| _ = self.scheduler.add(NewTask::new(stage, spec)));
        stage
    }

    pub fn add_after(&mut self, stage: StageId, after: &[u32]) -> u32 {
        let after: Vec<TaskId> = after.iter().copied().map(TaskId).collect();
        self.scheduler.add(NewTask { after: &after, ..NewTask::new(stage, TaskSpec::default()) }).0
    }

    /// Until the scheduler has no more to say.
    pub fn dispatch(&mut self) {
        loop {
            self.scheduler.dispatch(self.now);
            self.notices.extend(std::iter::from_fn(|| self.scheduler.next_notice()));
            let batches: Vec<_> = std::iter::from_fn(|| self.scheduler.next_orders()).collect();
            if batches.is_empty() {
                return;
            }
            for (id, orders) in batches.into_iter().rev() {
                self.batches.push(orders.len());
                for order in orders {
                    let report = obey(self.nodes.get_mut(&id).unwrap(), order);
                    report.iter().for_each(|report| self.scheduler.report(self.now, id, report));
                    self.admit(id);
                }
            }
        }
    }

    fn admit(&mut self, node: NodeId) {
        while let Some((TaskId(task), grant, assignment)) = self.nodes.get_mut(&node).unwrap().admit() {
            self.starts.push(Start { task, node, grant, attempt: assignment.attempt, time: self.now });
        }
    }

    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        self.dispatch();
    }

    /// Ends the copy that started last, and tells the scheduler without a dispatch.
    pub fn report(&mut self, task: u32, verdict: AttemptResult) {
        let Start { node, time, .. } = self.start_of(task);
        self.nodes.get_mut(&node).unwrap().release(TaskId(task)).expect("it is not running");
        self.admit(node);
        self.scheduler.report(self.now, node, &ended(TaskId(task), verdict, self.now - time));
    }

    pub fn end(&mut self, task: u32, verdict: AttemptResult) {
        self.report(task, verdict);
        self.dispatch();
    }

    pub fn succeed(&mut self, task: u32) {
        self.end(task, AttemptResult::Succeeded);
    }

    /// Ends the task that has run longest, again and again, until none runs.
    pub fn run(&mut self, mut verdict: impl FnMut(&Start) -> AttemptResult) {
        self.dispatch();
        while let Some(start) = self.oldest() {
            self.end(start.task, verdict(&start));
        }
    }

    pub fn oldest(&self) -> Option<Start> {
        let place = |task| self.starts.iter().rposition(|start| start.task == task);
        self.running().into_iter().filter_map(place).min().map(|place| self.starts[place])
    }

    pub fn start_of(&self, task: u32) -> Start {
        *self.starts.iter().rfind(|start| start.task == task).expect("it has not started")
    }

    pub fn running(&self) -> Vec<u32> {
        let mut tasks: Vec<u32> =
            self.nodes.values().flat_map(|node| node.running()).map(|(task, ..)| task.0).collect();
        tasks.sort_unstable();
        tasks
    }

    pub fn order(&self) -> Vec<u32> {
        self.starts.iter().map(|start| start.task).collect()
    }

    pub fn end_of(&self, task: u32) -> Option<TaskEnd> {
        self.scheduler.end_of(TaskId(task))
    }
}
