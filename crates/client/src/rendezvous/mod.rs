//! One run made of a command on each host, which find each other at an endpoint.
//!
//! The command that listens there is the [`Host`]: it makes the record and starts the leader. Each other is a [`Joiner`],
//! whose agent joins that leader, and whose output goes to the host for the record. So no folder need be shared.

mod client;
mod server;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use runyard_backend::{Error, Result};
use runyard_compat::torchrun::Rendezvous;
use runyard_core::Invalid;
use runyard_core::event::Event;
use runyard_core::plan::OwnNode;
use runyard_core::secret::Secret;
use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};

pub use self::client::Joiner;
pub use self::server::Host;
use crate::Client;
pub use crate::submission::Hosting;

const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_secs(1))
    .without_max_times();
/// A wait this long gets a note.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// A peer that acknowledges nothing for this long has gone.
const SILENCE: Duration = Duration::from_secs(40);

pub enum Side {
    Host(Host),
    Joiner(Box<Joiner>),
}

/// A joiner's first message. Blocks of its agent's transcript follow.
#[derive(Debug, Serialize, Deserialize)]
struct JoinRequest {
    name: String,
    terms: String,
    node: Option<u32>,
    /// It takes no other node.
    insists: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Answer {
    Refused {
        message: String,
        help: String,
    },
    /// Its node is taken, for now.
    Wait(String),
    Welcome {
        run_id: String,
        node: u32,
        leader_port: u16,
    },
    Event(Box<Event>),
    Ended {
        code: u8,
        report: String,
    },
}

impl Client {
    pub fn shared_secret(&self) -> Result<Secret> {
        Ok(self.home.shared_secret(&self.environment).map_err(|error| {
            Invalid::new(format!("the hosts have no secret to share: {error}"))
                .help(format!("set {} to the same 16 or more characters on each", Secret::VARIABLE))
        })?)
    }

    /// Listens at the endpoint, or waits for the command that does. `nodes` is the most that the run may have.
    pub fn meet(&self, at: &Rendezvous, nodes: u32, secret: Secret) -> Result<Side> {
        let address = at.local_addr.as_deref().map(own_address).transpose()?;
        // Ranks then follow Slurm's order of nodes, which keeps neighbours together.
        let by_slurm = || self.environment.var("SLURM_NODEID")?.parse().ok().filter(|node| *node < nodes);
        let node = at.node_rank.or_else(by_slurm);
        let hello = JoinRequest {
            name: runyard_host::host_name(),
            terms: at.terms.clone(),
            node,
            insists: at.node_rank.is_some(),
        };
        let loopback = if at.host == "localhost" {
            Some(Ipv4Addr::LOCALHOST.into())
        } else {
            at.host.parse().ok().filter(IpAddr::is_loopback)
        };
        let (began, mut pauses, mut has_told) = (Instant::now(), PAUSES.build(), false);
        loop {
            // A pod's name may appear only after a while.
            let found = loopback.map_or_else(|| resolve(&at.host), |address| Ok(vec![address]));
            let is_here = || is_own_name(&at.host) || found.iter().flatten().any(|address| is_own(*address));
            let mut taken = None;
            if at.is_host.unwrap_or_else(is_here) {
                match listen(loopback, at.port) {
                    Ok(listener) => {
                        let mut own = OwnNode::default();
                        (own.number, own.loopback, own.address) = (node.unwrap_or(0), loopback, address);
                        let hosting = Hosting { node: own, join_timeout: at.join_timeout, secret };
                        return Ok(Side::Host(Host { listener, hello, nodes, hosting }));
                    }
                    // Another of the job's commands on this machine may have been first.
                    Err(error) if error.kind() == io::ErrorKind::AddrInUse && at.is_host.is_none() => {
                        taken = Some(error)
                    }
                    Err(error) => return Err(cannot_listen(&error)),
                }
            }
            let targets = found.map(|found| {
                Vec::from_iter(found.into_iter().map(|address| SocketAddr::new(address, at.port)))
            });
            let reason = match targets
                .map_err(Into::into)
                .and_then(|targets| client::HostConnection::dial(&targets, &secret))
            {
                Ok(line) => match line.greet(&hello, &secret, address, self.reporter.as_ref())? {
                    Some(joiner) => return Ok(Side::Joiner(Box::new(joiner))),
                    None => "it hung up".to_owned(),
                },
                Err(runyard_wire::Error::Io(error))
                    if taken.is_none() || error.kind() == io::ErrorKind::ConnectionRefused =>
                {
                    error.to_string()
                }
                Err(error) => return Err(self.mismatch(at, &error, taken)),
            };
            let waiting_for = format!("the command at {}:{}", at.host, at.port);
            if began.elapsed() > at.join_timeout.0 {
                let help = "start it on that host too, and check that this one can reach it; `--rdzv-conf join_timeout=SECONDS` waits longer";
                return Err(Error::backend_with_help(
                    format!("{waiting_for} has not answered in {}: {reason}", at.join_timeout),
                    help,
                ));
            }
            if began.elapsed() > LONG_WAIT && !std::mem::replace(&mut has_told, true) {
                self.reporter.note(&format!("waiting for {waiting_for}: {reason}"));
            }
            std::thread::sleep(pauses.next().unwrap_or_default());
        }
    }

    fn mismatch(&self, at: &Rendezvous, error: &runyard_wire::Error, taken: Option<io::Error>) -> Error {
        let (file, variable) = (self.home.shared_secret_file(), Secret::VARIABLE);
        let invalid = match (error, taken) {
            (runyard_wire::Error::WrongSecret, _) => Invalid::new(format!(
                "the command at {}:{} has another secret",
                at.host, at.port
            ))
            .help(format!(
                "where hosts do not share {}, set {variable} to the same 16 or more characters on each",
                file.display()
            )),
            (_, Some(taken)) => return cannot_listen(&taken),
            _ => Invalid::new(format!("cannot meet at {}:{}: {error}", at.host, at.port))
                .help("use `runyard torchrun` on every host, and a port that nothing else has"),
        };
        invalid.into()
    }
}

fn cannot_listen(error: &io::Error) -> Error {
    Invalid::new(error.to_string()).help("give every host another port").into()
}

fn listen(loopback: Option<IpAddr>, port: u16) -> io::Result<std::net::TcpListener> {
    let bind = |address: IpAddr| runyard_host::listener::bind((address, port).into());
    loopback.map_or_else(
        || bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into())),
        bind,
    )
}

fn resolve(host: &str) -> io::Result<Vec<IpAddr>> {
    Ok((host, 0).to_socket_addrs()?.map(|address| address.ip()).collect())
}

fn is_own(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

/// With or without its domain.
fn is_own_name(host: &str) -> bool {
    let own = runyard_host::host_name();
    own.strip_prefix(host).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn own_address(name: &str) -> Result<IpAddr> {
    let invalid = |error| {
        Invalid::new(format!("--local-addr={name} leads to no address: {error}"))
            .help("give one of this host's")
    };
    let found = resolve(name.trim_start_matches('[').trim_end_matches(']'));
    Ok(found
        .and_then(|found| found.first().copied().ok_or(io::ErrorKind::NotFound.into()))
        .map_err(invalid)?)
}

fn notice_silence(stream: &tokio::net::TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(SILENCE / 4).with_interval(SILENCE / 4).with_retries(3),
    )
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
