//! The section on a job's tasks.

use maud::{Markup, html};
use runyard_core::task_counts::TaskCounts;

use super::plot::{Plot, Polyline};
use super::scale::Scale;
use super::words::text;
use crate::cli::tasks::{self, STAGES};
use crate::history::History;

pub(super) fn draw(task_counts: &TaskCounts, history: &History) -> Markup {
    let lines = history.tasks_ended.iter().enumerate().map(|(colour, track)| Polyline {
        label: text(&track.name),
        colour,
        pieces: track.pieces.iter().map(Vec::as_slice).collect(),
    });
    let most = task_counts.stages.iter().map(|stage| stage.counts.total).max().unwrap_or(0).max(1);
    let (across, up) = (Scale::time(0.0, history.seconds), Scale::linear(0.0, most.into()));
    let (title, note) = ("Progress".to_owned(), "how many of a stage's tasks have ended".to_owned());
    html! {
        div.scroll { table {
            tr { @for (place, name) in STAGES.iter().enumerate() { th.number[place > 0] { (name[..1]) (name[1..].to_lowercase()) } } }
            @for stage in &task_counts.stages {
                tr { @for (place, cell) in tasks::stage_row(stage).iter().enumerate() { td.number[place > 0] { (text(cell)) } } }
            }
        } }
        div.figures { (Plot { title, note, across, across_name: "by time", up, lines: lines.collect() }.draw()) }
        @for group in &task_counts.failures {
            article {
                h3 { span { @if group.count > 0 { (group.count) " failed: " } (text(&group.message)) } }
                p.quiet {
                    (text(&tasks::named(group))) @if let Some(node) = &group.node { "; the first on " (text(node)) } "."
                }
                @if !group.stderr.is_empty() { pre { @for line in &group.stderr { (text(line)) "\n" } } }
            }
        }
        @if let rest @ 1.. = tasks::ungrouped(task_counts) { p.quiet { (rest) " failed with other messages." } }
    }
}
