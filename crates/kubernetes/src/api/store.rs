//! The run's state in a ConfigMap, swapped by its resource version.

use std::io;

use futures_util::Stream;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::ListParams;
use runyard_backend::{Error, Result, Urgency};
use runyard_core::state::{Lease, Outcome, State, Store, Versioned};
use serde_json::{Value, json};

use super::cluster::{ApiError, ApiResult, Cluster, ask, block_on};

/// What a sidecar can tell of a leader's end. A client, which sees the pod, may know more.
pub const CONTAINER_ENDED: &str = "its container, which had the leader, has ended";
const STATE_KEY: &str = "state";
/// The cluster has no way to signal a pod but to delete it, and its logs with it. So agents watch this key.
const STOP_KEY: &str = "stop";

pub fn data(state: &State) -> io::Result<Value> {
    Ok(json!({STATE_KEY: serde_json::to_string(state)?}))
}

pub fn state_in(map: &ConfigMap) -> Result<State> {
    let json = map.data.as_ref().and_then(|data| data.get(STATE_KEY)).map_or("", String::as_str);
    serde_json::from_str(json)
        .map_err(|error| Error::backend(format!("the ConfigMap {} is damaged: {error}", map.name_any())))
}

/// How the agents have been told to stop, if they have.
pub fn stop_in(map: &ConfigMap) -> Option<Urgency> {
    serde_json::from_str(map.data.as_ref()?.get(STOP_KEY)?).ok()
}

/// The change that cancels a run, for [`ClusterStore::stop`].
pub fn cancel(state: &mut State) {
    state.cancel = true;
    // There may be no agent yet to end it, and one that starts now leaves at once.
    if state.progress.started.is_none() || state.lease.is_none() {
        state.close(Outcome::Cancelled);
    }
}

#[derive(Clone)]
pub struct ClusterStore {
    pub cluster: Cluster,
    pub name: String,
}

impl ClusterStore {
    /// Changes the state of a run that has not ended, and tells its agents to stop.
    pub async fn stop(&self, urgency: Urgency, change: impl Fn(&mut State)) -> Result<Option<State>> {
        loop {
            let Some(map) = self.cluster.get::<ConfigMap>(&self.name).await? else {
                return Ok(None);
            };
            let mut state = state_in(&map)?;
            if state.ended.is_some() {
                return Ok(Some(state));
            }
            change(&mut state);
            let mut data = data(&state)?;
            data[STOP_KEY] = json!(stop_in(&map).max(Some(urgency))).to_string().into();
            if self.write(&map.resource_version().unwrap_or_default(), data).await?.is_some() {
                return Ok(Some(state));
            }
        }
    }

    /// Says how the holder of this lease has ended, unless the lease has changed since.
    pub async fn end_lease(&self, lease: &Lease, end: String) -> Result<()> {
        let Some(map) = self.cluster.get::<ConfigMap>(&self.name).await? else {
            return Ok(());
        };
        let mut state = state_in(&map)?;
        if let Some(stored) = state.lease.as_mut().filter(|stored| *stored == lease) {
            stored.holder_end = Some(end);
            self.write(&map.resource_version().unwrap_or_default(), data(&state)?).await?;
        }
        Ok(())
    }

    pub fn changes(&self) -> impl Stream<Item = ConfigMap> + Send + Unpin + use<> {
        self.cluster.watch(ListParams::default().fields(&format!("metadata.name={}", self.name)))
    }

    async fn write(&self, expected: &str, data: Value) -> ApiResult<Option<String>> {
        let patch = json!({"metadata": {"resourceVersion": expected}, "data": data});
        match self.cluster.patch::<ConfigMap>(&self.name, patch).await {
            Ok(map) => Ok(map.resource_version()),
            Err(error) if error.is_conflict() => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Store for ClusterStore {
    fn load(&mut self) -> io::Result<Versioned> {
        let map: ConfigMap = wait_for(ask(self.cluster.api().get(&self.name)))?;
        let state = state_in(&map).map_err(io::Error::other)?;
        Ok(Versioned { state, version: map.resource_version().unwrap_or_default() })
    }

    fn swap(&mut self, expected: &str, state: &State) -> io::Result<Option<String>> {
        wait_for(self.write(expected, data(state)?))
    }
}

/// The agent tells by an error's kind whether the API server is down, or this pod is cut off from it.
fn wait_for<T>(request: impl Future<Output = ApiResult<T>>) -> io::Result<T> {
    block_on(async { Ok(request.await) }).map_err(io::Error::other)?.map_err(|error: ApiError| {
        let kind = match error.code {
            Some(404) => io::ErrorKind::NotFound,
            Some(401 | 403) => io::ErrorKind::PermissionDenied,
            Some(_) => io::ErrorKind::ResourceBusy,
            None if error.message.contains("refused") => io::ErrorKind::ConnectionRefused,
            None => io::ErrorKind::TimedOut,
        };
        io::Error::new(kind, Error::from(error))
    })
}
