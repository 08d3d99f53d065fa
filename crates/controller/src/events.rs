//! Events about a TrainJob. They are of the core API, with a `firstTimestamp`, since Kubeflow's SDK reads no others.

use k8s_openapi::jiff::Timestamp;
use runyard_kubernetes::in_cluster::Cluster;
use serde_json::json;

use crate::log::log;
use crate::status::Reason;
use crate::train_job::TrainJob;

const MESSAGE_BYTES: usize = 1_024;

#[derive(Debug, Clone, Copy)]
pub enum Level {
    Normal,
    Warning,
}

/// `occasion` tells it from others of its reason. A second event for the same one is dropped, whoever sent the first.
pub async fn emit(cluster: &Cluster, train_job: TrainJob<'_>, level: Level, reason: &Reason, occasion: &str) {
    let (mut about, now) = (train_job.reference(), format!("{:.0}", Timestamp::now()));
    about["namespace"] = train_job.namespace().into();
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": format!("{}.{}.{occasion}", train_job.run_id(), reason.name.to_lowercase())},
        "involvedObject": about,
        "type": format!("{level:?}"),
        "reason": reason.name,
        "message": reason.message[..reason.message.floor_char_boundary(MESSAGE_BYTES)],
        "source": {"component": "runyard-controller"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    let made = cluster.ensure(&event).await;
    if !matches!(made, Ok(false)) {
        let unsent = made
            .err()
            .map(|error| format!(" (the event was not taken: {})", error.message))
            .unwrap_or_default();
        let summary = reason.message.lines().next().unwrap_or_default();
        log(format!("{}/{}: {}: {summary}{unsent}", train_job.namespace(), train_job.name(), reason.name));
    }
}
