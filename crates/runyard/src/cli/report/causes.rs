//! A card for each cause, however often it came.

use std::collections::BTreeSet;

use itertools::Itertools;
use maud::{Markup, html};

use super::words::{duration, some_of, text};
use crate::Status;
use crate::cli::{print, summary};
use crate::history::Incident;

pub(super) const CARDS_SHOWN: usize = 30;
const STACK_LINES: usize = 200;

/// Incidents with one message. None is empty.
pub(super) type Groups<'a> = [Vec<&'a Incident>];

/// In the order of their last incidents, so that what ended the run is always shown.
pub(super) fn group(incidents: &[Incident]) -> Vec<Vec<&Incident>> {
    let groups =
        incidents.iter().into_group_map_by(|&incident| (&incident.cause.message, incident.is_failure));
    groups
        .into_values()
        .sorted_by_key(|group| group.last().map(|&last| (last.time, &last.cause.message)))
        .collect()
}

pub(super) fn class(incident: &Incident) -> &'static str {
    if incident.is_failure { "mark failure" } else { "mark interruption" }
}

pub(super) fn draw(groups: &Groups<'_>, status: &Status) -> Markup {
    let skipped = groups.len().saturating_sub(CARDS_SHOWN);
    html! {
        @if skipped > 0 { p.quiet { (skipped) " earlier causes are left out. " code { "--json" } " has them all." } }
        @for (number, group) in (1..).zip(groups).skip(skipped) { (card(number, group, status)) }
    }
}

fn card(number: usize, group: &[&Incident], status: &Status) -> Markup {
    let last = group[group.len() - 1];
    let nodes: BTreeSet<&str> = group.iter().filter_map(|incident| incident.cause.node.as_deref()).collect();
    // The advice to resume is for a run that this has ended.
    let advice = summary::advice(&last.cause, status)
        .filter(|advice| last.has_ended_the_run || !advice.starts_with("`runyard resume"));
    let stacks = summary::stacks(&last.stacks);
    html! {
        article id={ "cause" (number) } {
            h3 { span class=(class(last)) { (number) } span { (text(&last.cause.to_string())) } }
            p.quiet {
                @if group.len() > 1 {
                    (group.len()) " times" @if !nodes.is_empty() { ", on " (some_of(nodes.iter().copied())) }
                    ". First at " (duration(group[0].seconds)) ", last at "
                } @else { "At " }
                (duration(last.seconds)) " (" (print::local_time(last.time)) ")"
                @if let Some(response) = &last.response { ": " (text(response)) }
                @if last.has_ended_the_run { ": this ended the run" } "."
            }
            @if let Some(advice) = advice {
                p.advice {
                    b { "Advice: " }
                    @for (place, part) in advice.split('`').enumerate() {
                        @if place % 2 == 1 { code { (part) } } @else { (part) }
                    }
                    "."
                }
            }
            @if !last.cause.stderr.is_empty() { pre { @for line in &last.cause.stderr { (text(line)) "\n" } } }
            @if !stacks.is_empty() {
                pre {
                    @for line in stacks.iter().take(STACK_LINES) {
                        @if line.starts_with(' ') { (text(line)) } @else { b { (text(line)) } } "\n"
                    }
                    @if stacks.len() > STACK_LINES { "…" }
                }
            }
        }
    }
}
