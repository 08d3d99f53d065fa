//! The bootstrap's connections, and what is said on them.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use runyard_core::job::Env;
use runyard_core::secret::Secret;
use runyard_wire::{Link, Purpose, connect_tcp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use super::context::BootstrapContext;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// The first message to the server.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Arrival {
    /// Answered with a [`Verdict`].
    Worker(WorkerInfo),
    /// Is sent a [`DaemonCommand`] for each daemon, and answers with its exit status.
    DaemonLauncher(MpiHost),
    /// What mpirun has started in a worker's place.
    Rank { rank: u32, env: Env },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct WorkerInfo {
    pub rank: u32,
    pub mpi_host: MpiHost,
    /// One that it holds for its program.
    pub port: Option<u16>,
    pub procs: u32,
}

/// Nodes that have the same are one host to Open MPI, as on the local backend.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct MpiHost {
    /// Its end of the connection to the server.
    pub address: IpAddr,
    identity: String,
}

/// A worker's variables, or why it cannot start.
pub(super) type Verdict = Result<Env, String>;

/// What mpirun would have asked of ssh.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct DaemonCommand {
    pub host: String,
    pub line: String,
}

pub(super) struct BootstrapLink(Link);

impl BootstrapLink {
    pub async fn accept(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        secret: &Secret,
    ) -> Option<Self> {
        Link::accept(stream, secret, Purpose::Bootstrap).await.map(Self).ok()
    }

    pub async fn connect(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        secret: &Secret,
    ) -> io::Result<Self> {
        Link::connect(stream, secret, Purpose::Bootstrap).await.map(Self).map_err(io::Error::other)
    }

    /// Tries until the server listens. Its node may still be in its setup lines, and if it fails the agents say so.
    pub async fn to_server(context: &BootstrapContext, outlasts_exec: bool) -> (Self, MpiHost) {
        let once = || async {
            let stream = connect_tcp(context.spec.server).await?;
            if outlasts_exec {
                fcntl(stream.as_fd(), FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            let mpi_host = MpiHost::at(stream.local_addr()?.ip());
            io::Result::Ok((Self::connect(stream, &context.secret).await?, mpi_host))
        };
        let pauses = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE);
        tracing::debug!(server = %context.spec.server, "connecting to the bootstrap's server");
        once.retry(pauses.without_max_times()).await.expect("it is tried until it succeeds")
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.sender.send(message).await.map_err(lost)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.0.receiver.receive().await.map_err(lost)
    }

    /// For a link on which nothing more is said.
    pub async fn closed(&mut self) {
        let _ = self.receive::<()>().await;
    }
}

impl MpiHost {
    fn at(address: IpAddr) -> Self {
        // Containers on the host's network share its name and address, but not their files.
        let mounts = std::fs::read_link("/proc/self/ns/mnt").unwrap_or_default();
        Self {
            address: address.to_canonical(),
            identity: format!("{} {}", runyard_host::host_name(), mounts.display()),
        }
    }
}

/// In words that make the agent blame the peer.
fn lost(error: runyard_wire::Error) -> io::Error {
    io::Error::other(format!("the connection on which the workers meet was closed by peer ({error})"))
}
