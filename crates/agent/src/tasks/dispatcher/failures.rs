//! Groups failed tasks by their message.

use runyard_core::tally::FailureGroup;
use runyard_tasks::journal::Entry;

/// Messages that come after this many others are counted only in the stage's total.
const GROUPS_TRACKED: usize = 200;
const GROUPS_SHOWN: usize = 8;
const TASKS_NAMED: usize = 5;
const STDERR_LINES: usize = 8;

struct Group {
    stage: String,
    /// The first task's.
    message: String,
    pattern: Option<String>,
    shown: FailureGroup,
}

#[derive(Default)]
pub(super) struct Failures(Vec<Group>);

impl Failures {
    pub fn add(&mut self, entry: &Entry, stderr: &[String]) {
        let stage = entry.task.split('/').next().unwrap_or_default();
        let message = entry.message.clone().unwrap_or_default();
        let is_alike = |group: &&mut Group| {
            group.stage == stage
                && (group.message == message || (entry.pattern.is_some() && group.pattern == entry.pattern))
        };
        if let Some(Group { message: first, pattern, shown, .. }) = self.0.iter_mut().find(is_alike) {
            shown.count += 1;
            shown.tasks.extend((shown.tasks.len() < TASKS_NAMED).then(|| entry.task.clone()));
            pattern
                .iter()
                .filter(|_| *first != message)
                .for_each(|pattern| shown.message.clone_from(pattern));
        } else if self.0.len() < GROUPS_TRACKED {
            let shown = FailureGroup {
                message: message.clone(),
                count: 1,
                tasks: vec![entry.task.clone()],
                node: entry.node.clone(),
                stderr: stderr[stderr.len().saturating_sub(STDERR_LINES)..].to_vec(),
            };
            self.0.push(Group { stage: stage.to_owned(), message, pattern: entry.pattern.clone(), shown });
        }
    }

    pub fn largest(&self) -> Vec<FailureGroup> {
        let mut groups: Vec<&FailureGroup> = self.0.iter().map(|group| &group.shown).collect();
        groups.sort_by_key(|group| std::cmp::Reverse(group.count));
        groups.into_iter().take(GROUPS_SHOWN).cloned().collect()
    }
}
