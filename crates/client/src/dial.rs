//! Connects the client to a run's leader: through the backend's tunnel, directly, or by the backend's detour.

use std::net::SocketAddr;
use std::sync::Arc;

use runyard_backend::{Backend, Launched};
use runyard_core::secret::Secret;
use runyard_core::state::Lease;
use runyard_wire::{Link, Purpose, connect_tcp};
use tokio::task::{JoinSet, spawn_blocking};

pub(crate) type Fault = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub(crate) struct RunAccess {
    pub backend: Arc<dyn Backend>,
    pub launched: Launched,
}

pub(crate) async fn dial(run: &RunAccess, lease: &Lease, purpose: Purpose) -> Result<Link, Fault> {
    let secret = run.launched.record.secret()?;
    let (own, node, port) =
        (run.clone(), lease.node, lease.addresses.first().ok_or("it has no address")?.port());
    if let Some(tunnel) =
        spawn_blocking(move || own.backend.live().tunnel(&own.launched, node, port)).await??
    {
        return through(tunnel, &secret, purpose).await;
    }
    let mut tries = JoinSet::new();
    for (address, secret) in lease.addresses.iter().map(|address| (*address, secret.clone())) {
        // An Executor's leader takes the newest connection, so only the first to prove itself may go on.
        let connect =
            async move { Ok::<_, Fault>((connect(address, &secret, Purpose::Values).await?, address)) };
        tries.spawn(async move { connect.await.map_err(|fault| format!("{address}: {fault}")) });
    }
    let mut faults = Vec::new();
    while let Some(tried) = tries.join_next().await {
        match tried? {
            Ok((link, _)) if purpose == Purpose::Values => return Ok(link),
            Ok((_, address)) => return connect(address, &secret, purpose).await,
            Err(fault) => faults.push(fault),
        }
    }
    Err(format!("tried {}", faults.join("; ")).into())
}

/// For a leader that [`dial`] cannot reach.
pub(crate) async fn dial_by_detour(
    run: &RunAccess,
    lease: &Lease,
    purpose: Purpose,
) -> Result<Option<Link>, Fault> {
    let (own, addresses) = (run.clone(), lease.addresses.clone());
    match spawn_blocking(move || own.backend.live().detour(&own.launched, &addresses)).await?? {
        Some(detour) => through(detour, &run.launched.record.secret()?, purpose).await.map(Some),
        None => Ok(None),
    }
}

async fn through(
    tunnel: std::os::unix::net::UnixStream,
    secret: &Secret,
    purpose: Purpose,
) -> Result<Link, Fault> {
    tunnel.set_nonblocking(true)?;
    Ok(Link::connect(tokio::net::UnixStream::from_std(tunnel)?, secret, purpose).await?)
}

async fn connect(address: SocketAddr, secret: &Secret, purpose: Purpose) -> Result<Link, Fault> {
    Ok(Link::connect(connect_tcp(address).await?, secret, purpose).await?)
}
