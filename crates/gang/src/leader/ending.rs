//! The two ways in which a leader finishes: the run ends, or it is left for other agents to go on with.

use runyard_core::cause::{Cause, CauseKind, exit};
use runyard_core::event::EventKind;
use runyard_core::state::{Outcome, Wait};
use runyard_proto::control::{LeaderCommand, Urgency};

use super::Leader;
use crate::timing::LAST_SAVE;
use crate::{Now, OWN, log};

/// Allocations in a row with no worker started. A busy cluster may take many; any other reason will not pass by itself.
const PREEMPTED_TRIES: u32 = 50;
const OTHER_TRIES: u32 = 3;

/// Who gives up their nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Departure {
    /// And any others that are being taken away. The rest find a new leader.
    Leader,
    All,
}

impl Leader {
    pub(super) fn cancel(&mut self, now: Now, urgency: Urgency) {
        self.conclude(now, Outcome::Cancelled);
        if urgency == Urgency::Immediate {
            self.is_killed = true;
            self.with_work(now, |work, _| work.kill_all());
        }
    }

    pub(super) fn fail(&mut self, now: Now, cause: Cause) {
        if self.outcome().is_none() {
            self.tell(EventKind::Failed { cause: cause.clone(), consequence: false });
            self.conclude(now, Outcome::Failed(cause));
        }
    }

    /// For a cause that is no worker's doing, so that a resume finds their last step.
    pub(super) fn fail_with_checkpoint(&mut self, now: Now, cause: Cause) {
        if self.outcome().is_none() {
            let signal = self.plan.recovery.signal;
            self.with_work(now, |work, cx| work.shut_down(cx, Some(signal)));
            self.fail(now, cause);
        }
    }

    /// The first outcome stands.
    pub(super) fn conclude(&mut self, now: Now, outcome: Outcome) {
        if self.outcome().is_none() && !self.dismissed {
            tracing::debug!(outcome = %crate::log::variant(&outcome), "ending the run");
            self.cache.progress_mut().outcome = Some(outcome);
            self.leave_by = None;
            self.with_work(now, |work, cx| work.shut_down(cx, None));
        }
    }

    /// Stops the workers in order to give up nodes. With `checkpoint`, that is no fault's doing.
    pub(super) fn depart(&mut self, now: Now, departure: Departure, cause: Cause, checkpoint: bool) {
        if self.outcome().is_some() || self.leave_by.is_some() {
            return;
        }
        let was_departing = self.departure.is_some();
        self.departure = self.departure.max(Some(departure));
        if was_departing {
            return;
        }
        if !self.count_allocation(now, &cause) {
            return;
        }
        log::decision(&format_args!("giving up nodes: {departure:?}"), &cause);
        // Written at once, since the scheduler may not wait for the workers.
        let wait = self.cache.progress_mut().waiting.insert(Wait::new(cause.clone()));
        wait.signalled = checkpoint && cause.kind == CauseKind::Preempted;
        let signal = checkpoint.then_some(self.plan.recovery.signal);
        if checkpoint && self.work.as_ref().is_some_and(|work| work.has_workers()) {
            self.tell(EventKind::Interrupted { reason: self.plan.checkpoint_notice(), cause: Some(cause) });
        }
        self.with_work(now, |work, cx| work.shut_down(cx, signal));
    }

    /// Call as one ends. Fails the run, and returns false, if too many have passed with no worker started.
    pub(super) fn count_allocation(&mut self, now: Now, cause: &Cause) -> bool {
        let idle = self.cache.progress().idle_allocations;
        if idle < if cause.kind == CauseKind::Preempted { PREEMPTED_TRIES } else { OTHER_TRIES } {
            self.cache.progress_mut().idle_allocations += 1;
            return true;
        }
        let mut cause = cause.clone();
        cause.message += &format!("; {idle} allocations in a row have started no worker");
        self.fail(now, cause);
        false
    }

    /// Writes the last state once no worker is left anywhere, and then lets the agents go.
    pub(super) fn finish(&mut self, now: Now) {
        if (self.outcome().is_none() && self.departure.is_none())
            || self.dismissed
            || !self.fences.is_empty()
            || self.work.as_ref().is_some_and(|work| work.has_workers())
            || !self.has_written_kept_state(now)
        {
            return;
        }
        let code = self.outcome().map(Outcome::exit_code);
        let all_go = code.is_some() || self.departure == Some(Departure::All);
        let leave_by = *self.leave_by.get_or_insert_with(|| {
            match code {
                Some(_) => self.cache.end(now),
                None => self.cache.release(all_go),
            }
            now.clock + LAST_SAVE
        });
        if !self.cache.is_saved() && now.clock < leave_by {
            return;
        }
        self.dismissed = true;
        if let Some(code) = code.filter(|_| !self.cache.is_saved()) {
            let end = if code == 0 { "succeeded".to_owned() } else { format!("ended with status {code}") };
            self.tell(EventKind::warning(format!("the run has {end}, but its record cannot say so")));
        }
        if let Some(wait) = self.cache.progress().waiting.clone().filter(|_| code.is_none() && all_go) {
            self.tell(EventKind::Requeued { cause: wait.cause });
        }
        let goes = |node, connection| all_go || connection == OWN || !self.membership.is_present(node);
        let going = self.membership.entries().filter(|(node, entry)| goes(*node, entry.connection));
        for connection in going.map(|(_, entry)| entry.connection).collect::<Vec<_>>() {
            self.send(connection, LeaderCommand::Exit { code: code.unwrap_or(exit::REQUEUED) });
        }
    }
}
