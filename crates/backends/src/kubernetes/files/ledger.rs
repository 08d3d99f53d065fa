//! Where each pod's files are. These are keys of the run's ConfigMap, beside its state, and each has one writer at a time.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::kubernetes::cluster::ApiResult;
use crate::kubernetes::store::ClusterStore;

const PREFIX: &str = "files.";
const HOLDER_KEY: &str = "holder";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// The pod has written none.
    Nowhere,
    Pod,
    Holder,
    Home,
}

/// A sidecar makes its pod's entry when the agent has gone.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Entry {
    pub place: Place,
    pub node: u32,
    pub bytes: u64,
    pub made: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Holder {
    pub pod: String,
    pub address: SocketAddr,
}

pub struct Ledger {
    /// By the pod's name.
    pub entries: BTreeMap<String, Entry>,
    pub holder: Option<Holder>,
}

impl Ledger {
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
    entries: impl IntoIterator<Item = (&'a String, Entry)>,
) -> ApiResult<()> {
    let data: Value = entries
        .into_iter()
        .map(|(pod, entry)| (format!("{PREFIX}{pod}"), json!(entry).to_string()))
        .collect();
    store.cluster.patch::<ConfigMap>(&store.name, json!({"data": data})).await.map(drop)
}

pub async fn announce(store: &ClusterStore, holder: &Holder) -> ApiResult<()> {
    let patch = json!({"data": {HOLDER_KEY: json!(holder).to_string()}});
    store.cluster.patch::<ConfigMap>(&store.name, patch).await.map(drop)
}
