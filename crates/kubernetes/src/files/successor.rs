//! What a new pod of a run with no claim does before it joins the run: it takes over the files of the pod that it replaces.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use runyard_backend::Result;
use runyard_core::Plan;
use runyard_core::cause::Cause;
use runyard_core::state::{self, Outcome, Store};
use runyard_host::Environment;
use runyard_webhook::{Notifier, NotifyingStore};

use super::locations::{self, FileLocations, FilesLocation, LocationEntry};
use super::work::WorkFolder;
use super::{holder, is_handed_on, loss};
use crate::api::cluster::{RECONNECT_PAUSE, ask, block_on};
use crate::api::store::{self, ClusterStore};
use crate::pod::input;

const STAGE: &str = "/runyard/.runyard-inherited";
/// A pod's agent renews its lease, and then its sidecar [shows that it lives](locations::beat), far more often than this.
const SILENCE: Duration = Duration::from_secs(60);

/// Returns when workers may start in this pod, or the run has ended. It ends a run whose files cannot be had.
pub fn take_over(store: &ClusterStore, plan: &Plan, node: u32, work: &mut WorkFolder) -> Result<()> {
    let (own_name, mut version, mut heard) = (input::name(), None, Instant::now());
    let mut inherited = None;
    for _ in (0..).inspect(|tries| std::thread::sleep(RECONNECT_PAUSE * (*tries).min(1))) {
        let map: ConfigMap = match block_on(async { Ok(ask(store.cluster.api().get(&store.name)).await) })? {
            Ok(map) => map,
            // The run has been deleted, as the agent will find.
            Err(error) if matches!(error.code, Some(401 | 403 | 404)) => break,
            Err(_) => {
                heard = Instant::now();
                continue;
            }
        };
        if map.resource_version() != version {
            (version, heard) = (map.resource_version(), Instant::now());
        }
        let (state, locations) = (store::state_in(&map)?, FileLocations::of(&map));
        if state.ended.is_some() {
            break;
        }
        let earlier = locations.entries.iter().filter(|(pod, entry)| entry.node == node && **pod != own_name);
        let last = earlier
            .filter(|(_, entry)| entry.place != FilesLocation::Nowhere)
            .max_by_key(|(_, entry)| entry.made);
        let has_begun = state.progress.started.is_some();
        let is_wanted =
            |(pod, _): &(&String, _)| has_begun && is_handed_on(plan) && inherited.as_ref() != Some(*pod);
        if let Some((pod, entry)) = last.filter(is_wanted) {
            let download = match locations.holder.as_ref().filter(|_| entry.place == FilesLocation::Holder) {
                Some(holder) => holder::download(holder.address, &input::secret()?, pod, Path::new(STAGE)),
                None => Err(io::Error::other("the pod went without handing them over")),
            };
            match download {
                Ok(()) => work.inherit(Path::new(STAGE), plan)?,
                Err(error) if error.kind() != io::ErrorKind::NotFound && heard.elapsed() < SILENCE => {
                    continue;
                }
                Err(error) => {
                    let cause = loss(pod, &format!("are lost, so the run cannot go on from them ({error})"));
                    fail(store, plan, cause)?;
                    break;
                }
            }
            inherited = Some(pod.clone());
        }
        // The machines' clocks may differ.
        let after = last.map(|(_, entry)| entry.made + SignedDuration::from_secs(1));
        let own = LocationEntry {
            place: FilesLocation::InUse,
            node,
            bytes: 0,
            made: Timestamp::now().max(after.unwrap_or_default()),
        };
        // No worker has run in a pod that went before the run began.
        let unused = last.filter(|(_, entry)| !has_begun && entry.place == FilesLocation::InUse);
        let unused =
            unused.map(|(pod, entry)| (pod, LocationEntry { place: FilesLocation::Nowhere, ..*entry }));
        if block_on(async {
            Ok(locations::write(store, unused.into_iter().chain([(&own_name, own)])).await)
        })?
        .is_ok()
        {
            break;
        }
    }
    Ok(())
}

fn fail(store: &ClusterStore, plan: &Plan, cause: Cause) -> Result<()> {
    let mut store: Box<dyn Store> = Box::new(store.clone());
    if let Some(webhook) = input::webhook()? {
        let warn = |warning| tracing::warn!("{warning}");
        store =
            Box::new(NotifyingStore::new(store, Notifier::new(webhook, plan, &Environment::current(), warn)));
    }
    Ok(state::update(store.as_mut(), |state| state.close(Outcome::Failed(cause.clone()))).map(drop)?)
}
