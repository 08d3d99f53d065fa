//! Talks to the run's store on a thread of its own, since a shared folder or an API server may hang.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use runyard_core::state::{Store, Versioned};
use runyard_gang::{Input, StoreReply};
use runyard_proto::control::Urgency;

use crate::sender::QueueSender;

pub(crate) struct StoreClient(mpsc::Sender<Option<Box<Versioned>>>);

impl StoreClient {
    /// A store that is not found for `deleted_after` was deleted, and nobody could see or cancel the run again.
    pub fn start(
        mut store: Box<dyn Store>,
        deleted_after: Duration,
        inputs: QueueSender<Input>,
        errors: QueueSender<io::Error>,
    ) -> io::Result<Self> {
        let (requests, queue) = mpsc::channel();
        std::thread::Builder::new().name("store".into()).spawn(move || {
            let mut missing_since = None;
            for request in queue {
                let answer = answer(store.as_mut(), request);
                let is_missing = answer.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
                missing_since = is_missing.then(|| missing_since.unwrap_or_else(Instant::now));
                if missing_since.is_some_and(|since| since.elapsed() > deleted_after) {
                    inputs.send(Input::Cancel(Urgency::Graceful));
                }
                let reply = answer.unwrap_or_else(|error| {
                    // Its words may quote the state.
                    tracing::debug!(error = %error.kind(), "the store has failed");
                    let reply =
                        StoreReply::Failed { message: error.to_string(), answered: is_an_answer(&error) };
                    errors.send(error);
                    reply
                });
                inputs.send(Input::Store(reply));
            }
        })?;
        Ok(Self(requests))
    }

    /// Saves a state, or with none loads the latest.
    pub fn ask(&self, request: Option<Box<Versioned>>) {
        let _ = self.0.send(request);
    }
}

/// Whether the store has refused, as against being out of reach.
fn is_an_answer(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    let refusals = [StorageFull, QuotaExceeded, FileTooLarge, ReadOnlyFilesystem, PermissionDenied, NotFound];
    refusals.contains(&error.kind()) || matches!(error.kind(), ConnectionRefused | ResourceBusy)
}

fn answer(store: &mut dyn Store, request: Option<Box<Versioned>>) -> io::Result<StoreReply> {
    if let Some(wanted) = request
        && let Some(version) = store.swap(&wanted.version, &wanted.state)?
    {
        return Ok(StoreReply::Saved { version });
    }
    Ok(StoreReply::Latest(Box::new(store.load()?)))
}
