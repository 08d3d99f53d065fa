//! Workers that keep their state, and their nodes' memory, under random faults.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;

use runyard_core::state::Outcome;
use runyard_proto::control::{AgentMessage, Urgency};
use runyard_proto::kept_state::{
    Begin, Commit, FileEntry, Label, Lineage, Manifest, Order, Part, Report, Timings, Verdicts, Version,
};
use runyard_seeds::{are_usual, seeds};

use super::faults::{Fault, Target};
use super::schedules::random_fault;
use super::world::{Happening, World};
use super::{QUEUED, seconds};
use crate::{Input, Replacement};

const SCHEDULES: u64 = 1_000;
const JOBS: [&str; 5] = [
    "{command: x, nodes: 3, procs: 2, write_every: 10s}",
    "{command: x, nodes: 2, spares: 1, procs: 2, write_every: 10s}",
    "{command: x, nodes: '1:3', procs: 2, write_every: 10s}",
    "{command: x, nodes: 2, procs: 1, restarts: 1}",
    "{command: x, nodes: 1, procs: 3, allocation_time: 80s}",
];

#[derive(Default)]
pub struct Trainings {
    /// By the id of an agent, which the one that replaces it on its machine has too.
    memory: HashMap<u64, BTreeMap<(Version, Part), Label>>,
    verdicts: HashMap<usize, Verdicts>,
    drafts: BTreeSet<(Version, Part)>,
    copies: Vec<Manifest>,
    /// By the worker's serial number.
    loops: HashMap<u64, Loop>,
    /// The ranks that have finished a copy of each version.
    finished: HashMap<Version, BTreeSet<u32>>,
    /// What each lineage went on from, and the newest step that had been whole by then.
    origins: BTreeMap<Lineage, (Option<Version>, u64)>,
    newest_whole: u64,
}

struct Loop {
    begin: Begin,
    step: u64,
    pending: Option<Version>,
    is_copying: bool,
}

impl World {
    fn trainings(&mut self) -> &mut Trainings {
        self.trainings.as_mut().unwrap()
    }

    fn memory(&mut self, agent: usize) -> &mut BTreeMap<(Version, Part), Label> {
        let id = self.agents[agent].facts.agent;
        self.trainings().memory.entry(id).or_default()
    }

    /// Slow answers stand for large parts.
    fn report(&mut self, agent: usize, report: Report, most_millis: u64) {
        let time = self.delay(most_millis);
        self.at(time, Happening::Input(agent, Input::Local(AgentMessage::KeptState(report))));
    }

    fn reach(&self, from: usize, address: Option<SocketAddr>) -> Option<usize> {
        let to = address?.port() as usize - 1;
        (self.agents[to].gang.is_some() && self.agents[to].side == self.agents[from].side).then_some(to)
    }

    pub(super) fn attach(&mut self, agent: usize, rank: u32, attempt: u32) {
        if self.trainings.is_some() {
            self.report(agent, Report::Attached { rank, attempt }, 500);
        }
    }

    pub(super) fn obey(&mut self, agent: usize, order: Order) {
        let mut verdicts = self.trainings().verdicts.remove(&agent).unwrap_or_default();
        {
            let is_needed = verdicts.hear(&order);
            self.memory(agent).retain(|(version, _), _| is_needed(version));
        }
        self.trainings().verdicts.insert(agent, verdicts);
        let (request_id, result) = match order {
            Order::ListHoldings { request_id, folder } => {
                let labels = self.memory(agent).values().cloned().collect();
                let copies =
                    self.trainings().copies.iter().filter(|_| folder.is_some()).cloned().map(Ok).collect();
                return self.report(
                    agent,
                    Report::Holdings { request_id, labels, copies, port: agent as u16 + 1 },
                    50,
                );
            }
            Order::Fetch { request_id, version, parts } => {
                let fetch = |(part, source)| {
                    let key = (version.clone(), part);
                    let holder = if self.memory(agent).contains_key(&key) {
                        agent
                    } else {
                        self.reach(agent, source)?
                    };
                    let label = self.memory(holder).get(&key)?.clone();
                    self.memory(agent).insert(key, label);
                    Some(())
                };
                (request_id, parts.into_iter().try_for_each(fetch).map(|()| Vec::new()))
            }
            Order::Load {
                request_id,
                manifest: Manifest { version, step, ranks, digest, .. },
                parts,
                ..
            } => {
                for part in parts {
                    assert!(self.trainings().drafts.contains(&(version.clone(), part)), "seed {}", self.seed);
                    let label = Label { version: version.clone(), part, step, ranks, digest };
                    self.memory(agent).insert((version.clone(), part), label);
                }
                (request_id, Some(Vec::new()))
            }
            Order::Write { request_id, version, parts, .. } => {
                let write = |part: Part| {
                    self.memory(agent).get(&(version.clone(), part))?;
                    self.trainings().drafts.insert((version.clone(), part));
                    Some(FileEntry { name: part.file_name(), part, bytes: 1, crc32: 0, has_nan: false })
                };
                (request_id, parts.into_iter().map(write).collect())
            }
            Order::Publish { request_id, manifest, .. } => {
                self.expect_whole(
                    &manifest.version,
                    manifest.files.iter().map(|file| file.part).collect(),
                    true,
                );
                let copies = &mut self.trainings().copies;
                copies.extend((!copies.contains(&manifest)).then_some(manifest));
                (request_id, Some(Vec::new()))
            }
            Order::Begin(begin) => return self.begin(agent, *begin),
            Order::Whole { version, .. } => {
                let newest = &mut self.trainings().newest_whole;
                return *newest = version.position[0].max(*newest);
            }
            Order::Chosen { .. } | Order::Wanted { .. } => return,
        };
        self.report(agent, Report::Done { request_id, result: result.ok_or("lacking".to_owned()) }, 1_500);
    }

    fn expect_whole(&mut self, version: &Version, parts: Vec<Part>, has_every_rank: bool) {
        let seed = self.seed;
        let Trainings { finished, loops, .. } = self.trainings();
        let ranks =
            loops.values().find(|it| it.begin.lineage == version.lineage).unwrap().begin.ranks as usize;
        assert_eq!(finished[version].len(), ranks, "seed {seed}: not every rank has finished {version:?}");
        let (own, shared): (Vec<Part>, Vec<Part>) =
            parts.iter().partition(|part| matches!(part, Part::Rank(_)));
        let of = shared.len() as u32;
        assert!(
            of > 0 && shared.into_iter().eq((0..of).map(|piece| Part::Shared { piece, of })),
            "seed {seed}"
        );
        assert!(own.len() == ranks || !has_every_rank, "seed {seed}: {parts:?}");
    }

    fn begin(&mut self, agent: usize, begin: Begin) {
        let (seed, rank, version) = (self.seed, begin.rank, begin.restore.as_ref().map(|it| it.0.clone()));
        let Some(serial) =
            self.workers.get(&rank).filter(|it| it.agent == agent && it.alive).map(|it| it.serial)
        else {
            return;
        };
        if let Some((version, parts)) = &begin.restore {
            let is_held = parts.iter().all(|part| self.memory(agent).contains_key(&(version.clone(), *part)));
            assert!(is_held, "seed {seed}: rank {rank} lacks a part of {version:?}");
            let has_resized = self.trainings().finished[version].len() != begin.ranks as usize;
            assert!(has_resized || parts.contains(&Part::Rank(rank)), "seed {seed}");
            self.expect_whole(version, parts.clone(), has_resized);
        }
        let Trainings { origins, loops, newest_whole, .. } = self.trainings();
        let (origin, _) = origins.entry(begin.lineage).or_insert((version.clone(), *newest_whole));
        assert_eq!(*origin, version, "seed {seed}: the ranks go on from different states");
        let step = version.map_or(0, |version| version.position[0]);
        loops.insert(serial, Loop { begin, step, pending: None, is_copying: false });
        self.soon(Happening::Turn { rank, serial });
    }

    /// The ranks do not wait for each other, which is harder on the leader than a real training.
    pub(super) fn turn(&mut self, rank: u32, serial: u64) {
        let Some(agent) =
            self.workers.get(&rank).filter(|it| it.serial == serial && it.alive).map(|it| it.agent)
        else {
            return;
        };
        let (time, is_impatient) = (self.delay(1_500), self.rng.u8(..8) == 0);
        self.at(time, Happening::Turn { rank, serial });
        let Trainings { loops, verdicts, finished, .. } = self.trainings();
        let (own, verdicts) = (loops.get_mut(&serial).unwrap(), verdicts.entry(agent).or_default());
        let may_copy = own.pending.as_ref().is_none_or(|pending| verdicts.has_decided(pending));
        own.step += u64::from(!own.is_copying && (may_copy || is_impatient));
        let (Begin { lineage, ranks, piece, pieces, mirror, .. }, step) = (own.begin.clone(), own.step);
        let version = Version { position: vec![step], lineage };
        own.is_copying = !own.is_copying && may_copy && verdicts.wanted_after(&version).is_none();
        if own.is_copying || !may_copy || verdicts.wanted_after(&version).is_some() {
            return;
        }
        own.pending = Some(version.clone());
        finished.entry(version.clone()).or_default().insert(rank);
        let places = [(agent, Part::Rank(rank)), (agent, Part::Shared { piece, of: pieces })];
        for (holder, part) in
            places.into_iter().chain(self.reach(agent, mirror).map(|it| (it, Part::Rank(rank))))
        {
            let label = Label { version: version.clone(), part, step, ranks, digest: Some(0) };
            self.memory(holder).insert((version.clone(), part), label);
        }
        let held = self.memory(agent).keys().filter(|(_, part)| *part == Part::Rank(rank)).count();
        assert!(held <= 2, "seed {}: rank {rank} has {held} versions", self.seed);
        let commit =
            Commit { rank, version, step, digest: Some(0), timings: Timings::default(), is_last: false };
        self.report(agent, Report::Committed(commit), 20);
    }
}

fn keeping_world(rng: &mut fastrand::Rng, seed: u64, jobs: &[&str], replacement: Replacement) -> World {
    let mut world = World::new(jobs[rng.usize(..jobs.len())], replacement, seed, seconds(40));
    world.trainings = Some(Trainings::default());
    world
}

/// The world checks each restore and each copy in the output folder, and that no rank runs twice.
#[test]
fn under_any_schedule_no_torn_or_mixed_state_is_restored() {
    let (mut restores, mut succeeded) = (0, 0);
    for seed in seeds(SCHEDULES) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let replacement = [Replacement::None, Replacement::PerNode, QUEUED][rng.usize(..3)];
        let (mut world, mut time) = (keeping_world(&mut rng, seed, &JOBS, replacement), seconds(0));
        for _ in 0..rng.usize(1..6) {
            time += seconds([3, 8, 35][rng.usize(..3)]).mul_f64(rng.f64());
            world.schedule(time, random_fault(&mut rng, 1.0));
        }
        succeeded += u64::from(world.run() == Some(Outcome::Succeeded));
        restores += world.trainings().origins.values().filter(|(origin, _)| origin.is_some()).count() as u64;
    }
    assert!(
        !are_usual() || (restores > SCHEDULES / 2 && succeeded > SCHEDULES / 2),
        "{restores} {succeeded}"
    );
}

#[test]
fn under_any_schedule_of_crashes_and_one_lost_node_no_whole_step_is_lost() {
    let mut restores = 0;
    for seed in seeds(SCHEDULES / 2) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut world, mut time) =
            (keeping_world(&mut rng, seed, &JOBS[..3], Replacement::PerNode), seconds(8));
        let (count, target) = (rng.usize(1..5), |rng: &mut fastrand::Rng| Target::Node(rng.u32(..3)));
        let loss = rng.usize(..count);
        for turn in 0..count {
            time += seconds([2, 20][rng.usize(..2)]).mul_f64(rng.f64());
            let fault = match rng.bool() {
                true if turn == loss => Fault::Preempt(target(&mut rng)),
                false if turn == loss => Fault::Kill { target: target(&mut rng), replaced: false },
                _ => Fault::Crash(rng.u32(..4)),
            };
            world.schedule(time, fault);
        }
        if rng.bool() {
            world.schedule(time + seconds(60), Fault::Cancel(Target::Leader, Urgency::Graceful));
        }
        let has_ended = world.run().is_some();
        let Trainings { origins, copies, newest_whole, .. } = world.trainings();
        for (origin, whole) in origins.values() {
            let step = origin.as_ref().map_or(0, |version| version.position[0]);
            assert!(step >= *whole, "seed {seed}: it went back from step {whole} to step {step}");
            restores += u64::from(step > 0);
        }
        let written = copies.iter().map(|copy| copy.step).max().unwrap_or(0);
        assert!(
            !has_ended || written >= *newest_whole,
            "seed {seed}: {written} of {newest_whole} steps are written"
        );
    }
    assert!(!are_usual() || restores > SCHEDULES / 2, "{restores}");
}
