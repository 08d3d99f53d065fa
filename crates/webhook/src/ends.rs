//! Sees to it that an end is told once, whoever writes it.

use std::io;

use runyard_core::state::{self, Outcome, State, Store, Versioned};
use runyard_host::Environment;
use runyard_record::Record;

use crate::Notifier;

/// Tells of an end just before it is written, since a client that sees the end releases the nodes.
pub struct NotifyingStore {
    store: Box<dyn Store>,
    notifier: Notifier,
    has_told: bool,
}

impl NotifyingStore {
    pub fn new(store: Box<dyn Store>, notifier: Notifier) -> Self {
        Self { store, notifier, has_told: false }
    }
}

impl Store for NotifyingStore {
    fn load(&mut self) -> io::Result<Versioned> {
        self.store.load()
    }

    fn swap(&mut self, expected: &str, state: &State) -> io::Result<Option<String>> {
        if state.ended.is_none() {
            return self.store.swap(expected, state);
        }
        if !self.has_told {
            // Another may have taken the lead, or written an end. A store that fails does not keep the end secret.
            if self.store.load().is_ok_and(|latest| latest.version != expected) {
                return Ok(None);
            }
            self.has_told = true;
            self.notifier.tell_end(state);
        }
        let mut state = state.clone();
        state.notified = true;
        self.store.swap(expected, &state)
    }
}

/// For a launch that has no agent left to do it. `otherwise` stands in for an end that is not yet written.
pub fn tell_untold_end(record: &Record, launch: u32, otherwise: Option<Outcome>, environment: &Environment) {
    let Ok(Some(webhook)) = record.webhook() else { return };
    let mut untold = None;
    let claimed = state::update(&mut record.store(), |state| {
        let has_ended = state.ended.is_some() || otherwise.is_some();
        // Whoever cancels a sweep needs no word of each point that never began.
        let is_news = !state.cancel || state.progress.started.is_some();
        untold = (state.launch == launch && has_ended && is_news && !state.notified).then(|| state.clone());
        state.notified |= untold.is_some();
    });
    let (Ok(_), Some(mut state), Ok(plan)) = (claimed, untold, record.plan()) else { return };
    otherwise.into_iter().for_each(|outcome| state.close(outcome));
    let id = plan.run_id.clone();
    Notifier::new(webhook, &plan, environment, move |warning| tracing::warn!("{id}: {warning}"))
        .tell_end(&state);
}
