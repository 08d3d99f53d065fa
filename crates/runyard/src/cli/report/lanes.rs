//! The timeline: a lane for the run, and one for each node or for nodes that fared alike.

use std::collections::{BTreeMap, HashMap};

use maud::{Markup, html};

use super::causes::{self, CARDS_SHOWN, Groups};
use super::scale::{self, Scale};
use super::words::{duration, some_of, text};
use super::{describe, phases};
use crate::history::{History, Incident, Stretch};

/// Past this many, nodes that fared alike share a lane.
const SEPARATE_NODES: usize = 16;
const LANES_SHOWN: usize = 64;
/// A lane with more stretches than this has no tooltips, and is drawn in [`COLUMNS`] steps.
const TITLED_STRETCHES: usize = 200;
const COLUMNS: f64 = 1_000.0;
/// Of the marks within one such part of a lane, the last is drawn.
const MARK_PLACES: f64 = 60.0;

type Mark<'a> = (usize, &'a Incident);

struct Row<'a> {
    names: Vec<&'a str>,
    timeline: &'a [Stretch],
    marks: Vec<Mark<'a>>,
}

pub(super) fn draw(history: &History, groups: &Groups<'_>) -> Markup {
    let mut marks: HashMap<Option<&str>, Vec<Mark<'_>>> = HashMap::new();
    for (number, group) in (1..).zip(groups) {
        for incident in group {
            let node = incident
                .cause
                .node
                .as_deref()
                .filter(|node| history.nodes.iter().any(|lane| lane.name == *node));
            marks.entry(node).or_default().push((number, incident));
        }
    }
    let mut rows: Vec<Row<'_>> = Vec::new();
    for lane in &history.nodes {
        let marks = marks.remove(&Some(lane.name.as_str())).unwrap_or_default();
        let may_share = history.nodes.len() > SEPARATE_NODES && marks.is_empty();
        match rows.iter_mut().find(|row| may_share && row.marks.is_empty() && row.timeline == lane.timeline) {
            Some(row) => row.names.push(&lane.name),
            None => rows.push(Row { names: vec![&lane.name], timeline: &lane.timeline, marks }),
        }
    }
    if rows.len() > LANES_SHOWN {
        rows.sort_by_key(|row| std::cmp::Reverse((row.marks.len(), row.names.len())));
    }
    let hidden: usize = rows.iter().skip(LANES_SHOWN).map(|row| row.names.len()).sum();
    let (scale, first_card) =
        (Scale::time(0.0, history.seconds), groups.len().saturating_sub(CARDS_SHOWN) + 1);
    html! {
        div.timeline {
            b.name { "Whole run" }
            (lane(history, &history.timeline, &marks.remove(&None).unwrap_or_default(), &scale, first_card))
            @for row in rows.iter().take(LANES_SHOWN) {
                span.name title=(some_of(row.names.iter().copied())) {
                    @if row.names.len() > 1 { (row.names.len()) " nodes like " } (text(row.names[0]))
                }
                (lane(history, row.timeline, &row.marks, &scale, first_card))
            }
            span {}
            (scale.labels_across())
        }
        p.legend {
            @for (class, name, _) in phases(history).map(|phase| describe(history, phase)) { span { i class={ "key " (class) } {} (name) } }
            span { i.key.idle {} "No workers" }
            span { i.key.mark.failure {} "Failure" }
            span { i.key.mark.interruption {} "Interruption" }
        }
        @if hidden > 0 { p.quiet { (hidden) " nodes with fewer failures are left out. " code { "--json" } " has them all." } }
    }
}

fn lane(
    history: &History,
    timeline: &[Stretch],
    marks: &[Mark<'_>],
    scale: &Scale,
    first_card: usize,
) -> Markup {
    let place = |mark: &Mark<'_>| (scale.share(mark.1.seconds) * MARK_PLACES) as u32;
    let marks: BTreeMap<u32, &Mark<'_>> = marks.iter().map(|mark| (place(mark), mark)).collect();
    let is_titled = timeline.len() <= TITLED_STRETCHES;
    let stretches = if is_titled { timeline.to_vec() } else { coarse(timeline, scale) };
    html! {
        div.lane {
            @for Stretch { phase, from, to } in stretches {
                @let (class, name, _) = describe(history, phase);
                @let (left, right) = (scale.share(from), scale.share(to));
                i class=(class) style={ "left:" (scale::percent(left)) ";width:" (scale::percent(right - left)) }
                    title=[is_titled.then(|| format!("{name} for {}, from {}", duration(to - from), duration(from)))] {}
            }
            @for (number, incident) in marks.into_values() {
                a class=(causes::class(incident)) href=[(*number >= first_card).then(|| format!("#cause{number}"))]
                    style={ "left:" (scale::percent(scale.share(incident.seconds))) }
                    title=(text(&incident.cause.to_string())) { (number) }
            }
        }
    }
}

/// The stretches that hold the middle of a column, widened to whole columns.
fn coarse(timeline: &[Stretch], scale: &Scale) -> Vec<Stretch> {
    let snap = |seconds: f64| (scale.share(seconds) * COLUMNS).round() / COLUMNS * scale.high;
    let snapped =
        timeline.iter().map(|stretch| Stretch { from: snap(stretch.from), to: snap(stretch.to), ..*stretch });
    let mut stretches: Vec<Stretch> = snapped.filter(|stretch| stretch.from < stretch.to).collect();
    stretches.dedup_by(|next, last| {
        let goes_on = (last.phase, last.to) == (next.phase, next.from);
        last.to = if goes_on { next.to } else { last.to };
        goes_on
    });
    stretches
}
