//! When each worker first made progress, and when it was last known to live.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use jiff::Timestamp;
use runyard_record::Record;

struct Lifetime {
    first_progress: Option<Timestamp>,
    last: Timestamp,
}

/// By attempt and rank.
#[derive(Default)]
pub(super) struct Liveness(BTreeMap<(u32, u32), Lifetime>);

impl Liveness {
    /// All but those of metrics.
    pub fn read(record: &Record) -> io::Result<Self> {
        let mut liveness = Self::default();
        record.output_times(|origin, time| liveness.note(origin.attempt, origin.rank, time, true))?;
        record.usage(|usage| {
            usage
                .workers
                .iter()
                .for_each(|worker| liveness.note(worker.attempt, worker.rank, usage.time, worker.beats));
        })?;
        Ok(liveness)
    }

    pub fn note(&mut self, attempt: u32, rank: u32, time: Timestamp, is_progress: bool) {
        let seen = self.0.entry((attempt, rank)).or_insert(Lifetime { first_progress: None, last: time });
        seen.last = seen.last.max(time);
        if is_progress && seen.first_progress.is_none_or(|first| time < first) {
            seen.first_progress = Some(time);
        }
    }

    fn of(&self, attempt: u32, ranks: &Range<u32>) -> impl Iterator<Item = &Lifetime> {
        self.0.range((attempt, ranks.start)..(attempt, ranks.end)).map(|(_, seen)| seen)
    }

    pub fn first_progress(&self, attempt: u32, ranks: &Range<u32>) -> Option<Timestamp> {
        self.of(attempt, ranks).filter_map(|seen| seen.first_progress).min()
    }

    pub fn last(&self, attempt: u32, ranks: &Range<u32>) -> Option<Timestamp> {
        self.of(attempt, ranks).map(|seen| seen.last).max()
    }

    /// Of the workers that were not heard from after `limit`.
    pub fn last_before(&self, limit: Timestamp) -> Option<Timestamp> {
        self.0.values().map(|seen| seen.last).filter(|last| *last <= limit).max()
    }
}
