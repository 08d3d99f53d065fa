//! The few lines that say how a run stands, and why.

use runyard_core::cause::{Cause, CauseKind};
use runyard_core::stacks::Stack;
use runyard_core::state::RunState;
use runyard_core::steps::step_time;
use runyard_record::Record;

use super::{print, tasks};
use crate::Status;

/// Such as `train-7k2m9q failed after 3m2s and 2 restarts (exit status 1)`.
pub(super) fn headline(status: &Status) -> String {
    let (id, state) = (&status.id, status.state);
    let mut line = match (state, status.elapsed().map(print::duration)) {
        (RunState::Pending, _) => format!("{id} is pending"),
        (RunState::Running, elapsed) => format!("{id} has been running for {}", elapsed.unwrap_or_default()),
        (RunState::Cancelled | RunState::Lost, None) => format!("{id} was {state} before it began"),
        (RunState::Cancelled | RunState::Lost, Some(elapsed)) => format!("{id} was {state} after {elapsed}"),
        (_, None) => format!("{id} {state} before it began"),
        (_, Some(elapsed)) => format!("{id} {state} after {elapsed}"),
    };
    match status.restarts {
        0 => {}
        1 => line += ", with 1 restart",
        restarts => line += &format!(", with {restarts} restarts"),
    }
    if let Some(reason) = &status.reason {
        line += &format!(": {reason}");
    } else if let Some(task_counts) = status.tasks.as_ref().filter(|task_counts| task_counts.counts.total > 0)
    {
        line += &format!("; tasks: {}", task_counts.counts);
    }
    line
}

/// How its training stands, as names and values.
pub(super) fn training(status: &Status) -> Vec<(&'static str, String)> {
    let pace = status.step_seconds.map(|seconds| format!(", at {} a step", step_time(seconds)));
    let step = status.step.map(|step| ("step", format!("{step}{}", pace.unwrap_or_default())));
    let stall = status.stall.iter().map(|stall| {
        let time = print::duration(jiff::Timestamp::now().duration_since(stall.since));
        ("stalled", format!("for {time}: {}", print::plain(&stall.message)))
    });
    let stragglers = status.stragglers.iter().map(|straggler| ("straggler", straggler.to_string()));
    let kept = status.keep_every.map(|every| {
        let step = status.kept_step.map_or("none yet".to_owned(), |step| step.to_string());
        let interval = if every > 1 { format!("every {every} steps") } else { "at every step".to_owned() };
        let cost =
            status.keep_cost.map(|share| format!(", kept {interval} for {:.1}% of the time", share * 100.0));
        let written = status.written_step.filter(|step| Some(*step) != status.kept_step);
        let written = written.map(|step| format!("; the output folder has step {step}"));
        ("kept step", format!("{step}{}{}", cost.unwrap_or_default(), written.unwrap_or_default()))
    });
    step.into_iter().chain(kept).chain(stall).chain(stragglers).collect()
}

/// The cause, the end of the worker's stderr, and where to read on.
pub(super) fn explanation(status: &Status) -> Vec<String> {
    let failures = status.tasks.iter().flat_map(|task_counts| tasks::failures(task_counts, true));
    let Some(cause) = &status.cause else { return failures.collect() };
    let mut lines = vec![format!("  cause: {}", print::plain(&cause.to_string()))];
    lines.extend(cause.stderr.iter().map(|line| format!("    | {line}")));
    lines.extend(failures);
    if takes_calls(status) {
        lines.extend(status.advice.iter().map(|advice| format!("  help: {advice}")));
        lines.push(format!("  more: runyard logs {}", status.id));
        return lines;
    }
    let first_failed = status
        .tasks
        .as_ref()
        .and_then(|task_counts| task_counts.failures.iter().find(|group| group.count > 0)?.tasks.first());
    if let Some(task) = first_failed.filter(|_| cause.kind == CauseKind::Exit) {
        lines.extend(status.advice.iter().map(|advice| format!("  help: {advice}")));
        lines.push(format!("  help: `runyard resume {}` runs the tasks that have not succeeded", status.id));
        lines.push(format!("  more: runyard logs {} --task {task}", status.id));
        return lines;
    }
    lines.extend(
        status.advice.clone().or_else(|| advice(cause, status)).map(|advice| format!("  help: {advice}")),
    );
    lines.push(match (cause.rank, cause.attempt) {
        (Some(rank), Some(attempt)) if cause.kind != CauseKind::Start => {
            format!("  more: runyard logs {} --rank {rank} --attempt {attempt}", status.id)
        }
        _ => format!("  more: runyard logs {}", status.id),
    });
    lines
}

/// An Executor's calls end with their caller, so its run cannot be resumed.
fn takes_calls(status: &Status) -> bool {
    Record::at(&status.dir).plan().is_ok_and(|plan| plan.tasks.is_some_and(|tasks| tasks.takes_calls))
}

pub(super) fn advice(cause: &Cause, status: &Status) -> Option<String> {
    let id = &status.id;
    match cause.kind {
        _ if cause.advice().is_some() || takes_calls(status) => cause.advice().map(String::from),
        CauseKind::Hang => Some(format!(
            "`runyard stacks {id}` shows every stack; if the work was only slow, raise --hang-timeout or --startup-timeout"
        )),
        // Where no one node is to blame, no other could have taken its place.
        CauseKind::NodeLost if cause.node.is_some() => Some(format!(
            "`runyard resume {id}` starts it again; with --restarts, --spares or a range of nodes it would go on by itself"
        )),
        CauseKind::Timeout => Some(format!(
            "`runyard resume {id}` starts it again, with the same output folder; add --time for another limit"
        )),
        CauseKind::NodeLost | CauseKind::Preempted => {
            Some(format!("`runyard resume {id}` starts it again, with the same output folder"))
        }
        _ => None,
    }
}

/// Each group with its frames, the innermost first.
pub(super) fn stacks(groups: &[Stack]) -> Vec<String> {
    let mut lines = Vec::new();
    for (place, group) in groups.iter().enumerate() {
        let is_odd = place == 0 && groups.len() > 1 && runyard_core::stacks::odd_one(groups).is_some();
        lines.push(format!("{}{}", if is_odd { "the odd one out: " } else { "" }, group.sentence()));
        lines.extend(group.native.iter().chain(&group.frames).map(|frame| format!("    {frame}")));
        lines.extend(
            group.collective.iter().map(|collective| format!("  by the flight recorder, it {collective}")),
        );
        lines.extend(group.loader.first().map(|_| "  the DataLoader's worker:".to_owned()));
        lines.extend(group.loader.iter().map(|frame| format!("    {frame}")));
    }
    lines.iter().map(|line| print::plain(line)).collect()
}

/// Prints the end of a run on stderr, and returns the status to exit with.
pub(super) fn conclude(status: &Status, reporter: &dyn crate::Reporter) -> u8 {
    status.warnings.iter().for_each(|warning| reporter.warn(warning));
    print::note(&conclusion(status));
    exit_code(status)
}

pub(super) fn conclusion(status: &Status) -> String {
    let mut lines = vec![headline(status)];
    lines.extend(explanation(status));
    if let (Some(more), true) = (lines.last_mut(), status.cause.is_some()) {
        *more += &format!(", or runyard why {}", status.id);
    }
    lines.join("\n")
}

pub(super) fn exit_code(status: &Status) -> u8 {
    status.exit_code.unwrap_or(runyard_core::cause::exit::BROKEN)
}
