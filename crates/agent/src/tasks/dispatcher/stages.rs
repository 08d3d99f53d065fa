//! A job's stages as the source of tasks: their lists of items, their journal and their counts.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::event::EventKind;
use runyard_core::job::Resources;
use runyard_core::plan::{ItemSource, StagePlan};
use runyard_core::state::Outcome;
use runyard_core::task_counts::{Counts, FailureGroup, TaskCounts};
use runyard_core::units::{Amount, Memory};
use runyard_core::{Plan, items};
use runyard_record::{KeptList, with_path};
use runyard_tasks::flow::{Flow, Outline, StageInput};
use runyard_tasks::items::{Items, List};
use runyard_tasks::journal::{self, JournalEntry, JournalHistory, JournalWriter, TaskMark};
use runyard_tasks::protocol::{Ended, TaskAssignment};
use runyard_tasks::running_list::{self, RunningList};
use runyard_tasks::{Capacity, NodeId, Notice, Scheduler, StageId, StageSpec, TaskSpec, WHOLE};

use super::failures::Failures;
use super::links::RunnerLinks;
use super::mailbox::{DispatcherMessage, LeaderHandle, Mailbox};
use crate::tasks::{FailurePayload, need_of, stage_counts};

/// What the scheduler does not count.
#[derive(Default)]
struct Totals {
    /// Retries and seconds, for each stage.
    stages: Vec<(u32, f64)>,
    failures: Failures,
}

impl Totals {
    fn add(&mut self, stage: usize, entry: &JournalEntry, stderr: &[String]) {
        match entry.state {
            TaskMark::Succeeded => self.stages[stage].1 += f64::from(entry.seconds.unwrap_or(0.0)),
            TaskMark::Retried | TaskMark::Enlarged => self.stages[stage].0 += 1,
            TaskMark::Failed => self.failures.add(entry, stderr),
            TaskMark::HeldBack => {}
        }
    }
}

pub(super) struct Stages {
    plans: Vec<StagePlan>,
    flow: Flow,
    work_dir: PathBuf,
    dir: Option<PathBuf>,
    journal: Option<JournalWriter>,
    running: Option<RunningList>,
    totals: Totals,
    /// Stages may have opened since the last look for lists to read.
    may_want_a_list: bool,
    is_reading: bool,
    leader: LeaderHandle,
}

fn outline(stage: &StagePlan) -> Outline {
    let ids = |places: &[u32]| places.iter().copied().map(StageId).collect();
    Outline {
        name: stage.name.clone(),
        source: match stage.items {
            ItemSource::None => StageInput::Known(Items::None),
            ItemSource::Range(range) => {
                StageInput::Known(Items::Numbers(range.first..range.last + 1, range.digits))
            }
            ItemSource::Lines(_) | ItemSource::Glob(_) => StageInput::Read,
            ItemSource::Inherited => StageInput::Inherited,
        },
        batch: stage.batch.into(),
        spec: TaskSpec {
            need: need_of(stage),
            retries: stage.retries,
            timeout: stage.timeout.map(|timeout| timeout.0),
            boost: stage.boost,
            speculate: stage.speculate,
        },
        order: StageSpec {
            after: ids(&stage.after),
            after_any: ids(&stage.after_any),
            prioritize_retry: stage.prioritize_retry,
        },
        after_each: ids(&stage.after_each),
    }
}

impl Stages {
    /// Replays the journal in `dir`.
    pub fn open(
        plan: &Plan,
        launch: u32,
        dir: Option<PathBuf>,
        leader: &LeaderHandle,
        scheduler: &mut Scheduler,
    ) -> io::Result<Self> {
        let plans = plan.tasks.as_ref().map(|tasks| tasks.stages.clone()).unwrap_or_default();
        let (mut history, mut totals) = (
            JournalHistory::new(launch),
            Totals { stages: vec![(0, 0.0); plans.len()], ..Totals::default() },
        );
        let replay = |entry: JournalEntry| {
            let stage = plans.iter().position(|stage| entry.task.split('/').next() == Some(&stage.name));
            stage
                .filter(|_| history.note(&entry))
                .into_iter()
                .for_each(|stage| totals.add(stage, &entry, &[]));
        };
        match &dir {
            Some(dir) => {
                let made = fs::DirBuilder::new().recursive(true).mode(0o755).create(dir);
                made.and_then(|()| journal::read(dir, replay)).map_err(with_path(dir))?;
                running_list::read(dir).iter().for_each(|(task, memory)| history.note_killed(task, *memory));
            }
            None if leader.epoch > 1 => leader.warn(
                "the run has no journal, since its nodes share no folder, so all its tasks start again",
            ),
            None => {}
        }
        // A journal that cannot be written stops no task.
        let (to_leader, warned) = (leader.clone(), std::sync::Once::new());
        let warn = move |error: &io::Error| {
            let message = format!(
                "the tasks' journal cannot be written ({error}); until it can, a resume would repeat more"
            );
            warned.call_once(|| to_leader.warn(message));
        };
        Ok(Self {
            flow: Flow::new(plans.iter().map(outline).collect(), history, launch, scheduler),
            work_dir: std::path::absolute(&plan.placement.work_dir)?,
            journal: dir.as_deref().map(|dir| JournalWriter::new(dir, leader.epoch, warn)).transpose()?,
            running: dir.as_deref().map(RunningList::new),
            may_want_a_list: true,
            is_reading: false,
            leader: leader.clone(),
            plans,
            dir,
            totals,
        })
    }

    /// Why a stage's tasks fit none of the nodes so far, of which `size` is one.
    pub fn misfit(&self, scheduler: &Scheduler, size: Capacity) -> Option<Cause> {
        let stage = self.plans.iter().find(|stage| !scheduler.could_hold(need_of(stage)))?;
        let mut node = Resources::default();
        (node.cpus, node.gpus) =
            (Some(Amount::of_thousandths(size.cpus)), Some(Amount::of_thousandths(size.gpus * WHOLE)));
        node.memory = Some(Memory(size.memory >> 20 << 20));
        let (key, reason) = stage.misfit(&node)?;
        let message = format!("{reason}; ask for less for a task, or for nodes with more --{key}");
        Some(Cause::new(CauseKind::Start, message).exit_code(exit::BAD_INPUT))
    }

    /// Has the next list read on another thread, since a pattern may take minutes on a shared folder.
    pub fn read_wanted(&mut self, mailbox: &Mailbox) {
        if self.is_reading || !std::mem::take(&mut self.may_want_a_list) {
            return;
        }
        let Some(id) = self.flow.wanted() else { return };
        let (stage, mailbox) = (self.plans[id.0 as usize].clone(), mailbox.clone());
        let (dir, work_dir) = (self.dir.clone(), self.work_dir.clone());
        self.is_reading = true;
        tokio::task::spawn_blocking(move || {
            drop(mailbox.send(DispatcherMessage::Listed(id, list(&stage, dir.as_deref(), &work_dir))))
        });
    }

    pub fn supply(&mut self, stage: StageId, list: Result<Vec<u8>, String>, scheduler: &mut Scheduler) {
        if list.as_ref().is_ok_and(Vec::is_empty) {
            self.leader
                .event(EventKind::warning(format!("`{}` has no items", self.plans[stage.0 as usize].name)));
        }
        (self.is_reading, self.may_want_a_list) = (false, true);
        self.flow.supply(stage, list.map(List::from_bytes), scheduler);
    }

    /// The task's name and then its items, each ended by a NUL.
    pub fn payload(&self, &TaskAssignment { stage, task, .. }: &TaskAssignment) -> Vec<u8> {
        [self.flow.name(stage, task).as_bytes(), b"\0", &self.flow.items(stage, task)].concat()
    }

    pub fn on_notice(
        &mut self,
        notice: Notice,
        ended: Option<&Ended>,
        links: &RunnerLinks,
        scheduler: &mut Scheduler,
    ) {
        let entry = self.flow.on_notice(notice, scheduler);
        let (task, node, mut entry) = match (notice, entry) {
            (Notice::Ended { task, node, .. }, Some(entry)) => (task, node, entry),
            (Notice::Retrying { task, node, .. }, Some(entry)) => (task, Some(node), entry),
            _ => return self.may_want_a_list = true,
        };
        let mut stderr = Vec::new();
        if let Some((node, ended)) = node.zip(ended) {
            (entry.node, entry.seconds) =
                (Some(links.name(node).to_owned()), Some(ended.took.as_micros() as f32 / 1e6));
            if let Some(Ok(trouble)) =
                (!ended.payload.is_empty()).then(|| serde_json::from_slice::<FailurePayload>(&ended.payload))
            {
                (entry.message, entry.pattern, stderr) =
                    (Some(trouble.message), trouble.pattern, trouble.stderr);
            }
        }
        self.totals.add(scheduler.stage_of(task).0 as usize, &entry, &stderr);
        self.journal.iter_mut().for_each(|journal| journal.push(&entry));
    }

    pub fn flush(&mut self) {
        self.journal.iter_mut().for_each(JournalWriter::flush);
    }

    /// `node` is the leader's own.
    pub fn list_running(&mut self, node: NodeId, scheduler: &Scheduler) {
        let name = |task| self.flow.name(scheduler.stage_of(task), task);
        if let Some(Err(error)) =
            self.running.as_mut().map(|list| list.update(scheduler.running_on(node), name))
        {
            tracing::debug!(%error, "cannot list the running tasks");
        }
    }

    /// Once every stage has ended.
    pub fn outcome(&self, scheduler: &Scheduler) -> Option<Outcome> {
        if self.flow.outcome()? {
            return Some(Outcome::Succeeded);
        }
        let Counts { total, failed, held_back, .. } = self.task_counts(scheduler).counts;
        let mut parts: Vec<String> = self.problems().map(|group| group.message).collect();
        parts.extend((failed > 0).then(|| format!("{failed} of {total} task(s) failed")));
        parts.extend((held_back > 0).then(|| format!("{held_back} task(s) were held back")));
        Some(Outcome::Failed(Cause::new(CauseKind::Exit, parts.join("; ")).exit_code(exit::TASKS_FAILED)))
    }

    fn problems(&self) -> impl Iterator<Item = FailureGroup> {
        (0..).zip(&self.plans).filter_map(|(id, stage)| {
            let message = format!("`{}` has no tasks: {}", stage.name, self.flow.problem(StageId(id))?);
            Some(FailureGroup { message, tasks: vec![stage.name.clone()], ..FailureGroup::default() })
        })
    }

    pub fn task_counts(&self, scheduler: &Scheduler) -> TaskCounts {
        let stages = (0..).map(StageId).zip(&self.plans).map(|(id, stage)| {
            let totals = self.totals.stages[id.0 as usize];
            stage_counts(&stage.name, scheduler.counts(id), totals, self.flow.is_counted(id))
        });
        let stages = Vec::from_iter(stages);
        let failures = self.problems().chain(self.totals.failures.largest()).collect();
        TaskCounts { counts: Counts::of(&stages), stages, failures }
    }
}

fn list(stage: &StagePlan, dir: Option<&Path>, work_dir: &Path) -> Result<Vec<u8>, String> {
    let read = || items::read(stage, work_dir).map_err(|invalid| invalid.message);
    dir.map_or_else(read, |dir| KeptList::new(dir, stage).or_read(read))
}
