//! The page that `runyard report` writes. It has no script, and all text in it is escaped by the templates.

mod causes;
mod figures;
mod lanes;
mod plot;
mod scale;
mod tasks;
mod words;

use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use runyard_core::plan::DEFAULT_ROLE;

use self::words::{duration, some_of, text};
use super::top::rows;
use super::{print, summary};
use crate::history::{Attempt, History, Phase};

/// A second line of defence: the browser runs nothing and fetches nothing.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'";
const ATTEMPTS_SHOWN: usize = 100;
const EVENTS_SHOWN: usize = 300;

pub(super) fn page(history: &History) -> String {
    let status = &history.status;
    let causes = causes::group(&history.incidents);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { (status.id) " · runyard" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                (heading(history))
                @if let Some(task_counts) = &status.tasks { section { h2 { "Tasks" } (tasks::draw(task_counts, history)) } }
                section { h2 { "Where the time went" } (shares(history)) }
                section { h2 { "Timeline" } (lanes::draw(history, &causes)) (attempts(history)) }
                @if !causes.is_empty() {
                    section { h2 { "Failures and interruptions" } (causes::draw(&causes, status)) }
                }
                section { h2 { "Metrics" } (figures::metrics(history)) }
                section { h2 { "Resource use" } (figures::resources(history)) }
                section { h2 { "Last output" } (output(history)) }
                footer {
                    "Written by runyard " (env!("CARGO_PKG_VERSION")) " at " (print::local_time(Timestamp::now())) ". "
                    "Dates are in " (Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Z")) "."
                }
            }
        }
    };
    page.into_string()
}

fn heading(history: &History) -> Markup {
    let status = &history.status;
    let attempts = history.attempts.iter().map(|attempt| u64::from(attempt.number));
    let failures = history.incidents.iter().filter(|incident| incident.is_failure).count();
    html! {
        header {
            h1 { (status.id) " " span class={ "state " (status.state) } { (status.state) } }
            p { (text(&summary::headline(status))) "." }
            @if let Some(cause) = &status.cause { p.verdict { (text(&cause.to_string())) } }
            @for warning in &status.warnings { p.verdict { "Warning: " (text(warning)) } }
            @for (role, command) in &history.commands {
                p.quiet { @if role != DEFAULT_ROLE { (role) ": " } code { (text(command)) } }
            }
            dl.facts {
                div { dt { "Productive" } dd { (history.productive_share.map_or("not known".to_owned(), percent)) } }
                div { dt { "Whole time" } dd { (duration(history.seconds)) } }
                div { dt { "Attempts" } dd { (attempts.max().map_or(0, |last| last + 1)) } }
                div { dt { "Failures" } dd { (failures) } }
                div { dt { "Nodes" } dd { (history.nodes.len()) } }
                div { dt { "Backend" } dd { (text(&status.backend)) } }
            }
        }
    }
}

/// Its class, its name, and its definition.
fn describe(history: &History, phase: Phase) -> (&'static str, &'static str, &'static str) {
    match phase {
        Phase::Productive
            if history.productive_share.is_some() && history.attempts.iter().any(|it| it.steps.is_some()) =>
        {
            (
                "productive",
                "Productive",
                "In steps that were kept, with the evaluations and saves between them.",
            )
        }
        Phase::Productive if history.productive_share.is_some() => (
            "productive",
            "Productive",
            "From the first task until the last, or until the nodes were stopped.",
        ),
        Phase::Productive => (
            "productive",
            "Running",
            "From an attempt's first sign of progress until its end. How much of it was kept is not known.",
        ),
        Phase::Redone => ("redone", "Redone", "In steps that a later attempt did again."),
        Phase::Stalled => {
            ("stalled", "Stalled", "From the last progress of a training until it went on or was stopped.")
        }
        Phase::Other => ("other", "Other", "After an attempt's last step, and in roles that make no steps."),
        Phase::Queued => ("queued", "Queued", "Waiting for nodes, after a submission or a requeue."),
        Phase::Starting => (
            "starting",
            "Start-up",
            "From the start of workers until their first step or, without steps, their first output.",
        ),
        Phase::Silent => {
            ("silent", "Silent", "From the last sign of life until a hang or a lost node was noticed.")
        }
        Phase::Stopping => (
            "stopping",
            "Stopping",
            "From a failure or an interruption until the next start: grace, back-off, waiting for a node.",
        ),
    }
}

/// Those that only steps can show are left out of a run that has none.
fn phases(history: &History) -> impl Iterator<Item = Phase> {
    let has_steps = history.attempts.iter().any(|attempt| attempt.steps.is_some());
    Phase::ALL
        .into_iter()
        .filter(move |phase| has_steps || ![Phase::Redone, Phase::Stalled, Phase::Other].contains(phase))
}

fn shares(history: &History) -> Markup {
    let phases = Vec::from_iter(phases(history).map(|phase| {
        let seconds = history.seconds_by_phase[&phase];
        (describe(history, phase), seconds, seconds / history.seconds.max(f64::MIN_POSITIVE))
    }));
    html! {
        div.shares aria-hidden="true" {
            @for ((class, ..), _, share) in &phases { i class=(class) style={ "width:" (scale::percent(*share)) } {} }
        }
        table.phases {
            @for ((class, name, definition), seconds, share) in phases {
                tr {
                    th { i class={ "key " (class) } {} (name) }
                    td.number { (percent(share)) }
                    td.number { (duration(seconds)) }
                    td.quiet { (definition) }
                }
            }
        }
        p.quiet {
            "The whole is the time since submission, less any between an end and a resume. Service roles do not count."
        }
    }
}

fn attempts(history: &History) -> Markup {
    let skipped = history.attempts.len().saturating_sub(ATTEMPTS_SHOWN);
    let has_roles = history.attempts.iter().any(|attempt| attempt.role != DEFAULT_ROLE);
    let nodes = |attempt: &Attempt| some_of(attempt.nodes.iter().map(|(name, _)| name.as_str()));
    html! {
        @if !history.attempts.is_empty() {
            details open[history.attempts.len() <= 10] {
                summary { "Attempts" @if skipped > 0 { " (the last " (ATTEMPTS_SHOWN) ")" } }
                div.scroll { table.attempts {
                    tr {
                        th { "Attempt" } th.number { "Began at" } th.number { "Start-up" } th.number { (describe(history, Phase::Productive).1) }
                        th.number { "Steps" } th { "Nodes" } th { "End" }
                    }
                    @for attempt in &history.attempts[skipped..] {
                        @let seconds = |phase| duration(attempt.seconds_in(phase, history.seconds));
                        tr {
                            td {
                                (attempt.number)
                                @if has_roles { " of " (text(&attempt.role)) }
                                @if has_roles && attempt.ranks.len() == 1 { ", rank\u{a0}" (attempt.ranks.start) }
                            }
                            td.number { (duration(attempt.started)) }
                            td.number { (seconds(Phase::Starting)) }
                            td.number { (seconds(Phase::Productive)) }
                            td.number {
                                @if let Some(steps) = &attempt.steps {
                                    @if let Some(from) = steps.from { (from) " to " } (steps.to)
                                }
                            }
                            td { (nodes(attempt)) }
                            td { (text(&attempt.ending)) }
                        }
                    }
                } }
            }
        }
    }
}

fn output(history: &History) -> Markup {
    let skipped = history.events.len().saturating_sub(EVENTS_SHOWN);
    html! {
        @if history.output.is_empty() {
            p.quiet { "No worker has printed anything." }
        } @else {
            pre { @for line in &history.output { (text(&rows::output(line))) "\n" } }
        }
        @if !history.events.is_empty() {
            details {
                summary { "Events" @if skipped > 0 { " (the last " (EVENTS_SHOWN) ")" } }
                pre {
                    @for event in &history.events[skipped..] {
                        (print::local_time(event.time)) "  " (text(&event.kind.to_string())) "\n"
                    }
                }
            }
        }
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}
