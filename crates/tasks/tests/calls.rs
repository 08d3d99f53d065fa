//! A caller's lineage, the leader's exchange and scheduler, and nodes that hold values, under seeded faults.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use runyard_seeds::{are_usual, seeds};
use runyard_tasks::calls::{
    Bytes, CallEnd, CallFailure, CallInput, CallWork, CallerRequest, Exchange, FileName, Key, Lineage,
    LineageEffect, NewCall, Reply, Value,
};
use runyard_tasks::protocol::{AttemptResult, Ended, FromRunner, ToRunner};
use runyard_tasks::{Admission, Capacity, Scheduler, TaskId, TaskSpec, WHOLE};

const NODES: u32 = 3;
const NODE: Capacity = Capacity { cpus: 2 * WHOLE, gpus: 0, memory: 1 << 30, slots: 2, usual_cpus: WHOLE };
/// What a call does with the sum of its key and its inputs.
const SMALL: u8 = 0;
const LARGE: u8 = 1;
const RAISE: u8 = 2;
const FILE_BYTES: u64 = 4 << 20;

fn address(node: u32) -> SocketAddr {
    ([127, 0, 0, 1], node as u16).into()
}

fn bytes(number: u64) -> Bytes {
    Bytes(number.to_le_bytes().into())
}

fn number(bytes: &Bytes) -> u64 {
    u64::from_le_bytes(bytes.0[..].try_into().unwrap())
}

struct Leader {
    scheduler: Scheduler,
    exchange: Exchange,
    nodes: Vec<Admission<CallWork>>,
}

impl Leader {
    fn new() -> Self {
        let mut scheduler = Scheduler::new();
        (0..NODES).for_each(|node| scheduler.join(node, NODE));
        let nodes = (0..NODES).map(|_| Admission::new(NODE)).collect();
        Self { exchange: Exchange::new(&mut scheduler), scheduler, nodes }
    }

    fn advance(&mut self) -> Vec<Reply> {
        loop {
            while let Some(notice) = self.scheduler.next_notice() {
                self.exchange.on_notice(notice, None);
            }
            self.scheduler.dispatch(Duration::ZERO);
            let Some((node, orders)) = self.scheduler.next_orders() else {
                return self.exchange.take_replies();
            };
            for order in orders {
                let queue = &mut self.nodes[node as usize];
                match order {
                    ToRunner::Assign(it) => {
                        queue.push(it.task, it.need, self.exchange.work(it.task).unwrap().clone())
                    }
                    ToRunner::Recall(task) => {
                        let answer =
                            queue.recall(task).map_or(FromRunner::Kept(task), |_| FromRunner::Returned(task));
                        self.scheduler.report(Duration::ZERO, node, &answer);
                    }
                    ToRunner::Kill(_) => unreachable!("no call has a second copy"),
                }
                while self.nodes[node as usize].admit().is_some() {}
            }
        }
    }
}

struct World {
    random: fastrand::Rng,
    lineage: Lineage,
    leader: Leader,
    requests: VecDeque<Vec<CallerRequest>>,
    replies: VecDeque<Vec<Reply>>,
    files: BTreeMap<(SocketAddr, Key, u32), u64>,
    /// The caller's, and the checkpoints that are on their way to it.
    own_files: BTreeMap<Key, u64>,
    saves: VecDeque<(FileName, SocketAddr)>,
    /// What each key is worth when computed in order, or None if it fails.
    truth: Vec<Option<u64>>,
    inputs: Vec<Vec<Key>>,
    held: Vec<Key>,
    awaited: BTreeSet<Key>,
    sought: BTreeSet<Key>,
    cancelled: BTreeSet<Key>,
    runs: BTreeMap<Key, u32>,
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut lineage, requests, replies, files, truth, inputs, held, awaited, sought, cancelled, runs): (
            Lineage,
            _,
            _,
            _,
            _,
            _,
            _,
            _,
            _,
            _,
            _,
        ) = Default::default();
        lineage.connected();
        let (random, leader) = (fastrand::Rng::with_seed(seed), Leader::new());
        Self {
            random,
            lineage,
            leader,
            requests,
            replies,
            files,
            own_files: BTreeMap::new(),
            saves: VecDeque::new(),
            truth,
            inputs,
            held,
            awaited,
            sought,
            cancelled,
            runs,
        }
    }

    fn put(&mut self, key: Key, kind: u8) {
        if kind == SMALL {
            return self.lineage.put(key, bytes(key.into()));
        }
        self.own_files.insert(key, key.into());
        self.lineage.put_file(key, FILE_BYTES);
    }

    /// `state = submit(step, state, batch)`.
    fn step(&mut self) {
        let (batch, key) = (self.truth.len() as Key, self.truth.len() as Key + 1);
        self.put(batch, LARGE);
        self.truth.push(Some(batch.into()));
        let inputs = Vec::from_iter(self.held.pop().into_iter().chain([batch]));
        let sum: Option<u64> = inputs.iter().map(|input| self.truth[*input as usize]).sum();
        self.truth.push(sum.map(|sum| (sum + u64::from(key)) % 1_000_003));
        let (name, arguments) = ("step".into(), Arc::new(Bytes(vec![LARGE])));
        self.lineage
            .call(key, NewCall { name, spec: TaskSpec::default(), inputs: inputs.clone(), arguments });
        inputs.iter().for_each(|input| self.lineage.release(*input));
        self.inputs.extend([Vec::new(), inputs]);
        self.awaited.insert(key);
        self.held.push(key);
    }

    fn submit(&mut self) {
        let key = self.truth.len() as Key;
        let count = if self.held.is_empty() { 0 } else { self.random.usize(0..4) };
        let inputs: Vec<Key> = (0..count).map(|_| self.held[self.random.usize(..self.held.len())]).collect();
        let kind = if self.random.u8(..20) == 0 { RAISE } else { self.random.u8(SMALL..=LARGE) };
        let sum: Option<u64> = inputs.iter().map(|input| self.truth[*input as usize]).sum();
        if inputs.is_empty() {
            self.truth.push(Some(key.into()));
            self.put(key, kind);
        } else {
            self.truth.push(sum.filter(|_| kind != RAISE).map(|sum| (sum + u64::from(key)) % 1_000_003));
            let arguments = Arc::new(Bytes(vec![kind]));
            self.lineage.call(
                key,
                NewCall { name: "f".into(), spec: TaskSpec::default(), inputs: inputs.clone(), arguments },
            );
            self.awaited.insert(key);
        }
        self.inputs.push(inputs);
        self.held.push(key);
    }

    fn read(&mut self, value: &Value, here: Option<SocketAddr>) -> Result<u64, FileName> {
        let &Value::Large(file, holder) = value else {
            let Value::Small(bytes) = value else { unreachable!() };
            return Ok(number(bytes));
        };
        let at = |agent| self.files.get(&(agent, file.key, file.version)).copied();
        let found = here.and_then(at).or(at(holder)).ok_or(file)?;
        self.files.extend(here.map(|here| ((here, file.key, file.version), found)));
        Ok(found)
    }

    fn finish_a_task(&mut self, node: u32) {
        let queue = &mut self.leader.nodes[node as usize];
        let Some(task): Option<TaskId> = queue.running().map(|(task, ..)| task).min() else { return };
        let (_, work) = queue.release(task).unwrap();
        while queue.admit().is_some() {}
        let read = |input: &CallInput| match input {
            CallInput::Known(value) => self.read(value, Some(address(node))),
            CallInput::Of(_) => panic!("a task started before its input"),
        };
        let sum: Result<u64, _> = work.inputs.iter().map(read).sum();
        *self.runs.entry(work.file.key).or_default() += u32::from(sum.is_ok());
        let (verdict, ending) =
            match (sum.map(|sum| (sum + u64::from(work.file.key)) % 1_000_003), work.arguments.0[0]) {
                (Err(file), _) => (AttemptResult::Interrupted, CallEnd::InputLost(file, "gone".into())),
                (Ok(_), RAISE) => {
                    (AttemptResult::Failed, CallEnd::Failed(CallFailure::Other("raised".into())))
                }
                (Ok(sum), SMALL) => {
                    (AttemptResult::Succeeded, CallEnd::Returned(Value::Small(Arc::new(bytes(sum)))))
                }
                (Ok(sum), _) => {
                    self.files.insert((address(node), work.file.key, work.file.version), sum);
                    (AttemptResult::Succeeded, CallEnd::Returned(Value::Large(work.file, address(node))))
                }
            };
        let Leader { scheduler, exchange, .. } = &mut self.leader;
        let report = FromRunner::Ended(Ended { task, verdict, took: Duration::ZERO, payload: Vec::new() });
        scheduler.report(Duration::ZERO, node, &report);
        exchange.attempt_ended(task, ending, Some(address(node)), scheduler);
    }

    fn follows_a_cancel(&self, key: Key) -> bool {
        let (mut seen, mut rest) = (BTreeSet::new(), vec![key]);
        while let Some(key) = rest.pop() {
            rest.extend(self.inputs[key as usize].iter().filter(|input| seen.insert(**input)));
        }
        self.cancelled.contains(&key) || !self.cancelled.is_disjoint(&seen)
    }

    fn judge(&mut self, key: Key, result: &Result<Value, CallFailure>) -> Result<(), FileName> {
        let found = result.as_ref().ok().map(|value| self.read(value, None)).transpose()?;
        assert!(
            found == self.truth[key as usize] || (found.is_none() && self.follows_a_cancel(key)),
            "{key}: {result:?}"
        );
        Ok(())
    }

    fn broker_acts(&mut self) {
        self.requests.push_back(self.lineage.take_requests());
        while let Some(effect) = self.lineage.next_effect() {
            match effect {
                LineageEffect::Ended(key, result) => {
                    assert!(self.awaited.remove(&key), "{key} ended twice");
                    self.cancelled.extend((result == Err(CallFailure::Cancelled)).then_some(key));
                    let _ = self.judge(key, &result);
                }
                LineageEffect::Located(key, result) => match self.judge(key, &result) {
                    Ok(()) => drop(self.sought.remove(&key)),
                    Err(file) => {
                        self.lineage.lose(file, "gone");
                        self.lineage.fetch(key);
                    }
                },
                LineageEffect::Upload(file) => {
                    self.files.insert((address(0), file.key, file.version), self.own_files[&file.key]);
                    self.lineage.uploaded(file, Ok(address(0)));
                }
                LineageEffect::Discard(file, at) => {
                    let is_needed =
                        self.awaited.iter().any(|call| self.inputs[*call as usize].contains(&file.key));
                    assert!(!is_needed, "{file} is removed under a call that is under way");
                    self.files.remove(&(at, file.key, file.version));
                }
                LineageEffect::Save(file, holder) => self.saves.push_back((file, holder)),
                LineageEffect::Forget(key) => drop(self.own_files.remove(&key)),
                LineageEffect::Uncancelled(_) => {}
            }
        }
    }

    fn work_a_little(&mut self) {
        match self.random.u8(..4) {
            0 => {
                let Leader { scheduler, exchange, .. } = &mut self.leader;
                self.requests.drain(..).flatten().for_each(|request| exchange.request(request, scheduler));
            }
            1 => self.replies.drain(..).flatten().for_each(|reply| self.lineage.reply(reply)),
            _ => {
                let node = self.random.u32(..NODES);
                self.finish_a_task(node);
            }
        }
        if let Some((file, holder)) = self.saves.pop_front_if(|_| self.random.u8(..8) == 0) {
            let value = self.read(&Value::Large(file, holder), None).ok();
            self.own_files.extend(value.map(|value| (file.key, value)));
            self.lineage.saved(file, value.map(|_| FILE_BYTES));
        }
        self.replies.push_back(self.leader.advance());
        self.broker_acts();
    }

    fn use_a_future(&mut self) {
        let Some(place) =
            self.random.choice(0..self.held.len()).filter(|place| !self.sought.contains(&self.held[*place]))
        else {
            return;
        };
        match (self.random.u8(..8), self.held[place]) {
            (0, key) => self.lineage.cancel(key),
            (1 | 2, key) if !self.awaited.contains(&key) => {
                self.sought.insert(key);
                self.lineage.fetch(key);
            }
            _ => self.lineage.release(self.held.swap_remove(place)),
        }
    }

    fn break_something(&mut self) {
        let (fault, node) = (self.random.u8(..3), self.random.u32(..NODES));
        if fault == 0 {
            self.files.retain(|(at, ..), _| *at != address(node));
            self.leader.nodes[node as usize] = Admission::new(NODE);
            return self.leader.scheduler.join(node, NODE);
        }
        if fault == 1 {
            self.leader = Leader::new();
        }
        (self.requests, self.replies, self.saves) = Default::default();
        self.leader.exchange.restart(&mut self.leader.scheduler);
        self.lineage.connected();
    }

    fn play(mut self, faults: usize) -> Self {
        let breaks: Vec<u32> = (0..faults).map(|_| self.random.u32(..600)).collect();
        for step in 0..600 {
            match self.random.u8(..10) {
                _ if breaks.contains(&step) => self.break_something(),
                0 | 1 => self.submit(),
                2 => self.use_a_future(),
                _ => self.work_a_little(),
            }
        }
        for _ in 0..20_000 {
            if self.awaited.is_empty() && self.sought.is_empty() {
                break;
            }
            self.work_a_little();
        }
        assert_eq!((&self.awaited, &self.sought), (&BTreeSet::new(), &BTreeSet::new()), "these never ended");
        std::mem::take(&mut self.held).into_iter().for_each(|key| self.lineage.release(key));
        (0..500).for_each(|_| self.work_a_little());
        assert_eq!(
            (self.lineage.held(), self.leader.exchange.held()),
            (0, 0),
            "something is remembered for nobody"
        );
        self
    }
}

#[test]
fn with_no_fault_each_call_runs_at_most_once_and_no_file_is_left() {
    for seed in seeds(100) {
        let world = World::new(seed).play(0);
        assert_eq!(world.runs.values().max(), Some(&1), "seed {seed}");
        assert!(world.cancelled.iter().all(|key| !world.runs.contains_key(key)), "seed {seed}");
        assert_eq!(world.files, BTreeMap::new(), "seed {seed}");
    }
}

#[test]
fn every_call_ends_once_with_the_right_value_whatever_is_lost() {
    let repeats =
        seeds(300).map(|seed| World::new(seed).play(6).runs.values().filter(|runs| **runs > 1).count());
    assert!(repeats.sum::<usize>() > 300 || !are_usual(), "the faults cost no work, so they test nothing");
}

#[test]
fn a_chain_keeps_only_its_recent_arguments_and_survives_faults() {
    for seed in seeds(20) {
        let (mut world, mut most_files) = (World::new(seed), 0);
        for _ in 0..300 {
            world.step();
            while !world.awaited.is_empty() {
                if seed > 0 && world.random.u16(..400) == 0 {
                    world.break_something();
                }
                world.work_a_little();
            }
            most_files = most_files.max(world.own_files.len());
        }
        assert!(most_files < if seed == 0 { 20 } else { 80 }, "seed {seed}: {most_files} files");
        assert_eq!(world.play(0).own_files, BTreeMap::new(), "seed {seed}");
    }
}

#[test]
fn a_value_that_can_never_be_fetched_fails_in_the_end() {
    let mut lineage = Lineage::default();
    lineage.connected();
    lineage.put_file(0, 1);
    let failure = (0..100).find_map(|_| {
        lineage.fetch(0);
        lineage.take_requests();
        match lineage.next_effect()? {
            LineageEffect::Upload(file) => {
                lineage.uploaded(file, Ok(address(0)));
                lineage.lose(file, "no route");
                std::iter::from_fn(|| lineage.next_effect()).last().and(None)
            }
            LineageEffect::Located(_, result) => result.err(),
            other => panic!("{other:?}"),
        }
    });
    assert!(
        matches!(&failure, Some(CallFailure::Other(message)) if message.ends_with("no route")),
        "{failure:?}"
    );
}
