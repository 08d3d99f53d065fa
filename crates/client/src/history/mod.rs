//! What became of a run's time, what went wrong, and how its figures moved.

mod attempt;
mod clock;
mod incidents;
mod liveness;
mod metrics;
mod phases;
mod resources;
mod steps;
mod tasks;
mod timeline;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use jiff::Timestamp;
use runyard_backend::Result;
use runyard_core::event::Event;
use runyard_core::state::RunState;
use runyard_record::{Filter, Header, OutputLine, Record};
use serde::Serialize;

pub use self::attempt::Attempt;
use self::clock::{HistoryClock, LaunchSpan};
pub use self::incidents::Incident;
use self::liveness::Liveness;
pub use self::metrics::{Axis, Curve, Metric};
pub use self::phases::{Phase, Stretch};
pub use self::resources::{Resource, Track};
pub use self::steps::AttemptSteps;
pub use self::timeline::Lane;
use crate::{Run, Status};

const OUTPUT_LINES: usize = 40;

/// `runyard report --json` prints this. Its plain numbers of seconds count from the submission, and leave out the
/// time between an end and a resume.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct History {
    #[serde(flatten)]
    pub status: Status,
    /// Each role's or stage's command. Empty if the plan cannot be read.
    pub commands: Vec<(String, String)>,
    pub seconds: f64,
    /// The time in steps that were kept, or in tasks, over the whole. None where that cannot be known.
    pub productive_share: Option<f64>,
    pub redone_steps: Option<u64>,
    pub seconds_by_phase: BTreeMap<Phase, f64>,
    pub timeline: Vec<Stretch>,
    pub nodes: Vec<Lane>,
    pub attempts: Vec<Attempt>,
    pub incidents: Vec<Incident>,
    pub metrics: Vec<Metric>,
    /// Whether there were more names than are kept.
    pub has_more_metrics: bool,
    pub resources: Vec<Resource>,
    /// For each stage, how many of its tasks had ended at what time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tasks_ended: Vec<Track>,
    pub events: Vec<Event>,
    pub output: Vec<OutputLine>,
}

impl Run {
    /// Reads the whole record, and changes nothing. The run may still be going.
    pub fn history(&self) -> Result<History> {
        let (record, mut status) = (self.record(), self.status()?);
        let plan = record.plan().inspect_err(|error| status.warnings.push(error.to_string())).ok();
        let commands = plan.as_ref().map(|plan| match &plan.tasks {
            Some(tasks) => tasks
                .stages
                .iter()
                .map(|it| (it.name.clone(), format!("{}{}", it.command, it.items)))
                .collect(),
            None => plan.roles.iter().map(|role| (role.name.clone(), role.command.to_string())).collect(),
        });

        let mut liveness = Liveness::read(record)?;
        let logged = metrics::read(record, &mut liveness)?;
        let launches = launches(record, &self.view.launched.header, &status, &liveness)?;
        let clock = HistoryClock(&launches);
        let seconds = clock.seconds(Timestamp::MAX);
        let timeline::Timeline { run, nodes, attempts, is_proven, redone_steps } =
            timeline::draw(&clock, plan.as_ref(), &liveness, status.state);
        let mut seconds_by_phase = BTreeMap::from(Phase::ALL.map(|phase| (phase, 0.0)));
        for stretch in &run {
            let sum = seconds_by_phase.entry(stretch.phase).or_default();
            *sum = ((*sum + stretch.to - stretch.from) * 1e3).round() / 1e3;
        }
        let is_known = is_proven || plan.as_ref().is_some_and(|plan| plan.tasks.is_some());
        Ok(History {
            commands: commands.unwrap_or_default(),
            seconds,
            productive_share: is_known
                .then(|| seconds_by_phase[&Phase::Productive] / seconds.max(f64::MIN_POSITIVE)),
            redone_steps,
            seconds_by_phase,
            timeline: run,
            resources: resources::read(record, &clock, &nodes)?,
            nodes,
            attempts,
            incidents: incidents::list(&clock, &status),
            has_more_metrics: logged.has_more,
            metrics: logged.into_metrics(&clock),
            output: record.last_lines(OUTPUT_LINES)?,
            tasks_ended: tasks::ended(&clock),
            events: (launches.into_iter().flat_map(|launch| launch.events))
                .filter(|event| !event.kind.is_count())
                .collect(),
            status,
        })
    }
}

/// The record has the submission of the first launch and of the last. Others begin with their first event.
fn launches(
    record: &Record,
    header: &Header,
    status: &Status,
    liveness: &Liveness,
) -> io::Result<Vec<LaunchSpan>> {
    let (journals, last) = (record.journals()?, header.launch.number);
    let number_of = |path: &std::path::Path| Record::launch_of(path).unwrap_or(last).min(last);
    let numbers: BTreeSet<u32> = journals.iter().map(|path| number_of(path)).chain([last]).collect();
    let mut launches: Vec<LaunchSpan> = Vec::new();
    for number in numbers.into_iter().rev() {
        let mut filter = Filter::default();
        filter.skipped_journals = journals.iter().filter(|path| number_of(path) != number).cloned().collect();
        let events = record.reader(filter).events()?;
        let began = match (number, events.first()) {
            _ if number == last => header.launch.submitted,
            (0, _) => header.created,
            (_, Some(first)) => first.time,
            (_, None) => continue,
        };
        let limit = launches.last().map_or(status.ended.unwrap_or_else(Timestamp::now), |next| next.began);
        // A client ends a lost run when it next looks, which may be days later.
        let has_known_end = number == last && status.state != RunState::Lost;
        let ended = if has_known_end {
            limit
        } else {
            let lease = if number == last { record.state()?.lease } else { None };
            let heard = [events.last().map(|event| event.time), lease.map(|lease| lease.renewed)];
            heard.into_iter().flatten().chain(liveness.last_before(limit)).max().unwrap_or(began).min(limit)
        };
        launches.push(LaunchSpan { began, ended: ended.max(began), has_known_end, events });
    }
    launches.reverse();
    Ok(launches)
}
