//! The final phase, in which idle resources go to the last tasks.

use std::time::Duration;

use super::LaneId;
use super::Scheduler;
use crate::resources::WHOLE;
use crate::{NodeId, ResourceRequest, TaskId};

/// A task straggles once it has run this many times as long as its like, and for at least [`SHORTEST_STRAGGLE`].
const STRAGGLE_FACTOR: u32 = 2;
const SHORTEST_STRAGGLE: Duration = Duration::from_secs(1);
const STRAGGLER_CHECK: Duration = Duration::from_millis(250);

impl Scheduler {
    /// Unfinished tasks that do not run, blocked ones included.
    fn waiting(&self) -> u32 {
        self.unfinished - self.running
    }

    fn is_final_phase(&self) -> bool {
        self.waiting() <= 2 * self.nodes.count_in_use()
    }

    /// What a task gets that is about to start on this node.
    pub(super) fn boosted(&self, lane: LaneId, node: NodeId) -> ResourceRequest {
        let (spec, node) = (self.ready.lane(lane).spec, self.nodes.get(node));
        let Some((factor, node)) = spec.boost.zip(node).filter(|_| self.is_final_phase()) else {
            return spec.need;
        };
        // The stage's other waiting tasks are to have as much.
        let counts = self.counts(self.ready.lane(lane).stage);
        let rivals =
            (counts.total - counts.ended() - counts.running).div_ceil(self.nodes.count_in_use()).max(1);
        let (own, idle) = (node.admission.capacity().share(spec.need), node.admission.room());
        let cpus = (idle.cpus / rivals / WHOLE * WHOLE).min(own.cpus.saturating_mul(factor.into()));
        let memory = (idle.memory / u64::from(rivals)).min(own.memory.saturating_mul(factor.into()));
        let boosted = ResourceRequest {
            cpus: Some(cpus.max(own.cpus)),
            gpus: spec.need.gpus,
            memory: spec.need.memory.map(|asked| asked.max(memory)),
        };
        if node.admission.would_admit(boosted) { boosted } else { spec.need }
    }

    /// Gives stragglers a second copy on a node that has room.
    pub(super) fn speculate(&mut self, now: Duration) {
        if !self.is_final_phase() || self.running == 0 || !self.ready.has_speculation {
            self.next_straggler_check = None;
            return;
        }
        if self.next_straggler_check.is_some_and(|check| now < check) {
            return;
        }
        self.next_straggler_check = Some(now + STRAGGLER_CHECK);
        let mut stragglers: Vec<(Duration, TaskId, NodeId)> = Vec::new();
        for (id, node) in self.nodes.all() {
            let running = node.admission.running().map(|(task, _, placed)| (placed.started, task, id));
            stragglers.extend(running.filter(|(started, task, _)| self.straggles(now, *task, *started)));
        }
        stragglers.sort_unstable();
        for (_, task, node) in stragglers {
            let entry = &mut self.tasks[task.0 as usize];
            let need = self.ready.lane(entry.lane).spec.need;
            if let Some(other) = self.nodes.with_room(need, Some(node)) {
                entry.is_doubled = true;
                self.assign(now, task, other, need);
            }
        }
    }

    fn straggles(&self, now: Duration, task: TaskId, started: Duration) -> bool {
        let entry = &self.tasks[task.0 as usize];
        let lane = self.ready.lane(entry.lane);
        let threshold = lane.usual_time.map(|usual| (usual * STRAGGLE_FACTOR).max(SHORTEST_STRAGGLE));
        lane.spec.speculate
            && entry.counts_as_running()
            && !(entry.is_doubled || entry.is_cancelling)
            && threshold.is_some_and(|threshold| now >= started + threshold)
            && self.has_time_for(now, entry.lane)
    }
}
