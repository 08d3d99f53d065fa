//! One start of workers, and its phases.

use std::ops::Range;

use serde::Serialize;

use super::phases::{Phase, Stretch, flatten};
use super::steps::AttemptSteps;

/// How long a step may take to reach the record, early in an attempt.
const UNWRITTEN_SECONDS: f64 = 3.0;

/// One start of a role's workers, or of those of them that also ended together.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Attempt {
    pub number: u32,
    pub role: String,
    pub ranks: Range<u32>,
    /// Each with its number of ranks, which an old record does not have.
    pub nodes: Vec<(String, u32)>,
    pub started: f64,
    pub first_progress: Option<f64>,
    /// When the silence began that ended it.
    pub silent: Option<f64>,
    /// When it finished or was told to stop. None while it runs.
    pub stopped: Option<f64>,
    pub ending: String,
    /// None if none were seen.
    pub steps: Option<AttemptSteps>,
    /// What its time after the first sign of progress counts as, if it made no steps.
    #[serde(skip)]
    pub(super) without_steps: Phase,
    #[serde(skip)]
    pub(super) has_hung: bool,
    /// The ranks whose last steps may have gone unrecorded, with their node or the leader.
    #[serde(skip)]
    pub(super) unheard: Range<u32>,
    /// When its ranks next started, or the nodes were given up.
    #[serde(skip)]
    pub(super) replaced: Option<f64>,
    #[serde(skip)]
    pub(super) has_finished: bool,
}

impl Attempt {
    /// They do not overlap. `end` is that of the whole timeline.
    pub fn stretches(&self, end: f64) -> Vec<Stretch> {
        let stopped = self.stopped.unwrap_or(end).max(self.started);
        let silent = self.silent.unwrap_or(stopped).clamp(self.started, stopped);
        let replaced = if self.has_finished { stopped } else { self.replaced.unwrap_or(end) };
        let mut stretches = vec![Stretch { phase: Phase::Stopping, from: stopped, to: replaced }];
        let mut add =
            |phase, from: f64, to| stretches.push(Stretch { phase, from: from.max(self.started), to });
        if let Some(steps) = &self.steps {
            add(Phase::Starting, self.started, steps.began);
            add(Phase::Productive, steps.began, steps.kept_until);
            add(Phase::Redone, steps.kept_until, steps.ended);
            steps.stalls.iter().for_each(|(from, to)| add(Phase::Stalled, *from, to.unwrap_or(stopped)));
            match self.stopped {
                Some(_) if self.has_hung => add(Phase::Stalled, steps.ended, stopped),
                Some(_) if self.silent.is_some() => add(Phase::Silent, steps.ended, stopped),
                Some(_) => add(Phase::Other, steps.ended, stopped),
                // Its latest steps are not written down yet.
                None => {
                    let unwritten = steps.ended + UNWRITTEN_SECONDS.max((stopped - self.started) / 100.0);
                    add(Phase::Productive, steps.ended, unwritten.min(stopped));
                    add(Phase::Other, unwritten, stopped);
                }
            }
            return flatten(&stretches);
        }
        // Nothing tells start-up from work in a program that succeeds without a word.
        let wordless = if self.has_finished { self.started } else { silent };
        let working = self.first_progress.unwrap_or(wordless).clamp(self.started, silent);
        let work = self.without_steps;
        add(if work == Phase::Other { work } else { Phase::Starting }, self.started, working);
        add(work, working, silent);
        add(Phase::Silent, silent, stopped);
        flatten(&stretches)
    }

    pub fn seconds_in(&self, phase: Phase, end: f64) -> f64 {
        self.stretches(end).iter().filter(|it| it.phase == phase).fold(0.0, |sum, it| sum + it.to - it.from)
    }

    pub(super) fn ranks_on(&self, node: &str) -> Option<Range<u32>> {
        let mut first = self.ranks.start;
        self.nodes.iter().find_map(|(name, count)| {
            let ranks = first..first.saturating_add(*count);
            first = ranks.end;
            (name == node).then_some(ranks)
        })
    }

    pub(super) fn part(&self, ranks: Range<u32>) -> Self {
        let mut part = Self { ranks, ..self.clone() };
        let mut first = self.ranks.start;
        part.nodes.retain_mut(|(_, count)| {
            let (is_unknown, end) = (*count == 0, first.saturating_add(*count));
            *count = end.min(part.ranks.end).saturating_sub(first.max(part.ranks.start));
            first = end;
            is_unknown || *count > 0
        });
        part
    }

    pub(super) fn stop(&mut self, at: f64, ending: &str) {
        (self.stopped, self.ending) = (Some(at), ending.to_owned());
    }
}
