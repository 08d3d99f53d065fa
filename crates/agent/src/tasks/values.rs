//! Large values of calls, as files in a node's TMPDIR. Each agent serves its own, and relays others' for a
//! caller that can reach only the lead.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use runyard_core::secret::Secret;
use runyard_tasks::calls::{Bytes, FileName};
use runyard_wire::{Error, HANDSHAKE_TIME, Keys, Link, Purpose};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::scratch;

const PIECE_BYTES: u64 = 256 << 10;
/// A peer that sends nothing for this long, in the middle of a file, has been lost.
const SILENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
enum Ask {
    /// Answered with pieces. An agent that lacks the file asks the one at that address.
    Get(FileName, Option<SocketAddr>),
    /// Pieces follow. It is answered with the last piece of no file.
    Put(FileName),
    Discard(FileName, Option<SocketAddr>),
}

#[derive(Debug, Serialize, Deserialize)]
enum Piece {
    Data(Bytes),
    /// With why the file is not whole.
    Last(Result<(), String>),
}

/// Why a file has not arrived, on a connection that is still good.
#[derive(Debug)]
pub enum Miss {
    /// The sender could not give it.
    Lost(String),
    /// The receiver could not keep it.
    Unwritable(String),
}

/// A link, which the runner makes, since only it has the TMPDIR that the job or its setup lines have set.
pub(crate) fn folder(scratch: Option<&Path>) -> PathBuf {
    scratch.unwrap_or("/nonexistent".as_ref()).join("values")
}

/// The asking end of a connection.
pub struct Porter(pub Link);

impl Porter {
    pub(crate) async fn to(agent: SocketAddr, secret: &Secret) -> Result<Self, Error> {
        let stream = timeout(HANDSHAKE_TIME, TcpStream::connect(agent)).await.map_err(io::Error::from)??;
        stream.set_nodelay(true)?;
        Link::connect(stream, secret, Purpose::Values).await.map(Self)
    }

    /// Nothing is at `path` until all is.
    pub async fn get(
        &mut self,
        file: FileName,
        holder: Option<SocketAddr>,
        path: &Path,
    ) -> Result<Result<(), Miss>, Error> {
        self.0.sender.send_packed(&Ask::Get(file, holder)).await?;
        // A relaying agent must have the time to find that the holder is gone.
        receive_file(&mut self.0, path, if holder.is_some() { 2 * SILENCE } else { SILENCE }).await
    }

    pub async fn put(&mut self, file: FileName, path: &Path) -> Result<Result<(), String>, Error> {
        self.0.sender.send_packed(&Ask::Put(file)).await?;
        send_file(&mut self.0, File::open(path)).await?;
        match next_piece(&mut self.0, 2 * SILENCE).await? {
            Piece::Last(kept) => Ok(kept),
            Piece::Data(_) => Err(io::Error::from(io::ErrorKind::InvalidData).into()),
        }
    }

    pub async fn discard(&mut self, file: FileName, holder: Option<SocketAddr>) -> Result<(), Error> {
        self.0.sender.send_packed(&Ask::Discard(file, holder)).await
    }
}

/// Serves one connection on a thread of its own, since encrypting a gigabyte would hold up all else.
pub(crate) fn serve(stream: std::net::TcpStream, keys: Keys, folder: PathBuf, secret: Secret) {
    let work = move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let mut link = Link::vetted(TcpStream::from_std(stream)?, keys);
            loop {
                let ask = link.receiver.receive_packed().await?;
                answer(&mut link, ask, &folder, &secret).await?;
            }
        })
    };
    // The peer finds the connection closed.
    let _ = std::thread::Builder::new().name("values".into()).spawn::<_, Result<(), Error>>(work);
}

async fn answer(link: &mut Link, ask: Ask, folder: &Path, secret: &Secret) -> Result<(), Error> {
    // For what the caller sends before the runner has started.
    let early = folder.with_extension("early");
    let paths = |file: FileName| [folder, &early].map(|folder| folder.join(file.to_string()));
    let open = |[usual, early]: [PathBuf; 2]| File::open(usual).or_else(|_| File::open(early));
    match ask {
        Ask::Get(file, holder) => match (open(paths(file)), holder) {
            (Err(_), Some(holder)) => relay(link, file, holder, secret).await,
            (opened, _) => send_file(link, opened).await,
        },
        Ask::Put(file) => {
            let folder = if folder.exists() { folder } else { &early };
            scratch::link_to_tmpdir(folder);
            let kept = receive_file(link, &folder.join(file.to_string()), 2 * SILENCE).await?;
            let kept = kept.map_err(|(Miss::Lost(reason) | Miss::Unwritable(reason))| reason);
            link.sender.send_packed(&Piece::Last(kept)).await
        }
        Ask::Discard(file, None) => paths(file).iter().try_for_each(|path| fs::remove_file(path).or(Ok(()))),
        Ask::Discard(file, Some(holder)) => {
            let secret = secret.clone();
            // The holder may be gone, and the next request must not wait to find that out.
            tokio::spawn(async move { Porter::to(holder, &secret).await?.discard(file, None).await });
            Ok(())
        }
    }
}

async fn relay(link: &mut Link, file: FileName, holder: SocketAddr, secret: &Secret) -> Result<(), Error> {
    let lost = |error: Error| Piece::Last(Err(format!("the agent at {holder} does not give it: {error}")));
    let ask = async {
        let Porter(mut source) = Porter::to(holder, secret).await?;
        source.sender.send_packed(&Ask::Get(file, None)).await.map(|()| source)
    };
    let mut source = match ask.await {
        Ok(source) => source,
        Err(error) => return link.sender.send_packed(&lost(error)).await,
    };
    loop {
        let piece = next_piece(&mut source, SILENCE).await.unwrap_or_else(lost);
        link.sender.send_packed(&piece).await?;
        if matches!(piece, Piece::Last(_)) {
            return Ok(());
        }
    }
}

async fn send_file(link: &mut Link, file: io::Result<File>) -> Result<(), Error> {
    let read = |file: &File| {
        let mut data = Vec::with_capacity(PIECE_BYTES as usize);
        file.take(PIECE_BYTES).read_to_end(&mut data).map(|_| data).map_err(|error| error.to_string())
    };
    loop {
        match file.as_ref().map_err(ToString::to_string).and_then(read) {
            Ok(data) if !data.is_empty() => link.sender.send_packed(&Piece::Data(Bytes(data))).await?,
            end => return link.sender.send_packed(&Piece::Last(end.map(drop))).await,
        }
    }
}

async fn receive_file(link: &mut Link, path: &Path, patience: Duration) -> Result<Result<(), Miss>, Error> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path));
    loop {
        match next_piece(link, patience).await? {
            // The rest is read even if it cannot be kept, so that the connection stays in step.
            Piece::Data(Bytes(data)) => {
                draft = draft.and_then(|mut draft| draft.write_all(&data).map(|()| draft))
            }
            Piece::Last(Err(reason)) => return Ok(Err(Miss::Lost(reason))),
            Piece::Last(Ok(())) => {
                let kept = draft.and_then(|draft| Ok(draft.persist(path).map(drop)?));
                let advice = "give TMPDIR a folder with more room";
                return Ok(kept.map_err(|error| {
                    Miss::Unwritable(format!("cannot write {}: {error}; {advice}", real(path).display()))
                }));
            }
        }
    }
}

/// With the link in its folder resolved, so that a message names the disk.
fn real(path: &Path) -> PathBuf {
    let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
    folder.zip(path.file_name()).map_or_else(|| path.to_owned(), |(folder, name)| folder.join(name))
}

async fn next_piece(link: &mut Link, patience: Duration) -> Result<Piece, Error> {
    timeout(patience, link.receiver.receive_packed()).await.map_err(io::Error::from)?
}
