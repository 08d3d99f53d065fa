//! Each node's resource use, over a bounded number of equal parts of the run.

use std::collections::HashMap;
use std::io;

use jiff::Timestamp;
use runyard_core::usage::{LONGEST_GAP, Total};
use runyard_record::Record;
use serde::Serialize;

use super::{HistoryClock, Lane};

const PARTS: usize = 300;
/// More nodes than this are summed up as the highest, the mean and the lowest.
const MOST_TRACKS: usize = 6;
/// With whether a part has the peak of its samples, as against their mean.
const FIGURES: [(&str, bool); 4] = [("cpu", false), ("mib", true), ("gpu_busy", false), ("gpu_mib", true)];

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Resource {
    /// A field of [`Total`].
    pub name: &'static str,
    pub tracks: Vec<Track>,
}

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Track {
    pub name: String,
    /// Seconds and values, in pieces between which there were no samples.
    pub pieces: Vec<Vec<[f64; 2]>>,
}

/// The sum or the peak, and the number of samples in it.
type Parts = Vec<(f32, u32)>;

pub(super) fn read(record: &Record, clock: &HistoryClock<'_>, lanes: &[Lane]) -> io::Result<Vec<Resource>> {
    let width = (clock.seconds(Timestamp::MAX) / PARTS as f64).max(0.1);
    let mut nodes: HashMap<String, [Parts; 4]> = HashMap::new();
    record.usage(|usage| {
        let Total { cpu, mib, gpu_busy, gpu_mib } = Total::of([&usage]);
        let part = ((clock.seconds(usage.time) / width) as usize).min(PARTS - 1);
        let figures = nodes.entry(usage.node).or_default().iter_mut().zip(FIGURES);
        for ((parts, (_, is_peak)), value) in figures.zip([Some(cpu), Some(mib), gpu_busy, gpu_mib]) {
            let Some(value) = value.map(|value| value as f32) else { continue };
            parts.resize(parts.len().max(part + 1), (0.0, 0));
            let (held, count) = parts[part];
            parts[part] = if is_peak { (held.max(value), 1) } else { (held + value, count + 1) };
        }
    })?;
    let order: HashMap<&String, usize> = lanes.iter().map(|lane| &lane.name).zip(0..).collect();
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_by_cached_key(|(name, _)| (order.get(name).copied(), name.clone()));

    // A sample stands until the next is overdue.
    let reach = (2.0 * LONGEST_GAP.as_secs_f64() / width).ceil() as usize;
    let resource = |(figure, (name, _)): (usize, (&'static str, bool))| {
        let mean = |(sum, count): &(f32, u32)| (*count > 0).then(|| f64::from(*sum) / f64::from(*count));
        let mut rows: Vec<(&str, Vec<Option<f64>>)> =
            (nodes.iter().filter(|(_, all)| !all[figure].is_empty()))
                .map(|(node, all)| (node.as_str(), all[figure].iter().map(mean).collect()))
                .collect();
        if rows.len() > MOST_TRACKS {
            rows = spread(&rows, reach);
        }
        let tracks: Vec<Track> = rows.iter().map(|(name, row)| track(name, row, width, reach)).collect();
        (!tracks.is_empty()).then_some(Resource { name, tracks })
    };
    Ok(FIGURES.into_iter().enumerate().filter_map(resource).collect())
}

fn spread(rows: &[(&str, Vec<Option<f64>>)], reach: usize) -> Vec<(&'static str, Vec<Option<f64>>)> {
    let mut spread = ["highest node", "mean", "lowest node"].map(|name| (name, Vec::new()));
    for part in 0..PARTS {
        let standing = |row: &[Option<f64>]| {
            row.get(part.saturating_sub(reach)..=part)?.iter().rev().find_map(|value| *value)
        };
        let values: Vec<f64> = rows.iter().filter_map(|(_, row)| standing(row)).collect();
        let fold = |with: fn(f64, f64) -> f64| values.iter().copied().reduce(with);
        let mean = fold(|sum, value| sum + value).map(|sum| sum / values.len() as f64);
        spread
            .iter_mut()
            .zip([fold(f64::max), mean, fold(f64::min)])
            .for_each(|(row, value)| row.1.push(value));
    }
    spread.into()
}

fn track(name: &str, row: &[Option<f64>], width: f64, reach: usize) -> Track {
    let known: Vec<(usize, f64)> =
        (0..).zip(row).filter_map(|(part, value)| Some((part, (*value)?))).collect();
    let point = |(part, value): &(usize, f64)| {
        [(*part as f64 + 0.5) * width, *value].map(|it| (it * 100.0).round() / 100.0)
    };
    let pieces = known.chunk_by(|a, b| b.0 - a.0 <= reach).map(|piece| piece.iter().map(point).collect());
    Track { name: name.to_owned(), pieces: pieces.collect() }
}
