//! A TrainJob's status, as Kubeflow's clients read it.
//!
//! A TrainJob that is simply running has no condition. Kubeflow's SDK would not call it `Running` if it had one.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use runyard_core::cause::CauseKind;
use runyard_core::state::Outcome;
use serde::{Deserialize, Serialize};

pub const COMPLETE: &str = "Complete";
pub const FAILED: &str = "Failed";
pub const SUSPENDED: &str = "Suspended";
/// Something keeps the TrainJob from starting, and may pass. It is removed when that has.
pub const STALLED: &str = "Stalled";
/// Well within what the CRD allows.
const MESSAGE_BYTES: usize = 8_192;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TrainJobStatus {
    pub conditions: Vec<Condition>,
    pub jobs_status: Vec<JobStatus>,
}

/// Counts a replicated job's Jobs, of which it has one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobStatus {
    pub name: String,
    pub active: u8,
    pub ready: u8,
    pub succeeded: u8,
    pub failed: u8,
    pub suspended: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TrainJobPhase {
    Starting,
    Ready,
    Succeeded,
    Failed,
    /// Suspended, with pods that have yet to go.
    Draining,
    Suspended,
}

/// Why a TrainJob ends, or is stalled.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reason {
    pub name: &'static str,
    pub message: String,
}

impl Reason {
    pub const COMPLETED: &str = "AllJobsCompleted";

    pub fn new(name: &'static str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
        Self { name, message }
    }

    pub fn of(outcome: &Outcome) -> Self {
        let cause = match outcome {
            Outcome::Succeeded => return Self::new(Self::COMPLETED, "every worker succeeded"),
            Outcome::Cancelled => {
                return Self::new("Cancelled", "the run was stopped from outside, as by deleting its Job");
            }
            Outcome::Failed(cause) | Outcome::Lost(cause) => cause,
        };
        let name = match cause.kind {
            CauseKind::Exit => "WorkerFailed",
            CauseKind::Signal => "WorkerKilled",
            CauseKind::Oom => "OutOfMemory",
            CauseKind::Hang => "Hung",
            CauseKind::Timeout => "DeadlineExceeded",
            CauseKind::Preempted => "Preempted",
            CauseKind::Start => "StartFailed",
            _ => "NodeLost",
        };
        Self::new(name, cause.stderr.iter().fold(cause.to_string(), |message, line| message + "\n| " + line))
    }
}

impl TrainJobStatus {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind)
    }

    pub fn is(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }

    pub fn has_ended(&self) -> bool {
        self.is(COMPLETE) || self.is(FAILED)
    }

    /// Written before any Job is made. From then on, a run whose objects have all gone is not started again.
    pub fn is_launched(&self) -> bool {
        !self.jobs_status.is_empty() && !self.is(SUSPENDED)
    }

    /// What has just changed goes last, since `kubectl get` shows the last condition as the state.
    pub fn set(&mut self, kind: &str, is_true: bool, reason: &Reason, now: Timestamp) {
        let status = if is_true { "True" } else { "False" };
        if let Some(same) =
            self.conditions.iter_mut().find(|condition| condition.type_ == kind && condition.status == status)
        {
            (same.reason, same.message) = (reason.name.to_owned(), reason.message.clone());
            return;
        }
        self.clear(kind);
        self.conditions.push(Condition {
            type_: kind.to_owned(),
            status: status.to_owned(),
            reason: reason.name.to_owned(),
            message: reason.message.clone(),
            last_transition_time: Time(now),
            observed_generation: None,
        });
    }

    pub fn clear(&mut self, kind: &str) {
        self.conditions.retain(|condition| condition.type_ != kind);
    }

    pub fn name_jobs(&mut self, names: &[String]) {
        if self.jobs_status.is_empty() {
            self.jobs_status
                .extend(names.iter().map(|name| JobStatus { name: name.clone(), ..JobStatus::default() }));
        }
    }

    pub fn set_phases(&mut self, phase_of: impl Fn(&str) -> TrainJobPhase) {
        for job in &mut self.jobs_status {
            let is = |phases: &[TrainJobPhase]| u8::from(phases.contains(&phase_of(&job.name)));
            job.active = is(&[TrainJobPhase::Starting, TrainJobPhase::Ready, TrainJobPhase::Draining]);
            job.ready = is(&[TrainJobPhase::Ready]);
            job.succeeded = is(&[TrainJobPhase::Succeeded]);
            job.failed = is(&[TrainJobPhase::Failed]);
            job.suspended = is(&[TrainJobPhase::Draining, TrainJobPhase::Suspended]);
        }
    }
}
