//! How a run's tasks stand, in a size that does not grow with their number.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// Without those of a stage whose items have not been read yet.
    pub total: u32,
    pub waiting: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    /// Never started, because something that they depend on has failed.
    pub held_back: u32,
    /// Attempts that failed, and were followed by another.
    pub retried: u32,
}

impl Counts {
    pub fn ended(&self) -> u32 {
        self.succeeded + self.failed + self.held_back
    }

    pub fn of<'a>(stages: impl IntoIterator<Item = &'a StageCounts>) -> Self {
        stages.into_iter().fold(Self::default(), |sum, StageCounts { counts, .. }| Self {
            total: sum.total + counts.total,
            waiting: sum.waiting + counts.waiting,
            running: sum.running + counts.running,
            succeeded: sum.succeeded + counts.succeeded,
            failed: sum.failed + counts.failed,
            held_back: sum.held_back + counts.held_back,
            retried: sum.retried + counts.retried,
        })
    }
}

/// Such as `90 of 100 succeeded, 2 failed, 4 running`.
impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} succeeded", self.succeeded, self.total)?;
        let others = [
            (self.failed, "failed"),
            (self.held_back, "held back"),
            (self.running, "running"),
            (self.retried, "retried"),
        ];
        others
            .iter()
            .filter(|(count, _)| *count > 0)
            .try_for_each(|(count, what)| write!(f, ", {count} {what}"))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StageCounts {
    pub name: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// Whether its items are known, so that `total` is.
    pub counted: bool,
    /// The time that its succeeded tasks took, together.
    pub seconds: f64,
}

impl StageCounts {
    pub fn mean_seconds(&self) -> Option<f64> {
        (self.counts.succeeded > 0).then(|| self.seconds / f64::from(self.counts.succeeded))
    }
}

/// Tasks of one stage that failed with the same message.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FailureGroup {
    /// It has `{}` where the messages differ in their items.
    pub message: String,
    pub count: u32,
    /// The first few. A stage whose items could not be read stands here by its name.
    pub tasks: Vec<String>,
    /// Where the first failed, and the last lines of its stderr.
    pub node: Option<String>,
    pub stderr: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskCounts {
    #[serde(flatten)]
    pub counts: Counts,
    pub stages: Vec<StageCounts>,
    /// The largest groups, the largest first.
    pub failures: Vec<FailureGroup>,
}

impl TaskCounts {
    /// For a run that has no nodes, whatever its last leader had counted.
    pub fn at_rest(mut self) -> Self {
        for counts in self.stages.iter_mut().map(|stage| &mut stage.counts).chain([&mut self.counts]) {
            counts.waiting += std::mem::take(&mut counts.running);
        }
        self
    }
}
