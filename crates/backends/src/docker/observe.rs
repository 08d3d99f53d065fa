//! Says where runs' containers stand.

use std::collections::BTreeMap;

use bollard::query_parameters::EventsOptions;
use futures_util::StreamExt;
use jiff::Timestamp;
use runyard_backend::request::text;
use runyard_backend::{Error, Intent, Launched, Nodes, Result, Wake, Watch};
use runyard_core::cause::exit;
use runyard_core::log_failure;

use super::containers::{Container, label, with_label};
use super::daemon::{Daemon, DaemonAddress, blocking};
use super::postmortem;

/// An entry point that takes longer than this is mentioned.
const SLOW_START_SECONDS: i64 = 5;
/// How long a container may go on after its run has ended.
const LINGER_SECONDS: i64 = 5;

/// Lists each daemon's containers once.
pub(super) fn all(runs: &[&Launched], intent: Intent) -> Vec<Result<Nodes>> {
    let mut listings = BTreeMap::new();
    let observe = |run: &&Launched| {
        blocking(async {
            let address = DaemonAddress::of(run)?;
            if !listings.contains_key(&address) {
                listings.insert(address.clone(), list(address.clone()).await);
            }
            let (daemon, all) =
                listings[&address].as_ref().map_err(|error| Error::backend(error.to_string()))?;
            let own: Vec<Container> =
                all.iter().filter(|container| container.label(label::TAG) == run.tag()).cloned().collect();
            nodes(daemon, run, &own, intent).await
        })
    };
    runs.iter().map(observe).collect()
}

async fn list(address: DaemonAddress) -> Result<(Daemon, Vec<Container>)> {
    let daemon = Daemon::connect(address).await?;
    let containers = daemon.containers(label::TAG).await?;
    Ok((daemon, containers))
}

async fn nodes(daemon: &Daemon, run: &Launched, containers: &[Container], intent: Intent) -> Result<Nodes> {
    // Read after the listing, so that it holds all that a container wrote before it stopped.
    let (state, now) = (run.record.state()?, Timestamp::now().as_second());
    let running = containers.iter().filter(|container| container.is_running).count();
    if running > 0 && state.progress.started.is_some() {
        if intent == Intent::Reconcile
            && running < containers.len()
            && state.progress.outcome.is_none()
            && state.progress.may_lose_a_node(&run.record.plan()?)
        {
            revive(daemon, containers).await;
        }
        if state.ended.is_none_or(|ended| now - ended.as_second() < LINGER_SECONDS) {
            return Ok(Nodes::Alive);
        }
    } else if running > 0 && !state.cancel {
        let plan = run.record.plan()?;
        let waited = now - containers.iter().map(|container| container.created).max().unwrap_or(now);
        let is_overdue =
            u64::try_from(waited).is_ok_and(|waited| waited > plan.placement.gather_timeout.0.as_secs());
        if running == plan.nodes() as usize && !is_overdue {
            let has_entry_point =
                |container: &Container| !container.command.starts_with(&text(run.record.dir()));
            let is_slow = waited >= SLOW_START_SECONDS && containers.iter().any(has_entry_point);
            let reason = "waiting for the image's entry point to run its arguments; `-o entrypoint=false` leaves it out";
            return Ok(Nodes::Pending(is_slow.then(|| reason.to_owned())));
        }
    }
    if intent == Intent::Read {
        return postmortem::outcome(daemon, run, containers).await.map(Nodes::Gone);
    }
    // What still runs is waiting for a node that will never come, or has no agent.
    let outcome = postmortem::examine(daemon, run, containers).await?;
    daemon.signal(containers, "SIGKILL").await?;
    Ok(Nodes::Gone(outcome))
}

/// Starts again the containers that were killed. Docker's own restart policy passes over `docker kill`.
async fn revive(daemon: &Daemon, containers: &[Container]) {
    for container in containers.iter().filter(|container| !container.is_running) {
        let inspected = daemon.api.inspect_container(&container.id, None).await;
        if inspected.is_ok_and(|inspected| {
            inspected.state.and_then(|state| state.exit_code) == Some(exit::KILLED.into())
        }) {
            // If it stays down, the leader gives its node up in time.
            log_failure!(
                daemon.api.start_container(&container.id, None).await,
                "cannot start a killed container again"
            );
        }
    }
}

/// Wakes when a container stops. If the daemon hangs up, the client's polling is left.
pub(super) fn watch(run: Launched, wake: Wake) -> Result<Watch> {
    let (held, dropped) = tokio::sync::oneshot::channel::<()>();
    let listen = async move {
        let daemon = Daemon::of(&run).await?;
        let mut filters = with_label(&label::tagged(run.tag()));
        filters.insert("event".to_owned(), vec!["die".to_owned()]);
        let since = Some(run.header.launch.submitted.as_second().to_string());
        let mut events =
            daemon.api.events(Some(EventsOptions { since, until: None, filters: Some(filters) })).boxed();
        while let Some(Ok(event)) = events.next().await {
            // The event comes before listings show the stop. An inspection waits until the daemon has noted it.
            if let Some(id) = event.actor.and_then(|actor| actor.id) {
                let _ = daemon.api.inspect_container(&id, None).await;
            }
            wake();
        }
        Ok(())
    };
    std::thread::Builder::new().name("docker-events".into()).spawn(move || {
        blocking(async {
            tokio::select! {
                result = listen => result,
                _ = dropped => Ok(()),
            }
        })
    })?;
    Ok(Box::new(held))
}
