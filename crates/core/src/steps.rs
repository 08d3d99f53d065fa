//! A training's steps, by which runyard measures its progress.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// What a worker's steps are known from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// Its optimizer, as the probe sees it.
    Counted,
    /// The `step` in its metrics.
    Reported,
}

impl Source {
    /// The more exact comes first.
    pub const ALL: [Self; 2] = [Self::Counted, Self::Reported];
}

/// One worker's steps in one attempt, by one source's numbers.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Series {
    /// The step that it went on from. None where there is no proof of one.
    pub from: Option<u64>,
    /// When its first step began.
    pub began: Timestamp,
    /// Its latest step, and when that ended.
    pub step: u64,
    pub at: Timestamp,
    /// The usual time of a step.
    pub seconds: Option<f64>,
    /// The numbers have only grown, so they are those of one training.
    pub is_single: bool,
    /// How many parameters the optimizer has whose count they are. Zero for a count of the program's own.
    #[serde(default)]
    pub parameters: u64,
}

/// How far one worker had come at one moment.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mark {
    pub rank: u32,
    pub attempt: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counted: Option<Series>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reported: Option<Series>,
    /// For how many seconds of the attempt it, or a peer, has been suspended or in a debugger.
    pub held: f64,
    /// A digest of the files that the attempt has found as earlier ones left them, or zero for none. Only the last mark of
    /// an attempt that was watched for this has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finds: Option<u32>,
}

impl Mark {
    pub fn series(&self, source: Source) -> Option<&Series> {
        match source {
            Source::Counted => self.counted.as_ref(),
            Source::Reported => self.reported.as_ref(),
        }
    }

    /// The series whose numbers are most likely the program's own.
    pub fn best(&self) -> Option<&Series> {
        let all = || Source::ALL.into_iter().filter_map(|source| self.series(source));
        all().find(|series| series.from.is_some()).or_else(|| all().next_back())
    }

    /// Whether the numbers of `source` prove where this attempt went on from `earlier`.
    pub fn follows(&self, earlier: &Self, source: Source) -> Option<Transition> {
        let (before, after) = (earlier.series(source)?, self.series(source)?);
        let from = after.from?;
        let is_comparable =
            before.is_single && before.parameters == after.parameters && (before.from.is_some() || from > 0);
        is_comparable.then_some(Transition { began: before.from, reached: before.step, kept: from })
    }
}

/// What became of an attempt's steps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Transition {
    pub began: Option<u64>,
    pub reached: u64,
    /// Where the next attempt went on from.
    pub kept: u64,
}

/// A rank that holds the others up.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Straggler {
    pub rank: u32,
    /// By how much of its peers' time it takes longer for its part of a step.
    pub slower_by: f64,
    pub reason: Slowness,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Slowness {
    Computing,
    Data,
}

impl fmt::Display for Straggler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason = match self.reason {
            Slowness::Computing => "computing",
            Slowness::Data => "waiting for data",
        };
        let rank = self.rank;
        match self.slower_by {
            ..1.0 => {
                write!(f, "rank {rank} is {:.0}% slower than its peers, {reason}", self.slower_by * 100.0)
            }
            more => write!(f, "rank {rank} is {:.1} times slower than its peers, {reason}", more + 1.0),
        }
    }
}

/// No worker makes steps or is seen to work.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub since: Timestamp,
    /// The odd one out, if one stands out.
    pub rank: Option<u32>,
    /// Where the workers are.
    pub message: String,
}

/// Allocations in a row after which the program began again from the same step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Fruitless {
    pub seeming: u32,
    /// Those after which it also found no file that it had not found before, and so had no finished work to skip.
    pub proven: u32,
    finds: Option<u32>,
}

impl Fruitless {
    /// What an allocation has found says what the ones before it left.
    pub fn add(&mut self, finds: Option<u32>) {
        self.proven = match finds {
            Some(0) => self.seeming,
            Some(_) if finds == self.finds => self.proven + 1,
            _ => 0,
        };
        (self.seeming, self.finds) = (self.seeming + 1, finds);
    }
}

/// What the leader keeps of a run's steps. It outlasts leaders and resumes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepProgress {
    /// The role whose steps these are. Its lowest rank that makes any stands for it.
    pub role: String,
    pub latest: Mark,
    /// The end of the attempt before, until it is known what was kept of it.
    pub previous: Option<Mark>,
    /// When the role was first started. Files that are older are none of its checkpoints.
    pub since: Timestamp,
    /// The last few folders where it has saved.
    pub folders: Vec<String>,
    /// The first step in its metrics, with which an attempt that begins from nothing begins again.
    pub first_reported: Option<u64>,
    /// The last attempt that ended because its allocation did.
    pub timed_out: Option<u32>,
    /// The last attempt whose leader was lost, and with it the steps that it had not written down.
    pub unheard: Option<u32>,
    pub fruitless: Fruitless,
    pub stall: Option<Stall>,
    pub stragglers: Vec<Straggler>,
}

/// Such as `250ms` or `12.3s`.
pub fn step_time(seconds: f64) -> String {
    let time = Duration::try_from_secs_f64(seconds).unwrap_or_default();
    match time.as_millis() {
        0..10 => format!("{:.1}ms", seconds * 1e3),
        millis @ 10..1_000 => format!("{millis}ms"),
        _ => format!("{seconds:.1}s"),
    }
}
