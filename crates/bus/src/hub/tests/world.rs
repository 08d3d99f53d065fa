//! Hubs on a network that drops, repeats and reorders, with workers that keep the rules that `bus/_connection.py` keeps.

use std::collections::{BTreeMap, VecDeque};

use bytes::{Buf, BufMut, Bytes};
use runyard_proto::directory::{Directory, Endpoint, RankState, RoleEntry};

use crate::MemberId;
use crate::frames::{BusFrame, FrameDecoder};
use crate::hub::Hub;
use crate::requests::{Destination, OVERHEAD_BYTES, WorkerHello, WorkerNotice, WorkerRequest};
use crate::session::Packet;

const REPORT_BYTES: u64 = 32 << 10;
pub const TOPIC: &str = "data";

#[derive(Debug, Clone)]
pub enum Step {
    Subscribe {
        latest: bool,
    },
    Barrier,
    Emit {
        bytes: usize,
        node: Option<i64>,
    },
    /// From here on it takes messages out of its queue.
    Consume,
    Fetch,
}

#[derive(Default)]
pub struct Worker {
    pub hub: usize,
    pub attempt: u32,
    pub member: Option<MemberId>,
    pub steps: VecDeque<Step>,
    /// By sender, the numbers of the messages that it has taken.
    pub taken: BTreeMap<MemberId, Vec<u64>>,
    pub queue: VecDeque<(MemberId, Bytes)>,
    pub notices: Vec<WorkerNotice>,
    pub emitted: u64,
    decoder: FrameDecoder,
    consumes: bool,
    unreported: BTreeMap<MemberId, u64>,
    credit: i64,
    overdraft: i64,
    passed: u64,
    wants_credit: bool,
    is_in_barrier: bool,
    held: Vec<(MemberId, u64)>,
}

impl Worker {
    pub fn queued_bytes(&self) -> BTreeMap<MemberId, u64> {
        let mut bytes = BTreeMap::new();
        self.queue.iter().for_each(|(from, body)| *bytes.entry(*from).or_default() += cost(body));
        bytes
    }

    pub fn count(&self, is_it: impl Fn(&WorkerNotice) -> bool) -> usize {
        self.notices.iter().filter(|notice| is_it(notice)).count()
    }
}

pub struct World {
    pub rng: fastrand::Rng,
    pub hubs: Vec<Hub>,
    /// By rank.
    pub workers: Vec<Worker>,
    /// The chance of each fault for each packet.
    pub faults: f64,
    pub directory: Directory,
    packets: VecDeque<Packet>,
}

impl World {
    /// Each rank on the hub of that number. No worker has connected yet.
    pub fn new(seed: u64, places: &[usize]) -> Self {
        let hubs = Vec::from_iter(
            (0..=*places.iter().max().unwrap())
                .map(|hub| Hub { has_one_inbox: seed % 2 == 1, ..Hub::new(id_of(hub)) }),
        );
        let workers = vec![RankState::Running(0); places.len()];
        let directory = Directory {
            run: "run".into(),
            nodes: hubs.len() as u32,
            roles: vec![RoleEntry { name: "default".into(), is_due: true, first_rank: 0, workers }],
            endpoints: (0..hubs.len()).map(|hub| Endpoint { hub: id_of(hub), sockets: None }).collect(),
        };
        let workers = places.iter().map(|hub| Worker { hub: *hub, ..Worker::default() }).collect();
        let rng = fastrand::Rng::with_seed(seed);
        let mut world = Self { rng, hubs, workers, faults: 0.0, directory, packets: VecDeque::new() };
        world.publish_directory();
        world
    }

    pub fn publish_directory(&mut self) {
        self.hubs.iter_mut().for_each(|hub| hub.set_directory(self.directory.clone()));
    }

    pub fn connect(
        &mut self,
        rank: usize,
        hello: WorkerHello,
        steps: impl IntoIterator<Item = Step>,
    ) -> MemberId {
        let worker = &mut self.workers[rank];
        let hello = WorkerHello { rank: rank as u32, attempt: worker.attempt, ..hello };
        assert!(self.hubs[worker.hub].expects(hello.rank, hello.attempt));
        let member = self.hubs[worker.hub].join(hello, None).unwrap();
        (worker.member, worker.steps, worker.passed) = (Some(member), steps.into_iter().collect(), 1);
        member
    }

    /// The leader has its next attempt running, which has yet to connect.
    pub fn kill(&mut self, rank: usize) {
        let Worker { hub, attempt, member, .. } = self.workers[rank];
        self.hubs[hub].leave(member.unwrap());
        self.workers[rank] = Worker { hub, attempt: attempt + 1, ..Worker::default() };
        self.directory.roles[0].workers[rank] = RankState::Running(attempt + 1);
        self.publish_directory();
    }

    /// Until nothing happens any more, however long one waits.
    pub fn run(&mut self, mut check: impl FnMut(&Self)) {
        let (mut quiet_ticks, mut steps) = (0, 0);
        while quiet_ticks < if self.faults > 0.0 { 25 } else { 2 } {
            quiet_ticks += 1;
            self.hubs.iter_mut().for_each(Hub::tick);
            loop {
                let has_news = self.step();
                check(self);
                steps += 1;
                assert!(steps < 100_000, "the workers are busy and get nowhere");
                quiet_ticks *= u32::from(!has_news);
                if !has_news && self.packets.is_empty() {
                    break;
                }
            }
        }
    }

    /// Gives every worker a turn and carries some packets. Returns whether any worker has got anywhere.
    pub fn step(&mut self) -> bool {
        let mut ranks = Vec::from_iter(0..self.workers.len());
        self.rng.shuffle(&mut ranks);
        let has_news = ranks.into_iter().fold(false, |has_news, rank| self.turn(rank) | has_news);
        for _ in 0..self.rng.usize(1..8) {
            let place =
                if self.rng.f64() < self.faults { self.rng.usize(..=self.packets.len() / 2) } else { 0 };
            let Some(packet) = self.packets.remove(place) else { break };
            if self.rng.f64() < self.faults {
                self.packets.push_back(packet.clone());
            }
            if self.rng.f64() >= self.faults {
                self.hubs[(packet.to >> 32) as usize - 1].on_packet(packet).unwrap();
            }
        }
        for hub in &mut self.hubs {
            hub.settle();
            self.packets.extend(std::iter::from_fn(|| hub.next_packet()));
        }
        has_news || self.hubs.iter().any(|hub| hub.members_with_output().next().is_some())
    }

    /// Ticks pass, and every packet is lost.
    pub fn partition(&mut self, ticks: u32, hubs: &[usize]) {
        hubs.iter().for_each(|hub| (0..ticks).for_each(|_| self.hubs[*hub].tick()));
        self.hubs.iter_mut().for_each(|hub| while hub.next_packet().is_some() {});
        self.packets.clear();
    }

    fn turn(&mut self, rank: usize) -> bool {
        let worker = &mut self.workers[rank];
        let (Some(member), hub) = (worker.member, &mut self.hubs[worker.hub]) else { return false };
        let mut has_news = worker.read(hub, member);
        let mut frames = Vec::new();
        for _ in 0..self.rng.usize(1..4) {
            has_news |= worker.take(&mut frames);
        }
        for _ in 0..self.rng.usize(1..6) {
            has_news |= worker.advance(&mut frames);
        }
        frames.into_iter().for_each(|frame| hub.on_frame(member, frame).unwrap());
        has_news
    }
}

impl Worker {
    fn read(&mut self, hub: &mut Hub, member: MemberId) -> bool {
        let outbox = hub.outbox(member).unwrap();
        let has_news = outbox.has_remaining();
        self.decoder.buffer().put(outbox);
        while let Some(frame) = self.decoder.next() {
            if !frame.head.is_empty() {
                self.queue.push_back(((&frame.head[4..]).get_u64_le(), frame.body));
                continue;
            }
            let notice = serde_json::from_slice(&frame.body).unwrap();
            match notice {
                WorkerNotice::Credit { bytes } => {
                    (self.credit, self.overdraft, self.wants_credit) = (bytes as i64, 0, false)
                }
                WorkerNotice::Overdraft { bytes } => self.overdraft = bytes.unwrap() as i64,
                WorkerNotice::Passed { count } => {
                    (self.passed, self.is_in_barrier, _) = (count, false, self.steps.pop_front())
                }
                _ => {}
            }
            if matches!(
                notice,
                WorkerNotice::Credit { .. } | WorkerNotice::Overdraft { .. } | WorkerNotice::Passed { .. }
            ) {
                self.held.clear();
            }
            self.notices.push(notice);
        }
        has_news
    }

    fn take(&mut self, frames: &mut Vec<BusFrame>) -> bool {
        let Some((from, body)) = self.queue.pop_front_if(|_| self.consumes) else { return false };
        let number = (&body[..]).get_u64_le();
        assert_eq!(body.last(), Some(&(number as u8)), "a body is torn");
        self.taken.entry(from).or_default().push(number);
        let bytes = self.unreported.entry(from).or_default();
        *bytes += cost(&body);
        if *bytes >= REPORT_BYTES {
            frames.push(request(&WorkerRequest::Consumed { from, bytes: std::mem::take(bytes) }));
        }
        true
    }

    fn advance(&mut self, frames: &mut Vec<BusFrame>) -> bool {
        match self.steps.front().cloned() {
            None => return false,
            Some(Step::Barrier) => {
                return self.wait(&WorkerRequest::Barrier { count: self.passed + 1 }, frames);
            }
            Some(Step::Emit { .. }) if self.credit <= 0 && self.overdraft <= 0 => {
                return self.wait(&WorkerRequest::Credit, frames);
            }
            Some(Step::Emit { bytes, node }) => {
                let mut body = vec![self.emitted as u8; bytes];
                body[..8].copy_from_slice(&self.emitted.to_le_bytes());
                let head =
                    serde_json::to_vec(&Destination { topic: TOPIC.into(), node, ..Destination::default() });
                let frame = BusFrame { form: 0, head: head.unwrap().into(), body: body.into() };
                self.emitted += 1;
                self.credit -= cost(&frame.body) as i64;
                self.overdraft -= cost(&frame.body) as i64;
                frames.push(frame);
            }
            Some(Step::Subscribe { latest }) => {
                frames.push(request(&WorkerRequest::Subscribe { topic: TOPIC.into(), number: 2, latest }))
            }
            Some(Step::Fetch) => frames.push(request(&WorkerRequest::Fetch { topic: TOPIC.into() })),
            Some(Step::Consume) => self.consumes = true,
        }
        self.steps.pop_front().is_some()
    }

    fn wait(&mut self, asked: &WorkerRequest, frames: &mut Vec<BusFrame>) -> bool {
        let held = if self.consumes { Vec::new() } else { self.queued_bytes().into_iter().collect() };
        let has_asked = if matches!(asked, WorkerRequest::Credit) {
            &mut self.wants_credit
        } else {
            &mut self.is_in_barrier
        };
        if !std::mem::replace(has_asked, true) {
            frames.push(request(asked));
        } else if held != self.held {
            self.held.clone_from(&held);
            frames.push(request(&WorkerRequest::Stalled {
                held,
                in_emit: matches!(asked, WorkerRequest::Credit),
            }));
        } else {
            return false;
        }
        true
    }
}

pub fn id_of(hub: usize) -> u64 {
    (hub as u64 + 1) << 32
}

pub fn request(request: &WorkerRequest) -> BusFrame {
    BusFrame { form: 0, head: Bytes::new(), body: serde_json::to_vec(request).unwrap().into() }
}

fn cost(body: &Bytes) -> u64 {
    body.len() as u64 + OVERHEAD_BYTES
}
