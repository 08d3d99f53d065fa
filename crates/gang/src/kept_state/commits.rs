//! Follows the steps that an attempt's ranks keep, and sets the interval between them.

use std::collections::{BTreeMap, VecDeque};

use runyard_proto::kept_state::{Commit, Pace, Part, Timings, Version};

use super::choice::Candidate;
use super::context::Lineup;

/// Of the time. It leaves a little of the promised 2% for what is not measured.
const BUDGET: f64 = 0.0175;
/// A copy is to be on the other node well before the next is due.
const DELAY_MARGIN: f64 = 1.5;
const SAMPLES: usize = 5;
const COLD_SAMPLES: usize = 3;

#[derive(Debug)]
pub(super) struct Commits {
    /// Each rank's newest, all of one version.
    pending: BTreeMap<u32, Commit>,
    /// Anything before it has been given up.
    wanted: Option<Version>,
    fixed_every: Option<u32>,
    /// Of the slowest rank, at the latest whole versions.
    samples: VecDeque<Timings>,
    pub pace: Pace,
}

#[derive(Debug)]
pub(super) enum Verdict {
    Whole { candidate: Candidate, is_last: bool },
    Wanted(Version, Pace),
}

impl Commits {
    pub fn new(fixed_every: Option<u32>, pace: Pace) -> Self {
        let (pending, wanted, samples) = Default::default();
        Self {
            pending,
            wanted,
            fixed_every,
            samples,
            pace: Pace { every: fixed_every.unwrap_or(pace.every), ..pace },
        }
    }

    pub fn add(&mut self, commit: Commit, lineup: &Lineup) -> Option<Verdict> {
        if self.wanted.as_ref().is_some_and(|wanted| commit.version < *wanted) {
            return None;
        }
        let (version, other) =
            (commit.version.clone(), self.pending.values().next().map(|it| it.version.clone()));
        if other.as_ref().is_none_or(|other| *other <= version) {
            self.pending.retain(|_, it| it.version == version);
            self.pending.insert(commit.rank, commit);
        }
        if let Some(other) = other.filter(|other| *other != version) {
            let wanted = self.want(other.max(version));
            if lineup.ranks() > 1 {
                return Some(wanted);
            }
        }
        (self.pending.len() == lineup.ranks() as usize).then(|| self.close(lineup))
    }

    /// The ranks are out of step, and keep every step until they have met.
    fn want(&mut self, version: Version) -> Verdict {
        self.wanted = Some(version.clone());
        Verdict::Wanted(version, Pace { every: 1, ..self.pace })
    }

    fn close(&mut self, lineup: &Lineup) -> Verdict {
        let commits = std::mem::take(&mut self.pending);
        let Commit { version, step, digest, is_last, .. } = commits[&0].clone();
        let next = Version { position: [&version.position[..], &[0]].concat(), ..version.clone() };
        if commits.values().any(|commit| commit.digest != digest) {
            self.pace.shares = false;
            return self.want(next);
        }
        self.wanted = Some(next);
        self.time(commits.values().map(|commit| commit.timings));
        let mut holders: BTreeMap<Part, Vec<u32>> = BTreeMap::new();
        for (node, ranks) in &lineup.places {
            let of = ranks.len() as u32;
            let shared = (0..of).map(|piece| Part::Shared { piece, of }).filter(|_| digest.is_some());
            ranks
                .clone()
                .map(Part::Rank)
                .chain(shared)
                .for_each(|it| holders.entry(it).or_default().push(*node));
        }
        let candidate = Candidate { version, step, ranks: lineup.ranks(), digest, holders, copy: None };
        Verdict::Whole { candidate, is_last }
    }

    fn time(&mut self, ranks: impl Iterator<Item = Timings>) {
        let slowest = ranks.reduce(|a, b| Timings {
            copy: a.copy.max(b.copy),
            delay: a.delay.max(b.delay),
            keeping: a.keeping.max(b.keeping),
            ..a
        });
        self.samples.extend(slowest);
        if self.samples.len() > SAMPLES {
            self.samples.pop_front();
        }
        let usual = |part: fn(&Timings) -> Option<f64>| {
            let mut values = Vec::from_iter(self.samples.iter().filter_map(part));
            values.sort_by(f64::total_cmp);
            values.get(values.len().saturating_sub(1) / 2).copied()
        };
        let Some(step) = usual(|it| it.step).filter(|seconds| *seconds > 0.0) else { return };
        let seconds = usual(|it| Some((it.copy / BUDGET).max(it.delay * DELAY_MARGIN))).unwrap_or(0.0);
        let needed = (seconds / step).ceil().max(1.0) as u32;
        // An attempt's first copies are its slowest.
        let most = if self.samples.len() < COLD_SAMPLES { self.pace.every.max(needed / 4) } else { needed };
        self.pace.every = self.fixed_every.unwrap_or(needed.min(most));
        self.pace.step_seconds = Some(step);
    }

    /// The share of the attempt's time that has gone into keeping.
    pub fn cost(&self) -> Option<f64> {
        self.samples.back().filter(|it| it.looping > 0.0).map(|it| it.keeping / it.looping)
    }

    /// Whether a rank has ended its training where the others have not.
    pub fn has_lone_end(&self) -> bool {
        self.pending.values().any(|commit| commit.is_last)
    }
}
