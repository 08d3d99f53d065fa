//! Gathers a role's workers on the master port, and sends each off with its variables.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr};

use runyard_core::job::Env;
use runyard_core::runtime::{Meeting, env};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::link::{Hello, Link, Machine, Verdict, Worker};
use super::{Context, mpi, tracker};
use crate::network;

/// Bound before the hub is forked, so that a clash of ports is this worker's failure, which the leader retries.
pub(super) fn listen(hub: SocketAddr) -> io::Result<net::TcpListener> {
    match hub {
        _ if hub.ip().is_loopback() => runyard_host::listener::bind(hub),
        SocketAddr::V4(_) => runyard_host::listener::bind((Ipv4Addr::UNSPECIFIED, hub.port()).into()),
        SocketAddr::V6(_) => runyard_host::listener::bind((Ipv6Addr::UNSPECIFIED, hub.port()).into()),
    }
}

pub(super) struct Gathering {
    /// In the order of their ranks.
    pub workers: Vec<(Worker, Link)>,
    pub daemon_launchers: HashMap<Machine, Link>,
    pub arrivals: mpsc::UnboundedReceiver<(Hello, Link)>,
    endpoint: JoinHandle<()>,
}

/// `program` is the first worker's.
pub(super) async fn host(context: &Context, listener: net::TcpListener, program: &OsStr) -> io::Result<()> {
    let mut gathering = Gathering::open(context, TcpListener::from_std(listener)?).await;
    let hosted = match context.bootstrap_spec.meeting {
        Meeting::Tracker => tracker::host(context, &mut gathering, program).await,
        Meeting::Mpi | Meeting::Mpirun => mpi::host(context, &mut gathering).await,
        _ => tensorflow(&mut gathering).await,
    };
    if let Err(error) = hosted {
        gathering.dismiss(|_| Err(error.to_string())).await;
    }
    Ok(())
}

async fn tensorflow(gathering: &mut Gathering) -> io::Result<()> {
    let endpoint =
        |(worker, _): &(Worker, _)| SocketAddr::new(worker.machine.address, worker.port.unwrap_or(0));
    let cluster = json!({"worker": Vec::from_iter(gathering.workers.iter().map(endpoint))});
    let config = |index| json!({"cluster": cluster, "task": {"type": "worker", "index": index}});
    gathering.release(|rank| env([("TF_CONFIG", &config(rank))])).await;
    Ok(())
}

impl Gathering {
    /// Returns once every worker has come, and for MPI the daemon launcher of every other node.
    async fn open(context: &Context, listener: TcpListener) -> Self {
        let (announce, arrivals) = mpsc::unbounded_channel();
        let secret = context.secret.clone();
        let endpoint = tokio::spawn(async move {
            loop {
                let (stream, _) = network::next_connection(&listener).await;
                let (secret, announce) = (secret.clone(), announce.clone());
                tokio::spawn(async move {
                    let mut link = Link::accept(stream, &secret).await?;
                    announce.send((link.receive().await.ok()?, link)).ok()
                });
            }
        });
        let mut gathering =
            Self { workers: Vec::new(), daemon_launchers: HashMap::new(), arrivals, endpoint };
        let bootstrap_spec = &context.bootstrap_spec;
        let daemon_launchers = if bootstrap_spec.is_for_mpi() { bootstrap_spec.nodes - 1 } else { 0 };
        for _ in 0..bootstrap_spec.world_size + daemon_launchers {
            match gathering.arrivals.recv().await {
                Some((Hello::Worker(worker), link)) => gathering.workers.push((worker, link)),
                Some((Hello::DaemonLauncher(machine), link)) => {
                    drop(gathering.daemon_launchers.insert(machine, link))
                }
                _ => {}
            }
        }
        gathering.workers.sort_by_key(|(worker, _)| worker.rank);
        gathering
    }

    /// Lets the programs start, each with the variables for its rank.
    pub async fn release(&mut self, variables: impl Fn(u32) -> Env) {
        self.dismiss(|rank| Ok(variables(rank))).await;
    }

    async fn dismiss(&mut self, verdict: impl Fn(u32) -> Verdict) {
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
