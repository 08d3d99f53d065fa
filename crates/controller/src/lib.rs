//! Runs a cluster's Kubeflow TrainJobs through the Kubernetes backend.
//!
//! All that it knows is in the cluster. Each pass looks at one TrainJob and its objects, [`decide`]s without I/O, and
//! takes a step that can be taken again, so the process may be killed anywhere.

mod cache;
mod decide;
mod events;
mod launch;
mod leader;
mod log;
mod metrics;
mod reconcile;
mod seen;
mod server;
mod status;
mod train_job;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use kube::runtime::controller::{self, Action, Controller};
use runyard_backend::{Environment, Error, Result};
use runyard_compat::kubeflow::{GROUP, VERSION};
use runyard_core::Job;
use runyard_kubernetes::in_cluster::{Agent, Cluster, ClusterAddress};
use tokio::signal::unix::{SignalKind, signal};

use self::cache::Cache;
use self::leader::Election;
use self::log::log;
use self::metrics::ControllerMetrics;
use self::reconcile::ReconcileContext;

/// How many TrainJobs are looked at together.
const AT_ONCE: u16 = 16;
/// Changes come in bursts: a Job's, its pods' and its state's.
const DEBOUNCE: Duration = Duration::from_millis(50);
const SWEEP_INTERVAL: Duration = Duration::from_secs(3_600);

pub struct Settings {
    /// The runyard that pods run as their agent.
    pub binary: PathBuf,
    /// The only namespace to serve, which then also has the lease.
    pub namespace: Option<String>,
    /// For health and metrics.
    pub listen: SocketAddr,
    /// Tells this replica from others.
    pub identity: String,
    /// Restarts, the hang time-out and the backend's options, for TrainJobs that do not say.
    pub defaults: Job,
    /// It leads to the cluster.
    pub environment: Environment,
}

/// Serves until SIGTERM or SIGINT. It is an error to lose the lease.
pub fn run(settings: Settings) -> Result<()> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?
        .block_on(serve(settings))
}

async fn serve(settings: Settings) -> Result<()> {
    let (mut terminated, mut interrupted) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let agent = Agent::new(
        settings.binary.clone(),
        &settings.defaults.options.get("kubernetes").cloned().unwrap_or_default(),
        settings.environment.clone(),
    )?;
    let own = ClusterAddress::of(agent.options());
    let cluster = Cluster::connect(
        &ClusterAddress { namespace: settings.namespace.clone().or(own.namespace), ..own },
        &settings.environment,
    )
    .await?;
    if cluster.fetch(&format!("/apis/{GROUP}/{VERSION}")).await?.is_none() {
        return Err(Error::backend_with_help(
            format!("the cluster has no {GROUP}/{VERSION}"),
            "install Kubeflow Trainer's three CRDs with `kubectl apply --server-side`",
        ));
    }
    let metrics = Arc::new(ControllerMetrics::new());
    let address = server::start(settings.listen, metrics.clone()).await?;
    log(format!("health and metrics are at http://{address}"));

    let mut election = Election::new(&cluster, &settings.identity, metrics.clone());
    let work = async {
        election.win().await;
        tokio::select! {
            () = lead(&settings, cluster.clone(), agent, metrics.clone()) => Error::backend("the watches have ended"),
            lost = election.keep() => lost,
        }
    };
    tokio::select! {
        error = work => return Err(error),
        _ = terminated.recv() => {}
        _ = interrupted.recv() => {}
    }
    election.resign().await;
    Ok(())
}

async fn lead(settings: &Settings, cluster: Cluster, agent: Agent, metrics: Arc<ControllerMetrics>) {
    metrics.set_ready(false);
    let (cache, changes) = Cache::start(&cluster.client, settings.namespace.as_deref()).await;
    metrics.count_from(cache.train_jobs.clone());
    metrics.set_ready(true);
    log(format!("watching TrainJobs in {}", settings.namespace.as_deref().unwrap_or("all namespaces")));

    let store = cache.train_jobs.clone();
    let context = Arc::new(ReconcileContext::new(cluster, cache, agent, settings.defaults.clone(), metrics));
    let passes = Controller::for_stream_with(stream::pending(), store, train_job::resource())
        .with_config(controller::Config::default().concurrency(AT_ONCE).debounce(DEBOUNCE))
        .reconcile_on(changes)
        .run(reconcile::reconcile, |_, never, _| -> Action { match *never {} }, context.clone())
        .for_each(|_| async {});
    let sweeps = async {
        loop {
            context.sweep(settings.namespace.as_deref()).await;
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    };
    tokio::select! {
        () = passes => {}
        () = sweeps => {}
    }
}
