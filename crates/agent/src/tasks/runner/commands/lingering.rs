//! Tasks that have succeeded and left processes running, such as an upload. Those have the grace, as a worker's do.

use std::time::Instant;

use runyard_core::units::Span;
use runyard_host::processes::{self, Table};

use super::Commands;
use crate::worker::leftovers::LeftoverAction;

impl Commands {
    fn lingering(&self) -> Vec<i32> {
        self.processes
            .iter()
            .filter(|(_, process)| process.leftovers.is_some())
            .map(|(pid, _)| *pid)
            .collect()
    }

    /// Call when an orphan has ended.
    pub(super) fn finish_emptied_groups(&mut self) {
        for pid in self.lingering() {
            if self.stop.is_none() && !processes::group_exists(pid) {
                self.finish(pid);
            }
        }
    }

    pub(super) fn judge_leftovers(&mut self) {
        let table = std::cell::LazyCell::new(Table::read);
        for pid in self.lingering() {
            let group = Vec::from_iter(table.all().filter(|process| process.pgrp == pid));
            let Some(process) = self.processes.get_mut(&pid) else { continue };
            let session = group.first().map_or(0, |first| first.session);
            let verdict =
                process.leftovers.as_mut().map(|it| it.judge(Instant::now(), 0, session, &group, false));
            match verdict {
                Some(LeftoverAction::Wait(_)) => continue,
                Some(LeftoverAction::CutShort(_)) => {
                    let remark = format!(
                        "what this task left running was cut short; if its work matters, wait for it in the task, or \
                         raise --grace from {}",
                        Span(self.config.grace)
                    );
                    self.output.remark(&process.name, process.attempt, &remark);
                }
                _ => {}
            }
            self.finish(pid);
        }
    }
}
