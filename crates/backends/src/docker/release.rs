//! Stops a launch's containers, and leaves nothing of them.

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::time::Duration;

use futures_util::future::join_all;
use runyard_backend::{Launched, Result, Urgency};
use runyard_host::Environment;
use runyard_record::Record;

use super::containers::label;
use super::daemon::Daemon;
use super::postmortem;

/// How long agents that are on their way out are waited for.
const EXIT_WAIT: Duration = Duration::from_secs(3);
/// What a sweep has not done by then is left to the next.
const SWEEP_TIME: Duration = Duration::from_secs(20);

pub(super) async fn cancel(daemon: &Daemon, run: &Launched, urgency: Urgency) -> Result<()> {
    let containers = daemon.containers(&label::tagged(run.tag())).await?;
    let has_workers = run.record.state()?.progress.started.is_some();
    // An entry point may not pass signals on. The leader then finds a graceful request in the record.
    if has_workers && urgency == Urgency::Graceful {
        return daemon.signal(&containers, "SIGTERM").await;
    }
    if has_workers {
        daemon.signal(&containers, "SIGQUIT").await?;
        if daemon.wait_for_exit(&containers, EXIT_WAIT).await {
            return Ok(());
        }
    }
    daemon.signal(&containers, "SIGKILL").await
}

pub(super) async fn release(daemon: &Daemon, run: &Launched) -> Result<()> {
    let containers = daemon.containers(&label::tagged(run.tag())).await?;
    daemon.wait_for_exit(&containers, EXIT_WAIT).await;
    postmortem::keep_logs(daemon, run, &containers).await;
    daemon.remove(run.tag()).await
}

/// Removes what is left of this user's runs that ended while nobody looked. Each holds a network, and a daemon has
/// addresses for about thirty.
pub(super) async fn sweep(daemon: &Daemon, environment: &Environment) {
    let sweep = async {
        let ours = format!("{}={}", label::SUBMITTER, label::this_submitter());
        let (containers, networks) =
            tokio::try_join!(daemon.containers(&ours), daemon.networks(&ours)).ok()?;
        let launch = |labels: &HashMap<String, String>| {
            Some((labels.get(label::TAG)?.clone(), labels.get(label::RECORD)?.clone()))
        };
        let labels = containers
            .iter()
            .map(|container| &container.labels)
            .chain(networks.iter().flat_map(|network| &network.labels));
        let mut idle: BTreeSet<(String, String)> = labels.filter_map(launch).collect();
        idle.retain(|(tag, _)| {
            !containers.iter().any(|container| container.is_running && container.label(label::TAG) == tag)
        });
        Some(
            join_all(idle.iter().map(|(tag, dir)| remove_if_over(daemon, tag, Record::at(dir), environment)))
                .await,
        )
    };
    // Another run's trouble is not this one's.
    if tokio::time::timeout(SWEEP_TIME, sweep).await.is_err() {
        tracing::debug!("what is left of ended runs was not all removed in time");
    }
}

async fn remove_if_over(daemon: &Daemon, tag: &str, record: Record, environment: &Environment) -> Result<()> {
    let run = match record.header() {
        Ok(header) if header.launch.tag == tag => {
            Some(Launched { record, header, environment: environment.clone() })
        }
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        // The run has been resumed or removed.
        _ => None,
    };
    if let Some(run) = &run
        && run.header.launch.submitter.is_some()
        && run.record.state()?.ended.is_none()
    {
        return Ok(());
    }
    // Listed again, since its submission may have finished just now.
    let containers = daemon.containers(&label::tagged(tag)).await?;
    if containers.iter().any(|container| container.is_running) {
        return Ok(());
    }
    if let Some(run) = &run {
        postmortem::examine(daemon, run, &containers).await?;
    }
    daemon.remove(tag).await
}
