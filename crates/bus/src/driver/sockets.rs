//! Carries packets between hubs over TCP and Unix sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use runyard_core::secret::Secret;
use runyard_wire::{Error, HANDSHAKE_TIME, Link, Purpose};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::address::{Listener, SocketAddress, Stream};
use super::{HubDriver, backoff, with_retry};
use crate::HubId;
use crate::hub::AttachPeer;
use crate::session::Packet;

/// An idle connection says that it is there this often, and is replaced after four times that.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// How nng's bus protocol starts a connection.
const NNG_GREETING: &[u8; 8] = b"\0SP\0\0\x70\0\0";

/// What each end says first.
#[derive(Serialize, Deserialize)]
struct Introduction {
    hub: HubId,
    /// The worker that this address is for.
    rank: Option<u32>,
}

impl HubDriver {
    /// Listens for the run's other nodes.
    pub(super) fn open_endpoint(self: &Rc<Self>, address: IpAddr) -> io::Result<(SocketAddr, PathBuf)> {
        let tcp = std::net::TcpListener::bind((address, 0))?;
        tcp.set_nonblocking(true)?;
        let bound = tcp.local_addr()?;
        let path = self.folder.join(format!("bus.{}", bound.port()));
        for listener in
            [Listener::Ipc(UnixListener::bind(&path)?), Listener::Tcp(TcpListener::from_std(tcp)?)]
        {
            spawn_local(self.clone().answer(listener, self.secret.clone(), None));
        }
        Ok((bound, path))
    }

    /// Listens for other runs. Without a host that is at this node's address, and without a path in its folder.
    pub(super) async fn listen_for(
        self: &Rc<Self>,
        rank: u32,
        wanted: &str,
        secret: &Secret,
    ) -> Result<String, String> {
        let key = (rank, wanted.to_owned());
        if let Some(known) = self.state.borrow().listeners.get(&key) {
            return Ok(known.clone());
        }
        let (listener, address) =
            self.bind(rank, wanted.parse()?).await.map_err(|error| match error.kind() {
                io::ErrorKind::AddrInUse => {
                    format!("cannot listen on {wanted}, which is taken; choose another")
                }
                _ => format!("cannot listen on {wanted}: {error}"),
            })?;
        spawn_local(self.clone().answer(listener, secret.clone(), Some(rank)));
        self.state.borrow_mut().listeners.insert(key, address.clone());
        Ok(address)
    }

    async fn bind(&self, rank: u32, wanted: SocketAddress) -> io::Result<(Listener, String)> {
        let (host, port) = match wanted {
            SocketAddress::Tcp(host, port) => (host, port),
            SocketAddress::Ipc(path) => {
                let is_open = path.as_os_str().is_empty();
                let path = if is_open { self.folder.join(format!("node.{rank}")) } else { path };
                return Ok((Listener::Ipc(UnixListener::bind(&path)?), format!("ipc://{}", path.display())));
            }
        };
        let own = self.state.borrow().address.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let everywhere: [SocketAddr; 2] =
            [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
        let listener = match host.as_str() {
            "" => TcpListener::bind((own, port)).await,
            "*" => TcpListener::bind(&everywhere[..]).await,
            host => TcpListener::bind((host, port)).await,
        }?;
        let address = format!("tcp://{}", listener.local_addr()?);
        Ok((Listener::Tcp(listener), address))
    }

    /// A caller that does not prove the secret is dropped without a word.
    async fn answer(self: Rc<Self>, listener: Listener, secret: Secret, rank: Option<u32>) {
        loop {
            let stream = with_retry(|| listener.accept()).await;
            let (driver, secret) = (self.clone(), secret.clone());
            spawn_local(async move {
                if let Ok(link) = Link::accept(stream, &secret, Purpose::Bus).await
                    && let Ok((link, other)) = driver.introduce(link, rank).await
                {
                    driver.carry(link, other.hub).await;
                }
            });
        }
    }

    /// Stays connected to another hub of the run, for as long as the leader lists it.
    pub(super) async fn keep_in_touch(self: Rc<Self>, hub: HubId) {
        let mut pauses = backoff();
        while let Some(addresses) = self.ways_to(hub) {
            for address in addresses {
                if let Ok((link, other)) = self.dial(&address, &self.secret).await {
                    self.carry(link, other.hub).await;
                    pauses = backoff();
                    break;
                }
            }
            sleep(pauses.next().unwrap_or_default()).await;
        }
        self.state.borrow_mut().dialled_hubs.remove(&hub);
    }

    /// Containers may share an address and no folder, so TCP is always the last.
    fn ways_to(&self, hub: HubId) -> Option<Vec<SocketAddress>> {
        let state = self.state.borrow();
        let (tcp, path) =
            state.hub.directory().endpoints.iter().find(|endpoint| endpoint.hub == hub)?.sockets.clone()?;
        let on_this_host = (state.address == Some(tcp.ip())).then_some(SocketAddress::Ipc(path));
        Some(on_this_host.into_iter().chain([SocketAddress::Tcp(tcp.ip().to_string(), tcp.port())]).collect())
    }

    /// Stays connected to whatever worker listens at an address.
    pub(super) async fn attach(self: Rc<Self>, text: String, address: SocketAddress, secret: Secret) {
        let mut pauses = backoff();
        let report = |reach| self.with(|state| state.hub.on_reach(&text, reach));
        loop {
            report(match self.dial(&address, &secret).await {
                Ok((link, Introduction { hub, rank: Some(rank) })) => {
                    report(AttachPeer::Worker(hub, rank));
                    self.carry(link, hub).await;
                    pauses = backoff();
                    AttachPeer::Nothing("it has hung up".to_owned())
                }
                Ok(_) => AttachPeer::Refusal(format!("no worker listens at {text}")),
                Err(Error::WrongSecret) => AttachPeer::Refusal(format!(
                    "{text} does not share this run's secret; give both the same RUNYARD_BUS_SECRET"
                )),
                Err(error @ Error::Version(_)) => AttachPeer::Refusal(format!("{text}: {error}")),
                Err(_)
                    if timeout(HANDSHAKE_TIME, speaks_nng(&address))
                        .await
                        .is_ok_and(|it| it.unwrap_or(false)) =>
                {
                    return report(AttachPeer::Nng);
                }
                Err(error) => AttachPeer::Nothing(error.to_string()),
            });
            sleep(pauses.next().unwrap_or_default()).await;
        }
    }

    async fn dial(&self, address: &SocketAddress, secret: &Secret) -> Result<(Link, Introduction), Error> {
        let connected = timeout(HANDSHAKE_TIME, address.connect()).await.map_err(io::Error::from).flatten();
        let stream: Stream =
            connected.inspect_err(|error| tracing::debug!(%error, "cannot reach another hub"))?;
        self.introduce(Link::connect(stream, secret, Purpose::Bus).await?, None).await
    }

    async fn introduce(&self, mut link: Link, rank: Option<u32>) -> Result<(Link, Introduction), Error> {
        link.sender.send_packed(&Introduction { hub: self.id, rank }).await?;
        let other =
            timeout(HANDSHAKE_TIME, link.receiver.receive_packed()).await.map_err(io::Error::from)??;
        Ok((link, other))
    }

    async fn carry(&self, Link { mut receiver, mut sender }: Link, hub: HubId) {
        let (carrier, mut queue) = mpsc::unbounded_channel();
        self.with(|state| {
            state.carriers.entry(hub).or_default().push(carrier.clone());
            state.hub.on_carrier(hub);
        });
        let reading = async {
            loop {
                match timeout(4 * KEEP_ALIVE, receiver.receive_packed::<Option<Packet>>()).await {
                    Ok(Ok(None)) => {}
                    Ok(Ok(Some(packet))) => self.receive(packet),
                    ended => return ended.is_ok(),
                }
            }
        };
        let writing = async {
            // What the other end said before it left must still be read.
            while sender.send_packed(&timeout(KEEP_ALIVE, queue.recv()).await.ok().flatten()).await.is_ok() {}
            std::future::pending().await
        };
        let was_closed = tokio::select! { closed = reading => closed, closed = writing => closed };
        self.with(|state| {
            let carriers = state.carriers.entry(hub).or_default();
            carriers.retain(|other| !other.same_channel(&carrier));
            if carriers.is_empty() {
                state.carriers.remove(&hub);
                was_closed.then(|| state.hub.on_hang_up(hub));
            }
        });
    }
}

/// A hub says nothing before it has been greeted in full, and nng greets at once.
async fn speaks_nng(address: &SocketAddress) -> io::Result<bool> {
    let (mut stream, mut greeting) = (address.connect().await?, [0; 8]);
    stream.write_all(NNG_GREETING).await?;
    stream.shutdown().await?;
    stream.read_exact(&mut greeting).await?;
    Ok(greeting == *NNG_GREETING)
}
