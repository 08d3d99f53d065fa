//! Logged metrics as curves of a bounded size, which keep every peak and dip.

use std::collections::BTreeMap;
use std::io;

use jiff::Timestamp;
use runyard_record::Record;
use runyard_record::metrics::{Sample, number};
use serde::Serialize;

use super::HistoryClock;
use super::liveness::Liveness;

const MOST_METRICS: usize = 100;
/// A metric's values are divided into about this many buckets, of which the lowest and highest values are kept.
const BUCKETS: usize = 400;
const STEP: &str = "step";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Axis {
    Step,
    Seconds,
    /// The value's place among all of its metric.
    Count,
}

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Metric {
    pub name: String,
    /// The first that every value has.
    pub axis: Axis,
    /// How many values the curves stand for.
    pub count: u64,
    /// How many more were NaN or infinite.
    pub not_finite: u64,
    /// In JSON, null if it is not finite.
    pub last: f64,
    pub curves: Vec<Curve>,
}

/// Of the lowest rank that logged the metric in this attempt.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Curve {
    pub attempt: u32,
    pub rank: u32,
    pub points: Vec<[f64; 2]>,
}

#[derive(Clone, Copy)]
struct SeriesPoint {
    place: u64,
    step: Option<f64>,
    time: Option<Timestamp>,
    value: f64,
}

struct Thinned {
    attempt: u32,
    rank: u32,
    ends: [SeriesPoint; 2],
    /// The lowest and the highest of each.
    buckets: Vec<[SeriesPoint; 2]>,
}

#[derive(Default)]
struct Series {
    curves: Vec<Thinned>,
    /// The attempt that is being read, and the rank that counts in it.
    source: Option<(u32, u32)>,
    /// A bucket holds two to this power of values.
    halvings: u32,
    count: u64,
    not_finite: u64,
    last: f64,
    lacks_step: bool,
    lacks_time: bool,
}

#[derive(Default)]
pub(super) struct Logged {
    series: BTreeMap<String, Series>,
    pub has_more: bool,
}

pub(super) fn read(record: &Record, liveness: &mut Liveness) -> io::Result<Logged> {
    let mut logged = Logged::default();
    record.metrics().series(|Sample { rank, attempt, time, mut values, .. }| {
        time.into_iter().for_each(|time| liveness.note(attempt, rank, time, true));
        let step = if values.len() > 1 { values.remove(STEP).and_then(|step| step.as_f64()) } else { None };
        for (name, value) in values {
            let Some(value) = number(&value) else { continue };
            if logged.series.len() == MOST_METRICS && !logged.series.contains_key(&name) {
                logged.has_more = true;
                continue;
            }
            let series = logged.series.entry(name).or_default();
            series.add(attempt, rank, SeriesPoint { place: series.count, step, time, value });
        }
    })?;
    Ok(logged)
}

impl Series {
    fn add(&mut self, attempt: u32, rank: u32, point: SeriesPoint) {
        self.source.take_if(|source| source.0 != attempt);
        if *self.source.get_or_insert((attempt, rank)) != (attempt, rank) {
            return;
        }
        self.last = point.value;
        if !point.value.is_finite() {
            self.not_finite += 1;
            return;
        }
        self.count += 1;
        self.lacks_step |= point.step.is_none();
        self.lacks_time |= point.time.is_none();
        match self.curves.last_mut().filter(|curve| curve.attempt == attempt) {
            Some(curve) => {
                curve.ends[1] = point;
                put(&mut curve.buckets, point, self.halvings);
            }
            None => self.curves.push(Thinned { attempt, rank, ends: [point; 2], buckets: vec![[point; 2]] }),
        }
        if self.count >> self.halvings > BUCKETS as u64 {
            self.halvings += 1;
            for curve in &mut self.curves {
                let points = std::mem::take(&mut curve.buckets).into_flattened();
                points.into_iter().for_each(|point| put(&mut curve.buckets, point, self.halvings));
            }
        }
    }
}

fn put(buckets: &mut Vec<[SeriesPoint; 2]>, point: SeriesPoint, halvings: u32) {
    match buckets.last_mut().filter(|[low, _]| low.place >> halvings == point.place >> halvings) {
        Some([low, _]) if point.value < low.value => *low = point,
        Some([_, high]) if point.value > high.value => *high = point,
        Some(_) => {}
        None => buckets.push([point; 2]),
    }
}

impl Logged {
    pub fn into_metrics(self, clock: &HistoryClock<'_>) -> Vec<Metric> {
        let metric = |(name, series): (String, Series)| {
            let Series { count, not_finite, last, .. } = series;
            let axis = match (series.lacks_step, series.lacks_time) {
                (false, _) => Axis::Step,
                (_, false) => Axis::Seconds,
                _ => Axis::Count,
            };
            let place = |point: &SeriesPoint| match (axis, point.step, point.time) {
                (Axis::Step, Some(step), _) => [step, point.value],
                (Axis::Seconds, _, Some(time)) => [clock.seconds(time), point.value],
                _ => [point.place as f64, point.value],
            };
            let curve = |Thinned { attempt, rank, ends, buckets }| {
                let mut points = [Vec::into_flattened(buckets), ends.into()].concat();
                points.sort_by_key(|point| point.place);
                points.dedup_by_key(|point| point.place);
                Curve { attempt, rank, points: points.iter().map(place).collect() }
            };
            let curves = series.curves.into_iter().map(curve).collect();
            Metric { name, axis, count, not_finite, last, curves }
        };
        self.series.into_iter().map(metric).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_values_keep_their_ends_and_one_spike_in_few_points() {
        let mut series = Series::default();
        for place in 0..1_000_000 {
            let value = if place == 654_321 { 99.0 } else { (place as f64).sin() };
            series.add(
                place as u32 / 500_000,
                0,
                SeriesPoint { place, step: Some(place as f64), time: None, value },
            );
        }
        let logged = Logged { series: BTreeMap::from([("loss".into(), series)]), has_more: false };
        let curves = logged.into_metrics(&HistoryClock(&[])).remove(0).curves;
        let points = [&curves[0].points[..], &curves[1].points].concat();
        assert!((BUCKETS..=2 * BUCKETS + 8).contains(&points.len()), "{}", points.len());
        assert!(points.contains(&[654_321.0, 99.0]) && points.is_sorted_by_key(|point| point[0]));
        assert_eq!((curves[1].points[0][0], points[points.len() - 1][0]), (500_000.0, 999_999.0));
    }
}
