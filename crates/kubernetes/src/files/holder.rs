//! A small pod that holds the files of a run's pods, so that those can end and free their GPUs, or be replaced.
//!
//! Its Job is made with the run and has no pod until a sidecar asks for one. It goes when the run's objects do.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use runyard_backend::{Error, Result};
use runyard_core::secret::Secret;
use runyard_wire::{HANDSHAKE_TIME, Link, Purpose};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::ledger::{self, Holder};
use super::tree;
use crate::api::cluster::{Cluster, RECONNECT_PAUSE, block_on};
use crate::api::names;
use crate::api::store::ClusterStore;
use crate::pod;

/// Has `POD.tar` and `POD.log` for each pod.
pub(super) const HELD_DIR: &str = "/runyard/held";
/// Holds the pod's own address.
pub(super) const ADDRESS_VARIABLE: &str = "RUNYARD_POD_ADDRESS";
const BLOCK_BYTES: usize = 1 << 20;
/// How long the other end may take over one block.
const STEP_TIMEOUT: Duration = Duration::from_secs(600);

/// Names a file, whose blocks and an empty block then follow.
#[derive(Serialize, Deserialize)]
enum Transfer {
    /// The holder answers when all of it is there.
    Put(String),
    /// The holder first answers whether it has it.
    Get(String),
}

/// Takes and gives files for as long as the pod lives.
pub fn hold(launch: u32) -> Result<()> {
    let ip: IpAddr = (std::env::var(ADDRESS_VARIABLE).ok().and_then(|ip| ip.parse().ok()))
        .ok_or_else(|| Error::backend(format!("{ADDRESS_VARIABLE} does not hold this pod's address")))?;
    let (name, secret) = (names::launch(&pod::plan()?.run_id, launch), pod::secret()?);
    block_on(async {
        let (store, listener) =
            (ClusterStore { cluster: Cluster::own().await?, name }, TcpListener::bind((ip, 0)).await?);
        ledger::announce(&store, &Holder { pod: pod::name(), address: listener.local_addr()? }).await?;
        loop {
            // Files that are here must not end with an error that concerns others.
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(RECONNECT_PAUSE).await;
                continue;
            };
            // The other end learns of a failure, and tries again.
            tokio::spawn(serve(stream, secret.clone()));
        }
    })
}

async fn serve(stream: TcpStream, secret: Secret) -> std::result::Result<(), runyard_wire::Error> {
    let mut link = Link::accept(stream, &secret, Purpose::Values).await?;
    let held = |name: &str| Path::new(HELD_DIR).join(Path::new(name).file_name().unwrap_or_default());
    loop {
        match link.receiver.receive().await? {
            Transfer::Put(name) => receive(&mut link, &held(&name)).await?,
            Transfer::Get(name) => send(&mut link, &held(&name)).await?,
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
        wait(self.0.sender.send(&Transfer::Put(name.to_owned())))?;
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

/// For a pod's successor: unpacks that pod's files as a new folder. They are `NotFound` if the holder has been replaced.
pub(super) fn download(address: SocketAddr, secret: &Secret, pod: &str, folder: &Path) -> io::Result<()> {
    let mut link = connect(address, secret)?;
    wait(link.sender.send(&Transfer::Get(format!("{pod}.tar"))))?;
    if !wait(link.receiver.receive::<bool>())? {
        return Err(io::Error::new(io::ErrorKind::NotFound, "the pod that held them was lost"));
    }
    tree::unpack(Download { link, block: io::Cursor::default(), has_ended: false }, folder)
}

struct Download {
    link: Link,
    block: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl Read for Download {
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
