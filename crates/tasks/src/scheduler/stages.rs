//! Stages that wait for whole stages. That takes one count for each, and no edge for any task.

use std::ops::Range;

use super::{Notice, Scheduler, StageSpec, StageTotals, TaskEnd};
use crate::{StageId, TaskId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Readiness {
    /// With the number of stages that it still waits for.
    Waiting(usize),
    Open,
    HeldBack,
}

#[derive(Debug)]
pub(super) struct StageState {
    pub counts: StageTotals,
    readiness: Readiness,
    is_sealed: bool,
    /// Set when it has ended.
    succeeded: Option<bool>,
    /// Later stages, each with whether it needs this one to succeed.
    followers: Vec<(StageId, bool)>,
    /// Its tasks, until it opens.
    waiting: Vec<Range<u32>>,
}

impl StageState {
    pub fn add_task(&mut self, TaskId(task): TaskId) {
        self.counts.total += 1;
        match self.waiting.last_mut() {
            _ if self.readiness == Readiness::Open => {}
            Some(last) if last.end == task => last.end += 1,
            _ => self.waiting.push(task..task + 1),
        }
    }

    pub fn is_held_back(&self) -> bool {
        self.readiness == Readiness::HeldBack
    }
}

impl Scheduler {
    pub fn add_stage(&mut self, spec: &StageSpec) -> StageId {
        let stage = StageId(self.stages.len() as u32);
        self.stages.push(StageState {
            counts: StageTotals::default(),
            // One more, so that it waits until all have been counted.
            readiness: Readiness::Waiting(spec.after.len() + spec.after_any.len() + 1),
            is_sealed: false,
            succeeded: None,
            followers: Vec::new(),
            waiting: Vec::new(),
        });
        self.ready.add_stage(spec.prioritize_retry);
        for (earlier, is_strict) in [(&spec.after, true), (&spec.after_any, false)] {
            for StageId(earlier) in earlier {
                match self.stages[*earlier as usize].succeeded {
                    Some(succeeded) => self.count_dependency(stage, succeeded || !is_strict),
                    None => self.stages[*earlier as usize].followers.push((stage, is_strict)),
                }
            }
        }
        self.count_dependency(stage, true);
        stage
    }

    /// No more tasks will be added, so the stage can end.
    pub fn seal(&mut self, stage: StageId) {
        self.stages[stage.0 as usize].is_sealed = true;
        self.conclude_stage(stage);
    }

    /// Gives up a stage none of whose tasks has started. It ends without success.
    pub fn hold_back(&mut self, stage: StageId) {
        let entry = &mut self.stages[stage.0 as usize];
        entry.readiness = Readiness::HeldBack;
        for task in std::mem::take(&mut entry.waiting).into_iter().flatten().map(TaskId) {
            if self.end_of(task).is_none() {
                self.end(task, TaskEnd::HeldBack(None), None);
            }
        }
        self.conclude_stage(stage);
    }

    fn count_dependency(&mut self, stage: StageId, may_go_on: bool) {
        let entry = &mut self.stages[stage.0 as usize];
        match entry.readiness {
            Readiness::Open | Readiness::HeldBack => {}
            Readiness::Waiting(_) if !may_go_on => self.hold_back(stage),
            Readiness::Waiting(awaited @ 2..) => entry.readiness = Readiness::Waiting(awaited - 1),
            Readiness::Waiting(_) => {
                (entry.readiness, entry.waiting) = (Readiness::Open, Vec::new());
                self.ready.open(stage);
                self.notices.push_back(Notice::StageOpened(stage));
                self.conclude_stage(stage);
            }
        }
    }

    /// Ends the stage, if nothing is left of it.
    pub(super) fn conclude_stage(&mut self, stage: StageId) {
        let entry = &mut self.stages[stage.0 as usize];
        let is_complete = entry.is_held_back() || (entry.is_sealed && entry.readiness == Readiness::Open);
        if !is_complete || entry.succeeded.is_some() || entry.counts.ended() < entry.counts.total {
            return;
        }
        let succeeded = !entry.is_held_back() && entry.counts.succeeded == entry.counts.total;
        entry.succeeded = Some(succeeded);
        self.notices.push_back(Notice::StageEnded { stage, succeeded });
        for (follower, is_strict) in std::mem::take(&mut entry.followers) {
            self.count_dependency(follower, succeeded || !is_strict);
        }
    }
}
