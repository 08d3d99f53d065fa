//! Agents, a backend, a store and workers, on a fake clock. It panics when a promise is broken.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::node_timeout::NodeTimeout;
use runyard_core::plan::Placement;
use runyard_core::stacks::{Condition, Frame, Stack};
use runyard_core::state::{Outcome, State, Versioned};
use runyard_core::yaml::Source;
use runyard_proto::control::{
    AgentMessage, Assignment, Blame, Failure, NodeCommand, NodeFacts, ProgressAges, StartKind, Stop,
};

use super::dispatchers::Dispatchers;
use super::faults::{Blow, Fault};
use super::kept_state::Trainings;
use super::network::{Link, address};
use crate::{Action, Connection, Discovery, Gang, Input, Now, Replacement, StoreReply};

const END_OF_TIME: Duration = Duration::from_secs(50_000);
/// How many new agents the backend supplies for each node.
const SUPPLIES: usize = 60;

#[derive(Debug)]
pub enum Happening {
    Fault(Fault),
    Input(usize, Input),
    ToMember(usize, Connection, Input),
    Tick(usize),
    Store(usize, Option<Box<Versioned>>),
    Exit {
        rank: u32,
        serial: u64,
        failure: Option<(&'static str, Blame)>,
    },
    Clear {
        rank: u32,
        serial: u64,
    },
    /// A worker that keeps its state has come to the end of a step, or of a copy.
    Turn {
        rank: u32,
        serial: u64,
    },
    Heal(u64),
    Kill(usize),
    /// The backend gives up on a node that it cannot reach, whose agent may well be alive.
    Evict(usize),
    /// With the id of the agent that it replaces, if that is on the same machine.
    Replacement(u32, Option<u64>),
    Allocate,
}

pub struct Agent {
    pub gang: Option<Gang>,
    pub facts: NodeFacts,
    /// Agents reach those on their own side.
    pub side: u64,
    pub has_store: bool,
    pub leader: Option<Connection>,
    next_tick: Option<Duration>,
    /// The backend no longer counts it.
    is_disowned: bool,
}

pub struct Worker {
    pub agent: usize,
    pub serial: u64,
    pub role: String,
    pub world_size: u32,
    pub alive: bool,
    /// It is being stopped, or is about to die.
    pub is_doomed: bool,
    /// Since when, and whether it is the reason.
    pub hung: Option<(Duration, bool)>,
}

impl Worker {
    pub fn is_unharmed(&self) -> bool {
        self.alive && !self.is_doomed && self.hung.is_none()
    }
}

pub struct World {
    pub seed: u64,
    pub rng: fastrand::Rng,
    pub plan: Arc<Plan>,
    pub replacement: Replacement,
    pub time: Duration,
    agenda: BTreeMap<(Duration, u64), Happening>,
    sequence: u64,
    pub agents: Vec<Agent>,
    pub links: BTreeMap<Connection, Link>,
    stored: Versioned,
    pub workers: BTreeMap<u32, Worker>,
    pub dispatchers: Dispatchers,
    /// Set if the workers keep their state.
    pub trainings: Option<Trainings>,
    attempts: HashSet<(u32, u32)>,
    /// How long a worker needs in one attempt. Actors never finish.
    work: Duration,
    pub slow_until: Duration,
    pub full_until: Duration,
    pub stalled_until: Duration,
    /// Their health command fails.
    pub sick: HashSet<u32>,
    pub is_queueing: bool,
    /// A write has failed, so a later leader may not know of every attempt.
    has_lost_a_write: bool,
    pub was_cancelled: bool,
    pub ended_at: Option<Duration>,
    pub blows: Vec<(Duration, Blow)>,
    pub events: Vec<(Duration, EventKind)>,
    /// Inputs to the machines, their actions, and the entries of all lists in those.
    pub effort: usize,
}

impl World {
    pub fn new(job: &str, replacement: Replacement, seed: u64, work: Duration) -> Self {
        Self::with_timeout(job, replacement, seed, work, None)
    }

    pub fn with_timeout(
        job: &str,
        replacement: Replacement,
        seed: u64,
        work: Duration,
        node_timeout: Option<NodeTimeout>,
    ) -> Self {
        let placement = Placement::new(Path::new("/"), Path::new("/")).unwrap();
        let mut plan = Plan::new(&Source::new("job", job).parse().unwrap(), "id", placement).unwrap();
        if let Some(node_timeout) = node_timeout {
            (plan.recovery.node_timeout, plan.recovery.quick_takeover) = (node_timeout, false);
        }
        let plan = Arc::new(plan);
        let (agenda, agents, links, stored, workers, attempts, sick, blows, events) = Default::default();
        let (time, slow_until, full_until, stalled_until, sequence, effort, ended_at) = Default::default();
        let (is_queueing, has_lost_a_write, was_cancelled) = Default::default();
        #[rustfmt::skip]
        let mut world = Self {
            seed, rng: fastrand::Rng::with_seed(seed), plan, replacement, time, agenda, sequence, agents, links, stored,
            workers, attempts, work, slow_until, full_until, stalled_until, sick, is_queueing, has_lost_a_write, was_cancelled,
            ended_at, blows, events, effort, dispatchers: Dispatchers::default(), trainings: None,
        };
        world.happen(Happening::Allocate);
        world
    }

    pub fn state(&self) -> &State {
        &self.stored.state
    }

    pub fn schedule(&mut self, time: Duration, fault: Fault) {
        self.at(time, Happening::Fault(fault));
    }

    /// None if every agent has gone without an end, which a client then writes.
    pub fn run(&mut self) -> Option<Outcome> {
        self.run_until(END_OF_TIME);
        assert!(self.living().next().is_none(), "seed {}: an agent never left", self.seed);
        self.state().outcome().cloned()
    }

    pub fn run_until(&mut self, end: Duration) {
        while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 <= end) {
            let ((time, _), happening) = entry.remove_entry();
            self.time = time;
            self.happen(happening);
        }
    }

    /// Gives an agent an input, and returns what it would do.
    pub fn tell(&mut self, agent: usize, input: Input) -> Vec<Action> {
        let now = self.now();
        let Some(gang) = &mut self.agents[agent].gang else { return Vec::new() };
        gang.handle(now, input);
        let (actions, deadline) =
            (std::iter::from_fn(|| gang.next_action()).collect::<Vec<_>>(), gang.deadline());
        self.effort += 1 + actions.len();
        if let Some(deadline) =
            deadline.filter(|deadline| self.agents[agent].next_tick.is_none_or(|tick| *deadline < tick))
        {
            assert!(
                deadline + Duration::from_secs(1) > self.time,
                "seed {}: a deadline is ignored",
                self.seed
            );
            self.agents[agent].next_tick = Some(deadline);
            self.at(deadline.max(self.time + Duration::from_millis(1)), Happening::Tick(agent));
        }
        actions
    }

    pub fn living(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.agents.len()).filter(|agent| self.agents[*agent].gang.is_some())
    }

    fn now(&self) -> Now {
        Now {
            clock: self.time,
            wall: jiff::Timestamp::from_millisecond(self.time.as_millis() as i64).unwrap(),
        }
    }

    pub fn sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }

    pub fn at(&mut self, time: Duration, happening: Happening) {
        let key = (time, self.sequence());
        self.agenda.insert(key, happening);
    }

    pub fn delay(&mut self, most_millis: u64) -> Duration {
        self.time + Duration::from_millis(self.rng.u64(1..most_millis))
    }

    pub fn latency(&mut self) -> Duration {
        self.delay(if self.time < self.slow_until { 2_000 } else { 20 })
    }

    pub fn soon(&mut self, happening: Happening) {
        let time = self.delay(20);
        self.at(time, happening);
    }

    fn happen(&mut self, happening: Happening) {
        let (agent, input) = match happening {
            Happening::Input(agent, input) => (agent, input),
            Happening::ToMember(agent, connection, input)
                if self.agents[agent].leader == Some(connection) =>
            {
                (agent, input)
            }
            Happening::Tick(agent)
                if self.agents[agent].next_tick.take_if(|at| *at <= self.time).is_some() =>
            {
                (agent, Input::Tick)
            }
            Happening::ToMember(..) | Happening::Tick(_) => return,
            Happening::Store(..) if self.time < self.stalled_until => {
                return self.at(self.stalled_until, happening);
            }
            Happening::Store(agent, wanted) => (agent, Input::Store(self.store(agent, wanted))),
            Happening::Exit { rank, serial, failure } => {
                let can_exit = |worker: &&mut Worker| {
                    worker.alive && worker.serial == serial && (failure.is_some() || worker.is_unharmed())
                };
                let Some(worker) = self.workers.get_mut(&rank).filter(can_exit) else { return };
                worker.alive = false;
                let failure = failure.map(|(message, blame)| {
                    Box::new(Failure { cause: Cause::new(CauseKind::Exit, message).exit_code(1), blame })
                });
                (worker.agent, Input::Local(AgentMessage::Exited { rank, failure }))
            }
            Happening::Clear { rank, serial } => {
                let Some(worker) = self.workers.get(&rank).filter(|worker| worker.serial == serial) else {
                    return;
                };
                let agent = worker.agent;
                self.workers.remove(&rank);
                (agent, Input::Local(AgentMessage::Cleared { ranks: vec![rank] }))
            }
            Happening::Turn { rank, serial } => return self.turn(rank, serial),
            Happening::Fault(fault) => return self.inject(fault),
            Happening::Heal(side) => return self.heal(side),
            Happening::Kill(agent) => return self.bury(agent, false),
            Happening::Evict(agent) if self.agents[agent].has_store => return,
            Happening::Evict(agent) => return self.disown(agent),
            Happening::Replacement(node, id) => return self.start_agent(node, id),
            Happening::Allocate => {
                self.is_queueing = false;
                if let Replacement::Requeue { .. } = self.replacement {
                    self.replacement = Replacement::Requeue { since: self.now().wall };
                }
                return (0..self.plan.nodes()).for_each(|node| self.start_agent(node, None));
            }
        };
        for action in self.tell(agent, input) {
            self.act(agent, action);
        }
    }

    fn start_agent(&mut self, node: u32, id: Option<u64>) {
        if self.agents.len() >= SUPPLIES * self.plan.nodes() as usize {
            return;
        }
        let predecessor = id.and_then(|id| self.agents.iter().rfind(|agent| agent.facts.agent == id));
        let (side, has_store, is_disowned) =
            predecessor.map_or((0, true, false), |old| (old.side, old.has_store, old.is_disowned));
        let (index, agent) = (self.agents.len(), id.unwrap_or_else(|| self.sequence()));
        let facts = NodeFacts {
            number: Some(node),
            name: format!("node{node}"),
            agent,
            boot: String::new(),
            slurm_name: None,
            cpus: 1,
            gpus: 0,
            address: None,
            port: 0,
            command_override: None,
        };
        let (plan, addresses) = (self.plan.clone(), vec![address(index)]);
        let discovery = Discovery::Store { plan, launch: 0, addresses, replacement: self.replacement };
        let gang = Some(Gang::new(self.now(), facts.clone(), discovery));
        self.agents.push(Agent { gang, facts, side, has_store, leader: None, next_tick: None, is_disowned });
        self.soon(Happening::Input(index, Input::Tick));
    }

    /// An agent's process has ended. Its workers follow in a moment.
    pub fn bury(&mut self, agent: usize, replaced: bool) {
        if self.agents[agent].gang.take().is_none() {
            return;
        }
        let (dead_by, facts) = (self.delay(500), self.agents[agent].facts.clone());
        let own = self.workers.iter_mut().filter(|(_, worker)| worker.agent == agent);
        let doom = |(rank, worker): (&u32, &mut Worker)| {
            worker.is_doomed = true;
            Happening::Clear { rank: *rank, serial: worker.serial }
        };
        own.map(doom).collect::<Vec<_>>().into_iter().for_each(|clear| self.at(dead_by, clear));
        let links = self.links.iter().filter(|(_, link)| link.member == agent || link.leader == agent);
        links
            .map(|(connection, _)| *connection)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|link| self.close(link));
        if replaced {
            self.at(dead_by, Happening::Replacement(facts.number.unwrap(), Some(facts.agent)));
        } else {
            self.disown(agent);
        }
    }

    /// What the backend does about an agent that is gone.
    fn disown(&mut self, agent: usize) {
        if std::mem::replace(&mut self.agents[agent].is_disowned, true) || self.state().ended.is_some() {
            return;
        }
        let later = self.delay(40_000) + Duration::from_secs(1);
        match self.replacement {
            Replacement::None => {}
            Replacement::PerNode => {
                self.at(later, Happening::Replacement(self.agents[agent].facts.number.unwrap(), None))
            }
            Replacement::Requeue { .. } if self.is_queueing => {}
            // The first node is the batch host, whose loss requeues the job.
            Replacement::Requeue { .. }
                if self.state().is_requeued() || self.agents[agent].facts.number == Some(0) =>
            {
                self.is_queueing = true;
                for other in self.living().collect::<Vec<_>>() {
                    self.agents[other].is_disowned = true;
                    if self.agents[other].has_store {
                        self.soon(Happening::Input(other, Input::Leave));
                        self.at(later, Happening::Kill(other));
                    }
                }
                self.at(later, Happening::Allocate);
            }
            Replacement::Requeue { .. } => {}
        }
    }

    fn store(&mut self, agent: usize, wanted: Option<Box<Versioned>>) -> StoreReply {
        let is_refused =
            wanted.as_ref().is_some_and(|wanted| self.time < self.full_until && wanted.state.ended.is_none());
        let answered = self.agents[agent].has_store;
        match wanted {
            _ if is_refused || !answered => {
                self.has_lost_a_write = true;
                StoreReply::Failed { message: "no".into(), answered }
            }
            Some(wanted) if wanted.version == self.stored.version => {
                let is_same_end = self.ended_at.is_none() || wanted.state.outcome() == self.state().outcome();
                assert!(is_same_end, "seed {}: the end changed", self.seed);
                if wanted.state.ended.is_some() {
                    let is_quiet = self.workers.values().all(|worker| !worker.alive);
                    assert!(is_quiet, "seed {}: a worker outlived its run", self.seed);
                    self.ended_at.get_or_insert(self.time);
                }
                self.stored = Versioned { version: self.sequence().to_string(), state: wanted.state };
                StoreReply::Saved { version: self.stored.version.clone() }
            }
            _ => StoreReply::Latest(Box::new(self.stored.clone())),
        }
    }

    fn act(&mut self, agent: usize, action: Action) {
        let own = || self.workers.iter().filter(|(_, worker)| worker.agent == agent && worker.alive);
        let report = match action {
            Action::Node(NodeCommand::PickPort { request_id }) => {
                AgentMessage::Port { request_id, port: Ok(1) }
            }
            Action::Node(NodeCommand::Start(start)) if let StartKind::Check { request_id } = start.kind => {
                let is_sick = self.sick.contains(&self.agents[agent].facts.number.unwrap());
                AgentMessage::Checked { request_id, error: is_sick.then(|| "sick".to_owned()) }
            }
            Action::Node(NodeCommand::Probe { request_id }) => {
                let age =
                    |worker: &Worker| worker.hung.map_or(Duration::ZERO, |(since, _)| self.time - since);
                let output = own().map(|(_, worker)| age(worker)).min();
                AgentMessage::Activity {
                    request_id,
                    activity: ProgressAges { output, ..ProgressAges::default() },
                }
            }
            Action::Node(NodeCommand::TakeStacks { request_id, .. }) => {
                let stack = |(rank, worker): (&u32, &Worker)| {
                    let function =
                        if matches!(worker.hung, Some((_, true))) { "load" } else { "wait" }.into();
                    let frames = vec![Frame { function, file: "a.py".into(), line: Some(1) }];
                    Stack { ranks: vec![*rank], condition: Condition::Alive, frames, ..Stack::default() }
                };
                AgentMessage::Stacks { request_id, stacks: own().map(stack).collect() }
            }
            other => return self.carry_out(agent, other),
        };
        self.soon(Happening::Input(agent, Input::Local(report)));
    }

    fn carry_out(&mut self, agent: usize, action: Action) {
        match action {
            Action::Load => self.soon(Happening::Store(agent, None)),
            Action::Save(wanted) => {
                self.effort += wanted.state.progress.starts.len() + wanted.state.progress.roster.len();
                let time = self.latency();
                self.at(time, Happening::Store(agent, Some(wanted)));
            }
            Action::Dial(targets, limit) => self.dial(agent, &targets[0], limit),
            Action::ToLeader(report) => {
                let connection = self.agents[agent].leader.unwrap_or(0);
                self.send(connection, |link| {
                    Happening::Input(link.leader, Input::FromAgent(connection, report))
                });
            }
            Action::ToAgent(connection, order) => self.send(connection, |link| {
                Happening::ToMember(link.member, connection, Input::FromLeader(order))
            }),
            Action::HangUp => self.agents[agent].leader.take().into_iter().for_each(|link| self.close(link)),
            Action::Close(connection) => self.close(connection),
            Action::Node(NodeCommand::Start(start)) => {
                start.own_workers().iter().for_each(|worker| self.start_worker(agent, worker));
                if !start.own_workers().is_empty() {
                    self.soon(Happening::Input(agent, Input::Local(AgentMessage::Spawned)));
                }
            }
            Action::Node(NodeCommand::Stop(Stop { ranks, grace, .. })) => {
                for rank in ranks {
                    let time = self.delay(grace.as_millis().clamp(200, 3_000) as u64);
                    let Some(worker) = self.workers.get_mut(&rank).filter(|worker| worker.agent == agent)
                    else {
                        continue;
                    };
                    worker.is_doomed = true;
                    let serial = worker.serial;
                    self.at(
                        time,
                        Happening::Exit { rank, serial, failure: Some(("stopped", Blame::Itself)) },
                    );
                    self.at(time, Happening::Clear { rank, serial });
                }
            }
            Action::Node(NodeCommand::KeptState(order)) => self.obey(agent, order),
            Action::Pause(_) => {}
            Action::Dispatcher(command) => self.dispatch(agent, command),
            Action::Event(event) => self.events.push((self.time, event)),
            Action::Exit { .. } => self.bury(agent, false),
            other => unreachable!("{other:?} is answered in `act`"),
        }
    }

    fn start_worker(&mut self, agent: usize, Assignment { rank, attempt, env, .. }: &Assignment) {
        let (rank, role, serial) = (*rank, env["RUNYARD_ROLE"].clone(), self.sequence());
        assert!(self.ended_at.is_none(), "seed {}: rank {rank} started after the end", self.seed);
        let is_new = self.attempts.insert((rank, *attempt));
        assert!(
            is_new || self.has_lost_a_write,
            "seed {}: rank {rank} had attempt {attempt} twice",
            self.seed
        );
        if role != "actor" && self.plan.tasks.is_none() {
            let work = if role == "fetch" { self.work / 20 } else { self.work };
            self.at(self.time + work, Happening::Exit { rank, serial, failure: None });
        }
        let world_size = env.get("WORLD_SIZE").map_or(1, |size| size.parse().unwrap());
        let stuck = self.workers.values().filter(|worker| worker.alive && !worker.is_doomed);
        let hung = stuck.take(8).find_map(|worker| worker.hung).map(|(since, _)| (since, false));
        let worker = Worker { agent, serial, role, world_size, alive: true, is_doomed: false, hung };
        self.attach(agent, rank, *attempt);
        let twin = self.workers.insert(rank, worker);
        assert!(twin.is_none_or(|twin| !twin.alive), "seed {}: rank {rank} runs twice", self.seed);
    }
}
