//! Finds out whether an attempt begins from nothing, and keeps it from destroying earlier checkpoints if it does.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use runyard_host::processes;
use runyard_proto::control::{AgentMessage, Assignment, EarlierAttempts, Guard, Start};

use super::checkpoints::{Saved, Use};
use super::copies::{Copies, Task};
use super::probe::Slot;
use super::worker::{Evidence, WorkerWatch};
use crate::folders;
use crate::hooks::hook::Node;

/// A file server that hangs does not keep workers from starting.
const LONGEST_LOOK: Duration = Duration::from_secs(4);
/// How long copies that are under way hold up what follows the workers' end.
const LAST_WAIT: Duration = Duration::from_secs(60);
const LOOK_FOR_WRITERS: Duration = Duration::from_millis(100);
const LOOK_FOR_CHANGES: Duration = Duration::from_secs(2);
/// The kernel holds a writer for only 45 s, so workers are stopped for a copy that takes longer than this.
const SHORT_COPY: Duration = Duration::from_secs(1);

enum Stage {
    Looking(Receiver<io::Result<Saved>>, Instant),
    Watching(Saved),
    Copying(Saved),
    /// The workers go on, and may yet load a checkpoint after a few steps to warm up.
    Confirming(Saved),
    /// They have loaded none, so the checkpoints are guarded to the attempt's end.
    Guarding,
    /// They have loaded one, or their steps show that they go on.
    Resumed,
    Done,
}

enum Order {
    Begin,
    Finish,
}

/// The thread that guards the checkpoints. It lets go of them when this is dropped.
struct Copier {
    orders: Sender<Order>,
    has_begun: Receiver<()>,
}

pub(super) struct Earlier {
    pub attempt: u32,
    /// The node's first.
    rank: u32,
    /// Those that have not been cleared.
    ranks: BTreeSet<u32>,
    is_first_node: bool,
    stage: Stage,
    copier: Option<Copier>,
    is_copying: Arc<AtomicBool>,
    copying_since: Option<Instant>,
    /// The processes that are stopped for a copy.
    stopped: Vec<i32>,
}

impl Earlier {
    /// `own_folders` are where this node's workers have saved.
    pub fn look(
        node: &Node,
        start: &Start,
        &Assignment { rank, attempt, .. }: &Assignment,
        earlier: EarlierAttempts,
        own_folders: Vec<PathBuf>,
    ) -> Self {
        let ranks = start.workers.iter().map(|worker| worker.rank).collect();
        let ((found, looked), (orders, ordered), (begun, has_begun)) =
            (mpsc::channel(), mpsc::channel(), mpsc::channel());
        let (wake, places, is_copying) =
            (node.wake.clone(), folders::places(start), Arc::<AtomicBool>::default());
        let is_first_node = earlier.guard == Guard::All;
        let shares_all_folders = start.shared_address.is_some_and(|address| address.is_loopback());
        let mut task = Task {
            guard: earlier.guard,
            attempt,
            rank,
            output_dir: PathBuf::from(&start.monitor.output_dir),
            has_probe: earlier.were_counted,
            common_roots: 0,
            requests: node.spawner.scratch_file(rank, attempt, &format!("requests-{}", fastrand::u32(..))),
            is_copying: is_copying.clone(),
            to_leader: node.to_leader.clone(),
        };
        let look_and_guard = move || {
            if shares_all_folders {
                task.common_roots = folders::roots(&places).len();
            }
            let roots = folders::roots(&[places, own_folders].concat());
            let mut copies = None;
            let watched = Saved::watch(&roots, &earlier, |files| Copies::new(files, task));
            let _ = found.send(watched.map(|(saved, guarded)| {
                copies = Some(guarded);
                saved
            }));
            wake.send(());
            if let Some(copies) = copies.filter(|copies| !copies.is_empty()) {
                guard(copies, &ordered, &begun);
            }
        };
        // Without the thread the channel closes, and nothing is known.
        let _ = std::thread::Builder::new().name("checkpoints".into()).spawn(look_and_guard);
        let (stage, copier) =
            (Stage::Looking(looked, Instant::now() + LONGEST_LOOK), Some(Copier { orders, has_begun }));
        let (copying_since, stopped) = Default::default();
        Self { attempt, rank, ranks, is_first_node, stage, copier, is_copying, copying_since, stopped }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Stage::Looking(_, until) = self.stage { Some(until) } else { None }
    }

    pub fn has_looked(&mut self) -> bool {
        if let Stage::Looking(receiver, until) = &mut self.stage {
            if self.is_copying.load(Ordering::SeqCst) {
                *until = Instant::now() + LONGEST_LOOK;
            }
            self.stage = match receiver.try_recv() {
                Err(TryRecvError::Empty) if Instant::now() < *until => return false,
                Ok(Ok(saved)) => Stage::Watching(saved),
                unknown => {
                    tracing::debug!(error = ?unknown.map(|looked| looked.err()), "cannot watch earlier checkpoints");
                    self.copier = None;
                    Stage::Done
                }
            };
        }
        true
    }

    /// A worker on another node has read a checkpoint.
    pub fn stand_down(&mut self) {
        (self.stage, self.copier) = (Stage::Done, None);
    }

    pub fn holds_workers(&self) -> bool {
        matches!(&self.stage, Stage::Watching(saved) | Stage::Copying(saved) if saved.needs_copies)
    }

    pub fn is_over(&self) -> bool {
        self.ranks.is_empty()
    }

    /// Workers may be waiting for a copy, or stopped for one.
    pub fn is_busy(&self) -> bool {
        self.is_copying() || !self.stopped.is_empty()
    }

    fn is_copying(&self) -> bool {
        self.copier.is_some() && self.is_copying.load(Ordering::SeqCst)
    }

    pub fn hold(&self, watch: &mut WorkerWatch) {
        if let Stage::Watching(saved) = &self.stage
            && saved.needs_copies
            && self.has(watch)
        {
            watch.probe.hold(saved.left_to_probe.as_deref());
        }
    }

    fn has(&self, watch: &WorkerWatch) -> bool {
        self.ranks.contains(&watch.rank) && watch.attempt == self.attempt
    }

    /// Call after each look at the workers.
    pub fn judge(&mut self, node: &Node, workers: &mut BTreeMap<u32, WorkerWatch>) {
        self.has_looked();
        let mut workers = Vec::from_iter(workers.values_mut().filter(|watch| self.has(watch)));
        let has_begun = |it: &Copier| it.has_begun.try_recv() != Err(TryRecvError::Empty);
        self.stage = match std::mem::replace(&mut self.stage, Stage::Done) {
            Stage::Watching(saved) | Stage::Copying(saved) | Stage::Confirming(saved)
                if workers.iter().any(|it| saved.is_resumable(it.probe.get(Slot::NewestEarlierLoaded))) =>
            {
                Stage::Resumed
            }
            Stage::Watching(saved) => self.judge_reads(saved, &mut workers),
            Stage::Copying(saved) if self.copier.as_ref().is_none_or(has_begun) => {
                self.confirm(saved, &mut workers)
            }
            Stage::Confirming(saved) => self.confirm(saved, &mut workers),
            other => other,
        };
        if matches!(self.stage, Stage::Resumed) {
            node.to_leader.send(AgentMessage::Resumes { rank: self.rank, attempt: self.attempt });
            self.stage = Stage::Done;
        }
        self.copier.take_if(|_| matches!(self.stage, Stage::Done));
        self.stop_for_a_long_copy(&workers);
        if !self.holds_workers() {
            workers.into_iter().for_each(|watch| watch.probe.release());
        }
    }

    /// A program below a shell may write its checkpoint after the worker's main process has ended.
    pub fn on_cleared(&mut self, node: &Node, ranks: &[u32]) {
        self.ranks.retain(|rank| !ranks.contains(rank));
        let Some(Copier { orders, has_begun }) = self.copier.take_if(|_| self.ranks.is_empty()) else {
            return;
        };
        if !matches!(std::mem::replace(&mut self.stage, Stage::Done), Stage::Done) {
            let _ = orders.send(Order::Finish);
        }
        drop(orders);
        // The leader hears of the workers' end after this, so neither the next attempt nor the run's end cuts a copy short.
        node.log_forwarder.queue(move |_| while has_begun.recv_timeout(LAST_WAIT).is_ok() {});
    }

    fn stop_for_a_long_copy(&mut self, workers: &[&mut WorkerWatch]) {
        if !self.is_copying() {
            self.copying_since = None;
            self.stopped.drain(..).for_each(|pid| processes::signal(pid, Signal::SIGCONT));
        } else if self.copying_since.get_or_insert_with(Instant::now).elapsed() > SHORT_COPY
            && self.stopped.is_empty()
        {
            let is_held = |it: &WorkerWatch| it.probe.is(Slot::Hold) && it.probe.is(Slot::WaitsForCopies);
            for pid in workers.iter().filter(|it| it.pid > 0 && !is_held(it)).map(|it| it.pid) {
                self.stopped
                    .extend([-pid].into_iter().chain(processes::descendants(pid).iter().map(|it| it.pid)));
            }
            self.stopped.iter().for_each(|pid| processes::signal(*pid, Signal::SIGSTOP));
        }
    }

    fn judge_reads(&self, mut saved: Saved, workers: &mut [&mut WorkerWatch]) -> Stage {
        let any = |test: fn(&WorkerWatch) -> bool| workers.iter().any(|watch| test(watch));
        let has_resumed =
            any(|watch| watch.probe.is(Slot::Base) || watch.reports_from_the_start() == Some(false));
        let has_begun = any(|watch| watch.has_begun() || watch.probe.is(Slot::WaitsForCopies));
        let first_use = saved.first_use();
        // The last reports of a worker that has ended may still be on their way.
        let has_begun = has_begun || (first_use == Use::Overwritten && any(|watch| watch.has_ended));
        if has_resumed {
            return if self.is_first_node { Stage::Resumed } else { Stage::Done };
        }
        if !has_begun {
            return Stage::Watching(saved);
        }
        if !saved.needs_copies {
            return self.confirm(saved, workers);
        }
        // A worker that only reports its steps is not held, and may have ended before the copies are made.
        if !any(|watch| watch.probe.is(Slot::HasOptimizer)) {
            self.give_evidence(&mut saved, workers);
        }
        self.copier.iter().for_each(|copier| _ = copier.orders.send(Order::Begin));
        Stage::Copying(saved)
    }

    fn confirm(&self, mut saved: Saved, workers: &mut [&mut WorkerWatch]) -> Stage {
        if workers.iter().any(|watch| watch.probe.get(Slot::Base) > 0.0) {
            return Stage::Resumed;
        }
        if saved.first_use() != Use::Overwritten && !workers.iter().any(|watch| watch.is_under_way()) {
            return Stage::Confirming(saved);
        }
        self.give_evidence(&mut saved, workers);
        Stage::Guarding
    }

    /// A read by an unknown program may have been a worker's, so it leaves no proof either way.
    fn give_evidence(&self, saved: &mut Saved, workers: &mut [&mut WorkerWatch]) {
        let unread = Evidence::Unread { has_checkpoints: saved.has_checkpoints };
        let is_evidence = self.is_first_node
            && !saved.has_results
            && matches!(saved.first_use(), Use::None | Use::Overwritten);
        workers.iter_mut().filter(|_| is_evidence).for_each(|watch| watch.evidence = unread);
    }
}

/// The files stay open until the end, since to close one would pass for a read.
fn guard(mut copies: Copies, orders: &Receiver<Order>, begun: &Sender<()>) {
    let mut looked = Instant::now();
    loop {
        match orders.recv_timeout(LOOK_FOR_WRITERS) {
            Ok(Order::Begin) => {
                copies.begin();
                let _ = begun.send(());
            }
            Ok(Order::Finish) => return copies.finish(),
            Err(RecvTimeoutError::Timeout) => copies.let_writers_in(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if looked.elapsed() > LOOK_FOR_CHANGES {
            copies.look_for_changes();
            looked = Instant::now();
        }
    }
}
