//! A small pod that holds the files of a run's pods, so that those can end and free their GPUs, or be replaced.
//!
//! Its Job is made with the run and has no pod until a sidecar asks for one. It goes when the run's objects do. A
//! holder that is evicted or deleted stays until its replacement has taken the files.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use k8s_openapi::api::core::v1::ConfigMap;
use runyard_backend::{Error, Result};
use runyard_core::secret::Secret;
use runyard_wire::{HANDSHAKE_TIME, Link, Purpose};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::locations::{self, FileLocations, Holder};
use super::tree;
use crate::api::cluster::{ApiResult, Cluster, RECONNECT_PAUSE, ask, block_on};
use crate::api::names;
use crate::api::store::ClusterStore;
use crate::pod::input;

/// Has `POD.tar` and `POD.log` for each pod.
pub(super) const HELD_DIR: &str = "/runyard/held";
/// Holds the pod's own address.
pub(super) const ADDRESS_VARIABLE: &str = "RUNYARD_POD_ADDRESS";
const INHERIT_TRIES: usize = 3;
const BLOCK_BYTES: usize = 1 << 20;
/// How long the other end may take over one block.
const STEP_TIMEOUT: Duration = Duration::from_secs(600);

/// Names a file, whose blocks and an empty block then follow.
#[derive(Serialize, Deserialize)]
enum FileHeader {
    /// The holder answers when all of it is there.
    Put(String),
    /// The holder first answers whether it has it.
    Get(String),
    /// From a holder's replacement. The answer is the names of all files, and no more are taken.
    List,
}

/// A file that came now would not reach this pod's replacement.
static IS_CLOSED: AtomicBool = AtomicBool::new(false);

/// Takes and gives files for as long as the pod lives.
pub fn hold(launch: u32) -> Result<()> {
    let ip: IpAddr = (std::env::var(ADDRESS_VARIABLE).ok().and_then(|ip| ip.parse().ok()))
        .ok_or_else(|| Error::backend(format!("{ADDRESS_VARIABLE} does not hold this pod's address")))?;
    let (name, secret) = (names::launch(&input::plan()?.run_id, launch), input::secret()?);
    let mut removal = block_on(async { Ok(signal(SignalKind::terminate())?) })?;
    let store = ClusterStore { cluster: block_on(Cluster::own())?, name };
    if let Some(earlier) = block_on(async { Ok(current(&store).await?) })? {
        let tries = (0..INHERIT_TRIES).map(|_| inherit(earlier.address, &secret));
        for error in tries.map_while(io::Result::err) {
            tracing::warn!("cannot take over the files of {}: {error}", earlier.pod);
            std::thread::sleep(RECONNECT_PAUSE);
        }
    }
    block_on(async {
        if removal.recv().now_or_never().is_none() {
            let listener = TcpListener::bind((ip, 0)).await?;
            locations::announce(&store, &Holder { pod: input::name(), address: listener.local_addr()? })
                .await?;
            tokio::spawn(accept(listener, secret));
            removal.recv().await;
            await_replacement(&store).await?;
        }
        // With success, the Job would count as complete and replace no pod.
        Err(Error::backend("this pod has been removed"))
    })
}

async fn current(store: &ClusterStore) -> ApiResult<Option<Holder>> {
    Ok(FileLocations::of(&ask(store.cluster.api::<ConfigMap>().get(&store.name)).await?).holder)
}

async fn accept(listener: TcpListener, secret: Secret) {
    loop {
        match listener.accept().await {
            // The other end learns of a failure, and tries again.
            Ok((stream, _)) => drop(tokio::spawn(serve(stream, secret.clone()))),
            // Files that are here must not end with an error that concerns others.
            Err(_) => tokio::time::sleep(RECONNECT_PAUSE).await,
        }
    }
}

async fn await_replacement(store: &ClusterStore) -> io::Result<()> {
    while !close()?.is_empty() {
        match current(store).await {
            Ok(holder) if holder.as_ref().is_none_or(|holder| holder.pod != input::name()) => break,
            // The run has been deleted, and its rights with it.
            Err(error) if matches!(error.code, Some(401 | 403 | 404)) => break,
            _ => tokio::time::sleep(RECONNECT_PAUSE).await,
        }
    }
    Ok(())
}

/// Returns the names of the files that are held.
fn close() -> io::Result<Vec<String>> {
    IS_CLOSED.store(true, Ordering::SeqCst);
    let names = fs::read_dir(HELD_DIR)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    names.filter(|name| !name.as_ref().is_ok_and(|name| name.starts_with('.'))).collect()
}

fn inherit(address: SocketAddr, secret: &Secret) -> io::Result<()> {
    let mut link = connect(address, secret)?;
    wait(link.sender.send(&FileHeader::List))?;
    for name in wait(link.receiver.receive::<Vec<String>>())? {
        let mut draft = tempfile::NamedTempFile::new_in(HELD_DIR)?;
        io::copy(&mut HolderReader::of(address, secret, &name)?, &mut draft)?;
        draft.persist(Path::new(HELD_DIR).join(name))?;
    }
    Ok(())
}

async fn serve(stream: TcpStream, secret: Secret) -> std::result::Result<(), runyard_wire::Error> {
    let mut link = Link::accept(stream, &secret, Purpose::Values).await?;
    let held = |name: &str| Path::new(HELD_DIR).join(Path::new(name).file_name().unwrap_or_default());
    loop {
        match link.receiver.receive().await? {
            FileHeader::Put(name) => receive(&mut link, &held(&name)).await?,
            FileHeader::Get(name) => send(&mut link, &held(&name)).await?,
            FileHeader::List => link.sender.send(&close()?).await?,
        }
    }
}

async fn receive(link: &mut Link, path: &Path) -> std::result::Result<(), runyard_wire::Error> {
    let mut draft = tempfile::NamedTempFile::new_in(HELD_DIR)?;
    loop {
        let block: Vec<u8> = link.receiver.receive_packed().await?;
        if block.is_empty() {
            break;
        }
        draft.write_all(&block)?;
    }
    draft.persist(path).map_err(io::Error::from)?;
    if IS_CLOSED.load(Ordering::SeqCst) {
        return Err(io::Error::other("this pod is being replaced").into());
    }
    link.sender.send(&true).await
}

async fn send(link: &mut Link, path: &Path) -> std::result::Result<(), runyard_wire::Error> {
    link.sender.send(&path.exists()).await?;
    let file = File::open(path)?;
    loop {
        let mut block = Vec::new();
        (&file).take(BLOCK_BYTES as u64).read_to_end(&mut block)?;
        link.sender.send_packed(&block).await?;
        if block.is_empty() {
            return Ok(());
        }
    }
}

/// For a client: writes the archive of one pod's files to stdout.
pub fn pack(pod: &str) -> Result<()> {
    let mut archive = File::open(format!("{HELD_DIR}/{pod}.tar"))?;
    let mut stdout = BufWriter::with_capacity(1 << 18, io::stdout().lock());
    Ok(io::copy(&mut archive, &mut stdout).and_then(|_| stdout.flush())?)
}

/// A sidecar's connection to the holder.
pub(super) struct Upload(Link);

impl Upload {
    pub fn begin(address: SocketAddr, secret: &Secret) -> io::Result<Self> {
        connect(address, secret).map(Self)
    }

    pub fn file(
        &mut self,
        name: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        wait(self.0.sender.send(&FileHeader::Put(name.to_owned())))?;
        let mut blocks = BufWriter::with_capacity(BLOCK_BYTES, &mut *self);
        fill(&mut blocks).and_then(|()| blocks.flush())?;
        drop(blocks);
        wait(self.0.sender.send_packed(&Vec::<u8>::new()))?;
        wait(self.0.receiver.receive::<bool>()).map(drop)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let block = &bytes[..bytes.len().min(BLOCK_BYTES)];
        if !block.is_empty() {
            wait(self.0.sender.send_packed(&block))?;
        }
        Ok(block.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// For a pod's successor: unpacks that pod's files as a new folder. They are `NotFound` if they ended with a holder.
pub(super) fn download(address: SocketAddr, secret: &Secret, pod: &str, folder: &Path) -> io::Result<()> {
    tree::unpack(HolderReader::of(address, secret, &format!("{pod}.tar"))?, folder)
}

struct HolderReader {
    link: Link,
    block: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl HolderReader {
    fn of(address: SocketAddr, secret: &Secret, name: &str) -> io::Result<Self> {
        let mut link = connect(address, secret)?;
        wait(link.sender.send(&FileHeader::Get(name.to_owned())))?;
        if !wait(link.receiver.receive::<bool>())? {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the pod that held them was lost"));
        }
        Ok(Self { link, block: io::Cursor::default(), has_ended: false })
    }
}

impl Read for HolderReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if !self.has_ended && self.block.position() == self.block.get_ref().len() as u64 {
            self.block = io::Cursor::new(wait(self.link.receiver.receive_packed())?);
            self.has_ended = self.block.get_ref().is_empty();
        }
        self.block.read(bytes)
    }
}

fn connect(address: SocketAddr, secret: &Secret) -> io::Result<Link> {
    wait(async {
        let stream =
            timeout(HANDSHAKE_TIME, TcpStream::connect(address)).await.map_err(io::Error::from)??;
        Link::connect(stream, secret, Purpose::Values).await
    })
}

fn wait<T>(step: impl Future<Output = std::result::Result<T, runyard_wire::Error>>) -> io::Result<T> {
    let failed = |error: &dyn std::fmt::Display| {
        io::Error::other(format!("cannot reach the pod that holds files: {error}"))
    };
    let done = block_on(async { Ok(timeout(STEP_TIMEOUT, step).await) }).map_err(|error| failed(&error))?;
    done.map_err(|error| failed(&error))?.map_err(|error| failed(&error))
}
