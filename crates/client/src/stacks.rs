//! Asks a live run for its workers' stacks. The question goes through the store and the answer comes as an event, so
//! the client needs no route to any node.

use std::time::{Duration, Instant};

use runyard_backend::{Error, Result};
use runyard_core::Invalid;
use runyard_core::event::{Event, EventKind};
use runyard_core::stacks::Stack;
use runyard_core::state::RunState;
use runyard_record::Filter;

use crate::Run;

/// The leader may take one renewal to see the question and 35 s to answer it, and NFS a minute to show that.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(115);
const POLL: Duration = Duration::from_millis(50);

impl Run {
    /// Where the workers are, the most suspect group first. For a run that has ended, where they last were seen.
    pub fn stacks(&mut self) -> Result<Vec<Stack>> {
        if self.plan().is_ok_and(|plan| plan.tasks.is_some()) {
            let invalid = Invalid::new(format!(
                "{} is a job of tasks, and stacks are taken of workers only",
                self.id()
            ));
            return Err(invalid
                .help("`runyard logs --task` shows a task's output, and a time-out ends one that hangs")
                .into());
        }
        let state = self.reconcile()?.state;
        if state == RunState::Running {
            self.record().ensure_own()?;
            return self.ask_for_stacks();
        }
        let events =
            if state.has_ended() { self.fetch_logs().and_then(|()| self.events())? } else { Vec::new() };
        let none = Invalid::new(format!("{} is {state}, so it has no workers to look at", self.id()))
            .help(format!("see `runyard why {}`", self.id()));
        Ok(last_stacks(events, |_| true).ok_or(none)?)
    }

    fn ask_for_stacks(&mut self) -> Result<Vec<Stack>> {
        let backend = self.backend()?;
        self.fetch_logs()?;
        // Requests are numbered afresh after a resume, so earlier answers are read past.
        let mut reader = self.record().reader(Filter::default());
        reader.events()?;
        let _watch = backend.live().watch(&self.view.launched, std::sync::Arc::new(|| ()))?;
        let (ours, deadline) =
            (backend.live().ask_for_stacks(&self.view.launched)?, Instant::now() + ANSWER_TIMEOUT);
        while Instant::now() < deadline {
            self.view.reload()?;

            match last_stacks(reader.events()?, |request| request >= Some(ours)) {
                Some(groups) => return Ok(groups),
                None if self.view.state.run_state() != RunState::Running => return Ok(Vec::new()),
                None => std::thread::sleep(POLL),
            }
        }
        Err(Error::backend_with_help(
            format!("the agents of {} have not answered", self.id()),
            format!("they may have lost their leader; see `runyard why {}`", self.id()),
        ))
    }
}

fn last_stacks(events: Vec<Event>, is_wanted: impl Fn(Option<u32>) -> bool) -> Option<Vec<Stack>> {
    events.into_iter().rev().find_map(|event| match event.kind {
        EventKind::Stacks { groups, request, .. } if is_wanted(request) => Some(groups),
        _ => None,
    })
}
