//! How tasks and threads reach the main loop.

use std::sync::Arc;

/// Sends one type of message. All of an agent's senders feed one queue, so messages keep their order.
pub(crate) struct QueueSender<T>(Arc<dyn Fn(T) + Send + Sync>);

impl<T: 'static> QueueSender<T> {
    pub fn new(send: impl Fn(T) + Send + Sync + 'static) -> Self {
        Self(Arc::new(send))
    }

    pub fn send(&self, message: T) {
        (self.0)(message);
    }

    /// A sender of what `wrap` takes.
    pub fn with<U: 'static>(&self, wrap: impl Fn(U) -> T + Send + Sync + 'static) -> QueueSender<U> {
        let sender = self.clone();
        QueueSender::new(move |message| sender.send(wrap(message)))
    }
}

impl<T> Clone for QueueSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
