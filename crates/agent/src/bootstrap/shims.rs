//! The two programs that mpirun starts: one in place of ssh, and one in place of each rank.

use std::io::{self, Write};

use tokio::net::UnixStream;

use super::context::{BootstrapContext, block_on, report};
use super::link::{Arrival, BootstrapLink, DaemonCommand};
use super::mpi;

/// How Open MPI and the libraries under it name what they tell a rank.
const RANK_PREFIXES: [&str; 7] = ["OMPI_", "PMIX_", "OPAL_", "ORTE_", "PRTE_", "HFI_", "IPATH_"];

/// Runs a shell line on a host of the hostfile, and returns its exit status.
pub fn launch_daemon(host: String, words: &[String]) -> u8 {
    let line = words.join(" ");
    report(block_on(async {
        if line.trim() == "echo $SHELL" {
            // The daemon launcher has sh. mpirun writes the same for bash, but for reading a .profile first.
            return writeln!(io::stdout(), "/bin/bash").map(|()| 0);
        }
        let context = BootstrapContext::from_env()?;
        let mut server =
            BootstrapLink::connect(UnixStream::connect(context.file(mpi::SOCKET)).await?, &context.secret)
                .await?;
        server.send(&DaemonCommand { host, line }).await?;
        // The server ends with the command, which need not wait for its daemons.
        server.receive::<Result<u8, String>>().await.unwrap_or(Ok(0)).map_err(io::Error::other)
    }))
}

/// Hands this process's rank to a worker, and lasts as long as that one.
pub fn act_as_rank() -> u8 {
    report(block_on(async {
        let rank = std::env::var("OMPI_COMM_WORLD_RANK").ok().and_then(|rank| rank.parse().ok());
        let rank = rank.ok_or_else(|| io::Error::other("the mpirun on PATH is not Open MPI's"))?;
        let text = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let env =
            text.filter(|(name, _)| RANK_PREFIXES.iter().any(|prefix| name.starts_with(prefix))).collect();
        let (mut server, _) = BootstrapLink::to_server(&BootstrapContext::from_env()?, false).await;
        server.send(&Arrival::Rank { rank, env }).await?;
        server.closed().await;
        Ok(0)
    }))
}
