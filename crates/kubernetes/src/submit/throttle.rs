//! Holds a sweep's Jobs back until it is their turn, with no client.
//!
//! Kubernetes has no limit that spans Jobs. So they are made suspended, and one small pod, the throttle, lets them start.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::time::{Duration, Instant};

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::ListParams;
use runyard_backend::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::cluster::{Cluster, ask, block_on};
use crate::api::{names, pods};

pub(crate) const SWEEP: &str = "runyard/sweep";
/// On a Job that waits for its turn.
pub(crate) const HELD: &str = "runyard/held";
/// On such a Job: the Kueue queue that it joins in its turn.
const NEXT_QUEUE: &str = "runyard/queue";
/// Kueue admits nothing from a queue that does not exist. It would put a Job that names none in its default queue.
const NO_SUCH_QUEUE: &str = "runyard-waits-for-its-turn";
const ORDERS_KEY: &str = "orders";
const POLL: Duration = Duration::from_secs(2);
/// A client that has added nothing for this long has died.
const ABANDONED: Duration = Duration::from_secs(1_800);

/// What a throttle reads from its ConfigMap.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ThrottleSpec {
    pub sweep: String,
    /// Starts the tags of the runs that this throttle may start. It counts those of the sweep's other batches too.
    pub batch: String,
    pub limit: u32,
    /// The client has submitted all that it will.
    pub is_complete: bool,
}

impl ThrottleSpec {
    pub fn data(&self) -> Value {
        json!({ORDERS_KEY: json!(self).to_string()})
    }
}

/// `default_queue` is where Kueue puts a Job that names no queue.
pub(crate) fn hold(job: &mut Value, default_queue: Option<&str>) {
    job["spec"]["suspend"] = true.into();
    let labels = &mut job["metadata"]["labels"];
    labels[HELD] = "true".into();
    if let Some(queue) = labels[names::KUEUE_QUEUE].as_str().or(default_queue).map(String::from) {
        (labels[NEXT_QUEUE], labels[names::KUEUE_QUEUE]) = (queue.into(), NO_SUCH_QUEUE.into());
    }
}

/// The patch that lets a held Job start. Kueue takes a new queue only while the Job is suspended, and then starts it.
fn release(queue: Option<&str>) -> Value {
    match queue {
        Some(queue) => {
            json!({"metadata": {"labels": {HELD: null, NEXT_QUEUE: null, names::KUEUE_QUEUE: queue}}})
        }
        None => json!({"metadata": {"labels": {HELD: null}}, "spec": {"suspend": false}}),
    }
}

/// In the throttle's pod. Returns when none of its Jobs is held, and no more will come.
pub fn keep(name: &str) -> Result<()> {
    block_on(async {
        let mut throttle =
            Throttle { cluster: Cluster::own().await?, ended: HashSet::new(), running: Vec::new(), held: 0 };
        let mut last_held = Instant::now();
        loop {
            match throttle.poll(name).await {
                Ok(_) if throttle.held > 0 => last_held = Instant::now(),
                Ok(orders) if orders.is_complete || last_held.elapsed() > ABANDONED => return Ok(()),
                Ok(_) => {}
                Err(error) => drop(writeln!(std::io::stderr(), "runyard: {error}")),
            }
            tokio::time::sleep(POLL).await;
        }
    })
}

struct Throttle {
    cluster: Cluster,
    /// Tags.
    ended: HashSet<String>,
    running: Vec<Turn>,
    /// How many of its own runs still wait.
    held: usize,
}

/// One run's Jobs.
#[derive(Default)]
struct Turn {
    tag: String,
    jobs: Vec<String>,
    /// Each with its Kueue queue.
    held: Vec<(String, Option<String>)>,
    made: Option<k8s_openapi::jiff::Timestamp>,
}

impl Throttle {
    async fn poll(&mut self, name: &str) -> Result<ThrottleSpec> {
        // Read first, so that complete orders mean a complete list.
        let map: ConfigMap = ask(self.cluster.api().get(name)).await?;
        let orders: ThrottleSpec =
            serde_json::from_str(map.data.unwrap_or_default().entry(ORDERS_KEY.into()).or_default())
                .map_err(|error| Error::backend(format!("the ConfigMap {name} is damaged: {error}")))?;
        // While every place is taken, a long list need not be read.
        let mut is_full = self.held > 0 && self.running.len() >= orders.limit as usize;
        for turn in &self.running {
            is_full = is_full && !self.has_ended(turn).await?;
        }
        if is_full {
            return Ok(orders);
        }

        let (mut running, mut held) = (Vec::new(), 0);
        for turn in self.turns(&orders.sweep).await? {
            let (has_begun, is_ours) =
                (turn.held.len() < turn.jobs.len(), turn.tag.starts_with(&orders.batch));
            if has_begun && self.has_ended(&turn).await? {
                self.ended.insert(turn.tag);
            } else if has_begun || running.len() < orders.limit as usize {
                for (job, queue) in turn.held.iter().filter(|_| is_ours) {
                    self.let_start(job, queue.as_deref()).await?;
                }
                running.push(turn);
            } else {
                held += usize::from(is_ours);
            }
        }
        (self.running, self.held) = (running, held);
        Ok(orders)
    }

    /// Those that have begun, and then the oldest first. All of a sweep's throttles agree on this order.
    async fn turns(&self, sweep: &str) -> Result<Vec<Turn>> {
        let which = ListParams::default().labels(&format!("{SWEEP}={sweep},{}", names::TAG));
        let mut turns = BTreeMap::<String, Turn>::new();
        for job in ask(self.cluster.api::<Job>().list_metadata(&which)).await? {
            let turn = turns.entry(job.labels().get(names::TAG).cloned().unwrap_or_default()).or_default();
            let queue = job.labels().get(NEXT_QUEUE).cloned();
            turn.held.extend(job.labels().contains_key(HELD).then(|| (job.name_any(), queue)));
            turn.jobs.push(job.name_any());
            turn.made = turn.made.max(job.creation_timestamp().map(|made| made.0));
        }
        let going = turns.into_iter().filter(|(tag, _)| !self.ended.contains(tag));
        let mut turns: Vec<Turn> = going.map(|(tag, turn)| Turn { tag, ..turn }).collect();
        turns.sort_by_key(|turn| (turn.held.len() == turn.jobs.len(), turn.made));
        Ok(turns)
    }

    async fn has_ended(&self, turn: &Turn) -> Result<bool> {
        for name in &turn.jobs {
            if self.cluster.get::<Job>(name).await?.is_some_and(|job| !pods::is_finished(&job)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn let_start(&self, job: &str, queue: Option<&str>) -> Result<()> {
        match self.cluster.patch::<Job>(job, release(queue)).await {
            Err(error) if !error.is_missing() => Err(error.into()),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::render::template::merge;

    #[test]
    fn under_kueue_a_held_job_is_in_no_queue_that_exists_and_joins_its_own_in_its_turn() {
        for (named, default, joined) in [
            (None, None, None),
            (None, Some("default"), Some("default")),
            (Some("team"), Some("default"), Some("team")),
        ] {
            let mut job = json!({"metadata": {"labels": {names::KUEUE_QUEUE: named}}});
            hold(&mut job, default);
            let labels = job["metadata"]["labels"].clone();
            assert_eq!(labels[names::KUEUE_QUEUE].as_str(), joined.and(Some(NO_SUCH_QUEUE)));
            merge(&mut job, &release(labels[NEXT_QUEUE].as_str()));
            let labels = json!({names::KUEUE_QUEUE: joined});
            assert_eq!(job, json!({"metadata": {"labels": labels}, "spec": {"suspend": joined.is_some()}}));
        }
    }
}
