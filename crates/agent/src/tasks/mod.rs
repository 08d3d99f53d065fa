//! The drivers for tasks: the lead's [`dispatcher`], and each node's [`runner`].
//!
//! They talk on connections of their own, and neither runs on an agent's main thread, so tasks delay no heartbeat.

pub(crate) mod dispatcher;
pub mod runner;
pub mod values;

use std::time::Duration;

use runyard_core::plan::StagePlan;
use runyard_core::units::Amount;
use runyard_tasks::{Capacity, Need};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// A batch of orders or reports is sent in frames of about this much payload.
const FRAME_BYTES: usize = 1 << 20;
const FRAME_ENTRIES: usize = 4_096;

/// A runner's first message. Batches of orders and of reports follow.
#[derive(Debug, Serialize, Deserialize)]
struct Hello {
    node: u32,
    attempt: u32,
    capacity: Capacity,
}

/// The payload of a command's result, if it has failed.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Trouble {
    message: String,
    /// The message with `{}` for the task's item, if it has that.
    pattern: Option<String>,
    stderr: Vec<String>,
}

fn need_of(stage: &StagePlan) -> Need {
    Need {
        cpus: stage.resources.cpus.map(Amount::thousandths),
        gpus: stage.resources.gpus.map_or(0, Amount::thousandths),
        memory: stage.resources.memory.map(|memory| memory.0),
    }
}

/// Splits a batch so that no frame passes the wire's limit unless one payload does.
pub fn frames<T>(mut batch: &[T], payload: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let sizes = batch.iter().take(FRAME_ENTRIES).scan(0, |bytes, entry| {
            *bytes += payload(entry);
            Some(*bytes)
        });
        let count = sizes.take_while(|bytes| *bytes <= FRAME_BYTES).count().max(1);
        batch.split_off(..count)
    })
}

/// A timer that is touched only when its time changes, which is far less often than its loop turns.
struct Alarm(std::pin::Pin<Box<tokio::time::Sleep>>);

impl Alarm {
    fn new() -> Self {
        Self(Box::pin(tokio::time::sleep(Duration::ZERO)))
    }

    async fn at(&mut self, time: Option<Instant>) {
        let Some(time) = time else { return std::future::pending().await };
        if self.0.deadline() != time {
            self.0.as_mut().reset(time);
        }
        self.0.as_mut().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_payloads_get_frames_of_their_own() {
        let batch = [1, 2, 5 * FRAME_BYTES, FRAME_BYTES - 1, 1, 1];
        assert_eq!(Vec::from_iter(frames(&batch, |bytes| *bytes).map(<[_]>::len)), [2, 1, 2, 1]);
    }
}
