//! A connection to a pod's port, through the API server.

use std::os::unix::net::UnixStream;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use runyard_backend::{Error, Result};
use runyard_core::log_failure;

use super::cluster::ask;
use super::pods;
use super::run::ClusterRun;

pub async fn open(run: &ClusterRun, node: u32, port: u16) -> Result<UnixStream> {
    let (pods, _) = pods::by_node(run.pods().await?);
    let pod = pods.get(&node).ok_or_else(|| Error::backend(format!("node {node} has no pod")))?;
    let mut forwarder = ask(run.cluster.api::<Pod>().portforward(&pod.name_any(), &[port])).await?;
    let mut remote =
        forwarder.take_stream(port).ok_or_else(|| Error::backend("the port is not forwarded"))?;
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut ours = tokio::net::UnixStream::from_std(ours)?;
    tokio::spawn(async move {
        // Whoever has the other end learns of a fault when it closes.
        log_failure!(
            tokio::io::copy_bidirectional_with_sizes(&mut ours, &mut remote, 1 << 18, 1 << 18).await,
            "a tunnel has broken"
        );
        forwarder.abort();
    });
    Ok(theirs)
}
