//! Keeps a runner on each node of a job of tasks, and tells the dispatcher which of them it may use.
//!
//! A runner is a node's one worker, and its rank is the node's number. So the rules that keep a rank from running twice
//! do the same for tasks: the dispatcher gives a node's tasks to others only once its runner is known to be gone.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::job::{RestartScope, Signal};
use runyard_core::state::Outcome;

use runyard_proto::control::{AgentMessage, Failure, NodeCommand, RunnerConfig, Stop};

use crate::state_cache::{Revision, StateCache};
use crate::timing::LAST_SAVE;
use crate::work::{Effect, LeaderAction, WorkContext, Workload};
use crate::{DispatcherCommand, DispatcherEvent, Now, OWN, budget, ranks};

/// A runner that has ended by itself is replaced after this long. By then a signal to the whole job has explained it.
const REPLACEMENT: Duration = Duration::from_secs(1);
/// The least time between two writes of the store for the sake of task counts.
const COUNT_WRITES: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum RunnerState {
    None,
    /// It starts once the store has the roster.
    Booked,
    Running,
    /// Or its node is lost.
    Stopping,
}

#[derive(Debug, Clone)]
struct RunnerSlot {
    runner: RunnerState,
    agent: u64,
    /// Why its last runner ended by itself.
    mishap: Option<Cause>,
    /// Its runner cannot start there.
    is_unfit: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SetPhase {
    Working,
    /// Since then.
    Ending(Duration),
    /// The dispatcher may be stuck on a shared folder, so it has until then.
    Closing(Duration),
}

#[derive(Debug)]
pub(super) struct RunnerSet {
    plan: Arc<Plan>,
    slots: Vec<RunnerSlot>,
    /// Runners that are running or stopping.
    busy: u32,
    /// Nodes that are to get a runner, and when.
    vacancies: BTreeSet<(Duration, u32)>,
    booked: Vec<u32>,
    /// The revision whose roster has those, and how long the store has to take it.
    roster: Option<(Revision, Duration)>,
    next_count_write: Duration,
    /// The state has task counts that the store has not been asked to take.
    has_unwritten_counts: bool,
    phase: SetPhase,
    /// The dispatcher has gone, or is waited for no longer.
    is_closed: bool,
    /// All tasks have ended, and they were commands.
    is_finished: bool,
    is_killing: bool,
    effects: Vec<Effect>,
    verdict: Option<LeaderAction>,
}

impl RunnerSet {
    pub fn new(plan: Arc<Plan>, cx: &mut WorkContext<'_>) -> Self {
        // A run that is resumed on fewer nodes may have more again later, whose attempts must go on counting.
        let starts = &mut cx.cache.progress_mut().starts;
        starts.resize(starts.len().max(plan.nodes() as usize), 0);
        cx.cache.progress_mut().waiting = None;
        let (launch, epoch) = (cx.cache.state().launch, cx.cache.state().epoch);
        Self {
            slots: vec![
                RunnerSlot { runner: RunnerState::None, agent: 0, mishap: None, is_unfit: false };
                plan.nodes() as usize
            ],
            busy: 0,
            vacancies: cx.membership.entries().map(|(node, _)| (cx.now.clock, node)).collect(),
            booked: Vec::new(),
            roster: None,
            next_count_write: cx.now.clock,
            has_unwritten_counts: false,
            phase: SetPhase::Working,
            is_closed: false,
            is_finished: false,
            is_killing: false,
            effects: vec![Effect::Dispatcher(DispatcherCommand::Begin { plan: plan.clone(), launch, epoch })],
            verdict: None,
            plan,
        }
    }

    fn book_vacancies(&mut self, cx: &mut WorkContext<'_>) {
        let before = self.booked.len();
        while let Some(&(_, node)) = self.vacancies.first().filter(|(due, _)| cx.now.clock >= *due) {
            self.vacancies.pop_first();
            let slot = &mut self.slots[node as usize];
            let entry = cx.membership.entry(node).filter(|_| cx.membership.is_present(node));
            let Some(entry) = entry.filter(|_| slot.runner == RunnerState::None && !slot.is_unfit) else {
                continue;
            };
            (slot.runner, slot.agent) = (RunnerState::Booked, entry.join.node.agent);
            if let Some(mishap) = slot.mishap.take() {
                self.pay_for(cx, mishap, "its tasks start again");
            }
            cx.cache.progress_mut().starts[node as usize] += 1;
            self.booked.push(node);
        }
        if self.booked.len() > before {
            let manned = self.slots.iter().filter(|slot| slot.runner != RunnerState::None);
            cx.cache.progress_mut().roster = manned.map(|slot| slot.agent).collect();
            self.roster = Some((cx.cache.revision(), cx.now.clock + self.plan.placement.gather_timeout.0));
        }
    }

    fn start_booked(&mut self, cx: &WorkContext<'_>) {
        if self.roster.take_if(|(revision, _)| cx.cache.has_saved(*revision)).is_some() {
            std::mem::take(&mut self.booked).into_iter().for_each(|node| self.start(cx, node));
        } else if self.roster.take_if(|(_, until)| cx.now.clock >= *until).is_some() {
            self.fail(Cause::new(
                CauseKind::Start,
                "tasks cannot start on new nodes while the run's record cannot be written",
            ));
        }
    }

    fn start(&mut self, cx: &WorkContext<'_>, node: u32) {
        let listener = cx.cache.state().lease.as_ref().and_then(|lease| lease.addresses.first().copied());
        let (RunnerState::Booked, Some(entry), Some(listener), Some(tasks)) =
            (self.slots[node as usize].runner, cx.membership.entry(node), listener, self.plan.tasks.clone())
        else {
            return;
        };
        let (role, name) = (&self.plan.roles[0], entry.join.node.name.clone());
        let attempt = cx.cache.progress().starts[node as usize] - 1;
        let leader = match entry.connection {
            OWN => listener,
            _ => SocketAddr::new(entry.join.leader_address, listener.port()),
        };
        let runner_config = RunnerConfig {
            leader,
            node,
            attempt,
            tasks,
            resources: role.resources.clone(),
            declared: role.env.keys().cloned().collect(),
            grace: self.plan.grace.0,
        };
        let (role, master, nodes) = (role.name.clone(), leader.to_string(), vec![(name.clone(), 1)]);
        self.effects.extend([
            Effect::Dispatcher(DispatcherCommand::Admit { node, attempt, name }),
            Effect::Event(EventKind::Started { role, first_rank: node, workers: 1, attempt, master, nodes }),
            Effect::Command(
                node,
                NodeCommand::Start(Box::new(ranks::start_runner(&self.plan, runner_config))),
            ),
        ]);
        self.slots[node as usize].runner = RunnerState::Running;
        self.busy += 1;
    }

    fn stop(&mut self, node: u32, grace: Duration, checkpoint: Option<Signal>) {
        let runner = &mut self.slots[node as usize].runner;
        match runner {
            RunnerState::Booked => *runner = RunnerState::None,
            RunnerState::Running => {
                *runner = RunnerState::Stopping;
                let stop = Stop { ranks: vec![node], grace, checkpoint, is_finished: self.is_finished };
                self.effects.extend([
                    Effect::Dispatcher(DispatcherCommand::Drain(node)),
                    Effect::Command(node, NodeCommand::Stop(stop)),
                ]);
            }
            RunnerState::None | RunnerState::Stopping => {}
        }
    }

    fn on_exit(&mut self, cx: &WorkContext<'_>, node: u32, failure: Option<Box<Failure>>) {
        let (slot, entry) = (&mut self.slots[node as usize], cx.membership.entry(node));
        let Some(name) = entry.filter(|_| slot.runner == RunnerState::Running).map(|at| &at.join.node.name)
        else {
            return;
        };
        let mut cause = failure
            .map_or_else(|| Cause::new(CauseKind::Signal, "stopped from outside"), |it| it.cause)
            .on(name);
        if cause.kind == CauseKind::Start {
            cause.message = format!("{name} cannot run tasks: {}", cause.message);
            slot.is_unfit = true;
            if cx.membership.entries().all(|(node, _)| self.slots[node as usize].is_unfit) {
                self.fail(cause);
            } else {
                self.tell(EventKind::warning(cause.message));
            }
        } else {
            cause.message = format!("the runner of {name}'s tasks has ended: {}", cause.message);
            slot.mishap = Some(cause);
        }
        self.stop(node, Duration::ZERO, None);
    }

    fn on_cleared(&mut self, now: Now, node: u32) {
        let slot = &mut self.slots[node as usize];
        if slot.runner == RunnerState::Stopping {
            (slot.runner, self.busy) = (RunnerState::None, self.busy - 1);
            self.effects.push(Effect::Dispatcher(DispatcherCommand::Lose(node)));
            self.vacancies
                .insert((now.clock + if slot.mishap.is_some() { REPLACEMENT } else { Duration::ZERO }, node));
        }
    }

    /// A loss is free, but a task that brings down every node it is given must not go on for ever.
    fn pay_for(&mut self, cx: &mut WorkContext<'_>, mut cause: Cause, sequel: &str) {
        self.tell(EventKind::Failed { cause: cause.clone(), consequence: false });
        let event = if budget::is_free_loss(cx.now, &self.plan, cx.cache) {
            Some(EventKind::Interrupted { reason: sequel.to_owned(), cause: Some(cause.clone()) })
        } else {
            budget::spend(&self.plan, cx.cache, &cause, RestartScope::Worker)
        };
        match event {
            Some(event) => self.tell(event),
            None => {
                cause.message += "; that keeps happening, so a task may be the cause";
                self.fail(cause);
            }
        }
    }

    fn write_counts(&mut self, now: Now, cache: &mut StateCache) {
        if self.has_unwritten_counts && now.clock >= self.next_count_write {
            (self.has_unwritten_counts, self.next_count_write) = (false, now.clock + COUNT_WRITES);
            cache.write_now(now);
        }
    }

    fn tell(&mut self, event: EventKind) {
        self.effects.push(Effect::Event(event));
    }

    fn fail(&mut self, cause: Cause) {
        self.verdict.get_or_insert(LeaderAction::End(Outcome::Failed(cause)));
    }
}

impl Workload for RunnerSet {
    fn advance(&mut self, cx: &mut WorkContext<'_>) -> Option<LeaderAction> {
        self.write_counts(cx.now, cx.cache);
        match self.phase {
            SetPhase::Working => {
                self.book_vacancies(cx);
                if self.verdict.is_none() {
                    self.start_booked(cx);
                }
                return self.verdict.take();
            }
            SetPhase::Ending(_) if self.busy == 0 => {
                self.phase = SetPhase::Closing(cx.now.clock + LAST_SAVE);
                self.effects.push(Effect::Dispatcher(DispatcherCommand::Close));
            }
            SetPhase::Closing(until) if cx.now.clock >= until => self.is_closed = true,
            _ => {}
        }
        None
    }

    fn node_of(&self, rank: u32) -> Option<u32> {
        self.plan.node_ranges().any(|(_, nodes)| nodes.contains(&rank)).then_some(rank)
    }

    fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    fn deadline(&self) -> Option<Duration> {
        let own = match self.phase {
            SetPhase::Working => {
                [self.vacancies.first().map(|(due, _)| *due), self.roster.map(|(_, until)| until)]
            }
            SetPhase::Ending(since) => [(self.busy == 0).then_some(since), None],
            SetPhase::Closing(until) => [(!self.is_closed).then_some(until), None],
        };
        own.into_iter().flatten().chain(self.has_unwritten_counts.then_some(self.next_count_write)).min()
    }

    fn has_workers(&self) -> bool {
        self.busy > 0 || !self.is_closed
    }

    fn has_running_workers(&self) -> bool {
        self.slots.iter().any(|slot| slot.runner == RunnerState::Running)
    }

    fn has_workers_on(&self, node: u32) -> bool {
        matches!(self.slots[node as usize].runner, RunnerState::Running | RunnerState::Stopping)
    }

    fn on_message(&mut self, cx: &mut WorkContext<'_>, node: u32, message: AgentMessage) {
        match message {
            AgentMessage::Exited { failure, .. } => self.on_exit(cx, node, failure),
            AgentMessage::Cleared { .. } => self.on_cleared(cx.now, node),
            _ => {}
        }
    }

    fn on_node_joined(&mut self, cx: &mut WorkContext<'_>, node: u32) {
        (self.slots[node as usize].is_unfit, self.slots[node as usize].mishap) = (false, None);
        self.vacancies.insert((cx.now.clock, node));
    }

    fn on_node_lost(&mut self, cx: &mut WorkContext<'_>, node: u32, cause: Cause) {
        self.stop(node, Duration::ZERO, None);
        if self.phase != SetPhase::Working {
            return self.tell(EventKind::warning(cause.message));
        }
        if cx.membership.entries().all(|(node, _)| self.slots[node as usize].is_unfit) {
            return self.fail(cause);
        }
        self.pay_for(cx, cause, "its tasks go to other nodes");
    }

    fn on_node_fenced(&mut self, cx: &mut WorkContext<'_>, node: u32) {
        self.on_cleared(cx.now, node);
    }

    fn on_node_leaving(&mut self, _: &mut WorkContext<'_>, node: u32, cause: Cause) {
        if self.phase == SetPhase::Working {
            self.tell(EventKind::note(format!("{}; its tasks go to other nodes", cause.message)));
            self.stop(node, self.plan.grace.0, Some(self.plan.recovery.signal));
        }
    }

    fn interrupt(&mut self, _: &mut WorkContext<'_>, cause: Cause) {
        if self.phase != SetPhase::Working {
            return;
        }
        self.tell(EventKind::Interrupted { reason: self.plan.checkpoint_notice(), cause: Some(cause) });
        for node in 0..self.plan.nodes() {
            if self.slots[node as usize].runner == RunnerState::Running {
                self.stop(node, self.plan.grace.0, Some(self.plan.recovery.signal));
            }
        }
    }

    fn shut_down(&mut self, cx: &mut WorkContext<'_>, checkpoint: Option<Signal>) {
        if self.phase == SetPhase::Working {
            self.phase = SetPhase::Ending(cx.now.clock);
            (0..self.plan.nodes()).for_each(|node| self.stop(node, self.plan.grace.0, checkpoint));
        }
    }

    fn kill_all(&mut self) {
        if std::mem::replace(&mut self.is_killing, true) {
            return;
        }
        for (node, _) in (0..).zip(&self.slots).filter(|(_, slot)| slot.runner == RunnerState::Stopping) {
            self.effects.push(Effect::Command(node, NodeCommand::kill(vec![node])));
        }
    }

    fn take_stacks(&mut self, _: Now, request: u32) {
        self.tell(EventKind::Stacks { groups: Vec::new(), quiet_for: None, request: Some(request) });
    }

    fn on_allocation(&mut self, left: Duration) {
        self.effects.push(Effect::Dispatcher(DispatcherCommand::AllocationLeft(left)));
    }

    fn on_dispatcher(&mut self, cx: &mut WorkContext<'_>, event: DispatcherEvent) {
        match event {
            DispatcherEvent::TaskCounts(task_counts) => {
                self.tell(EventKind::Tasks { stages: task_counts.stages.clone() });
                cx.cache.note_counts(*task_counts);
                self.has_unwritten_counts = true;
            }
            DispatcherEvent::Event(event) => self.tell(*event),
            DispatcherEvent::Warning(message) => {
                self.tell(EventKind::warning(&message));
                cx.cache.warn(message);
            }
            DispatcherEvent::End(outcome) => {
                self.tell(EventKind::Finished { role: self.plan.roles[0].name.clone() });
                self.is_finished = self.plan.tasks.as_ref().is_some_and(|tasks| !tasks.takes_calls);
                self.verdict.get_or_insert(LeaderAction::End(*outcome));
            }
            DispatcherEvent::OutOfTime => {
                let message = "the tasks that are left could outlast this allocation";
                self.verdict
                    .get_or_insert(LeaderAction::EndAllocation(Cause::new(CauseKind::Timeout, message)));
            }
            DispatcherEvent::Closed => self.is_closed = true,
        }
    }
}
