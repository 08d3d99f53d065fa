//! Control connections between agents.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use runyard_core::secret::Secret;
use runyard_gang::{DialError, Disconnect, Route};
use runyard_wire::{HANDSHAKE_TIME, Link, Purpose, connect_tcp};
use serde::Serialize;
use serde::de::DeserializeOwned;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::kept_state::Service;
use crate::objects;
use crate::sender::QueueSender;
use crate::sessions::Sessions;
use crate::tasks::dispatcher::Caller;

/// The head start of each of the leader's addresses over the next.
const STAGGER: Duration = Duration::from_millis(100);

pub(crate) struct ControlLink {
    link: Link,
    is_local: bool,
}

/// Where an agent listens for the others.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Listen {
    /// On every address of the node, IPv4 and IPv6.
    Everywhere,
    /// The same, but the others are told only the addresses of this interface.
    Interface(String),
    /// Port 0 takes any free one.
    At(SocketAddr),
}

impl std::str::FromStr for Listen {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(text.parse().map_or_else(|_| Self::Interface(text.to_owned()), Self::At))
    }
}

/// Returns the listener, and the addresses to publish for it.
pub(crate) fn listen(listen: &Listen) -> io::Result<(TcpListener, Vec<SocketAddr>)> {
    let listener = match listen {
        Listen::At(address) => bind(*address),
        _ => bind((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| bind((Ipv4Addr::UNSPECIFIED, 0).into())),
    }?;
    let bound = listener.local_addr()?;
    if !bound.ip().is_unspecified() {
        return Ok((listener, vec![bound]));
    }
    let mut interfaces = if_addrs::get_if_addrs()?;
    interfaces.retain(|interface| {
        let is_wanted = match listen {
            Listen::Interface(name) => interface.name == *name,
            _ => !interface.is_loopback(),
        };
        is_wanted && !(interface.ip().is_ipv6() && (bound.is_ipv4() || interface.is_link_local()))
    });
    interfaces.sort_by_key(|interface| {
        (!interface.is_oper_up(), interface.is_link_local(), interface.ip().is_ipv6())
    });
    let mut addresses: Vec<IpAddr> = interfaces.iter().map(if_addrs::Interface::ip).collect();
    match listen {
        Listen::Interface(name) if addresses.is_empty() => {
            return Err(io::Error::other(format!("this node has no interface `{name}` with an address")));
        }
        _ if addresses.is_empty() => addresses.push(Ipv4Addr::LOCALHOST.into()),
        _ => {}
    }
    Ok((listener, addresses.into_iter().map(|address| SocketAddr::new(address, bound.port())).collect()))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    TcpListener::from_std(runyard_host::listener::bind(address)?)
}

pub(crate) async fn next_connection(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                // It fails only on a connection that has ended, which its first read shows.
                let _ = stream.set_nodelay(true);
                return (stream, peer);
            }
            Err(error) => tracing::debug!(%error, "cannot accept a connection"),
        }
        // Out of file descriptors, most likely. Handshakes that time out give some back.
        sleep(STAGGER).await;
    }
}

/// Hands over each connection that proves the secret. Others are told nothing.
pub(crate) async fn accept(
    listener: TcpListener,
    secret: Secret,
    values_dir: PathBuf,
    kept_state: Arc<Service>,
    sessions: Arc<Sessions>,
    members: QueueSender<Box<ControlLink>>,
    callers: QueueSender<Box<Caller>>,
) {
    loop {
        let (mut stream, peer) = next_connection(&listener).await;
        let (secret, values_dir, members, callers) =
            (secret.clone(), values_dir.clone(), members.clone(), callers.clone());
        let (kept_state, sessions) = (kept_state.clone(), sessions.clone());
        tokio::spawn(async move {
            let (purpose, keys) = runyard_wire::authenticate(&mut stream, &secret)
                .await
                .inspect_err(|error| tracing::debug!(%peer, %error, "turned away"))
                .ok()?;
            match purpose {
                Purpose::Control => {
                    let is_local = peer.ip().to_canonical().is_loopback();
                    members.send(Box::new(ControlLink { link: Link::authenticated(stream, keys), is_local }));
                }
                Purpose::Values => objects::serve(stream.into_std().ok()?, keys, values_dir, secret),
                Purpose::KeptState => kept_state.serve_agent(stream.into_std().ok()?, keys),
                Purpose::Session => sessions.serve(Link::authenticated(stream, keys)).await.ok()?,
                Purpose::Tasks | Purpose::Calls => {
                    callers.send(Box::new(Caller { stream: stream.into_std().ok()?, keys, purpose }))
                }
                _ => tracing::debug!(%peer, ?purpose, "turned away: not served here"),
            }
            Some(())
        });
    }
}

/// Tries all targets, the earlier ones first, and keeps the first that proves the secret.
pub(crate) async fn dial(
    targets: Vec<String>,
    limit: Option<Duration>,
    secret: Secret,
) -> Result<(Route, Box<ControlLink>), DialError> {
    let mut tries = JoinSet::new();
    for (place, target) in (0..).zip(targets) {
        let secret = secret.clone();
        tries.spawn(async move {
            if place > 0 {
                sleep(STAGGER * place).await;
            }
            let connected = timeout(limit.unwrap_or(HANDSHAKE_TIME), connect(&target, &secret)).await;
            (target, connected.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into())))
        });
    }
    let (mut refused, mut wrong_secret, mut errors) = (true, false, Vec::new());
    while let Some(Ok((target, connected))) = tries.join_next().await {
        match connected {
            Ok(connected) => return Ok(connected),
            Err(error) => {
                refused &= matches!(&error, runyard_wire::Error::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused);
                wrong_secret |= matches!(error, runyard_wire::Error::WrongSecret);
                errors.push(format!("{target}: {error}"));
            }
        }
    }
    Err(DialError { refused, wrong_secret, message: format!("tried {}", errors.join("; ")) })
}

async fn connect(target: &str, secret: &Secret) -> Result<(Route, Box<ControlLink>), runyard_wire::Error> {
    let stream = connect_tcp(target).await?;
    let (address, leader_address) =
        (stream.local_addr()?.ip().to_canonical(), stream.peer_addr()?.ip().to_canonical());
    let link = Link::connect(stream, secret, Purpose::Control).await?;
    let control = ControlLink { link, is_local: leader_address.is_loopback() };
    Ok((Route { target: target.to_owned(), address, leader_address }, Box::new(control)))
}

/// The sending end of a connection. Dropping it closes the connection once all has been sent.
pub(crate) type Outbox<T> = mpsc::UnboundedSender<T>;

/// `arrivals` gets each message that arrives, and then how the connection has ended.
pub(crate) fn carry<In, Out>(
    ControlLink { link: Link { mut receiver, mut sender }, is_local }: ControlLink,
    arrivals: QueueSender<Result<In, Disconnect>>,
    tasks: &mut JoinSet<()>,
) -> Outbox<Out>
where
    In: DeserializeOwned + Send + 'static,
    Out: Serialize + Send + Sync + 'static,
{
    let (outbox, mut queue) = mpsc::unbounded_channel::<Out>();
    while tasks.try_join_next().is_some() {}
    tasks.spawn(async move {
        let reading = async {
            loop {
                match receiver.receive().await.inspect_err(log_end) {
                    Ok(message) => arrivals.send(Ok(message)),
                    Err(runyard_wire::Error::Io(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                        return Disconnect::Clean;
                    }
                    // A reset may be a firewall's, unless the peer is on this machine.
                    Err(runyard_wire::Error::Io(_)) if is_local => return Disconnect::Clean,
                    Err(_) => return Disconnect::Broken,
                }
            }
        };
        let writing = async {
            while let Some(message) = queue.recv().await {
                if let Err(error) = sender.send(&message).await {
                    log_end(&error);
                    // What the peer said before it left must still be read.
                    return std::future::pending().await;
                }
            }
        };
        let disconnect =
            tokio::select! { disconnect = reading => disconnect, () = writing => Disconnect::Broken };
        arrivals.send(Err(disconnect));
    });
    outbox
}

fn log_end(error: &runyard_wire::Error) {
    match error {
        // Its words may quote the message, which may hold variables.
        runyard_wire::Error::Malformed(_) => {
            tracing::debug!("a control connection brought a malformed message")
        }
        error => tracing::debug!(%error, "a control connection has ended"),
    }
}

/// The interface that has `address`, if this host's name does not lead off the machine.
pub(crate) fn interface_that_name_misses(address: IpAddr) -> Option<String> {
    let first_of_name = || (runyard_host::host_name(), 0).to_socket_addrs().ok()?.next();
    if address.is_loopback() || first_of_name().is_some_and(|named| !named.ip().is_loopback()) {
        return None;
    }
    if_addrs::get_if_addrs()
        .ok()?
        .into_iter()
        .find(|interface| interface.ip() == address)
        .map(|interface| interface.name)
}
