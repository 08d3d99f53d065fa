//! Watches this node's workers for steps, event files and uncaught exceptions, and tells the leader of them.

mod checkpoints;
mod copies;
mod earlier;
mod original;
mod probe;
mod requests;
mod start_up;
mod tensorboard;
mod uncaught;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant, UNIX_EPOCH};

use jiff::Timestamp;
use runyard_core::runtime::{HEARTBEAT_VARIABLE, PROBE_VARIABLE};
use runyard_proto::control::{AgentMessage, Guard, Monitor, NodeCommand, StartKind, Startup};

use self::earlier::Earlier;
use self::probe::{Probe, Slot};
use self::tensorboard::TensorBoard;
use self::uncaught::LOOK;
use self::worker::WorkerWatch;
use super::hook::{Ending, Hook, NewWorker, Node, ProbeAnswer, StartOrder};
use crate::folders;
use crate::worker::launchers::NESTED_TORCHRUN;
use crate::worker::spawn::ProcessSpec;
use crate::worker::tether::Tether;

/// While workers may be waiting for the agent.
const QUICK_LOOK: Duration = Duration::from_millis(50);
/// A node with very many workers looks less often.
const LOOK_PER_WORKER: Duration = Duration::from_millis(5);
/// A shorter delay of a look may be the agent's alone, on a busy node.
const SHORTEST_SUSPENSION: Duration = Duration::from_secs(3);
const REPORT: Duration = Duration::from_secs(1);
/// Has a worker's Pythons note what they find that was changed between these two times.
const FINDS_VARIABLE: &str = "RUNYARD_FINDS";

#[derive(Default)]
pub(super) struct Steps {
    /// For workers that are about to start, by rank.
    monitors: BTreeMap<u32, Monitor>,
    /// Where the first of a role's ranks may write event files.
    places: BTreeMap<u32, Vec<PathBuf>>,
    workers: BTreeMap<u32, WorkerWatch>,
    tensorboard: TensorBoard,
    earlier: Option<Earlier>,
    /// A worker of the latest order's role has read a checkpoint.
    has_resumed: bool,
    /// Where this node's workers have saved.
    folders: BTreeSet<PathBuf>,
    /// For each worker that trains, those of its other process groups, such as torchrun makes.
    tethers: BTreeMap<u32, Vec<Tether>>,
    looked: Option<Instant>,
    told: Option<Instant>,
}

impl Hook for Steps {
    /// The watch on checkpoints must begin before a worker can open one.
    fn admit(&mut self, node: &Node, StartOrder { start, .. }: &mut StartOrder) -> bool {
        let earlier =
            start.monitor.earlier.as_ref().filter(|it| it.guard != Guard::Nothing && !self.has_resumed);
        let Some((first, earlier)) = start.own_workers().first().zip(earlier) else { return true };
        self.earlier.take_if(|known| known.is_over() || known.attempt != first.attempt);
        let look =
            || Earlier::look(node, start, first, earlier.clone(), self.folders.iter().cloned().collect());
        self.earlier.get_or_insert_with(look).has_looked()
    }

    fn prepare(&mut self, _: &Node, StartOrder { start, .. }: &StartOrder, _: &mut ProcessSpec) {
        if start.kind == StartKind::Work && start.runner_config.is_none() {
            self.monitors.extend(start.workers.iter().map(|worker| (worker.rank, start.monitor.clone())));
            let first = start.own_workers().iter().find(|worker| worker.listens_on.is_some());
            self.places.extend(first.map(|first| (first.rank, folders::places(start))));
        }
    }

    fn before_spawn(&mut self, Node { spawner, .. }: &Node, _: &ProcessSpec, worker: &mut NewWorker) {
        let (rank, attempt) = (worker.assignment.rank, worker.assignment.attempt);
        let Some(monitor) = self.monitors.remove(&rank) else { return };
        let probe =
            Probe::new(spawner.scratch_file(rank, attempt, PROBE_VARIABLE).filter(|_| !monitor.no_probe));
        let heartbeat = spawner.scratch_file(rank, attempt, HEARTBEAT_VARIABLE);
        if let Some(earlier) = monitor.earlier.as_ref().filter(|it| it.may_keep_nothing && !monitor.no_probe)
        {
            let [since, now] = [earlier.since, Timestamp::now()].map(Timestamp::as_nanosecond);
            worker.assignment.env.insert(FINDS_VARIABLE.to_owned(), format!("{since} {now}"));
        }
        let mut watch = WorkerWatch::new(rank, attempt, monitor, probe, heartbeat);
        self.earlier.iter_mut().for_each(|earlier| earlier.hold(&mut watch));
        self.workers.insert(rank, watch);
        self.looked.get_or_insert_with(Instant::now);
    }

    fn on_spawn(&mut self, _: &Node, rank: u32, pid: i32) {
        let Some(watch) = self.workers.get_mut(&rank) else { return };
        watch.pid = pid;
        let places = self.places.remove(&rank).unwrap_or_default();
        self.tensorboard.add(
            rank,
            pid,
            watch.probe.beside("events"),
            places,
            watch.spawned.try_into().unwrap_or(UNIX_EPOCH),
        );
    }

    fn on_worker_exit(&mut self, node: &Node, rank: u32, ending: &mut Ending) {
        self.tensorboard.finish(node, rank);
        if let Some(watch) = self.workers.get_mut(&rank) {
            watch.uncaught.iter().for_each(|uncaught| uncaught.explain(watch.pid, ending));
            watch.has_ended = true;
            warn_of_a_nested_torchrun(node, watch);
            watch.look(Duration::ZERO, node.log_forwarder.signs().steps.get(&rank));
        }
        self.judge_earlier(node);
        let Some(mut watch) = self.workers.remove(&rank) else { return };
        self.folders.extend(watch.probe.folder.iter().map(PathBuf::from));
        self.looked.take_if(|_| self.workers.is_empty());
        let to_leader = node.to_leader.clone();
        node.log_forwarder.queue(move |pipes| {
            watch.look(Duration::ZERO, pipes.signs().steps.get(&rank));
            watch.steps().into_iter().for_each(|steps| to_leader.send(AgentMessage::Steps(vec![steps])));
        });
    }

    fn on_cleared(&mut self, node: &Node, ranks: &[u32]) {
        self.earlier.iter_mut().for_each(|earlier| earlier.on_cleared(node, ranks));
        self.tethers.retain(|rank, _| !ranks.contains(rank));
    }

    fn on_command(&mut self, _: &Node, command: &NodeCommand) {
        match command {
            NodeCommand::Start(_) => self.has_resumed = false,
            NodeCommand::Resumed => {
                self.has_resumed = true;
                self.earlier.iter_mut().for_each(Earlier::stand_down);
            }
            _ => {}
        }
    }

    fn on_probe(&mut self, node: &Node, ProbeAnswer { ages, folder }: &mut ProbeAnswer) {
        self.on_deadline(node);
        for watch in self.workers.values() {
            if watch.probe.is(Slot::HasOptimizer)
                || watch.monitor.earlier.is_some()
                || watch.monitor.metrics.contains_key("step")
            {
                ages.startup = Startup::ExpectsSteps;
            } else if watch.probe.is(Slot::UsesTorch) {
                ages.startup = ages.startup.max(Startup::ImportedTorch);
            }
            let beat = watch.last_heartbeat().map(|time| time.elapsed().unwrap_or_default());
            let prompt = (watch.probe.is_at_a_prompt() || watch.waits_for_a_copy).then_some(Duration::ZERO);
            ages.heartbeat = [ages.heartbeat, beat, prompt].into_iter().flatten().min();
            if let Some((age, is_regular)) = watch.last_step() {
                ages.step = Some(ages.step.map_or(age, |other| other.min(age)));
                ages.has_regular_steps |= is_regular;
            }
        }
        let monitor = self.workers.values().next().map(|watch| &watch.monitor);
        let is_late =
            |it: &&Monitor| ages.step.zip(it.hang_timeout).is_some_and(|(age, limit)| age * 2 >= limit);
        *folder = monitor.filter(is_late).map(|monitor| monitor.output_dir.clone().into());
    }

    fn deadline(&self) -> Option<Instant> {
        let look = self.looked.map(|time| time + self.gap());
        look.into_iter().chain(self.earlier.as_ref().and_then(Earlier::deadline)).min()
    }

    fn on_deadline(&mut self, node: &Node) {
        let Some(looked) = self.looked.as_mut().map(|time| std::mem::replace(time, Instant::now())) else {
            return;
        };
        let (gap, mut has_changed) = (looked.elapsed().min(2 * self.gap()), false);
        let suspended =
            Some(looked.elapsed() - gap).filter(|time| *time >= SHORTEST_SUSPENSION).unwrap_or_default();
        for (rank, watch) in &mut self.workers {
            warn_of_a_nested_torchrun(node, watch);
            watch.held += suspended;
            watch.waits_for_a_copy = self.earlier.as_ref().is_some_and(Earlier::is_busy);
            has_changed |= watch.look(gap, node.log_forwarder.signs().steps.get(rank));
            if watch.has_steps() && watch.pid > 0 {
                self.tethers.entry(*rank).or_insert_with(|| Tether::for_groups_below(watch.pid));
            }
            if let Some(uncaught) = watch.uncaught.as_mut().filter(|_| !watch.monitor.ignores_hangs) {
                uncaught.look(node, *rank, watch.pid, watch.monitor.grace);
            }
        }
        self.tensorboard.look(node);
        self.judge_earlier(node);
        if has_changed || self.told.is_none_or(|time| time.elapsed() >= REPORT) {
            let steps = Vec::from_iter(self.workers.values().filter_map(WorkerWatch::steps));
            if !steps.is_empty() {
                self.told = Some(Instant::now());
                node.to_leader.send(AgentMessage::Steps(steps));
            }
        }
    }
}

/// Each trains the whole model by itself, and may well succeed.
fn warn_of_a_nested_torchrun(node: &Node, watch: &WorkerWatch) {
    if !watch.has_steps() && watch.probe.take_nested_torchrun() {
        node.to_leader.send(AgentMessage::Warning { message: NESTED_TORCHRUN.to_owned() });
    }
}

impl Steps {
    fn gap(&self) -> Duration {
        let is_waited_for = self.earlier.as_ref().is_some_and(Earlier::holds_workers);
        (LOOK_PER_WORKER * self.workers.len() as u32).max(if is_waited_for { QUICK_LOOK } else { LOOK })
    }

    fn judge_earlier(&mut self, node: &Node) {
        self.earlier.iter_mut().for_each(|earlier| earlier.judge(node, &mut self.workers));
    }
}
