//! Large values of calls, as files in a node's TMPDIR. Each agent serves its own, and relays others' for a
//! caller that can reach only the leader.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use runyard_core::secret::Secret;
use runyard_host::scratch;
use runyard_tasks::calls::FileName;
use runyard_wire::objects::{
    Ask, FetchError, ObjectChunk, ObjectClient, SILENCE, next_piece, receive_file, send_file,
};
use runyard_wire::{Error, Keys, Link};
use tokio::net::TcpStream;

/// A link, which the runner makes, since only it has the TMPDIR that the job or its setup lines have set.
pub(crate) fn folder(scratch: Option<&Path>) -> PathBuf {
    scratch.unwrap_or("/nonexistent".as_ref()).join("values")
}

/// Serves one connection on a thread of its own, since encrypting a gigabyte would hold up all else.
pub(crate) fn serve(stream: std::net::TcpStream, keys: Keys, folder: PathBuf, secret: Secret) {
    let work = move || -> Result<(), Error> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let mut link = Link::authenticated(TcpStream::from_std(stream)?, keys);
            loop {
                let ask = link.receiver.receive_packed().await?;
                answer(&mut link, ask, &folder, &secret).await?;
            }
        })
    };
    // The peer finds the connection closed.
    let logged =
        move || work().unwrap_or_else(|error| tracing::debug!(%error, "a connection for values has ended"));
    if let Err(error) = std::thread::Builder::new().name("values".into()).spawn(logged) {
        tracing::debug!(%error, "cannot start a thread to serve values");
    }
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
            let kept = kept.map_err(|(FetchError::Lost(reason) | FetchError::Unwritable(reason))| reason);
            link.sender.send_packed(&ObjectChunk::Last(kept)).await
        }
        Ask::Discard(file, None) => paths(file).iter().try_for_each(|path| fs::remove_file(path).or(Ok(()))),
        Ask::Discard(file, Some(holder)) => {
            let secret = secret.clone();
            // The holder may be gone, and the next request must not wait to find that out.
            tokio::spawn(async move { ObjectClient::to(holder, &secret).await?.discard(file, None).await });
            Ok(())
        }
    }
}

async fn relay(link: &mut Link, file: FileName, holder: SocketAddr, secret: &Secret) -> Result<(), Error> {
    let lost =
        |error: Error| ObjectChunk::Last(Err(format!("the agent at {holder} does not give it: {error}")));
    let ask = async {
        let ObjectClient(mut source) = ObjectClient::to(holder, secret).await?;
        source.sender.send_packed(&Ask::Get(file, None)).await.map(|()| source)
    };
    let mut source = match ask.await {
        Ok(source) => source,
        Err(error) => return link.sender.send_packed(&lost(error)).await,
    };
    loop {
        let piece = next_piece(&mut source, SILENCE).await.unwrap_or_else(lost);
        link.sender.send_packed(&piece).await?;
        if matches!(piece, ObjectChunk::Last(_)) {
            return Ok(());
        }
    }
}
