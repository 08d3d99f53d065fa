//! Finds out whether an attempt begins from nothing, and holds it until earlier checkpoints are copied if it does.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use runyard_host::processes;
use runyard_proto::control::{AgentMessage, EarlierAttempts, Start};

use super::checkpoints::{Saved, Use};
use super::copies::Copies;
use super::probe::Slot;
use super::worker::{Evidence, WorkerWatch};
use crate::folders;
use crate::hooks::hook::Node;

/// A file server that hangs does not keep workers from starting.
const LONGEST_LOOK: Duration = Duration::from_secs(4);
/// How long copies that are under way hold up what follows the workers' end.
const LAST_WAIT: Duration = Duration::from_secs(60);
const LOOK_FOR_WRITERS: Duration = Duration::from_millis(20);
/// The kernel holds a writer for only 45 s, so workers are stopped for a copy that takes longer than this.
const SHORT_COPY: Duration = Duration::from_secs(1);

enum Stage {
    Looking(Receiver<io::Result<Saved>>, Instant),
    Watching(Saved),
    Copying(Saved),
    /// The workers go on, and may yet load a checkpoint after a few steps to warm up.
    Confirming(Saved),
    Done,
}

/// The thread that has the checkpoints open. It copies them when it is told to, and ends when this is dropped.
struct Copier {
    order: Sender<()>,
    done: Receiver<()>,
}

pub(super) struct Earlier {
    pub attempt: u32,
    ranks: Range<u32>,
    stage: Stage,
    copier: Option<Copier>,
    is_copying: Arc<AtomicBool>,
    copying_since: Option<Instant>,
    /// The process groups that are stopped for a copy.
    stopped: Vec<i32>,
}

impl Earlier {
    pub fn look(node: &Node, start: &Start, attempt: u32, earlier: EarlierAttempts) -> Self {
        let ranks = start.workers.iter().map(|worker| worker.rank);
        let ranks = ranks.clone().min().unwrap_or(0)..ranks.max().map_or(0, |last| last + 1);
        let (output_dir, rank) = (PathBuf::from(&start.monitor.output_dir), ranks.start);
        let ((found, looked), (order, orders), (finished, done)) =
            (mpsc::channel(), mpsc::channel(), mpsc::channel());
        let (wake, to_leader, places) = (node.wake.clone(), node.to_leader.clone(), folders::places(start));
        let is_copying = Arc::<AtomicBool>::default();
        let flag = is_copying.clone();
        let look_and_copy = move || {
            let guard = |files| Copies::new(files, &output_dir, rank, flag);
            let mut copies = None;
            let watched = Saved::watch(&folders::roots(&places), &earlier, guard);
            let _ = found.send(watched.map(|(saved, guarded)| {
                copies = Some(guarded);
                saved
            }));
            wake.send(());
            let Some(mut copies) = copies.filter(|copies| !copies.is_empty()) else { return };
            loop {
                match orders.recv_timeout(LOOK_FOR_WRITERS) {
                    Ok(()) => break to_leader.send(preserve(&mut copies, attempt)),
                    Err(RecvTimeoutError::Timeout) => copies.let_writers_in(),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
            let _ = finished.send(());
            // To close the files would pass for a read.
            let _ = orders.recv();
        };
        // Without the thread the channel closes, and nothing is known.
        let _ = std::thread::Builder::new().name("checkpoints".into()).spawn(look_and_copy);
        let (stage, copier) =
            (Stage::Looking(looked, Instant::now() + LONGEST_LOOK), Some(Copier { order, done }));
        Self { attempt, ranks, stage, copier, is_copying, copying_since: None, stopped: Vec::new() }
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

    pub fn holds_workers(&self) -> bool {
        matches!(&self.stage, Stage::Watching(saved) | Stage::Copying(saved) if saved.needs_copies)
    }

    pub fn hold(&self, watch: &mut WorkerWatch) {
        if let Stage::Watching(saved) = &self.stage
            && saved.needs_copies
            && self.has(watch)
        {
            watch.probe.hold(&saved.left_to_probe);
        }
    }

    fn has(&self, watch: &WorkerWatch) -> bool {
        self.ranks.contains(&watch.rank) && watch.attempt == self.attempt
    }

    /// Call after each look at the workers.
    pub fn judge(&mut self, node: &Node, workers: &mut BTreeMap<u32, WorkerWatch>) {
        self.has_looked();
        let mut workers = Vec::from_iter(workers.values_mut().filter(|watch| self.has(watch)));
        let is_copied = |it: &Copier| it.done.try_recv() != Err(TryRecvError::Empty);
        self.stage = match std::mem::replace(&mut self.stage, Stage::Done) {
            Stage::Watching(saved) => self.judge_reads(saved, &mut workers),
            Stage::Copying(saved) if self.copier.as_ref().is_none_or(is_copied) => {
                confirm(saved, &mut workers)
            }
            Stage::Confirming(saved) => confirm(saved, &mut workers),
            Stage::Done => return,
            other => other,
        };
        let have_ended = !workers.is_empty() && workers.iter().all(|watch| watch.has_ended);
        if have_ended && let Some(Copier { done, .. }) = self.copier.take() {
            // The leader hears of the workers' end after this, so neither the next attempt nor the run's end cuts a copy short.
            node.log_forwarder.queue(move |_| while done.recv_timeout(LAST_WAIT).is_ok() {});
            self.stage = Stage::Done;
        }
        self.copier.take_if(|_| matches!(self.stage, Stage::Done));
        self.stop_for_a_long_copy(&workers);
        if !self.holds_workers() {
            workers.into_iter().for_each(|watch| watch.probe.release());
        }
    }

    fn stop_for_a_long_copy(&mut self, workers: &[&mut WorkerWatch]) {
        if !self.holds_workers() || !self.is_copying.load(Ordering::SeqCst) {
            self.copying_since = None;
            self.stopped.drain(..).for_each(|group| processes::signal(-group, Signal::SIGCONT));
        } else if self.copying_since.get_or_insert_with(Instant::now).elapsed() > SHORT_COPY
            && self.stopped.is_empty()
        {
            let running = workers.iter().filter(|it| it.pid > 0 && !it.probe.is(Slot::WaitsForCopies));
            self.stopped.extend(running.map(|watch| watch.pid));
            self.stopped.iter().for_each(|group| processes::signal(-group, Signal::SIGSTOP));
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
        if has_resumed || first_use == Use::Read || (has_begun && first_use == Use::Opened) {
            return Stage::Done;
        }
        if !has_begun {
            return Stage::Watching(saved);
        }
        if !saved.needs_copies {
            return confirm(saved, workers);
        }
        // A worker that only reports its steps is not held, and may have ended before the copies are made.
        if !any(|watch| watch.probe.is(Slot::HasOptimizer)) {
            give_evidence(&saved, workers);
        }
        self.copier.iter().for_each(|copier| _ = copier.order.send(()));
        Stage::Copying(saved)
    }
}

fn preserve(copies: &mut Copies, attempt: u32) -> AgentMessage {
    let begins =
        format!("attempt {attempt} trains without having read the checkpoints that were saved before it");
    match copies.preserve(attempt) {
        Ok(folder) => {
            let message = format!("{begins}, and may overwrite them; copies are in {}", folder.display());
            AgentMessage::Note { message }
        }
        Err(error) => {
            AgentMessage::Warning { message: format!("{begins}, and they could not be copied: {error}") }
        }
    }
}

fn confirm(mut saved: Saved, workers: &mut [&mut WorkerWatch]) -> Stage {
    match saved.first_use() {
        Use::Read => return Stage::Done,
        Use::Overwritten => {}
        _ if !workers.iter().any(|watch| watch.is_under_way()) => return Stage::Confirming(saved),
        Use::Opened => return Stage::Done,
        Use::None => {}
    }
    give_evidence(&saved, workers);
    Stage::Done
}

fn give_evidence(saved: &Saved, workers: &mut [&mut WorkerWatch]) {
    let unread = Evidence::Unread { has_checkpoints: saved.has_checkpoints };
    workers.iter_mut().filter(|_| !saved.has_results).for_each(|watch| watch.evidence = unread);
}
