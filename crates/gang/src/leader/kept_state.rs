//! Connects kept state to the rest of the leader.

use std::time::Duration;

use runyard_core::cause::{Cause, CauseKind};
use runyard_core::event::EventKind;
use runyard_core::state::Outcome;

use super::Leader;
use crate::Now;
use crate::kept_state::{Context, KeptState};

/// A file server that hangs must not keep a run from ending.
const LAST_WRITE: Duration = Duration::from_secs(3_600);
const NOTHING_KEPT: &str = "no trainer has kept any state; --keep-state is for the Trainer of Lightning or \
                            Transformers, and a loop of your own needs runyard.steps";

impl Leader {
    pub(super) fn with_kept_state(&mut self, now: Now, step: impl FnOnce(&mut KeptState, &mut Context<'_>)) {
        let mut cx = Context {
            now,
            plan: &self.plan,
            cache: &mut self.cache,
            membership: &self.membership,
            ids: &mut self.kept_state_ids,
            effects: Vec::new(),
            failure: None,
        };
        step(&mut self.kept_state, &mut cx);
        let Context { effects, failure, .. } = cx;
        self.carry_out(effects);
        failure.into_iter().for_each(|cause| self.fail(now, cause));
    }

    pub(super) fn flush(&mut self, role: usize) {
        if self.cache.progress().kept.is_some() {
            self.kept_state.flush(role);
        }
    }

    /// Call once no worker is left. Returns whether the nodes' memory is needed no more.
    pub(super) fn has_written_kept_state(&mut self, now: Now) -> bool {
        if self.last_write_by.is_none() {
            self.last_write_by = Some(now.clock + LAST_WRITE);
            (0..self.plan.roles.len()).for_each(|role| self.flush(role));
            self.with_kept_state(now, KeptState::advance);
            let has_kept = self.cache.progress().kept.as_ref().is_some_and(|kept| kept.step.is_some());
            if self.plan.recovery.keep_state && !has_kept {
                self.tell(EventKind::warning(NOTHING_KEPT));
                self.cache.warn(NOTHING_KEPT.to_owned());
            }
        }
        let is_out_of_time = self.last_write_by.is_some_and(|time| now.clock >= time);
        let error = match self.kept_state.flush_error() {
            _ if self.kept_state.is_flushing() && !is_out_of_time && !self.is_killed => return false,
            _ if self.kept_state.is_flushing() => {
                "the run ended before its kept state was written to the output folder"
            }
            Some(error) => error,
            None => return true,
        };
        // It may be all that the run has made.
        if self.outcome() == Some(&Outcome::Succeeded) {
            let cause = Cause::new(CauseKind::Start, error).exit_code(1);
            self.cache.progress_mut().outcome = Some(Outcome::Failed(cause.clone()));
            self.tell(EventKind::Failed { cause, consequence: false });
        } else {
            self.cache.warn(error.to_owned());
        }
        true
    }
}
