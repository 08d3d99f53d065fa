//! A meeting's connections, and what is said on them.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use runyard_core::job::Env;
use runyard_core::secret::Secret;
use runyard_wire::{Purpose, Receiver, Sender};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::Context;
use crate::network::HANDSHAKE_TIME;
use crate::node;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// The first message to the hub.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Hello {
    /// Answered with a [`Verdict`].
    Worker(Worker),
    /// Is sent a [`Launch`] for each daemon, and answers with its exit status.
    Deputy(Machine),
    /// What mpirun has started in a worker's place.
    Rank { rank: u32, env: Env },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Worker {
    pub rank: u32,
    pub machine: Machine,
    /// One that it holds for its program.
    pub port: Option<u16>,
    pub procs: u32,
}

/// Nodes that have the same are one host to Open MPI, as on the local backend.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Machine {
    /// Its end of the connection to the hub.
    pub address: IpAddr,
    identity: String,
}

/// A worker's variables, or why it cannot start.
pub(super) type Verdict = Result<Env, String>;

/// What mpirun would have asked of ssh.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Launch {
    pub host: String,
    pub line: String,
}

type Reader = Box<dyn AsyncRead + Unpin + Send>;
type Writer = Box<dyn AsyncWrite + Unpin + Send>;

pub(super) struct Link {
    pub receiver: Receiver<Reader>,
    pub sender: Sender<Writer>,
}

impl Link {
    pub async fn accept(
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
        secret: &Secret,
    ) -> Option<Self> {
        let (reader, writer) = halves(stream);
        match timeout(HANDSHAKE_TIME, runyard_wire::accept(reader, writer, secret)).await {
            Ok(Ok((Purpose::Meeting, receiver, sender))) => Some(Self { receiver, sender }),
            _ => None,
        }
    }

    pub async fn connect(
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
        secret: &Secret,
    ) -> io::Result<Self> {
        let (reader, writer) = halves(stream);
        let connected =
            timeout(HANDSHAKE_TIME, runyard_wire::connect(reader, writer, secret, Purpose::Meeting));
        let (receiver, sender) = connected.await?.map_err(io::Error::other)?;
        Ok(Self { receiver, sender })
    }

    /// Tries until the hub listens. Its node may still be in its setup lines, and if it fails the agents say so.
    pub async fn to_hub(context: &Context, outlasts_exec: bool) -> (Self, Machine) {
        let once = async || {
            let stream = timeout(HANDSHAKE_TIME, TcpStream::connect(context.invitation.hub)).await??;
            stream.set_nodelay(true)?;
            if outlasts_exec {
                fcntl(stream.as_fd(), FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            let machine = Machine::at(stream.local_addr()?.ip());
            io::Result::Ok((Self::connect(stream, &context.secret).await?, machine))
        };
        let mut pause = FIRST_PAUSE;
        loop {
            match once().await {
                Ok(connected) => return connected,
                Err(_) => sleep(pause).await,
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.sender.send(message).await.map_err(lost)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.receiver.receive().await.map_err(lost)
    }

    /// For a link on which nothing more is said.
    pub async fn closed(&mut self) {
        let _ = self.receive::<()>().await;
    }
}

impl Machine {
    fn at(address: IpAddr) -> Self {
        // Containers on the host's network share its name and address, but not their files.
        let mounts = std::fs::read_link("/proc/self/ns/mnt").unwrap_or_default();
        Self {
            address: address.to_canonical(),
            identity: format!("{} {}", node::host_name(), mounts.display()),
        }
    }
}

fn halves(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> (Reader, Writer) {
    let (reader, writer) = tokio::io::split(stream);
    (Box::new(reader), Box::new(writer))
}

/// In words that make the agent blame the peer.
fn lost(error: runyard_wire::Error) -> io::Error {
    io::Error::other(format!("the connection on which the workers meet was closed by peer ({error})"))
}
