//! What a run's record says of the training state that it keeps.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cause::Cause;

/// Names the agent's socket for kept state.
pub const SOCKET_VARIABLE: &str = "RUNYARD_STATE_SOCKET";
/// Tells a worker's Python to add the callback to Lightning's or Transformers' trainer.
pub const TRAINERS_VARIABLE: &str = "RUNYARD_KEEP_STATE";
/// In the output folder.
pub const FOLDER: &str = "kept-state";

const SAME_FAILURES: u32 = 3;
/// Of any kind, at one step.
const FRUITLESS_FAILURES: u32 = 10;
const DEADLOCK_STEPS: f64 = 10.0;
const SHORTEST_DEADLOCK: Duration = Duration::from_secs(5);
/// While nothing is known of the pace.
const FIRST_DEADLOCK: Duration = Duration::from_secs(60);
/// How many times longer a step may stand still after each restart for it.
const TIMEOUT_FACTOR: u32 = 12;

/// Present once a worker has asked for its state. It outlasts leaders and resumes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Kept {
    /// Of roles that keep state, the first stands for the run.
    pub role: usize,
    /// The newest step that every rank has kept.
    pub step: Option<u64>,
    /// The step that the output folder would give.
    pub written_step: Option<u64>,
    /// The steps from one copy to the next.
    pub every: u32,
    /// The share of the steps' time that has gone into keeping.
    pub cost: Option<f64>,
    pub step_seconds: Option<f64>,
    /// The steps that the last worker to fail had finished.
    pub reached: u64,
    pub failures: Failures,
    /// The step at which the last deadlock was, and how many there have been at it.
    pub deadlocks: (u64, u32),
    /// The longest standstill that has ended by itself.
    pub longest_pause: Duration,
}

/// The failures since the training last got further.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failures {
    pub step: u64,
    pub kept_step: Option<u64>,
    pub count: u32,
    /// The latest error, and how often in a row it has come.
    pub error: String,
    pub alike: u32,
}

impl Kept {
    /// Counts a failure, and returns why restarts are of no more use, if so.
    pub fn note_failure(&mut self, cause: &Cause) -> Option<String> {
        let step = self.reached.max(self.step.unwrap_or(0));
        if step > self.failures.step || self.step > self.failures.kept_step {
            self.failures = Failures { step, ..Failures::default() };
        }
        self.failures.kept_step = self.step;
        let (failures, error) = (&mut self.failures, cause.gist());
        failures.alike = if failures.error == error { failures.alike + 1 } else { 1 };
        (failures.count, failures.error) = (failures.count + 1, error);
        if failures.alike >= SAME_FAILURES {
            let times = failures.alike;
            return Some(format!(
                "it has failed {times} times with this error after step {step}, so it was not restarted"
            ));
        }
        (failures.count >= FRUITLESS_FAILURES).then(|| {
            format!(
                "{} attempts in a row have not got past step {}, so it was not restarted",
                failures.count, failures.step
            )
        })
    }

    /// How long every rank may stand still after `step`.
    pub fn timeout(&self, step: u64) -> Duration {
        let repeats = if self.deadlocks.0 == step { self.deadlocks.1 } else { 0 };
        let usual = deadlock_time(self.step_seconds).saturating_mul(TIMEOUT_FACTOR.saturating_pow(repeats));
        usual.max(self.longest_pause.saturating_mul(2))
    }

    pub fn note_deadlock(&mut self, step: u64) {
        self.deadlocks = (step, if self.deadlocks.0 == step { self.deadlocks.1 + 1 } else { 1 });
    }

    /// Only the output folder's copy is left, and the count of failures begins again.
    pub fn resumed(&self) -> Self {
        let Self { role, written_step, every, step_seconds, longest_pause, .. } = *self;
        Self { role, step: written_step, written_step, every, step_seconds, longest_pause, ..Self::default() }
    }
}

/// The shortest standstill that can be a deadlock.
pub fn deadlock_time(step_seconds: Option<f64>) -> Duration {
    let steps = step_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds * DEADLOCK_STEPS).ok());
    steps.map_or(FIRST_DEADLOCK, |time| time.max(SHORTEST_DEADLOCK))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cause::CauseKind;

    #[test]
    fn restarts_stop_when_one_step_keeps_failing() {
        let mut kept = Kept::default();
        let mut fail = |reached, message: &str| {
            kept.reached = reached;
            kept.note_failure(&Cause::new(CauseKind::Exit, message)).is_some()
        };
        assert!((1..100).all(|step| !fail(step, "killed")));
        assert_eq!([fail(200, "port 1"), fail(200, "port 2"), fail(200, "port 3")], [false, false, true]);
        let verdicts = Vec::from_iter((0..10).map(|turn| fail(300, ["this", "that"][turn % 2])));
        assert_eq!(verdicts.iter().position(|stops| *stops), Some(9));
    }

    #[test]
    fn a_step_that_stalls_again_gets_much_longer() {
        let mut kept = Kept { step_seconds: Some(0.1), ..Kept::default() };
        kept.note_deadlock(7);
        assert_eq!([kept.timeout(7), kept.timeout(8)].map(|time| time.as_secs()), [60, 5]);
        kept.longest_pause = Duration::from_secs(20);
        assert_eq!(kept.timeout(8).as_secs(), 40);
    }
}
