//! Chooses the samples that are written: enough to show each change soon, and few over a week.

use std::time::Duration;

use runyard_core::usage::{LONGEST_GAP, Total, Usage};

/// With no change, samples are this fraction of the agent's age apart.
const AGE_PER_GAP: u32 = 60;
/// A sample that is early because of a change costs this much of the time that has passed.
const PRICE: Duration = Duration::from_secs(120);
const MOST_SAVED: Duration = Duration::from_secs(20 * PRICE.as_secs());

#[derive(Default)]
pub(super) struct Downsampler {
    last: Option<(Duration, Usage)>,
    /// How far the savings are below [`MOST_SAVED`], as of `last`.
    spent: Duration,
}

impl Downsampler {
    pub fn admits(&mut self, age: Duration, usage: &Usage) -> bool {
        if let Some((then, last)) = &self.last {
            let gap = age - *then;
            let spent = self.spent.saturating_sub(gap);
            self.spent = match gap >= (age / AGE_PER_GAP).min(LONGEST_GAP) {
                true => spent,
                false if spent + PRICE <= MOST_SAVED && has_changed(last, usage) => spent + PRICE,
                false => return false,
            };
        }
        self.last = Some((age, usage.clone()));
        true
    }
}

fn has_changed(old: &Usage, new: &Usage) -> bool {
    let workers = |usage: &Usage| {
        Vec::from_iter(usage.workers.iter().map(|worker| (worker.rank, worker.attempt, worker.beats)))
    };
    let figures = |usage| {
        let Total { cpu, mib, gpu_busy, gpu_mib } = Total::of([usage]);
        [cpu, mib, gpu_busy.unwrap_or(0), gpu_mib.unwrap_or(0)]
    };
    // By a fifth, and by more than noise.
    let differ = |(old, new): (u64, u64)| old.abs_diff(new) > (old.max(new) / 5).max(10);
    workers(old) != workers(new) || figures(old).into_iter().zip(figures(new)).any(differ)
}

#[cfg(test)]
mod tests {
    use runyard_core::usage::WorkerUsage;

    use super::*;

    const WEEK: u64 = 7 * 24 * 3600;

    /// The seconds at which samples are written, of a worker whose CPU use at each second is given.
    fn written(cpu: impl Fn(u64) -> u32) -> Vec<u64> {
        let mut downsampler = Downsampler::default();
        let usage =
            |cpu| Usage { workers: vec![WorkerUsage { cpu, ..WorkerUsage::default() }], ..Usage::default() };
        (0..WEEK)
            .step_by(5)
            .filter(|at| downsampler.admits(Duration::from_secs(*at), &usage(cpu(*at))))
            .collect()
    }

    #[test]
    fn a_week_has_few_samples_however_restless_the_workers() {
        assert!((10_000..10_400).contains(&written(|_| 100).len()));
        let restless = written(|second| second as u32 % 2 * 100);
        assert!(restless.len() < 15_500, "{}", restless.len());
        assert!(restless.windows(2).all(|pair| pair[1] - pair[0] <= LONGEST_GAP.as_secs()));
    }

    #[test]
    fn a_stall_in_an_old_run_is_written_at_once() {
        for stall in [WEEK / 2, WEEK / 2 + 5] {
            assert!(written(|second| if second < stall { 100 } else { 0 }).contains(&stall));
        }
    }
}
