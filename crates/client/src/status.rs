//! What is known of a run at one moment.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use runyard_core::cause::Cause;
use runyard_core::state::{Outcome, RunState, Wait};
use runyard_core::steps::{Stall, Straggler};
use runyard_core::task_counts::TaskCounts;
use serde::Serialize;

use crate::left_out;
use crate::refresh::RunView;

const UNASKED: &str = "it was stopped from outside, as by scancel, the deletion of its Job, or the end of a borrowed allocation or of a local client";

/// `runyard status --json` prints this.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Status {
    pub id: String,
    pub name: String,
    pub backend: String,
    pub backend_id: Option<String>,
    /// The sweep that last started it.
    pub sweep: Option<String>,
    /// The run whose worker started it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    pub state: RunState,
    /// None until the run has ended.
    pub exit_code: Option<u8>,
    /// Since the run was submitted or last resumed.
    pub restarts: u32,
    pub resumes: u32,
    /// How often the agents have given up their nodes for new ones, since then.
    pub requeues: u32,
    pub dir: PathBuf,
    pub output_dir: PathBuf,
    /// Where relative paths lead, and so where workers' files at such paths are.
    pub work_dir: Option<PathBuf>,
    /// What the workers run, as a shell line.
    pub command: Option<String>,
    /// It calls a function that the Python package has submitted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_function: bool,
    /// The git commit that the project had checked out.
    pub commit: Option<String>,
    pub cause: Option<Cause>,
    /// What to do about the cause, if it is a well-known one.
    pub advice: Option<String>,
    /// Why it is waiting or was cancelled unasked, or why its backend could not be asked.
    pub reason: Option<String>,
    pub warnings: Vec<String>,
    /// In a job of tasks, once its leader has counted them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks: Option<TaskCounts>,
    /// The latest step, and the usual time of one. None where no steps are seen.
    pub step: Option<u64>,
    pub step_seconds: Option<f64>,
    /// It is running, and no worker makes steps or is seen to work.
    pub stalled: bool,
    pub stall: Option<Stall>,
    /// The ranks that hold the others up.
    pub stragglers: Vec<Straggler>,
    /// The newest step that a restart or a resume would go on from. None where no state is kept.
    pub kept_step: Option<u64>,
    /// The step of the copy in the output folder.
    pub written_step: Option<u64>,
    /// The steps from one kept step to the next, and the share of the training's time that keeping takes.
    pub keep_every: Option<u32>,
    pub keep_cost: Option<f64>,
    pub submitted: Timestamp,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
}

fn waiting(wait: &Wait) -> String {
    format!("{} because {}", if wait.requeued { "requeued" } else { "waiting for nodes" }, wait.cause.message)
}

impl Status {
    pub(super) fn of(view: &RunView) -> Self {
        let RunView { launched, state, reason, .. } = view;
        let (header, steps) = (&launched.header, state.progress.steps.as_ref());
        let series = steps.and_then(|steps| steps.latest.best());
        let (kept, is_running) = (state.progress.kept.as_ref(), state.run_state() == RunState::Running);
        let stall = steps.and_then(|steps| steps.stall.clone()).filter(|_| is_running);
        Self {
            id: launched.record.id().to_owned(),
            name: header.name.clone(),
            backend: header.backend.clone(),
            backend_id: header.launch.backend_id.clone(),
            sweep: header.sweep.clone(),
            parent: header.parent.clone(),
            state: state.run_state(),
            exit_code: state.outcome().map(Outcome::exit_code),
            restarts: state.progress.restarts,
            resumes: state.launch,
            requeues: state.progress.requeues,
            dir: launched.record.dir().to_owned(),
            output_dir: header.output_dir.clone(),
            work_dir: header.work_dir.clone(),
            command: header.command.clone(),
            is_function: header.command.as_ref().is_some_and(|line| line.contains("runyard._callee")),
            commit: header.commit.clone(),
            cause: state.outcome().and_then(Outcome::cause).cloned(),
            advice: state.outcome().and_then(Outcome::cause).and_then(|cause| {
                left_out::advice(&launched.record, cause).or_else(|| cause.advice().map(String::from))
            }),
            reason: match state.outcome() {
                None if view.is_queued() => Some("it waits for its turn in the sweep".to_owned()),
                None => match (&state.progress.waiting, reason) {
                    (Some(wait), Some(reason)) => Some(format!("{}; {reason}", waiting(wait))),
                    (wait, reason) => wait.as_ref().map(waiting).or(reason.clone()),
                },
                Some(Outcome::Cancelled) if !state.cancel => Some(UNASKED.to_owned()),
                Some(_) => None,
            },
            warnings: state.progress.warnings.clone(),
            tasks: state.progress.tasks.clone().map(|tasks| if is_running { tasks } else { tasks.at_rest() }),
            step: series.map(|series| series.step),
            step_seconds: series.and_then(|series| series.seconds),
            stalled: stall.is_some(),
            stall,
            stragglers: steps.map(|steps| steps.stragglers.clone()).unwrap_or_default(),
            kept_step: kept.and_then(|it| if is_running { it.step } else { it.written_step }),
            written_step: kept.and_then(|kept| kept.written_step),
            keep_every: kept.map(|kept| kept.every),
            keep_cost: kept.and_then(|kept| kept.cost),
            submitted: header.launch.submitted,
            started: state.progress.started,
            ended: state.ended,
        }
    }

    /// How long it has run, or ran.
    pub fn elapsed(&self) -> Option<SignedDuration> {
        Some(self.ended.unwrap_or_else(Timestamp::now).duration_since(self.started?))
    }
}
