//! How the command line shows a job of tasks.

mod lines;
mod progress;

use std::time::Duration;

use runyard_core::task_counts::{Counts, FailureGroup, StageCounts, TaskCounts};
use runyard_core::units::Span;

pub(super) use self::lines::{LineFormat, Selection, TaskLines};
pub(super) use self::progress::WithProgress;
use super::print;

pub(super) const STAGES: [&str; 9] =
    ["STAGE", "TASKS", "WAITING", "RUNNING", "SUCCEEDED", "FAILED", "HELD BACK", "RETRIED", "MEAN TIME"];

pub(super) fn stage_row(stage: &StageCounts) -> [String; 9] {
    let Counts { total, waiting, running, succeeded, failed, held_back, retried } = stage.counts;
    let [total, waiting, running, succeeded, failed, held_back, retried] =
        [total, waiting, running, succeeded, failed, held_back, retried].map(|count| count.to_string());
    let mean = stage.mean_seconds().map(|seconds| match seconds {
        ..0.1 => format!("{:.1}ms", seconds * 1e3),
        ..60.0 => format!("{seconds:.1}s"),
        _ => Span(Duration::from_secs(seconds as u64)).to_string(),
    });
    let total = if stage.counted { total } else { "?".to_owned() };
    [
        stage.name.clone(),
        total,
        waiting,
        running,
        succeeded,
        failed,
        held_back,
        retried,
        mean.unwrap_or_default(),
    ]
}

pub(super) fn print_stages(task_counts: &TaskCounts) -> std::io::Result<()> {
    print::table([STAGES.map(String::from)].into_iter().chain(task_counts.stages.iter().map(stage_row)))
}

/// Such as `encode/3, encode/7 and 12 more`.
pub(super) fn named(group: &FailureGroup) -> String {
    match group.count.saturating_sub(group.tasks.len() as u32) {
        0 => group.tasks.join(", "),
        more => format!("{} and {more} more", group.tasks.join(", ")),
    }
}

/// Failures that no group of the counts has.
pub(super) fn ungrouped(task_counts: &TaskCounts) -> u32 {
    task_counts.counts.failed.saturating_sub(task_counts.failures.iter().map(|group| group.count).sum())
}

/// Each group of failures, and with `stderr` the last words of the largest one's first task.
pub(super) fn failures(task_counts: &TaskCounts, stderr: bool) -> Vec<String> {
    let mut lines = Vec::new();
    for (place, group) in task_counts.failures.iter().filter(|group| group.count > 0).enumerate() {
        lines.push(format!("  {} failed: {}", group.count, print::plain(&group.message)));
        lines.push(format!("    {}", named(group)));
        let last_words = group.stderr.iter().filter(|_| stderr && place == 0 && group.stderr.len() > 1);
        lines.extend(last_words.map(|line| format!("    | {}", print::visible(line))));
    }
    lines.extend(
        Some(ungrouped(task_counts))
            .filter(|rest| *rest > 0)
            .map(|rest| format!("  {rest} failed with other messages")),
    );
    lines
}
