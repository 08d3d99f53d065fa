//! Where each pod's files are. These are keys of the run's ConfigMap, beside its state, and each has one writer at a time.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::cluster::ApiResult;
use crate::api::store::{self, ClusterStore};

const PREFIX: &str = "files.";
const HOLDER_KEY: &str = "holder";
const BEAT_KEY: &str = "beat";
const BEAT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FilesLocation {
    /// Workers may still write them.
    InUse,
    /// The pod has written none.
    Nowhere,
    Pod,
    Holder,
    Home,
}

/// An agent makes its pod's entry before any worker starts there, and the sidecar changes it when the agent has gone.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LocationEntry {
    pub place: FilesLocation,
    pub node: u32,
    pub bytes: u64,
    /// Later than that of the node's earlier pods.
    pub made: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Holder {
    pub pod: String,
    pub address: SocketAddr,
}

pub struct FileLocations {
    /// By the pod's name.
    pub entries: BTreeMap<String, LocationEntry>,
    pub holder: Option<Holder>,
}

impl FileLocations {
    pub fn of(map: &ConfigMap) -> Self {
        let entry = |(key, json): (&String, &String)| {
            Some((key.strip_prefix(PREFIX)?.to_owned(), serde_json::from_str(json).ok()?))
        };
        Self {
            entries: map.data.iter().flatten().filter_map(entry).collect(),
            holder: map.data.as_ref().and_then(|data| serde_json::from_str(data.get(HOLDER_KEY)?).ok()),
        }
    }
}

pub async fn write<'a>(
    store: &ClusterStore,
    entries: impl IntoIterator<Item = (&'a String, LocationEntry)>,
) -> ApiResult<()> {
    let data: Value = entries
        .into_iter()
        .map(|(pod, entry)| (format!("{PREFIX}{pod}"), json!(entry).to_string()))
        .collect();
    store.cluster.patch::<ConfigMap>(&store.name, json!({"data": data})).await.map(drop)
}

/// Until the run ends, shows a pod's successor that files are still on their way.
pub async fn beat(store: ClusterStore) {
    loop {
        tokio::time::sleep(BEAT).await;
        let patch = json!({"data": {BEAT_KEY: Timestamp::now()}});
        let map = store.cluster.patch::<ConfigMap>(&store.name, patch).await;
        if map.is_ok_and(|map| store::state_in(&map).is_ok_and(|state| state.ended.is_some())) {
            return;
        }
    }
}

pub async fn announce(store: &ClusterStore, holder: &Holder) -> ApiResult<()> {
    let patch = json!({"data": {HOLDER_KEY: json!(holder).to_string()}});
    store.cluster.patch::<ConfigMap>(&store.name, patch).await.map(drop)
}
