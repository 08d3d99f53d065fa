//! The drivers for tasks: the leader's [`dispatcher`], and each node's [`runner`].
//!
//! They talk on connections of their own, and neither runs on an agent's main thread, so tasks delay no heartbeat.

pub(crate) mod dispatcher;
pub(crate) mod handover;
pub mod runner;

use std::time::Duration;

use runyard_core::plan::StagePlan;
use runyard_core::task_counts::{Counts, StageCounts};
use runyard_core::units::Amount;
use runyard_tasks::{Capacity, ResourceRequest, StageTotals};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// A runner's first message. Batches of orders and of reports follow.
#[derive(Debug, Serialize, Deserialize)]
struct RunnerHello {
    node: u32,
    attempt: u32,
    capacity: Capacity,
}

/// The payload of a command's result, if it has failed.
#[derive(Debug, Default, Serialize, Deserialize)]
struct FailurePayload {
    message: String,
    /// The message with `{}` for the task's item, if it has that.
    pattern: Option<String>,
    stderr: Vec<String>,
}

fn need_of(stage: &StagePlan) -> ResourceRequest {
    ResourceRequest {
        cpus: stage.resources.cpus.map(Amount::thousandths),
        gpus: stage.resources.gpus.map_or(0, Amount::thousandths),
        memory: stage.resources.memory.map(|memory| memory.0),
    }
}

fn stage_counts(
    name: &str,
    totals: StageTotals,
    (retried, seconds): (u32, f64),
    counted: bool,
) -> StageCounts {
    let StageTotals { running, succeeded, failed, held_back, .. } = totals;
    let (total, waiting) = (totals.total - totals.cancelled, totals.total - totals.ended() - running);
    let counts = Counts { total, waiting, running, succeeded, failed, held_back, retried };
    StageCounts { name: name.to_owned(), counts, counted, seconds: (seconds * 1e3).round() / 1e3 }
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
