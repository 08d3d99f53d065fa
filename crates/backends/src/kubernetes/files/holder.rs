//! A small pod that holds the files of a run's pods, so that those can end and free their GPUs.
//!
//! Its Job is made with the run and has no pod until a sidecar asks for one. It goes when the run's objects do.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use runyard_core::secret::Secret;
use runyard_wire::{HANDSHAKE_TIME, Link, Purpose};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::ledger::{self, Holder};
use crate::kubernetes::cluster::{Cluster, RECONNECT_PAUSE, block_on};
use crate::kubernetes::store::ClusterStore;
use crate::kubernetes::{names, pod};
use crate::{Error, Result};

/// Has `POD.tar` and `POD.log` for each pod.
pub(super) const HELD_DIR: &str = "/runyard/held";
/// Holds the pod's own address.
pub(super) const ADDRESS_VARIABLE: &str = "RUNYARD_POD_ADDRESS";
const BLOCK_BYTES: usize = 1 << 20;
/// How long the other end may take over one block.
const PATIENCE: Duration = Duration::from_secs(600);

/// Takes files for as long as the pod lives.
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
            // The sender learns of a failure, and tries again.
            tokio::spawn(receive(stream, secret.clone()));
        }
    })
}

/// Each file is its name, its blocks and an empty block. The answer says that all of it is here.
async fn receive(mut stream: TcpStream, secret: Secret) -> std::result::Result<(), runyard_wire::Error> {
    let (reader, writer) = stream.split();
    let (_, keys) = timeout(HANDSHAKE_TIME, runyard_wire::vet(reader, writer, &secret))
        .await
        .map_err(io::Error::from)??;
    let mut link = Link::vetted(stream, keys);
    loop {
        let name: String = link.receiver.receive().await?;
        let mut draft = tempfile::NamedTempFile::new_in(HELD_DIR)?;
        loop {
            let block: Vec<u8> = link.receiver.receive_packed().await?;
            if block.is_empty() {
                break;
            }
            draft.write_all(&block)?;
        }
        let name = Path::new(&name).file_name().unwrap_or_default();
        draft.persist(Path::new(HELD_DIR).join(name)).map_err(io::Error::from)?;
        link.sender.send(&true).await?;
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
        wait(async {
            let stream =
                timeout(HANDSHAKE_TIME, TcpStream::connect(address)).await.map_err(io::Error::from)??;
            Link::connect(stream, secret, Purpose::Values).await.map(Self)
        })
    }

    pub fn file(
        &mut self,
        name: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        wait(self.0.sender.send(&name))?;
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

fn wait<T>(step: impl Future<Output = std::result::Result<T, runyard_wire::Error>>) -> io::Result<T> {
    let failed =
        |error: &dyn std::fmt::Display| io::Error::other(format!("cannot hand the files over: {error}"));
    let done = block_on(async { Ok(timeout(PATIENCE, step).await) }).map_err(|error| failed(&error))?;
    done.map_err(|error| failed(&error))?.map_err(|error| failed(&error))
}
