//! The leader's copy of the run's state. Every write of it also renews the lease.

use std::time::Duration;

use runyard_core::kept_state::Kept;
use runyard_core::state::{Lease, Progress, State, Versioned};
use runyard_core::steps::StepProgress;
use runyard_core::task_counts::TaskCounts;

use crate::{Action, Now, StoreReply};

const RETRY: Duration = Duration::from_secs(2);
const WARNINGS_KEPT: usize = 8;

/// Counts changes to the state.
pub(super) type Revision = u64;

#[derive(Debug)]
pub(super) struct StateCache {
    latest: Versioned,
    revision: Revision,
    /// The newest revision that the store has taken, and the newest that it has taken or failed to take.
    saved: Revision,
    tried: Revision,
    in_flight: Option<(Revision, Duration)>,
    /// When the last write that succeeded was sent.
    pub renewed: Duration,
    /// When the last write that the store answered was sent, though it may have refused it.
    pub answered: Duration,
    next_write: Duration,
    pub renewal: Duration,
    /// When this leader began to run the roles, and how long they had run before.
    clock: Option<(Duration, Duration)>,
    /// The store shows another leader, or an end that a client wrote.
    pub deposed: bool,
}

impl StateCache {
    pub fn new(latest: Versioned, renewed: Duration, renewal: Duration) -> Self {
        Self {
            latest,
            revision: 0,
            saved: 0,
            tried: 0,
            in_flight: None,
            renewed,
            answered: renewed,
            next_write: renewed + renewal,
            renewal,
            clock: None,
            deposed: false,
        }
    }

    pub fn state(&self) -> &State {
        &self.latest.state
    }

    pub fn progress(&self) -> &Progress {
        &self.latest.state.progress
    }

    pub fn progress_mut(&mut self) -> &mut Progress {
        self.revision += 1;
        &mut self.latest.state.progress
    }

    pub fn lease_mut(&mut self) -> Option<&mut Lease> {
        self.revision += 1;
        self.latest.state.lease.as_mut()
    }

    pub fn end(&mut self, now: Now) {
        self.progress_mut().waiting = None;
        self.latest.state.ended = Some(now.wall);
    }

    /// Gives up the lease with no worker left, so that the next leader need wait for nothing.
    pub fn release(&mut self, requeued: bool) {
        self.latest.state.lease = None;
        let progress = self.progress_mut();
        progress.roster.clear();
        if let Some(wait) = progress.waiting.as_mut().filter(|_| requeued) {
            (wait.requeued, progress.allocated) = (true, None);
            progress.requeues += 1;
        }
    }

    /// Keeps a message for `status` and `why` to show.
    pub fn warn(&mut self, message: String) {
        let warnings = &self.progress().warnings;
        if warnings.len() < WARNINGS_KEPT && !warnings.contains(&message) {
            self.progress_mut().warnings.push(message);
        }
    }

    /// It goes to the store with the next write, and calls for none.
    pub fn note_counts(&mut self, task_counts: TaskCounts) {
        self.latest.state.progress.tasks = Some(task_counts);
    }

    /// A change goes to the store with the next write, and calls for none.
    pub fn steps_mut(&mut self) -> &mut Option<StepProgress> {
        &mut self.latest.state.progress.steps
    }

    /// The same.
    pub fn kept_mut(&mut self) -> Option<&mut Kept> {
        self.latest.state.progress.kept.as_mut()
    }

    pub fn start_clock(&mut self, now: Now) {
        self.clock = Some((now.clock, self.progress().ran));
    }

    /// The run's running time, over all its leaders.
    pub fn ran(&self, now: Now) -> Duration {
        self.clock.map_or(self.progress().ran, |(since, before)| before + (now.clock - since))
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// A failed write counts: a full disk must not keep workers from restarting.
    pub fn has_tried(&self, revision: Revision) -> bool {
        self.tried >= revision
    }

    pub fn has_saved(&self, revision: Revision) -> bool {
        self.saved >= revision
    }

    pub fn is_saved(&self) -> bool {
        self.has_saved(self.revision)
    }

    /// A write also finds out what a client has changed.
    pub fn write_now(&mut self, now: Now) {
        (self.next_write, self.revision) = (now.clock, self.revision + 1);
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.in_flight.is_none().then_some(self.next_write)
    }

    pub fn advance(&mut self, now: Now, out: &mut Vec<Action>) {
        if self.in_flight.is_none() && (self.revision > self.tried || now.clock >= self.next_write) {
            if let Some(lease) = &mut self.latest.state.lease {
                lease.renewed = now.wall;
            }
            self.latest.state.progress.ran = self.ran(now);
            self.in_flight = Some((self.revision, now.clock));
            out.push(Action::Save(Box::new(self.latest.clone())));
        }
    }

    pub fn on_reply(&mut self, now: Now, reply: StoreReply) {
        let Some((revision, sent)) = self.in_flight.take() else { return };
        if !matches!(reply, StoreReply::Failed { answered: false, .. }) {
            self.answered = sent;
        }
        match reply {
            StoreReply::Saved { version } => {
                self.latest.version = version;
                (self.saved, self.tried, self.renewed, self.next_write) =
                    (revision, revision, sent, sent + self.renewal);
            }
            StoreReply::Failed { .. } => (self.tried, self.next_write) = (revision, now.clock + RETRY),
            StoreReply::Latest(stored) => {
                let ours = &mut self.latest.state;
                self.deposed |= stored.state.epoch > ours.epoch
                    || stored.state.launch != ours.launch
                    || (stored.state.ended.is_some() && stored.state.ended != ours.ended);
                ours.cancel |= stored.state.cancel;
                ours.kill |= stored.state.kill;
                ours.stacks_asked = stored.state.stacks_asked;
                self.latest.version = stored.version;
                self.next_write = now.clock;
            }
        }
    }
}
