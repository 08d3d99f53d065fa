//! The server's connections to a role's workers and daemon launchers.

use std::collections::HashMap;

use runyard_core::job::Env;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::context::BootstrapContext;
use super::link::{Arrival, BootstrapLink, MpiHost, Verdict, WorkerInfo};
use crate::network;

pub(super) struct Gathering {
    /// In the order of their ranks.
    pub workers: Vec<(WorkerInfo, BootstrapLink)>,
    pub launchers: HashMap<MpiHost, BootstrapLink>,
    pub arrivals: mpsc::UnboundedReceiver<(Arrival, BootstrapLink)>,
    endpoint: JoinHandle<()>,
}

impl Gathering {
    /// Returns once every worker has come, and for MPI the daemon launcher of every other node.
    pub async fn open(context: &BootstrapContext, listener: TcpListener) -> Self {
        let (announce, arrivals) = mpsc::unbounded_channel();
        let secret = context.secret.clone();
        let endpoint = tokio::spawn(async move {
            loop {
                let (stream, _) = network::next_connection(&listener).await;
                let (secret, announce) = (secret.clone(), announce.clone());
                tokio::spawn(async move {
                    let mut link = BootstrapLink::accept(stream, &secret).await?;
                    announce.send((link.receive().await.ok()?, link)).ok()
                });
            }
        });
        let mut gathering = Self { workers: Vec::new(), launchers: HashMap::new(), arrivals, endpoint };
        let spec = &context.spec;
        let launchers = if spec.is_for_mpi() { spec.nodes - 1 } else { 0 };
        for _ in 0..spec.world_size + launchers {
            match gathering.arrivals.recv().await {
                Some((Arrival::Worker(worker), link)) => {
                    tracing::debug!(rank = worker.rank, address = %worker.mpi_host.address, "a worker has come");
                    gathering.workers.push((worker, link));
                }
                Some((Arrival::DaemonLauncher(mpi_host), link)) => {
                    tracing::debug!(address = %mpi_host.address, "a daemon launcher has come");
                    gathering.launchers.insert(mpi_host, link);
                }
                _ => tracing::debug!("a rank has come before mpirun was started"),
            }
        }
        gathering.workers.sort_by_key(|(worker, _)| worker.rank);
        gathering
    }

    /// Lets the programs start, each with the variables for its rank.
    pub async fn release(&mut self, variables: impl Fn(u32) -> Env) {
        self.dismiss(|rank| Ok(variables(rank))).await;
    }

    pub async fn dismiss(&mut self, verdict: impl Fn(u32) -> Verdict) {
        // The master port is the program's from now on.
        if !self.endpoint.is_finished() {
            self.endpoint.abort();
            let _ = (&mut self.endpoint).await;
        }
        for (worker, link) in &mut self.workers {
            // A worker that has died is the agent's to report.
            let _ = link.send(&verdict(worker.rank)).await;
        }
    }
}
