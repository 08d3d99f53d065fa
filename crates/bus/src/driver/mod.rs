//! Runs a hub on a thread of its own, so that a flood of messages never delays the agent's heartbeat.

mod address;
mod redis;
mod redis_url;
mod sockets;
mod worker_socket;
mod workers;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::os::unix::net;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use runyard_core::secret::Secret;
use runyard_proto::directory::{Directory, Endpoint};
use rustc_hash::FxHashMap;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, mpsc};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::hub::{Hub, TICK};
use crate::requests::WorkerNotice;
use crate::session::Packet;
use crate::{HubId, MemberId};

/// Tells a worker where its hub's socket is.
pub const VARIABLE: &str = "RUNYARD_BUS";
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub fn socket_in(folder: &Path) -> PathBuf {
    folder.join("bus")
}

/// An agent's handle on its hub. Until a worker connects, it costs one socket.
pub struct Service(mpsc::UnboundedSender<(Directory, IpAddr)>);

impl Service {
    /// `folder` must be private, since whoever can open the socket in it is taken for a worker. `register` asks the leader for
    /// its directory, and says where this hub listens. Call this in a tokio runtime.
    pub fn offer(
        folder: &Path,
        secret: Secret,
        register: impl Fn(Option<Endpoint>) + Send + 'static,
    ) -> io::Result<Self> {
        let listener = UnixListener::bind(socket_in(folder))?;
        let (sender, directories) = mpsc::unbounded_channel();
        let folder = folder.to_owned();
        tokio::spawn(async move {
            let first = with_retry(|| listener.accept()).await.0.into_std()?;
            let listener = listener.into_std()?;
            let work = move || {
                keep_freed_memory();
                let id = getrandom::u64().map_err(io::Error::other)?;
                let state = RefCell::new(DriverState { hub: Hub::new(id), ..DriverState::default() });
                let driver = HubDriver {
                    id,
                    folder,
                    secret,
                    register: Box::new(register),
                    state,
                    changed: Notify::new(),
                };
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                LocalSet::new().block_on(&runtime, Rc::new(driver).run(listener, first, directories))
            };
            // If this fails, workers find the socket closed, and say so.
            std::thread::Builder::new().name("bus".into()).spawn(move || -> io::Result<()> {
                work().inspect_err(|error| tracing::debug!(%error, "the hub has ended"))
            })
        });
        Ok(Self(sender))
    }

    /// `address` is this node's.
    pub fn update(&self, directory: Directory, address: IpAddr) {
        let _ = self.0.send((directory, address));
    }
}

type Carrier = mpsc::UnboundedSender<Packet>;

struct HubDriver {
    id: HubId,
    folder: PathBuf,
    secret: Secret,
    register: Box<dyn Fn(Option<Endpoint>)>,
    state: RefCell<DriverState>,
    changed: Notify,
}

#[derive(Default)]
struct DriverState {
    hub: Hub,
    address: Option<IpAddr>,
    /// The first worker chooses it.
    transport: Option<Transport>,
    endpoint: Option<Endpoint>,
    writers: FxHashMap<MemberId, Rc<Notify>>,
    /// Packets take the newest that is open.
    carriers: FxHashMap<HubId, Vec<Carrier>>,
    redis: Option<Carrier>,
    /// The outcome of the first connection to Redis.
    redis_start: Option<Result<(), String>>,
    dialled_hubs: HashSet<HubId>,
    dialled_addresses: HashSet<String>,
    /// By what a rank has asked to listen on, the address that it got. They outlast its attempts.
    listeners: HashMap<(u32, String), String>,
}

#[derive(Clone, PartialEq)]
enum Transport {
    Sockets,
    Redis(String),
}

impl HubDriver {
    async fn run(
        self: Rc<Self>,
        listener: net::UnixListener,
        first: net::UnixStream,
        mut directories: mpsc::UnboundedReceiver<(Directory, IpAddr)>,
    ) -> io::Result<()> {
        let listener = UnixListener::from_std(listener)?;
        spawn_local(self.clone().serve_worker(UnixStream::from_std(first)?));
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                (stream, _) = with_retry(|| listener.accept()) => {
                    spawn_local(self.clone().serve_worker(stream));
                }
                Some((directory, address)) = directories.recv() => {
                    self.with(|state| {
                        state.hub.set_directory(directory);
                        state.address = Some(address);
                    });
                    self.follow_directory();
                }
                _ = ticks.tick() => self.with(|state| state.hub.tick()),
            }
        }
    }

    /// Gives the hub its inputs, and sends what comes of them on its way.
    fn with<T>(&self, inputs: impl FnOnce(&mut DriverState) -> T) -> T {
        let state = &mut *self.state.borrow_mut();
        let outcome = inputs(state);
        state.hub.settle();
        while let Some(packet) = state.hub.next_packet() {
            // Without a carrier it is lost, and the session sends it again.
            let direct = state.carriers.get(&packet.to).and_then(|carriers| carriers.last());
            drop(direct.or(state.redis.as_ref()).map(|carrier| carrier.send(packet)));
        }
        state
            .hub
            .members_with_output()
            .filter_map(|member| state.writers.get(&member))
            .for_each(|it| it.notify_one());
        self.changed.notify_waiters();
        outcome
    }

    fn receive(&self, packet: Packet) {
        self.with(|state| {
            if let Err(error) = state.hub.on_packet(packet) {
                let message =
                    format!("the bus cannot read another node ({error}); use one runyard on all nodes");
                state.hub.tell_all(&WorkerNotice::Failed { message });
            }
        });
    }

    async fn until<T>(&self, look: impl Fn(&DriverState) -> Option<T>) -> T {
        loop {
            let found = look(&self.state.borrow());
            match found {
                Some(found) => return found,
                None => self.changed.notified().await,
            }
        }
    }

    fn follow_directory(self: &Rc<Self>) {
        if let Err(message) = self.meet_other_nodes() {
            self.with(|state| state.hub.tell_all(&WorkerNotice::Failed { message }));
        }
    }

    fn meet_other_nodes(self: &Rc<Self>) -> Result<(), String> {
        let state = &mut *self.state.borrow_mut();
        let (Some(address), Some(transport)) = (state.address, &state.transport) else { return Ok(()) };
        let (directory, uses_redis) = (state.hub.directory(), *transport != Transport::Sockets);
        if directory.nodes == 1 {
            return Ok(());
        }
        let is_current =
            |endpoint: &Endpoint| endpoint.sockets.as_ref().is_none_or(|(at, _)| at.ip() == address);
        if !state.endpoint.as_ref().is_some_and(is_current) {
            let sockets = (!uses_redis).then(|| self.open_endpoint(address)).transpose();
            let sockets = sockets.map_err(|error| format!("the bus cannot listen on {address}: {error}"))?;
            state.endpoint = Some(Endpoint { hub: self.id, sockets });
            (self.register)(state.endpoint.clone());
        }
        if directory.endpoints.iter().any(|endpoint| endpoint.sockets.is_none() != uses_redis) {
            return Err(MIXED_TRANSPORTS.to_owned());
        }
        for endpoint in directory.endpoints.iter().filter(|endpoint| !uses_redis && self.id < endpoint.hub) {
            if state.dialled_hubs.insert(endpoint.hub) {
                spawn_local(self.clone().keep_in_touch(endpoint.hub));
            }
        }
        Ok(())
    }
}

const MIXED_TRANSPORTS: &str =
    "the workers of this run disagree on Redis; give all of them the same server, or none";

/// glibc would give each large message's memory back to the kernel, and faulting it in again halves the throughput.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 64 << 20)] {
        // SAFETY: it only sets a number, under the allocator's lock.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

/// Accepting fails when there are no file descriptors left, and handshakes that time out give some back.
async fn with_retry<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::debug!(%error, "cannot accept a connection"),
        }
        sleep(LONGEST_PAUSE).await;
    }
}

fn backoff() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(FIRST_PAUSE)
        .with_max_delay(LONGEST_PAUSE)
        .without_max_times()
        .build()
}
