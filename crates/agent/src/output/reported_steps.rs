//! The `step` in a worker's metrics, as it passes on its way to the record.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

/// Fewer lower steps in a row are those of another axis, such as the epoch.
const LOWER_STEPS: u32 = 4;
const LINES_READ: usize = 32;
const RECENT: usize = 9;
/// A line's own time counts if it is about this recent, as for those that a program has buffered.
const LONGEST_DELAY: SignedDuration = SignedDuration::from_hours(1);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Report {
    pub step: u64,
    pub time: Timestamp,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct ReportedSteps {
    pub first: Option<Report>,
    /// The steps from the first report to the second.
    pub interval: Option<u64>,
    pub has_gone_back: bool,
    /// When a step last came that was not the one before it.
    pub last_change: Option<Instant>,
    /// The last step that was lower than the latest, and how many of those have come in a row.
    lower: Option<(u64, u32)>,
    /// The latest reports, each with its arrival.
    recent: VecDeque<(Report, Instant)>,
}

impl ReportedSteps {
    /// A worker may log a million lines a second, so only the first two of all, and the last few of each block, are read.
    pub fn read(&mut self, block: &[u8]) {
        let mut lines = block.split_inclusive(|byte| *byte == b'\n');
        while self.interval.is_none()
            && let Some(report) = lines.find_map(report_in)
        {
            self.add(report);
        }
        let last = Vec::from_iter(lines.rev().filter_map(report_in).take(LINES_READ));
        last.into_iter().rev().for_each(|report| self.add(report));
    }

    fn add(&mut self, report: Report) {
        match self.latest() {
            Some((last, _)) if last.step == report.step => return,
            Some(_) if self.lower.is_some_and(|(step, _)| step == report.step) => return,
            Some((last, _))
                if report.step < last.step && self.lower.is_none_or(|(_, count)| count + 1 < LOWER_STEPS) =>
            {
                self.lower = Some((report.step, self.lower.map_or(1, |(_, count)| count + 1)));
                self.last_change = Some(Instant::now());
                return;
            }
            Some((last, _)) => {
                self.has_gone_back |= report.step < last.step;
                self.interval.get_or_insert(report.step.abs_diff(last.step));
            }
            None => self.first = Some(report),
        }
        (self.lower, self.last_change) = (None, Some(Instant::now()));
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((report, Instant::now()));
    }

    pub fn latest(&self) -> Option<(Report, Instant)> {
        self.recent.back().copied()
    }

    fn pairs(&self) -> impl Iterator<Item = (&(Report, Instant), &(Report, Instant))> {
        self.recent.iter().zip(self.recent.iter().skip(1))
    }

    /// The median time of a step.
    pub fn seconds(&self) -> Option<f64> {
        let mut times =
            Vec::from_iter(self.pairs().filter(|(a, b)| b.0.step > a.0.step).map(|((a, _), (b, _))| {
                b.time.duration_since(a.time).as_secs_f64().max(0.0) / (b.step - a.step) as f64
            }));
        times.sort_by(f64::total_cmp);
        times.get(times.len().saturating_sub(1) / 2).copied()
    }

    /// The longest of the latest waits for a report. None until there has been one, apart from reports that came together.
    pub fn longest_gap(&self) -> Option<Duration> {
        let delay = |(report, arrival): &(Report, Instant)| {
            Timestamp::now().duration_since(report.time).unsigned_abs().saturating_sub(arrival.elapsed())
        };
        self.pairs().map(|(a, b)| (b.1 - a.1).max(delay(a))).max()
    }
}

fn report_in(line: &[u8]) -> Option<Report> {
    let line = std::str::from_utf8(line).ok().filter(|line| line.trim_start().starts_with('{'))?;
    let number = |name: &str| {
        let value = line.split_once(name)?.1.trim_start().strip_prefix(':')?;
        value[..value.find([',', '}'])?].trim().parse::<f64>().ok()
    };
    let step = number("\"step\"").filter(|step| *step >= 0.0 && step.fract() == 0.0)? as u64;
    let now = Timestamp::now();
    let stamp = number("\"@time\"").or_else(|| number("\"time\""));
    let stamp = stamp.and_then(|seconds| Timestamp::from_microsecond((seconds * 1e6) as i64).ok());
    let time = stamp.filter(|time| *time <= now && now.duration_since(*time) < LONGEST_DELAY).unwrap_or(now);
    Some(Report { step, time })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_found_among_other_lines_and_torn_ones() {
        let mut steps = ReportedSteps::default();
        steps.read(b"{\"loss\": NaN, \"step\": 10}\n{\"step\": 10, \"a\": 1}\n{\"step\":20}\n{\"step\": 30}\n{\"step\": 4");
        steps.read(b"0}\n{\"step\": 0.5}\n{\"step\": \"x\"}\n{\"time_step\": 7}\n");
        let seen =
            (steps.first.unwrap().step, steps.interval, steps.latest().unwrap().0.step, steps.has_gone_back);
        assert_eq!(seen, (10, Some(10), 30, false));
        steps.read(b"{\"step\": 1}\n{\"step\": 40}\n{\"step\": 2}\n{\"step\": 0}\n");
        assert_eq!((steps.latest().unwrap().0.step, steps.has_gone_back), (40, false));
        steps.read(b"{\"step\": 1}\n{\"step\": 2}\n");
        assert!(steps.has_gone_back);
    }
}
