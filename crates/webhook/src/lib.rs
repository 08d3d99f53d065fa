//! Tells a webhook of a run's end, restarts and stalls. Nothing here may show its URL.

mod endpoint;
mod ends;
mod message;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use runyard_core::Plan;
use runyard_core::event::EventKind;
use runyard_core::job::Webhook;
use runyard_core::state::State;
use runyard_core::sync::lock;
use runyard_host::Environment;

use self::endpoint::Endpoint;
pub use self::ends::{NotifyingStore, tell_untold_end};
use self::message::Message;

/// The longest that a run's end waits for the webhook.
const END_WAIT: Duration = Duration::from_secs(4);
/// How long a message waits for earlier ones, so that they arrive in order unless the webhook is slow.
const TURN_WAIT: Duration = Duration::from_secs(1);

/// Sends each message on a thread of its own.
#[derive(Clone)]
pub struct Notifier(Arc<Shared>);

struct Shared {
    endpoint: Endpoint,
    run_id: String,
    name: String,
    warn: Box<dyn Fn(String) + Send + Sync>,
    /// The messages that are under way, the oldest first.
    pending: Mutex<Vec<Arc<Message>>>,
    settled: Condvar,
}

impl Notifier {
    pub fn new(
        webhook: Webhook,
        plan: &Plan,
        environment: &Environment,
        warn: impl Fn(String) + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Shared {
            endpoint: Endpoint::new(webhook, plan, environment),
            run_id: plan.run_id.clone(),
            name: plan.name.clone(),
            warn: Box::new(warn),
            pending: Mutex::default(),
            settled: Condvar::new(),
        }))
    }

    /// Returns at once. Events other than restarts and stalls are not sent.
    pub fn tell_event(&self, event: &EventKind, state: &State) {
        if let Some(message) = Message::of_event(&self.0.run_id, &self.0.name, event, state) {
            self.send(message);
        }
    }

    /// Returns within a few seconds.
    pub fn tell_end(&self, state: &State) {
        self.send(Message::of_end(&self.0.run_id, &self.0.name, state));
        self.finish(END_WAIT);
    }

    /// Waits for the messages that are under way, and gives up on those that take longer.
    pub fn finish(&self, limit: Duration) {
        let mut pending = self.0.wait(limit, |pending| !pending.is_empty());
        pending.drain(..).for_each(|message| self.0.report(&message, "it did not answer in time"));
    }

    fn send(&self, message: Message) {
        let message = Arc::new(message);
        lock(&self.0.pending).push(message.clone());
        let (shared, own) = (self.0.clone(), message.clone());
        let deliver = move || {
            drop(shared.wait(TURN_WAIT, |pending| pending.first().is_some_and(|it| !Arc::ptr_eq(it, &own))));
            shared.settle(&own, shared.endpoint.post(&own.json));
        };
        if let Err(error) = std::thread::Builder::new().name("webhook".into()).spawn(deliver) {
            self.0.settle(&message, Err(error.to_string()));
        }
    }
}

impl Shared {
    fn wait(
        &self,
        limit: Duration,
        must_wait: impl FnMut(&mut Vec<Arc<Message>>) -> bool,
    ) -> MutexGuard<'_, Vec<Arc<Message>>> {
        let waited = self.settled.wait_timeout_while(lock(&self.pending), limit, must_wait);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn settle(&self, message: &Arc<Message>, result: Result<(), String>) {
        let mut pending = lock(&self.pending);
        let Some(place) = pending.iter().position(|it| Arc::ptr_eq(it, message)) else { return };
        pending.remove(place);
        match result {
            Ok(()) => tracing::debug!(event = message.event, "the webhook was told"),
            Err(reason) => self.report(message, &reason),
        }
        self.settled.notify_all();
    }

    fn report(&self, message: &Message, reason: &str) {
        (self.warn)(format!("the webhook did not take the notice of the run's {}: {reason}", message.event));
    }
}
