//! How tasks and threads reach the main loop.

use std::sync::Arc;

/// Sends one type of message. All of an agent's senders feed one queue, so messages keep their order.
pub(crate) struct Sender<T>(Arc<dyn Fn(T) + Send + Sync>);

impl<T: 'static> Sender<T> {
    pub fn new(send: impl Fn(T) + Send + Sync + 'static) -> Self {
        Self(Arc::new(send))
    }

    pub fn send(&self, message: T) {
        (self.0)(message);
    }

    /// A sender of what `wrap` takes.
    pub fn with<U: 'static>(&self, wrap: impl Fn(U) -> T + Send + Sync + 'static) -> Sender<U> {
        let sender = self.clone();
        Sender::new(move |message| sender.send(wrap(message)))
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
