//! Where a dispatcher's tasks come from: a job's stages, or an Executor's caller.

use runyard_core::cause::Cause;
use runyard_core::state::Outcome;
use runyard_core::task_counts::TaskCounts;
use runyard_tasks::protocol::{Ended, TaskAssignment};
use runyard_tasks::{Capacity, Notice, Scheduler};
use tokio::time::Instant;

use super::calls::Calls;
use super::links::RunnerLinks;
use super::stages::Stages;

pub(super) enum TaskSource {
    Stages(Box<Stages>),
    Calls(Box<Calls>),
}

impl TaskSource {
    pub fn stages(&mut self) -> Option<&mut Stages> {
        if let Self::Stages(stages) = self { Some(stages) } else { None }
    }

    pub fn calls(&mut self) -> Option<&mut Calls> {
        if let Self::Calls(calls) = self { Some(calls) } else { None }
    }

    /// Why some task fits none of the nodes so far, of which `size` is one. A call that does not fails alone.
    pub fn misfit(&mut self, scheduler: &Scheduler, size: Capacity) -> Option<Cause> {
        self.stages()?.misfit(scheduler, size)
    }

    pub fn payload(&self, assignment: &TaskAssignment) -> Vec<u8> {
        match self {
            Self::Stages(stages) => stages.payload(assignment),
            Self::Calls(calls) => calls.payload(assignment.task),
        }
    }

    pub fn on_notice(
        &mut self,
        notice: Notice,
        ended: Option<&Ended>,
        links: &RunnerLinks,
        scheduler: &mut Scheduler,
    ) {
        match self {
            Self::Stages(stages) => stages.on_notice(notice, ended, links, scheduler),
            Self::Calls(calls) => calls.on_notice(notice, ended, links),
        }
    }

    /// Passes on the ends so far, to the journal or to the caller.
    pub fn flush(&mut self) {
        match self {
            Self::Stages(stages) => stages.flush(),
            Self::Calls(calls) => calls.flush(),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Calls(calls) = self { Some(calls.give_up_at) } else { None }
    }

    pub fn outcome(&self, now: Instant, scheduler: &Scheduler) -> Option<Outcome> {
        match self {
            Self::Stages(stages) => stages.outcome(scheduler),
            Self::Calls(calls) => calls.outcome(now),
        }
    }

    pub fn task_counts(&self, scheduler: &Scheduler) -> TaskCounts {
        match self {
            Self::Stages(stages) => stages.task_counts(scheduler),
            Self::Calls(calls) => calls.task_counts(scheduler),
        }
    }
}
