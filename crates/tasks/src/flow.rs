//! Turns a job's stages into a scheduler's tasks, as their items become known, and leaves out what has been done.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use crate::items::{Items, List};
use crate::journal::{JournalEntry, JournalHistory, TaskMark};
use crate::protocol::AttemptResult;
use crate::{NewTask, Notice, Scheduler, StageId, StageSpec, TaskEnd, TaskId, TaskSpec};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StageInput {
    Known(Items),
    /// The driver reads them when [`Flow::wanted`] says so.
    Read,
    /// Those of the first stage in `after_each`.
    Inherited,
}

/// One stage of a job. It names earlier stages only, by their places.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outline {
    pub name: String,
    pub source: StageInput,
    /// Items for each task.
    pub batch: u32,
    pub spec: TaskSpec,
    pub order: StageSpec,
    /// Each item waits for the item with its number in these.
    pub after_each: Vec<StageId>,
}

#[derive(Debug)]
struct FlowStage {
    outline: Outline,
    is_open: bool,
    /// Set when its tasks are added. Their ids follow on from this one.
    first_task: Option<TaskId>,
    succeeded: Option<bool>,
    /// Why it has no tasks, if that is its own fault.
    problem: Option<String>,
}

impl FlowStage {
    fn items(&self) -> Option<&Items> {
        match &self.outline.source {
            StageInput::Known(items) => Some(items),
            _ => None,
        }
    }

    fn numbers(&self) -> Range<u64> {
        self.items().map_or(0..0, Items::numbers)
    }

    fn task_with(&self, number: u64) -> Option<TaskId> {
        let place = (number - self.numbers().start) / u64::from(self.outline.batch);
        Some(TaskId(self.first_task?.0 + place as u32))
    }

    fn batch_from(&self, first: u64) -> Range<u64> {
        first..self.numbers().end.min(first + u64::from(self.outline.batch))
    }

    fn awaits_tasks(&self) -> bool {
        self.first_task.is_none() && self.succeeded.is_none() && self.problem.is_none()
    }
}

/// It has the scheduler's first stages.
#[derive(Debug)]
pub struct Flow {
    stages: Vec<FlowStage>,
    history: JournalHistory,
    launch: u32,
}

impl Flow {
    /// `scheduler` must have no stage yet.
    pub fn new(
        outlines: Vec<Outline>,
        history: JournalHistory,
        launch: u32,
        scheduler: &mut Scheduler,
    ) -> Self {
        let stage = |outline: Outline| {
            scheduler.add_stage(&outline.order);
            FlowStage { outline, is_open: false, first_task: None, succeeded: None, problem: None }
        };
        let mut flow = Self { stages: outlines.into_iter().map(stage).collect(), history, launch };
        flow.expand(scheduler);
        flow
    }

    /// A stage whose items are to be read now, and given to [`Self::supply`].
    pub fn wanted(&self) -> Option<StageId> {
        let is_wanted = |stage: &FlowStage| {
            stage.outline.source == StageInput::Read
                && stage.is_open
                && stage.awaits_tasks()
                && self.followed_by(stage).all(|earlier| earlier.first_task.is_some())
        };
        self.stages.iter().position(is_wanted).map(|place| StageId(place as u32))
    }

    /// With an error, the stage fails as a whole.
    pub fn supply(&mut self, stage: StageId, items: Result<List, String>, scheduler: &mut Scheduler) {
        match items {
            Ok(list) => {
                self.stages[stage.0 as usize].outline.source =
                    StageInput::Known(Items::Listed(Arc::new(list)))
            }
            Err(problem) => self.give_up(stage, problem, scheduler),
        }
        self.expand(scheduler);
    }

    /// Give it every notice. Returns what the journal is to have of that one, but for what only the driver knows.
    pub fn on_notice(&mut self, notice: Notice, scheduler: &mut Scheduler) -> Option<JournalEntry> {
        let (task, state) = match notice {
            Notice::Ended { task, end: TaskEnd::Succeeded, .. } => (task, TaskMark::Succeeded),
            Notice::Ended { task, end: TaskEnd::Failed(_) | TaskEnd::Refused, .. } => {
                (task, TaskMark::Failed)
            }
            Notice::Ended { task, .. } => (task, TaskMark::HeldBack),
            Notice::Retrying { task, uses_retry: true, .. } => (task, TaskMark::Retried),
            Notice::Retrying { task, .. } => (task, TaskMark::Enlarged),
            Notice::StageOpened(stage) => {
                self.stages[stage.0 as usize].is_open = true;
                return None;
            }
            Notice::StageEnded { stage, succeeded } => {
                self.stages[stage.0 as usize].succeeded = Some(succeeded);
                self.expand(scheduler);
                return None;
            }
            Notice::Uncancelled(_) | Notice::SetAside(_) => return None,
        };
        let (attempts, task) = (scheduler.attempts(task), self.name(scheduler.stage_of(task), task));
        Some(JournalEntry::new(task, state, self.launch, attempts))
    }

    /// Once every stage has ended: whether all succeeded.
    pub fn outcome(&self) -> Option<bool> {
        self.stages.iter().try_fold(true, |all, stage| Some(stage.succeeded? && all))
    }

    /// Whether the stage's tasks have been added, so that their number is known.
    pub fn is_counted(&self, stage: StageId) -> bool {
        self.stages[stage.0 as usize].first_task.is_some()
    }

    /// Why a stage has failed as a whole.
    pub fn problem(&self, stage: StageId) -> Option<&str> {
        self.stages[stage.0 as usize].problem.as_deref()
    }

    /// Such as `encode/17`, by its first item's number, or `merge` for a stage with no items.
    pub fn name(&self, stage: StageId, task: TaskId) -> String {
        let (entry, numbers) = (&self.stages[stage.0 as usize], self.numbers(stage, task));
        match entry.items() {
            Some(Items::None) => entry.outline.name.clone(),
            _ => format!("{}/{}", entry.outline.name, numbers.start),
        }
    }

    /// The task's items, each ended by a NUL.
    pub fn items(&self, stage: StageId, task: TaskId) -> Cow<'_, [u8]> {
        let items = self.stages[stage.0 as usize].items();
        items.map(|items| items.bytes(self.numbers(stage, task))).unwrap_or_default()
    }

    fn numbers(&self, stage: StageId, task: TaskId) -> Range<u64> {
        let stage = &self.stages[stage.0 as usize];
        let place = stage.first_task.map_or(0, |first| task.0 - first.0);
        stage.batch_from(stage.numbers().start + u64::from(place) * u64::from(stage.outline.batch))
    }

    fn followed_by(&self, stage: &FlowStage) -> impl Iterator<Item = &FlowStage> {
        stage.outline.after_each.iter().map(|earlier| &self.stages[earlier.0 as usize])
    }

    fn expand(&mut self, scheduler: &mut Scheduler) {
        for place in 0..self.stages.len() {
            let (id, stage) = (StageId(place as u32), &self.stages[place]);
            if !stage.awaits_tasks() {
                continue;
            }
            if self.followed_by(stage).any(|earlier| earlier.first_task.is_none()) {
                if self
                    .followed_by(stage)
                    .any(|earlier| earlier.first_task.is_none() && !earlier.awaits_tasks())
                {
                    scheduler.hold_back(id);
                }
                continue;
            }
            if stage.outline.source == StageInput::Inherited {
                let items = self.followed_by(stage).next().and_then(FlowStage::items).cloned();
                self.stages[place].outline.source = StageInput::Known(items.unwrap_or(Items::None));
            }
            match self.unmatched(&self.stages[place]) {
                Some(problem) => self.give_up(id, problem, scheduler),
                None if self.stages[place].items().is_some() => self.add_tasks(id, scheduler),
                None => {}
            }
        }
    }

    fn unmatched(&self, stage: &FlowStage) -> Option<String> {
        let own = Some(stage.numbers()).filter(|numbers| !numbers.is_empty())?;
        self.followed_by(stage).find_map(|earlier| {
            let missing =
                [own.start, own.end - 1].into_iter().find(|number| !earlier.numbers().contains(number))?;
            let name = &earlier.outline.name;
            Some(format!("its item number {missing} is to wait for that of `{name}`, which has no such item"))
        })
    }

    fn give_up(&mut self, stage: StageId, problem: String, scheduler: &mut Scheduler) {
        self.stages[stage.0 as usize].problem = Some(problem);
        scheduler.hold_back(stage);
    }

    fn add_tasks(&mut self, id: StageId, scheduler: &mut Scheduler) {
        let pasts = self.history.take_stage(&self.stages[id.0 as usize].outline.name);
        self.stages[id.0 as usize].first_task = Some(scheduler.next_id());
        let (stage, mut after) = (&self.stages[id.0 as usize], Vec::new());
        for first in stage.numbers().step_by(stage.outline.batch as usize) {
            after.clear();
            for earlier in self.followed_by(stage) {
                let ends = earlier.task_with(first).zip(earlier.task_with(stage.batch_from(first).end - 1));
                after.extend(ends.into_iter().flat_map(|(first, last)| first.0..=last.0).map(TaskId));
            }
            let past = pasts.get(&first).copied().unwrap_or_default();
            let (attempts, retries_used) = (past.attempts, past.retries_used);
            let new =
                NewTask { after: &after, attempts, retries_used, ..NewTask::new(id, stage.outline.spec) };
            let task = match past.end {
                Some(TaskMark::Succeeded) => scheduler.add_ended(new, TaskEnd::Succeeded),
                Some(TaskMark::Failed) => scheduler.add_ended(new, TaskEnd::Failed(AttemptResult::Failed)),
                Some(_) => scheduler.add_ended(new, TaskEnd::HeldBack(None)),
                None => scheduler.add(new),
            };
            past.killed_with.into_iter().for_each(|had| scheduler.note_killed(task, had));
        }
        scheduler.seal(id);
    }
}
