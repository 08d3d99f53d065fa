//! What is known of a sweep at one moment.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::str::FromStr;

use jiff::Timestamp;
use runyard_backend::staging::snapshot;
use runyard_backend::{Intent, Result};
use runyard_core::Invalid;
use runyard_core::cause::exit;
use runyard_core::job::Point;
use runyard_core::state::RunState;
use runyard_record::metrics::{self, Metrics, Values};
use serde::{Serialize, Serializer};

use super::{PointRun, Sweep};
use crate::Status;

const UNSUBMITTED: &str = "unsubmitted";

/// `runyard status SWEEP --json` prints this.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SweepStatus {
    pub id: String,
    pub name: String,
    pub backend: String,
    pub state: RunState,
    /// None until every point has ended.
    pub exit_code: Option<u8>,
    pub max_parallel: Option<u32>,
    pub submitted: Timestamp,
    pub dir: PathBuf,
    pub points: Vec<PointStatus>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PointStatus {
    pub values: Point,
    /// The latest of each.
    pub metrics: Values,
    /// Some of its last metrics were lost, so those may not be its latest.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub metrics_incomplete: bool,
    /// The version of the code that it has. Points with the same version have the same code.
    pub code: Option<String>,
    /// The versions that wrote files before it was resumed with new code.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub earlier_code: Vec<String>,
    /// None if it did not fit in the queue, or its record was removed.
    #[serde(flatten, serialize_with = "run_or_unsubmitted")]
    pub run: Option<Status>,
}

fn run_or_unsubmitted<S: Serializer>(run: &Option<Status>, to: S) -> Result<S::Ok, S::Error> {
    match run {
        Some(run) => run.serialize(to),
        None => to.collect_map([("id", None), ("state", Some(UNSUBMITTED))]),
    }
}

impl PointStatus {
    pub(super) fn of(member: &PointRun, intent: Intent) -> Result<Self> {
        let logged = member.view.as_ref().map(|view| view.launched.record.metrics());
        let latest = if intent == Intent::Read { Metrics::latest } else { Metrics::latest_with_bookmark };
        let (metrics, has_gap) =
            (logged.as_ref().map(latest).transpose()?, logged.as_ref().map(Metrics::has_gap).transpose()?);
        let run = member.view.as_ref().map(Status::of);
        let code = member.view.as_ref().and_then(|view| snapshot::version(&view.launched.record));
        Ok(Self {
            values: member.values.clone(),
            metrics: metrics.unwrap_or_default(),
            metrics_incomplete: has_gap == Some(true),
            code,
            earlier_code: member
                .view
                .iter()
                .flat_map(|view| snapshot::earlier_versions(&view.launched.record))
                .collect(),
            run,
        })
    }

    /// Its versions in their order, as in `3f9a1c2+b7e04d1`.
    pub fn versions(&self) -> String {
        Vec::from_iter(self.earlier_code.iter().chain(&self.code).map(String::as_str)).join("+")
    }

    /// Its run's state, or `unsubmitted`.
    pub fn state(&self) -> String {
        self.run.as_ref().map_or(UNSUBMITTED.to_owned(), |run| run.state.to_string())
    }
}

impl Sweep {
    /// The status as last seen, with no one asked.
    pub fn last_status(&self) -> Result<SweepStatus> {
        self.summary(Intent::Read)
    }

    pub(super) fn summary(&self, intent: Intent) -> Result<SweepStatus> {
        let any = |state| self.members.iter().any(|member| member.state() == state);
        let (state, exit_code) = if any(Some(RunState::Running)) {
            (RunState::Running, None)
        } else if any(Some(RunState::Pending)) || any(None) {
            (RunState::Pending, None)
        } else if any(Some(RunState::Cancelled)) {
            (RunState::Cancelled, Some(exit::CANCELLED))
        } else if any(Some(RunState::Failed)) || any(Some(RunState::Lost)) {
            (RunState::Failed, Some(1))
        } else {
            (RunState::Succeeded, Some(0))
        };
        Ok(SweepStatus {
            id: self.id().to_owned(),
            name: self.header.name.clone(),
            backend: self.header.backend.clone(),
            state,
            exit_code,
            max_parallel: self.header.max_parallel,
            submitted: self.header.submitted,
            dir: self.record.dir().to_owned(),
            points: self
                .members
                .iter()
                .map(|member| PointStatus::of(member, intent))
                .collect::<Result<_>>()?,
        })
    }
}

/// A metric, and which end of it is best: `val_loss:min`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Goal {
    pub metric: String,
    pub highest: bool,
}

impl FromStr for Goal {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.rsplit_once(':') {
            Some((metric, end @ ("min" | "max"))) if !metric.is_empty() => {
                Ok(Self { metric: metric.to_owned(), highest: end == "max" })
            }
            _ => Err("write it as METRIC:min or METRIC:max"),
        }
    }
}

impl SweepStatus {
    /// Whether its points have not all run the same code.
    pub fn mixes_code(&self) -> bool {
        BTreeSet::from_iter(self.points.iter().flat_map(|point| point.earlier_code.iter().chain(&point.code)))
            .len()
            > 1
    }

    /// The names that any point has logged.
    pub fn metrics(&self) -> BTreeSet<&str> {
        self.points.iter().flat_map(|point| point.metrics.keys().map(String::as_str)).collect()
    }

    /// Of the points that have succeeded, the first whose latest value is best. NaN never is.
    pub fn best(&self, Goal { metric, highest }: &Goal) -> Result<&PointStatus> {
        let mut incomplete =
            self.points.iter().filter(|point| point.metrics_incomplete).flat_map(|point| &point.run);
        if let Some(Status { id, .. }) = incomplete.find(|run| run.state == RunState::Succeeded) {
            return Err(Invalid::new(format!(
                "the last metrics of {id} were lost, so the best point is not known"
            ))
            .help(format!("run it again with `runyard resume {id}`, or leave it out with `runyard rm {id}`"))
            .into());
        }
        let is_unreadable =
            |point: &&PointStatus| point.metrics.get(metric).is_some_and(|it| it == metrics::UNREADABLE);
        let mut unreadable = self.points.iter().filter(is_unreadable).flat_map(|point| &point.run);
        if let Some(Status { id, .. }) = unreadable.find(|run| run.state == RunState::Succeeded) {
            return Err(Invalid::new(format!(
                "{id} gave its last `{metric}` as no number, or in a line that is not JSON or is too long, so the best point is not known"
            ))
            .help("have the group of --metric match the number alone, or log with runyard.log() or json.dumps in lines of up to 1 MiB")
            .into());
        }
        let score = |point: &PointStatus| {
            point.run.as_ref().filter(|run| run.state == RunState::Succeeded)?;
            let value = metrics::number(point.metrics.get(metric)?).filter(|value| !value.is_nan())?;
            Some(if *highest { -value } else { value })
        };
        let scored = self.points.iter().filter_map(|point| Some((score(point)?, point)));
        let (known, id) = (self.metrics(), &self.id);
        match scored.min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, point)) => Ok(point),
            None if known.is_empty() => Err(Invalid::new(format!("no point of {id} has logged a metric"))
                .help("workers log them with runyard.log(), or as JSON lines appended to $RUNYARD_METRICS")),
            None if !known.contains(metric.as_str()) => Err(Invalid::unknown("metric", metric, known)),
            None => Err(Invalid::new(format!("no point that has succeeded has a number for `{metric}`"))
                .help(format!("see `runyard status {id}`"))),
        }
        .map_err(Into::into)
    }
}
