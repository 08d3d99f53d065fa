//! Carries the large values of calls, as files, between agents and callers.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use runyard_core::secret::Secret;
use runyard_tasks::calls::{Bytes, FileName};
use serde::{Deserialize, Serialize};

use tokio::time::timeout;

use crate::{Error, Link, Purpose, connect_tcp};

const PIECE_BYTES: u64 = 256 << 10;
/// A peer that sends nothing for this long, in the middle of a file, has been lost.
pub const SILENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
pub enum Ask {
    /// Answered with pieces. An agent that lacks the file asks the one at that address.
    Get(FileName, Option<SocketAddr>),
    /// Pieces follow. It is answered with the last piece of no file.
    Put(FileName),
    Discard(FileName, Option<SocketAddr>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ObjectChunk {
    Data(Bytes),
    /// With why the file is not whole.
    Last(Result<(), String>),
}

/// Why a file has not arrived, on a connection that is still good.
#[derive(Debug)]
pub enum FetchError {
    /// The sender could not give it.
    Lost(String),
    /// The receiver could not keep it.
    Unwritable(String),
}

/// The asking end of a connection.
pub struct ObjectClient(pub Link);

impl ObjectClient {
    pub async fn to(agent: SocketAddr, secret: &Secret) -> Result<Self, Error> {
        Link::connect(connect_tcp(agent).await?, secret, Purpose::Values).await.map(Self)
    }

    /// Nothing is at `path` until all is.
    pub async fn get(
        &mut self,
        file: FileName,
        holder: Option<SocketAddr>,
        path: &Path,
    ) -> Result<Result<(), FetchError>, Error> {
        self.0.sender.send_packed(&Ask::Get(file, holder)).await?;
        // A relaying agent must have the time to find that the holder is gone.
        receive_file(&mut self.0, path, if holder.is_some() { 2 * SILENCE } else { SILENCE }).await
    }

    pub async fn put(&mut self, file: FileName, path: &Path) -> Result<Result<(), String>, Error> {
        self.0.sender.send_packed(&Ask::Put(file)).await?;
        send_file(&mut self.0, File::open(path)).await?;
        match next_piece(&mut self.0, 2 * SILENCE).await? {
            ObjectChunk::Last(kept) => Ok(kept),
            ObjectChunk::Data(_) => Err(io::Error::from(io::ErrorKind::InvalidData).into()),
        }
    }

    pub async fn discard(&mut self, file: FileName, holder: Option<SocketAddr>) -> Result<(), Error> {
        self.0.sender.send_packed(&Ask::Discard(file, holder)).await
    }
}

pub async fn send_file(link: &mut Link, file: io::Result<File>) -> Result<(), Error> {
    let read = |file: &File| {
        let mut data = Vec::with_capacity(PIECE_BYTES as usize);
        file.take(PIECE_BYTES).read_to_end(&mut data).map(|_| data).map_err(|error| error.to_string())
    };
    loop {
        match file.as_ref().map_err(ToString::to_string).and_then(read) {
            Ok(data) if !data.is_empty() => link.sender.send_packed(&ObjectChunk::Data(Bytes(data))).await?,
            end => return link.sender.send_packed(&ObjectChunk::Last(end.map(drop))).await,
        }
    }
}

pub async fn receive_file(
    link: &mut Link,
    path: &Path,
    limit: Duration,
) -> Result<Result<(), FetchError>, Error> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path));
    loop {
        match next_piece(link, limit).await? {
            // The rest is read even if it cannot be kept, so that the connection stays in step.
            ObjectChunk::Data(Bytes(data)) => {
                draft = draft.and_then(|mut draft| draft.write_all(&data).map(|()| draft))
            }
            ObjectChunk::Last(Err(reason)) => return Ok(Err(FetchError::Lost(reason))),
            ObjectChunk::Last(Ok(())) => {
                let kept = draft.and_then(|draft| Ok(draft.persist(path).map(drop)?));
                let advice = "give TMPDIR a folder with more room";
                return Ok(kept.map_err(|error| {
                    FetchError::Unwritable(format!(
                        "cannot write {}: {error}; {advice}",
                        real(path).display()
                    ))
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

pub async fn next_piece(link: &mut Link, limit: Duration) -> Result<ObjectChunk, Error> {
    timeout(limit, link.receiver.receive_packed()).await.map_err(io::Error::from)?
}
