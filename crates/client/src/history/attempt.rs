//! One start of workers, and its phases.

use std::ops::Range;

use serde::Serialize;

use super::phases::{Phase, Stretch};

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
    /// When its ranks next started, or the nodes were given up.
    #[serde(skip)]
    pub(super) replaced: Option<f64>,
    #[serde(skip)]
    pub(super) has_finished: bool,
}

impl Attempt {
    /// `end` is that of the whole timeline.
    pub fn stretches(&self, end: f64) -> [Stretch; 4] {
        let stopped = self.stopped.unwrap_or(end).max(self.started);
        let silent = self.silent.unwrap_or(stopped).clamp(self.started, stopped);
        // Nothing tells start-up from work in a program that succeeds without a word.
        let wordless = if self.has_finished { self.started } else { silent };
        let working = self.first_progress.unwrap_or(wordless).clamp(self.started, silent);
        let replaced = if self.has_finished { stopped } else { self.replaced.unwrap_or(end) };
        [
            Stretch { phase: Phase::Starting, from: self.started, to: working },
            Stretch { phase: Phase::Productive, from: working, to: silent },
            Stretch { phase: Phase::Silent, from: silent, to: stopped },
            Stretch { phase: Phase::Stopping, from: stopped, to: replaced },
        ]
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
