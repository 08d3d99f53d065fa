//! Nodes, a network, a store and workers, on a fake clock.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::cause::{Cause, CauseKind};
use runyard_core::plan::Placement;
use runyard_core::state::{Outcome, State, Versioned};
use runyard_core::yaml::Source;
use runyard_wire::control::{Blame, Failure, NodeFacts, Report, Urgency};

use crate::gang::{Action, Connection, DialError, Discovery, Gang, Input, Now, Route, StoreReply};

const END_OF_TIME: Duration = Duration::from_secs(20_000);

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// The rest of its role die of it, and may be seen to die first.
    Crash(u32),
    Finish(u32),
    KillAgent(usize),
    /// From the other nodes and from the store.
    CutOff(usize),
    Cancel(usize, Urgency),
    /// The store takes no write but the end.
    DiskFull(bool),
}

#[derive(Debug)]
enum Happening {
    Fault(Fault),
    Input(usize, Input),
    ToMember(usize, Connection, Input),
    Tick(usize),
    Store(usize, Option<Box<Versioned>>),
    Exit { rank: u32, attempt: u32, failure: Option<(&'static str, Blame)> },
    Clear(usize, u32),
}

struct Node {
    gang: Option<Gang>,
    cut_off: bool,
    lead: Option<Connection>,
    next_tick: Option<Duration>,
}

struct Worker {
    node: usize,
    attempt: u32,
    role: String,
    alive: bool,
}

pub struct World {
    seed: u64,
    rng: fastrand::Rng,
    time: Duration,
    agenda: BTreeMap<(Duration, u64), Happening>,
    sequence: u64,
    nodes: Vec<Node>,
    /// The member and the lead at the ends of each connection, and when its last message arrives.
    links: HashMap<Connection, (usize, usize, Duration)>,
    stored: Versioned,
    disk_full: bool,
    ended_at: Option<Duration>,
    workers: BTreeMap<u32, Worker>,
    attempts: HashSet<(u32, u32)>,
    work: Duration,
}

fn address(node: usize) -> SocketAddr {
    (Ipv4Addr::new(127, 0, 0, 1), node as u16).into()
}

impl World {
    /// Each worker needs `work` to finish, but for actors, which never do.
    pub fn new(job: &str, seed: u64, work: Duration) -> Self {
        let placement = Placement::new(Path::new("/"), Path::new("/")).unwrap();
        let plan = Arc::new(Plan::new(&Source::new("job", job).parse().unwrap(), "id", placement).unwrap());
        let (agenda, links, stored, workers, attempts) = Default::default();
        let (rng, time, nodes) = (fastrand::Rng::with_seed(seed), Duration::ZERO, Vec::new());
        let mut world = Self {
            seed,
            rng,
            time,
            agenda,
            sequence: 0,
            nodes,
            links,
            stored,
            disk_full: false,
            ended_at: None,
            workers,
            attempts,
            work,
        };
        for node in 0..plan.nodes() as usize {
            let facts =
                NodeFacts { number: Some(node as u32), name: format!("node{node}"), cpus: 1, gpus: 0 };
            let discovery =
                Discovery::Store { plan: plan.clone(), launch: 0, addresses: vec![address(node)] };
            let gang = Some(Gang::new(world.now(), facts, discovery));
            world.nodes.push(Node { gang, cut_off: false, lead: None, next_tick: None });
            world.soon(Happening::Input(node, Input::Tick));
        }
        world
    }

    pub fn state(&self) -> &State {
        &self.stored.state
    }

    pub fn ended_at(&self) -> Option<Duration> {
        self.ended_at
    }

    pub fn schedule(&mut self, time: Duration, fault: Fault) {
        self.at(time, Happening::Fault(fault));
    }

    pub fn run(&mut self) -> Option<Outcome> {
        self.run_until(END_OF_TIME);
        assert!(self.nodes.iter().all(|node| node.gang.is_none()), "seed {}: an agent never left", self.seed);
        self.state().outcome().cloned()
    }

    pub fn run_until(&mut self, end: Duration) {
        while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 <= end) {
            let ((time, _), happening) = entry.remove_entry();
            self.time = time;
            self.happen(happening);
        }
    }

    /// Gives a node an input, and returns what it would do.
    pub fn tell(&mut self, node: usize, input: Input) -> Vec<Action> {
        let now = self.now();
        let Some(gang) = &mut self.nodes[node].gang else { return Vec::new() };
        gang.handle(now, input);
        let (actions, deadline) = (std::iter::from_fn(|| gang.next_action()).collect(), gang.deadline());
        if let Some(deadline) =
            deadline.filter(|deadline| self.nodes[node].next_tick.is_none_or(|tick| *deadline < tick))
        {
            self.nodes[node].next_tick = Some(deadline);
            self.at(deadline.max(self.time + Duration::from_millis(1)), Happening::Tick(node));
        }
        actions
    }

    fn now(&self) -> Now {
        Now {
            clock: self.time,
            wall: jiff::Timestamp::from_millisecond(self.time.as_millis() as i64).unwrap(),
        }
    }

    fn at(&mut self, time: Duration, happening: Happening) {
        self.sequence += 1;
        self.agenda.insert((time, self.sequence), happening);
    }

    fn delay(&mut self, most_millis: u64) -> Duration {
        self.time + Duration::from_millis(self.rng.u64(1..most_millis))
    }

    fn soon(&mut self, happening: Happening) {
        let time = self.delay(20);
        self.at(time, happening);
    }

    /// In order on each connection, and lost when either end is cut off.
    fn send(&mut self, connection: Connection, happening: impl FnOnce(usize, usize) -> Happening) {
        let arrival = self.delay(20);
        let Some((member, lead, last)) = self.links.get_mut(&connection) else { return };
        *last = arrival.max(*last);
        let (member, lead, arrival) = (*member, *lead, *last);
        if !self.nodes[member].cut_off && !self.nodes[lead].cut_off {
            self.at(arrival, happening(member, lead));
        }
    }

    fn close(&mut self, connection: Connection) {
        self.send(connection, |_, lead| Happening::Input(lead, Input::Closed(connection)));
        self.send(connection, |member, _| Happening::ToMember(member, connection, Input::LeadClosed));
        self.links.remove(&connection);
    }

    fn happen(&mut self, happening: Happening) {
        let (node, input) = match happening {
            Happening::Fault(fault) => return self.inject(fault),
            Happening::Input(node, input) => (node, input),
            Happening::ToMember(node, connection, input) if self.nodes[node].lead == Some(connection) => {
                (node, input)
            }
            Happening::Tick(node)
                if self.nodes[node].next_tick.take_if(|tick| *tick <= self.time).is_some() =>
            {
                (node, Input::Tick)
            }
            Happening::ToMember(..) | Happening::Tick(_) => return,
            Happening::Store(node, wanted) => (node, Input::Store(self.store(node, wanted))),
            Happening::Exit { rank, attempt, failure } => {
                let Some(worker) =
                    self.workers.get_mut(&rank).filter(|worker| worker.alive && worker.attempt == attempt)
                else {
                    return;
                };
                worker.alive = false;
                let failure = failure.map(|(message, blame)| {
                    Box::new(Failure { cause: Cause::new(CauseKind::Exit, message), blame })
                });
                (worker.node, Input::Local(Report::Exited { rank, failure }))
            }
            Happening::Clear(node, rank) => {
                self.workers.remove(&rank);
                (node, Input::Local(Report::Cleared { ranks: vec![rank] }))
            }
        };
        for action in self.tell(node, input) {
            self.act(node, action);
        }
    }

    fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Crash(culprit) => {
                let Some(role) = self
                    .workers
                    .get(&culprit)
                    .filter(|worker| worker.alive)
                    .map(|worker| worker.role.clone())
                else {
                    return;
                };
                let hit = self
                    .workers
                    .iter()
                    .filter(|(rank, worker)| **rank == culprit || (worker.role == role && role != "actor"));
                for (rank, attempt) in hit.map(|(rank, worker)| (*rank, worker.attempt)).collect::<Vec<_>>() {
                    let failure = Some(if rank == culprit {
                        ("injected", Blame::Itself)
                    } else {
                        ("lost a peer", Blame::Peer)
                    });
                    let time = self.delay(1_000);
                    self.at(time, Happening::Exit { rank, attempt, failure });
                }
            }
            Fault::Finish(rank) => self.soon(Happening::Exit { rank, attempt: 0, failure: None }),
            Fault::KillAgent(node) => self.leave(node),
            Fault::CutOff(node) => self.nodes[node].cut_off = true,
            Fault::Cancel(node, urgency) => self.soon(Happening::Input(node, Input::Cancel(urgency))),
            Fault::DiskFull(full) => self.disk_full = full,
        }
    }

    fn leave(&mut self, node: usize) {
        self.nodes[node].gang = None;
        self.workers.retain(|_, worker| worker.node != node);
        let mut links: Vec<Connection> = self
            .links
            .iter()
            .filter(|(_, link)| link.0 == node || link.1 == node)
            .map(|(id, _)| *id)
            .collect();
        links.sort_unstable();
        links.into_iter().for_each(|connection| self.close(connection));
    }

    fn store(&mut self, node: usize, wanted: Option<Box<Versioned>>) -> StoreReply {
        match wanted {
            _ if self.nodes[node].cut_off => StoreReply::Failed("unreachable".into()),
            Some(wanted) if self.disk_full && wanted.state.ended.is_none() => {
                StoreReply::Failed("full".into())
            }
            Some(wanted) if wanted.version == self.stored.version => {
                assert!(
                    self.ended_at.is_none() || wanted.state.outcome() == self.state().outcome(),
                    "seed {}: the end changed",
                    self.seed
                );
                if wanted.state.ended.is_some() {
                    assert!(
                        self.workers.values().all(|worker| !worker.alive),
                        "seed {}: a worker outlived its run",
                        self.seed
                    );
                    self.ended_at.get_or_insert(self.time);
                }
                self.sequence += 1;
                self.stored = Versioned { version: self.sequence.to_string(), state: wanted.state };
                StoreReply::Saved { version: self.stored.version.clone() }
            }
            _ => StoreReply::Latest(Box::new(self.stored.clone())),
        }
    }

    fn act(&mut self, node: usize, action: Action) {
        match action {
            Action::Load => self.soon(Happening::Store(node, None)),
            Action::Save(wanted) => self.soon(Happening::Store(node, Some(wanted))),
            Action::Dial(targets) => self.dial(node, &targets[0]),
            Action::Report(report) => {
                let connection = self.nodes[node].lead.unwrap_or(0);
                self.send(connection, |_, lead| Happening::Input(lead, Input::Report(connection, report)));
            }
            Action::Order(connection, order) => self
                .send(connection, |member, _| Happening::ToMember(member, connection, Input::Order(order))),
            Action::HangUp => {
                self.nodes[node].lead.take().into_iter().for_each(|connection| self.close(connection))
            }
            Action::Close(connection) => self.close(connection),
            Action::PickPort { ticket } => {
                self.soon(Happening::Input(node, Input::Local(Report::Port { ticket, port: Ok(1) })))
            }
            Action::Start(start) => {
                for assignment in start.workers {
                    let (rank, attempt, role) =
                        (assignment.rank, assignment.attempt, assignment.env["RUNYARD_ROLE"].clone());
                    assert!(self.ended_at.is_none(), "seed {}: rank {rank} started after the end", self.seed);
                    assert!(
                        self.attempts.insert((rank, attempt)),
                        "seed {}: rank {rank} had attempt {attempt} twice",
                        self.seed
                    );
                    if role != "actor" {
                        let work = if role == "fetch" { self.work / 20 } else { self.work };
                        self.at(self.time + work, Happening::Exit { rank, attempt, failure: None });
                    }
                    let twin = self.workers.insert(rank, Worker { node, attempt, role, alive: true });
                    assert!(twin.is_none(), "seed {}: rank {rank} runs twice", self.seed);
                }
            }
            Action::Stop { ranks, grace } => {
                for rank in ranks {
                    let Some(attempt) = self.workers.get(&rank).map(|worker| worker.attempt) else {
                        continue;
                    };
                    let time = self.delay(grace.as_millis().clamp(2, 3_000) as u64);
                    self.at(
                        time,
                        Happening::Exit { rank, attempt, failure: Some(("stopped", Blame::Itself)) },
                    );
                    self.at(time, Happening::Clear(node, rank));
                }
            }
            Action::Event(_) => {}
            Action::Exit { .. } => self.leave(node),
        }
    }

    fn dial(&mut self, node: usize, target: &str) {
        let lead = (0..self.nodes.len()).find(|lead| address(*lead).to_string() == target).unwrap();
        let is_cut = self.nodes[node].cut_off || self.nodes[lead].cut_off;
        let dialled = if is_cut || self.nodes[lead].gang.is_none() {
            Err(DialError { refused: !is_cut, message: "no answer".into() })
        } else {
            self.sequence += 1;
            self.links.insert(self.sequence, (node, lead, self.time));
            self.nodes[node].lead = Some(self.sequence);
            Ok(Route {
                target: target.to_owned(),
                address: address(node).ip(),
                lead_address: address(lead).ip(),
            })
        };
        self.at(
            self.time + Duration::from_secs(if is_cut { 10 } else { 0 }),
            Happening::Input(node, Input::Dialled(dialled)),
        );
    }
}
