//! Finds out whether an attempt begins from nothing, and holds it until earlier checkpoints are copied if it does.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use runyard_proto::control::{AgentMessage, EarlierAttempts, Start};

use super::checkpoints::{self, Saved, Use};
use super::probe::Slot;
use super::worker::{Evidence, WorkerWatch};
use crate::folders;
use crate::hooks::hook::Node;

/// A file server that hangs does not keep workers from starting.
const LONGEST_LOOK: Duration = Duration::from_secs(4);
/// How long copies that are under way hold up what follows the workers' end.
const LAST_WAIT: Duration = Duration::from_secs(60);

enum Stage {
    Looking(Receiver<io::Result<Saved>>, Instant),
    Watching(Saved),
    Copying(Receiver<Saved>),
    /// The workers go on, and may yet load a checkpoint after a few steps to warm up.
    Confirming(Saved),
    Done,
}

pub(super) struct Earlier {
    pub attempt: u32,
    ranks: Range<u32>,
    output_dir: PathBuf,
    stage: Stage,
}

impl Earlier {
    pub fn look(node: &Node, start: &Start, attempt: u32, earlier: EarlierAttempts) -> Self {
        let output_dir = PathBuf::from(&start.monitor.output_dir);
        let (sender, receiver) = mpsc::channel();
        let (wake, places) = (node.wake.clone(), folders::places(start));
        let scratch = node.spawner.scratch.clone();
        let look = move || {
            let _ = sender.send(Saved::watch(&folders::roots(&places), &earlier, scratch.as_deref()));
            wake.send(());
        };
        // Without the thread the channel closes, and nothing is known.
        let _ = std::thread::Builder::new().name("checkpoints".into()).spawn(look);
        let ranks = start.workers.iter().map(|worker| worker.rank);
        let ranks = ranks.clone().min().unwrap_or(0)..ranks.max().map_or(0, |last| last + 1);
        Self { attempt, ranks, output_dir, stage: Stage::Looking(receiver, Instant::now() + LONGEST_LOOK) }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Stage::Looking(_, until) = self.stage { Some(until) } else { None }
    }

    pub fn has_looked(&mut self) -> bool {
        if let Stage::Looking(receiver, until) = &self.stage {
            self.stage = match receiver.try_recv() {
                Err(TryRecvError::Empty) if Instant::now() < *until => return false,
                Ok(Ok(saved)) => Stage::Watching(saved),
                unknown => {
                    tracing::debug!(error = ?unknown.map(|looked| looked.err()), "cannot watch earlier checkpoints");
                    Stage::Done
                }
            };
        }
        true
    }

    pub fn holds_workers(&self) -> bool {
        matches!(&self.stage, Stage::Copying(_))
            || matches!(&self.stage, Stage::Watching(it) if !it.newest.is_empty())
    }

    pub fn hold(&self, watch: &mut WorkerWatch) {
        if self.holds_workers() && self.has(watch) {
            watch.probe.hold(true).unwrap_or_else(|error| tracing::debug!(%error, "cannot hold a worker"));
        }
    }

    fn has(&self, watch: &WorkerWatch) -> bool {
        self.ranks.contains(&watch.rank) && watch.attempt == self.attempt
    }

    /// Call after each look at the workers.
    pub fn judge(&mut self, node: &Node, workers: &mut BTreeMap<u32, WorkerWatch>) {
        self.has_looked();
        let mut workers = Vec::from_iter(workers.values_mut().filter(|watch| self.has(watch)));
        self.stage = match std::mem::replace(&mut self.stage, Stage::Done) {
            Stage::Watching(saved) => self.judge_reads(node, saved, &mut workers),
            Stage::Copying(done) => match done.try_recv() {
                Ok(saved) => confirm(saved, &mut workers),
                Err(TryRecvError::Empty) => Stage::Copying(done),
                Err(TryRecvError::Disconnected) => Stage::Done,
            },
            Stage::Confirming(saved) => confirm(saved, &mut workers),
            Stage::Done => return,
            other => other,
        };
        if workers.iter().all(|watch| watch.has_ended)
            && let Stage::Copying(done) = &mut self.stage
        {
            // The leader hears of the workers' end after this, so neither the next attempt nor the run's end cuts it short.
            let done = std::mem::replace(done, mpsc::channel().1);
            node.log_forwarder.queue(move |_| drop(done.recv_timeout(LAST_WAIT)));
        }
        if !self.holds_workers() {
            for watch in workers {
                watch
                    .probe
                    .hold(false)
                    .unwrap_or_else(|error| tracing::debug!(%error, "cannot let a worker go on"));
            }
        }
    }

    fn judge_reads(&self, node: &Node, mut saved: Saved, workers: &mut [&mut WorkerWatch]) -> Stage {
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
        if saved.newest.is_empty() {
            return confirm(saved, workers);
        }
        // A worker that only reports its steps is not held, and may have ended before the copies are made.
        if !any(|watch| watch.probe.is(Slot::HasOptimizer)) {
            give_evidence(&saved, workers);
        }
        let (sender, done) = mpsc::channel();
        let (to_leader, output_dir, attempt) =
            (node.to_leader.clone(), self.output_dir.clone(), self.attempt);
        let copy = move || {
            let begins = format!(
                "attempt {attempt} trains without having read the checkpoints that were saved before it"
            );
            match checkpoints::preserve(&saved.newest, &output_dir, attempt) {
                Ok(None) => {}
                Ok(Some(folder)) => {
                    let message =
                        format!("{begins}, and may overwrite them; copies are in {}", folder.display());
                    to_leader.send(AgentMessage::Note { message });
                }
                Err(error) => {
                    let message = format!("{begins}, and they could not be copied: {error}");
                    to_leader.send(AgentMessage::Warning { message });
                }
            }
            saved.forget_reads();
            let _ = sender.send(saved);
        };
        let _ = std::thread::Builder::new().name("checkpoints".into()).spawn(copy);
        Stage::Copying(done)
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
    let unread = Evidence::Unread { has_checkpoints: !saved.newest.is_empty() };
    workers.iter_mut().filter(|_| !saved.has_results).for_each(|watch| watch.evidence = unread);
}
