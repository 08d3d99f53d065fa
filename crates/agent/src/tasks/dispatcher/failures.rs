//! Groups failed tasks by their message.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use runyard_core::task_counts::FailureGroup;
use runyard_tasks::journal::JournalEntry;

/// The largest groups have their details kept. Of the others there is a count, by which they may join those.
const GROUPS_TRACKED: usize = 200;
const MESSAGES_COUNTED: usize = 900_000;
const GROUPS_SHOWN: usize = 8;
const TASKS_NAMED: usize = 5;
const STDERR_LINES: usize = 8;

struct Group {
    key: u64,
    stage: String,
    /// The first task's.
    message: String,
    pattern: Option<String>,
    shown: FailureGroup,
}

#[derive(Default)]
pub(super) struct Failures {
    groups: Vec<Group>,
    counts: HashMap<u64, u32>,
}

fn key(stage: &str, message: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((stage, message))
}

impl Failures {
    pub fn add(&mut self, entry: &JournalEntry, stderr: &[String]) {
        let stage = entry.task.split('/').next().unwrap_or_default();
        let message = entry.message.clone().unwrap_or_default();
        let is_alike = |group: &&mut Group| {
            group.stage == stage
                && (group.message == message || (entry.pattern.is_some() && group.pattern == entry.pattern))
        };
        if let Some(Group { message: first, pattern, shown, .. }) = self.groups.iter_mut().find(is_alike) {
            shown.count += 1;
            shown.tasks.extend((shown.tasks.len() < TASKS_NAMED).then(|| entry.task.clone()));
            pattern
                .iter()
                .filter(|_| *first != message)
                .for_each(|pattern| shown.message.clone_from(pattern));
            return;
        }
        let key = key(stage, entry.pattern.as_ref().unwrap_or(&message));
        let count = self.counts.remove(&key).unwrap_or(0) + 1;
        if self.groups.len() == GROUPS_TRACKED {
            let smallest = (0..GROUPS_TRACKED).rev().min_by_key(|place| self.groups[*place].shown.count);
            let Some(smaller) = smallest.filter(|place| self.groups[*place].shown.count < count) else {
                return self.remember(key, count);
            };
            let Group { key, shown, .. } = self.groups.remove(smaller);
            self.remember(key, shown.count);
        }
        let shown = FailureGroup {
            message: entry.pattern.clone().filter(|_| count > 1).unwrap_or_else(|| message.clone()),
            count,
            tasks: vec![entry.task.clone()],
            node: entry.node.clone(),
            stderr: stderr[stderr.len().saturating_sub(STDERR_LINES)..].to_vec(),
        };
        self.groups.push(Group {
            key,
            stage: stage.to_owned(),
            message,
            pattern: entry.pattern.clone(),
            shown,
        });
    }

    fn remember(&mut self, key: u64, count: u32) {
        if self.counts.len() >= MESSAGES_COUNTED {
            // Misra and Gries: a message that is more than one failure in so many outlasts this.
            self.counts.retain(|_, count| {
                *count -= 1;
                *count > 0
            });
        }
        self.counts.insert(key, count);
    }

    pub fn largest(&self) -> Vec<FailureGroup> {
        let mut groups: Vec<&FailureGroup> = self.groups.iter().map(|group| &group.shown).collect();
        groups.sort_by_key(|group| std::cmp::Reverse(group.count));
        groups.into_iter().take(GROUPS_SHOWN).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use runyard_tasks::journal::TaskMark;

    use super::*;

    #[test]
    fn the_commonest_failure_is_counted_in_full_among_any_number_of_others() {
        let mut failures = Failures::default();
        for number in 1..=3_000 {
            let message = if number % 300 == 0 { "disk full".to_owned() } else { format!("odd {number}") };
            let entry = JournalEntry::new(format!("map/{number}"), TaskMark::Failed, 0, 0);
            failures.add(&JournalEntry { message: Some(message), ..entry }, &[]);
        }
        let commonest = &failures.largest()[0];
        assert_eq!((commonest.message.as_str(), commonest.count), ("disk full", 10));
    }
}
