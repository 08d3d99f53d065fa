//! What a run's nodes and workers are doing now.

use std::collections::HashMap;
use std::io;

use jiff::Timestamp;
use runyard_backend::Result;
use runyard_core::cause::CauseKind;
use runyard_core::event::{Event, EventKind};
use runyard_core::state::RunState;
use runyard_core::usage::{LONGEST_GAP, Total, Usage};
use runyard_record::{Filter, OutputLine, Record};
use serde::Serialize;

use crate::{Client, Run, Status};

/// A sample stands for the present until this many are overdue.
const MISSED_SAMPLES: u64 = 3;

#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Activity {
    /// None unless the run is running, and has been sampled.
    pub total: Option<Total>,
    pub nodes: Vec<NodeActivity>,
    /// The role of each range of ranks: the first rank, and the name.
    pub roles: Vec<(u32, String)>,
    pub output: Vec<OutputLine>,
}

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct NodeActivity {
    pub name: String,
    /// It has not been heard from since it was given up.
    pub lost: bool,
    /// None if there is no recent sample.
    pub usage: Option<Usage>,
}

impl Activity {
    /// Reads the record alone, with that many of the last lines of output.
    pub fn of(status: &Status, lines: usize) -> io::Result<Self> {
        let record = Record::at(&status.dir);
        let mut activity = Self::default();
        if lines > 0 {
            activity.output = record.last_lines(lines)?;
        }
        if status.state != RunState::Running {
            return Ok(activity);
        }

        let (mut names, mut gathered) = (Vec::new(), Timestamp::MIN);
        let (mut losses, mut attempts) = (HashMap::new(), Vec::new());
        for Event { time, kind } in record.reader(Filter::default()).events()? {
            match kind {
                EventKind::Gathered { nodes, .. } => (names, gathered) = (nodes, time),
                EventKind::Failed { cause, .. } if cause.kind == CauseKind::NodeLost => {
                    losses.extend(cause.node.map(|node| (node, time)));
                }
                EventKind::Started { role, first_rank, workers, attempt, .. } => {
                    attempts.push((first_rank..first_rank.saturating_add(workers), attempt));
                    if !activity.roles.iter().any(|(_, known)| *known == role) {
                        activity.roles.push((first_rank, role));
                    }
                }
                _ => {}
            }
        }
        activity.roles.sort_unstable();

        let mut samples = record.latest_usage()?;
        let newcomers =
            samples.values().filter(|usage| usage.time > gathered && !names.contains(&usage.node));
        names.extend(newcomers.map(|usage| usage.node.clone()).collect::<Vec<_>>());
        let oldest = Timestamp::now().as_second() - (LONGEST_GAP.as_secs() * MISSED_SAMPLES) as i64;
        let latest_attempt =
            |rank| attempts.iter().rfind(|(ranks, _)| ranks.contains(&rank)).map(|last| last.1);
        for name in names {
            let mut usage = samples.remove(&name);
            let heard = usage.as_ref().map_or(gathered, |usage| usage.time.max(gathered));
            let lost = losses.get(&name).is_some_and(|time| *time > heard);
            usage.take_if(|usage| lost || usage.time.as_second() < oldest);
            if let Some(usage) = &mut usage {
                usage.workers.retain(|worker| Some(worker.attempt) >= latest_attempt(worker.rank));
            }
            activity.nodes.push(NodeActivity { name, lost, usage });
        }
        let sampled = activity.nodes.iter().filter_map(|node| node.usage.as_ref());
        activity.total = sampled.clone().next().map(|_| Total::of(sampled));
        Ok(activity)
    }

    pub fn role_of(&self, rank: u32) -> Option<&str> {
        self.roles.iter().rfind(|(first, _)| *first <= rank).map(|(_, role)| role.as_str())
    }
}

impl Client {
    /// Brings a listed run's record up to date where nodes cannot write to it. No scheduler is asked about the run.
    pub fn fetch_logs_of(&self, status: &Status) -> Result<()> {
        let run = Run::open(self, Record::at(&status.dir))?;
        if run.view.is_released() || run.view.is_queued() {
            return Ok(());
        }
        run.backend()?.files().fetch_logs(&run.view.launched)
    }
}
