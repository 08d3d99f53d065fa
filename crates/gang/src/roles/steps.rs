//! Keeps the account of a training's steps: how far it has come, and what each restart has cost.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use runyard_core::cause::{Cause, CauseKind, NOTHING_KEPT};
use runyard_core::event::EventKind;
use runyard_core::steps::{Fruitless, Mark, Source, StepProgress};
use runyard_proto::control::{NodeCommand, WorkerSteps};

use super::{Roles, WorkContext, WorkerState};
use crate::Now;
use crate::work::Effect;

/// Marks are this fraction of the attempt's age apart, so one that is lost costs the account no more.
const AGE_PER_MARK: u32 = 100;
const SHORTEST_GAP: Duration = Duration::from_millis(1_500);
/// Judging looks at every rank, so a large gang's reports are judged together.
const JUDGING_GAP: Duration = Duration::from_millis(100);
/// The state must fit the space that is set aside for it.
const FOLDERS_KEPT: usize = 4;
const FOLDER_BYTES: usize = 512;
const FRUITLESS_ALLOCATIONS: u32 = 3;

#[derive(Debug, Default)]
pub(super) struct Steps {
    /// The last report of each rank in its present attempt.
    pub workers: BTreeMap<u32, WorkerSteps>,
    first_starts: HashMap<usize, Timestamp>,
    /// The roles whose nodes have been told that their attempt has read a checkpoint.
    resumed: HashSet<usize>,
    pub has_news: bool,
    next_judging: Duration,
    next_mark: Duration,
    /// The latest steps are in no event yet.
    is_unmarked: bool,
    /// Stragglers that an event has named.
    pub named: Vec<u32>,
}

impl Steps {
    pub fn on_start(&mut self, role: usize, rank: u32, now: Now) {
        self.first_starts.entry(role).or_insert(now.wall);
        self.workers.remove(&rank);
        self.resumed.remove(&role);
    }

    pub fn deadline(&self) -> Option<Duration> {
        (self.has_news && !self.workers.is_empty()).then_some(self.next_judging)
    }
}

impl Roles {
    pub(super) fn on_steps(&mut self, cx: &mut WorkContext<'_>, workers: Vec<WorkerSteps>) {
        for worker in workers {
            let rank = worker.mark.rank;
            let is_current = self.workers.get(rank as usize).is_some_and(|state| *state != WorkerState::Idle)
                && cx.cache.progress().starts[rank as usize] == worker.mark.attempt + 1;
            if is_current && !self.plan.roles[self.ranks.role_of(rank)].service {
                if worker.mark.best().is_some() {
                    self.note_steps(cx, &worker);
                }
                self.steps.workers.insert(rank, worker);
                self.steps.has_news = true;
            }
        }
    }

    /// Often one rank loads the checkpoint for all, so the other nodes cannot tell by themselves.
    pub(super) fn on_resumes(&mut self, cx: &WorkContext<'_>, rank: u32, attempt: u32) {
        let is_busy = self.workers.get(rank as usize).is_some_and(|state| *state != WorkerState::Idle);
        if is_busy && cx.cache.progress().starts[rank as usize] == attempt + 1 {
            let role = self.ranks.role_of(rank);
            if self.steps.resumed.insert(role) {
                let nodes = self.ranks.places(role).iter().map(|place| place.node);
                self.effects.extend(nodes.map(|node| Effect::Command(node, NodeCommand::Resumed)));
            }
        }
    }

    fn note_steps(
        &mut self,
        cx: &mut WorkContext<'_>,
        WorkerSteps { mark, first_reported, folder, pause, .. }: &WorkerSteps,
    ) {
        let role = self.ranks.role_of(mark.rank);
        let name = self.plan.roles[role].name.clone();
        match &cx.cache.progress().steps {
            Some(steps) if steps.role == name && mark.rank > steps.latest.rank => return,
            Some(steps) if steps.role == name => {}
            // Of roles that train at once, the first stands for the run.
            Some(StepProgress { latest, .. })
                if mark.rank > latest.rank && latest.best().is_some() && self.is_running(latest.rank) =>
            {
                return;
            }
            _ => {
                let since = self.steps.first_starts.get(&role).copied().unwrap_or(cx.now.wall);
                let latest = mark.clone();
                *cx.cache.steps_mut() =
                    Some(StepProgress { role: name, since, latest, ..StepProgress::default() });
                (self.steps.next_mark, self.steps.is_unmarked) = (Duration::ZERO, true);
            }
        }
        let Some(steps) = cx.cache.steps_mut() else { return };
        // A rank that is held holds the others.
        let peers = self.steps.workers.range(self.ranks.of_role(role)).map(|(_, peer)| peer.mark.held);
        let earlier = std::mem::replace(
            &mut steps.latest,
            Mark { held: peers.fold(mark.held, f64::max), ..mark.clone() },
        );
        self.steps.is_unmarked |= earlier != steps.latest;
        steps.first_reported = steps.first_reported.or(*first_reported);
        if let Some(folder) =
            folder.as_ref().filter(|it| !steps.folders.contains(it) && it.len() <= FOLDER_BYTES)
        {
            steps.folders.insert(0, folder.clone());
            steps.folders.truncate(FOLDERS_KEPT);
        }
        if earlier.attempt != mark.attempt && earlier.rank == mark.rank {
            if steps.previous.replace(earlier).is_some() {
                // It never became known what was kept of the one before.
                steps.fruitless = Fruitless::default();
            }
            self.steps.next_mark = Duration::ZERO;
        }
        if pause.is_over || cx.now.clock >= self.steps.next_mark {
            self.mark_steps(cx);
        }
        self.compare_attempts(cx);
    }

    pub(super) fn is_running(&self, rank: u32) -> bool {
        self.workers.get(rank as usize) == Some(&WorkerState::Running)
    }

    /// Writes the latest steps down, unless they have been.
    pub(super) fn mark_steps(&mut self, cx: &mut WorkContext<'_>) {
        let Some(steps) = cx.cache.progress().steps.as_ref().filter(|_| self.steps.is_unmarked) else {
            return;
        };
        let age =
            cx.now.clock - self.launched.get(steps.latest.rank as usize).copied().unwrap_or(cx.now.clock);
        self.steps.next_mark = cx.now.clock + (age / AGE_PER_MARK).max(SHORTEST_GAP);
        self.steps.is_unmarked = false;
        self.tell(EventKind::Steps { role: steps.role.clone(), mark: steps.latest.clone() });
        cx.cache.write_now(cx.now);
    }

    /// Once there is proof of where an attempt went on from, says what was lost, and ends a run that gets nowhere.
    fn compare_attempts(&mut self, cx: &mut WorkContext<'_>) {
        let Some(steps) = cx.cache.steps_mut() else { return };
        let Some(previous) = &steps.previous else { return };
        // A program may report a step before it makes one, and the probe's numbers are the more exact.
        if previous.counted.is_some() && steps.latest.counted.is_none() {
            return;
        }
        let follows = |source| steps.latest.follows(previous, source);
        let Some(transition) = Source::ALL.into_iter().find_map(follows) else { return };
        if transition.began.is_none_or(|began| transition.kept > began) {
            steps.fruitless = Fruitless::default();
        } else if steps.timed_out == Some(previous.attempt) {
            steps.fruitless.add(previous.finds);
        }
        let or_later = steps.unheard == Some(previous.attempt);
        steps.previous = None;
        let (attempt, from, to) = (steps.latest.attempt, transition.reached, transition.kept);
        if to < from {
            self.tell(EventKind::WentBack { attempt, from, to, or_later });
        }
        let Fruitless { seeming, proven, .. } = steps.fruitless;
        if proven >= FRUITLESS_ALLOCATIONS && !self.ending {
            let message = format!(
                "{NOTHING_KEPT} {FRUITLESS_ALLOCATIONS} allocations in a row: each time, the program began again from step {to}"
            );
            let cause = Cause::new(CauseKind::Timeout, message);
            self.tell(EventKind::Failed { cause: cause.clone(), consequence: false });
            self.fail(cause);
        } else if seeming == FRUITLESS_ALLOCATIONS + 1 {
            let message = format!(
                "the program has begun again from step {to} after {seeming} allocations in a row; unless it skips work \
                 that it has finished, it can never end, and must save a checkpoint and load it when it starts"
            );
            self.tell(EventKind::warning(&message));
            cx.cache.warn(message);
        }
        cx.cache.write_now(cx.now);
    }

    pub(super) fn judge_steps(&mut self, cx: &mut WorkContext<'_>) {
        let is_due = self.running == 0 || cx.now.clock >= self.steps.next_judging;
        if !self.steps.has_news || !is_due {
            return;
        }
        (self.steps.has_news, self.steps.next_judging) = (false, cx.now.clock + JUDGING_GAP);
        if cx.cache.progress().steps.as_ref().is_some_and(|steps| !self.is_running(steps.latest.rank)) {
            self.mark_steps(cx);
        }
        self.find_stall(cx);
        self.find_stragglers(cx);
    }

    /// The workers that are training now.
    pub(super) fn training(&self) -> impl Iterator<Item = &WorkerSteps> + Clone {
        self.steps
            .workers
            .values()
            .filter(|worker| self.is_running(worker.mark.rank) && !worker.pause.is_over)
    }
}
