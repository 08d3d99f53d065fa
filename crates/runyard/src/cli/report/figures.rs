//! The plots of metrics and of resource use.

use maud::{Markup, html};

use super::plot::{Plot, Polyline, extent};
use super::scale::{Scale, number};
use super::words::text;
use crate::history::{Axis, History, Metric, Resource};

/// Positive values get a logarithmic axis if most are below the highest by this ratio, and would lie flat.
const FLAT_RATIO: f64 = 20.0;

pub(super) fn metrics(history: &History) -> Markup {
    html! {
        @if history.metrics.is_empty() {
            p.quiet { "No metrics were logged. A worker logs them with " code { "runyard.log(step=10, loss=0.3)" } "." }
        } @else {
            div.figures { @for each in &history.metrics { (metric(each)) } }
            p.quiet {
                "Each line is the lowest rank that logged the metric in that attempt. Long series are thinned, and "
                "keep their peaks and dips."
                @if history.has_more_metrics { " Only the first " (history.metrics.len()) " metrics are plotted." }
            }
        }
    }
}

fn metric(metric: &Metric) -> Markup {
    let lines: Vec<Polyline<'_>> = (metric.curves.iter())
        .map(|curve| Polyline {
            label: match curve.rank {
                0 => format!("attempt {}", curve.attempt),
                rank => format!("attempt {}, rank {rank}", curve.attempt),
            },
            colour: curve.attempt as usize,
            pieces: vec![&curve.points],
        })
        .collect();
    let ((first, last), (low, high)) = (extent(&lines, 0), extent(&lines, 1));
    let points = || metric.curves.iter().flat_map(|curve| &curve.points);
    let flat = points().filter(|point| point[1] < high / FLAT_RATIO).count();
    let up = if low > 0.0 && flat * 2 > points().count() {
        Scale::logarithmic(low, high)
    } else {
        Scale::linear(low, high)
    };
    let mut note = format!("last {}", number(metric.last));
    if metric.count > 1 {
        note += &format!(", lowest {}, highest {}", number(low), number(high));
    }
    if metric.not_finite > 0 {
        note += &format!(", {} not finite", metric.not_finite);
    }
    if up.is_logarithmic {
        note += ", log scale";
    }
    let (across, across_name) = match metric.axis {
        Axis::Step => (Scale::linear(first, last), "by step"),
        Axis::Seconds => (Scale::time(0.0, last), "by time"),
        Axis::Count => (Scale::linear(first, last), "in the order logged"),
    };
    Plot { title: text(&metric.name), note, across, across_name, up, lines }.draw()
}

pub(super) fn resources(history: &History) -> Markup {
    html! {
        @if history.resources.is_empty() {
            p.quiet { "The record has no samples. A node takes its first after a second." }
        } @else {
            div.figures { @for each in &history.resources { (resource(each, history.seconds)) } }
        }
    }
}

fn resource(resource: &Resource, seconds: f64) -> Markup {
    let points = || resource.tracks.iter().flat_map(|track| &track.pieces).flatten();
    let peak = points().map(|point| point[1]).fold(0.0, f64::max);
    let (size, unit) = if peak < 2048.0 { (1.0, "MiB") } else { (1024.0, "GiB") };
    let (title, note, divisor, least) = match resource.name {
        "cpu" => ("CPU", "how many CPUs a node's workers keep busy".to_owned(), 100.0, 1.0),
        "mib" => ("Memory", format!("{unit} that a node's workers have resident"), size, 1.0),
        "gpu_busy" => ("GPU", "percent busy, the mean of a node's GPUs".to_owned(), 1.0, 100.0),
        _ => ("GPU memory", format!("{unit} in use on a node's GPUs"), size, 1.0),
    };
    let in_unit =
        |piece: &Vec<[f64; 2]>| Vec::from_iter(piece.iter().map(|[time, value]| [*time, value / divisor]));
    let tracks =
        Vec::from_iter(resource.tracks.iter().map(|track| Vec::from_iter(track.pieces.iter().map(in_unit))));
    let lines = resource.tracks.iter().zip(&tracks).enumerate().map(|(colour, (track, pieces))| Polyline {
        label: text(&track.name),
        colour,
        pieces: pieces.iter().map(Vec::as_slice).collect(),
    });
    let (across, up) = (Scale::time(0.0, seconds), Scale::linear(0.0, (peak / divisor).max(least)));
    Plot { title: title.to_owned(), note, across, across_name: "by time", up, lines: lines.collect() }.draw()
}
