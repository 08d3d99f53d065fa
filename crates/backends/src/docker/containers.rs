//! Finds what runyard has made in a daemon, by its labels, and acts on it.

use std::collections::HashMap;
use std::time::Duration;

use bollard::errors::Error as ApiError;
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State, Network};
use bollard::query_parameters::{
    KillContainerOptions, ListContainersOptions, ListNetworksOptions, RemoveContainerOptions,
    WaitContainerOptions,
};
use futures_util::StreamExt;
use futures_util::future::join_all;
use runyard_backend::Result;
use serde::Deserialize;
use serde_json::Value;

use super::daemon::{Daemon, refused, status_of, unless_gone};

/// How long a removal that another client has begun is waited for.
const REMOVAL_TIME: Duration = Duration::from_secs(30);

pub(super) mod label {
    pub const RUN: &str = "runyard.run";
    pub const TAG: &str = "runyard.launch";
    pub const RECORD: &str = "runyard.record";
    pub const NODE: &str = "runyard.node";
    /// Whose records the path in [`RECORD`] is among.
    pub const SUBMITTER: &str = "runyard.submitter";

    pub fn this_submitter() -> String {
        format!("{}@{}", nix::unistd::Uid::effective(), runyard_host::host_name())
    }

    pub fn tagged(tag: &str) -> String {
        format!("{TAG}={tag}")
    }
}

#[derive(Debug, Clone)]
pub(super) struct Container {
    pub id: String,
    pub labels: HashMap<String, String>,
    pub is_running: bool,
    /// In seconds since 1970.
    pub created: i64,
    /// The entry point and its arguments, joined by spaces.
    pub command: String,
}

impl Container {
    pub fn label(&self, key: &str) -> &str {
        self.labels.get(key).map_or("", String::as_str)
    }
}

impl From<ContainerSummary> for Container {
    fn from(summary: ContainerSummary) -> Self {
        Self {
            id: summary.id.unwrap_or_default(),
            labels: summary.labels.unwrap_or_default(),
            is_running: matches!(
                summary.state,
                Some(State::RUNNING | State::PAUSED | State::RESTARTING | State::STOPPING)
            ),
            created: summary.created.unwrap_or_default(),
            command: summary.command.unwrap_or_default(),
        }
    }
}

/// Podman has states that Docker's API lacks, such as `stopped` between an exit and its clean-up. None of them runs.
fn without_foreign_states(listing: &str) -> serde_json::Result<Vec<ContainerSummary>> {
    let mut listed: Value = serde_json::from_str(listing)?;
    for state in listed.as_array_mut().into_iter().flatten().filter_map(|entry| entry.get_mut("State")) {
        if State::deserialize(&*state).is_err() {
            *state = Value::Null;
        }
    }
    serde_json::from_value(listed)
}

pub(super) fn with_label(label: &str) -> HashMap<String, Vec<String>> {
    [("label".to_owned(), vec![label.to_owned()])].into()
}

impl Daemon {
    /// `label` is `KEY` or `KEY=VALUE`.
    pub async fn containers(&self, label: &str) -> Result<Vec<Container>> {
        let options =
            ListContainersOptions { all: true, filters: Some(with_label(label)), ..Default::default() };
        let listed = match self.api.list_containers(Some(options)).await {
            Err(ApiError::JsonDataError { contents, .. }) => {
                without_foreign_states(&contents).map_err(Into::into)
            }
            listed => listed,
        };
        Ok(listed.map_err(refused("list containers"))?.into_iter().map(Container::from).collect())
    }

    pub async fn networks(&self, label: &str) -> Result<Vec<Network>> {
        let options = ListNetworksOptions { filters: Some(with_label(label)) };
        self.api.list_networks(Some(options)).await.map_err(refused("list networks"))
    }

    pub async fn signal(&self, containers: &[Container], signal: &str) -> Result<()> {
        let send = async |container: &Container| {
            let options = KillContainerOptions { signal: signal.to_owned() };
            unless_gone(self.api.kill_container(&container.id, Some(options)).await, "signal a container")
                .map(drop)
        };
        join_all(containers.iter().filter(|container| container.is_running).map(send))
            .await
            .into_iter()
            .collect()
    }

    /// Whether all have stopped in time.
    pub async fn wait_for_exit(&self, containers: &[Container], timeout: Duration) -> bool {
        let running = containers.iter().filter(|container| container.is_running);
        let exits = join_all(running.map(|container| self.wait_until(container, "not-running")));
        tokio::time::timeout(timeout, exits).await.is_ok()
    }

    async fn wait_until(&self, container: &Container, condition: &str) {
        let options = WaitContainerOptions { condition: condition.to_owned() };
        // A status other than 0 comes as an error, and so does a container that has gone.
        self.api.wait_container(&container.id, Some(options)).boxed().next().await;
    }

    /// Kills and removes a launch's containers, and then its network.
    pub async fn remove(&self, tag: &str) -> Result<()> {
        let remove = async |container: &Container| {
            let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
            let removed = self.api.remove_container(&container.id, Some(options)).await;
            if removed.as_ref().is_err_and(|error| status_of(error) == Some(409)) {
                let _ = tokio::time::timeout(REMOVAL_TIME, self.wait_until(container, "removed")).await;
            }
            unless_gone(removed, "remove a container").map(drop)
        };
        let tagged = label::tagged(tag);
        join_all(self.containers(&tagged).await?.iter().map(remove))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        for id in self.networks(&tagged).await?.into_iter().filter_map(|network| network.id) {
            // Losing a race with another client gives a variety of errors.
            if let Err(error) = self.api.remove_network(&id).await
                && !self.networks(&tagged).await?.is_empty()
            {
                unless_gone::<()>(Err(error), "remove a network")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_of_podmans_own_spoils_no_listing() {
        let listed = without_foreign_states(r#"[{"Id": "a", "State": "stopped"}, {"State": "running"}]"#);
        let running = listed.unwrap().into_iter().map(|summary| Container::from(summary).is_running);
        assert_eq!(Vec::from_iter(running), [false, true]);
    }
}
