//! Seeded random jobs, under late messages, failures, lost nodes, killed leaders and resumes.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use runyard_seeds::{are_usual, seeds};
use runyard_tasks::flow::{Flow, Outline, StageInput};
use runyard_tasks::items::{self, Items, List};
use runyard_tasks::journal::{JournalEntry, JournalHistory, TaskMark};
use runyard_tasks::protocol::{AttemptResult, FromRunner, TaskAssignment, ToRunner};
use runyard_tasks::{
    Admission, Capacity, NodeId, ResourceRequest, Scheduler, StageId, StageSpec, TaskId, TaskSpec, WHOLE,
};

use crate::cluster::{GIB, ended, node, obey};

const SEEDS: u64 = 1_000;
const STEPS: u32 = 200_000;

struct Node {
    admission: Admission<TaskAssignment>,
    inbound: VecDeque<Vec<ToRunner>>,
    outbound: VecDeque<FromRunner>,
}

struct World {
    rng: Rng,
    /// Every stage has these items. Those of a list are the same numbers, as text.
    numbers: Range<u64>,
    outlines: Vec<Outline>,
    sizes: Vec<Capacity>,
    nodes: BTreeMap<NodeId, Node>,
    scheduler: Scheduler,
    flow: Flow,
    journal: Vec<JournalEntry>,
    /// How much of the journal a killed leader is sure to leave behind.
    written: usize,
    launch: u32,
    now: Duration,
    faults_left: u32,
}

fn outline(rng: &mut Rng, place: u32, numbers: &Range<u64>) -> Outline {
    let mut earlier = || (0..place).filter(|_| rng.u8(..4) == 0).map(StageId).collect::<Vec<_>>();
    let (after, after_any, after_each) = (earlier(), earlier(), earlier());
    let need = ResourceRequest {
        cpus: rng.choice([None, None, Some(0), Some(500), Some(2 * WHOLE), Some(4 * WHOLE)]).unwrap(),
        gpus: rng.choice([0, 0, 0, 300, 600, WHOLE, 2 * WHOLE]).unwrap(),
        memory: rng.choice([None, None, Some(GIB), Some(7 * GIB)]).unwrap(),
    };
    Outline {
        name: format!("s{place}"),
        source: match rng.u8(..3) {
            0 if !after_each.is_empty() => StageInput::Inherited,
            1 => StageInput::Read,
            _ => StageInput::Known(Items::Numbers(numbers.clone(), 0)),
        },
        batch: rng.choice([1, 1, 2, 5]).unwrap(),
        spec: TaskSpec {
            need,
            retries: rng.u16(..3),
            timeout: None,
            boost: rng.bool().then_some(3),
            speculate: rng.bool(),
        },
        order: StageSpec { after, after_any, prioritize_retry: rng.bool() },
        after_each,
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let numbers = 0..rng.u64(1..25);
        let outlines = (0..rng.u32(1..5)).map(|place| outline(&mut rng, place, &numbers)).collect();
        // The first node holds any task.
        let mut sizes = vec![Capacity { gpus: 2, ..node(4) }];
        sizes.extend((0..rng.u8(..4)).map(|_| Capacity {
            gpus: rng.u32(..3),
            slots: rng.u32(1..9),
            ..node(rng.u32(1..7))
        }));
        let mut scheduler = Scheduler::new();
        let flow = Flow::new(Vec::new(), JournalHistory::new(0), 0, &mut scheduler);
        let (nodes, journal, now, faults_left) = (BTreeMap::new(), Vec::new(), Duration::ZERO, rng.u32(..12));
        let mut world = Self {
            rng,
            numbers,
            outlines,
            sizes,
            nodes,
            scheduler,
            flow,
            journal,
            written: 0,
            launch: 0,
            now,
            faults_left,
        };
        world.take_the_lead();
        world
    }

    /// Tasks die with their leader, and the next has only the journal.
    fn take_the_lead(&mut self) {
        let mut history = JournalHistory::new(self.launch);
        self.journal.iter().for_each(|entry| _ = history.note(entry));
        (self.scheduler, self.nodes, self.written) = (Scheduler::new(), BTreeMap::new(), self.journal.len());
        self.flow = Flow::new(self.outlines.clone(), history, self.launch, &mut self.scheduler);
    }

    fn take_notices(&mut self) {
        loop {
            if let Some(notice) = self.scheduler.next_notice() {
                self.journal.extend(self.flow.on_notice(notice, &mut self.scheduler));
            } else if let Some(stage) = self.flow.wanted() {
                let list = List::from_bytes(
                    Items::Numbers(self.numbers.clone(), 0).bytes(self.numbers.clone()).into(),
                );
                self.flow.supply(stage, Ok(list), &mut self.scheduler);
            } else {
                return;
            }
        }
    }

    fn dispatch(&mut self) {
        self.take_notices();
        self.scheduler.dispatch(self.now);
        self.written = self.journal.len();
        while let Some((node, orders)) = self.scheduler.next_orders() {
            self.nodes.get_mut(&node).unwrap().inbound.push_back(orders);
        }
    }

    fn step(&mut self) {
        let id = self.rng.u32(..self.sizes.len() as u32);
        let (kind, is_fault) = (self.rng.u8(..10), self.faults_left > 0 && self.rng.u8(..40) == 0);
        self.faults_left -= u32::from(is_fault);
        let Some(node) = self.nodes.get_mut(&id) else {
            let (admission, (inbound, outbound)) =
                (Admission::new(self.sizes[id as usize]), Default::default());
            self.nodes.insert(id, Node { admission, inbound, outbound });
            return self.scheduler.join(id, self.sizes[id as usize]);
        };
        match kind {
            0..=6 if is_fault => {
                self.nodes.remove(&id);
                self.scheduler.lose(id);
            }
            _ if is_fault => {
                self.journal.truncate(self.rng.usize(self.written..=self.journal.len()));
                self.take_the_lead();
            }
            0..=1 => {
                let orders = node.inbound.pop_front().unwrap_or_default();
                node.outbound.extend(orders.into_iter().filter_map(|order| obey(&mut node.admission, order)));
                self.admit(id);
            }
            2..=4 => {
                let mut running: Vec<TaskId> = node.admission.running().map(|(task, ..)| task).collect();
                running.sort_unstable();
                let Some(task) = self.rng.choice(running) else { return };
                let verdict = match self.rng.u8(..30) {
                    _ if self.launch > 0 => AttemptResult::Succeeded,
                    0..=2 => AttemptResult::Failed,
                    3 => AttemptResult::OutOfMemory,
                    _ => AttemptResult::Succeeded,
                };
                node.admission.release(task);
                node.outbound.push_back(ended(task, verdict, Duration::from_micros(1 << self.rng.u8(..20))));
                self.admit(id);
            }
            5 | 6 => {
                let reports: Vec<FromRunner> =
                    node.outbound.drain(..self.rng.usize(..=node.outbound.len())).collect();
                reports.iter().for_each(|report| self.scheduler.report(self.now, id, report));
                self.take_notices();
            }
            7..=8 => self.dispatch(),
            _ => self.now += Duration::from_millis(self.rng.u64(..1_500)),
        }
    }

    fn admit(&mut self, id: NodeId) {
        while let Some((task, _, assignment)) = self.nodes.get_mut(&id).unwrap().admission.admit() {
            let stage = assignment.stage;
            self.check_dependencies(stage, task);
        }
        let node = &self.nodes[&id].admission;
        let (all, grants) = (node.capacity(), || node.running().map(|(_, grant, _)| grant));
        assert!(grants().count() <= all.slots as usize);
        assert!(grants().map(|grant| grant.cpus).sum::<u32>() <= all.cpus);
        assert!(grants().map(|grant| grant.memory).sum::<u64>() <= all.memory);
        for device in 0..8 {
            let used: u32 =
                grants().filter(|grant| grant.devices >> device & 1 == 1).map(|grant| grant.gpu_share).sum();
            assert!(used <= if device < all.gpus { WHOLE } else { 0 });
        }
        for (_, grant, TaskAssignment { need, .. }) in node.running() {
            assert!(grant.cpus >= need.cpus.unwrap_or(WHOLE) && grant.memory >= need.memory.unwrap_or(0));
            assert!(grant.gpu_share * grant.devices.count_ones() >= need.gpus);
        }
    }

    /// The task of a stage that has this item.
    fn name(&self, stage: StageId, number: u64) -> String {
        let Outline { name, batch, .. } = &self.outlines[stage.0 as usize];
        format!("{name}/{}", number - number % u64::from(*batch))
    }

    /// The ends that stand in this launch.
    fn ends(&self, entries: usize) -> impl Iterator<Item = &JournalEntry> {
        self.journal[..entries].iter().filter(|entry| match entry.state {
            TaskMark::Succeeded => true,
            TaskMark::Failed | TaskMark::HeldBack => entry.launch == self.launch,
            TaskMark::Retried | TaskMark::Enlarged => false,
        })
    }

    /// What an item waits for, each with whether it must succeed.
    fn dependencies(&self, stage: StageId, number: u64) -> Vec<(String, bool)> {
        let Outline { order, after_each, .. } = &self.outlines[stage.0 as usize];
        let whole = |stages: &[StageId], is_strict| {
            let tasks = |stage| self.numbers.clone().map(move |number| (self.name(stage, number), is_strict));
            stages.iter().copied().flat_map(tasks).collect::<Vec<_>>()
        };
        let each = after_each.iter().map(|earlier| (self.name(*earlier, number), true)).collect();
        [whole(&order.after, true), whole(&order.after_any, false), each].concat()
    }

    fn check_dependencies(&self, stage: StageId, task: TaskId) {
        let ends: HashMap<&str, TaskMark> =
            self.ends(self.written).map(|entry| (&*entry.task, entry.state)).collect();
        let uncounted = |name: &str| !self.flow.is_counted(StageId(name[1..2].parse().unwrap()));
        for item in items::split(&self.flow.items(stage, task)) {
            for (name, is_strict) in self.dependencies(stage, str::from_utf8(item).unwrap().parse().unwrap())
            {
                let end = ends.get(&*name);
                assert!(
                    end == Some(&TaskMark::Succeeded) || (!is_strict && (end.is_some() || uncounted(&name))),
                    "{name}"
                );
            }
        }
    }

    /// Returns whether all tasks succeeded.
    fn run(&mut self) -> bool {
        let outcome = (0..STEPS).find_map(|_| {
            self.step();
            self.flow.outcome()
        });
        let mut ends = HashMap::new();
        for entry in self.ends(self.journal.len()) {
            assert!(ends.insert(entry.task.clone(), entry.state).is_none(), "{} has ended twice", entry.task);
        }
        let mut names = HashSet::new();
        for stage in (0..self.outlines.len() as u32).map(StageId).filter(|stage| self.flow.is_counted(*stage))
        {
            let mut spoilt = HashSet::new();
            for number in self.numbers.clone() {
                let mut strict =
                    self.dependencies(stage, number).into_iter().filter(|(_, is_strict)| *is_strict);
                let is_spoilt = strict.any(|(name, _)| ends.get(&name) != Some(&TaskMark::Succeeded));
                spoilt.extend(is_spoilt.then(|| self.name(stage, number)));
                names.insert(self.name(stage, number));
            }
            for name in self.numbers.clone().map(|number| self.name(stage, number)) {
                assert_eq!(ends.get(&name) == Some(&TaskMark::HeldBack), spoilt.contains(&name), "{name}");
            }
        }
        assert_eq!(names, ends.into_keys().collect(), "every task has an end");
        outcome.expect("the run has not ended")
    }
}

#[test]
fn nodes_are_never_over_committed_dependencies_hold_and_every_task_ends_once() {
    let mut resumes = 0;
    for seed in seeds(SEEDS) {
        let mut world = World::new(seed);
        if !world.run() {
            (world.launch, world.faults_left, resumes) = (1, 2, resumes + 1);
            world.take_the_lead();
            assert!(world.run(), "a resume in which nothing fails finishes the rest");
        }
    }
    assert!(!are_usual() || (SEEDS / 10..SEEDS * 9 / 10).contains(&resumes), "{resumes}");
}
