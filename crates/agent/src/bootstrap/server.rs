//! Gathers a role's workers on the master port, and sends each off with its variables.

use std::ffi::OsStr;
use std::io;
use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr};

use runyard_core::runtime::{Bootstrap, env};
use serde_json::json;
use tokio::net::TcpListener;

use super::context::BootstrapContext;
use super::gathering::Gathering;
use super::link::WorkerInfo;
use super::{mpi, tracker};

/// Bound before the server is forked, so that a clash of ports is this worker's failure, which the leader retries.
pub(super) fn listen(server: SocketAddr) -> io::Result<net::TcpListener> {
    match server {
        _ if server.ip().is_loopback() => runyard_host::listener::bind(server),
        SocketAddr::V4(_) => runyard_host::listener::bind((Ipv4Addr::UNSPECIFIED, server.port()).into()),
        SocketAddr::V6(_) => runyard_host::listener::bind((Ipv6Addr::UNSPECIFIED, server.port()).into()),
    }
}

/// `program` is the first worker's.
pub(super) async fn host(
    context: &BootstrapContext,
    listener: net::TcpListener,
    program: &OsStr,
) -> io::Result<()> {
    let mut gathering = Gathering::open(context, TcpListener::from_std(listener)?).await;
    let served = match context.spec.kind {
        Bootstrap::Tracker => tracker::host(context, &mut gathering, program).await,
        Bootstrap::Mpi | Bootstrap::Mpirun => mpi::host(context, &mut gathering).await,
        _ => tensorflow(&mut gathering).await,
    };
    if let Err(error) = served {
        tracing::debug!(%error, "the bootstrap has failed");
        gathering.dismiss(|_| Err(error.to_string())).await;
    }
    Ok(())
}

async fn tensorflow(gathering: &mut Gathering) -> io::Result<()> {
    let endpoint =
        |(worker, _): &(WorkerInfo, _)| SocketAddr::new(worker.mpi_host.address, worker.port.unwrap_or(0));
    let cluster = json!({"worker": Vec::from_iter(gathering.workers.iter().map(endpoint))});
    let config = |index| json!({"cluster": cluster, "task": {"type": "worker", "index": index}});
    gathering.release(|rank| env([("TF_CONFIG", &config(rank))])).await;
    Ok(())
}
